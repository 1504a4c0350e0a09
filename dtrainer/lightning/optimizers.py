"""Turns each form that Lightning's `configure_optimizers` may return into an optimizer and its schedules."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from dtrainer.errors import UsageError, UsageTypeError, listing
from dtrainer.lightning.support import defines
from dtrainer.metrics.rows import readable
from dtrainer.module import Schedule, needs_closure

_OPTIONS = ("scheduler", "interval", "frequency", "monitor", "strict", "name", "reduce_on_plateau")
_DEFAULTS: dict[str, Any] = {"interval": "epoch", "frequency": 1, "strict": True}


class PacedScheduler:
    """A scheduler with Lightning's options, such as `frequency`. Checkpoints store this class's name.

    The trainer calls `step` after every step or epoch, and `_ticks` counts those calls. At every `frequency`-th one,
    the module's `lr_scheduler_step` steps the real scheduler.
    """

    def __init__(self, module: Any, options: Mapping[str, Any]) -> None:
        self._module, self.scheduler, self.name = module, options["scheduler"], options.get("name")
        self.interval, self.frequency = options.get("interval", "epoch"), options.get("frequency", 1)
        self.monitor, self.strict = readable(options.get("monitor") or ""), options.get("strict", True)
        self.reduce_on_plateau = options.get("reduce_on_plateau", isinstance(self.scheduler, ReduceLROnPlateau))
        self._ticks = 0
        self.scores: dict[int, float] = {}
        """The metric that a plateau scheduler got at each tick, so that a resume can replay it."""
        self.forgot_after: list[int] = []
        """The ticks after whose scores it started afresh, likewise."""
        kind = type(self.scheduler).__name__
        if not hasattr(self.scheduler, "optimizer"):
            raise UsageTypeError(f"configure_optimizers returned a {kind} as a scheduler; expected one like StepLR.")
        if self.interval not in ("step", "epoch") or not isinstance(self.frequency, int) or self.frequency < 1:
            raise UsageError(
                f'{kind} has interval {self.interval!r} and frequency {self.frequency!r}; expected "step" or '
                '"epoch", and a whole number from 1.'
            )
        if self.reduce_on_plateau and not self.monitor:
            raise UsageError(f'{kind} needs a metric to monitor. Add "monitor": "val_loss" beside it.')
        self.optimizer = self.scheduler.optimizer

    def as_schedule(self) -> Schedule:
        is_plain = self.frequency == 1 and not self.reduce_on_plateau and not defines(self._module, "lr_scheduler_step")
        return Schedule(self.scheduler if is_plain else self, every=self.interval)

    def step(self) -> None:
        self._ticks += 1
        if self._ticks % self.frequency == 0 and (not self.reduce_on_plateau or self._ticks in self.scores):
            self._module.lr_scheduler_step(self.scheduler, self.scores.get(self._ticks))
        if self._ticks in self.forgot_after:
            self._forget_best()

    def forget_scores(self, metrics: Collection[str]) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau) and self.monitor in metrics and self.scores:
            self.forgot_after.append(max(self.scores))
            self._forget_best()

    def _forget_best(self) -> None:
        self.scheduler.best, self.scheduler.num_bad_epochs = self.scheduler.mode_worse, 0

    def step_on_plateau(self, metrics: Mapping[str, float]) -> None:
        """Step a plateau scheduler for the last tick. That had to wait until the validation after it was done."""
        if not self.reduce_on_plateau or not self._ticks or self._ticks % self.frequency or self._ticks in self.scores:
            return
        if self.monitor in metrics:
            self.scores[self._ticks] = metrics[self.monitor]
            self._module.lr_scheduler_step(self.scheduler, metrics[self.monitor])
        elif self.strict:
            raise missing_monitor_error(self, metrics)

    def state_dict(self) -> dict[str, Any]:
        return {**self.scheduler.state_dict(), "_ticks": self._ticks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._ticks = state["_ticks"]
        self.scheduler.load_state_dict({name: value for name, value in state.items() if name != "_ticks"})


def call_configure_optimizers(module: Any) -> tuple[list[Any], list[dict[str, Any]]]:
    """Return the optimizers, and each scheduler in a dict with its options."""
    if not defines(module, "configure_optimizers"):
        raise UsageTypeError(f"{type(module).__name__} has no configure_optimizers, which fit needs. Define it.")
    returned = module.configure_optimizers()
    items = list(returned) if isinstance(returned, list | tuple) else [] if returned is None else [returned]
    optimizers, schedulers = items, []
    if len(items) == 2 and isinstance(items[0], list):
        optimizers, given = items[0], items[1] if isinstance(items[1], list) else [items[1]]
        schedulers = [(scheduler, None) for scheduler in given]
    elif all(isinstance(config, Mapping) for config in items):
        for config in items:
            _check_keys("The dict from configure_optimizers", config, ("optimizer", "lr_scheduler", "monitor"))
            _refuse_misplaced_options(config)
        optimizers = [config["optimizer"] for config in items]
        schedulers = [(config.get("lr_scheduler"), config.get("monitor")) for config in items]
    options = [
        {"monitor": monitor, **(each if isinstance(each, Mapping) else {"scheduler": each})}
        for each, monitor in schedulers
        if each is not None
    ]
    for each in options:
        _check_keys("A scheduler's dict", each, _OPTIONS)
        if getattr(each["scheduler"], "optimizer", None) not in (None, *optimizers):
            raise UsageError(
                f"{type(each['scheduler']).__name__} belongs to an optimizer that configure_optimizers did not return, "
                "so it would change nothing. Give it the returned one."
            )
    return optimizers, options


def configure(module: Any) -> tuple[Optimizer, list[PacedScheduler]]:
    """For `dt.Trainer`, which steps the optimizer itself."""
    optimizers, options = call_configure_optimizers(module)
    if len(optimizers) != 1 or not isinstance(optimizers[0], Optimizer):
        raise UsageTypeError(
            f"configure_optimizers returned {listing(type(each).__name__ for each in optimizers) or 'nothing'}; "
            "expected one optimizer. For several, use dtrainer.lightning.Trainer."
        )
    if needs_closure(optimizers[0]):
        raise UsageTypeError(
            f"{type(optimizers[0]).__name__} needs a closure, which would repeat the module's hooks for each batch. "
            "Use another optimizer, or dtrainer.lightning.Trainer."
        )
    return optimizers[0], [PacedScheduler(module, each) for each in options]


def missing_monitor_error(config: Any, metrics: Collection[str]) -> UsageError:
    names = listing(sorted(name for name in metrics if not name.startswith("sys/")), 40)
    return UsageError(
        f"{type(config.scheduler).__name__} monitors {config.monitor!r}, which has not been logged yet. Logged "
        f'so far: {names or "nothing"}. Correct the name, log or validate sooner, or add "strict": False.'
    )


def _check_keys(what: str, config: Mapping[str, Any], known: tuple[str, ...]) -> None:
    """Lightning ignores an unknown key. That is an error here if the key may have been meant as a known one."""
    unknown = [key for key in config if key not in (*known, *_DEFAULTS)]
    seen = f"{what} has the keys {listing(config)}; expected {known[0]}, and any of {listing(known[1:])}."
    if known[0] not in config or any(difflib.get_close_matches(str(key), known, cutoff=0.7) for key in unknown):
        raise UsageError(seen)
    if unknown:
        warnings.warn(f"{seen} The others are ignored.", stacklevel=2)


def _refuse_misplaced_options(config: Mapping[str, Any]) -> None:
    inner = config.get("lr_scheduler")
    in_effect = _DEFAULTS | (dict(inner) if isinstance(inner, Mapping) else {})
    for key in _DEFAULTS:
        if inner is not None and config.get(key, in_effect[key]) != in_effect[key]:
            raise UsageError(
                f"The dict from configure_optimizers has {key}={config[key]!r} beside the scheduler, where it has no "
                f'effect. Write "lr_scheduler": {{"scheduler": scheduler, "{key}": {config[key]!r}}}.'
            )
