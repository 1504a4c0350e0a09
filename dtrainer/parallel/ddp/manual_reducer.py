"""Data parallelism for a module that runs its backward passes and steps its optimizers itself."""

from __future__ import annotations

from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dtrainer.distributed import World
from dtrainer.parallel.buffers import StepBroadcast
from dtrainer.parallel.full_model import LocalReducer
from dtrainer.parallel.strategy import StepStats

_BUCKET_BYTES = 2**26


class ManualReducer(LocalReducer):
    """Reduces only the step's statistics and the buffers. The module calls `average_gradients`."""

    def __init__(self, model: nn.Module, world: World, broadcasts_buffers: bool) -> None:
        self._world, self._buffers = world, StepBroadcast(model, world, broadcasts_buffers)

    def finish_step(self, stats: StepStats) -> StepStats:
        totals = self._world.sync.point_in_step("the end of training_step", list(map(float, stats)), {})
        self._buffers.after_step()
        return StepStats(*totals)


def average_gradients(model: nn.Module, world: World) -> None:
    """Replace each gradient by its mean over the ranks. One that only other ranks have counts as zeros on this one.

    Gradients from earlier backward passes are equal on all ranks already, so they keep their values and accumulate.
    """
    if world.size == 1:
        return
    parameters = list(model.parameters())
    counts = world.sync.point("averaging the gradients", [each.grad is not None for each in parameters])
    buckets: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    bucket_bytes: dict[torch.dtype, int] = defaultdict(int)
    for parameter in (each for each, count in zip(parameters, counts, strict=True) if count):
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        if parameter.grad.is_sparse:
            dist.all_reduce(parameter.grad.div_(world.size))
            continue
        dtype = parameter.grad.dtype
        buckets[dtype].append(parameter.grad)
        bucket_bytes[dtype] += parameter.grad.nbytes
        if bucket_bytes[dtype] >= _BUCKET_BYTES:
            _average(buckets.pop(dtype), world)
            bucket_bytes[dtype] = 0
    for bucket in buckets.values():
        _average(bucket, world)


@torch.no_grad()
def _average(gradients: list[Tensor], world: World) -> None:
    flat = torch.cat([each.reshape(-1) for each in gradients]).div_(world.size)
    dist.all_reduce(flat)
    for gradient, part in zip(gradients, flat.split([each.numel() for each in gradients]), strict=True):
        gradient.copy_(part.view(gradient.shape))
