"""Two linear layers on 14 samples in batches of 2, three batches to a step, and a plain loop that trains them alike.

Ranks accumulate, and an epoch's last step has one batch, so the other ranks have none.
"""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from toys import Points, fit_until, trainer, weights

import dtrainer as dt

both_precisions = pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["float64", "float32"])


class TwoLayers(dt.Module):
    """Subclasses override `features` or `loss`, which the plain loop calls too."""

    def __init__(self, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.dtype = dtype
        self.add_first_members()
        self.body, self.head = nn.Linear(4, 4, dtype=dtype), nn.Linear(4, 1, dtype=dtype)

    def add_first_members(self):
        pass

    def features(self, x):
        return self.body(x).tanh()

    def loss(self, batch, step, batch_idx):
        x, y = (tensor.to(self.dtype) for tensor in batch)
        return nn.functional.mse_loss(self.head(self.features(x)), y)

    def training_step(self, batch, batch_idx):
        return self.loss(batch, self.trainer.step, batch_idx)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch, self.trainer.step, 0))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.02)


def loader():
    return DataLoader(Points(14), 2)


def plain_weights(model, steps=9, clip=None, batches_per_step=3, after_step=lambda step, optimizer: None):
    configured = model.configure_optimizers()
    configured = list(configured) if isinstance(configured, list | tuple) else [configured]
    optimizers = [each for each in configured if isinstance(each, torch.optim.Optimizer)]
    batches = list(enumerate(loader()))
    epoch = [batches[start : start + batches_per_step] for start in range(0, len(batches), batches_per_step)]
    for step in range(steps):
        model.zero_grad()
        for batch_idx, batch in (group := epoch[step % len(epoch)]):
            (model.loss(batch, step, batch_idx) / len(group)).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        for optimizer in optimizers:
            optimizer.step()
        for schedule in configured[len(optimizers) :]:
            schedule.scheduler.step()
        after_step(step + 1, optimizers[0])
    return weights(model)


def fitted_weights(run_dir, make_model, stop_at=None, validates=False, **settings):
    """With `stop_at`, the run is preempted at that step, and resumed with a new model."""
    settings = {"max_steps": 9, "global_batch_size": 6, **settings}
    loaders = [loader(), loader()] if validates else [loader()]
    if stop_at:
        fit_until(stop_at, run_dir, make_model(), *loaders, **settings)
    trainer(run_dir, **settings).fit(model := make_model(), *loaders)
    return weights(model)


def assert_plain(by_rank, expected):
    """All ranks have the same bits, and those are the plain loop's weights but for rounding."""
    assert all(torch.equal(actual, by_rank[0]) for actual in by_rank)
    tolerance = 1e-9 if expected.real.dtype == torch.float64 else 1e-5
    torch.testing.assert_close(by_rank[0], expected, rtol=0, atol=tolerance)
