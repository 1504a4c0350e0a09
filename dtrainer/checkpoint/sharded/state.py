"""Takes the sharded tensors out of a state that has `DTensor`s, in the same way on every rank."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtrainer import shards
from dtrainer.boxes import Box
from dtrainer.checkpoint.nested import find_tensors, replace_tensors
from dtrainer.distributed import World
from dtrainer.errors import UsageError


class SplitState(NamedTuple):
    states: dict[str, Any]
    """Has no `DTensor`s. A sharded one has become a meta tensor, and any other an ordinary tensor."""
    sharded: list[Tensor]
    """Those meta tensors. Tied weights have one."""
    own_parts: dict[str, Tensor]
    """What this rank writes of each of them, in the same order, by its place in the state."""
    boxes: list[list[Box]]
    """For each of them, the box that each writing rank writes. Of several that have a box, the first writes it."""

    @property
    def writers(self) -> int:
        """The ranks below this number write a shard file. With HSDP, those are the first replica's."""
        return len(self.boxes[0]) if self.boxes else 1


def check_ranks_match(states: dict[str, Any], world: World) -> None:
    """Raise an error on all ranks unless their states have the same `DTensor`s in the same order."""
    described = {
        f"the checkpoint's {path}": f"DTensor {number}, {tensor.dtype} {list(tensor.shape)} {tensor.placements}"
        for number, (path, tensor) in enumerate(_find_distributed(states))
    }
    world.sync.point("saving sharded tensors", must_match=described)


def split_state(states: dict[str, Any], world: World) -> SplitState:
    """Every rank must call this."""
    check_ranks_match(states, world)
    found = _find_distributed(states)
    # Rank 0 decides what is tied, since the part that another rank has may be empty, and so have no address.
    first_paths = world.run_on_main(lambda: _first_paths(found))
    distinct = {path: tensor for (path, tensor), first in zip(found, first_paths, strict=True) if path == first}
    sharded = {path: tensor for path, tensor in distinct.items() if shards.is_sharded(tensor)}
    boxes = _choose_boxes(sharded, world)

    replacements = {path: _stand_in_for(path, tensor) for path, tensor in distinct.items()}
    in_order = (replacements[path] for path in first_paths)
    states = replace_tensors(states, lambda tensor: next(in_order) if shards.is_distributed(tensor) else tensor)
    own_parts = {
        path: shards.local(tensor)[: None if world.rank < len(each) and each[world.rank].numel() else 0]
        for (path, tensor), each in zip(sharded.items(), boxes, strict=True)
    }
    return SplitState(states, [replacements[path] for path in sharded], own_parts, boxes)


def _stand_in_for(path: str, tensor: Any) -> Tensor:
    if shards.is_sharded(tensor):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    if shards.local(tensor).shape != tensor.shape:
        warnings.warn(
            f"Each save gathers all of {path} on every rank, since it is a sharded partial sum.", stacklevel=2
        )
    return tensor.detach().full_tensor()


def _choose_boxes(sharded: dict[str, Any], world: World) -> list[list[Box]]:
    """The ranks exchange a box for each kind of tensor, of which a model has few."""
    kinds = [(tensor.shape, tensor.device_mesh, tensor.placements) for tensor in sharded.values()]
    by_kind = dict(zip(kinds, sharded.values(), strict=True))
    by_rank = world.gather_to_main([shards.own_box(tensor) for tensor in by_kind.values()])

    def choose() -> list[list[Box]]:
        chosen = [list(_without_repeats(boxes)) for boxes in zip(*by_rank, strict=True)]
        last = max((rank for boxes in chosen for rank, box in enumerate(boxes) if box.numel()), default=0)
        return [boxes[: last + 1] for boxes in chosen]

    boxes_by_kind = dict(zip(by_kind, world.run_on_main(choose), strict=True))
    for path, kind in zip(sharded, kinds, strict=True):
        if not shards.has_boxes(by_kind[kind]):
            raise UsageError(f"The shards of {path} are interleaved. Save it in the shape of its parameter.")
    return [boxes_by_kind[kind] for kind in kinds]


def _without_repeats(boxes: Sequence[Box]) -> Iterator[Box]:
    seen = set()
    for box in boxes:
        yield box.narrow(0, 0, 0) if box in seen else box
        seen.add(box)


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
