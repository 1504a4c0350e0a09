"""For optimizers that work on the rows of a parameter that FSDP has given to this rank. Nothing here communicates."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> Tensor:
    """Return this rank's rows, which share the tensor's memory. For an unsharded tensor, those are all."""
    return (tensor.to_local() if is_sharded(tensor) else tensor).detach()


def local_slice(sharded: Any) -> slice:
    """Return where this rank's rows are in the unsharded tensor."""
    mesh = sharded.device_mesh
    rows_per_shard = math.ceil(len(sharded) / mesh.shape[-1])
    start = mesh.get_coordinate()[-1] * rows_per_shard
    return slice(start, start + rows_per_shard)
