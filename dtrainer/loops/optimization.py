"""What `configure_optimizers` returned, and its way through a checkpoint."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from dtrainer.errors import UsageError, listing
from dtrainer.loops.configuration import describe, sort_out
from dtrainer.loops.run import Run
from dtrainer.module import Schedule
from dtrainer.parallel.steps import require_method
from dtrainer.world.devices import Number, keep


class Optimization:
    def __init__(self, run: Run) -> None:
        self._run = run
        run.beat("in configure_optimizers")
        run.reseed("configure_optimizers")
        configure = require_method(run.model, "configure_optimizers", "self", "fit")
        self.optimizers, self.schedules = sort_out(configure(), run.model)
        self.scaler = torch.amp.GradScaler(run.world.device.type) if run.settings.precision == "fp16" else None
        self._configured = dict(describe(self.optimizers, self.schedules))
        self._counts = [0] * len(self.schedules)
        self._scores: list[list[float]] = [[] for _ in self.schedules]
        """What each schedule has been through, so that a new one can be brought to the same place."""
        self._rates = {optimizer: _rate(optimizer) for optimizer in self.optimizers}

    def update(self, optimizer: Optimizer) -> None:
        self._rates[optimizer] = _rate(optimizer)
        optimizer.step()

    def rates(self) -> dict[str, float]:
        """The rate last used by each optimizer's first group."""
        return {f"lr/{index}" if index else "lr": float(rate) for index, rate in enumerate(self._rates.values())}

    def step_schedules(self, every: str, optimizers: list[Optimizer]) -> None:
        for index, schedule in enumerate(self.schedules):
            if schedule.every == every and schedule.scheduler.optimizer in optimizers:
                schedule.scheduler.step()
                self._counts[index] += 1

    def step_plateaus(self, row: Mapping[str, Any]) -> None:
        for schedule, scores in zip(self.schedules, self._scores, strict=True):
            if schedule.monitor and schedule.monitor in row:
                scores.append(row[schedule.monitor])
                schedule.scheduler.step(scores[-1])

    def state(self) -> dict[str, Any]:
        """All but the optimizers' own state, which `parallel` gets and sets."""
        return {
            "configured": self._configured,
            "rates": list(self.rates().values()),
            "scaler": self.scaler.state_dict() if self.scaler else None,
            "schedules": [
                {
                    "kind": _kind(schedule),
                    "state": schedule.scheduler.state_dict(),
                    "count": count,
                    "scores": scores,
                }
                for schedule, count, scores in zip(self.schedules, self._counts, self._scores, strict=True)
            ],
        }

    def load(self, saved: Mapping[str, Any], new_total: bool, goes_on: bool) -> list[str]:
        """Restore the saved state. Where the configuration has changed, the new one holds; returns how."""
        own, before = saved["optimization"], saved["optimization"]["configured"]
        changes = {name: value for name, value in self._configured.items() if before.get(name, value) != value}
        kinds = [_kind(schedule) for schedule in self.schedules]
        has_new_schedules = kinds != [schedule["kind"] for schedule in own["schedules"]]
        renew = has_new_schedules or (goes_on and bool(changes or (new_total and kinds)))
        self._check_fit(saved["optimizers"], [name for name in changes if name.endswith("class")], before)

        for optimizer, state in zip(self.optimizers, saved["optimizers"], strict=True):
            fresh = [dict(group) for group in optimizer.param_groups]
            self._run.parallel.set_optimizer_state(optimizer, state)
            for group, configured in zip(optimizer.param_groups, fresh, strict=True) if renew else ():
                group.update(configured)
        if self.scaler and own["scaler"]:
            self.scaler.load_state_dict(own["scaler"])
        self._rates = dict(zip(self.optimizers, own["rates"], strict=True))
        if has_new_schedules:
            passed = {"step": saved["step"], "epoch": saved["epoch"] - saved["clock"]["in_epoch"], None: 0}
            self._counts = [passed[schedule.every] for schedule in self.schedules]
        else:
            self._counts = [schedule["count"] for schedule in own["schedules"]]
            self._scores = [schedule["scores"] for schedule in own["schedules"]]
        if not renew:
            for schedule, theirs in zip(self.schedules, own["schedules"], strict=True):
                schedule.scheduler.load_state_dict(theirs["state"])
            return []
        self._replay()
        notes = [
            f"{name} was {before[name]} and is now {value}; the new value holds." for name, value in changes.items()
        ]
        return notes + ["The schedule is made anew and stepped up to this position."] * bool(kinds)

    def _replay(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            warnings.filterwarnings("ignore", "Seems like `optimizer.step")
            # In turns, as they ran: two schedulers of one optimizer may each build on the other's rate.
            for done in range(max(self._counts, default=0)):
                self._run.beat()
                for schedule, count in zip(self.schedules, self._counts, strict=True):
                    if done < count:
                        schedule.scheduler.step()
            for schedule, scores in zip(self.schedules, self._scores, strict=True):
                for score in scores:
                    schedule.scheduler.step(score)

    def _check_fit(self, states: list[dict[str, Any]], other_classes: list[str], before: Mapping[str, Any]) -> None:
        theirs = [[len(group["params"]) for group in state["param_groups"]] for state in states]
        ours = [[len(group["params"]) for group in optimizer.param_groups] for optimizer in self.optimizers]
        faults = [f"{name} was {before[name]} and is now {self._configured[name]}" for name in other_classes]
        faults += [f"their groups had {theirs} parameters and now have {ours}"] * (theirs != ours)
        if faults:
            raise UsageError(
                f"The checkpoint's optimizers are not those of configure_optimizers: {listing(faults)}. Configure "
                "them as before, or load only the checkpoint's weights and train in a new run_dir."
            )


def _kind(schedule: Schedule) -> str:
    return f"{type(schedule.scheduler).__name__}/{schedule.every or schedule.monitor}"


def _rate(optimizer: Optimizer) -> Number:
    rate = optimizer.param_groups[0].get("lr")
    return keep(rate) if isinstance(rate, torch.Tensor) else rate or 0.0
