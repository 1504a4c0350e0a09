"""When validation runs, and that it counts each sample once."""

import math

import pytest
import torch
from torch import nn
from toys import Flow, Scalar, Scored, checkpoint, column, loader_of, numbers, rows, trainer

import dtrainer as dt


@pytest.mark.parametrize(
    ("samples", "global_batch", "epochs", "interval", "steps"),
    [
        (10, 4, 4, "2 steps", [2, 4, 6, 8, 10, 12]),
        (5, 1, 3, "7 steps", [7, 14, 15]),
        (8, 1, 2, "0.25 epoch", [2, 4, 6, 8, 10, 12, 14, 16]),
        (5, 1, 3, "2 Epochs", [10, 15]),
        (5, 1, 2, ["1 epoch", "4steps"], [4, 5, 8, 10]),
        (5, 1, 1, "1 h", [5]),
        (5, 1, 2, None, []),
    ],
)
def test_interval(ranks, tmp_path, samples, global_batch, epochs, interval, steps):
    settings = {"max_epochs": epochs, "global_batch_size": global_batch, "validate_every": interval}
    ranks.run(lambda: trainer(tmp_path, **settings).fit(Scalar(), numbers(samples, 1), numbers(2, 1)))
    assert column(tmp_path, "val", "step") == steps


def test_an_interval_in_time_is_decided_for_all_ranks(two_ranks, tmp_path):
    def fit():
        model = Scalar()
        trainer(tmp_path, max_steps=20, validate_every="0.000001 s").fit(model, numbers(50, 1), numbers(2, 1))
        return len(model.validated)

    first, second = two_ranks.run(fit)
    assert first == second == len(rows(tmp_path, "val")) + 2 > 4


def test_a_stream_that_overstates_its_length_is_validated_at_its_real_end(ranks, tmp_path):
    def fit(size):
        stream = dt.Stream(Flow(range(4 * size), stated_length=5 * size), sharded=False)
        trainer(tmp_path, max_epochs=2).fit(Scalar(), stream, numbers(2, 1))

    ranks.run(fit, ranks.size)
    assert column(tmp_path, "val", "step") == [4, 8]


@pytest.mark.parametrize(
    ("asked", "limit", "counts"),
    [
        (999, None, [10, 3]),
        (-1, None, [10, 3]),
        (2, None, [2, 2]),
        (999, 4, [4, 3]),
        (999, 0.5, [5, 1]),
        (2, 1, [1, 1]),
    ],
)
def test_every_rank_runs_the_same_sanity_batches(ranks, tmp_path, asked, limit, counts):
    def check():
        model = Scalar()
        run = trainer(tmp_path / "run", max_epochs=0, num_sanity_val_steps=asked, limit_val_batches=limit)
        run.fit(model, val_dataloaders=[numbers(20, 2), numbers(5, 2)])
        return run.num_sanity_val_batches, model.validated, run.metrics

    calls = [(True, loader, batch) for loader, count in enumerate(counts) for batch in range(count)]
    assert ranks.run(check) == [(counts, calls, {})] * ranks.size
    assert not (tmp_path / "run").exists()


def test_the_sanity_check_leaves_no_score(ranks, tmp_path):
    class Watch(dt.Callback):
        def on_step_end(self, trainer):
            assert "val_loss" not in trainer.metrics

    def fit():
        best = dt.KeepBest("val_loss")
        run = trainer(tmp_path, max_steps=1, callbacks=[best, Watch()])
        run.fit(Scored([0.7]), numbers(4, 1), numbers(1, 1))
        return run.metrics["val_loss"], best.best_score

    assert ranks.run(fit) == [(0.7, 0.7)] * ranks.size
    assert column(tmp_path, "val", "val_loss") == [0.7]


@pytest.mark.parametrize(
    ("values", "batch_size", "mean"), [([1, 0, 0, 0, 0], 1, 0.2), ([0, 0, 0, 0, 5], 2, 1.0), ([3], 1, 3.0)]
)
def test_each_sample_counts_once(ranks, tmp_path, values, batch_size, mean):
    def validate():
        model = Scalar()
        model.norm = nn.BatchNorm1d(1)
        return trainer(tmp_path).validate(model, loader_of(values, batch_size))

    assert ranks.run(validate) == [{"val_loss": mean}] * ranks.size


def test_sharded_validation_streams_of_unequal_length(two_ranks, tmp_path):
    def fit():
        model, run = Scalar(), trainer(tmp_path, max_epochs=1)
        model.norm = nn.BatchNorm1d(1, affine=False)
        part = Flow([[1, 2, 3], [4, 5]][run.world.rank])
        run.fit(model, numbers(4, 1), dt.Stream(part, sharded=True))
        return run.metrics["val_loss"]

    assert two_ranks.run(fit) == [3.0, 3.0]


def test_validation_uses_rank_zeros_buffers(two_ranks, tmp_path):
    class Buffered(Scalar):
        def training_step(self, batch):
            self.mark.fill_(self.trainer.world.rank + 7)
            return self.weight * 1

        def validation_step(self, batch):
            self.log("mark", self.mark, reduce="max")

    def fit():
        model = Buffered()
        model.register_buffer("mark", torch.zeros(()))
        trainer(tmp_path, max_epochs=1).fit(model, numbers(2, 1), numbers(2, 1))

    two_ranks.run(fit)
    assert column(tmp_path, "val", "mark") == [7.0]


def test_several_loaders_get_their_keys_and_their_own_hooks(ranks, tmp_path):
    class Perplexed(Scalar):
        def on_validation_end(self):
            self.log("perplexity", math.exp(self.trainer.metrics["val_loss"]))

    def validate():
        loaders = {"a": loader_of([1, 2, 3], 2), "b": loader_of([5], 2)}
        return trainer(tmp_path).validate(Perplexed(), loaders)

    expected = {"val_loss/a": 2, "perplexity/a": math.exp(2), "val_loss/b": 5, "perplexity/b": math.exp(5)}
    assert ranks.run(validate) == [pytest.approx(expected)] * ranks.size


def test_each_submodule_gets_its_own_mode_back(tmp_path):
    class Watched(Scalar):
        def validation_step(self, batch):
            assert not torch.is_grad_enabled() and not any(module.training for module in self.modules())

    model = Watched()
    model.frozen, model.pretrained, model.live = nn.Dropout().eval(), nn.Linear(1, 1).eval(), nn.Dropout()
    with pytest.warns(UserWarning, match=r"eval mode, and stay so: pretrained\."):
        trainer(tmp_path, max_epochs=1).fit(model, numbers(2, 1), numbers(2, 1))
    assert [module.training for module in model.modules()] == [True, False, False, True]


def test_ranks_get_fillers_for_steps_that_run_collectives(ranks, tmp_path):
    class Together(Scalar):
        needs_all_ranks = True

        def validation_step(self, batch):
            gathered = self.trainer.world.gather(batch[0].sum().item())
            self.validated += gathered if len(batch[0]) < 3 else []
            self.log("total", batch[0].sum(), reduce="sum")

    def validate():
        run, model = trainer(tmp_path), Together()
        loaders = loader_of([1, 2, 3, 4, 5, 6, 7], 2), loader_of([2, 3, 4], 3)
        totals = [run.validate(model, each)["total"] for each in loaders]
        return totals, model.validated

    assert ranks.run(validate) == [([28, 9], [3, 7, 11, 7])] * ranks.size


def test_predictions_come_in_the_loaders_order(ranks, tmp_path):
    def predict():
        outputs = trainer(tmp_path).predict(Scalar(), numbers(101, 2))
        return outputs and torch.cat(outputs).tolist()

    assert ranks.run(predict) == [[2.0 * n for n in range(101)]] + [None] * (ranks.size - 1)


def test_best_has_the_weights_that_were_scored(ranks, tmp_path):
    def fit():
        model = Scored([0.9, 0.1, 0.5], period=2)
        settings = {"max_steps": 6, "global_batch_size": 1, "validate_every": "2 steps"}
        run = trainer(tmp_path, callbacks=[dt.KeepBest("val_loss")], **settings)
        run.fit(model, loader_of([1] * 9, 1), numbers(1, 1))
        return run.test(model, loader_of([2], 1), checkpoint="best"), model.weight.item(), run.step

    assert ranks.run(fit) == [({"test_loss": 2.0}, pytest.approx(-0.4), 6)] * ranks.size
    assert checkpoint(tmp_path, "best.pt")["step"] == 4
    assert rows(tmp_path, "test") == [{"step": 4, "epoch": 1, "phase": "test", "test_loss": 2.0}]


@pytest.mark.parametrize(
    ("scores", "options", "best", "kept"),
    [
        ([1, 2, 3, 4, 5], {}, 1, [1, 4, 5]),
        ([math.nan, 2, 2, 3, math.nan], {}, 2, [2, 4, 5]),
        ([3, 1, 2, 0, 0], {"mode": "max", "k": 2}, 1, [1, 3, 4, 5]),
    ],
)
def test_the_best_and_the_newest_stay(ranks, tmp_path, scores, options, best, kept):
    def fit():
        run = trainer(tmp_path, max_epochs=5, callbacks=[dt.KeepBest("val_loss", **options)])
        run.fit(Scored(scores), numbers(1, 1), numbers(1, 1))

    ranks.run(fit)
    names = sorted(path.name for path in (tmp_path / "checkpoints").iterdir())
    assert names == ["best.pt", "last.pt", *(f"step-{step:08d}.pt" for step in kept)]
    assert (checkpoint(tmp_path, "best.pt")["step"], checkpoint(tmp_path)["step"]) == (best, 5)


def test_monitors_ignore_the_rows_of_validate(tmp_path):
    best = dt.KeepBest("val_loss")
    run, model = trainer(tmp_path, max_epochs=1, callbacks=[best]), Scalar()
    run.fit(model, numbers(2, 1), loader_of([5], 1))
    assert run.validate(model, loader_of([1], 1)) == {"val_loss": 1.0}
    assert best.best_score == 5.0
