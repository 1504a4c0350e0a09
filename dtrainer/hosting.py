"""How another trainer, the host, uses dtrainer's loop while it keeps checkpoints and logs in its own way.

A hosted call has no run folder. `calls/hosted.py` has the core's side of this, and `lightning/trainer/` is a host.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from dtrainer.state import TrainingState


@dataclass
class RoughPosition:
    """Where to continue a run for which there is no result of `HostedRun.position`."""

    step: int
    completed_epochs: int
    epoch_batches: int
    """Over all ranks. It is 0 between two epochs."""


class HostedRun(Protocol):
    """A running `fit`, as its host sees it. Every rank must call each method."""

    state: TrainingState

    @property
    def scaler(self) -> Any:
        """With fp16, the gradient scaler. The host saves and restores it."""

    def position(self, needs_validation: bool, has_ended_epoch: bool) -> dict[str, Any]:
        """Return, on rank 0, what an exact resume needs besides the model, the optimizers and the host's own state.

        Args:
            needs_validation: `should_validate` is about to return True for this step.
            has_ended_epoch: This is called from `on_epoch_end`, and a resume must not call that hook again.
        """

    def replace_loaders(self, train_loader: Any, val_loaders: Any) -> None:
        """From `on_epoch_start`: use these loaders from now on."""


class Host(Protocol):
    """Set it as the `_host` of a `dt.Trainer` for one call. Its answers must be equal on all ranks."""

    position: Mapping[str, Any] | RoughPosition | None
    """Where `fit` starts. The host restores the model in a datamodule's `setup`, and the optimizers in `attach`."""

    def set_lengths(self, phase: str, batches: list[int | None]) -> None:
        """Take the number of batches that the loaders of "train", "val", "test" or "predict" give all ranks."""

    def attach(self, run: HostedRun) -> None:
        """Called before `on_fit_start`."""

    def should_validate(self, is_interval_due: bool) -> bool:
        """Decide whether to validate at this step. It may be asked twice, and also before the launch's first step."""

    def save(self) -> None:
        """Called when `checkpoint_every` is due."""

    def end_launch(self) -> None:
        """Called when the run has finished or a signal has stopped it, unless it has made no step."""

    def describe_stop(self, cause: str) -> str:
        """Return the notice for a launch that a signal has stopped."""

    def progress_values(self) -> Mapping[str, float]:
        """Return what the progress bar shows besides the loss. Only rank 0 calls this."""
