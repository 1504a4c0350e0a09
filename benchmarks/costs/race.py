"""Times loops against each other on each rank of a torchrun job. Each round runs all of them, in a shuffled order."""

from __future__ import annotations

import gc
import json
import os
import random
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

import dtrainer as dt
from benchmarks import loops, workloads
from benchmarks.costs import tokens
from benchmarks.trial import Trial
from dtrainer.distributed.gloo_threads import batch_scheduling


@dataclass(frozen=True)
class Course:
    """A workload, and the length of one timed run of it."""

    work: workloads.Workload
    epochs: int
    epoch_steps: int
    warmup_steps: int


COURSES = {
    "tiny": Course(workloads.TINY, epochs=2, epoch_steps=300, warmup_steps=50),
    "tokens": Course(workloads.TOKENS, epochs=2, epoch_steps=150, warmup_steps=25),
    "gpt": Course(workloads.BUILT_IN_GPT, epochs=1, epoch_steps=13, warmup_steps=3),
    "gpt2": Course(workloads.EVERYDAY["cuda"]["gpt2"], epochs=1, epoch_steps=120, warmup_steps=20),
}
LOOPS = {
    "hand": loops.by_hand,
    "hand-fsdp": partial(loops.by_hand, shard=True),
    "hand-tokens": tokens.by_hand,
    "dtrainer": loops.dtrainer,
    "dtrainer-deterministic": partial(loops.dtrainer, deterministic=True),
    "dtrainer-fsdp": partial(loops.dtrainer, parallel=dt.FSDP()),
    "dtrainer-tokens": partial(loops.dtrainer, module=tokens.TokenModule),
}


def time_step(name: str, course: Course, device: torch.device, folder: Path) -> float:
    """Train with one loop, and return its mean step time after the warm-up, in seconds."""
    trial = Trial(course.work, device, folder, course.epoch_steps, course.epochs)
    steps = 0
    times = []

    def after_update(*_: object) -> None:
        nonlocal steps
        steps += 1
        if steps in (course.warmup_steps, trial.steps):
            if trial.is_on_gpu:
                torch.cuda.synchronize()
            times.append(time.perf_counter())

    gc.collect()  # Or this loop would collect the last one's garbage.
    dist.barrier()
    # Every loop gets the scheduling policy that dtrainer sets for gloo's threads.
    with batch_scheduling(), register_optimizer_step_post_hook(after_update):
        LOOPS[name](trial)
    if steps != trial.steps:
        raise RuntimeError(f"{name} made {steps} steps; expected {trial.steps}.")
    return (times[1] - times[0]) / (trial.steps - course.warmup_steps)


def join(device_type: str) -> torch.device:
    """Initialize the process group, and return this rank's device."""
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device_type == "cuda" else "gloo")
    return device


def main(results: str, device_type: str, course: str, rounds: str, *names: str) -> None:
    device = join(device_type)
    times: dict[str, list[float]] = {name: [] for name in names}
    for number in range(int(rounds)):
        for name in random.Random(number).sample(names, len(names)):
            with tempfile.TemporaryDirectory(dir=Path(results).parent) as own_folder:
                folders = [own_folder]
                dist.broadcast_object_list(folders)
                times[name].append(time_step(name, COURSES[course], device, Path(folders[0])))
                dist.barrier()
    if dist.get_rank() == 0:
        Path(results).write_text(json.dumps(times))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
