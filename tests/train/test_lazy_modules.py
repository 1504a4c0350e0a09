"""Lazy modules get the same first weights on any number of ranks, and their first batch leaves no other trace."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from toys import Net, Points, assert_close, fit_until, plain_loop, rows, trainer, weights

import dtrainer as dt


class Lazy(Net):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.LazyLinear(1)).double()
        self.norms = nn.Sequential(nn.LazyBatchNorm1d(affine=False), nn.BatchNorm1d(4, affine=False)).double()
        self.calls = 0

    def training_step(self, batch):
        self.calls += 1
        self.norms(batch[0])
        self.log("batches", 1, reduce="sum")
        return self.loss(batch)


class Start(dt.Callback):
    def on_fit_start(self, trainer):
        self.state = {name: value.clone() for name, value in trainer.model.state_dict().items()}
        assert trainer.model.calls == 0


@pytest.mark.parametrize(
    "wrap", [lambda loader: loader, lambda loader: dt.Stream(loader, sharded=False)], ids=["indexed", "stream"]
)
def test_they_start_alike_and_train_as_in_a_plain_loop(pools, tmp_path, wrap):
    def fit(size):
        run = trainer(tmp_path / str(size), max_epochs=1, global_batch_size=4, callbacks=[start := Start()])
        run.fit(model := Lazy(), wrap(DataLoader(Points(12), 2)), DataLoader(Points(4), 2))
        return start.state, weights(model)

    results = [result for size in (1, 2, 3) for result in pools[size].run(fit, size)]
    (plain := Lazy()).load_state_dict(first := results[0][0])
    expected = plain_loop(plain, DataLoader(Points(12), 4))
    for start, trained in results:
        torch.testing.assert_close(start, first, rtol=0, atol=0)
        assert_close(trained, expected)
    for index in (0, 1):
        assert first[f"norms.{index}.num_batches_tracked"] == 0 and not first[f"norms.{index}.running_mean"].any()
    assert rows(tmp_path / "3")[0]["batches"] == 6


def test_they_resume_and_can_be_evaluated(two_ranks, tmp_path):
    def fit():
        data = DataLoader(Points(12), 2, shuffle=True)
        fit_until(2, tmp_path / "a", Lazy(), data, max_epochs=2)
        for name in "ab":
            trainer(tmp_path / name, max_epochs=2).fit(Lazy(), data)
        del (unused := Lazy()).norms
        del (checked := Lazy()).norms
        trainer(tmp_path / "c", max_epochs=0).fit(checked, data, data)
        return trainer(tmp_path / "c").validate(unused, data)

    first, second = two_ranks.run(fit)
    assert first == second and rows(tmp_path / "a") == rows(tmp_path / "b")


def test_each_optimizer_may_use_other_lazy_modules(tmp_path):
    class Pair(dt.Module):
        def __init__(self):
            super().__init__()
            self.nets = nn.ModuleList([nn.LazyLinear(1), nn.LazyLinear(2)])

        def training_step(self, batch, optimizer_idx):
            return self.nets[optimizer_idx](batch).sum()

        def configure_optimizers(self):
            return [torch.optim.SGD(net.parameters()) for net in self.nets]

    trainer(tmp_path, max_steps=1).fit(model := Pair(), [torch.ones(2, 3)])
    assert [net.weight.shape for net in model.nets] == [(1, 3), (2, 3)]


def test_a_generator_does_not_lose_its_first_batch_to_them(tmp_path):
    with pytest.raises(ValueError, match="Call the model on one batch"):
        trainer(tmp_path, max_steps=1).fit(Lazy(), batches := (batch for batch in DataLoader(Points(12), 2)))
    assert len(list(batches)) == 6
