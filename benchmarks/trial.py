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
        optimizer = self.work.make_optimizer(self.model)
        optimizer.register_step_pre_hook(lambda *_: self.stopwatch.tick())
        return optimizer
