"""Waits until all ranks have started, with a few requests to the store from each, however many they are."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable

import torch.distributed as dist

from dtrainer.errors import RankError, name_ranks

_MIN_POLL_S = 0.01
_POLLS_PER_S = 2000
"""Of all ranks together."""


def agree_on_attempt(store: dist.Store, rank: int, size: int, timeout_s: float) -> str:
    """Wait for all ranks, and return a new name for this attempt, which prefixes its keys in the store.

    torchrun keeps its store across restarts, with the addresses of dead ranks in it. Its restart count cannot be the
    prefix, because that differs between machines. So rank 0 picks a random name. Each rank takes a ticket number from
    a counter, and rank 0 keeps publishing its name beside the counter's value. An earlier attempt's rank 0 cannot have
    seen a value as high as this rank's ticket.
    """
    deadline = time.monotonic() + timeout_s

    def pause(missing: Callable[[], list[int]]) -> None:
        if time.monotonic() > deadline:
            raise RankError(
                f"{name_ranks(missing())} did not join the job within {timeout_s:g} s. "
                "Every rank must create the Trainer; look at that rank's output, or raise timeout."
            )
        time.sleep(max(_MIN_POLL_S, size / _POLLS_PER_S))

    attempt, ticket = secrets.token_hex(8), store.add("tickets", 1)
    while rank != 0:  # The other ranks wait for rank 0 to name this attempt.
        # Unlike `get`, this does not wait for the key.
        seen, attempt = store.compare_set("latest", "", "0 none").decode().split()
        if int(seen) >= ticket:
            break
        pause(lambda: [0])
    store.append(f"{attempt}/here", f"{rank} ")  # type: ignore[attr-defined]
    store.add(f"{attempt}/joined", 1)
    while store.add(f"{attempt}/joined", 0) < size:
        if rank == 0:
            store.set("latest", f"{store.add('tickets', 0)} {attempt}")
        pause(lambda: sorted(set(range(size)) - set(map(int, store.get(f"{attempt}/here").split()))))
    return attempt
