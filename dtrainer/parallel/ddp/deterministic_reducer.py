"""Reduces the gradients with `deterministic=True`, in place of `DistributedDataParallel`. `ordered_sum.py` says how."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dtrainer.devices import is_gpu, to_number
from dtrainer.distributed import World
from dtrainer.parallel.buffers import StepBroadcast
from dtrainer.parallel.ddp.model_changes import ChangedBuffers, TrainableParameters
from dtrainer.parallel.ddp.ordered_sum import OrderedSum
from dtrainer.parallel.ddp.reducer import reentrant_error
from dtrainer.parallel.strategy import GradientReducer, StepStats
from dtrainer.parallel.used_parameters import UsedParameters
from dtrainer.stopwatch import Stopwatch

_NONE, _SPARSE, _DENSE = range(3)
"""The kinds of gradient. A sum has the highest kind of its terms."""


class DeterministicReducer(GradientReducer):
    """Computes each micro-batch's gradients by themselves, and hands them to an `OrderedSum`. One rank does so too.

    Every rank makes the same number of passes in a step, with or without a batch.

    Args:
        model: The module that is trained.
        world: The ranks.
        buffers: Gives all ranks rank 0's buffers after each step.
        max_bucket_bytes: The most that is exchanged at once.
        overlaps: Exchange buckets during the backward pass. That pass must then have no collectives of its own.
    """

    stats_dtype = torch.float64

    def __init__(
        self, model: nn.Module, world: World, buffers: StepBroadcast, max_bucket_bytes: int, overlaps: bool
    ) -> None:
        self.wait_timer = Stopwatch(world.device)
        self._world, self._buffers, self._max_bucket_bytes, self._overlaps = world, buffers, max_bucket_bytes, overlaps
        self._parameters = list(model.parameters())
        self._trainable, self._changed_buffers = TrainableParameters(model, world), ChangedBuffers(model, world)
        self._used = UsedParameters([_DENSE if each.requires_grad else _NONE for each in self._parameters], world)
        self._sum, self._hooks = OrderedSum(world, max_bucket_bytes), ExitStack()
        self._is_first_pass = True
        self._is_last_pass = self._is_in_backward = False

        # What this rank's gradients have been in this step.
        self._kinds: dict[Tensor, int] = {}
        self._sparse_rows: dict[Tensor, list[Tensor]] = {}

    def start_pass(self, is_last: bool) -> None:
        self._is_last_pass = is_last
        if self._is_first_pass and any(each.dtype != place.dtype for each, place in self._sum.places.items()):
            self._make_room_for(list(reversed(self._sum.places)), anew=True)  # An unfrozen weight has got a master.
        self._trainable.before_forward()

    def forward(self, compute_loss: Callable[[], Tensor | None]) -> Tensor | None:
        return self._changed_buffers.watch(compute_loss)

    def backward(self, loss: Tensor | None, loss_weight: Tensor | None) -> None:
        self._wait_for_exchange()
        if (trainable := self._trainable.agree(has_loss=loss is not None)) is not None:
            self._make_room_for(trainable)
        self._sum.start_pass(self._is_first_pass, self._is_last_pass)
        self._is_first_pass = self._is_last_pass
        if loss is not None:
            self._is_in_backward = True
            try:
                loss.backward(loss_weight)
            finally:
                self._is_in_backward = False
        for parameter in self._sum.places:  # `training_step` may have made a backward pass of its own.
            self._take_gradient(parameter)
        self._sum.end_pass()

    def finish_step(self, stats: StepStats) -> StepStats:
        self._wait_for_exchange()
        stats = self._sum_stats(stats)
        for parameter, kind in zip(self._parameters, self._used.on_any_rank, strict=True):
            if kind != _NONE:
                parameter.grad = self._sparse_sum(parameter) if kind == _SPARSE else self._sum.places[parameter]
        self._kinds, self._sparse_rows = {}, {}
        self._buffers.after_step()
        return stats

    def after_step_with_idle_ranks(self) -> None:
        self._buffers.shapes_may_differ = True

    def close(self) -> None:
        self._hooks.close()

    def _sum_stats(self, stats: StepStats) -> StepStats:
        """Run the step's last sync point. It also brings `_used` up to date."""
        # The order of the losses' sum does not matter, since that only shows whether all are finite.
        device, kinds = self._world.device, [self._kinds.get(parameter, _NONE) for parameter in self._parameters]
        own = stats._replace(loss_sum=0.0) if is_gpu(device) else stats
        sums = self._world.sync.point(
            "the end of a step's backward passes", [*map(float, own), *self._used.compare(kinds)]
        )
        totals = StepStats(*sums[: len(stats)])
        self._used.update(*sums[len(stats) :])
        if not is_gpu(device):
            return totals
        loss_sum = self._all_reduce(torch.zeros((), dtype=torch.float64, device=device) + stats.loss_sum)
        return totals._replace(loss_sum=to_number(loss_sum))

    def _wait_for_exchange(self) -> None:
        self.wait_timer.start()
        self._sum.wait()
        self.wait_timer.stop()

    def _make_room_for(self, trainable: Sequence[Tensor], anew: bool = False) -> None:
        """Inside a step the sum can only grow, since it has the gradients of the earlier passes."""
        if anew or (self._is_first_pass and set(trainable) != self._sum.places.keys()):
            self._hooks.close()
            self._sum = OrderedSum(self._world, self._max_bucket_bytes)
        new = [parameter for parameter in reversed(trainable) if parameter not in self._sum.places]
        self._sum.add_parameters(new)
        for parameter in new:
            self._add_hook(parameter)

    def _add_hook(self, parameter: Tensor) -> None:
        """Like DDP's, it is on the node that accumulates the gradient, so that it runs after the user's hooks."""
        is_trainable = parameter.requires_grad  # It may be frozen on this rank, and then has no such node.
        node = torch.autograd.graph.get_gradient_edge(parameter.requires_grad_(True)).node
        parameter.requires_grad_(is_trainable)
        handle = node.register_hook(functools.partial(self._after_gradient, parameter))
        self._hooks.callback(lambda _: handle.remove(), node)  # A parameter does not keep its node alive.

    def _after_gradient(self, parameter: Tensor, *_: Any) -> None:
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
        self._kinds[parameter] = max(self._kinds.get(parameter, _NONE), _SPARSE if gradient.is_sparse else _DENSE)
        if gradient.is_sparse:
            gradient = gradient.coalesce()
            self._sparse_rows.setdefault(parameter, []).append(gradient.indices()[0])
        self._sum.put(parameter, gradient.detach().to_dense())

    def _sparse_sum(self, parameter: Tensor) -> Tensor:
        """It has every row that any batch's gradient had, even one of zeros, since SparseAdam updates just those."""
        is_used = torch.zeros(len(parameter), device=parameter.device)
        for rows in self._sparse_rows.get(parameter, ()):
            is_used.index_fill_(0, rows, 1)
        rows = self._all_reduce(is_used).nonzero().T
        values = self._sum.places[parameter][rows[0]]
        return torch.sparse_coo_tensor(rows, values, parameter.shape, check_invariants=False, is_coalesced=True)

    def _all_reduce(self, tensor: Tensor) -> Tensor:
        if self._world.size > 1:
            dist.all_reduce(tensor)
        return tensor
