"""Tensors that are spread over the ranks. They are `DTensor`s, of which each rank has one box.

These functions accept ordinary tensors too, so most callers need not know how the model is spread over the ranks.
None of them communicates.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from dtrainer import _compat
from dtrainer.boxes import Box

TENSOR_DIMENSION = "tensor"
"""The name of the mesh's dimension for tensor parallelism."""


def local(tensor: Tensor) -> Tensor:
    """Return this rank's part of a `DTensor`, which shares its memory, or an ordinary tensor itself."""
    return _compat.local_tensor(tensor)


def is_distributed(tensor: Tensor) -> bool:
    """Return whether it is a `DTensor`, without the second that importing that class takes."""
    return local(tensor) is not tensor


def is_sharded(tensor: Any) -> bool:
    """Return whether each rank has a box of it. Of `parameter.sum()`, for one, each has a term instead."""
    if not is_distributed(tensor) or any(placement.is_partial() for placement in tensor.placements):
        return False
    return not all(placement.is_replicate() for placement in tensor.placements)


def own_box(tensor: Any) -> Box:
    """Return the elements that `local(tensor)` has."""
    if not is_distributed(tensor):
        return Box.whole(tensor.shape)
    return _box_of(tensor.shape, tensor.device_mesh, tensor.placements)


@functools.lru_cache(1024)
def _box_of(shape: torch.Size, mesh: Any, placements: Any) -> Box:
    return Box(*_compat.offsets_and_sizes_of_shard(shape, mesh, placements))


def has_boxes(tensor: Any) -> bool:
    """Return False if a rank's elements lie apart, as they do in a flattened view of a split by columns."""
    dimensions = list(zip(tensor.device_mesh.shape, tensor.placements, strict=True))
    for index, (_, placement) in enumerate(dimensions):
        if (factor := getattr(placement, "split_factor", 1)) > 1:
            later = [size for size, each in dimensions[index + 1 :] if each.is_shard(placement.dim)]
            if factor != math.prod(later):
                return False
    return True


def shard_count(tensor: Any) -> int:
    """Return into how many boxes it is cut. If the job has more ranks, several have each box."""
    if not is_distributed(tensor):
        return 1
    dimensions = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in dimensions if not placement.is_replicate())


def tensor_parallel_dim(tensor: Any) -> int | None:
    """Return the dimension along which tensor parallelism splits a parameter, if it does."""
    if not is_distributed(tensor) or TENSOR_DIMENSION not in (tensor.device_mesh.mesh_dim_names or ()):
        return None
    return tensor.placements[-1].dim if tensor.placements[-1].is_shard() else None


def shard_like(tensor: Tensor, model: Tensor) -> Tensor:
    """Return `tensor` split as `model` is. If `model` is not sharded, or `tensor` already is, return `tensor`."""
    if is_distributed(tensor) or not is_sharded(model):
        return tensor
    sharded = torch.empty_like(model, dtype=tensor.dtype)
    local(sharded).copy_(own_box(model).of(tensor))
    return sharded
