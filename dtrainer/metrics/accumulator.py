"""The running mean, sum, minimum or maximum of one metric on one rank."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dtrainer.devices import Number
from dtrainer.distributed.exact_sums import Exact, exact, from_stored, to_stored

REDUCTIONS = ("mean", "sum", "min", "max")
_MAX_UNREAD = 4096


class Accumulator:
    """Accumulates the values that are logged under one name.

    Values that are on a GPU stay there until they are needed. They are then added one by one in float64, so the result
    does not depend on when they were read. With `is_exact`, sums are not rounded, and so depend on no order at all.
    """

    def __init__(self, reduce: str, is_exact: bool = False) -> None:
        self.reduce = reduce
        self._term: Callable[[Exact], Exact] = exact if is_exact else float
        self.total = self.weight = self._term(0)
        self.extreme = -math.inf
        """The largest value. For "min" it is the largest negated value, so that one all-reduce serves both."""
        self.hook_values = 0
        """How many of a mean's values were logged outside a step method and without a weight, and so have weight 1."""
        self._unread: list[tuple[Number, Number]] = []

    def add(self, value: Number, weight: Number) -> None:
        """Add a value. One with weight 0 is ignored."""
        if not self._unread and not isinstance(value, Tensor) and not isinstance(weight, Tensor):
            self._add_floats(value, weight)
            return
        self._unread.append((value, weight))
        if len(self._unread) >= _MAX_UNREAD:
            self.read_from_device()

    def read_from_device(self) -> None:
        """Add the values that are still on the GPU, with one copy to the host."""
        tensors = [number for pair in self._unread for number in pair if isinstance(number, Tensor)]
        floats = iter(torch.stack(tensors).tolist() if tensors else ())
        for pair in self._unread:
            self._add_floats(*(next(floats) if isinstance(number, Tensor) else number for number in pair))
        self._unread.clear()

    def result(self) -> float:
        if self.reduce == "mean":
            return float(self.total / self.weight)
        if self.reduce == "sum" or math.isnan(self.total):
            return float(self.total)
        return self.extreme if self.reduce == "max" else -self.extreme

    def state_dict(self) -> dict[str, Any]:
        self.read_from_device()
        total, weight = to_stored(self.total), to_stored(self.weight)
        state = {"reduce": self.reduce, "total": total, "weight": weight, "extreme": self.extreme}
        return state | {"hook_values": self.hook_values} if self.hook_values else state

    def merge(self, state: dict[str, Any]) -> None:
        """Add what another accumulator's `state_dict` contains."""
        self.total += self._term(from_stored(state["total"]))
        self.weight += self._term(from_stored(state["weight"]))
        self.hook_values += state.get("hook_values", 0)
        self.extreme = max(self.extreme, state["extreme"])

    def _add_floats(self, value: float, weight: float) -> None:
        if not weight:
            return
        self.weight += self._term(weight)
        if self.reduce == "mean":
            self.total += self._term(value * weight)
        elif self.reduce == "sum" or math.isnan(value):
            # For "min" and "max" too, a NaN goes into the total, since a maximum over the ranks might lose it.
            self.total += self._term(value)
        else:
            self.extreme = max(self.extreme, value if self.reduce == "max" else -value)
