"""Does the work of Lightning's `LearningRateFinder` and `BatchSizeFinder`, which `Tuner` adds to a trainer."""

from __future__ import annotations

import functools
import warnings
from types import SimpleNamespace
from typing import Any

from dtrainer.errors import UsageError
from dtrainer.finders import lr
from dtrainer.finders.batch_size import Search
from dtrainer.finders.job import Job
from dtrainer.lightning.support import base_class, is_users_own
from dtrainer.lightning.trainer import internals
from dtrainer.lightning.trainer.trials import LightningTrials

_SMOOTHING = 0.98


def run_finder_callbacks(trainer: Any, loaders: dict[str, Any]) -> bool:
    """Run each finder, and take it out of the callbacks. Return whether the call ends here, as it does for `Tuner`."""
    call = trainer.state.fn.value
    ends_call = False
    for callback in trainer.callbacks:
        finds_lr = base_class(callback, "LearningRateFinder") and call == "fit"
        if not (finds_lr or base_class(callback, "BatchSizeFinder")):
            continue
        if is_users_own(callback):
            raise UsageError(
                f"{type(callback).__name__} is a subclass of one of Lightning's finders, and dtrainer runs those only "
                "before a call. Use Tuner, trainer.find_lr or trainer.find_batch_size between two calls of fit."
            )
        trainer.callbacks = [each for each in trainer.callbacks if each is not callback]
        given = internals.finder_arguments(callback)
        ends_call |= given.early_exit
        job = Job(trainer.lightning_module, trainer.datamodule, loaders)
        if trainer.fast_dev_run:
            warnings.warn(f"{type(callback).__name__} is skipped, because of fast_dev_run.", stacklevel=3)
            callback.optimal_batch_size = None
        elif finds_lr:
            callback.optimal_lr = _find_lr(trainer, job, given)
        else:
            callback.optimal_batch_size = _scale_batch_size(trainer, job, given, call)
    if ends_call:
        trainer.state.status = trainer._lightning.trainer.states.TrainerStatus.FINISHED
        trainer.state.stage = None
    return ends_call


def _find_lr(trainer: Any, job: Job, given: SimpleNamespace) -> Any:
    """The rates, the smoothing and the suggestion are Lightning's."""
    parsing = trainer._lightning.utilities.parsing
    names = [given.attr_name] if given.attr_name else ["lr", "learning_rate"]
    name = next((each for each in names if parsing.lightning_hasattr(job.model, each)), None)
    if given.update_attr and name is None:
        raise UsageError(
            f"The model has no {' or '.join(names)} as an attribute or in hparams, to take the learning rate. Pass "
            "its name as attr_name, or update_attr=False."
        )
    steps, low, high = given.num_training_steps, given.min_lr, given.max_lr
    shares = [0, *((step + 1) / steps for step in range(1, steps))]
    lrs = [low + share * (high - low) if given.mode == "linear" else low * (high / low) ** share for share in shares]
    losses = lr.sweep(LightningTrials(trainer), job, lrs, functools.partial(_has_diverged, given.early_stop_threshold))
    result = internals.lr_finder_result(trainer._lightning, given, lrs[: len(losses)], _smooth(losses))
    if given.update_attr and (suggestion := result.suggestion()) is not None:
        parsing.lightning_setattr(job.model, name, suggestion)
        LightningTrials(trainer).say(f"Set {name} to {suggestion:.3g}.")
    return result


def _smooth(losses: list[float]) -> list[float]:
    smoothed, average = [], 0.0
    for step, loss in enumerate(losses, start=1):
        average = _SMOOTHING * average + (1 - _SMOOTHING) * loss
        smoothed.append(average / (1 - _SMOOTHING ** (step + 1)))
    return smoothed


def _has_diverged(threshold: float | None, losses: list[float]) -> bool:
    *earlier, last = _smooth(losses)
    return threshold is not None and bool(earlier) and last > threshold * min(earlier)


def _scale_batch_size(trainer: Any, job: Job, given: SimpleNamespace, call: str) -> int:
    if any(each is not None for each in job.loaders.values()):
        raise UsageError(
            "The batch size of loaders that are passed to the call cannot be set. Build them in a datamodule or in "
            "the model, or use trainer.find_batch_size, which only returns the size."
        )
    first, name = given.init_val, given.batch_arg_name
    most = min(given.max_val, first * 2 ** (given.max_trials - 1))
    job.batch_size(name)  # Raises an error if there is no such attribute.
    search = Search(LightningTrials(trainer, call), job, name, given.steps_per_trial)
    if given.mode == "power":
        halves = {max(1, first >> times) for times in range(first.bit_length())}
        doubles = {min(most, first << times) for times in range(given.max_trials)}
        size = search.largest(sorted(halves | doubles))
    else:
        size = max(1, int(search.largest(range(1, most + 1)) * (1 - given.margin)))
    trainer._lightning.utilities.parsing.lightning_setattr(job.model, name, size)
    LightningTrials(trainer).say(f"Set {name} to {size}.")
    return size
