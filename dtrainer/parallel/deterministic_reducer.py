"""Reduces the gradients with `deterministic=True`, in place of `DistributedDataParallel`. `ordered_sum.py` says how."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dtrainer import _compat
from dtrainer.devices import Number, to_number
from dtrainer.distributed import World
from dtrainer.parallel.broadcasts import StepBroadcast
from dtrainer.parallel.changed_buffers import ChangedBuffers
from dtrainer.parallel.ddp_reducer import reentrant_error
from dtrainer.parallel.ordered_sum import OrderedSum
from dtrainer.parallel.strategy import GradientReducer, StepStats
from dtrainer.parallel.used_parameters import UsedParameters
from dtrainer.stopwatch import Stopwatch

_NONE, _SPARSE, _DENSE = range(3)
"""The kinds of gradient. A sum has the highest kind of its terms."""


class DeterministicReducer(GradientReducer):
    """Computes each micro-batch's gradients by themselves, and hands them to an `OrderedSum`. One rank does so too.

    Every rank makes the same number of passes in a step, with or without a batch. Each pass has a sync point between
    its forward and backward parts, at which the ranks learn of any change of `requires_grad`.

    Args:
        model: The module that is trained.
        world: The ranks.
        buffers: Gives all ranks rank 0's buffers after each step.
        changed_buffers: Warns of the buffers that a forward pass changes.
        max_bucket_bytes: The most that is exchanged at once.
        overlaps: Exchange buckets during the backward pass. That pass must then have no collectives of its own.
    """

    stats_dtype = torch.float64

    def __init__(
        self,
        model: nn.Module,
        world: World,
        buffers: StepBroadcast,
        changed_buffers: ChangedBuffers,
        max_bucket_bytes: int,
        overlaps: bool,
    ) -> None:
        self.wait_timer = Stopwatch(world.device)
        self._world, self._buffers, self._changed_buffers = world, buffers, changed_buffers
        self._max_bucket_bytes, self._overlaps = max_bucket_bytes, overlaps
        self._parameters = list(model.parameters())
        self._sum, self._hooks = OrderedSum(world, max_bucket_bytes), ExitStack()
        self._used = UsedParameters([_DENSE * parameter.requires_grad for parameter in self._parameters], world)
        self._kinds: dict[Tensor, int] = {}
        """The kinds of this rank's gradients in this step."""
        self._last_trainable: list[bool] = []
        self._is_first_pass, self._is_in_backward, self._checks_buffers = True, False, True

    def forward(self, compute_loss: Callable[[], Tensor | None], is_last: bool) -> Tensor | None:
        if not self._checks_buffers:
            return compute_loss()
        with self._changed_buffers.warning():
            loss = compute_loss()
        self._checks_buffers = loss is None
        return loss

    def backward(self, loss: Tensor | None, loss_weight: Tensor | None) -> None:
        self._run_pass(loss, loss_weight, is_last=False)

    def backward_and_reduce(self, loss: Tensor | None, loss_weight: Tensor | None, stats: StepStats) -> StepStats:
        self._run_pass(loss, loss_weight, is_last=True)
        self.wait_timer.start()
        self._sum.wait()
        loss_sum = self._sum_on_device(stats.loss_sum)
        self.wait_timer.stop()

        sync, kinds = self._world.sync, [self._kinds.get(parameter, _NONE) for parameter in self._parameters]
        own = [*map(float, (stats.loss_count, stats.next_weight, stats.next_batches)), *self._used.compare(kinds)]
        loss_count, next_weight, next_batches, *used = sync.point("the end of a step's backward passes", own)
        self._used.update(*used)

        for parameter, kind in zip(self._parameters, self._used.on_any_rank, strict=True):
            if kind != _NONE:
                total = self._sum.places[parameter]
                parameter.grad = total.to_sparse(1) if kind == _SPARSE else total
        self._kinds = {}
        self._buffers.after_step()
        return StepStats(loss_count, loss_sum, next_weight, next_batches)

    def after_step_with_idle_ranks(self) -> None:
        self._buffers.shapes_may_differ = True

    def close(self) -> None:
        self._hooks.close()

    def _run_pass(self, loss: Tensor | None, loss_weight: Tensor | None, is_last: bool) -> None:
        self.wait_timer.start()
        self._sum.wait()
        self.wait_timer.stop()
        self._follow_requires_grad(has_loss=loss is not None)
        self._sum.start_pass(self._is_first_pass, is_last)
        self._is_first_pass = is_last
        if loss is not None:
            self._is_in_backward = True
            try:
                _compat.backward((loss,), (loss_weight,))
            finally:
                self._is_in_backward = False
        for parameter in self._sum.places:  # `training_step` may have made a backward pass of its own.
            self._take_gradient(parameter)
        self._sum.end_pass()

    def _after_gradient(self, parameter: Tensor) -> None:
        if self._is_in_backward:
            self._take_gradient(parameter)
            if self._overlaps:
                self._sum.send_ready_buckets()

    def _take_gradient(self, parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is None:
            return
        if self._sum.has(parameter):
            raise reentrant_error()
        self._sum.put(parameter, gradient.detach())
        self._kinds[parameter] = max(self._kinds.get(parameter, _NONE), _SPARSE if gradient.is_sparse else _DENSE)

    def _follow_requires_grad(self, has_loss: bool) -> None:
        """Give a place in the sum to each parameter that is trainable on any rank that has a loss."""
        sync, trainable = self._world.sync, [parameter.requires_grad for parameter in self._parameters]
        has_changed = has_loss and trainable != self._last_trainable
        if not sync.point("the start of a backward pass", [has_changed])[0]:
            return
        wanted = [bool(maximum) for maximum in sync.maxima([has_loss and flag for flag in trainable])]
        if not has_loss:  # This rank may not have run the `training_step` that made the change.
            for parameter, flag in zip(self._parameters, wanted, strict=True):
                parameter.requires_grad_(flag)
        self._last_trainable, self._checks_buffers = wanted, True

        parameters = [parameter for parameter, flag in zip(self._parameters, wanted, strict=True) if flag]
        if self._is_first_pass and set(parameters) != self._sum.places.keys():
            self._hooks.close()
            self._sum = OrderedSum(self._world, self._max_bucket_bytes)
        new = [parameter for parameter in reversed(parameters) if parameter not in self._sum.places]
        self._sum.add_parameters(new)
        for parameter in new:
            flag = parameter.requires_grad
            parameter.requires_grad_(True)  # A frozen parameter refuses a hook.
            self._hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._after_gradient))
            parameter.requires_grad_(flag)

    def _sum_on_device(self, loss_sum: Number) -> Number:
        """The order of this sum does not matter, since it only shows whether all losses are finite."""
        if self._world.size == 1:
            return loss_sum
        total = torch.zeros((), dtype=torch.float64, device=self._world.device) + loss_sum
        dist.all_reduce(total)
        return to_number(total)
