"""Checks and describes what `configure_optimizers` returned."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from dtrainer.errors import UsageError, UsageTypeError, listing
from dtrainer.hosting import hooks_of
from dtrainer.module import Schedule


def split_and_check(returned: Any, model: nn.Module) -> tuple[list[Optimizer], list[Schedule]]:
    """Return the optimizers and the schedules in the result of `configure_optimizers`."""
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
            'optimizer, or a flat list such as [optimizer, dt.Schedule(scheduler, every="epoch")].'
        )
    if any(schedule.scheduler.optimizer not in optimizers for schedule in schedules):
        raise UsageError("configure_optimizers returned a Schedule without its optimizer. Return both.")
    for optimizer in () if hooks_of(model).saves_outside_tensors else optimizers:
        _check_optimizer(optimizer, model)
    return optimizers, schedules


def _check_optimizer(optimizer: Optimizer, model: nn.Module) -> None:
    name = type(optimizer).__name__
    if not set(parameters_of(optimizer)) <= set(model.parameters()):
        raise UsageError(
            f"{name} has a parameter that is not the module's, so it would be neither synchronised between the ranks "
            "nor saved. Make it, or the module that contains it, an attribute in __init__."
        )


def parameters_of(*optimizers: Optimizer) -> list[Tensor]:
    """Return the parameters of these optimizers, each once."""
    # By id, since this runs in every step and hashing a tensor is slow.
    by_id = {id(each): each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]}
    return list(by_id.values())


def describe(optimizers: list[Optimizer], schedules: list[Schedule]) -> Iterator[tuple[str, str]]:
    """Yield the name and the value of each setting before the first step, such as ("Optimizer 0's lr", "0.01").

    Checkpoints store these, so that a resume can tell which settings were changed. The names must stay as they are.
    """
    for index, optimizer in enumerate(optimizers):
        yield class_setting_name(index), type(optimizer).__name__
        for group_index, group in enumerate(optimizer.param_groups):
            # A scheduler has already scaled `lr`, and keeps the configured value as `initial_lr`.
            settings = {**group, "lr": group.get("initial_lr", group.get("lr"))}
            for key in sorted(settings.keys() - {"params", "param_names", "initial_lr"}):
                yield from _flatten(group_setting_name(index, group_index, key), settings[key])
    for index, schedule in enumerate(schedules):
        for key, value in schedule.scheduler.state_dict().items():
            yield from _flatten(f"Schedule {index}'s {key}", value)


def class_setting_name(optimizer_index: int) -> str:
    """Return the name under which `describe` yields an optimizer's class."""
    return f"Optimizer {optimizer_index}'s class"


def group_setting_name(optimizer_index: int, group_index: int, key: str) -> str:
    """Return the name under which `describe` yields one key of a parameter group."""
    group = f", group {group_index}" if group_index else ""
    return f"Optimizer {optimizer_index}{group}'s {key}"


def _flatten(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yield a plain value or a list of them as text, and look inside other containers. Leave out other objects."""
    value = sorted(value.elements()) if isinstance(value, Counter) else value
    is_sequence = isinstance(value, list | tuple)
    parts = [_scalar_to_python(part) for part in (value if is_sequence else [value])]
    if all(isinstance(part, int | float | str | None) for part in parts):
        yield name, str(parts if is_sequence else parts[0])
    elif is_sequence or isinstance(value, Mapping):
        for key, item in enumerate(value) if is_sequence else value.items():
            yield from _flatten(f"{name}.{key}", item)


def _scalar_to_python(value: Any) -> Any:
    return value.item() if getattr(value, "ndim", None) == 0 else value
