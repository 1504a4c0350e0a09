"""data_version starts the data afresh, and a datamodule's sample_budget limits the run."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader
from toys import At, Flow, Net, Points, Scalar, assert_close, column, fit_until, numbers, plain_loop, trainer, weights

import dtrainer as dt


def stream(values):
    return DataLoader(Flow(values), batch_size=None)


def values_seen(model):
    return [value for _, _, values in model.seen for value in values]


def test_new_data_is_read_from_its_start_once_and_the_optimizer_goes_on(tmp_path):
    old, new = list(DataLoader(Points(20), 2)), list(DataLoader(Points(16), 2))
    fit_until(3, tmp_path, Net(), iter(old), max_steps=9)
    fit_until(5, tmp_path, Net(), iter(new), max_steps=9, data_version="b")
    last = trainer(tmp_path, max_steps=9, data_version="b")
    last.fit(model := Net(), iter(new))
    assert_close(weights(model), plain_loop(Net(), old[:3] + new[:6]))
    assert (last.step, last.epoch) == (9, 1)


def test_a_stream_with_the_same_start_continues_and_says_so(tmp_path, capsys):
    fit_until(3, tmp_path, Scalar(), stream(range(10)), max_steps=5)
    trainer(tmp_path, max_steps=5).fit(model := Scalar(), stream(range(20)))
    assert values_seen(model) == [3, 4]
    assert "after its first 3 batches. If it has new data, change data_version" in capsys.readouterr().err


def test_an_epoch_starts_again_with_a_dataset_of_another_length(tmp_path):
    fit_until(3, tmp_path, Scalar(), numbers(10, 2), max_epochs=2)
    with pytest.raises(ValueError, match=r"length of the dataset.*new data_version"):
        trainer(tmp_path, max_epochs=2).fit(Scalar(), numbers(4, 2))
    resumed = trainer(tmp_path, max_epochs=2, data_version=2)
    resumed.fit(model := Scalar(), numbers(4, 2))
    assert values_seen(model) == [0, 1, 2, 3] * 2
    assert (resumed.step, resumed.total_steps, resumed.epoch, resumed.samples_seen) == (7, 7, 2, 14)


@pytest.mark.parametrize("change_at", [4, 5])
def test_a_generator_skips_only_the_epochs_since_its_version_began(tmp_path, change_at):
    def count_from(first):
        return ([torch.tensor([value], dtype=torch.float64)] for value in itertools.count(first))

    settings = {"max_steps": 11, "limit_train_batches": 2}
    fit_until(change_at, tmp_path, Scalar(), count_from(0), **settings)
    first = fit_until(9, tmp_path, Scalar(), count_from(100), data_version="b", **settings)
    trainer(tmp_path, data_version="b", **settings).fit(second := Scalar(), count_from(100))
    assert values_seen(first) + values_seen(second) == list(range(100, 111 - change_at))


@pytest.mark.slow
def test_a_sharded_stream_moves_to_other_ranks(tmp_path, pools):
    def launch(stop_at, **settings):
        world = trainer(tmp_path).world
        shard = dt.Stream(stream(range(world.rank, 99, world.size)), sharded=True)
        if stop_at:
            return values_seen(fit_until(stop_at, tmp_path, Scalar(), shard, max_steps=5, **settings))
        with pytest.raises(ValueError, match=r"number of ranks of a sharded stream.*new data_version"):
            trainer(tmp_path, max_steps=5).fit(Scalar(), shard)
        trainer(tmp_path, max_steps=5, **settings).fit(model := Scalar(), shard)
        return values_seen(model)

    pools[2].run(launch, 3)
    assert pools[3].run(lambda: launch(None, data_version="3 ranks")) == [[0, 3], [1, 4], [2, 5]]


class Budgeted(dt.DataModule):
    def __init__(self, sample_budget, loader):
        self.sample_budget, self.loader = sample_budget, loader

    def train_dataloader(self):
        return self.loader


class Seen(dt.Callback):
    def get_training_columns(self, trainer, values):
        return {"seen": trainer.samples_seen, "double": 2 * values["train_loss"], "train_loss": -1}


@pytest.mark.parametrize("settings", [{}, {"accumulate_grad_batches": 2}, {"limit_train_batches": 2}])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("budget", [1, 10, 11, 23])
def test_the_run_ends_with_the_step_that_reaches_the_budget(tmp_path, budget, drop_last, settings):
    run = trainer(tmp_path, log_every="1 step", callbacks=[Seen()], **settings)
    run.fit(model := Scalar(), datamodule=Budgeted(budget, numbers(10, 3, drop_last=drop_last)))
    *earlier, last = column(tmp_path, "train", "seen")
    assert max(earlier, default=0) < budget <= last == len(values_seen(model))
    assert run.finished and run.step == run.total_steps
    assert column(tmp_path, "train", "double") == [2 * loss for loss in column(tmp_path, "train", "train_loss")]


def test_a_larger_budget_continues_a_finished_run_even_with_another_batch_size(tmp_path):
    trainer(tmp_path).fit(Scalar(), datamodule=Budgeted(6, numbers(10, 3)))
    totals = []
    run = trainer(tmp_path, accumulate_grad_batches=2, callbacks=[At(3, lambda run: totals.append(run.total_steps))])
    run.fit(model := Scalar(), datamodule=Budgeted(14, numbers(10, 1)))
    assert values_seen(model) == [6, 7, 8, 9, 0, 1, 2, 3]
    assert totals == [run.step] == [6]


def test_wrong_settings_are_named(tmp_path):
    with pytest.raises(ValueError, match="sample_budget needs a map-style DataLoader"):
        trainer(tmp_path).fit(Scalar(), datamodule=Budgeted(5, stream(range(9))))
    with pytest.raises(ValueError, match="sample_budget is 0"):
        trainer(tmp_path).fit(Scalar(), datamodule=Budgeted(0, numbers(4, 2)))
    with pytest.raises(ValueError, match="data_version is True"):
        trainer(tmp_path, data_version=True)
