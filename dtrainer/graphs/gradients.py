"""The tensors to which graphs add their gradients.

A graph writes to the same addresses in every replay. So all graphs of a model share one set of gradients, which are
zeroed in place when a step begins. A parameter has its kept tensor as `grad` only from a replay that reaches it until
the gradients are cleared. So an optimizer still skips the parameters that a step did not use.
"""

from __future__ import annotations

import math
import operator
import sys
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from dtrainer import _compat
from dtrainer.graphs.unsafe import Unsafe

_ALIGNMENT_BYTES = 512
"""That of CUDA's allocator. A kernel may round in another way for tensors that are less well aligned."""


class KeptGradients:
    """The gradients of one dtype lie in one tensor, which one kernel zeroes."""

    def __init__(self) -> None:
        self.by_parameter: dict[Tensor, Tensor] = {}
        self._flat: list[Tensor] = []
        # What `_check_that_nobody_else_has_them` expects.
        self._addresses: list[int] = []
        self._references: list[int] = []
        self._sharers: list[int] = []

    def of(self, parameters: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        return {each: self.by_parameter[each] for each in parameters}

    def make_room_for(self, parameters: Sequence[Tensor]) -> None:
        """Before a capture, whose trial replays overwrite the kept tensors."""
        self._check_that_nobody_else_has_them([each.grad for each in self.by_parameter])
        by_dtype = defaultdict(list)
        for parameter in parameters:
            if parameter not in self.by_parameter:
                by_dtype[parameter.dtype].append(parameter)
        for group in by_dtype.values():
            self._add(group)
            self._addresses += [self.by_parameter[each].data_ptr() for each in group]
            self._references += list(map(sys.getrefcount, self.by_parameter.values()))[-len(group) :]
            self._sharers.append(_compat.count_tensors_sharing(self._flat[-1]))

    def _add(self, group: list[Tensor]) -> None:
        unit = _ALIGNMENT_BYTES // group[0].itemsize
        sizes = [math.ceil(each.numel() / unit) * unit for each in group]
        self._flat.append(torch.zeros(sum(sizes), dtype=group[0].dtype, device=group[0].device))
        for parameter, part in zip(group, self._flat[-1].split(sizes), strict=True):
            strides = torch.empty_like(parameter, device="meta").stride()
            self.by_parameter[parameter] = part.as_strided(parameter.shape, strides).detach()

    def take_over(self, parameters: Sequence[Tensor]) -> None:
        """Before a replay: give these parameters their kept tensors, with the gradients that they have so far."""
        gradients = [each.grad for each in self.by_parameter]
        self._check_that_nobody_else_has_them(gradients)
        if all(each is None for each in gradients):
            for flat in self._flat:
                flat.zero_()
            for parameter in parameters:
                parameter.grad = self.by_parameter[parameter]
            return
        for parameter in parameters:
            kept = self.by_parameter[parameter]
            if parameter.grad is not kept:
                parameter.grad = kept.zero_() if parameter.grad is None else kept.copy_(parameter.grad)

    def _check_that_nobody_else_has_them(self, gradients: list[Tensor | None]) -> None:
        """An optimizer or a callback may count on getting a new tensor in each step, as it does without graphs."""
        kept = self.by_parameter.values()
        if any(map(operator.is_, gradients, kept)):  # A step is under way, and its first replay has checked this.
            return
        if (
            list(map(sys.getrefcount, kept)) != self._references
            or list(map(_compat.count_tensors_sharing, self._flat)) != self._sharers
            or list(map(Tensor.data_ptr, kept)) != self._addresses
        ):
            raise Unsafe("has gradients that a callback or an optimizer keeps, and that a replay would overwrite")
