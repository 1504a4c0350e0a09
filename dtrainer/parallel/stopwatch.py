"""How long a rank waits for the others' gradients, by the GPU's own clock where there is one."""

from __future__ import annotations

import time
from typing import Any

import torch
from torch import Tensor


class Stopwatch:
    """Times the wait from the end of this rank's backward pass to the arrival of the summed gradients."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._start: Any = None
        self._events: list[tuple[Any, Any]] = []
        self._total_s = 0.0

    def start_when_backward_ends(self, gradient: Tensor) -> None:
        # Queued before DDP queues its own callback, which is the one that waits.
        torch.autograd.Variable._execution_engine.queue_callback(self._mark_start)

    def _mark_start(self) -> None:
        self._start = self._now()

    def stop(self) -> None:
        if self._stream is None:
            self._total_s += self._now() - self._start
            return
        self._events.append((self._start, self._now()))
        while self._events and self._events[0][1].query():
            self._book_oldest()

    def take_s(self) -> float:
        while self._events:
            self._events[0][1].synchronize()
            self._book_oldest()
        total_s, self._total_s = self._total_s, 0.0
        return total_s

    def _book_oldest(self) -> None:
        start, end = self._events.pop(0)
        self._total_s += start.elapsed_time(end) / 1000

    def _now(self) -> Any:
        if self._stream is None:
            return time.perf_counter()
        return self._stream.record_event(torch.cuda.Event(enable_timing=True))
