"""The tensors to which graphs add their gradients.

A graph writes to the same addresses in every replay. So all graphs of a model share one set of gradients, which are
zeroed in place when a step begins. A parameter has its kept tensor as `grad` only from a replay that reaches it until
the gradients are cleared. So an optimizer still skips the parameters that a step did not use.
"""

from __future__ import annotations

import math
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
        self._uses: list[int] = []
        self._addresses: list[int] = []

    def make_room_for(self, parameters: Sequence[Tensor]) -> None:
        by_dtype = defaultdict(list)
        for parameter in parameters:
            if parameter not in self.by_parameter:
                by_dtype[parameter.dtype].append(parameter)
        for dtype, group in by_dtype.items():
            unit = _ALIGNMENT_BYTES // dtype.itemsize
            sizes = [math.ceil(each.numel() / unit) * unit for each in group]
            self._flat.append(torch.zeros(sum(sizes), dtype=dtype, device=group[0].device))
            for parameter, part in zip(group, self._flat[-1].split(sizes), strict=True):
                strides = torch.empty_like(parameter, device="meta").stride()
                self.by_parameter[parameter] = part.as_strided(parameter.shape, strides).detach()
        if by_dtype:
            del part
            self._addresses = list(map(Tensor.data_ptr, self.by_parameter.values()))

    def take_over(self, parameters: Sequence[Tensor]) -> None:
        """Before a replay: give these parameters their kept tensors, with the gradients that they have so far."""
        if not any(each.grad is not None for each in self.by_parameter):
            self._check_that_nobody_else_has_them()
            for flat in self._flat:
                flat.zero_()
            for parameter in parameters:
                parameter.grad = self.by_parameter[parameter]
            return
        for parameter in parameters:
            kept = self.by_parameter[parameter]
            if parameter.grad is not kept:
                parameter.grad = kept.zero_() if parameter.grad is None else kept.copy_(parameter.grad)

    def note_own_uses(self) -> None:
        """Call this while no parameter has a kept tensor, and nothing else refers to one."""
        self._uses = self._count_uses()

    def _count_uses(self) -> list[int]:
        return [*map(sys.getrefcount, self.by_parameter.values()), *map(_compat.count_tensors_sharing, self._flat)]

    def _check_that_nobody_else_has_them(self) -> None:
        """An optimizer or a callback may count on getting a new tensor in each step, as it does without graphs."""
        if self._count_uses() != self._uses or list(map(Tensor.data_ptr, self.by_parameter.values())) != self._addresses:
            raise Unsafe("has gradients that a callback or an optimizer keeps, and that a replay would overwrite")
