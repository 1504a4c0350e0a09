"""The `sys/` metrics: where the time went, and what the machine is using."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil

from dtrainer import devices
from dtrainer.distributed import World
from dtrainer.metrics.recorder import Recorder
from dtrainer.stopwatch import Stopwatch

ACTIVITIES = ("data", "compute", "ranks", "validation", "saving")
"""Here "ranks" is waiting for other ranks, and "compute" is all the time that the rest do not account for."""
_MIB = 2**20
_TICKS_PER_S = 1e5


@dataclass(frozen=True)
class TimeSummary:
    """One launch of `fit`."""

    spent_s: dict[str, float]
    """By activity, as a mean over the ranks."""
    samples: float
    slowest_rank: int
    slowest_ratio: float
    """That rank's time for data and compute, divided by the other ranks' mean."""
    slowest_machine: str


class StepTimer:
    """Measures how this rank spends its time between training rows, and keeps totals for the launch.

    Args:
        world: Its sync points count as waiting for other ranks.
        take_reduce_wait_s: Returns the time spent waiting for other ranks' gradients since it was last called.
    """

    def __init__(self, world: World, take_reduce_wait_s: Callable[[], float]) -> None:
        self.samples = 0.0
        """This rank's samples since the last row."""
        self.stopwatches = {activity: Stopwatch(world.device) for activity in ACTIVITIES if activity != "compute"}
        self._world, self._take_reduce_wait_s, self._process = world, take_reduce_wait_s, psutil.Process()
        self._total_s, self._total_samples = dict.fromkeys(ACTIVITIES, 0.0), 0.0
        self._own_busy_s = self._start_s = self._cpu_s = 0.0

    def start(self) -> None:
        """Call this once, before the first step."""
        self._start_s, self._cpu_s = time.perf_counter(), time.process_time()
        self._world.sync.stopwatch = self.stopwatches["ranks"]

    @contextmanager
    def measure(self, activity: str) -> Iterator[None]:
        """Count the `with` block as this activity, including any sync points in it."""
        sync = self._world.sync
        for_sync_points, sync.stopwatch = sync.stopwatch, None
        self.stopwatches[activity].start()
        yield
        self.stopwatches[activity].stop()
        sync.stopwatch = for_sync_points

    def record(self, recorder: Recorder) -> None:
        """Add this rank's figures to a training row that is about to be reduced, and start the next period."""
        world = self._world
        spent_s, wall_s = self._end_period()
        busy_s, cpu_s = spent_s["data"] + spent_s["compute"], time.process_time()
        recorder.add("sys/samples", self.samples, reduce="sum")
        for activity in ACTIVITIES:
            recorder.add(f"sys/{activity}_s", spent_s[activity])
        recorder.add("sys/cpu_percent", 100 * (cpu_s - self._cpu_s) / wall_s)
        recorder.add("sys/memory_mib", self._process.memory_info().rss / _MIB, reduce="max")
        if devices.is_gpu(world.device):
            recorder.add("sys/gpu_memory_mib", devices.peak_memory_bytes(world.device) / _MIB, reduce="max")
        if world.size > 1:
            recorder.add("sys/slowest_rank", self._encode_with_rank(busy_s), reduce="max")
        self.samples, self._cpu_s = 0.0, cpu_s

    def complete_row(self, values: dict[str, float]) -> dict[str, float]:
        """Return the reduced row with the figures that derive from it, and with the `sys/` metrics last."""
        samples = values.pop("sys/samples")
        self._total_samples += samples
        for activity in ACTIVITIES:
            self._total_s[activity] += values[f"sys/{activity}_s"]
        busy_s = values["sys/data_s"] + values["sys/compute_s"]
        values["sys/samples_per_s"] = samples / max(busy_s + values["sys/ranks_s"], 1e-9)
        if self._world.size > 1:
            slowest = self._decode_slowest(values["sys/slowest_rank"], busy_s)
            values["sys/slowest_rank"], values["sys/slowest_rank_ratio"] = slowest
        return dict(sorted(values.items(), key=lambda item: item[0].startswith("sys/")))

    def summarize(self) -> TimeSummary:
        """Return the totals, including the time since the last row. Every rank must call this, once."""
        world = self._world
        spent_s, _ = self._end_period()
        samples, *sums_s = world.data.sums("the end of fit", [self.samples, *map(spent_s.__getitem__, ACTIVITIES)])
        total_s = {
            name: self._total_s[name] + sum_s / world.data.size for name, sum_s in zip(ACTIVITIES, sums_s, strict=True)
        }
        (encoded,) = world.sync.maxima([self._encode_with_rank(self._own_busy_s)])
        slowest = self._decode_slowest(encoded, total_s["data"] + total_s["compute"])
        return TimeSummary(total_s, self._total_samples + samples, *slowest, world.machine_of(slowest[0]))

    def _end_period(self) -> tuple[dict[str, float], float]:
        """Return this rank's time for each activity since the last call, and the length of that period."""
        devices.synchronize(self._world.device)  # The period's last steps may still be queued.
        spent_s = {activity: stopwatch.take_s() for activity, stopwatch in self.stopwatches.items()}
        spent_s["ranks"] += self._take_reduce_wait_s()
        now_s = time.perf_counter()
        wall_s, self._start_s = now_s - self._start_s, now_s
        spent_s["compute"] = max(0.0, wall_s - sum(spent_s.values()))
        self._own_busy_s += spent_s["data"] + spent_s["compute"]
        return spent_s, wall_s

    def _encode_with_rank(self, busy_s: float) -> float:
        """Put a time and this rank into one number, so that a maximum over the ranks finds both."""
        return round(busy_s * _TICKS_PER_S) * self._world.size + self._world.rank

    def _decode_slowest(self, encoded: float, mean_busy_s: float) -> tuple[int, float]:
        """Return the rank in that maximum, and its time divided by the other ranks' mean."""
        size = self._world.size
        if size == 1:
            return 0, 1.0
        ticks, rank = divmod(int(encoded), size)
        busy_s = ticks / _TICKS_PER_S
        others_s = (mean_busy_s * size - busy_s) / (size - 1)
        return rank, busy_s / max(others_s, 1 / _TICKS_PER_S)
