"""Adds up a step's gradients in the order of its batches, so that the rounding is the same on any number of ranks.

The gradients of one micro-batch are copied into buckets, and each bucket is cut into one slice for each rank. The ranks
exchange their slices, and each adds those that it receives to its running total, in the order of the ranks. That is the
order of the batches (see `data/sharding.py`). With 2 ranks and 4 batches, whose gradients have the slices a and b:

    rank 0 runs batches 0 and 2, and computes 0 + a0 + a1 + a2 + a3
    rank 1 runs batches 1 and 3, and computes 0 + b0 + b1 + b2 + b3

At the end of the step, an all-gather puts the totals back into the buckets. A missing gradient is sent as zeros. Those
change no bit, since a total that starts from 0.0 is never -0.0.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dtrainer import _compat
from dtrainer.distributed import World

_ALIGNMENT = 64
"""In elements. A kernel's rounding may depend on a tensor's alignment, so all gradients get the same one."""
_MIN_BUCKET_BYTES = 2**20
_BUCKETS_WANTED, _MAX_IN_FLIGHT = 8, 2
"""So the slices that are on their way take about a quarter of the gradients' memory, or less."""


@dataclass
class _Bucket:
    slices: Tensor
    """One row for each rank."""
    total: Tensor
    """The running total of this rank's slice."""
    parameters_needed: int
    """It is ready to be sent when this many of the first parameters have their gradients in place."""


class OrderedSum:
    """For each micro-batch, every rank calls `start_pass`, `put` for each gradient that it has, and `end_pass`.

    Attributes:
        places: Each parameter's part of the buckets. After `wait` follows a step's last pass, these are the sums.
    """

    def __init__(self, world: World, max_bucket_bytes: int) -> None:
        self.places: dict[Tensor, Tensor] = {}
        self._world, self._max_bucket_bytes = world, max_bucket_bytes
        self._parameters: list[Tensor] = []
        self._buckets: list[_Bucket] = []
        self._in_flight: deque[tuple[_Bucket, Tensor, Any]] = deque()
        self._gathers: list[Any] = []
        self._is_last_pass = False
        self._arrived: set[Tensor] = set()
        self._ready_parameters = self._sent_buckets = 0

    def add_parameters(self, parameters: Sequence[Tensor]) -> None:
        """Make room for further parameters, between two passes. Give them in the order of the backward pass."""
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for parameter in parameters:
            by_dtype.setdefault(parameter.dtype, []).append(parameter)
        # The largest come first, since the later ones can be sent only after those.
        for group in sorted(by_dtype.values(), key=lambda group: -sum(each.numel() for each in group)):
            self._add_buckets(group)

    def start_pass(self, is_first: bool, is_last: bool) -> None:
        """Call this before a backward pass. The arguments tell its position in the step."""
        self.wait()
        if is_first:
            for bucket in self._buckets:
                bucket.total.zero_()
        self._is_last_pass, self._arrived = is_last, set()
        self._ready_parameters = self._sent_buckets = 0

    def has(self, parameter: Tensor) -> bool:
        """Return whether this pass has put the parameter's gradient already."""
        return parameter in self._arrived

    def put(self, parameter: Tensor, gradient: Tensor) -> None:
        self.places[parameter].copy_(gradient)
        self._arrived.add(parameter)

    def send_ready_buckets(self) -> None:
        """Start to exchange the buckets that are complete. All ranks send them in the same order."""
        parameters, buckets = self._parameters, self._buckets
        while self._ready_parameters < len(parameters) and parameters[self._ready_parameters] in self._arrived:
            self._ready_parameters += 1
        while self._sent_buckets < len(buckets):
            if buckets[self._sent_buckets].parameters_needed > self._ready_parameters:
                return
            self._send(buckets[self._sent_buckets])
            self._sent_buckets += 1

    def end_pass(self) -> None:
        """Send the rest. The exchange continues in the background, until `wait` or the next pass."""
        for parameter, place in self.places.items():
            if parameter not in self._arrived:
                place.zero_()
        self._ready_parameters = len(self._parameters)
        self.send_ready_buckets()

    def wait(self) -> None:
        while self._in_flight:
            self._add_oldest()
        while self._gathers:
            self._gathers.pop().wait()

    def _add_buckets(self, parameters: list[Tensor]) -> None:
        """Lay parameters of one dtype out one after another, and cut that into buckets of equal size."""
        lengths = [math.ceil(max(parameter.numel(), 1) / _ALIGNMENT) * _ALIGNMENT for parameter in parameters]
        *starts, length = itertools.accumulate(lengths, initial=0)
        size_bytes, ranks = length * parameters[0].element_size(), self._world.size
        bucket_bytes = min(max(size_bytes / _BUCKETS_WANTED, _MIN_BUCKET_BYTES), self._max_bucket_bytes)
        count = math.ceil(size_bytes / bucket_bytes)
        slice_length = math.ceil(length / (count * ranks))
        memory = torch.zeros(count, ranks, slice_length, dtype=parameters[0].dtype, device=self._world.device)

        for index, slices in enumerate(memory):
            needed = len(self._parameters) + bisect.bisect_left(starts, (index + 1) * ranks * slice_length)
            self._buckets.append(_Bucket(slices, torch.zeros_like(slices[0]), needed))
        for parameter, start in zip(parameters, starts, strict=True):
            # Fused optimizers need a gradient with its parameter's memory format.
            strides = torch.empty_like(parameter, device="meta").stride()
            self.places[parameter] = memory.as_strided(parameter.shape, strides, start)
        self._parameters += parameters

    def _send(self, bucket: _Bucket) -> None:
        if self._world.size == 1:
            bucket.total.add_(bucket.slices[0])
            if self._is_last_pass:
                bucket.slices.copy_(bucket.total)
            return
        if len(self._in_flight) == _MAX_IN_FLIGHT:
            self._add_oldest()
        received = torch.empty_like(bucket.slices)
        self._in_flight.append((bucket, received, dist.all_to_all_single(received, bucket.slices, async_op=True)))

    def _add_oldest(self) -> None:
        bucket, received, exchange = self._in_flight.popleft()
        exchange.wait()
        for of_one_rank in received:  # `sum` would choose an order of its own.
            bucket.total.add_(of_one_rank)
        if self._is_last_pass:
            self._gathers.append(_compat.start_all_gather(bucket.slices.view(-1), bucket.total))
