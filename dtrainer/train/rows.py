"""Writes the rows of the phase "train"."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from dtrainer.callbacks.runner import CallbackRunner
from dtrainer.distributed import World
from dtrainer.errors import UsageError
from dtrainer.loggers.row_writer import RowWriter
from dtrainer.metrics.recorder import Recorder
from dtrainer.metrics.rows import Row, check_name
from dtrainer.metrics.timer import StepTimer
from dtrainer.module import Module
from dtrainer.train.optim.optimizers import Optimizers

UNLESS_LOGGED = "sys/unless_logged/"
"""In the recorder, marks a value of the trainer's whose column the user may take by logging that name."""


class TrainingRows:
    """Puts a training row together from the learning rates, the logged values and the `sys/` metrics.

    Args:
        model: The module whose `log` calls are recorded.
        world: Every rank must call each method.
        recorder: Records during all of `fit`, and so has everything that was logged since the last training row.
        timer: Supplies the `sys/` metrics.
        optimizers: Supply the `lr` columns.
        callbacks: May add columns.
        writer: Gets the finished rows.
    """

    def __init__(
        self,
        model: Module,
        world: World,
        recorder: Recorder,
        timer: StepTimer,
        optimizers: Optimizers,
        callbacks: CallbackRunner,
        writer: RowWriter,
    ) -> None:
        assert recorder.epoch is not None
        self.recorder, self._epoch = recorder, recorder.epoch
        self._model, self._world, self._timer = model, world, timer
        self._optimizers, self._callbacks, self._writer = optimizers, callbacks, writer

    def write_training_row(self, ends_epoch: bool) -> Row:
        """With `ends_epoch`, the row also gets what was logged with `on_epoch`."""
        self._world.heartbeat("making a training row")
        self.recorder.flush()  # So that the user's names come before the timer's.
        self._timer.record(self.recorder)
        logged = self.recorder.finish_row("a training row")
        if ends_epoch:
            logged |= self._reduce_epoch()
        defaults = self._optimizers.group_learning_rates()
        for name in [each for each in logged if each.startswith(UNLESS_LOGGED)]:
            defaults[name.removeprefix(UNLESS_LOGGED)] = logged.pop(name)
        earlier = self.recorder.earlier_names
        logged |= {name: value for name, value in defaults.items() if name not in earlier and name not in logged}
        values = self._timer.complete_row(self._optimizers.learning_rates() | logged)
        for name, value in self._callbacks.get_training_columns(dict(values)).items():
            values.setdefault(check_name(name), float(value))
        return self._writer.write("train", values)

    def write_epoch_row(self) -> list[Row]:
        """Give what was logged with `on_epoch` a row of its own. Without such values, the list is empty."""
        values = self._reduce_epoch()
        return [self._writer.write("train", values)] if values else []

    def end_epoch(self) -> None:
        """Forget what was logged with `on_epoch`. A row does not, since a run may finish mid-epoch and go on later."""
        self._epoch.clear()

    def _reduce_epoch(self) -> dict[str, float]:
        values = self._epoch.reduce("an epoch's last training row")
        if both := sorted(values.keys() & self.recorder.earlier_names):
            raise UsageError(f"{both[0]!r} is logged with on_epoch and without. Use two names.")
        return values

    @contextmanager
    def separate_row(self) -> Iterator[list[Row]]:
        """Give what the `with` block logs a row of its own. Afterwards the yielded list has that row, if there is one.

        This is for `on_epoch_end`. The epoch's last training row is written by then, and the next is another epoch's.
        """
        recorder = Recorder(self._model, self._world, self._writer.receiver("train"))
        rows: list[Row] = []
        with recorder.recording():
            yield rows
        if values := recorder.finish_row("the row of on_epoch_end"):
            rows.append(self._writer.write("train", values))
        for name in values:
            if name.startswith("grad_norm") and name not in self.recorder.earlier_names:
                self.recorder.add(name, 0.0, weight=0.0)  # Adds no value, but marks the name as the user's.
