"""The training loop."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from dtrainer.callbacks.runner import CallbackRunner
from dtrainer.checkpoint.saver import Saver
from dtrainer.config import TrainerConfig
from dtrainer.data.micro_batch import StepInfo
from dtrainer.distributed import World
from dtrainer.distributed.sync import Synchronizer
from dtrainer.loggers.progress import Progress
from dtrainer.metrics.rows import Row
from dtrainer.metrics.timer import StepTimer
from dtrainer.state import TrainingState
from dtrainer.train.checks import DriftCheck, MissingUpdates, SlowRanks, UnoptimizedParameters
from dtrainer.train.data import TrainingData
from dtrainer.train.evaluate import Evaluation
from dtrainer.train.finite import FiniteCheck
from dtrainer.train.monitored import MonitoredMetrics
from dtrainer.train.optim.modes import OptimizerModes
from dtrainer.train.optim.schedulers import Schedulers
from dtrainer.train.rows import TrainingRows
from dtrainer.train.spikes import SpikeCheck
from dtrainer.train.step import TrainStep
from dtrainer.train.validation_setup import ValidationSetup


@dataclass(kw_only=True)
class FitLoop:
    """Decides what happens after each step, and in which order.

    Every decision here uses only `state`, `config` and what the ranks agreed on at a sync point. Those are equal on all
    ranks, so all ranks take the same branches, and make the same collectives.
    """

    state: TrainingState
    config: TrainerConfig
    world: World
    data: TrainingData
    before_step: Callable[[], None]
    train_step: TrainStep
    validation: Evaluation | None
    validation_setup: ValidationSetup
    schedulers: Schedulers
    optimizer_modes: OptimizerModes
    callbacks: CallbackRunner
    rows: TrainingRows
    saver: Saver
    finite: FiniteCheck
    spikes: SpikeCheck | None
    slow_ranks: SlowRanks
    drift: DriftCheck
    monitored: MonitoredMetrics
    missing_updates: MissingUpdates
    unoptimized: UnoptimizedParameters
    timer: StepTimer
    progress: Progress
    should_validate: Callable[[bool], bool] | None = None
    """Replaces the loop's own rule. It gets whether `validate_every` is due."""

    def __post_init__(self) -> None:
        self._sync, self._first_step = self.world.sync, self.state.step
        self._due = DueIntervals(self.config, self.state, self._sync)

    def run(self) -> None:
        """Train until the run is finished, `max_time` is up or a signal arrives. Then save."""
        self.optimizer_modes.train()
        if self.state.validation_due:  # A signal interrupted the last launch's validation.
            self._finish_step()
        while not self._launch_is_ending():
            self._run_epoch()
        if self._run_is_finishing():
            # If stop() was called after the last step's row or validation was found not due, both are due now.
            self._finish_step()
        self.state.stopped = self.state.stopped or self._sync.stop_agreed
        self.state.finished = self._run_is_finishing() and not self.state.validation_due
        if self.state.step:
            self._save(wait=True)
        self.optimizer_modes.eval()

    def _run_epoch(self) -> None:
        """Run a new epoch, or the rest of the one that a resume finds in progress."""
        if not self.state.in_epoch:
            self._start_epoch()
        with self.data.open_epoch(self.timer) as prefetcher:
            self._due.epoch_length = self.data.epoch_length()
            if not self.train_step.start_epoch(prefetcher, self.data.shard()):
                self.data.end_epoch_without_step()
                self._finish_step()
            while self.state.in_epoch and not self._launch_is_ending():
                self.before_step()
                step = self.train_step(prefetcher)
                self._advance(step)
                self._finish_step()

    def _finish_step(self) -> None:
        """Log, validate and end the epoch, each if it is due and not yet done at this step. Then save if due."""
        self._log_if_due()
        self._validate_if_due()
        self._end_epoch_if_due()
        self._save_if_due()

    def _launch_is_ending(self) -> bool:
        """Whether this launch ends now. If the run is not finishing too, the next launch resumes it."""
        max_time = self.config.max_time
        # Each launch makes at least one step, or a run with a very short max_time would never get anywhere.
        is_out_of_time = (
            max_time is not None and self._sync.elapsed_s >= max_time and self.state.step > self._first_step
        )
        return is_out_of_time or self._sync.signal is not None or self._run_is_finishing()

    def _run_is_finishing(self) -> bool:
        """Whether the run has reached its limit, or `trainer.stop()` was called."""
        return self.state.stopped or self._sync.stop_agreed or self.config.limit_reached(self.state)

    def _start_epoch(self) -> None:
        self.state.start_epoch()
        self.progress.start_epoch(self.state.epoch, self.config.max_epochs)
        self.callbacks.call("on_epoch_start")

    def _advance(self, step: StepInfo) -> None:
        """Count the step that was just made, and tell the callbacks."""
        if self.state.step == self._first_step:
            self.unoptimized.check()
            if self.config.checkpoint_every:  # Not earlier, since optimizers create their state in their first step.
                self.saver.reserve_memory("model", "optimizers")
        self.data.advance(step)
        self._due.step_batches = step.batches or 0
        self.progress.step()
        self.callbacks.call("on_step_end")
        self.world.heartbeat("between steps")
        self._sync.point_if_due()
        self.monitored.after_step()

    # Each of the next three ends with a sync point. So if a callback in it asks for a stop or a save, all ranks know
    # that at once, and act on it at this step.

    def _log_if_due(self) -> None:
        state = self.state
        ends_epoch = state.data_exhausted or self._run_is_finishing()
        if state.logged_step != state.step and (ends_epoch or self._due.is_due("log")):
            self.finite.raise_if_nonfinite()
            self.unoptimized.check()
            if self.spikes:
                self.spikes.add_to_row(self.rows.recorder)
            rows = [self.rows.write_training_row(ends_epoch)]
            self.slow_ranks.after_row(rows[0])
            self.missing_updates.after_row(rows[0], ends_epoch)
            state.logged_step = state.step
            self._due.mark_done("log")
        elif ends_epoch and state.epoch_logged_step != state.step:
            rows = self.rows.write_epoch_row()  # The run was stopped after this step's training row.
        else:
            return
        if ends_epoch:
            state.epoch_logged_step = state.step
        for row in rows:
            self._after_row(row)
        self._sync.point("the end of a training row")

    def _validate_if_due(self) -> None:
        state = self.state
        if self.validation is None:
            state.validation_due = False  # A launch that did validate may have saved it as True.
            return
        is_due = self._due.is_due("validate")
        is_due = self.should_validate(is_due) if self.should_validate else is_due or self._run_is_finishing()
        state.validation_due = (is_due or state.validation_due) and state.validated_step < state.step
        # After a signal the validation stays due. The checkpoint records that, and the next launch begins with it.
        if not state.validation_due or self._sync.signal:
            return
        self.finite.raise_if_nonfinite()
        with self.timer.measure("validation"), self.rows.recorder.torchmetrics_set_aside():
            self.drift.raise_if_ranks_differ(state.step)
            with self.optimizer_modes.evaluating():
                rows = self.validation.run(on_row=self.validation_setup.before_scores_are_used)
        if rows is not None:  # It is None if a signal interrupted the validation.
            state.validation_due, state.validated_step = False, state.step
            self._due.mark_done("validate")
            self.monitored.after_validation()
            self.validation_setup.after_validation()
            for row in rows:
                self._after_row(row)
        self._sync.point("the end of a validation")

    def _end_epoch_if_due(self) -> None:
        state = self.state
        if not (state.in_epoch and state.data_exhausted) or state.validation_due:
            return
        self.schedulers.after_epoch()
        with self.rows.separate_row() as rows:
            self.callbacks.call("on_epoch_end")
        for row in rows:
            self._after_row(row)
        self.rows.end_epoch()
        state.in_epoch = False
        self._sync.point("the end of an epoch")

    def _save_if_due(self) -> None:
        self.saver.request_save_if_needed()
        # If the launch is ending, `run` saves once it knows whether the run is finished.
        if (self._sync.save_agreed or self._due.is_due("save")) and not self._launch_is_ending():
            self._save(wait=False)

    def _save(self, wait: bool) -> None:
        self._due.mark_done("save")
        with self.timer.measure("saving"):
            self.drift.raise_if_ranks_differ(self.state.step)
            # A checkpoint's weights are those that were validated, so that it scores what it was kept for.
            with self.optimizer_modes.evaluating():
                self.finite.raise_if_weights_nonfinite(self.state.step)
                if self.spikes:
                    self.spikes.read_verdicts()
                if wait:
                    self.saver.save_and_wait()
                else:
                    self.saver.save()
            self._sync.save_agreed = False

    def _after_row(self, row: Row) -> None:
        self.monitored.before_row_is_used(row)
        self.schedulers.after_row(row)
        self.callbacks.call("on_metrics", row)


Action = Literal["log", "validate", "save"]


class DueIntervals:
    """Applies the three intervals to the current step. Times are rank 0's, so all ranks get the same answers."""

    def __init__(self, config: TrainerConfig, state: TrainingState, sync: Synchronizer) -> None:
        self.step_batches = 0
        """The number of batches in the last step, over all ranks. The loop keeps this and `epoch_length` up to date."""
        self.epoch_length: int | None = None
        self._intervals = {"log": config.log_every, "validate": config.validate_every, "save": config.checkpoint_every}
        self._state, self._sync = state, sync
        self._offset_s = state.elapsed_s - sync.elapsed_s
        """Turns the time since this call began into the run's training time over all launches."""

    def is_due(self, action: Action) -> bool:
        state = self._state
        waited_s = self._offset_s + self._sync.elapsed_s - state.last_done_s[action]
        return self._intervals[action].is_due(state, self.step_batches, self.epoch_length, waited_s)

    def mark_done(self, action: Action) -> None:
        """Restart the action's interval in time."""
        self._state.last_done_s[action] = self._state.elapsed_s = self._offset_s + self._sync.elapsed_s
