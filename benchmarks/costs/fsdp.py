"""FSDP's peak memory, under torchrun, and its collectives on many ranks. Each writes its figures as JSON."""

from __future__ import annotations

import contextlib
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import psutil
import torch
import torch._dynamo  # The optimizers import it.
import torch.distributed as dist
import torch.distributed.fsdp
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import dtrainer as dt
from benchmarks.loops import shard_by_hand
from benchmarks.memory import MIB, give_freed_memory_back, peak_mib
from benchmarks.models import LanguageModel
from dtrainer.distributed.sync import Synchronizer
from dtrainer.distributed.tree import Tree
from dtrainer.recipes.gpt import GPT

FAKE_RANKS, COUNTED_STEPS = 256, 5


def memory(run_dir: str, parallel: str, max_steps: str) -> dict[str, float]:
    """Train or resume the built-in GPT with 101M parameters, with a save after every second step."""
    give_freed_memory_back()
    imports_mib = psutil.Process().memory_info().rss / MIB
    with dt.defer_init() if parallel == "FSDP" else contextlib.nullcontext():
        model = GPT(layers=8, heads=8, width=1024, context=16)
    settings = {"checkpoint_every": "2 steps", "keep_checkpoints": 1, "device": "cpu"}
    trainer = dt.Trainer(run_dir, max_steps=int(max_steps), parallel=getattr(dt, parallel)(), **settings)
    trainer.fit(model, list(torch.randint(256, (64, 1, 17))))
    return {"peak_mib": max(trainer.world.gather(peak_mib() - imports_mib))}


def collectives() -> dict[str, float]:
    """Count per step, as rank 0 of a fake process group, whose collectives return at once with meaningless values."""
    batch = torch.randint(256, (2, 65))
    with tempfile.TemporaryDirectory() as run_dir:
        counter = CountSteps()
        settings = {"gradient_clip_norm": 1.0, "checkpoint_every": None, "num_sanity_val_steps": 0, "device": "cpu"}
        trainer = dt.Trainer(run_dir, max_steps=40, parallel=dt.FSDP(), callbacks=[counter], **settings)
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=FAKE_RANKS)
        trainer.world.size, trainer.world.open_reports = FAKE_RANKS, mock.Mock()
        with imagining_equal_ranks(counter), contextlib.suppress(InterruptedError):
            trainer.fit(GPT(), torch.utils.data.DataLoader(batch.repeat(40 * FAKE_RANKS, 1), 2))

    shard_by_hand(model := LanguageModel())
    with CountCollectives() as by_hand:
        model([batch]).backward()
    return {
        "by_hand": by_hand.count,
        "dtrainer": counter.mode.count / COUNTED_STEPS,
        "sync_points": counter.sync_points / COUNTED_STEPS,
    }


class CountCollectives(TorchDispatchMode):
    """`CommDebugMode` does the same, but fails in a model's second forward pass."""

    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if DTensor in types:
            return NotImplemented  # The mode then sees the operations that this one turns into.
        self.count += "c10d" in function.namespace and "wait" not in function.name()
        return function(*arguments, **(options or {}))


class CountSteps(dt.Callback):
    def __init__(self) -> None:
        self.mode, self.sync_points = CountCollectives(), 0

    def on_step_end(self, trainer) -> None:
        if trainer.step == 2:
            self.sync_points = 0
            self.mode.__enter__()
        if trainer.step == 2 + COUNTED_STEPS:
            self.mode.__exit__(None, None, None)
            raise InterruptedError  # There are no other ranks to write their shards.


@contextlib.contextmanager
def imagining_equal_ranks(counter: CountSteps):
    """Have sync points run as in a real job, where every other rank sends the same as this one, and count them."""
    initialize = Synchronizer.__init__

    def with_group(self, *arguments, **options):
        initialize(self, *arguments, **options)
        self._group = Tree(dist.group.WORLD, None)

    def all_reduce(self, values, op):
        counter.sync_points += bool(values)
        return [value * FAKE_RANKS if op is torch.add else value for value in values]

    with mock.patch.multiple(Synchronizer, __init__=with_group, _all_reduce=all_reduce):
        yield


if __name__ == "__main__":
    results, probe, *arguments = sys.argv[1:]
    Path(results).write_text(json.dumps(globals()[probe](*arguments)))
