"""Checks that the metrics which callbacks and schedulers monitor are logged, and are ranked the right way."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from dtrainer.callbacks.runner import CallbackRunner
from dtrainer.checkpoint.saver import Saver
from dtrainer.distributed import World
from dtrainer.errors import UsageError, listing
from dtrainer.metrics.modes import refuse_wrong_mode
from dtrainer.metrics.recorder import Recorder
from dtrainer.metrics.rows import Row
from dtrainer.state import TrainingState
from dtrainer.train.optim.schedulers import Schedulers


class MonitoredMetrics:
    """Checks once that each monitored metric is logged, as soon as both a training step and a validation have run.

    It also settles each metric's mode, before a callback or a scheduler gets the first value.

    Args:
        callbacks: Some of them monitor a metric.
        schedulers: So do plateau schedulers.
        saver: Keeps the checkpoints that were the best in another mode.
        higher_is_better: What the torchmetrics objects say of their results. Rank 0's grows as they are computed.
        known: Names that count as logged already: the trainer's own, and those from the sanity check.
        needs_validation: The run validates, and no sanity check has shown which names that logs.
        state: Has the names of the rows so far.
        recorder: Has the names that training has logged since the last row.
        world: Every rank must call each method.
    """

    def __init__(
        self,
        callbacks: CallbackRunner,
        schedulers: Schedulers,
        saver: Saver,
        higher_is_better: Mapping[str, bool],
        known: Iterable[str],
        needs_validation: bool,
        state: TrainingState,
        recorder: Recorder,
        world: World,
    ) -> None:
        self._callbacks = callbacks
        self._schedulers = schedulers
        self._saver = saver
        self._higher_is_better = higher_is_better
        self._known = set(known)
        self._needs_validation = needs_validation
        self._state = state
        self._recorder = recorder
        self._world = world
        self._wanted = callbacks.get_monitored_metrics() | schedulers.get_monitored_metrics()
        """What monitors each metric, such as {"val_loss": "KeepBest"}."""
        self._unsettled = {*callbacks.get_monitors(), *(name for _, name, _ in schedulers.get_monitor_modes())}
        self._is_checked = False

    def before_row_is_used(self, row: Row) -> None:
        self._settle_modes(row)

    def after_step(self) -> None:
        if not self._is_checked and not self._needs_validation:
            self._check()
            self._settle_modes(self._known)

    def after_validation(self) -> None:
        if not self._is_checked:
            self._check()

    def _settle_modes(self, logged: Collection[str]) -> None:
        """`logged` is the same on all ranks. They communicate only when a monitored metric first appears."""
        names = sorted(name for name in self._unsettled if name in logged)
        if not names:
            return
        self._unsettled.difference_update(names)
        answers = self._world.broadcast({name: self._higher_is_better.get(name) for name in names})
        for name, higher_is_better in answers.items():
            with self._saver.keeping_best():
                self._callbacks.choose_mode(name, higher_is_better)
            self._refuse_wrong_modes(name, higher_is_better)

    def _refuse_wrong_modes(self, name: str, higher_is_better: bool | None) -> None:
        for owner, monitor, mode in self._callbacks.get_monitor_modes():
            if monitor == name:
                refuse_wrong_mode(owner, name, mode, higher_is_better, may_be_default=False)
        for owner, monitor, mode in self._schedulers.get_monitor_modes():
            if monitor == name:
                refuse_wrong_mode(owner, name, mode, higher_is_better, may_be_default=True)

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
