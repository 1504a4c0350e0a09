"""How the training thread shows the watchdog that it is making progress."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType

import psutil

from dtrainer import _compat
from dtrainer.distributed import debugger
from dtrainer.distributed.guard_process import Shared

_MIN_BUSY_FRACTION = 0.05
"""Of one core. A process that only waits uses less."""
_COLLECTIVE_FILES = ("dtrainer/distributed/tree.py", "torch/distributed/")


class Heartbeat:
    """Call this object before each piece of work, as in `heartbeat("in training_step")`.

    A rank has stalled when there is no call for `timeout`. The error message then quotes the last activity.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Start watching the calling thread."""
        self.activity = "starting"
        self._count = 0
        self._has_timeout = True
        self.for_guard = Shared()
        """During a call of the trainer, this is the memory that the guard process reads. See `guard.py`."""
        self._thread_id = threading.get_ident()
        self._checked_count, self._checked_cpu_s, self._checked_at_s = 0, 0.0, 0.0

    def __call__(self, activity: str | None = None) -> None:
        """Report progress. `activity` completes the sentence "The rank was ...", and None keeps the last one."""
        self.for_guard.heartbeats = self._count = self._count + 1
        self.activity = activity or self.activity

    @contextlib.contextmanager
    def no_timeout(self, activity: str) -> Iterator[None]:
        """Let the `with` block take any time."""
        self(activity)
        self._has_timeout = self.for_guard.has_timeout = False
        try:
            yield
        finally:
            self._has_timeout = self.for_guard.has_timeout = True
            self()

    def made_progress(self) -> bool:
        """For the watchdog: return whether the rank has made progress since this was last called."""
        before, self._checked_count = self._checked_count, self._count
        return not self._has_timeout or before != self._checked_count or self.is_in_debugger() or self._is_compiling()

    def is_in_debugger(self) -> bool:
        return debugger.has_stopped(self._thread_id)

    def stack(self) -> str:
        """For the watchdog: return the training thread's Python stack."""
        frame = sys._current_frames().get(self._thread_id)
        return "".join(traceback.format_stack(frame, limit=20)) if frame else ""

    def is_in_collective(self) -> bool:
        """For the watchdog: return whether the training thread is in a sync point or a call of `torch.distributed`."""
        frame = sys._current_frames().get(self._thread_id)
        return frame is not None and any(file in frame.f_code.co_filename for file in _COLLECTIVE_FILES)

    def _is_compiling(self) -> bool:
        """`torch.compile` sends no heartbeats. It counts as progress while it is on a stack and uses CPU time."""
        elapsed_s = time.monotonic() - self._checked_at_s
        if elapsed_s < 1:
            return False
        frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
        if not any(map(_is_compiler_frame, frames)):
            return False
        # This thread's own time is left out, or the check itself would count as progress.
        cpu_s, process = -time.thread_time(), psutil.Process()
        for member in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                cpu_s += sum(member.cpu_times()[:4])
        used_s = abs(cpu_s - self._checked_cpu_s)
        self._checked_cpu_s, self._checked_at_s = cpu_s, time.monotonic()
        return used_s > _MIN_BUSY_FRACTION * min(elapsed_s, 2)


def _is_compiler_frame(frame: FrameType) -> bool:
    code = frame.f_code
    return any(code.co_name == name and code.co_filename.endswith(file) for file, name in _compat.COMPILER_FRAMES)
