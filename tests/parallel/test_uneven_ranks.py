"""Ranks that have no batch, return None, log other names, or disagree."""

import math
import os
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from toys import (
    Net,
    Points,
    Scalar,
    assert_close,
    column,
    fit_until,
    loader_of,
    numbers,
    rows,
    samples_seen,
    trainer,
    weights,
)

import dtrainer as dt


def rank():
    return int(os.environ["RANK"])


def test_none_adds_no_gradient_and_leaves_the_other_loss_weights(ranks, tmp_path):
    class Picky(Net):
        def training_step(self, batch, batch_idx):
            return None if batch_idx in skipped else self.loss(batch)

    skipped, batches = {1, 3, 4, 5, 8}, list(DataLoader(Points(24), 2))

    def fit():
        trainer(tmp_path, max_epochs=1, global_batch_size=6).fit(model := Picky(), DataLoader(Points(24), 2))
        return weights(model)

    oracle = Net()
    optimizer, schedule = oracle.configure_optimizers()
    for step in ([0, 2], [6, 7], [9, 10, 11]):  # the second step is nothing but None, so AdamW must not decay
        optimizer.zero_grad()
        (sum(oracle.loss(batches[index]) for index in step) / 3).backward()
        optimizer.step()
        schedule.scheduler.step()
    for actual in ranks.run(fit):
        assert_close(actual, weights(oracle))


def test_weight_zero_adds_nothing_even_a_nan(ranks, tmp_path):
    class Masked(Scalar):
        def batch_weight(self, batch):
            return batch[0].isfinite().sum()

    def fit():
        model, values = Masked(lr=1.0), [2, math.nan, 4, math.nan, math.nan, math.nan]
        trainer(tmp_path, max_epochs=1, global_batch_size=3).fit(model, loader_of(values, 1), loader_of(values, 1))
        return model.weight.item()

    assert ranks.run(fit) == pytest.approx([-3.0] * ranks.size)
    assert column(tmp_path, "val", "val_loss") == [3.0]


def test_a_resume_with_float32_weights_of_batches_changes_no_bit(two_ranks, tmp_path):
    class Weighed(Net):
        def batch_weight(self, batch):
            return batch[0].abs().sum()

    def compare():
        batches = [[x.float(), y.float()] for x, y in DataLoader(Points(30), 3)]
        trainer(tmp_path / "uninterrupted", max_epochs=1).fit(uninterrupted := Weighed().float(), batches)
        fit_until(2, tmp_path / "resumed", Weighed().float(), batches, max_epochs=1)
        trainer(tmp_path / "resumed", max_epochs=1).fit(resumed := Weighed().float(), batches)
        assert torch.equal(weights(resumed), weights(uninterrupted))

    two_ranks.run(compare)


class Branching(Net):
    """One branch is used by some batches, and another by none."""

    def __init__(self):
        super().__init__()
        self.sometimes, self.never = nn.Linear(4, 1).double(), nn.Linear(4, 1).double()

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + (self.sometimes(batch[0]).mean() if batch_idx % 5 == 1 else 0)


def test_idle_ranks_leave_unused_parameters_alone(pools, tmp_path):
    def fit(name):
        run = trainer(tmp_path / name, max_epochs=2, global_batch_size=8, parallel=dt.DDP(find_unused_parameters=True))
        run.fit(model := Branching(), DataLoader(Points(17), 2))
        assert torch.equal(weights(model.never), weights(Branching().never))
        return weights(model)

    assert_close(pools[3].run(fit, "three")[2], fit("one"))


def test_a_parameter_unused_under_ddp_is_named_with_the_fix(two_ranks, tmp_path):
    def fit():
        with pytest.raises(ValueError, match=r"never\.weight, never\.bias.*find_unused_parameters=True"):
            model = Net()
            model.never = nn.Linear(1, 1).double()
            trainer(tmp_path, max_epochs=1).fit(model, DataLoader(Points(8), 2))

    two_ranks.run(fit)
    two_ranks.close()


@pytest.mark.parametrize("options", [{}, {"static_graph": True}], ids=str)
def test_sparse_gradients_with_an_idle_rank(two_ranks, tmp_path, options):
    class Lookup(Scalar):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding.from_pretrained(torch.ones(5, 1).double(), freeze=False, sparse=not options)

        def training_step(self, batch):
            return self.table(batch[0].long()).square().mean() + self.weight

    def fit(name, accumulate):
        settings = {"accumulate_grad_batches": accumulate, "gradient_clip_norm": 1.0, "parallel": dt.DDP(**options)}
        trainer(tmp_path / name, max_epochs=2, **settings).fit(model := Lookup(), numbers(5, 1))
        return weights(model)

    assert_close(two_ranks.run(fit, "two", 1)[1], fit("one", 2))


def test_a_part_that_is_unfrozen_during_the_run_is_summed_from_then_on(two_ranks, tmp_path):
    class Unfreeze(dt.Callback):
        def on_epoch_start(self, trainer):
            trainer.model.net[0].requires_grad_(trainer.epoch > 1)

    def fit(name):
        run = trainer(tmp_path / name, max_epochs=3, global_batch_size=4, callbacks=[Unfreeze()])
        run.fit(model := Net(), DataLoader(Points(8), 2))
        return weights(model)

    assert_close(two_ranks.run(fit, "two")[1], fit("one"))


@pytest.mark.parametrize("shuffle_by_sampler", [False, True])
def test_steps_that_run_collectives_get_a_full_batch_on_every_rank(ranks, tmp_path, shuffle_by_sampler):
    class Together(Scalar):
        needs_all_ranks = True

    def fit():
        model, run = Together(), trainer(tmp_path, max_epochs=1, accumulate_grad_batches=2)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run.fit(model, numbers(15, 2, sampler=range(15) if shuffle_by_sampler else None))
        assert any("drops an epoch's last batches" in str(each.message) for each in caught) == run.world.is_main
        assert run.step == run.total_steps
        return model.seen

    assert samples_seen(ranks.run(fit)) == list(range({1: 14, 2: 12, 3: 12}[ranks.size]))


def test_values_are_reduced_by_name(two_ranks, tmp_path):
    class Chatty(Scalar):
        def training_step(self, batch):
            self.log_dict([{"a": 1, "b": 10, "extra": 5}, {"b": 30, "a": 3}][rank()])
            self.log("weighted", rank(), weight=torch.tensor(1 + 2 * rank()))
            for reduce in ("sum", "min", "max"):
                self.log(reduce, rank() - 3, reduce=reduce)
            self.log("nan", [1, math.nan][rank()], reduce="max")
            if self.trainer.step:
                self.log_dict({f"late/{n}": n + rank() for n in range(40)})
            return self.weight * 0

    two_ranks.run(lambda: trainer(tmp_path, max_steps=2, log_every="1 step").fit(Chatty(), numbers(4, 1)))
    first = {"step": 1, "epoch": 1, "phase": "train", "lr": 0.1, "train_loss": 0, "a": 2, "b": 20, "extra": 5}
    first |= {"weighted": 0.75, "sum": -5, "min": -3, "max": -2, "nan": None, "grad_norm": 0}
    assert rows(tmp_path) == [first, first | {"step": 2} | {f"late/{n}": n + 0.5 for n in range(40)}]


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        (lambda path: trainer(path, max_steps=3 + rank()).fit(Scalar(), numbers(8, 1)), "max_steps.*3 on rank 0; 4 on"),
        (
            lambda path: trainer(path, max_steps=1).fit(Net(width=2 + rank()), numbers(8, 1)),
            r"net\.0\.weight.*\(3, 4\)",
        ),
        (lambda path: trainer(path, max_steps=1).fit(Scalar(), numbers(8 + rank(), 1)), "length.*8 on rank 0; 9 on"),
        (lambda path: trainer(path, max_steps=1).fit(Scalar(), numbers(8, 1 + rank())), "batch size"),
        (
            lambda path: trainer(path, max_steps=1).fit(Scalar(), numbers(8, 1), None if rank() else numbers(1, 1)),
            "val_dataloader",
        ),
        (
            lambda path: trainer(path, max_steps=9).fit(Scalar(), numbers(8, 1, sampler=range(rank(), 8, 2))),
            "data order at step 0.*sharded=True",
        ),
        (
            lambda path: trainer(path, max_steps=9).fit(Scalar(), numbers(8, 1, sampler=[0, 1, 2, 3, 4, 5 + rank()])),
            "data order",
        ),
        (lambda path: trainer(path).validate(Scalar(), numbers(8, 1, sampler=range(rank(), 8, 2))), "data order"),
        (
            lambda path: trainer(path).world.barrier() if rank() else trainer(path).world.broadcast(1),
            r"broadcast\(\) on rank 0; barrier\(\) on rank 1",
        ),
    ],
)
def test_ranks_that_disagree_all_raise_and_save_nothing(two_ranks, tmp_path, fit, message):
    def attempt():
        with pytest.raises(ValueError, match=f"disagree on .*{message}"):
            fit(tmp_path)

    two_ranks.run(attempt)
    assert not list(tmp_path.rglob("*.pt"))


def test_the_worlds_collectives(ranks):
    def talk():
        world = dt.Trainer().world
        return world.rank, world.is_main, world.broadcast(f"from {world.rank}"), world.gather({world.rank})

    everyone = [{rank} for rank in range(ranks.size)]
    assert ranks.run(talk) == [(rank, rank == 0, "from 0", everyone) for rank in range(ranks.size)]
