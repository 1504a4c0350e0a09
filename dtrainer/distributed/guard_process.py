"""The guard: a child process of each rank, which kills the rank if it hangs in a call that holds the GIL.

A thread in the rank increments a shared counter once per tick. When that counter stops, some call holds the GIL, and
the rank's watchdog cannot run. The guard then gets the rank's stacks, and publishes the rank's status in torchrun's
store. So the other ranks can name the rank that stalled, and a rank that only waits for another's long work is not
killed. If the guard cannot reach the store, it kills the rank after `timeout` without asking the others.

This file imports only the standard library, so that the guard starts fast and stays small. It loads torch, for the
store, only once the GIL has been held for a tenth of `timeout`.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import mmap
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

TICK_S = 0.25
_MIN_HELD_S = 1.0
"""The guard ignores a call that holds the GIL for less than this, whatever the timeout."""
_GRACE_S = 3.0
"""After the job has failed, how long the rank may hold the GIL before it is ended."""
_STORE_PATIENCE_S = 30.0
"""How long the guard waits for torch to load or for the store to answer, before it decides alone."""
_MAX_FRAMES = 20

StoreAddress = tuple[str, int, str]
"""The host and port of a `TCPStore`, and the prefix of the watchdogs' keys in it."""


class Shared(ctypes.Structure):
    """The memory that the rank and the guard share. The guard writes `held_ticks`, and the rank writes the rest.

    Attributes:
        ticks: Grows once per tick, as long as Python threads can run.
        heartbeats: Changes at each heartbeat of the training thread.
        held_ticks: How many ticks the rank has spent in calls that hold the GIL. Its watchdog counts them as idle.
        call: The number of the trainer's current call, such as a `fit`. The keys in the store include it.
        timeout_s: That trainer's `timeout`.
        on_gpu: Whether that trainer uses a GPU.
        has_timeout: False during work that may take any time, such as `prepare_data`.
        in_call: False between the trainer's calls, when the guard does nothing.
    """

    _fields_ = (
        ("ticks", ctypes.c_uint64),
        ("heartbeats", ctypes.c_uint64),
        ("held_ticks", ctypes.c_uint64),
        ("call", ctypes.c_uint64),
        ("timeout_s", ctypes.c_double),
        ("on_gpu", ctypes.c_bool),
        ("has_timeout", ctypes.c_bool),
        ("in_call", ctypes.c_bool),
    )


@dataclass
class Settings:
    """What the rank tells the guard when it starts it."""

    rank: int
    size: int
    rank_pid: int
    ticker_id: int
    """The system's id of the thread that counts the ticks."""
    shared_fd: int
    stacks_fd: int
    store_address: StoreAddress | None
    compiler_frames: Sequence[tuple[str, str]]
    debugger_frames: Sequence[tuple[str, str]]
    """An editor's debugger stops all threads, which looks like a call that holds the GIL."""
    import_path: list[str]


def stacks_signal() -> int:
    """Return the signal that makes a rank write its stacks. Scripts and job schedulers leave this one alone."""
    return signal.SIGRTMAX - 1


class GuardProcess:
    """Watches one rank until it ends. Times are counted in ticks, so a suspended job does not look stalled."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._shared = Shared.from_buffer(mmap.mmap(settings.shared_fd, ctypes.sizeof(Shared)))
        self._now_s = 0.0
        self._held_s = 0.0
        """For how long the rank has held the GIL, within a call of the trainer."""
        self._idle_s = 0.0
        """The part of that time which counts towards `timeout`."""
        self._is_stopped = False
        self._stacks: str | None = None
        """The rank's stacks, once it has held the GIL for long enough."""

        self._exchange_thread: threading.Thread | None = None
        self._since_exchange_s = 0.0
        self._job_failure: tuple[int, str] | None = None
        """The number of the call that failed, and the message."""

    def run(self) -> None:
        counts, cpu_time = (0, 0), 0
        while os.getppid() == self._settings.rank_pid:
            time.sleep(TICK_S)
            self._now_s += TICK_S
            # Between two calls that hold the GIL there may be a heartbeat, and no time for a tick.
            counts_before, counts = counts, (self._shared.ticks, self._shared.heartbeats)
            if counts != counts_before or not self._shared.in_call:
                self._held_s = self._idle_s = self._since_exchange_s = 0.0
                self._stacks = None
                continue
            cpu_time_before, (self._is_stopped, cpu_time) = cpu_time, self._read_process_table()
            if not self._is_stopped:
                self._count_tick(uses_cpu=cpu_time != cpu_time_before)
                if message := self._find_failure():
                    self._end_rank(message)

    def _read_process_table(self) -> tuple[bool, int]:
        """Return whether a signal or a debugger has stopped the rank, and the CPU time that it has used."""
        with open(f"/proc/{self._settings.rank_pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
        return fields[0] in (b"T", b"t"), int(fields[11]) + int(fields[12])

    def _count_tick(self, uses_cpu: bool) -> None:
        self._shared.held_ticks += 1
        self._held_s += TICK_S
        self._idle_s += TICK_S
        if self._held_s < max(self._shared.timeout_s / 10, _MIN_HELD_S):
            return
        self._since_exchange_s += TICK_S
        if self._stacks is None:
            self._stacks = self._get_stacks()
        is_compiling = uses_cpu and _has_frame(self._stacks, self._settings.compiler_frames)
        if not self._shared.has_timeout or is_compiling or _has_frame(self._stacks, self._settings.debugger_frames):
            self._idle_s = 0.0
        if self._exchange_thread is None and self._settings.store_address and self._settings.size > 1:
            self._exchange_thread = threading.Thread(target=self._run_exchange, daemon=True)
            self._exchange_thread.start()

    def _get_stacks(self) -> str:
        file = self._settings.stacks_fd
        os.ftruncate(file, 0)
        os.lseek(file, 0, os.SEEK_SET)
        # Linux gives the signal to the thread with this id, so it does not interrupt the call that holds the GIL.
        os.kill(self._settings.ticker_id, stacks_signal())
        for _ in range(int(_GRACE_S / TICK_S)):
            size = os.fstat(file).st_size
            time.sleep(TICK_S)
            if 0 < size == os.fstat(file).st_size:
                break
        return os.pread(file, 2**20, 0).decode(errors="replace")

    def _find_failure(self) -> str | None:
        if self._stacks is None:
            return None
        if self._job_failure and self._job_failure[0] == self._shared.call and self._held_s > _GRACE_S:
            return self._job_failure[1]
        has_exchange = self._exchange_thread is not None and self._exchange_thread.is_alive()
        if self._idle_s <= self._shared.timeout_s or (has_exchange and self._since_exchange_s < _STORE_PATIENCE_S):
            return None
        # The wording is that of `stalls.find_stall`, which cannot be imported without loading torch.
        return (
            f"rank {self._settings.rank} stalled: no progress for more than the timeout of "
            f"{self._shared.timeout_s:g} s.\n"
            "Run the same command to resume. If this work is meant to take so long, raise timeout."
        )

    def _end_rank(self, message: str) -> None:
        rank, stacks = self._settings.rank, _shorten(self._stacks or "")
        text = f"\n[rank {rank}] dtrainer: {message}\n"
        text += f"Rank {rank} is in a call that holds the GIL, so it is ended with SIGKILL.\n"
        if stacks not in message:
            text += f"Its stacks:\n{stacks}\n"
        # Writing blocks if stderr is a full pipe.
        writer = threading.Thread(target=os.write, args=(2, text.encode(errors="replace")), daemon=True)
        writer.start()
        writer.join(_GRACE_S)
        if os.getppid() == self._settings.rank_pid:
            os.kill(self._settings.rank_pid, signal.SIGKILL)
        os._exit(0)

    def _run_exchange(self) -> None:
        """This thread may block, if the network does. If it fails, the guard decides alone."""
        with contextlib.suppress(Exception):
            sys.path[:] = self._settings.import_path
            from dtrainer.distributed.guard_exchange import GuardExchange

            assert self._settings.store_address is not None
            exchange = GuardExchange(self._settings.rank, self._settings.size, *self._settings.store_address)
            while True:
                shared, stacks, call = self._shared, self._stacks, self._shared.call
                if stacks is not None and not self._is_stopped:
                    exchange.publish(call, self._idle_s, _shorten(stacks), shared.on_gpu)
                    if failure := exchange.find_failure(call, shared.timeout_s, self._now_s):
                        self._job_failure = call, failure
                    self._since_exchange_s = 0.0
                time.sleep(TICK_S)


def _has_frame(stacks: str, frames: Sequence[tuple[str, str]]) -> bool:
    return any(re.search(f'{file}", line .* in {name}$', stacks, re.M) for file, name in frames)


def _shorten(stacks: str) -> str:
    """Return faulthandler's stacks with the main thread first, and without the threads that only wait in Python."""
    threads = [thread.splitlines()[: 1 + _MAX_FRAMES] for thread in reversed(stacks.strip().split("\n\n"))]
    main, *others = threads
    others = [lines for lines in others if len(lines) > 1 and '/threading.py"' not in lines[1]]
    return "\n".join(line for lines in (main, *others) for line in lines)


if __name__ == "__main__":
    # The guard leaves the rank's process group, which torchrun and terminals signal. If the guard is stopped when the
    # rank ends, its own group is orphaned, and so Linux continues it.
    os.setpgid(0, 0)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    # The rank may end at any moment.
    with contextlib.suppress(ProcessLookupError, FileNotFoundError):
        GuardProcess(Settings(**json.loads(sys.argv[1]))).run()
    os._exit(0)
