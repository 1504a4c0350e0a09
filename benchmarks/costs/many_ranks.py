"""Runs the real control code on thousands of ranks, as threads on a simulated network, and counts what they send."""

from __future__ import annotations

import queue
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch.distributed as dist

from dtrainer.distributed.roll_call import agree_on_attempt
from dtrainer.distributed.signals import Signals
from dtrainer.distributed.status_store import ReadingTurn
from dtrainer.distributed.sync import Synchronizer
from dtrainer.distributed.tree import Tree
from dtrainer.state import TrainingState

TIMEOUT_S = 120
SENT = SimpleNamespace(wait=lambda timeout: None)


class Link:
    """One rank's process group. A message takes one hop, and a rank sends or receives one message at a time."""

    def __init__(self, rank: int, size: int, wires: dict) -> None:
        self.rank, self.size = lambda: rank, lambda: size
        self.hops = self.messages = self.bytes = 0
        self.peers: set[int] = set()
        self._wires = wires

    def send(self, tensors, peer, tag):
        self.hops, self.messages, self.bytes = self.hops + 1, self.messages + 1, self.bytes + tensors[0].nbytes
        self._wire(self.rank(), peer).put((tensors[0].clone(), self.hops))
        return SENT

    def recv(self, tensors, peer, tag):
        sent, hops = self._wire(peer, self.rank()).get(timeout=TIMEOUT_S)
        tensors[0].copy_(sent)
        self.hops = max(self.hops + 1, hops)
        return SENT

    def _wire(self, sender: int, receiver: int) -> queue.SimpleQueue:
        self.peers.add(sender + receiver - self.rank())
        return self._wires.setdefault((sender, receiver), queue.SimpleQueue())


class CountingStore:
    """One rank's connection to a store."""

    def __init__(self, store: dist.Store, lock: threading.Lock) -> None:
        self.requests = self.bytes = 0
        self._store, self._lock = store, lock

    def __getattr__(self, method: str):
        def request(*arguments):
            with self._lock:
                answer = getattr(self._store, method)(*arguments)
            self.requests, self.bytes = self.requests + 1, self.bytes + len(repr((arguments, answer)))
            return answer

        return request


def on_each_rank(size: int, function) -> list:
    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(function, range(size)))


def sync_point(size: int) -> dict[str, int]:
    wires: dict = {}
    links = [Link(rank, size, wires) for rank in range(size)]

    def add_up(rank):
        groups = SimpleNamespace(control=Tree(links[rank], None))
        return Synchronizer(groups, Signals(), TrainingState()).point("a test", [rank])[0]

    assert on_each_rank(size, add_up) == [size * (size - 1) / 2] * size
    return {
        "hops in a row": max(link.hops for link in links),
        "messages": sum(link.messages for link in links),
        "sockets of the busiest rank": max(len(link.peers) for link in links),
        "bytes from the busiest rank": max(link.bytes for link in links),
    }


def roll_call(size: int) -> dict[str, int]:
    store, lock = dist.HashStore(), threading.Lock()
    stores = [CountingStore(store, lock) for _ in range(size)]
    assert len(set(on_each_rank(size, lambda rank: agree_on_attempt(stores[rank], rank, size, TIMEOUT_S)))) == 1
    return {
        "store requests of the busiest rank": max(each.requests for each in stores),
        "store bytes of all ranks": sum(each.bytes for each in stores),
    }


def readers(size: int, periods: int, dies_after: int) -> list[list[int]]:
    """Return the ranks that read all statuses in each period of a stall. The first reader dies on the way."""
    store = dist.HashStore()
    turns = {rank: ReadingTurn(store, rank, size) for rank in range(size)}
    by_period = []
    for period in range(periods):
        by_period.append([rank for rank, turn in turns.items() if turn.is_due(period * turn.period_s)])
        if period == dies_after:
            del turns[Counter(rank for ranks in by_period for rank in ranks).most_common(1)[0][0]]
    return by_period
