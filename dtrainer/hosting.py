"""Everything through which another library's code takes part in a call of the trainer.

- `AdapterHooks` is for a `dt.Module` that runs another library's module, as those in `lightning/` do.
- `Host` is for another trainer, which uses dtrainer's loop and keeps checkpoints and logs in its own way. A hosted call
  has no run folder. `calls/hosted.py` has the core's side of this, and `lightning/trainer/` is a host.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from torch import nn

from dtrainer.batches import count_samples
from dtrainer.state import TrainingState
from dtrainer.trainer_view import TrainerView


class Pending:
    """While a CUDA graph is captured: the result of a call that will be made after each replay. See `graphs/`."""

    def __init__(self, index: int) -> None:
        self.index = index

    def __repr__(self) -> str:
        return f"Pending({self.index})"


class AdapterHooks:
    """An adapter inherits from this too, and overrides what it takes over. The defaults describe an ordinary module."""

    moves_batches = False
    """The step methods get their batches as they were loaded, and move them to the device."""
    applies_autocast = False
    """The step methods enter autocast themselves, so that the hooks around the user's step run without it."""
    optimizes_itself = False
    """`training_step` runs the backward passes, steps the optimizers and returns None. See `ManualReducer`."""
    repeats_batches = False
    """Every rank calls `training_step` equally often, and no batch is dropped for that. See `train/idle_ranks.py`."""
    once_dropped_batches = False
    """Release f67f80f dropped uneven batches in place of repeating one. A run that it began keeps that data order."""
    saves_outside_tensors = False
    """An optimizer may have tensors that are not the module's parameters."""
    graphs: Callable[..., Any] | None = None
    """During a step method: a `StepGraphs`, through which an adapter calls the other library's method."""

    def around_call(self, trainer: TrainerView, call: str, datamodule: Any) -> AbstractContextManager[None]:
        """Return a context for all of "fit", "validate", "test" or "predict". A datamodule may have this hook too."""
        return nullcontext()

    def adapted_module(self) -> nn.Module | None:
        """Return the module that does the work of `state_dict` and `load_state_dict`, if that is another one."""
        return None

    def count_samples(self, batch: Any) -> int:
        """Return the default `batch_weight` of a batch that has no dataset indices."""
        return count_samples(batch)

    def why_no_graphs(self, method: str) -> str | None:
        """Return why this step method cannot be replayed, in words that follow "it", or None."""
        return None if self.adapted_module() is None else "runs through adapt"

    def putting_off_logs(self, put_off: Callable[..., Pending]) -> AbstractContextManager[None]:
        """Return a context in which the other library's log calls go to `put_off(function, *arguments)`."""
        return nullcontext()

    def loading_batch(self) -> AbstractContextManager[Any]:
        """Return a context for the wait for a training batch."""
        return nullcontext()

    def after_backward(self) -> None:
        """Called after each training batch's backward pass. After a step's last one, the gradients are reduced."""

    def before_evaluation(self) -> None:
        """Called before the first loader of an evaluation or a prediction."""

    def after_evaluation(self) -> None:
        """Called after the last loader. Names that it logs get no loader's suffix."""


_ORDINARY = AdapterHooks()


def hooks_of(module: object) -> AdapterHooks:
    """Return the hooks of a module or a datamodule."""
    return module if isinstance(module, AdapterHooks) else _ORDINARY


def state_owner(model: nn.Module) -> nn.Module:
    """Return the user's own module: the one that an adapter wraps, or else `model`."""
    adapted = hooks_of(model).adapted_module()
    return model if adapted is None else adapted


@dataclass
class RoughPosition:
    """Where to continue a run for which there is no result of `HostedRun.position`."""

    step: int
    completed_epochs: int
    epoch_batches: int
    """Over all ranks. It is 0 between two epochs."""
    loader_state: Any = None
    """For the training loader's `load_state_dict`."""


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

    def loader_state(self) -> Any:
        """Return the training loader's `state_dict` as of the last step, or None. One rank may call this."""

    def replace_train_loader(self, loader: Any) -> None:
        """From `on_epoch_start`: use this loader from now on."""

    def replace_val_loaders(self, loaders: Any) -> None:
        """Between two steps: use these loaders from now on."""

    def set_limits(self, max_epochs: int | None, max_steps: int | None) -> None:
        """Finish the run at these limits, in the place of the trainer's."""

    def set_accumulation(self, batches: int) -> None:
        """Before an epoch's loader is opened: give each rank so many batches in a step."""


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

    def progress_values(self, of_evaluation: bool) -> Mapping[str, float]:
        """Return what the progress bar shows of evaluation, or of training. Only rank 0 calls this."""
