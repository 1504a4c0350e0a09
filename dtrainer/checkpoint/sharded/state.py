"""Takes the sharded tensors out of a state that has `DTensor`s, in the same way on every rank."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtrainer import shards
from dtrainer.checkpoint.nested import find_tensors, replace_tensors
from dtrainer.distributed import World


class SplitState(NamedTuple):
    states: dict[str, Any]
    """Has no `DTensor`s. A sharded one has become a meta tensor, and any other a whole tensor."""
    sharded: list[Tensor]
    """Those meta tensors. Tied weights have one."""
    own_parts: dict[str, Tensor]
    """This rank's part of each of them, in the same order, by its place in the state."""


def check_ranks_match(states: dict[str, Any], world: World) -> None:
    """Raise an error on all ranks unless their states have the same `DTensor`s in the same order."""
    described = {
        f"the checkpoint's {path}": f"DTensor {number}, {tensor.dtype} {list(tensor.shape)} {tensor.placements}"
        for number, (path, tensor) in enumerate(_find_distributed(states))
    }
    world.sync.point("saving sharded tensors", must_match=described)


def split_state(states: dict[str, Any], mesh: Any, world: World) -> SplitState:
    """Every rank must call this. A tensor counts as sharded only if it is on `mesh`, the parameters' mesh."""
    check_ranks_match(states, world)
    found = _find_distributed(states)
    # Rank 0 decides what is tied, since the part that another rank has may be empty, and so have no address.
    first_paths = world.run_on_main(lambda: _first_paths(found))

    replacements: dict[str, Tensor] = {}
    own_parts = {}
    for (path, tensor), first_path in zip(found, first_paths, strict=True):
        if path != first_path:
            continue
        if shards.is_sharded(tensor) and tensor.device_mesh == mesh:
            replacements[path] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            own_parts[path] = shards.local(tensor)
        else:
            replacements[path] = tensor.detach().full_tensor()
    in_order = (replacements[path] for path in first_paths)
    states = replace_tensors(states, lambda tensor: next(in_order) if shards.is_distributed(tensor) else tensor)
    return SplitState(states, [replacements[path] for path in own_parts], own_parts)


def _find_distributed(states: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(path, tensor) for path, tensor in find_tensors(states, "state") if shards.is_distributed(tensor)]


def _first_paths(found: list[tuple[str, Any]]) -> list[str]:
    """For each tensor, return the path of the first one that is the same view of the same memory."""
    first: dict[tuple[Any, ...], str] = {}
    paths = []
    for path, tensor in found:
        part = shards.local(tensor)
        view = (tensor.dtype, tensor.shape, part.stride(), part.is_conj(), part.is_neg())
        identity = (part.device, part.data_ptr() or path, view, tensor.device_mesh, tensor.placements)
        paths.append(first.setdefault(identity, path))
    return paths
