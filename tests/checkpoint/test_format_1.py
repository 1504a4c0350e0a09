"""A run folder of format 1 opens in every later release. Never rewrite the fixture: add a migration."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler
from toys import Points, Scalar, assert_close, checkpoint, fit_until, numbers, rows, samples_seen, trainer, weights

import dtrainer as dt
from dtrainer.data.permutation import Permutation
from dtrainer.seeding import derive_seed

FIXTURE = Path(__file__).parents[1] / "fixtures/format-1"
SETTINGS = {"max_epochs": 3, "global_batch_size": 8, "log_every": "3 steps", "gradient_clip_norm": 1.0, "seed": 5}


class Numbered(Points):
    def __getitem__(self, index):
        return *super().__getitem__(index), index


class Model(dt.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.2), nn.Linear(3, 1)).double()
        self.error, self.seen = torchmetrics.MeanAbsoluteError(), []

    def training_step(self, batch, batch_idx):
        self.seen.append((self.trainer.epoch, batch_idx, batch[2].tolist()))
        self.error.update(output := self.net(batch[0]), batch[1])
        self.log("error", self.error)
        return nn.functional.mse_loss(output, batch[1])

    def validation_step(self, batch):
        self.log("val_loss", nn.functional.mse_loss(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02)
        return optimizer, dt.Schedule(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), every="step")


def loaders():
    return DataLoader(Numbered(37, noise=0.1), 4, shuffle=True), DataLoader(Numbered(6), 4)


def callbacks():
    return [dt.KeepBest("val_loss"), dt.EarlyStopping("val_loss"), dt.EMA(0.5)]


@pytest.mark.parametrize("size", [1, 2])
def test_a_folder_stopped_inside_an_epoch_resumes_to_the_uninterrupted_result(pools, tmp_path, size):
    """Two ranks wrote the folder and were stopped at step 7. `expected.json` is from their uninterrupted run."""
    shutil.copytree(FIXTURE / "run", run_dir := tmp_path / "run", symlinks=True)
    expected = json.loads((FIXTURE / "expected.json").read_text())

    def resume():
        trainer(run_dir, callbacks=callbacks(), **SETTINGS).fit(model := Model(), *loaders())
        model.load_state_dict(dt.load_weights(run_dir, ema=False))
        return model.seen, weights(model)

    seen, final = zip(*pools[size].run(resume), strict=True)
    assert samples_seen(seen) == expected["samples"]
    assert_close(final[0], torch.tensor(expected["weights"], dtype=torch.float64))
    # Later releases may add columns. The recorded ones keep their values.
    for row, recorded in zip(rows(run_dir), expected["rows"], strict=True):
        assert {name: row[name] for name in recorded} == pytest.approx(recorded, abs=1e-6)
    assert checkpoint(run_dir, "best.pt")["step"] == expected["best_step"]


def test_a_checkpoint_of_today_has_every_key_of_the_fixture(two_ranks, tmp_path):
    """So what is written as format 1 really is that, and the first release can open it."""
    two_ranks.run(lambda: fit_until(7, tmp_path, Model(), *loaders(), callbacks=callbacks(), **SETTINGS) and None)
    assert set(key_paths(checkpoint(FIXTURE / "run"))) <= set(key_paths(checkpoint(tmp_path)))


def key_paths(value, path=()):
    yield path
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from key_paths(item, (*path, key))


def test_a_checkpoint_that_was_cut_down_to_its_weights_can_be_evaluated(tmp_path):
    saved = checkpoint(FIXTURE / "run")
    torch.save(
        {key: saved[key] for key in ("format", "step", "epoch", "seed", "model", "callbacks")}, tmp_path / "a.pt"
    )
    metrics = trainer(tmp_path, callbacks=callbacks()).validate(Model(), loaders()[1], checkpoint=tmp_path / "a.pt")
    whole = FIXTURE / "run/checkpoints/last.pt"
    assert metrics == trainer(tmp_path, callbacks=callbacks()).validate(Model(), loaders()[1], checkpoint=whole)


def test_the_orders_of_large_and_of_custom_sampled_datasets_are_those_of_format_1(tmp_path):
    expected = json.loads((FIXTURE / "expected.json").read_text())
    assert large_order() == expected["large_order"]
    assert walked_order(tmp_path) == expected["walked_order"]


def large_order():
    return Permutation(10**9, derive_seed(5, 1, "order"))(torch.arange(8).numpy()).tolist()


def walked_order(run_dir):
    loader = numbers(9, 3, sampler=WeightedRandomSampler(range(9), 6))
    trainer(run_dir, max_epochs=2, seed=5).fit(model := Scalar(), loader)
    return samples_seen([model.seen])


@pytest.mark.slow
def test_a_checkpoint_opens_without_dtrainer():
    code = (
        "import sys, torch; saved = torch.load(sys.argv[1], weights_only=True); assert 'dtrainer' not in sys.modules;"
        "print(saved['format'], saved['step'], saved['epoch'], *saved['model'])"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, FIXTURE / "run/checkpoints/last.pt"], text=True)
    assert printed == "1 7 2 net.0.weight net.0.bias net.2.weight net.2.bias\n"
