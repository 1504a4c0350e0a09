"""Small models and data for the tests, and readers of what a run leaves."""

import csv
import json
import os
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import dtrainer as dt


def trainer(run_dir, **settings):
    return dt.Trainer(run_dir, **{"progress": False, "device": "cpu", **settings})


def numbers(count, batch_size, **options):
    """A loader whose samples are their own indices, as float64."""
    return loader_of(range(count), batch_size, **options)


def loader_of(values, batch_size, **options):
    return DataLoader(TensorDataset(torch.tensor(list(values), dtype=torch.float64)), batch_size, **options)


class Flow(IterableDataset):
    """A stream of one-sample batches."""

    def __init__(self, values, stated_length=None):
        self.values, self.stated_length = list(values), stated_length

    def __iter__(self):
        return ([torch.tensor([value], dtype=torch.float64)] for value in self.values)

    def __len__(self):
        if self.stated_length is None:
            raise TypeError("no length")
        return self.stated_length


class Scalar(dt.Module):
    """One weight. A batch's gradient and its validation loss are the mean of its values."""

    def __init__(self, lr=0.1):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.lr, self.seen, self.validated = lr, [], []

    def training_step(self, batch, batch_idx):
        self.seen.append((self.trainer.epoch, batch_idx, batch[0].tolist()))
        return self.weight * batch[0].mean()

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.validated.append((self.trainer.sanity_checking, dataloader_idx, batch_idx))
        self.log("val_loss", batch[0].mean())

    def test_step(self, batch):
        self.log("test_loss", batch[0].mean())

    def predict_step(self, batch):
        return batch[0] * 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class Scored(Scalar):
    """Its n-th validation has the n-th score, if it is validated every `period` steps."""

    def __init__(self, scores, period=1):
        super().__init__()
        self.scores, self.period = scores, period

    def validation_step(self, batch):
        self.log("val_loss", 0.0 if self.trainer.sanity_checking else self.scores[self.trainer.step // self.period - 1])


def samples_seen(seen_by_rank):
    """All ranks' samples, in the order of the epochs and of the batches' positions."""
    return [value for _, _, values in sorted(entry for seen in seen_by_rank for entry in seen) for value in values]


class Points(Dataset):
    """Regression data. With `noise`, each load draws from torch, `random` and NumPy."""

    def __init__(self, count, noise=0.0):
        generator = torch.Generator().manual_seed(count)
        self.x = torch.randn(count, 4, dtype=torch.float64, generator=generator)
        self.y, self.noise = self.x.sum(1, keepdim=True).sin(), noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        draws = torch.rand(4, dtype=torch.float64) + random.random() + np.random.rand() if self.noise else 0.0
        return self.x[index] + self.noise * draws, self.y[index]


class Net(dt.Module):
    """A float64 MLP with AdamW and a decaying rate, the same each time it is made."""

    def __init__(self, dropout=0.0, lr=0.02, width=8):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 1)).double()
        self.lr = lr

    def loss(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.lr)
        return optimizer, dt.Schedule(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95), every="step")


def plain_loop(model, steps, clip=None):
    """The oracle: one update for each of `steps`, which is one whole batch."""
    optimizer, schedule = model.configure_optimizers()
    for batch in steps:
        optimizer.zero_grad()
        model.loss(batch).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        schedule.scheduler.step()
    return weights(model)


def weights(model):
    return torch.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()])


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-10)


class At(dt.Callback):
    """Calls `action(trainer)` at the end of one step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, trainer):
        if trainer.step == self.step:
            self.action(trainer)


def interrupt(trainer):
    """An action for `At` that ends the fit with an error."""
    raise InterruptedError


def fit_until(step, run_dir, model, *loaders, callbacks=(), **settings):
    """Fit, and be preempted at exactly `step`."""

    def preempt(trainer):
        os.kill(os.getpid(), signal.SIGTERM)
        trainer.world.barrier()

    preempted = trainer(run_dir, callbacks=[*callbacks, At(step, preempt)], **settings)
    with pytest.raises(SystemExit) as stop:
        preempted.fit(model, *loaders)
    assert (stop.value.code, preempted.step) == (143, step)
    return model


def rows(run_dir, phase=None):
    """The rows of metrics.jsonl, without what depends on the machine."""
    lines = (Path(run_dir) / "metrics.jsonl").read_text().splitlines()
    parsed = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    return [
        {name: value for name, value in row.items() if name != "time" and not name.startswith("sys/")}
        for row in parsed
        if phase in (None, row["phase"])
    ]


def assert_same_rows(run_dir, other):
    torch.testing.assert_close(*(_without_text(rows(each)) for each in (run_dir, other)), rtol=0, atol=1e-10)


def _without_text(rows):
    return [{name: value for name, value in row.items() if not isinstance(value, str)} for row in rows]


def column(run_dir, phase, name):
    return [row[name] for row in rows(run_dir, phase)]


def csv_rows(run_dir):
    with (Path(run_dir) / "metrics.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def checkpoint(run_dir, name="last.pt"):
    return torch.load(Path(run_dir) / "checkpoints" / name, weights_only=True)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
