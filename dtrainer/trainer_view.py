"""The type through which modules and callbacks see the trainer, so that they need not import it."""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import Any, Protocol

from torch.optim import Optimizer

from dtrainer.distributed import World


class TrainerView(Protocol):
    """The members of `dt.Trainer` that are of use while it runs. That class documents them."""

    run_dir: str | PathLike[str]
    world: World
    max_epochs: int | None
    max_steps: int | None
    accumulate_grad_batches: int
    global_batch_size: int | None
    gradient_clip_norm: float | None
    fast_dev_run: bool | int
    data_version: str | int | None

    @property
    def local_dir(self) -> Path: ...
    @property
    def step(self) -> int: ...
    @property
    def samples_seen(self) -> int: ...
    @property
    def epoch(self) -> int: ...
    @property
    def completed_epochs(self) -> int: ...
    @property
    def total_steps(self) -> int: ...
    @property
    def finished(self) -> bool: ...
    @property
    def fitting(self) -> bool: ...
    @property
    def sanity_checking(self) -> bool: ...
    @property
    def num_sanity_val_batches(self) -> list[int]: ...
    @property
    def metrics(self) -> dict[str, float]: ...
    @property
    def active_settings(self) -> dict[str, Any]: ...
    @property
    def recipe_format(self) -> int: ...
    @property
    def model(self) -> Any: ...
    @property
    def datamodule(self) -> Any: ...
    @property
    def optimizers(self) -> list[Optimizer]: ...
    def stop(self) -> None: ...
    def request_save(self) -> None: ...
