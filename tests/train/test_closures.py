"""Optimizers that need a closure, against a plain loop."""

import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader
from toys import Net, Points, column, fit_until, rows, trainer, weights

import dtrainer as dt


class Quasi(Net):
    def __init__(self, dropout=0.0, dtype=torch.float64):
        super().__init__(dropout)
        self.count, self.calls = torchmetrics.SumMetric(), 0
        self.to(dtype)

    def training_step(self, batch):
        x, y = (batch.pop(0).to(self.net[0].weight.dtype) for _ in range(2))
        self.calls += 1
        self.count.update(len(x))
        self.log("by_object", self.count)
        self.log("by_sum", len(x), reduce="sum")
        return self.loss((x, y))

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=4, line_search_fn="strong_wolfe")


def by_hand(dtype, clip):
    model, losses = Quasi(dtype=dtype), []
    optimizer = model.configure_optimizers()
    for batch in DataLoader(Points(29), 12):

        def closure(batch=batch):
            optimizer.zero_grad()
            (loss := model.loss([each.to(dtype) for each in batch])).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            return loss

        losses.append(optimizer.step(closure).item())
    return weights(model), losses


@pytest.mark.parametrize(
    ("dtype", "clip", "tolerance"),
    [(torch.float64, None, 1e-9), (torch.float64, 0.3, 1e-9), (torch.float32, None, 1e-3)],
)
def test_lbfgs_with_accumulation_and_a_short_last_step(ranks, tmp_path, dtype, clip, tolerance):
    def fit():
        run = trainer(tmp_path, max_epochs=1, global_batch_size=12, log_every="1 step", gradient_clip_norm=clip)
        run.fit(model := Quasi(dtype=dtype), DataLoader(Points(29), 3))
        return weights(model), model.calls

    results, calls = zip(*ranks.run(fit), strict=True)
    expected, losses = by_hand(dtype, clip)
    for result in results:
        torch.testing.assert_close(result, expected, rtol=0, atol=tolerance)
    assert column(tmp_path, "train", "train_loss") == pytest.approx(losses, abs=tolerance)
    assert sum(calls) > 20
    assert column(tmp_path, "train", "by_sum") == column(tmp_path, "train", "by_object") == [12, 12, 5]


def test_lbfgs_gives_the_same_bits_after_a_resume_on_other_ranks(pools, tmp_path):
    settings = {"max_epochs": 2, "global_batch_size": 12, "deterministic": True}

    def fit(name):
        trainer(tmp_path / name, **settings).fit(
            model := Quasi(0.2, torch.float32), DataLoader(Points(29), 3, shuffle=True)
        )
        return weights(model)

    pools[3].run(
        lambda: (
            fit_until(2, tmp_path / "a", Quasi(0.2, torch.float32), DataLoader(Points(29), 3, shuffle=True), **settings)
            and None
        )
    )
    assert torch.equal(pools[2].run(fit, "a")[0], pools[1].run(fit, "b")[0])
    assert rows(tmp_path / "a") == rows(tmp_path / "b")


def test_what_cannot_work_with_a_closure_is_refused(two_ranks, tmp_path):
    class Two(Quasi):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.net[0].parameters()), torch.optim.SGD(self.net[3].parameters())

    def fit():
        cases = [
            (Two, {}, "optimizer_idx"),
            (Quasi, {"precision": "fp16"}, "fp16"),
            (Quasi, {"parallel": dt.FSDP()}, "FSDP"),
        ]
        for model, settings, reason in cases:
            with pytest.raises(ValueError, match=f"LBFGS.*{reason}"):
                trainer(tmp_path, max_steps=1, **settings).fit(model(), DataLoader(Points(8), 2))

    two_ranks.run(fit)
