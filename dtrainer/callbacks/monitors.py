"""Callbacks that monitor one metric: `KeepBest` and `EarlyStopping`."""

from __future__ import annotations

import bisect
import math
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Any

from dtrainer.callbacks.base import Callback
from dtrainer.config import check_choice, check_count
from dtrainer.errors import UsageError
from dtrainer.metrics.modes import Mode, mode_of_name
from dtrainer.metrics.rows import readable
from dtrainer.trainer_view import TrainerView


class Monitor(Callback):
    """Acts on each row of `fit` that has its metric, so it never uses the score of an earlier step.

    Its mode is the given one, else that of the metric's `higher_is_better`, else that of a well-known name. When a
    resumed run has another mode than before, the earlier scores are forgotten.
    """

    def __init__(self, monitor: str, mode: Mode | None, strict: bool) -> None:
        if not isinstance(monitor, str) or not monitor:
            raise UsageError(f"monitor is {monitor!r}; expected the name of a metric, such as 'val_loss'.")
        self.monitor = readable(monitor)
        self.mode = mode
        self.strict = strict
        self.reset()

    @property
    def mode(self) -> Mode | None:
        """The mode in use. If none was given, it may be None until `fit` has seen the metric."""
        return self._mode

    @mode.setter
    def mode(self, mode: Mode | None) -> None:
        if mode is not None:
            check_choice("mode", mode, ("min", "max"))
        self._given_mode = mode
        self._mode = mode or mode_of_name(self.monitor)

    def choose_mode(self, metric: str, higher_is_better: bool | None) -> None:
        if self._given_mode:
            return
        if higher_is_better is not None:
            self._change_mode("max" if higher_is_better else "min")
        elif mode := mode_of_name(metric):
            self._change_mode(mode)
        else:
            raise UsageError(
                f"{type(self).__name__} cannot tell whether a lower or a higher {metric!r} is better. "
                'Pass mode="min" or mode="max".'
            )

    def get_monitored_metrics(self) -> list[str]:
        return [self.monitor] if self.strict else []

    def on_metrics(self, trainer: TrainerView, row: Mapping[str, Any]) -> None:
        if trainer.fitting and self.monitor in row:
            self.judge(trainer, row[self.monitor])

    def reset_state_dict(self) -> None:
        self.mode = self._given_mode
        self.reset()

    def forget_scores(self, metrics: Collection[str]) -> None:
        if self.monitor in metrics:
            self.reset()

    def reset(self) -> None:
        """Forget all scores."""
        raise NotImplementedError

    def judge(self, trainer: TrainerView, score: float) -> None:
        """Act on a new value of the metric."""
        raise NotImplementedError

    def _restore_mode(self, state: Mapping[str, Any]) -> None:
        """Call this after restoring the scores. A state without a mode had the given one, or the default "min"."""
        saved = state.get("mode", self._given_mode or "min")
        # Only the first value will tell if the saved mode came from `higher_is_better`, which outweighs the name.
        wanted = self._given_mode or state.get("mode") or mode_of_name(self.monitor)
        self._mode = saved
        self._change_mode(wanted or saved)

    def _change_mode(self, mode: Mode | None) -> None:
        if self._mode not in (None, mode):
            self.reset()
        self._mode = mode

    def _cost(self, score: float) -> float:
        """Return the score with the sign that makes lower better."""
        return score if self.mode == "min" else -score


class KeepBest(Monitor):
    """Saves a checkpoint whenever a metric is among the `k` best so far, and keeps those checkpoints.

    `checkpoints/best.pt` points to the best checkpoint of the trainer's first `KeepBest`. NaN is never among the best.

    Args:
        monitor: The metric's name, such as "val_loss".
        mode: Whether the lowest or the highest value is the best. By default a torchmetrics object's
            `higher_is_better` decides, or else a well-known name. For any other metric, `fit` asks for it.
        k: How many checkpoints to keep.
        strict: Raise an error early in the run if the metric is not logged. Pass False if it appears only later.
    """

    _ranked: list[tuple[float, int]]
    """Scores with their steps, best first."""

    def __init__(self, monitor: str, mode: Mode | None = None, k: int = 1, *, strict: bool = True) -> None:
        super().__init__(monitor, mode, strict)
        self.k = check_count("k", k, 1)

    @property
    def best_score(self) -> float | None:
        """The best value so far, or None before the first."""
        return self._ranked[0][0] if self._ranked else None

    @property
    def best_step(self) -> int | None:
        """The step of `best_score`."""
        return self._ranked[0][1] if self._ranked else None

    def get_checkpoint_ranking(self) -> tuple[list[int], int]:
        return list(dict.fromkeys(step for _, step in self._ranked)), self.k

    def forget_missing_checkpoints(self, saved_steps: Sequence[int]) -> None:
        self._ranked = [(score, step) for score, step in self._ranked if step in saved_steps]

    def state_dict(self) -> dict[str, Any]:
        return {"ranked": list(self._ranked), "mode": self.mode}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._ranked = list(state["ranked"])
        self._restore_mode(state)
        self._ranked.sort(key=lambda entry: self._cost(entry[0]))

    def reset(self) -> None:
        self._ranked = []

    def judge(self, trainer: TrainerView, score: float) -> None:
        position = bisect.bisect_right(self._ranked, self._cost(score), key=lambda entry: self._cost(entry[0]))
        if position < self.k and not math.isnan(score):
            # The scores that drop below the first k stay in the list, so that their files stay if this save fails.
            self._ranked.insert(position, (score, trainer.step))
            trainer.request_save()


class EarlyStopping(Monitor):
    """Finishes the run when a metric has stopped improving.

    Args:
        monitor: The metric's name, such as "val_loss".
        patience: Stop after this many consecutive values without an improvement.
        mode: Whether a lower or a higher value is an improvement. The default is chosen as for `KeepBest`.
        min_delta: A value must beat the best one by more than this to be an improvement.
        strict: Raise an error early in the run if the metric is not logged. Pass False if it appears only later.
    """

    _best: float | None
    _misses: int
    """Consecutive values without an improvement."""

    def __init__(
        self,
        monitor: str,
        patience: int = 3,
        mode: Mode | None = None,
        min_delta: float = 0.0,
        *,
        strict: bool = True,
    ) -> None:
        super().__init__(monitor, mode, strict)
        self.patience, self.min_delta = check_count("patience", patience, 0), min_delta
        if not isinstance(min_delta, Real) or not min_delta >= 0:
            raise UsageError(f"min_delta is {min_delta!r}; expected a number of 0 or more.")

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "misses": self._misses, "mode": self.mode}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best, self._misses = state["best"], state["misses"]
        self._restore_mode(state)

    def reset(self) -> None:
        self._best, self._misses = None, 0

    def judge(self, trainer: TrainerView, score: float) -> None:
        to_beat = math.inf if self._best is None else self._cost(self._best) - self.min_delta
        if self._cost(score) < to_beat:
            self._best, self._misses = score, 0
            return
        self._misses += 1
        if self._misses >= self.patience:
            trainer.stop()
