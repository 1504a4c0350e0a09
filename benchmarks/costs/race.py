"""Times the contenders. It runs on each rank under torchrun, and each round runs all of them in a shuffled order."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import random
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.loops import CONTENDERS
from benchmarks.trial import Trial
from benchmarks.workloads import WORKLOADS, Stopwatch
from dtrainer.distributed.gloo_threads import batch_scheduling


def run_heat(name: str, workload: str, device: torch.device, folder: Path) -> float:
    """Train one contender on one workload, and return its mean step time in seconds."""
    work = WORKLOADS[workload]
    torch.manual_seed(0)
    dataset = work.make_dataset(work.epoch_steps * work.accumulation * work.batch_size * dist.get_world_size())
    stopwatch = Stopwatch(work.warmup_steps, work.epochs * work.epoch_steps, device)
    trial = Trial(work, work.make_model(), dataset, device, folder, stopwatch)
    # Another trainer may have raised the number of threads, or left garbage for the next contender to collect.
    torch.set_num_threads(1)
    torch.compiler.reset()
    gc.collect()
    dist.barrier()
    error = AssertionError(f"{name} uses DDP on one rank, where the others do not.")
    refusing_ddp = mock.patch.object(DistributedDataParallel, "__init__", side_effect=error)
    with batch_scheduling(), refusing_ddp if dist.get_world_size() == 1 else contextlib.nullcontext():
        CONTENDERS[name](trial)
    return stopwatch.step_s()


def join(device_type: str) -> torch.device:
    """Initialize the process group, and return this rank's device."""
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device_type == "cuda" else "gloo")
    return device


def main(results: str, device_type: str, workload: str, rounds: str, *names: str) -> None:
    device = join(device_type)
    times: dict[str, list[float]] = {name: [] for name in names}
    for number in range(int(rounds)):
        for name in random.Random(number).sample(names, len(names)):
            with tempfile.TemporaryDirectory(dir=Path(results).parent) as own_folder:
                folders = [own_folder]
                dist.broadcast_object_list(folders)
                times[name].append(run_heat(name, workload, device, Path(folders[0])))
                dist.barrier()
    if dist.get_rank() == 0:
        Path(results).write_text(json.dumps(times))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
