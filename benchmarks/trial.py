"""What a contender is given."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from benchmarks.workloads import Stopwatch, Workload


@dataclass
class Trial:
    """The model, data and stopwatch for one timed run of one contender."""

    work: Workload
    model: nn.Module
    dataset: Dataset
    device: torch.device
    folder: Path
    stopwatch: Stopwatch

    def loader(self, **order) -> DataLoader:
        return DataLoader(self.dataset, self.work.batch_size, pin_memory=self.device.type == "cuda", **order)

    def optimizer(self) -> torch.optim.Optimizer:
        tick, is_gpt = self.stopwatch.tick, self.work.is_gpt

        class Timed(torch.optim.AdamW if is_gpt else torch.optim.SGD):
            def step(self, closure=None):
                tick()
                return super().step(closure)

        return Timed(self.model.parameters(), 1e-4, fused=True) if is_gpt else Timed(self.model.parameters(), 0.01)
