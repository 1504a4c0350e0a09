"""The keys in torchrun's store through which the watchdogs of one call exchange statuses, failures and signals."""

from __future__ import annotations

import json
from dataclasses import asdict

import torch.distributed as dist

from dtrainer.distributed.stalls import RankStatus

_MAX_MESSAGE_LENGTH = 20_000
_ALL_READ_UP_TO = 16
_LOOKS_BEFORE_TAKING_OVER = 3


def exchange_period_s(size: int) -> float:
    """Return the time between two statuses of a rank. A large job publishes less often, to spare the store."""
    return min(max(0.25, size / 2048), 2.0)


class ReadingTurn:
    """Says when this waiting rank reads all statuses. In a large job only one does, and publishes what it finds.

    That rank keeps changing a key in the store. If the key stays the same for a while, another rank takes over.
    """

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store, self._rank, self._all_read = store, rank, size <= _ALL_READ_UP_TO
        # A status that has not changed between two readings must mean that its rank has missed an update.
        self.period_s = size / 32 if self._all_read else 4 * exchange_period_s(size)
        self._next_s = 0.0
        self._seen, self._looks, self._is_reader = "", 0, False

    def is_due(self, now_s: float, is_urgent: bool = False) -> bool:
        """With `is_urgent`, this rank reads even if another one does."""
        if now_s < self._next_s:
            return False
        self._next_s = now_s + self.period_s
        if self._all_read or is_urgent:
            return True
        own = f"{self._rank} {now_s}"
        takes = self._is_reader or self._looks >= _LOOKS_BEFORE_TAKING_OVER
        value = self._store.compare_set("reader", self._seen if takes else "", own).decode()
        self._looks = self._looks + 1 if value == self._seen else 0
        self._seen, self._is_reader = value, value == own
        return self._is_reader

    @property
    def is_anothers(self) -> bool:
        """Whether this rank leaves it to another rank to read the statuses."""
        return not (self._all_read or self._is_reader)


class StatusStore:
    """Every method may block if the network does, and raises `RuntimeError` if the store has gone."""

    def __init__(self, store: dist.Store, size: int, call: int) -> None:
        self._store, self._size = store, size
        self._failure_key, self._signal_key = f"failure/{call}", f"signal/{call}"

    def publish(self, status: RankStatus) -> None:
        self._store.set(f"status/{status.rank}", json.dumps(asdict(status)))

    def status(self, rank: int) -> RankStatus:
        return _parse(rank, self._store.get(f"status/{rank}"))

    def statuses(self) -> list[RankStatus]:
        texts = self._store.multi_get([f"status/{rank}" for rank in range(self._size)])
        return [_parse(rank, text) for rank, text in enumerate(texts)]

    def publish_failure(self, message: str) -> None:
        """Only the first failure is stored, since later ones are its consequences."""
        message = message[:_MAX_MESSAGE_LENGTH].encode(errors="backslashreplace").decode()
        self._store.compare_set(self._failure_key, "", message)

    def failure(self) -> str | None:
        return self._store.get(self._failure_key).decode() if self._store.check([self._failure_key]) else None

    def publish_signal(self) -> None:
        self._store.set(self._signal_key, "")

    def has_signal(self) -> bool:
        return self._store.check([self._signal_key])


def _parse(rank: int, text: bytes) -> RankStatus:
    """The text is empty until the rank's first call of the trainer."""
    return RankStatus(**json.loads(text)) if text else RankStatus(rank)
