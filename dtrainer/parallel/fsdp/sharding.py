"""Shards a model with `fully_shard`, one block at a time, so that no rank holds more than a block in whole."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from dtrainer import _compat, deferred, devices
from dtrainer.distributed import World
from dtrainer.parallel.buffers import broadcast_tensors
from dtrainer.parallel.fsdp import checks
from dtrainer.parallel.fsdp.options import FSDP
from dtrainer.parallel.fsdp.parameters import ReplacedParameter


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
    model: nn.Module,
    blocks: Sequence[nn.Module],
    options: FSDP,
    mesh: DeviceMesh,
    world: World,
    loaded: Collection[Tensor],
) -> Root:
    """Shard the model in place, with rank 0's weights. Scalars cannot be sharded, so each rank gets them whole.

    Args:
        model: Its parameters are replaced.
        blocks: In the order of `model.modules()`.
        options: The trainer's `parallel`.
        mesh: The ranks to shard over.
        world: The ranks.
        loaded: The parameters that a checkpoint will fill. They are left uninitialised.
    """
    root = Root(model)
    owners = _find_owners(root, blocks)
    root.tied.extend(parameter for parameter, found in owners.items() if len(found) > 1 and parameter.ndim)
    by_owner: dict[nn.Module, list[Tensor]] = defaultdict(list)
    for parameter, found in owners.items():
        by_owner[found[0] if len(found) == 1 and parameter.ndim else root].append(parameter)
    paths = {module: path for path, module in model.named_modules()}
    for owner, parameters in by_owner.items():
        checks.check_one_dtype(paths.get(owner, "the rest of the model"), (p for p in parameters if p.ndim))

    places = _find_places(root)
    is_gpu = devices.is_gpu(world.device)
    offload = CPUOffloadPolicy(pin_memory=is_gpu) if options.cpu_offload else OffloadPolicy()
    for owner in (*reversed(blocks), root):  # Inner blocks come before outer ones.
        own = by_owner.pop(owner, [])
        for parameter in own:
            world.heartbeat("sharding the model")
            _replace(places[parameter], _first_value(parameter, parameter in loaded, world))
        # A block leaves its scalars and its ties to the root, which in turn leaves the scalars alone.
        ignored = by_owner.get(root, []) if owner is not root else [p for p in root.parameters() if not p.ndim]
        module: Any = fully_shard(
            owner,
            mesh=mesh,
            # The root's backward pass follows its forward pass at once.
            reshard_after_forward=options.reshard_after_forward and owner is not root,
            offload_policy=offload,
            ignored_params=set(ignored),  # type: ignore[arg-type]
        )
        # Sums, since each loss already has its share of the step as its weight.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
        for parameter in own:
            _retire(parameter, successor=getattr(*places[parameter][0]))
        deferred.release_freed_memory()
    return root


def _find_owners(root: Root, blocks: Sequence[nn.Module]) -> dict[Tensor, list[nn.Module]]:
    """Return, for each parameter, the innermost block around each place where it is used, or else the root."""
    is_block = set(blocks)

    def visit(module: nn.Module, owner: nn.Module) -> Iterator[tuple[Tensor, nn.Module]]:
        yield from ((parameter, owner) for parameter in module.parameters(recurse=False))
        for child in module.children():
            yield from visit(child, child if child in is_block else owner)

    owners: dict[Tensor, list[nn.Module]] = defaultdict(list)
    for parameter, owner in visit(root, root):
        if owner not in owners[parameter]:
            owners[parameter].append(owner)
    return owners


def _find_places(root: Root) -> dict[Tensor, list[tuple[nn.Module, str]]]:
    places: dict[Tensor, list[tuple[nn.Module, str]]] = defaultdict(list)
    for module in root.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            places[parameter].append((module, name))
    return places


def _first_value(parameter: Tensor, is_loaded: bool, world: World) -> nn.Parameter:
    """Return the whole parameter on this rank's device. Only rank 0 computes or reads its values."""
    value = torch.empty(parameter.shape, dtype=parameter.dtype, device=world.device)
    if not is_loaded:
        if world.is_main:
            value.copy_(deferred.compute(parameter))
        broadcast_tensors([value])
    return nn.Parameter(value, parameter.requires_grad)


def _replace(places: list[tuple[nn.Module, str]], parameter: nn.Parameter) -> None:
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
