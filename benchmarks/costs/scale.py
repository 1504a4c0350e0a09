"""Measurements at scale. Each runs in a process of its own and writes its figures as JSON."""

from __future__ import annotations

import itertools
import json
import os
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dtrainer as dt
from benchmarks.memory import MIB, give_freed_memory_back, peak_mib
from benchmarks.models import TinyMLP
from benchmarks.workloads import TINY
from dtrainer.data.indexed import IndexedSource
from dtrainer.data.sharding import EpochShard
from dtrainer.recipes.gpt import GPT
from dtrainer.storage import open_storage


class Small(dt.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = TinyMLP()

    def training_step(self, batch):
        return self.model(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Timeline(dt.Callback):
    def __init__(self, every: int = 1) -> None:
        self.every, self.times_s, self.memory_mib = every, [], []

    def on_step_end(self, trainer) -> None:
        if trainer.step % self.every == 0:
            self.times_s.append(time.perf_counter())
            self.memory_mib.append(psutil.Process().memory_info().rss / MIB)


def with_a_gigabyte() -> Small:
    model = Small()
    model.ballast = nn.ParameterList(torch.randn(2_500_000) for _ in range(100))
    return model


def plain_save(folder: Path) -> float:
    """How long `torch.save` and a sync take for 1 GB."""
    model, plain_s = with_a_gigabyte(), []
    for _ in range(5):
        start_s = time.perf_counter()
        with (folder / "plain.pt").open("wb") as file:
            torch.save(model.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())
        plain_s.append(time.perf_counter() - start_s)
        (folder / "plain.pt").unlink()
    return statistics.median(plain_s)


def checkpoint(folder: Path, url: str = "") -> dict[str, float]:
    """How long a save of 1 GB holds up the next step, and what it costs all steps until it is written."""
    model, run_dir = with_a_gigabyte(), url or folder / "run"
    reader = open_storage(run_dir)

    class SaveWhenWritten(Timeline):
        def __init__(self) -> None:
            super().__init__()
            self.saved_steps, self.last = [], None
            threading.Thread(target=self.watch_link, daemon=True).start()

        def watch_link(self) -> None:
            """The training thread must not wait for the server's answer."""
            while len(self.saved_steps) <= 5:
                time.sleep(0.2)
                self.last = reader.read_link("checkpoints/last.pt") if self.saved_steps else None

        def on_step_end(self, trainer) -> None:
            super().on_step_end(trainer)
            is_written = self.saved_steps and self.last == f"step-{self.saved_steps[-1]:08d}.pt"
            if trainer.step == 5000 or (is_written and trainer.step % 1000 == 0):
                self.saved_steps.append(trainer.step)
                trainer.request_save() if len(self.saved_steps) <= 5 else trainer.stop()

    dt.Trainer(folder / "warm-up", max_steps=100).fit(Small(), DataLoader(endless_points(3200), 32))
    before_mib = psutil.Process().memory_info().rss / MIB
    watch, loader = SaveWhenWritten(), DataLoader(TensorDataset(*TINY.make_columns(3200)), 32)
    settings = {"checkpoint_every": "1 h", "keep_checkpoints": 1, "callbacks": [watch]}
    dt.Trainer(run_dir, max_steps=10**7, **settings).fit(model, loader)
    times_s, first, last = watch.times_s, watch.saved_steps[0], watch.saved_steps[5]
    step_s = (times_s[first - 1] - times_s[999]) / (first - 1000)
    return {
        "held_s": max(times_s[step] - times_s[step - 1] for step in watch.saved_steps[:5]),
        "lost_s": (times_s[last - 1] - times_s[first - 1] - (last - first) * step_s) / 5,
        "extra_mib": peak_mib() - before_mib,
        "state_mib": sum(tensor.nbytes for tensor in model.state_dict().values()) / MIB,
    }


def step_memory(folder: Path, deterministic: str) -> dict[str, float]:
    """Under torchrun: the largest rank's peak in three steps. With accumulation, DDP too would need two copies."""

    class Peak(dt.Callback):
        def on_step_end(self, trainer) -> None:
            self.mib = peak_mib()

    give_freed_memory_back()
    model, peak = GPT(layers=8, heads=8, width=512, context=16), Peak()
    settings = {"checkpoint_every": None, "device": "cpu", "callbacks": [peak]}
    trainer = dt.Trainer(folder, max_steps=3, deterministic=deterministic == "True", **settings)
    trainer.fit(model, list(torch.randint(256, (64, 1, 17))))
    gradients_mib = sum(parameter.nbytes for parameter in model.parameters()) / MIB
    return {"peak_mib": max(trainer.world.gather(peak.mib)), "gradients_mib": gradients_mib}


def flatness(folder: Path) -> dict[str, float]:
    """The first tenth of a run, beside its last tenth."""
    watch, loader = Timeline(every=250), DataLoader(TensorDataset(*TINY.make_columns(32_000)), 32, shuffle=True)
    dt.Trainer(folder, max_steps=50_000, log_every="10 steps", callbacks=[watch]).fit(Small(), loader)
    step_us = [(after - before) / 250 * 1e6 for before, after in itertools.pairwise(watch.times_s)]
    return {
        "first_us": statistics.median(step_us[:20]),
        "last_us": statistics.median(step_us[-20:]),
        "first_mib": watch.memory_mib[19],
        "last_mib": watch.memory_mib[-1],
    }


def endless_points(samples: int) -> TensorDataset:
    """One sample's memory, however many samples."""
    return TensorDataset(torch.randn(1, 64).expand(samples, 64), torch.zeros(1, dtype=torch.int64).expand(samples))


def large_dataset(folder: Path, samples: str) -> dict[str, float]:
    """The time to the first step, in a new run and in one resumed at 90% of its epoch."""
    loader = DataLoader(endless_points(int(samples)), 32, shuffle=True)
    Small().configure_optimizers()  # torch imports its compiler here, once.

    def time_first_step(max_steps: int) -> float:
        watch, start_s = Timeline(), time.perf_counter()
        dt.Trainer(folder, max_steps=max_steps, callbacks=[watch]).fit(Small(), loader)
        return watch.times_s[0] - start_s

    start_s = time_first_step(1)
    # Training through 900 million samples would take hours, so the saved position is moved there.
    path = (folder / "checkpoints/last.pt").resolve()
    state, batches = torch.load(path, weights_only=True), int(0.9 * len(loader))
    state["clock"].update(batches=batches, samples=32 * batches)
    torch.save(state, path)
    return {"start_s": start_s, "resume_s": time_first_step(2), "peak_mib": peak_mib()}


def many_ranks(folder: Path) -> dict[str, float]:
    """What it costs the last rank to find and load its batch, by the size of the world."""
    source = IndexedSource("loader", DataLoader(endless_points(10**9), 32, shuffle=True), dt.Trainer(folder).world)
    times_us: dict[str, list[float]] = {"1": [], "1024": []}
    for _, size in itertools.product(range(5), (1, 1024)):
        start_s = time.perf_counter()
        steps = sum(1 for _ in itertools.islice(source.micro_batches(EpochShard(0, 1, size - 1, size, size)), 10_000))
        times_us[str(size)].append((time.perf_counter() - start_s) / steps * 1e6)
    return {size: statistics.median(times) for size, times in times_us.items()}


if __name__ == "__main__":
    results, probe, *arguments = sys.argv[1:]
    with tempfile.TemporaryDirectory(dir=Path(results).parent) as scratch:
        Path(results).write_text(json.dumps(globals()[probe](Path(scratch), *arguments)))
