"""Checks that the metrics which callbacks and schedulers monitor are logged."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping

from dtrainer.distributed import World
from dtrainer.errors import UsageError, listing
from dtrainer.metrics.recorder import Recorder
from dtrainer.state import TrainingState


class MonitoredMetrics:
    """Checks once that each monitored metric is logged, as soon as both a training step and a validation have run.

    Args:
        wanted: What monitors each metric, such as {"val_loss": "KeepBest"}.
        modes: Who monitors which metric in which mode, such as ("KeepBest", "val_loss", "min").
        higher_is_better: What the torchmetrics objects say of their results. Rank 0's grows as rows are written.
        known: Names that count as logged already: the trainer's own, and those from the sanity check.
        needs_validation: The run validates, and no sanity check has shown which names that logs.
        state: Has the names of the rows so far.
        recorder: Has the names that training has logged since the last row.
        world: Every rank must call each method.
    """

    def __init__(
        self,
        wanted: Mapping[str, str],
        modes: list[tuple[str, str, str]],
        higher_is_better: Mapping[str, bool],
        known: Iterable[str],
        needs_validation: bool,
        state: TrainingState,
        recorder: Recorder,
        world: World,
    ) -> None:
        self._wanted, self._known, self._needs_validation = wanted, set(known), needs_validation
        self._state, self._recorder, self._world = state, recorder, world
        self._unchecked_modes, self._higher_is_better = modes, higher_is_better
        self._is_checked = False

    def warn_of_wrong_modes(self) -> None:
        for entry in [each for each in self._unchecked_modes if each[1] in self._higher_is_better]:
            self._unchecked_modes.remove(entry)
            owner, name, mode = entry
            right_mode, better = ("max", "higher") if self._higher_is_better[name] else ("min", "lower")
            if mode != right_mode:
                warnings.warn(
                    f'{owner} monitors {name!r} with mode="{mode}", but that torchmetrics object says that {better} is '
                    f'better. Pass mode="{right_mode}".',
                    stacklevel=2,
                )

    def after_step(self) -> None:
        if not self._is_checked and not self._needs_validation:
            self._check()

    def after_validation(self) -> None:
        if not self._is_checked:
            self._check()

    def _check(self) -> None:
        self._is_checked = True
        logged = self._known | self._state.metrics.keys()
        missing = [name for name in self._wanted if name not in logged and not name.startswith("sys/")]
        (missing_on_any_rank,) = self._world.sync.point("the check of monitored metrics", [len(missing)])
        if not missing_on_any_rank:
            return
        logged |= self._recorder.names("the check of monitored metrics")
        for name in missing:
            if name not in logged:
                names = listing(sorted(name for name in logged if not name.startswith("sys/")), 40)
                raise UsageError(
                    f"{self._wanted[name]} monitors {name!r}, which has not been logged. Logged so far: {names}. "
                    "Log it or correct the name. Pass strict=False for a metric that appears later."
                )
