"""`find_lr`, against a plain loop that raises the rate in the same way."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from toys import Net, Points, Scalar, contents, numbers, trainer, weights

import dtrainer as dt


class Bowl(dt.Module):
    """Gradient descent on it diverges at rates above 2 / curvature."""

    def __init__(self, curvature=1.0, offset=0.0):
        super().__init__()
        self.weight = nn.Parameter(torch.ones((), dtype=torch.float64))
        self.curvature, self.offset = curvature, offset

    def training_step(self, batch):
        return 0.5 * self.curvature * self.weight**2 + self.offset

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 123.0)


def test_the_losses_are_those_of_a_plain_loop_on_any_number_of_ranks(ranks, tmp_path):
    def find():
        run = trainer(tmp_path / "run", global_batch_size=12, max_epochs=1)
        return run.find_lr(Net(), DataLoader(Points(48), 2), min_lr=1e-4, max_lr=0.1, steps=20)

    model, expected = Net(), []
    optimizer = torch.optim.AdamW(model.parameters())
    for lr, batch in zip(np.geomspace(1e-4, 0.1, 20), itertools.cycle(DataLoader(Points(48), 12))):
        optimizer.param_groups[0]["lr"] = lr
        optimizer.zero_grad()
        loss = model.loss(batch)
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    first, *others = ranks.run(find)
    assert first.losses == pytest.approx(expected, abs=1e-9)
    assert all(each == first for each in others)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("curvature", "offset"), [(1, 0), (300, 0), (300, -1000)])
def test_the_suggestion_is_safely_below_the_rate_that_diverges(tmp_path, curvature, offset):
    result = trainer(tmp_path).find_lr(Bowl(curvature, offset), numbers(4, 2), max_lr=1e6, steps=130)
    assert 0.01 < result.suggestion * curvature < 1
    assert result.lrs[-1] < 100 / curvature
    result.plot(tmp_path / "lr.png")
    assert (tmp_path / "lr.png").read_bytes().startswith(b"\x89PNG")


def test_a_loss_that_is_only_noise_gets_no_suggestion(tmp_path):
    class Noise(Bowl):
        def training_step(self, batch):
            return 0 * self.weight + 1 + 0.1 * torch.randn(())

    assert [trainer(tmp_path, seed=seed).find_lr(Noise(), numbers(4, 2)).suggestion for seed in range(3)] == [None] * 3


def test_groups_keep_their_ratio_and_a_warm_up_is_ignored(tmp_path):
    seen = []

    class Two(Net):
        def configure_optimizers(self):
            groups = [{"params": self.net[0].parameters(), "lr": 0.5}, {"params": self.net[3].parameters()}]
            optimizer = torch.optim.SGD(groups, 2.0)
            optimizer.register_step_post_hook(lambda *_: seen.append([each["lr"] for each in optimizer.param_groups]))
            return optimizer, dt.Schedule(torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 1000))

    result = trainer(tmp_path).find_lr(Two(), DataLoader(Points(8), 2), max_lr=0.01, steps=14)
    assert len(seen) == 14
    assert seen == [[lr / 4, lr] for lr in result.lrs]


def test_schedulers_that_would_fail_in_a_trial_are_not_stepped(tmp_path):
    class Scheduled(Net):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            short = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return optimizer, dt.Schedule(short), dt.Schedule(plateau, monitor="val_loss")

    assert len(trainer(tmp_path).find_lr(Scheduled(), DataLoader(Points(8), 2), max_lr=0.01, steps=14).losses) == 14


def test_a_trial_shows_the_runs_max_epochs_and_goes_past_it(tmp_path):
    class Annealed(Bowl):
        def training_step(self, batch):
            return super().training_step(batch) / self.trainer.max_epochs

    losses = trainer(tmp_path, max_epochs=2).find_lr(Annealed(), numbers(4, 2), max_lr=0.01, steps=14).losses
    assert (losses[0], len(losses)) == (0.25, 14)


class Restless(Dataset):
    """Reading it changes it."""

    def __init__(self):
        self.points, self.order = Points(16), np.arange(16)
        self.generator, self.shuffler = torch.Generator().manual_seed(1), random.Random(1)

    def __len__(self):
        return 16

    def set_epoch(self, epoch):
        self.shuffler.shuffle(self.order)

    def __getitem__(self, index):
        x, y = self.points[self.order[index]]
        return x + torch.rand(4, generator=self.generator), y


@pytest.mark.parametrize("parallel", [dt.DDP, dt.FSDP])
def test_the_finders_leave_the_later_run_as_it_would_have_been(two_ranks, tmp_path, parallel):
    def run(name):
        model, loader = Net(dropout=0.2), DataLoader(Restless(), 2, shuffle=True)
        run = trainer(tmp_path / name, max_epochs=2, parallel=parallel(), callbacks=[dt.EMA(0.5)])
        if name == "tuned":
            run.find_lr(model, loader, steps=14)
            run.find_batch_size(model, loader)
            assert not (tmp_path / name).exists() and run.step == 0
        draw = torch.rand(())
        run.fit(model, loader)
        return draw, dt.load_weights(tmp_path / name)

    torch.testing.assert_close(two_ranks.run(lambda: run("tuned")), two_ranks.run(lambda: run("plain")), rtol=0, atol=0)


def test_an_existing_run_and_its_model_stay_as_they_are(tmp_path):
    model, run = Net(), trainer(tmp_path, max_epochs=1)
    run.fit(model, DataLoader(Points(8), 2))
    files, trained = contents(tmp_path), weights(model)
    assert len(run.find_lr(model, DataLoader(Points(8), 2), max_lr=1e-3, steps=14).losses) == 14
    assert contents(tmp_path) == files and torch.equal(weights(model), trained) and run.step == 4


def test_mistakes_are_named(tmp_path):
    with pytest.raises(ValueError, match="loaders that can be read again"):
        trainer(tmp_path).find_lr(Scalar(), (batch for batch in numbers(40, 2)))
    with pytest.raises(ValueError, match="expected 0 < min_lr < max_lr"):
        trainer(tmp_path).find_lr(Scalar(), numbers(4, 2), min_lr=0)
