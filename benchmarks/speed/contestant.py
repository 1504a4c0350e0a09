"""The process of one contestant on one workload. It is a job of `turns.py`, and runs in that job's folder."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks.memory import GIB, MIB, peak_mib
from benchmarks.speed import turns
from benchmarks.speed.entries import LINEUPS
from benchmarks.speed.language_loops import LanguageTrial
from benchmarks.speed.language_workloads import LANGUAGE, Inputs
from benchmarks.trial import Trial
from benchmarks.workloads import EVERYDAY

FEWEST_TIMED_STEPS = 3
SPARE_STEPS = 50
"""The data outlasts the timing, so that no timed step includes the end of an epoch."""


@dataclass(frozen=True)
class Window:
    """Which steps are timed: after the warm-up, those that begin within `seconds`."""

    warmup_steps: int
    most_steps: int
    seconds: float

    def is_full(self, steps: int, seconds: float) -> bool:
        return steps >= self.most_steps or (steps >= FEWEST_TIMED_STEPS and seconds >= self.seconds)


class Meter:
    """Follows the optimizer's updates, whichever trainer makes them, and ends the process after the last timed one.

    Args:
        lengths: Returns the number of units in each sample of some steps.
    """

    def __init__(self, window: Window, device: torch.device, lengths: Callable[[range], list[int]]) -> None:
        self._window = window
        self._device = device
        self._lengths = lengths
        self._steps = 0
        self._start = 0.0

    def after_update(self, *_: object) -> None:
        self._steps += 1
        if self._steps == 1:
            self._wait_for_device()
            Path(turns.FIRST_STEP).touch()
        # The warm-up's last step comes after the wait, so that the timing does not begin on an idle device.
        if self._steps == self._window.warmup_steps - 1:
            self._wait_for_turn()
        timed_steps = self._steps - self._window.warmup_steps
        if timed_steps == 0:
            self._wait_for_device()
            self._start = time.perf_counter()
        elif timed_steps > 0 and self._window.is_full(timed_steps, time.perf_counter() - self._start):
            self._report_and_exit()

    def _wait_for_device(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()

    def _wait_for_turn(self) -> None:
        self._wait_for_device()
        Path(turns.READY).touch()
        if not sys.stdin.readline():  # The benchmark has gone.
            os._exit(1)

    def _report_and_exit(self) -> None:
        self._wait_for_device()
        seconds = time.perf_counter() - self._start
        timed = range(self._window.warmup_steps, self._steps)
        peak_bytes = torch.cuda.max_memory_allocated() if self._device.type == "cuda" else peak_mib() * MIB
        result = {
            "steps": len(timed),
            "seconds": seconds,
            "lengths": self._lengths(timed),
            "peak_gib": peak_bytes / GIB,
        }
        Path(turns.RESULT).write_text(json.dumps(result))
        os._exit(0)  # An exception would make some trainers save a checkpoint first.


def main(workload: str, contestant: str, device_type: str, seconds: str, inputs: str) -> None:
    device = torch.device(device_type)
    is_on_gpu = device_type == "cuda"
    torch.backends.cudnn.benchmark = True

    if work := EVERYDAY[device_type].get(workload):
        window = Window(warmup_steps=25 if is_on_gpu else 3, most_steps=2000, seconds=float(seconds))
        trial = Trial(work, device, Path.cwd(), epoch_steps=window.warmup_steps + window.most_steps + SPARE_STEPS)
        step_lengths = [work.tokens_per_sample or 1] * work.batch_size
        meter = Meter(window, device, lambda steps: step_lengths * len(steps))
    else:
        work = LANGUAGE[device_type][workload]
        # Chats come in several shapes, and a compiled model should have seen more than one.
        warmup_steps = 8 if is_on_gpu and not work.is_pretraining else 3
        window = Window(warmup_steps, most_steps=100, seconds=float(seconds))
        trial = LanguageTrial(work, Inputs(Path(inputs)), device, Path.cwd())
        meter = Meter(window, device, trial.lengths)

    register_optimizer_step_post_hook(meter.after_update)
    LINEUPS[workload].contestants[contestant].train(trial)
    raise RuntimeError("The training ended before its steps had been timed.")


if __name__ == "__main__":
    main(*sys.argv[1:])
