"""What the guard does in the store, in place of a watchdog that cannot run because its rank holds the GIL."""

from __future__ import annotations

import time

import torch.distributed as dist

from dtrainer.distributed.stalls import RankStatus, StatusHistory, find_stall
from dtrainer.distributed.status_store import ReadingTurn, StatusStore


class GuardExchange:
    """The guard's connection to the store. It publishes the rank's status, and looks for a stall as a watchdog does."""

    def __init__(self, rank: int, size: int, host: str, port: int, prefix: str) -> None:
        self._rank, self._size = rank, size
        self._store = dist.PrefixStore(prefix, dist.TCPStore(host, port))
        self._history = StatusHistory()
        self._turn = ReadingTurn(self._store, rank, size)

    def publish(self, call: int, idle_s: float, stacks: str, on_gpu: bool) -> None:
        store = StatusStore(self._store, self._size, call)
        # Only the rank can count its steps and collectives, so those are the last ones that it published.
        last = store.status(self._rank)
        status = RankStatus(self._rank, time.time(), last.collectives, last.step, in_call=True, holds_gil=True)
        # A compiled kernel's launcher holds the GIL while it waits for a busy GPU. Nothing can ask the GPU now.
        status.idle_s, status.stack, status.gpu_is_busy = idle_s, stacks, on_gpu or None
        store.publish(status)

    def find_failure(self, call: int, timeout_s: float, now_s: float) -> str | None:
        """Publish a stall if there is one, and return the first failure that any rank has published."""
        store = StatusStore(self._store, self._size, call)
        if self._turn.is_due(now_s):
            statuses = store.statuses()
            own_idle_s = statuses[self._rank].idle_s
            self._history.update(statuses, now_s)
            if own_idle_s > timeout_s and (stall := find_stall(statuses, timeout_s)):
                store.publish_failure(stall)
        return store.failure()
