"""Gives the ranks of tensor parallelism the same gradient for each weight that is not split.

Each of them has computed the whole gradient, but a GPU may add in an order that varies, and the weights would drift
apart. So they take the mean. A layer that has run on split activations has one term on each rank, and gets the sum.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dtrainer import _compat, shards
from dtrainer.distributed import World
from dtrainer.errors import UsageError, listing
from dtrainer.parallel.tensor.plan import SEES_SPLIT_INPUT, Plan

_CHECKED_STEPS = 3
"""A layer that begins at zero, as LoRA's does, hides the gradients before it for a step."""
_TOLERANCE = 0.05
_BUCKET_BYTES = 2**25


class UnsplitGradients:
    def __init__(self, model: nn.Module, plan: Plan, world: World) -> None:
        self._world = world
        self._names: dict[Tensor, str] = {
            parameter: _compat.uncompiled_name(name)
            for name, parameter in model.named_parameters()
            if shards.tensor_parallel_dim(parameter) is None
        }
        self._summed = {parameter for layer in plan.summed for parameter in layer.parameters()}
        self._steps = 0

    def reduce(self) -> None:
        """All ranks must have gradients for the same parameters."""
        gradients: dict[Tensor, Tensor] = {
            each: shards.local(each.grad) for each in self._names if each.grad is not None
        }
        averaged = {parameter: each for parameter, each in gradients.items() if parameter not in self._summed}
        self._steps += 1
        is_checked = self._steps <= _CHECKED_STEPS and not any(map(_compat.is_fake, gradients.values()))
        before = list(map(_sketch, averaged.values())) if is_checked else []
        if averaged:
            torch._foreach_div_(list(averaged.values()), self._world.tensor.size)
        for bucket in _buckets(gradients.values()):
            flat = torch.cat([each.reshape(-1) for each in bucket])
            dist.all_reduce(flat, group=self._world.tensor.group)
            parts = flat.split([each.numel() for each in bucket])
            torch._foreach_copy_(bucket, [part.view_as(each) for part, each in zip(parts, bucket, strict=True)])
        if is_checked:
            self._check_unchanged(averaged, before)

    def _check_unchanged(self, averaged: dict[Tensor, Tensor], before: list[Tensor]) -> None:
        norms = [float(each.norm()) for each in before]
        noise = 1e-6 * max(norms, default=0)
        rows = zip(averaged.values(), before, norms, strict=True)
        differs = [float((_sketch(mean) - own).norm()) > _TOLERANCE * norm + noise for mean, own, norm in rows]
        counts = self._world.sync.extra_point("comparing the gradients of the unsplit weights", differs)
        if names := [self._names[each] for each, count in zip(averaged, counts, strict=True) if count]:
            raise UsageError(
                f"The ranks of tensor_parallel have different gradients for {listing(reversed(names), 4)}. Give a "
                f'layer that runs on split activations the style "{SEES_SPLIT_INPUT}". Other tensors must get there '
                'through a "colwise" layer, and nothing in a step may depend on the rank.'
            )


def _sketch(gradient: Tensor) -> Tensor:
    """Return a copy of a few thousand elements."""
    return gradient.reshape(-1)[:: gradient.numel() // 4096 | 1].to(torch.float64, copy=True)


def _buckets(gradients: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    by_kind: dict[object, list[Tensor]] = defaultdict(list)
    sizes: dict[object, int] = defaultdict(int)
    for gradient in gradients:
        kind = gradient.dtype, gradient.device
        by_kind[kind].append(gradient)
        sizes[kind] += gradient.nbytes
        if sizes[kind] >= _BUCKET_BYTES:
            del sizes[kind]
            yield by_kind.pop(kind)
    yield from by_kind.values()
