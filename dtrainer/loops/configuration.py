"""Checks and describes what `configure_optimizers` returned."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from dtrainer.errors import UsageError, UsageTypeError, listing
from dtrainer.module import Schedule


def sort_out(returned: Any, model: torch.nn.Module) -> tuple[list[Optimizer], list[Schedule]]:
    items = list(returned) if isinstance(returned, list | tuple) else [returned]
    optimizers = [item for item in items if isinstance(item, Optimizer)]
    schedules = [item for item in items if isinstance(item, Schedule)]
    for item in items:
        if not isinstance(item, Optimizer | Schedule) and hasattr(item, "optimizer"):
            raise UsageTypeError(
                f"configure_optimizers returned a bare {type(item).__name__}, and its interval cannot be guessed. Wrap "
                'it: dt.Schedule(scheduler, every="step") or every="epoch", or monitor="val_loss" for a plateau.'
            )
    if not optimizers or len(optimizers) + len(schedules) < len(items):
        raise UsageTypeError(
            f"configure_optimizers returned {listing(type(item).__name__ for item in items) or 'nothing'}; expected an "
            "optimizer, or a flat list of optimizers and dt.Schedule objects."
        )
    if any(schedule.scheduler.optimizer not in optimizers for schedule in schedules):
        raise UsageError("configure_optimizers returned a Schedule without its optimizer. Return both.")
    own = set(model.parameters())
    for optimizer in optimizers:
        name = type(optimizer).__name__
        if any(parameter not in own for group in optimizer.param_groups for parameter in group["params"]):
            raise UsageError(
                f"{name} has a parameter that is not the module's, which would be neither summed over the ranks "
                "nor saved. Make it, or the module that holds it, an attribute in __init__."
            )
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        if closure is not None and closure.default is inspect.Parameter.empty:
            raise UsageTypeError(f"{name} needs a closure, which the trainer does not give. Use another optimizer.")
    return optimizers, schedules


def describe(optimizers: list[Optimizer], schedules: list[Schedule]) -> Iterator[tuple[str, Any]]:
    """The plain settings of the optimizers and schedulers, before any step."""
    for index, optimizer in enumerate(optimizers):
        owner = "The optimizer" if len(optimizers) == 1 else f"Optimizer {index}"
        yield f"{owner}'s class", type(optimizer).__name__
        for number, group in enumerate(optimizer.param_groups):
            where = f" in group {number}" if len(optimizer.param_groups) > 1 else ""
            # A scheduler has already scaled `lr`, and keeps the configured one beside it.
            settings = {
                **group,
                "lr": float(group.get("initial_lr", group.get("lr")) or 0),
                "initial_lr": None,
            }
            yield from ((f"{owner}'s {name}{where}", value) for name, value in _plain_items(settings))
    for index, schedule in enumerate(schedules):
        items = _plain_items(schedule.scheduler.state_dict())
        yield from ((f"Schedule {index}'s {name}", value) for name, value in items if name[0] != "_")


def _plain_items(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        parts = value if isinstance(value, tuple) else [value]
        if all(isinstance(part, int | float | str) for part in parts):
            yield name, value
