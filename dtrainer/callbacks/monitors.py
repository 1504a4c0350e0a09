"""Callbacks that follow one metric."""

from __future__ import annotations

import bisect
import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal

from dtrainer.callbacks.base import Callback, TrainerView
from dtrainer.errors import UsageError
from dtrainer.settings import choice, count


class Monitor(Callback):
    """Acts on each row of `fit` that holds its metric, so a score is never missing or stale."""

    def __init__(self, monitor: str, mode: Literal["min", "max"], strict: bool) -> None:
        if not isinstance(monitor, str) or not monitor:
            raise UsageError(f"monitor is {monitor!r}; expected the name of a metric, such as 'val_loss'.")
        self.monitor, self.mode, self.strict = monitor, mode, strict
        choice(self, "mode", ("min", "max"))
        self.reset()

    def reset(self) -> None:
        """Forget the scores of any earlier run."""
        raise NotImplementedError

    def judge(self, trainer: TrainerView, score: float) -> None:
        raise NotImplementedError

    def on_metrics(self, trainer: TrainerView, row: Mapping[str, Any]) -> None:
        if trainer.fitting and self.monitor in row:
            self.judge(trainer, row[self.monitor])

    def _cost(self, score: float) -> float:
        return score if self.mode == "min" else -score


class KeepBest(Monitor):
    """Keeps the checkpoints of the `k` best scores. `best.pt` leads to the best of the first `KeepBest`."""

    def __init__(self, monitor: str, mode: Literal["min", "max"] = "min", k: int = 1, *, strict: bool = True) -> None:
        super().__init__(monitor, mode, strict)
        self.k = k
        count(self, "k", 1)

    @property
    def best_score(self) -> float | None:
        return self._ranked[0][0] if self._ranked else None

    @property
    def best_step(self) -> int | None:
        return self._ranked[0][1] if self._ranked else None

    def reset(self) -> None:
        self._ranked: list[tuple[float, int]] = []

    def judge(self, trainer: TrainerView, score: float) -> None:
        place = bisect.bisect_right(self._ranked, self._cost(score), key=lambda entry: self._cost(entry[0]))
        if place < self.k and not math.isnan(score):
            # Beaten scores stay ranked, since their files stay if this step's save fails.
            self._ranked.insert(place, (score, trainer.step))
            trainer.request_save()

    def ranking(self) -> dict[str, Any]:
        return {"k": self.k, "steps": list(dict.fromkeys(step for _, step in self._ranked))}

    def keep_only(self, steps: list[int]) -> None:
        """Forget the scores whose checkpoints the run folder does not have."""
        self._ranked = [entry for entry in self._ranked if entry[1] in steps]

    def state_dict(self) -> dict[str, Any]:
        return {"ranked": list(self._ranked)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._ranked = sorted(state["ranked"], key=lambda entry: self._cost(entry[0]))


class EarlyStopping(Monitor):
    """Finishes the run after `patience` scores in a row that do not beat the best by more than `min_delta`."""

    def __init__(
        self,
        monitor: str,
        patience: int = 3,
        mode: Literal["min", "max"] = "min",
        min_delta: float = 0.0,
        *,
        strict: bool = True,
    ) -> None:
        super().__init__(monitor, mode, strict)
        self.patience, self.min_delta = patience, min_delta
        count(self, "patience", 0)
        if not isinstance(min_delta, Real) or not min_delta >= 0:
            raise UsageError(f"min_delta is {min_delta!r}; expected a number of 0 or more.")

    def reset(self) -> None:
        self._best: float | None = None
        self._misses = 0

    def judge(self, trainer: TrainerView, score: float) -> None:
        to_beat = math.inf if self._best is None else self._cost(self._best) - self.min_delta
        if self._cost(score) < to_beat:
            self._best, self._misses = score, 0
            return
        self._misses += 1
        if self._misses >= self.patience:
            trainer.stop()

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "misses": self._misses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best, self._misses = state["best"], state["misses"]
