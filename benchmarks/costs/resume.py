"""The peak memory of each rank in one call of the trainer, on a model with 1 GiB of weights. It runs under torchrun."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dtrainer as dt
from benchmarks.memory import peak_mib

WIDTH, LAYERS = 4096, 16
STEPS = 3
"""In each launch. DDP rebuilds its buckets in the second step."""
CASES = {"frozen weights": 2, "SGD with momentum": 2, "AdamW": 1}
"""How the weights are trained, and on how many ranks. Each case fits in 10 GB, which AdamW on 2 ranks would not."""


class Large(dt.Module):
    def __init__(self, case: str) -> None:
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
        self.head, self.case = nn.Linear(WIDTH, 1), case
        # Frozen weights are the strictest case, since a fresh run then needs no memory for their gradients.
        self.net.requires_grad_(case != "frozen weights")

    def training_step(self, batch):
        return self.head(self.net(batch[0])).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        if self.case == "AdamW":
            return torch.optim.AdamW(self.parameters(), 1e-4)
        return torch.optim.SGD(self.parameters(), 1e-4, momentum=0.9)


def main(results: str, run_dir: str, case: str, call: str) -> None:
    """Make one call. "resume" and "validate-checkpoint" need the `run_dir` that "fit" has left."""
    model, loader = Large(case), DataLoader(TensorDataset(torch.randn(64, WIDTH)), 2)
    max_steps = 2 * STEPS if call == "resume" else STEPS
    trainer = dt.Trainer(run_dir, max_steps=max_steps, limit_val_batches=2, keep_checkpoints=1, device="cpu")
    if call in ("fit", "resume"):
        trainer.fit(model, loader)
    else:
        trainer.validate(model, loader, checkpoint="last" if call == "validate-checkpoint" else None)
    peaks_mib = trainer.world.gather(peak_mib())
    if trainer.world.is_main:
        Path(results).write_text(json.dumps({"peaks_mib": peaks_mib}))


if __name__ == "__main__":
    main(*sys.argv[1:])
