"""A differentiable all-gather."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class AllGather(torch.autograd.Function):
    """Unlike PyTorch's own, this accepts parts of different lengths, as when a loader's last batch is short."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, lengths: list[int], rank: int, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        ctx.start, ctx.length = sum(lengths[:rank]), lengths[rank]
        padded = part.new_zeros((max(lengths), *part.shape[1:]))
        padded[: len(part)] = part
        parts = [torch.empty_like(padded) for _ in lengths]
        dist.all_gather(parts, padded, group)
        return torch.cat([theirs[:length] for theirs, length in zip(parts, lengths, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        # Every rank's loss depends on this part, so its gradient is the sum over the ranks.
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total.narrow(0, ctx.start, ctx.length), None, None, None
