"""Steps the learning rate schedulers."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from dtrainer.metrics.rows import Row, readable
from dtrainer.module import Schedule
from dtrainer.state import TrainingState


class Schedulers:
    """Steps each `Schedule` when it is due, and records when that was.

    The record is for a resume with other settings, such as a higher `max_steps`. The saved scheduler states do not fit
    the new schedulers then, so `replay` steps the new ones as the old ones were stepped. A parameter group that a
    callback added joins the replay where it joined the run.
    """

    def __init__(self, schedules: Sequence[Schedule], state: TrainingState, heartbeat: Callable[[], None]) -> None:
        self._schedules, self._state, self._heartbeat = schedules, state, heartbeat
        self._updated: list[Optimizer] = []
        self._step_counts = [0] * len(schedules)
        """How often each schedule with every="step" has stepped."""
        self._history: list[tuple[int, int, list[float]]] = []
        """Each step of the other schedules: the run's step, the schedule's index, and the arguments of `step`.
        For a schedule that monitors a metric, no arguments means that it forgot its scores."""
        self._added_groups: list[tuple[int, int, int, float]] = []
        """For each added group: the index of the schedule that first stepped with it, how often that had stepped
        before, the group's index, and the rate that it had then."""
        self._known_groups = [len(self._groups(index)) for index in range(len(schedules))]
        """How many groups of each schedule's optimizer were configured, or are in `_added_groups`."""

    def mark_updated(self, optimizers: list[Optimizer]) -> None:
        """Note that these optimizers made an update in the current step."""
        self._updated += optimizers

    def after_step(self) -> None:
        """Step the schedules with every="step". A schedule does not step if its optimizer's update was skipped."""
        for index, schedule in enumerate(self._schedules):
            if schedule.every == "step" and schedule.scheduler.optimizer in self._updated:
                self._record_added_groups(index)
                schedule.scheduler.step()
                self._step_counts[index] += 1
        self._updated.clear()

    def after_epoch(self) -> None:
        for index, schedule in enumerate(self._schedules):
            if schedule.every == "epoch":
                self._step_and_record(index, [])

    def after_row(self, row: Row) -> None:
        for index, schedule in enumerate(self._schedules):
            if schedule.monitor and (name := readable(schedule.monitor)) in row:
                self._step_and_record(index, [row[name]])

    def forget_scores(self, metrics: Collection[str]) -> None:
        """Make each `ReduceLROnPlateau` that monitors one of these metrics forget its best score. It keeps its rate."""
        for index, schedule in enumerate(self._schedules):
            if schedule.monitor and readable(schedule.monitor) in metrics:
                self._step_and_record(index, [])

    def get_monitored_metrics(self) -> dict[str, str]:
        """Return the metrics that strict schedules need, in the form of `CallbackRunner.get_monitored_metrics`."""
        return {readable(each.monitor): "A Schedule" for each in self._schedules if each.monitor and each.strict}

    def get_monitor_modes(self) -> list[tuple[str, str, str]]:
        """Like `CallbackRunner.get_monitor_modes`."""
        return [
            (type(each.scheduler).__name__, readable(each.monitor), each.scheduler.mode)
            for each in self._schedules
            if each.monitor
        ]

    def kinds(self) -> list[str]:
        """Return each scheduler's class and interval, such as "StepLR/epoch"."""
        return [f"{type(each.scheduler).__name__}/{each.every or each.monitor}" for each in self._schedules]

    def state_dict(self) -> dict[str, Any]:
        states = [schedule.scheduler.state_dict() for schedule in self._schedules]
        state = {"kinds": self.kinds(), "states": states, "step_counts": self._step_counts, "history": self._history}
        return state | {"added_groups": self._added_groups} if self._added_groups else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._load_record(state)
        for schedule, saved in zip(self._schedules, state["states"], strict=True):
            schedule.scheduler.load_state_dict(saved)

    def replay(self, state: Mapping[str, Any]) -> None:
        """Step the new schedulers up to the current step, in the original order: each may build on another's rate."""
        if state["kinds"] == self.kinds():
            self._load_record(state)
            self._extend_base_rates(state["states"])
        else:
            self._assume_history()
        # The record does not say when these groups were added, so they continue from their saved rates.
        unrecorded = [
            (group, float(group["lr"]))
            for index, known in enumerate(self._known_groups)
            for group in self._groups(index)[known:]
        ]
        steps_made = [0] * len(self._schedules)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            warnings.filterwarnings("ignore", "Seems like `optimizer.step")
            for index, arguments in self._recorded_steps():
                for schedule_index, steps_before, group_index, rate in self._added_groups:
                    if (schedule_index, steps_before) == (index, steps_made[index]):
                        _set_rate(self._groups(index)[group_index], rate)
                self._step(index, arguments)
                steps_made[index] += 1
        for group, rate in unrecorded:
            _set_rate(group, rate)

    def _recorded_steps(self) -> Iterator[tuple[int, list[float]]]:
        """Yield the schedule's index and the arguments for each call of a scheduler's `step` so far, in order."""
        history_by_step = defaultdict(list)
        for step, index, arguments in self._history:
            history_by_step[step].append((index, arguments))
        for step in range(1, self._state.step + 1):
            self._heartbeat()
            yield from ((index, []) for index, count in enumerate(self._step_counts) if step <= count)
            yield from history_by_step.get(step, [])

    def _load_record(self, state: Mapping[str, Any]) -> None:
        self._step_counts, self._history = state["step_counts"], state["history"]
        self._added_groups = state.get("added_groups", [])
        for index, _, group_index, _ in self._added_groups:
            self._set_known_groups(index, group_index + 1)

    def _extend_base_rates(self, saved_states: Sequence[Mapping[str, Any]]) -> None:
        """Restore the base rates that a callback appended for its groups, as CosineAnnealingWarmRestarts needs."""
        for schedule, saved in zip(self._schedules, saved_states, strict=True):
            base_rates = getattr(schedule.scheduler, "base_lrs", [])
            base_rates += saved.get("base_lrs", [])[len(base_rates) :]

    def _assume_history(self) -> None:
        """The saved record is of other schedulers. Count one step of the new ones for each step or epoch so far."""
        step = self._state.step
        self._step_counts = [step if schedule.every == "step" else 0 for schedule in self._schedules]
        by_epoch = [index for index, schedule in enumerate(self._schedules) if schedule.every == "epoch"]
        self._history = [(step, index, []) for index in by_epoch * self._state.completed_epochs]

    def _step_and_record(self, index: int, arguments: list[float]) -> None:
        self._record_added_groups(index)
        self._step(index, arguments)
        self._history.append((self._state.step, index, arguments))

    def _step(self, index: int, arguments: list[float]) -> None:
        schedule = self._schedules[index]
        if schedule.monitor and not arguments:
            schedule.scheduler.best, schedule.scheduler.num_bad_epochs = schedule.scheduler.mode_worse, 0
        else:
            schedule.scheduler.step(*arguments)

    def _record_added_groups(self, index: int) -> None:
        """Call this before a schedule steps."""
        groups, known = self._groups(index), self._known_groups[index]
        if len(groups) > known:
            steps_before = self._step_counts[index] + sum(each == index for _, each, _ in self._history)
            self._added_groups += [(index, steps_before, n, float(groups[n]["lr"])) for n in range(known, len(groups))]
            self._set_known_groups(index, len(groups))

    def _set_known_groups(self, index: int, count: int) -> None:
        """Set the count for all schedules that have this one's optimizer."""
        for other in range(len(self._schedules)):
            if self._groups(other) is self._groups(index):
                self._known_groups[other] = count

    def _groups(self, index: int) -> list[dict[str, Any]]:
        return self._schedules[index].scheduler.optimizer.param_groups


def _set_rate(group: dict[str, Any], rate: float) -> None:
    if isinstance(group["lr"], Tensor):
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate
