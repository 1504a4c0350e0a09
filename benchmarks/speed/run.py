"""Runs entries of the main set: writes their inputs, gives each a process, and makes a row of what came of it."""

from __future__ import annotations

import contextlib
import io
import os
import subprocess
import sys
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.memory import GIB
from benchmarks.speed import flops, turns
from benchmarks.speed.entries import LINEUPS, Entry
from benchmarks.speed.language_workloads import LANGUAGE, Inputs
from benchmarks.speed.rows import Row, make_row
from benchmarks.workloads import EVERYDAY

ROOT = Path(__file__).resolve().parents[2]
USABLE_SHARE_OF_GPU = 0.95


@dataclass(frozen=True)
class Settings:
    device: torch.device
    folder: Path
    """For the inputs, and for each contestant's files and output."""
    jobs: int
    timed_s: float
    limit_s: float
    deadline: float
    peak_tflops: float | None


def run(entries: Sequence[Entry], settings: Settings) -> list[Row]:
    """Return a row for each entry, in their order. No entry's trouble stops the others."""
    device_type = settings.device.type
    problems = {entry: entry.obstacle(device_type) for entry in entries}
    costs = {}
    for workload in dict.fromkeys(entry.workload for entry in entries if not problems[entry]):
        try:
            _write_inputs(workload, settings)
            costs[workload] = _count_flops(workload, device_type) if settings.peak_tflops else None
        except Exception as error:  # Such as a disk or a GPU that is too small for the weights.
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            problems |= {entry: f"not prepared: {reason}" for entry in entries if entry.workload == workload}

    rows = {}
    jobs = {}
    for entry, problem in problems.items():
        if problem:
            rows[entry] = Row(entry.workload, entry.contestant, _unit(entry.workload, device_type), problem)
        else:
            jobs[_job(entry, settings)] = entry

    limits = turns.Limits(settings.jobs, _claim_gpu_gib(settings.device), settings.limit_s, settings.deadline)
    with contextlib.closing(turns.run(list(jobs), limits)) as outcomes:
        for outcome in outcomes:
            entry = jobs[outcome.job]
            unit = _unit(entry.workload, device_type)
            rows[entry] = make_row(entry, unit, outcome, costs[entry.workload], settings.peak_tflops)
            status = outcome.problem or "timed"
            print(f"{len(rows)}/{len(entries)} {entry.workload}, {entry.contestant}: {status}", file=sys.stderr)
    return [rows[entry] for entry in entries]


def _unit(workload: str, device_type: str) -> str:
    work = EVERYDAY[device_type].get(workload)
    return "samples" if work and not work.tokens_per_sample else "tokens"


def _inputs(workload: str, settings: Settings) -> Inputs:
    return Inputs(settings.folder / workload / "inputs")


def _write_inputs(workload: str, settings: Settings) -> None:
    if work := LANGUAGE[settings.device.type].get(workload):
        _inputs(workload, settings).write(work, settings.device)


def _count_flops(workload: str, device_type: str) -> flops.Cost:
    if work := EVERYDAY[device_type].get(workload):
        return flops.everyday_cost(work)
    return flops.language_cost(LANGUAGE[device_type][workload])


def _claim_gpu_gib(device: torch.device) -> float:
    """Release what writing the inputs took, and return the GPU's memory that the contestants may share."""
    if device.type != "cuda":
        return 0
    torch.cuda.empty_cache()
    free_bytes, _ = torch.cuda.mem_get_info()
    return USABLE_SHARE_OF_GPU * free_bytes / GIB


def _check_out(revision: str, folder: Path) -> str:
    """Write that commit's package, and return the folder that has it."""
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", "--format=zip", revision, "dtrainer"])
    zipfile.ZipFile(io.BytesIO(archive)).extractall(folder / revision)
    return str(folder / revision)


def _job(entry: Entry, settings: Settings) -> turns.Job:
    folder = settings.folder / entry.workload / entry.contestant
    inputs = _inputs(entry.workload, settings).folder
    arguments = [entry.workload, entry.contestant, settings.device.type, str(settings.timed_s), str(inputs)]
    # The Hugging Face Trainer would use every GPU that it sees.
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    revision = LINEUPS[entry.workload].contestants[entry.contestant].revision
    paths = [revision and _check_out(revision, settings.folder), str(ROOT), os.environ.get("PYTHONPATH")]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "CUDA_VISIBLE_DEVICES": first_gpu if settings.device.type == "cuda" else "",
        "OMP_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "HF_HUB_OFFLINE": "1",
        # With empty caches, the time to the first step includes all of the compiling.
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TORCHINDUCTOR_COMPILE_THREADS": "4",
    }
    command = [sys.executable, "-m", "benchmarks.speed.contestant", *arguments]
    return turns.Job(command, folder, environment, entry.gpu_gib)
