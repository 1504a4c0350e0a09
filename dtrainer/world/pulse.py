"""Signs of life that the loops give and the watchdog reads."""

from __future__ import annotations

import contextlib
import sys
import threading
import traceback
from collections.abc import Iterator

import psutil

_COMPILER_FILES = ("torch/_dynamo/convert_frame.py", "torch/_inductor/compile_fx.py")


class Pulse:
    def __init__(self) -> None:
        self.doing = "starting"
        self._beats = 0
        self._excused = False
        self._thread_id = threading.get_ident()
        self._seen_beats, self._seen_cpu_s = 0, 0.0

    def beat(self, doing: str | None = None) -> None:
        self._beats += 1
        self.doing = doing or self.doing

    @contextlib.contextmanager
    def excused(self, doing: str) -> Iterator[None]:
        """Work that is free of the timeout."""
        self.beat(doing)
        self._excused = True
        try:
            yield
        finally:
            self._excused = False
            self.beat()

    def moved(self) -> bool:
        """Whether the rank made progress since this was last asked."""
        beats, self._seen_beats = self._seen_beats, self._beats
        return self._excused or beats != self._seen_beats or self._is_compiling()

    def stack(self) -> str:
        frame = sys._current_frames().get(self._thread_id)
        return "".join(traceback.format_stack(frame, limit=20)) if frame else ""

    def _is_compiling(self) -> bool:
        """The compiler gives no beats. It is at work if it is on a stack and uses processor time."""
        frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
        if not any(frame.f_code.co_filename.endswith(_COMPILER_FILES) for frame in frames):
            return False
        cpu_s, process = 0.0, psutil.Process()
        for member in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                cpu_s += sum(member.cpu_times()[:4])
        if abs(cpu_s - self._seen_cpu_s) < 0.1:
            return False
        self._seen_cpu_s = cpu_s
        return True
