"""Shards a model with `fully_shard`, one block at a time, so that no rank holds more than a block in whole."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from dtrainer import _compat, deferred, devices
from dtrainer.distributed import World
from dtrainer.parallel.fsdp import checks
from dtrainer.parallel.fsdp.first_values import first_values
from dtrainer.parallel.fsdp.options import FSDP
from dtrainer.parallel.fsdp.parameters import ReplacedParameter
from dtrainer.parallel.fsdp.units import Unit, find_owners, parameters_by_owner
from dtrainer.parallel.master_weights import Place, find_places
from dtrainer.parallel.tensor.layers import SplitLayers


class Root(nn.Module):
    """FSDP's root module. It has the parameters that are in no block, and they are whole during its `forward`.

    The user's module is not the root, because its step methods may call it any number of times, or never.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.tied = nn.ParameterList()
        """The parameters that are tied between blocks, or between a block and the rest."""

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


def shard(
    root: Root,
    units: Sequence[Unit],
    options: FSDP,
    mesh: DeviceMesh,
    world: World,
    loaded: Collection[Tensor],
    split: SplitLayers | None,
) -> None:
    """Shard the model in place, with rank 0's weights. Scalars cannot be sharded, so each rank gets them whole.

    Args:
        root: Its model's parameters are replaced.
        units: From `choose_units`.
        options: The trainer's `parallel`.
        mesh: The ranks to shard over.
        world: The ranks.
        loaded: The parameters that a checkpoint will fill. They are left uninitialised.
        split: With tensor parallelism, each rank shards its part of these layers.
    """
    *inner_units, root_unit = units
    modules = [unit.module for unit in inner_units]
    owners = find_owners(root, modules)
    root.tied.extend(parameter for parameter, found in owners.items() if len(found) > 1 and parameter.ndim)
    by_owner = parameters_by_owner(root, modules)
    paths = {module: path for path, module in root.model.named_modules()}
    for owner, parameters in by_owner.items():
        checks.check_one_dtype(paths.get(owner, "the rest of the model"), (p for p in parameters if p.ndim))

    places = find_places(root)
    is_gpu = devices.is_gpu(world.device)
    offload = CPUOffloadPolicy(pin_memory=is_gpu) if options.cpu_offload else OffloadPolicy()
    in_order = [*reversed(inner_units), root_unit]  # Inner units come before outer ones.
    values = first_values([each for unit in in_order for each in by_owner.get(unit.module, [])], loaded, world)
    for unit in in_order:
        own = by_owner.pop(unit.module, [])
        for parameter in own:
            world.heartbeat("sharding the model")
            value = next(values)
            _replace(places[parameter], split.split_value(value, places[parameter][0]) if split else value)
            del value
        # A block leaves its scalars and its ties to the root, which in turn leaves the scalars alone.
        ignored = [p for p in root.parameters() if not p.ndim] if unit is root_unit else by_owner.get(root, [])
        is_plain_embedding = type(unit.module) is nn.Embedding
        module: Any = fully_shard(
            unit.module,
            mesh=mesh,
            reshard_after_forward=options.reshard_after_forward and not unit.stays_gathered,
            mp_policy=_policy_for(unit),
            offload_policy=offload,
            ignored_params=set(ignored),  # type: ignore[arg-type]
        )
        # Sums, since each loss already has its share of the step as its weight.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
        module.set_unshard_in_backward(not is_plain_embedding)  # Its gradient does not depend on its weight.
        for parameter in own:
            _retire(parameter, successor=getattr(*places[parameter][0]))
        deferred.release_freed_memory()


def _policy_for(unit: Unit) -> MixedPrecisionPolicy:
    if unit.half_dtype is None:
        return MixedPrecisionPolicy()
    # Inputs keep their dtype, or a regression's target of 1001 would arrive as 1000. A head is the exception, since a
    # model may cast its input to the dtype of the sharded weight.
    return MixedPrecisionPolicy(unit.half_dtype, torch.float32, cast_forward_inputs=unit.is_head)


def _replace(places: list[Place], parameter: nn.Parameter) -> None:
    for module, name in places:
        setattr(module, name, parameter)


def _retire(parameter: Tensor, successor: Tensor) -> None:
    """Pass on the parameter's attributes and hooks, free its memory, and make any later use of it an error."""
    vars(successor).update(deferred.user_attributes(parameter))
    _compat.share_gradient_hooks(parameter, successor)
    _compat.share_accumulation_hooks(parameter, successor)
    if not deferred.is_deferred(parameter):
        parameter.data = parameter.new_empty(0)
    parameter.__class__ = ReplacedParameter


def move_buffers(model: nn.Module, device: torch.device) -> None:
    """Do what `model.to(device)` does, but leave the parameters where they are."""
    deferred.materialize(model, parameters=False)
    _compat.apply_to_tensors(model, lambda tensor: tensor if isinstance(tensor, nn.Parameter) else tensor.to(device))
