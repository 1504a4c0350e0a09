"""What a training loop is given, so that all loops train the same model in the same way."""

from __future__ import annotations

from pathlib import Path

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from torch.utils.data import DataLoader, Sampler

from benchmarks.workloads import Workload

GPU_LOADER_WORKERS = 4


class Trial:
    """A new model and its data, for one timed run. It is trained in bf16 on a GPU, and in float32 on the CPU."""

    def __init__(self, work: Workload, device: torch.device, folder: Path, epoch_steps: int, epochs: int = 1) -> None:
        self.work = work
        self.device = device
        self.folder = folder
        self.epochs = epochs
        self.steps = epochs * epoch_steps
        self.ranks = dist.get_world_size() if dist.is_initialized() else 1
        self.is_on_gpu = device.type == "cuda"
        self.loader_workers = GPU_LOADER_WORKERS if self.is_on_gpu else 0
        torch.manual_seed(0)
        self.dataset = work.make_dataset(epoch_steps * work.accumulation * work.batch_size * self.ranks)
        self.model = work.make_model()

    def loader(self, sampler: Sampler | None = None) -> DataLoader:
        return DataLoader(
            self.dataset,
            self.work.batch_size,
            shuffle=sampler is None,
            sampler=sampler,
            num_workers=self.loader_workers,
            pin_memory=self.is_on_gpu,
        )

    def optimizer(self) -> Optimizer:
        return self.work.make_optimizer(self.model.parameters())

    def scheduler(self, optimizer: Optimizer) -> LRScheduler | None:
        if not self.work.has_schedule:
            return None
        return LambdaLR(optimizer, lambda step: 1 - step / self.steps)
