"""Reports from the ranks' background threads to rank 0's.

A background thread must not make collectives, since they would interleave with those of the training thread in an order
that differs between the ranks. So these reports go through the job's store.
"""

from __future__ import annotations

import functools
import json
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from dtrainer.errors import RankError, name_ranks

_PROGRESS_PERIOD_S = 0.2
_LONGEST_POLL_S = 0.1
_PATIENCE_S = 5.0
"""After `stop_waiting_soon`, how long `collect` waits without progress."""


class Reports:
    """For one task at a time, some ranks each `send` a report, and rank 0 `collect`s them.

    Args:
        store: The job's store.
        rank: This rank.
    """

    def __init__(self, store: dist.Store, rank: int) -> None:
        self._shared_store, self._rank = store, rank
        self._next_progress_s = 0.0
        self._is_ending = threading.Event()

    @functools.cached_property
    def _store(self) -> dist.Store:
        """A connection of its own, since a store serves one request at a time and the watchdog must not wait."""
        return dist.PrefixStore("reports", self._shared_store.clone())  # type: ignore[attr-defined]

    def show_progress(self, task: str) -> None:
        """Tell rank 0 that this rank is still working on `task`, which is a name that the job has not used before."""
        if time.monotonic() >= self._next_progress_s:
            self._next_progress_s = time.monotonic() + _PROGRESS_PERIOD_S
            self._store.add(f"{task}/progress", 1)

    def send(self, task: str, report: Any) -> None:
        """Send this rank's report, which JSON must be able to store."""
        self._store.set(f"{task}/{self._rank}", json.dumps(report))

    def collect(self, task: str, ranks: Sequence[int], heartbeat: Callable[[], None]) -> list[Any]:
        """On rank 0: wait for these ranks' reports, and return them. Call `heartbeat` whenever one makes progress.

        Raises:
            RankError: `stop_waiting_soon` was called, and some ranks then made no progress for a few seconds.
        """
        if not ranks:
            return []
        keys = [f"{task}/{rank}" for rank in ranks]
        progress, idle_s, poll_s = 0, 0.0, 0.001
        while not self._store.check(keys):
            before, progress = progress, self._store.add(f"{task}/progress", 0)
            if progress != before:
                heartbeat()
            idle_s = idle_s + poll_s if progress == before and self._is_ending.is_set() else 0.0
            if idle_s > _PATIENCE_S:
                silent = [rank for rank, key in zip(ranks, keys, strict=True) if not self._store.check([key])]
                raise RankError(f"{name_ranks(silent)} did not finish")
            time.sleep(poll_s)
            poll_s = min(2 * poll_s, _LONGEST_POLL_S)
        reports = [json.loads(self._store.get(key)) for key in keys]
        for key in [*keys, f"{task}/progress"]:
            self._store.delete_key(key)
        return reports

    def stop_waiting_soon(self) -> None:
        """Call this from any thread once the job is ending, since a rank that has died will never report."""
        self._is_ending.set()
