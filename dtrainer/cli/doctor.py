"""`dtrainer doctor`: what each machine has, and whether the ranks reach each other and how fast."""

from __future__ import annotations

import contextlib
import os
import platform
import shutil
import socket
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil
import torch

from dtrainer import devices
from dtrainer.cli.console import printable, show
from dtrainer.distributed import World
from dtrainer.errors import RankError, UsageError, name_ranks
from dtrainer.intervals import parse_seconds

_PACKAGES = ("dtrainer", "torch", "torchmetrics", "numpy", "jsonargparse")
_GIB = 2**30
_GATHERED_BYTES = 2**26


@dataclass
class Findings:
    """What one rank found on its machine."""

    facts: dict[str, str]
    warnings: list[str]


def examine(folder: Path, device: str, timeout: str) -> None:
    """Print a description of each machine, a test of the links between the ranks, and any warnings."""
    world = join_job(device, timeout)
    with world.watch():
        by_rank = world.gather(_inspect_machine(folder, world))
        if world.is_main:
            # Printed before the links are tested, so that it is seen even if they hang.
            show(printable(_describe(by_rank)))
        links = (
            _test_links(world) if world.size > 1 else {"Links": "none to test; run this under torchrun to test them"}
        )
        if world.is_main:
            show(f"{_table(links)}\n\n{printable(_summarize_warnings(by_rank))}")
        world.barrier()


def join_job(device: str, timeout: str) -> World:
    """Join the other ranks, without the trainer's warning about a GPU that it cannot use. The caller reports that."""
    if device == "auto" and not devices.has_gpu():
        device = "cpu"
    return World(device, parse_seconds("--timeout", timeout))


def nearest_existing(folder: Path) -> Path:
    """Return the folder or, if it does not exist yet, the one in which it would be created."""
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))
    if not existing.is_dir():
        raise UsageError(f"{existing} is a file; expected the folder in which runs will be written.")
    return existing


def _inspect_machine(folder: Path, world: World) -> Findings:
    memory = psutil.virtual_memory()
    found = Findings({"Machine": f"{socket.gethostname()}, {platform.system()} {platform.machine()}"}, [])
    found.facts["Versions"] = _versions()
    found.facts["Devices"] = _devices()
    found.facts["CPU"] = f"{psutil.cpu_count()} cores; threads in a rank: {torch.get_num_threads()}"
    found.facts["Memory"] = f"{memory.total / _GIB:.1f} GiB"
    if reason := devices.why_gpu_is_unusable():
        found.warnings.append(reason)
    elif shutil.which("nvidia-smi") and not devices.has_gpu():
        found.warnings.append(
            "nvidia-smi is installed, but PyTorch sees no GPU. Check the driver, torch's build and "
            "CUDA_VISIBLE_DEVICES, and that the job or the container was given a GPU."
        )
    if Path("/dev/shm").is_dir():
        shared = shutil.disk_usage("/dev/shm")
        found.facts["Shared memory"] = f"{shared.total / _GIB:.2f} GiB"
        if shared.free < _GIB:
            found.warnings.append(
                "/dev/shm has under 1 GiB free, and loader workers and NCCL pass data through it. "
                "In Docker pass --shm-size; in Kubernetes mount an emptyDir with medium: Memory."
            )
    if world.is_main:  # No other rank writes a run folder.
        _inspect_disk(folder, found)
    return found


def _versions() -> str:
    versions = [f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            # Only torch itself knows its build, such as +cu130.
            versions.append(f"{package} {torch.__version__ if package == 'torch' else metadata.version(package)}")
    if torch.version.cuda and torch.cuda.is_available():
        versions += [f"CUDA {torch.version.cuda}", f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"]
    return "\n".join(versions)


def _devices() -> str:
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return "\n".join(f"{gpu.name}, {gpu.total_memory / _GIB:.0f} GiB" for gpu in gpus) or "no GPU"


def _inspect_disk(folder: Path, found: Findings) -> None:
    folder = nearest_existing(folder)
    free = shutil.disk_usage(folder).free
    found.facts["Free disk"] = f"{free / _GIB:.1f} GiB in {folder}"
    if free < _GIB:
        found.warnings.append(f"{folder} has under 1 GiB free, and a checkpoint may not fit.")
    try:
        tempfile.NamedTemporaryFile(dir=folder).close()
    except OSError as error:
        found.warnings.append(f"A run cannot create files in {folder}: {error.strerror}.")


def _test_links(world: World) -> dict[str, str]:
    own = torch.full((_GATHERED_BYTES // 4 // world.size,), float(world.rank), device=world.device)
    parts = world.all_gather(own).view(world.size, -1)
    if wrong := [rank for rank, part in enumerate(parts) if not (part == rank).all()]:
        raise RankError(f"Rank {world.rank} got wrong data from {name_ranks(wrong)}. Check the network and the GPUs.")
    barrier_s = _median_seconds(world.barrier, repeats=21)
    gather_s = _median_seconds(lambda: world.all_gather(own)[-1].item(), repeats=5)
    received = own.nbytes * (world.size - 1)
    return {
        "Links": f"all {world.size} ranks reach each other, over {'NCCL' if own.is_cuda else 'gloo'}",
        "Latency": f"{barrier_s * 1e3:.2f} ms for a barrier",
        "Bandwidth": f"{received / gather_s / 1e9:.3g} GB/s into each rank, in an all-gather of 64 MiB",
    }


def _median_seconds(work: Callable[[], object], repeats: int) -> float:
    times_s = []
    for _ in range(repeats):
        start_s = time.perf_counter()
        work()
        times_s.append(time.perf_counter() - start_s)
    return statistics.median(times_s)


def _describe(by_rank: list[Findings]) -> str:
    machines: dict[str, list[int]] = {}
    for rank, found in enumerate(by_rank):
        machines.setdefault(found.facts["Machine"], []).append(rank)
    tables = [_table({**by_rank[ranks[0]].facts, "Runs": name_ranks(ranks)}) for ranks in machines.values()]
    return "\n\n".join(tables) + "\n"


def _summarize_warnings(by_rank: list[Findings]) -> str:
    warnings: dict[str, list[int]] = {}
    for rank, found in enumerate(by_rank):
        texts = list(found.warnings)
        if found.facts["Versions"] != by_rank[0].facts["Versions"]:
            texts.append("The versions differ from rank 0's. Install the same everywhere.")
        for text in texts:
            warnings.setdefault(text, []).append(rank)
    return (
        "\n".join(f"Warning ({name_ranks(ranks)}): {text}" for text, ranks in warnings.items()) or "No problem found."
    )


def _table(facts: dict[str, str]) -> str:
    return "\n".join(f"{label:<14} {text}".replace("\n", "\n" + " " * 15) for label, text in facts.items())
