"""Finds the largest batch whose steps fit into memory.

Memory grows about linearly with the batch. So the next size to try is where the line through the last two measurements
reaches the limit, and the search hardly ever runs out of memory. On several ranks that would end the job.
"""

from __future__ import annotations

import bisect
import gc
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import psutil

from dtrainer import devices
from dtrainer.config import check_count
from dtrainer.errors import UsageError
from dtrainer.finders.job import Job
from dtrainer.finders.memory import PeakMemory, is_out_of_memory
from dtrainer.finders.trials import Measurement, Trials, leaving_no_trace

MAX_SIZE = 8192
_GIB = 2**30
_USABLE = 0.9
"""The rest is for longer batches than the first ones, and for what the allocator keeps."""
_FIRST_SIZE = 2
"""BatchNorm cannot train on one sample."""


@dataclass(frozen=True)
class BatchSizeResult:
    """What `find_batch_size` has found. It is the same on every rank."""

    batch_size: int
    """The largest that fits and keeps the global batch."""
    global_batch_size: int
    """The number of samples in a step, which is as it was. Give it to `dt.Trainer` along with the batch size."""
    accumulate_grad_batches: int
    """The number of batches that a rank then runs in a step."""
    largest: int
    """The largest batch that fits, whatever the global batch."""


def find_batch_size(trials: Trials, job: Job, name: str, max_size: int, memory_gib: float | None) -> BatchSizeResult:
    global_size = trials.global_batch_size(job.batch_size(name))
    search = Search(trials, job, name, steps=2, memory_gib=memory_gib)
    largest = search.largest(range(1, check_count("max_size", max_size, 1) + 1))
    ranks = trials.world.data.size
    share = global_size if global_size % ranks else global_size // ranks
    most = min(largest, math.ceil(global_size / ranks))
    size = max(each for each in range(1, most + 1) if share % each == 0)
    return BatchSizeResult(size, global_size, math.ceil(global_size / size / ranks), largest)


class Search:
    """Tries batch sizes on copies of a job. Every rank must use it in the same way.

    Args:
        name: The attribute that has the batch size.
        steps: How many each trial runs.
        memory_gib: Each rank's memory. By default that of its GPU, or its share of the machine's free memory.
    """

    def __init__(self, trials: Trials, job: Job, name: str, steps: int, memory_gib: float | None = None) -> None:
        if memory_gib is not None and not memory_gib > 0:
            raise UsageError(f"memory_gib is {memory_gib!r}; expected a positive number.")
        self._trials = trials
        self._job = job
        self._name = name
        self._steps = steps
        self._world = trials.world
        self._limit = _USABLE * min(
            self._world.gather_from_each(memory_gib * _GIB if memory_gib else self._available_bytes())
        )
        self._samples = math.inf
        """A rank's share of the dataset, once a trial has opened it."""

    def _available_bytes(self) -> float:
        if devices.is_gpu(self._world.device):
            return devices.total_memory_bytes(self._world.device)
        return psutil.virtual_memory().available / int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    def largest(self, sizes: Sequence[int]) -> int:
        """Return the largest of these ascending sizes that has fit in real steps."""
        first = max(_FIRST_SIZE, sizes[0])
        if not self._world.has_group and (estimated := self._search(sizes, first, self._estimate, growth=64)):
            self._trials.say(f"The estimate allows a batch size of {estimated}.")
            first = estimated
        largest = self._search(sizes, first, self._try, growth=2)
        if largest is None:
            raise UsageError(
                f"Not even a batch of {sizes[0]} fits into {self._limit / _GIB:.3g} GiB, which is {_USABLE:.0%} of a "
                "rank's memory. Use dt.FSDP on more ranks, activation checkpointing or a lower precision."
            )
        return largest

    def _search(
        self, sizes: Sequence[int], size: int, measure: Callable[[int], float | None], growth: int
    ) -> int | None:
        """The sizes before the index `low` fit, and those from `high` on do not. Return None if `measure` does."""
        low, high = 0, len(sizes)
        peaks: dict[int, float] = {}
        while low < high:
            index = min(max(bisect.bisect_right(sizes, size) - 1, low), high - 1)
            size = sizes[index]
            peak = measure(size)
            if peak is None:
                return None
            if peak <= self._limit:
                low = index + 1
            else:
                high = index
            high = min(high, bisect.bisect_left(sizes, self._samples) + 1)
            if math.isfinite(peak):
                peaks[size] = peak
            at_limit = self._size_at_limit(peaks)
            if low and low < high and at_limit is not None and at_limit < sizes[low]:
                break
            if at_limit is None or not math.isfinite(peak):
                at_limit = sizes[(low + high) // 2 - 1] if peak > self._limit and high > 1 else math.inf
            size = int(min(at_limit, size * growth))
        return sizes[low - 1] if low else None

    def _size_at_limit(self, peaks: dict[int, float]) -> float | None:
        """Follow the line through the two peaks that are nearest to the limit."""
        nearest = sorted(sorted(peaks, key=lambda size: abs(peaks[size] - self._limit))[:2])
        if len(nearest) < 2:
            # Memory grows at most in proportion to the batch, so this size is safe, unless it is the very next.
            fitting = [size for size in nearest if 0 < peaks[size] <= self._limit]
            return next((max(size * self._limit / peaks[size], size + 1) for size in fitting), None)
        small, large = nearest
        per_sample = (peaks[large] - peaks[small]) / (large - small)
        return large + (self._limit - peaks[large]) / per_sample if per_sample > 0 else None

    def _estimate(self, size: int) -> float | None:
        """It only gives the first size to try, so real steps show any error."""
        try:
            with leaving_no_trace(self._world):
                measurement = self._trials.estimate(self._copy_job(size))
            return None if measurement is None else self._accept(size, measurement)
        except Exception:
            return None

    def _try(self, size: int) -> float:
        gc.collect()  # The last trial's model.
        try:
            with leaving_no_trace(self._world), PeakMemory(self._world.device) as memory:
                loader = self._trials.try_memory(self._copy_job(size), self._steps)
            measurement = Measurement(max(self._world.gather_from_each(memory.peak_bytes)), loader)
        except RuntimeError as error:
            if self._world.size > 1 or not is_out_of_memory(error):
                raise
            measurement = Measurement(math.inf, None)
        peak = self._accept(size, measurement)
        outcome = f"needs {peak / _GIB:.3g} GiB" if math.isfinite(peak) else "runs out of memory"
        self._trials.say(f"A batch size of {size} {outcome}, and {self._limit / _GIB:.3g} GiB may be used.")
        return peak

    def _copy_job(self, size: int) -> Job:
        job = self._job.copy()
        job.set_batch_size(self._name, int(min(size, self._samples)))
        return job

    def _accept(self, size: int, measurement: Measurement) -> float:
        if loader := measurement.loader:
            size = int(min(size, self._samples))
            # A datamodule may divide its batch size among the ranks.
            if loader.batch_size not in (None, size, size // self._world.data.size):
                raise UsageError(
                    f"With {self._name}={size}, the loader's batch size is {loader.batch_size}. Read {self._name} when "
                    "the loader is built, in setup or in train_dataloader."
                )
            if loader.samples is not None:
                self._samples = max(1, loader.samples // self._world.data.size)
        return measurement.peak_bytes
