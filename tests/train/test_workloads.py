"""Alternating updates, a loss over all ranks, averaged weights and the profiler."""

import json

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize, softplus
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader
from toys import Net, Points, assert_close, checkpoint, column, fit_until, plain_loop, rows, trainer, weights

import dtrainer as dt


class GAN(dt.Module):
    """A batch's first tensor serves as the noise, so that a plain loop can see the same."""

    def __init__(self, dtype=torch.float64, critic_steps=1):
        super().__init__()
        torch.manual_seed(0)
        self.critic = nn.Sequential(nn.Linear(1, 6), nn.Tanh(), nn.Linear(6, 1)).to(dtype)
        self.generator = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)).to(dtype)
        self.dtype, self.critic_steps = dtype, critic_steps

    def loss(self, batch, optimizer_idx):
        noise, real = (tensor.to(self.dtype) for tensor in batch)
        fake = self.critic(self.generator(noise))
        return (softplus(fake) + softplus(-self.critic(real)) if optimizer_idx == 0 else softplus(-fake)).mean()

    def training_step(self, batch, optimizer_idx):
        rests = optimizer_idx == 1 and self.trainer.step % self.critic_steps
        return None if rests else self.loss(batch, optimizer_idx)

    def configure_optimizers(self):
        return [torch.optim.AdamW(part.parameters(), 0.01) for part in (self.critic, self.generator)]


def plain_gan(critic_steps):
    model = GAN(critic_steps=critic_steps)
    optimizers = model.configure_optimizers()
    for step, batch in enumerate(list(DataLoader(Points(37), 12)) * 2):
        for index, optimizer in enumerate(optimizers[: 1 if step % critic_steps else 2]):
            optimizer.zero_grad()
            model.loss(batch, index).backward()
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)
            optimizer.step()
    return weights(model)


GAN_SETTINGS = {"max_epochs": 2, "global_batch_size": 12, "gradient_clip_norm": 0.1}


@pytest.mark.parametrize("critic_steps", [1, 3])
def test_alternating_updates_match_a_plain_loop_through_a_resume(ranks, tmp_path, critic_steps):
    def fit():
        fit_until(3, tmp_path, GAN(critic_steps=critic_steps), DataLoader(Points(37), 2), **GAN_SETTINGS)
        (run := trainer(tmp_path, **GAN_SETTINGS)).fit(
            model := GAN(critic_steps=critic_steps), DataLoader(Points(37), 2)
        )
        assert run.step == 8 and all(parameter.requires_grad for parameter in model.parameters())
        return weights(model)

    for actual in ranks.run(fit):
        assert_close(actual, plain_gan(critic_steps))
    assert {"train_loss/0", "train_loss/1", "lr", "lr/1"} <= rows(tmp_path)[0].keys()


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_alternating_updates_in_mixed_precision(ranks, tmp_path, precision, dtype):
    def fit():
        run = trainer(tmp_path, precision=precision, max_epochs=3, global_batch_size=12)
        run.fit(model := GAN(torch.float32), DataLoader(Points(36), 6))
        return weights(model)

    oracle, scaler = GAN(torch.float32), torch.amp.GradScaler("cpu", enabled=precision == "fp16")
    optimizers, batches = oracle.configure_optimizers(), list(DataLoader(Points(36), 6)) * 3
    for pair in zip(batches[::2], batches[1::2], strict=True):
        for index, optimizer in enumerate(optimizers):
            optimizer.zero_grad()
            for batch in pair:
                with torch.autocast("cpu", dtype):
                    loss = oracle.loss(batch, index)
                scaler.scale(loss).backward()
            for parameter in optimizer.param_groups[0]["params"]:
                parameter.grad /= 2
            scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2**16, "fp16 must overflow at first, and so skip alike on any number of ranks"
    for actual in ranks.run(fit):
        torch.testing.assert_close(actual, weights(oracle), rtol=0, atol=1e-4)


class Contrastive(Net):
    needs_all_ranks = True

    def __init__(self, gathers=True):
        super().__init__()
        self.net, self.gathers = self.net[:2], gathers

    def loss(self, batch):
        views = [normalize(self.net(view)) for view in (batch[0], batch[0] + batch[1])]
        left, right = map(self.trainer.world.all_gather, views) if self.gathers else views
        return cross_entropy(left @ right.T / 0.2, torch.arange(len(left)))


def test_a_contrastive_loss_matches_one_process_with_the_whole_batch(ranks, tmp_path):
    def fit(batch_size):
        loaders = DataLoader(Points(29), batch_size), DataLoader(Points(11), batch_size)
        fit_until(3, tmp_path, Contrastive(), *loaders, max_epochs=2)
        trainer(tmp_path, max_epochs=2).fit(model := Contrastive(), *loaders)
        return weights(model)

    expected = plain_loop(oracle := Contrastive(gathers=False), list(DataLoader(Points(29), 6, drop_last=True)) * 2)
    for actual in ranks.run(fit, 6 // ranks.size):
        assert_close(actual, expected)
    val_loss = sum(oracle.loss(batch).item() * len(batch[0]) for batch in DataLoader(Points(11), 6)) / 11
    assert column(tmp_path, "val", "val_loss")[-1] == pytest.approx(val_loss, abs=1e-10)


def test_averaged_weights_are_validated_saved_and_resumed(ranks, tmp_path):
    settings, held_out = {"max_epochs": 2, "global_batch_size": 6}, next(iter(DataLoader(Points(5), 5)))

    def fit():
        loaders = DataLoader(Points(24), 2), [held_out]
        fit_until(3, tmp_path, Net(), *loaders, callbacks=[dt.EMA(0.7)], **settings)
        trainer(tmp_path, callbacks=[dt.EMA(0.7)], **settings).fit(model := Net(), *loaders)
        return weights(model), trainer(tmp_path, callbacks=[dt.EMA()]).validate(Net(), [held_out], checkpoint="last")

    oracle = Net()
    average = AveragedModel(oracle, multi_avg_fn=get_ema_multi_avg_fn(0.7))
    average.update_parameters(oracle)
    optimizer, schedule = oracle.configure_optimizers()
    for batch in list(DataLoader(Points(24), 6)) * 2:
        optimizer.zero_grad()
        oracle.loss(batch).backward()
        optimizer.step()
        schedule.scheduler.step()
        average.update_parameters(oracle)

    val_loss = pytest.approx(average.module.loss(held_out).item(), abs=1e-10)
    for left_in_model, reloaded in ranks.run(fit):
        assert_close(left_in_model, weights(average.module))
        assert reloaded == {"val_loss": val_loss}
    assert column(tmp_path, "val", "val_loss")[1] == val_loss
    assert_close(checkpoint(tmp_path)["model"], oracle.state_dict())


def test_the_profiler_traces_the_chosen_steps_on_rank_zero(two_ranks, tmp_path):
    def fit():
        trainer(tmp_path, max_steps=9, callbacks=[dt.Profiler(4, 2)]).fit(Net(), DataLoader(Points(40), 2))

    two_ranks.run(fit)
    (path,) = tmp_path.glob("profile-*")
    names = [event["name"] for event in json.loads(path.read_text())["traceEvents"]]
    assert (path.name, names.count("Optimizer.step#AdamW.step")) == ("profile-step-00000004.json", 2)


def test_the_profiler_keeps_a_file_of_its_name(tmp_path):
    (earlier := tmp_path / "profile-step-00000002.json").write_text("mine")
    trainer(tmp_path, max_steps=3, callbacks=[dt.Profiler(2, 1)]).fit(Net(), DataLoader(Points(40), 2))
    assert earlier.read_text() == "mine" and json.loads((tmp_path / "profile-step-00000002.2.json").read_text())
