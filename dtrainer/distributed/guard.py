"""The rank's side of the guard: a small process that ends the rank if a call that holds the GIL does not return.

The watchdog's threads cannot run during such a call. So one more thread counts ticks in memory that it shares with the
guard, and the guard acts when that count stops. `guard_process.py` is the guard's program.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import faulthandler
import json
import mmap
import os
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import IO

from dtrainer import _compat
from dtrainer.distributed import debugger, guard_process, signals
from dtrainer.distributed.guard_process import TICK_S, Settings, Shared, StoreAddress


class Guard:
    """Starts this rank's guard, which then serves all calls of all trainers, and ends with the rank."""

    def __init__(self, rank: int, size: int, store_address: StoreAddress | None) -> None:
        self._shared, self._rank_pid = Shared(), os.getpid()
        self._closing = threading.Event()
        self._process: subprocess.Popen[bytes] | None = None
        if sys.platform != "linux":
            return
        try:
            self._start(rank, size, store_address)
        except OSError as error:
            warnings.warn(f"Cannot start the process that detects hangs while the GIL is held: {error}", stacklevel=2)

    @contextlib.contextmanager
    def watch(self, call: int, timeout_s: float, on_gpu: bool) -> Iterator[Shared]:
        """Guard the `with` block, which is one call of the trainer. Yield the memory that the guard shares."""
        shared = self._shared
        # A callback may call another trainer.
        outer = shared.call, shared.timeout_s, shared.on_gpu, shared.has_timeout, shared.in_call
        shared.call, shared.timeout_s, shared.on_gpu = call, timeout_s, on_gpu
        shared.has_timeout = shared.in_call = True
        try:
            yield shared
        finally:
            shared.call, shared.timeout_s, shared.on_gpu, shared.has_timeout, shared.in_call = outer

    def close(self) -> None:
        # A forked child has a copy of this object, and must leave its parent's guard alone.
        if self._process and os.getpid() == self._rank_pid:
            self._closing.set()
            self._process.kill()
            self._process.wait()

    def _start(self, rank: int, size: int, store_address: StoreAddress | None) -> None:
        # The thread and the process inherit the blocked stop signals, which SLURM sends to every process.
        with _file_without_name() as memory, signals.blocked():
            memory.write(bytes(self._shared))
            self._shared = Shared.from_buffer(mmap.mmap(memory.fileno(), ctypes.sizeof(Shared)))
            stacks = _file_without_name()
            # This handler is written in C, and needs no GIL. It keeps the file open.
            faulthandler.register(guard_process.stacks_signal(), stacks, all_threads=True)
            ticker = threading.Thread(target=self._count_ticks, name="dtrainer-ticks", daemon=True)
            ticker.start()
            assert ticker.native_id is not None
            settings = Settings(
                rank=rank,
                size=size,
                rank_pid=self._rank_pid,
                ticker_id=ticker.native_id,
                shared_fd=memory.fileno(),
                stacks_fd=stacks.fileno(),
                store_address=store_address,
                compiler_frames=_compat.COMPILER_FRAMES,
                debugger_frames=debugger.FRAMES,
                import_path=[*map(str, sys.path), str(Path(__file__).parents[2])],
            )
            # With -S, Python starts without looking at any installed package.
            self._process = subprocess.Popen(
                [sys.executable, "-S", guard_process.__file__, json.dumps(asdict(settings))],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=(settings.shared_fd, settings.stacks_fd),
            )
        atexit.register(self.close)

    def _count_ticks(self) -> None:
        """This needs the GIL only once for each tick, so the count goes on whenever any Python code can run."""
        while not self._closing.wait(TICK_S):
            self._shared.ticks += 1


def _file_without_name() -> IO[bytes]:
    """Return a file in memory or, if this build of Python cannot make one, in the folder for temporary files."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("dtrainer-guard"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)
