"""Gives an optimizer's parameters the same order on all ranks and in all launches.

An optimizer's state is stored by position, and a list that was made from a set has another order in each process.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from dtrainer import _compat
from dtrainer.errors import UsageError, listing
from dtrainer.parallel.optimizer_state import has_own_state_format

GroupNames = list[list[str]]
"""The names of the parameters in each of one optimizer's groups."""


def parameters_by_name(model: nn.Module) -> dict[str, Tensor]:
    """A tied parameter is there under each of its names."""
    return {_compat.uncompiled_name(name): each for name, each in model.named_parameters(remove_duplicate=False)}


def names_in(optimizer: Optimizer, by_name: Mapping[str, Tensor]) -> GroupNames:
    """A parameter that is not the model's has an empty name."""
    names = {id(by_name[name]): name for name in sorted(by_name, reverse=True)}
    return [[names.get(id(parameter), "") for parameter in group["params"]] for group in optimizer.param_groups]


def reorder(optimizer: Optimizer, wanted: GroupNames, by_name: Mapping[str, Tensor], where: str) -> None:
    """Put each group's parameters into the order that they have `where`, such as "in the checkpoint"."""
    kind = type(optimizer)
    for index, (group, names) in enumerate(zip(optimizer.param_groups, wanted, strict=True)):
        positions = {id(parameter): position for position, parameter in enumerate(group["params"])}
        if missing := [name for name in names if id(by_name[name]) not in positions]:
            raise UsageError(
                f"Group {index} of {kind.__name__} has {listing(missing, 4)} {where}, but not here. "
                "configure_optimizers must always return the same groups in the same order, so do not loop over a set."
            )
        order = [positions[id(by_name[name])] for name in names]
        if order == sorted(order):
            continue
        if has_own_state_format(optimizer):
            raise UsageError(
                f"{kind.__name__} has its parameters in another order {where}, and keeps its state in its own way. "
                "Always give it the same order, and do not make the list from a set."
            )
        for key in group.keys() & {"params", "param_names"}:
            group[key][:] = [group[key][position] for position in order]


def knows_all(wanted: Sequence[GroupNames], by_name: Mapping[str, Tensor]) -> bool:
    """A module's own loading code may have renamed weights. Only their positions can be compared then."""
    return all(name in by_name for groups in wanted for names in groups for name in names)
