"""Finds the stalled rank, from the status that each rank's watchdog publishes.

When one rank stalls, the others soon stop too, because they wait for it in a collective. They have then started more
collectives than it has, which tells the two kinds apart.

That count can mislead in two cases. NCCL counts a collective when it is queued, so if a GPU hangs, each rank has as
many as it happened to queue before it blocked. And the count of a rank that holds the GIL is out of date.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dtrainer.errors import name_ranks

_MAX_SILENCE_S = 2.0


@dataclass
class RankStatus:
    """What one rank last published about itself."""

    rank: int
    sent_at: float = 0.0
    """The sender's time. Clocks differ between machines, so readers only check whether it changes."""
    collectives: int = 0
    """How many collectives the rank has started."""
    step: int = 0
    activity: str = "in the script, outside the trainer's calls"
    in_call: bool = False
    """The rank is inside a call of the trainer, so its watchdog should be publishing."""
    idle_s: float = 0.0
    """The time since its last heartbeat."""
    stack: str = ""
    in_collective: bool = False
    """The training thread itself waits for other ranks, as at a sync point."""
    gpu_is_busy: bool | None = None
    """Whether its GPU has unfinished work. None without a GPU, and until the rank has been idle for long."""
    holds_gil: bool = False
    """The guard sent this status. `collectives` and `step` are from up to a tick before the rank took the GIL."""
    in_debugger: bool = False
    """It is at a breakpoint. Meanwhile no rank counts as idle, whatever it is waiting for."""
    silent_s: float = 0.0
    """Filled in by the reader: for how long `sent_at` has not changed."""

    @property
    def is_silent(self) -> bool:
        return self.silent_s > _MAX_SILENCE_S


class StatusHistory:
    """What one reader remembers of the statuses between readings."""

    def __init__(self) -> None:
        self._first_seen: dict[int, tuple[float, float]] = {}
        """For each rank, its latest `sent_at` and when that was first read."""
        self._last_waiting_s: dict[int, float] = {}
        """For each rank, when it was last seen waiting for another one."""

    def update(self, statuses: Sequence[RankStatus], now_s: float) -> None:
        """Fill in each status's `silent_s`, and take the time that it waited for other ranks out of its `idle_s`."""
        fewest = min(status.collectives for status in statuses)
        for status in statuses:
            sent_at, seen_s = self._first_seen.get(status.rank, (None, 0.0))
            if sent_at != status.sent_at:
                seen_s = now_s
            self._first_seen[status.rank] = status.sent_at, seen_s
            status.silent_s = now_s - seen_s
        least_idle_s = min(status.idle_s + status.silent_s for status in statuses)
        is_debugged = any(status.in_debugger and not status.is_silent for status in statuses)
        for status in statuses:
            # A rank that holds the GIL cannot report its collectives, so it may be waiting for another rank. It does
            # not count as idle while any rank makes progress.
            if status.holds_gil:
                status.idle_s = min(status.idle_s, least_idle_s)
            if status.collectives > fewest or is_debugged:
                self._last_waiting_s[status.rank] = now_s
            status.idle_s = min(status.idle_s, now_s - self._last_waiting_s.get(status.rank, -math.inf))


def find_stall(statuses: Sequence[RankStatus], timeout_s: float) -> str | None:
    """Return a message that names the stalled ranks, or None if the ranks that others wait for make progress."""
    if all(status.idle_s + status.silent_s <= timeout_s for status in statuses):
        return None
    # A rank has missed an update, and may be frozen. Wait until that is clear, so as not to name the wrong one.
    if any(status.silent_s and not status.is_silent for status in statuses):
        return None
    stalled = _choose_stalled(statuses, timeout_s)
    ranks = name_ranks(sorted(status.rank for status in stalled))
    lines = [f"{ranks} stalled: no progress for more than the timeout of {timeout_s:g} s."]
    if all(status.gpu_is_busy and not status.is_silent for status in stalled):
        lines.append(_describe_busy_gpus(stalled))
    if len(stalled) > 1 and any("distributed/fsdp/" in status.stack for status in stalled):
        lines.append("FSDP needs every rank to run the same blocks in the same order, and these may not have.")
    for status in stalled[:4]:
        lines += _describe(status)
    lines.append("Run the same command to resume. If this work is meant to take so long, raise timeout.")
    return "\n".join(lines)


def _choose_stalled(statuses: Sequence[RankStatus], timeout_s: float) -> list[RankStatus]:
    """Return the ranks that may have caused a stall, with the likeliest first."""
    # Silence comes first: a rank that froze inside a collective has started as many as the ranks that wait for it.
    if silent := [status for status in statuses if status.is_silent]:
        return silent
    behind = [status for status in statuses if status.idle_s > timeout_s / 2]
    if stalled_on_host := [status for status in behind if not status.gpu_is_busy]:
        return stalled_on_host
    # These ranks may only seem to be behind. A rank that waits neither for its GPU nor in a collective is the cause.
    if any(status.holds_gil for status in behind):
        not_waiting = [status for status in statuses if status.gpu_is_busy is False and not status.in_collective]
        if not_waiting:
            return not_waiting
    # Every rank has queued the collectives that these ranks have, and yet their GPUs do not finish.
    return sorted((status for status in statuses if status.gpu_is_busy), key=lambda status: status.collectives)


def _describe_busy_gpus(stalled: Sequence[RankStatus]) -> str:
    if len(stalled) == 1:
        seen = "Its GPU may have hung."
    else:
        seen = "One of their GPUs or a link may have hung. A GPU that waits for another looks the same as a hung one."
    return f"{seen} Check nvidia-smi, and look for Xid errors in dmesg."


def _describe(status: RankStatus) -> list[str]:
    if status.holds_gil:
        lines = [f"Rank {status.rank} had finished at least step {status.step} and was in a call that holds the GIL."]
    else:
        lines = [f"Rank {status.rank} had finished step {status.step} and was {status.activity}."]
    if status.is_silent and status.in_call:
        lines.append("It does not answer: its process is stopped or frozen, or its machine is cut off.")
    elif status.stack:
        lines.append(f"Its stack:\n{status.stack.rstrip()}")
    return lines


def find_lost(statuses: Sequence[RankStatus]) -> str | None:
    """Return a message that names the ranks that have stopped publishing, or None if there are none."""
    lost = [status.rank for status in statuses if status.is_silent]
    return f"{name_ranks(lost)} died, left the job or was cut off." if lost else None
