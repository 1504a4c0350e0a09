"""Tensors that FSDP has sharded. They are `DTensor`s, split along their first dimension as `torch.chunk` would.

These functions accept ordinary tensors too, so most callers need not know how the model is spread over the ranks.
None of them communicates.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from dtrainer import _compat


def local(tensor: Tensor) -> Tensor:
    """Return this rank's part of a `DTensor`, which shares its memory, or an ordinary tensor itself."""
    return _compat.local_tensor(tensor)


def is_distributed(tensor: Tensor) -> bool:
    """Return whether it is a `DTensor`, without the second that importing that class takes."""
    return local(tensor) is not tensor


def is_sharded(tensor: Any) -> bool:
    """Return whether it is split as FSDP splits a parameter. The result of `parameter.sum()`, for one, is not."""
    if not is_distributed(tensor):
        return False
    *over_replicas, over_shards = tensor.placements
    return over_shards.is_shard(0) and all(placement.is_replicate() for placement in over_replicas)


def shard_index_and_count(sharded: Any) -> tuple[int, int]:
    """Return which shard this rank has, and how many there are. With HSDP, each replica has a whole set."""
    mesh = sharded.device_mesh
    return mesh.get_coordinate()[-1], mesh.shape[-1]


def is_in_first_replica(sharded: Any) -> bool:
    """Without HSDP, all ranks are."""
    return not any(sharded.device_mesh.get_coordinate()[:-1])


def rows_of_shard(total_rows: int, index: int, count: int) -> range:
    """Return the rows that one of `count` shards has. The last shards may have fewer than the others, or none."""
    rows_per_shard = math.ceil(total_rows / count)
    return range(min(index * rows_per_shard, total_rows), min((index + 1) * rows_per_shard, total_rows))


def own_rows(sharded: Tensor) -> range:
    """Return the rows of the whole tensor that `local(sharded)` has."""
    return rows_of_shard(len(sharded), *shard_index_and_count(sharded))


def shard_like(tensor: Tensor, model: Tensor) -> Tensor:
    """Return `tensor` split as `model` is. If `model` is not sharded, or `tensor` already is, return `tensor`."""
    if is_distributed(tensor) or not is_sharded(model):
        return tensor
    sharded, rows = torch.empty_like(model, dtype=tensor.dtype), own_rows(model)
    local(sharded).copy_(tensor[rows.start : rows.stop])
    return sharded
