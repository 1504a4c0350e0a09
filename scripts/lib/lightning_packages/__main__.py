"""Runs each case of `cases.py` five times, and compares the weights. See `scripts/lightning-packages`."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import torch

from lightning_packages.cases import CASES, ON_GPU

ROOT = Path(__file__).resolve().parents[3]
TOLERANCE = 1e-6
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


def install(folder: Path, requirements: str) -> Path:
    """Return the Python of an environment that has the requirements, and sees this one's packages too."""
    python, stamp = folder / "bin/python", folder / "installed"
    if not (stamp.exists() and stamp.read_text() == requirements):
        venv.create(folder, with_pip=True, clear=True)
        packages = next(folder.glob("lib/*/site-packages"))
        (packages / "base.pth").write_text(f"{ROOT}\n{sysconfig.get_path('purelib')}\n")
        if requirements:
            pinned = f"torch=={torch.__version__.split('+')[0]}"
            subprocess.run([python, "-m", "pip", "install", "--quiet", pinned, *requirements.split()], check=True)
        stamp.write_text(requirements)
    return python


def train(python: Path, name: str, trainer: str, ranks: int) -> list[dict[str, torch.Tensor]]:
    """Return the weights of each rank, and then those from before training."""
    with tempfile.TemporaryDirectory() as folder:
        command = [python, *(TORCHRUN if ranks > 1 else []), Path(__file__).with_name("cases.py"), name, trainer]
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
        if done.returncode:
            raise RuntimeError(f"{trainer} on {ranks} ranks failed:\n{done.stderr[-6000:]}")
        if trainer == "graphs":
            for line in re.findall(r"(?:CUDA graphs +off|\w+_step (?:is replayed|runs without)).*", done.stderr):
                print(f"{name}: {line}", flush=True)
        return [torch.load(f"{folder}/weights-{each}.pt") for each in (*range(ranks), "before")]


def largest_gap(first: dict[str, torch.Tensor], second: dict[str, torch.Tensor]) -> float:
    gaps = [(first[name].double() - second[name].double()).abs().max() for name in first | second]
    return torch.stack(gaps).max().item()


def check(python: Path, name: str) -> bool:
    (theirs, before), (ours, _) = (train(python, name, trainer, 1) for trainer in ("lightning", "dtrainer"))
    gap, moved = largest_gap(ours, theirs), largest_gap(theirs, before)
    print(f"{name}: on 1 rank the weights moved by {moved:.1e}, and differ from Lightning's by {gap:.1e}", flush=True)
    first, second, before = train(python, name, "dtrainer", 2)
    drift, moved_on_two = largest_gap(first, second), largest_gap(first, before)
    print(
        f"{name}: on 2 ranks they moved by {moved_on_two:.1e}, and differ between the ranks by {drift:.1e}", flush=True
    )
    return gap <= TOLERANCE < min(moved, moved_on_two) and drift == 0


def check_graphs(python: Path, name: str) -> bool:
    (eager, before), (replayed, _) = (train(python, name, trainer, 1) for trainer in ON_GPU)
    gap, moved = largest_gap(replayed, eager), largest_gap(eager, before)
    print(f"{name}: on a GPU they moved by {moved:.1e}, and cuda_graphs changes them by {gap:.1e}", flush=True)
    return gap == 0 and moved > TOLERANCE


def main(folder: str, *names: str) -> None:
    failed = []
    for name in names or CASES:
        try:
            python = install(Path(folder).resolve() / name, CASES[name][0])
            is_good = all([check(python, name), check_graphs(python, name)])
        except (RuntimeError, subprocess.SubprocessError) as error:
            print(f"{name}: {error}", flush=True)
            is_good = False
        failed += [name] * (not is_good)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
