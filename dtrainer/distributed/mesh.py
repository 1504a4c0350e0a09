"""The device mesh over which FSDP shards a model."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from dtrainer.distributed import group
from dtrainer.errors import UsageError


def make_mesh(device: torch.device, replicas: int) -> DeviceMesh:
    """Return a mesh of all ranks, with the shape (replicas, shards), or (shards,) for one. Every rank must call this.

    Consecutive ranks form a replica, so with one replica for each machine, weights are gathered inside a machine.
    """
    size = dist.get_world_size()
    assert dist.group.WORLD is not None
    if replicas == 1:
        return DeviceMesh.from_group(dist.group.WORLD, device.type, mesh_dim_names=("shard",))
    if size % replicas:
        raise UsageError(
            f"replicas is {replicas}, which does not divide the number of ranks, {size}. "
            "Each replica needs the same number of ranks, so change one of the two."
        )
    ranks = torch.arange(size, device="cpu").view(replicas, -1)
    groups = [group.subgroup(ranks.T.tolist()), group.subgroup(ranks.tolist())]
    return DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=("replica", "shard"))
