"""The classes that a user fills in."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from dtrainer.batches import count_samples
from dtrainer.errors import UsageError, UsageTypeError

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from dtrainer.callbacks.base import Callback
    from dtrainer.trainer import Trainer

Reduce = Literal["mean", "sum", "min", "max"]


class Module(nn.Module):
    """A model with its steps.

    Define `training_step(batch)`, which returns the batch's mean loss, and `configure_optimizers()`.
    `validation_step`, `test_step` and `predict_step` are optional. A step method may also take
    `batch_idx` and `dataloader_idx`. A `training_step` that takes `optimizer_idx` is run once for
    each optimizer in a step, and each of its losses moves that optimizer's parameters alone.
    """

    needs_all_ranks: bool = False
    """Set this if the step methods run collectives, so that no rank is ever left without a batch."""

    own_callbacks: Sequence[Callback] = ()
    """Callbacks that belong to the model. They run before the trainer's, and their state is saved too."""
    own_datamodule: DataModule | None = None
    """Supplies the loaders that a call is not given."""

    _trainer: Trainer | None = None
    _logged: list[tuple[str, Any, Any, str]] | None = None

    if TYPE_CHECKING:
        # Their arguments are the user's choice, so they are declared and not defined.
        training_step: Callable[..., Tensor | None]
        validation_step: Callable[..., Any]
        test_step: Callable[..., Any]
        predict_step: Callable[..., Any]
        configure_optimizers: Callable[..., Any]

    def batch_weight(self, batch: Any) -> float | Tensor:
        """How many things the batch's loss is a mean of. It sees the batch before it moves to the device."""
        return count_samples(batch)

    def on_validation_start(self) -> None:
        """Runs before each loader of a validation, a sanity check or a test."""

    def on_validation_end(self) -> None:
        """Runs after each loader, with its reduced values in `trainer.metrics`. It may `log` more."""

    def log(self, name: str, value: Any, *, weight: float | Tensor | None = None, reduce: Reduce = "mean") -> None:
        """Add a number, a one-element tensor or a torchmetrics object to the next row."""
        # Only an append, which torch.compile traces whole. The loop checks and takes the entries.
        if self._logged is not None:
            value = value.detach().clone() if isinstance(value, Tensor) else value
            self._logged.append((name, value, weight, reduce))

    def log_dict(self, values: Any, *, weight: float | Tensor | None = None, reduce: Reduce = "mean") -> None:
        """`log` each item of a mapping, or each result of a torchmetrics object under its own name."""
        for name, value in values.items() if isinstance(values, Mapping) else [("", values)]:
            self.log(name, value, weight=weight, reduce=reduce)

    @property
    def trainer(self) -> Trainer:
        if self._trainer is None:
            raise UsageError(
                f"{type(self).__name__} has no trainer yet. Use self.trainer in configure_optimizers, "
                "the step methods and the hooks, not in __init__."
            )
        return self._trainer

    @property
    def device(self) -> torch.device:
        if self._trainer is not None and self._logged is not None:
            return self._trainer.world.device
        tensor = next(itertools.chain(self.parameters(), self.buffers()), None)
        return torch.device("cpu") if tensor is None else tensor.device

    def _joining(self, trainer: Trainer, call: str, datamodule: DataModule | None) -> AbstractContextManager[None]:
        """For adapters: held for the whole of a call of "fit", "validate", "test" or "predict"."""
        return nullcontext()

    def _on_evaluation_start(self) -> None:
        """For adapters: before the first loader of an evaluation or a prediction."""

    def _on_evaluation_end(self) -> None:
        """For adapters: after the last loader. What it logs gets no loader's suffix."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle of the model leaves the trainer behind."""
        return {**super().__getstate__(), "_trainer": None, "_logged": None}


class DataModule:
    """The data of a run. Define those of `train_dataloader()`, `val_dataloader()`, `test_dataloader()`
    and `predict_dataloader()` that it has."""

    def prepare_data(self) -> None:
        """Download or write files. Runs on the first rank of each machine, free of the timeout."""

    def setup(self) -> None:
        """Build the datasets. Runs on every rank, with the same seed, at the start of each call."""

    def train_dataloader(self) -> Any:
        return None

    def val_dataloader(self) -> Any:
        return None

    def test_dataloader(self) -> Any:
        return None

    def predict_dataloader(self) -> Any:
        return None

    def _joining(self, trainer: Trainer, call: str, datamodule: DataModule | None) -> AbstractContextManager[None]:
        """As the module's."""
        return nullcontext()


@dataclass(frozen=True)
class Schedule:
    """A scheduler, and when it steps: `every` step or epoch, or on each row that holds `monitor`."""

    scheduler: Any
    every: Literal["step", "epoch"] | None = None
    monitor: str | None = None
    strict: bool = True

    def __post_init__(self) -> None:
        name = type(self.scheduler).__name__
        if not all(hasattr(self.scheduler, member) for member in ("optimizer", "step", "state_dict")):
            raise UsageTypeError(f"Schedule got a {name}; expected a scheduler, such as LambdaLR.")
        if isinstance(self.scheduler, ReduceLROnPlateau) and not self.monitor:
            raise UsageError(f'{name} follows a metric. Write dt.Schedule(scheduler, monitor="val_loss").')
        if self.monitor and (self.every or not isinstance(self.scheduler, ReduceLROnPlateau)):
            raise UsageError(
                f"Schedule got monitor with {'every' if self.every else name}. A ReduceLROnPlateau takes "
                'monitor alone; other schedulers take every="step" or every="epoch".'
            )
        if not self.monitor and self.every not in ("step", "epoch"):
            raise UsageError(f'Schedule got every={self.every!r}; expected every="step" or every="epoch".')
