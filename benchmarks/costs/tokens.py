"""A step as real ones are: four accumulated batches, a loss that is a mean over tokens, and five logged values."""

from __future__ import annotations

import contextlib
import itertools
import json

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from benchmarks.loops import TrialModule
from benchmarks.models import IGNORED
from benchmarks.trial import Trial


def by_hand(trial: Trial) -> None:
    """The baseline. It gets dtrainer's gradients and its five means, with as few collectives as it can."""
    work, ranks, sampler = trial.work, dist.get_world_size(), DistributedSampler(trial.dataset)
    model = DistributedDataParallel(trial.model) if ranks > 1 else trial.model
    optimizer, loader = trial.optimizer(), trial.loader(sampler=sampler)
    step, sums, logged_tokens = 0, torch.zeros(5), 0
    for epoch in range(trial.epochs):
        sampler.set_epoch(epoch)
        batches = iter(loader)
        while micro_batches := list(itertools.islice(batches, work.accumulation)):
            counts = [int((batch[1] != IGNORED).sum()) for batch in micro_batches]
            step_tokens = sum(counts)
            if ranks > 1:
                dist.all_reduce(total := torch.tensor(step_tokens))
                step_tokens = total.item()
            optimizer.zero_grad()
            for batch, count in zip(micro_batches, counts, strict=True):
                with model.no_sync() if ranks > 1 and batch is not micro_batches[-1] else contextlib.nullcontext():
                    loss, values = model(batch)
                    (loss * (count * ranks / step_tokens)).backward()
                sums.add_(torch.stack(list(values.values())), alpha=count)
            optimizer.step()
            step, logged_tokens = step + 1, logged_tokens + step_tokens
            if step % work.log_every_steps == 0:
                dist.all_reduce(sums)
                if dist.get_rank() == 0:
                    with (trial.folder / "metrics.jsonl").open("a") as file:
                        print(json.dumps(dict(zip(values, (sums / logged_tokens).tolist(), strict=True))), file=file)
                sums, logged_tokens = torch.zeros(5), 0


class TokenModule(TrialModule):
    def batch_weight(self, batch: list[Tensor]) -> Tensor:
        return (batch[1] != IGNORED).sum()

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss, values = self.model(batch)
        self.log_dict(values, weight=(batch[1] != IGNORED).sum())
        return loss
