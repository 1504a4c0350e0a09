"""The collectives of the control group. They run over a binomial tree, since gloo's own are rings and stars.

A rank's parent is its number without the lowest bit that is set. So the ranks below it are the next ones in order, and
a machine's ranks have one link to the rest. With 8 ranks:

    0 ─┬─ 1
       ├─ 2 ─── 3
       └─ 4 ─┬─ 5
             └─ 6 ─── 7

On n ranks, each has at most log2(n) sockets, and an all-reduce takes 2 * log2(n) hops in a row.
"""

from __future__ import annotations

import operator
import pickle
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class Tree:
    """Every rank must call the same methods in the same order. Tensors must be on the CPU, and objects picklable."""

    def __init__(self, group: dist.ProcessGroup, timeout: timedelta) -> None:
        self.rank, self.size = group.rank(), group.size()
        self.timeout = timeout
        self.collectives_started = 0
        """The same on all ranks that are in step, which gloo's count of messages is not."""
        self._group = group
        span = self.rank & -self.rank or self.size
        self._parent = self.rank - span
        distances = (2**power for power in range(span.bit_length()))
        self._children = [self.rank + each for each in distances if each < span and self.rank + each < self.size]

    def all_reduce(self, tensor: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Return all ranks' `tensor`, combined in pairs. Every rank gets the same bits."""
        self.collectives_started += 1
        for child in self._children:
            tensor = combine(tensor, self._receive(torch.empty_like(tensor), child))
        if self.rank:
            self._send(tensor, self._parent)
        return self._pass_down(tensor)

    def broadcast_tensor(self, tensor: Tensor) -> None:
        """Overwrite `tensor` with rank 0's."""
        self.collectives_started += 1
        self._pass_down(tensor)

    def broadcast(self, obj: T) -> T:
        """Return rank 0's `obj`, or on the other ranks a copy of it."""
        self.collectives_started += 1
        data = self._receive_bytes(self._parent) if self.rank else bytearray(pickle.dumps(obj))
        for child in reversed(self._children):
            self._send_bytes(data, child)
        return pickle.loads(data) if self.rank else obj

    def reduce(self, obj: T, combine: Callable[[T, T], T]) -> T:
        """On rank 0, return all ranks' `obj`, combined in their order. Other ranks get only their branch's result."""
        self.collectives_started += 1
        for child in self._children:
            obj = combine(obj, pickle.loads(self._receive_bytes(child)))
        if self.rank:
            self._send_bytes(bytearray(pickle.dumps(obj)), self._parent)
        return obj

    def gather(self, obj: Any) -> list[Any]:
        """Return a copy of each rank's `obj` on rank 0, and an empty list on the other ranks."""
        by_rank = self.reduce([pickle.dumps(obj)], operator.add)
        return [] if self.rank else list(map(pickle.loads, by_rank))

    def _pass_down(self, tensor: Tensor) -> Tensor:
        if self.rank:
            self._receive(tensor, self._parent)
        # The last child has the most ranks below it.
        for child in reversed(self._children):
            self._send(tensor, child)
        return tensor

    def _send_bytes(self, data: bytearray, peer: int) -> None:
        self._send(torch.tensor([len(data)], device="cpu"), peer)
        self._send(torch.frombuffer(data, dtype=torch.uint8), peer)

    def _receive_bytes(self, peer: int) -> bytearray:
        data = bytearray(int(self._receive(torch.tensor([0], device="cpu"), peer)))
        self._receive(torch.frombuffer(data, dtype=torch.uint8), peer)
        return data

    def _send(self, tensor: Tensor, peer: int) -> None:
        self._group.send([tensor], peer, 0).wait(self.timeout)

    def _receive(self, tensor: Tensor, peer: int) -> Tensor:
        self._group.recv([tensor], peer, 0).wait(self.timeout)
        return tensor
