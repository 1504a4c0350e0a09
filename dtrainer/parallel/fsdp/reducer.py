"""Reduces the gradients and the step statistics under FSDP.

FSDP reduces each block's gradients in every backward pass. On top of that, a step has one sync point, which carries the
statistics that the host knows, and compares the blocks that the ranks ran. The sum of the losses is on the device, so
it travels with the gradient norm.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dtrainer.distributed import World
from dtrainer.parallel.buffers import StepBroadcast
from dtrainer.parallel.fsdp.model import ShardedModel
from dtrainer.parallel.strategy import LockstepReducer, StepStats
from dtrainer.parallel.tensor.gradients import UnsplitGradients
from dtrainer.parallel.used_parameters import UsedParameters


class FSDPReducer(LockstepReducer):
    stats_dtype = torch.float64

    def __init__(
        self,
        model: nn.Module,
        sharded: ShardedModel,
        world: World,
        broadcasts_buffers: bool,
        forward_context: Callable[[], AbstractContextManager[None]],
        unsplit: UnsplitGradients | None,
    ) -> None:
        self._unsplit = unsplit
        self._sharded, self._world = sharded, world
        self._forward_context = forward_context
        self._parameters = list(model.parameters())
        self._scalars = [parameter for parameter in self._parameters if not parameter.ndim]
        self._buffers = StepBroadcast(model, world, broadcasts_buffers)
        self._used = UsedParameters([parameter.requires_grad for parameter in self._parameters], world)
        self.has_blocks = bool(sharded.blocks)

        # What a forward pass leaves for its backward pass.
        self._blocks_before = 0
        self._filler_loss: Tensor | None = None
        self._outputs: list[Tensor] = []

    @property
    def has_run_block(self) -> bool:
        return len(self._sharded.record.ran) > self._blocks_before

    def call_before_blocks(self, function: Callable[[], None] | None) -> None:
        self._sharded.before_block = function

    def follow_filler(self, loss: Tensor) -> None:
        self._filler_loss = loss

    def start_pass(self, is_last: bool) -> None:
        self._sharded.start_pass(is_last)

    def forward(self, compute_loss: Callable[[], Tensor | None]) -> Tensor | None:
        losses: list[Tensor | None] = []

        def compute_last_output() -> Tensor:
            with self._forward_context():
                losses.append(compute_loss())
            loss = self._filler_loss if losses[0] is None else losses[0]
            # Without any loss, the backward pass starts from the blocks' outputs, and so makes the same collectives.
            self._outputs = self._sharded.block_outputs if loss is None else []
            if loss is None:
                loss = torch.zeros((), device=self._world.device, requires_grad=True)
            return loss.clone()  # FSDP's hook needs a tensor that is neither a leaf nor a view.

        self._blocks_before, self._filler_loss = len(self._sharded.record.ran), None
        last_output = self._sharded.forward(compute_last_output)
        self._outputs, self._filler_loss = [last_output, *self._outputs], None
        return losses[0]

    def backward(self, loss: Tensor | None, loss_weight: Tensor | None) -> None:
        outputs, self._outputs = self._outputs, []
        if loss is not None:
            assert loss_weight is not None
            self._sharded.backward(outputs, [loss_weight], discards=False)
            return
        before = [scalar.grad for scalar in self._scalars]
        for scalar in self._scalars:
            scalar.grad = None
        self._sharded.backward(outputs, [each.new_zeros(()).expand(each.shape) for each in outputs], discards=True)
        for scalar, gradient in zip(self._scalars, before, strict=True):
            scalar.grad = gradient

    def finish_step(self, stats: StepStats) -> StepStats:
        totals = self._run_sync_point(stats)
        self._finish_gradients()
        self._buffers.after_step()
        return totals

    def after_step_with_idle_ranks(self) -> None:
        self._buffers.shapes_may_differ = True

    def _run_sync_point(self, stats: StepStats) -> StepStats:
        """Run the step's sync point. It also brings `_used` up to date."""
        used_ids, self._sharded.used = self._sharded.used, set()
        used = [id(each) in used_ids if each.ndim else each.grad is not None for each in self._parameters]
        own = [stats.loss_count, stats.next_weight, stats.next_batches, *self._used.compare(used)]
        trainable = zlib.crc32(bytes(parameter.requires_grad for parameter in self._parameters))
        must_match = {**self._sharded.record.take(), "the checksum of requires_grad": trainable}
        name = "the end of a step's backward passes"
        point = functools.partial(self._world.sync.point_in_step, name, must_match=must_match)
        loss_count, next_weight, next_batches, *used_sums = self._world.data.at_point(point, list(map(float, own)))
        self._used.update(*used_sums)
        return StepStats(loss_count, stats.loss_sum, next_weight, next_batches)

    def _finish_gradients(self) -> None:
        """Drop the zeros of parameters that no rank used, which an optimizer would decay, and sum the scalars'."""
        scalars = []
        for parameter, is_used in zip(self._parameters, self._used.on_any_rank, strict=True):
            if not is_used:
                parameter.grad = None
            elif not parameter.ndim:
                scalars.append(parameter)
        for scalar in scalars:
            scalar.grad = torch.zeros_like(scalar) if scalar.grad is None else scalar.grad
        if self._unsplit:
            self._unsplit.reduce()
        if scalars:
            totals = torch.stack([scalar.grad.double() for scalar in scalars if scalar.grad is not None])
            dist.all_reduce(totals)
            for scalar, total in zip(scalars, totals / self._world.tensor.size, strict=True):
                scalar.grad = total.to(scalar.dtype, copy=True)
