"""Reports from the ranks' background threads to rank 0's.

A background thread must not make collectives, since they would interleave with those of the training thread in an order
that differs between the ranks. So these reports go through the job's store. That store is in torchrun, and the ranks
must still be able to save when torchrun has been killed. So the training threads also hand the reports over, whenever
they have waited for the background threads anyway.
"""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from dtrainer.errors import RankError, name_ranks

T = TypeVar("T")

_PROGRESS_PERIOD_S = 0.2
_LONGEST_POLL_S = 0.1
_PATIENCE_S = 5.0
"""After `stop_waiting_soon`, how long `collect` waits without progress."""


class Reports:
    """For one task at a time, some ranks each `send` a report, and rank 0 `collect`s them.

    Args:
        store: The job's store.
        rank: This rank.
        gather_to_main: The collective for `hand_over`.
    """

    def __init__(self, store: dist.Store, rank: int, gather_to_main: Callable[[Any], list[Any]]) -> None:
        # A connection of its own, since a store serves one request at a time and the watchdog must not wait.
        self._store: dist.Store | None = dist.PrefixStore("reports", store.clone())  # type: ignore[attr-defined]
        self._rank, self._gather_to_main = rank, gather_to_main
        self._last_sent: dict[str, str] = {}
        self._handed_over: dict[str, str] = {}
        self._next_progress_s = 0.0
        self._is_ending = threading.Event()

    def show_progress(self, task: str) -> None:
        """Tell rank 0 that this rank is still working on `task`, which is a name that the job has not used before."""
        if time.monotonic() >= self._next_progress_s:
            self._next_progress_s = time.monotonic() + _PROGRESS_PERIOD_S
            self._use_store(lambda store: store.add(f"{task}/progress", 1))

    def send(self, task: str, report: Any) -> None:
        """Send this rank's report, which JSON must be able to store."""
        key, text = f"{task}/{self._rank}", json.dumps(report)
        self._last_sent = {key: text}
        self._use_store(lambda store: store.set(key, text))

    def hand_over(self) -> None:
        """In every rank's training thread: give rank 0 the last reports again, without the store."""
        self._handed_over = {key: text for sent in self._gather_to_main(self._last_sent) for key, text in sent.items()}

    def collect(self, task: str, ranks: Sequence[int], heartbeat: Callable[[], None]) -> list[Any]:
        """On rank 0: wait for these ranks' reports, and return them. Call `heartbeat` whenever one makes progress.

        Raises:
            RankError: `stop_waiting_soon` was called, and some ranks then made no progress for a few seconds.
        """
        keys = [f"{task}/{rank}" for rank in ranks]
        progress: int | None = 0
        idle_s, poll_s = 0.0, 0.001
        while (texts := self._read(keys)) is None:
            before, progress = progress, self._use_store(lambda store: store.add(f"{task}/progress", 0))
            if progress != before:
                heartbeat()
            idle_s = idle_s + poll_s if progress == before and self._is_ending.is_set() else 0.0
            if idle_s > _PATIENCE_S:
                silent = [rank for rank, key in zip(ranks, keys, strict=True) if self._read([key]) is None]
                raise RankError(f"{name_ranks(silent)} did not finish")
            time.sleep(poll_s)
            poll_s = min(2 * poll_s, _LONGEST_POLL_S)
        self._use_store(lambda store: list(map(store.delete_key, [*keys, f"{task}/progress"])))
        return [json.loads(text) for text in texts]

    def stop_waiting_soon(self) -> None:
        """Call this from any thread once the job is ending, since a rank that has died will never report."""
        self._is_ending.set()

    def _read(self, keys: list[str]) -> Sequence[str | bytes] | None:
        """Return these reports, or None if any has not arrived."""
        handed_over = self._handed_over
        if all(key in handed_over for key in keys):
            return [handed_over[key] for key in keys]
        return self._use_store(lambda store: store.multi_get(keys) if store.check(keys) else None)

    def _use_store(self, use: Callable[[dist.Store], T]) -> T | None:
        """Return None if the store is gone. It is not tried again then, since torch prints a long warning each time."""
        try:
            return None if self._store is None else use(self._store)
        except dist.DistError:
            self._store = None
            return None
