"""Raises the learning rate with each step until the loss diverges, and suggests a rate from the curve."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dtrainer.callbacks.base import Callback
from dtrainer.config import check_count
from dtrainer.errors import NonFiniteError, UsageError
from dtrainer.finders.job import Job
from dtrainer.finders.trials import Trials, leaving_no_trace

MIN_LR, MAX_LR, STEPS = 1e-7, 10.0, 100
_WINDOW = 7
"""The number of steps over which the loss is smoothed, around each step."""
_BELOW_THE_LOWEST = 10
"""The loss is lowest just before training diverges, so a rate that trains well is about this many times smaller."""
_DIVERGED = 4.0


@dataclass(frozen=True)
class LrResult:
    """What `find_lr` has found. It is the same on every rank."""

    suggestion: float | None
    """A tenth of the rate at which the smoothed loss was lowest, or None if the loss did not fall."""
    lrs: list[float]
    losses: list[float]
    """Each step's loss, before its update."""

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Return a matplotlib figure of the loss and the suggestion. With a path such as "lr.png", also save it."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(6, 4), layout="constrained")
        axes = figure.subplots()
        losses = _finite_start(self.losses)
        lrs, smoothed = self.lrs[: len(losses)], _smooth(losses)
        axes.plot(lrs, losses, color="#0072b2", alpha=0.3)
        axes.plot(lrs, smoothed, color="#0072b2", label="smoothed loss")
        axes.set(xscale="log", xlabel="learning rate", ylabel="loss")
        if self.suggestion is not None:
            axes.axvline(self.suggestion, color="#d55e00", label=f"suggestion: {self.suggestion:.2g}")
            fall = smoothed[0] - smoothed.min()
            axes.set_ylim(smoothed.min() - 0.2 * fall, smoothed[0] + 0.6 * fall)
        axes.legend()
        if path is not None:
            figure.savefig(path)
        return figure


def find_lr(trials: Trials, job: Job, min_lr: float, max_lr: float, steps: int) -> LrResult:
    if not 0 < min_lr < max_lr < math.inf:
        raise UsageError(f"min_lr is {min_lr!r} and max_lr is {max_lr!r}; expected 0 < min_lr < max_lr.")
    lrs = np.geomspace(min_lr, max_lr, check_count("steps", steps, 2 * _WINDOW)).tolist()
    losses = sweep(trials, job, lrs, _has_diverged)
    return LrResult(_suggest(lrs, losses), lrs[: len(losses)], losses)


def sweep(trials: Trials, job: Job, lrs: Sequence[float], should_stop: Any) -> list[float]:
    """Make one step at each rate, and return the losses. `should_stop` gets those so far."""
    callback = _Sweep(lrs, should_stop)
    trials.say(f"Trying up to {len(lrs)} learning rates, from {lrs[0]:.2g} to {lrs[-1]:.2g}.")
    with leaving_no_trace(trials.world), contextlib.suppress(NonFiniteError):
        trials.train(job.copy(), len(lrs), callback)
    return callback.losses


class _Sweep(Callback):
    """The parameter group with the largest rate gets the step's rate, and the others keep their ratio to it."""

    def __init__(self, lrs: Sequence[float], should_stop: Any) -> None:
        self._lrs = lrs
        self._should_stop = should_stop
        self.losses: list[float] = []

    def on_fit_start(self, trainer: Any) -> None:
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        # A warm-up has already lowered "lr".
        own_lrs = {id(group): float(group.get("initial_lr", group.get("lr")) or 0) for group in groups}
        largest = max(own_lrs.values(), default=0)

        def set_rates(optimizer: Any, *_: Any) -> None:
            lr = self._lrs[min(trainer.step, len(self._lrs) - 1)]
            for group in optimizer.param_groups:
                group["lr"] = lr * own_lrs.get(id(group), largest) / largest if largest else lr

        for optimizer in trainer.optimizers:
            optimizer.register_step_pre_hook(set_rates)

    def on_metrics(self, trainer: Any, row: Mapping[str, Any]) -> None:
        if row["phase"] != "train" or row["step"] <= len(self.losses):
            return
        if any(name.startswith("train_loss/") for name in row) and "train_loss" not in row:
            raise UsageError("find_lr needs a single loss, and this model has one for each optimizer.")
        if "train_loss" not in row and row["step"] == 1:
            raise UsageError("find_lr needs the loss, and the first training_step did not return one.")
        loss = row.get("train_loss", self.losses[-1] if self.losses else None)  # A step may skip its batches.
        self.losses.append(math.nan if loss is None else loss)
        if not math.isfinite(self.losses[-1]) or self._should_stop(self.losses):
            trainer.stop()


def _has_diverged(losses: list[float]) -> bool:
    """A loss may be negative, and one batch may be unusual."""
    if len(losses) < 2 * _WINDOW:
        return False
    first = np.array(losses[:_WINDOW])
    return bool(np.median(losses[-3:]) > first.mean() + (_DIVERGED - 1) * np.abs(first).max())


def _suggest(lrs: Sequence[float], all_losses: Sequence[float]) -> float | None:
    losses = _finite_start(all_losses)
    if len(losses) < 2 * _WINDOW:
        return None
    smoothed = _smooth(losses)
    lowest = int(smoothed.argmin())
    # For independent batches, this is about the standard deviation of one loss.
    noise = np.median(np.abs(np.diff(losses[: max(lowest, 2 * _WINDOW)])))
    if losses[: 2 * _WINDOW].mean() - smoothed[lowest] <= 4 * noise / math.sqrt(_WINDOW):
        return None
    return lrs[lowest] / _BELOW_THE_LOWEST


def _finite_start(losses: Sequence[float]) -> Any:
    return np.array(losses)[np.logical_and.accumulate(np.isfinite(losses))] if losses else np.zeros(0)


def _smooth(losses: Any) -> Any:
    """The window is centred, so the curve does not lag behind the rates."""
    half = _WINDOW // 2
    return np.array([losses[max(0, step - half) : step + half + 1].mean() for step in range(len(losses))])
