"""`on_spike="skip"`. The oracle is a plain loop with the `statistics` module."""

import statistics

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from toys import At, csv_rows, interrupt, trainer

import dtrainer as dt
from dtrainer.errors import UsageError

STEPS = 100
SPIKES = (10, 80, 81, 95)


def data(spikes=SPIKES):
    """Each step has two batches of two samples. The second batch of a spike's step has far larger targets."""
    generator = torch.Generator().manual_seed(0)
    inputs, targets = (torch.randn(4 * STEPS, size, generator=generator, dtype=torch.float64) for size in (4, 2))
    for step in spikes:
        targets[4 * step - 1] = 20 if step < 64 else 200
    return TensorDataset(inputs, targets)


class Regression(dt.Module):
    def __init__(self, fused=False):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.fused = nn.Sequential(nn.Linear(4, 2)).double(), fused

    def training_step(self, batch):
        return (self.net(batch[0]) - batch[1]).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01, fused=self.fused)
        return optimizer, dt.Schedule(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99), every="step")


def plain_loop():
    model, recent, skipped = Regression(), [], []
    optimizer, schedule = model.configure_optimizers()
    for step, batch in enumerate(DataLoader(data(), 4), 1):
        optimizer.zero_grad()
        (loss := model.training_step(batch)).backward()
        values = loss.item(), nn.utils.get_total_norm([each.grad for each in model.parameters()]).item()
        columns = zip(values, zip(*recent[-128:], strict=True), strict=True)
        if len(recent) >= 64 and any(now > statistics.mean(past) + 6 * statistics.stdev(past) for now, past in columns):
            skipped.append(step)
        else:
            recent.append(values)
            optimizer.step()
        schedule.scheduler.step()
    return model.state_dict(), skipped


def fit(folder, *callbacks, fused=False, spikes=SPIKES, **settings):
    settings = {"log_every": "50 steps", "checkpoint_every": "30 steps", "on_spike": "skip", **settings}
    run = trainer(folder, max_epochs=1, global_batch_size=4, callbacks=callbacks, **settings)
    run.fit(Regression(fused), DataLoader(data(spikes), 2))


def check(folder):
    weights, skipped = plain_loop()
    assert skipped == [80, 81, 95]
    torch.testing.assert_close(dt.load_weights(folder), weights, rtol=0, atol=1e-9)
    assert [float(row["skipped_steps"]) for row in csv_rows(folder)] == [0, 3]
    (text,) = (folder / "media").rglob("*.txt")
    lines = text.read_text().splitlines()
    assert [line.partition(",")[0] for line in lines] == ["Step 80", "Step 81", "Step 95"]
    assert "batch 158" in lines[0] and "batch 159" in lines[0] and "319" in lines[0]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("parallel", [dt.DDP(), dt.FSDP(wrap=[nn.Linear])], ids=["ddp", "fsdp"])
def test_all_ranks_and_a_resume_skip_what_a_plain_loop_does(two_ranks, tmp_path, fused, parallel):
    def stop_after_the_save_between_two_spikes():
        with pytest.raises(InterruptedError):
            fit(tmp_path, At(93, interrupt), fused=fused, parallel=parallel)

    two_ranks.run(stop_after_the_save_between_two_spikes)
    fit(tmp_path, fused=fused)
    check(tmp_path)


def test_a_long_series_of_skips_is_an_error_that_the_advice_gets_past(tmp_path):
    spikes = range(66, STEPS + 1)
    with pytest.raises(UsageError, match="left out 32 steps in a row, up to step 97"):
        fit(tmp_path, spikes=spikes)
    fit(tmp_path, spikes=spikes, on_spike="train")
    assert dt.Trainer(tmp_path).find_checkpoint().endswith("step-00000100.pt")


def test_a_run_that_skips_again_does_not_judge_by_the_steps_before_it_stopped_skipping(tmp_path):
    spikes = range(66, STEPS + 1)
    fit(tmp_path, spikes=spikes, max_steps=70)
    fit(tmp_path, spikes=spikes, max_steps=72, on_spike="train")
    fit(tmp_path, spikes=spikes)
    assert float(csv_rows(tmp_path)[-1]["skipped_steps"]) == 0
