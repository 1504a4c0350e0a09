"""The same command continues from where the run was, and a changed one says which values it uses."""

import collections
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, ExponentialLR, LambdaLR, MultiStepLR, ReduceLROnPlateau
from torch.utils.data import DataLoader
from toys import (
    Net,
    Points,
    Scalar,
    Scored,
    checkpoint,
    column,
    contents,
    fit_until,
    loader_of,
    numbers,
    samples_seen,
    trainer,
    weights,
)

import dtrainer as dt


class Scheduled(Scalar):
    def __init__(self, schedule, lr=1.0):
        super().__init__(lr)
        self.schedule = schedule

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return optimizer, self.schedule(optimizer, self.trainer)


def halving(optimizer, trainer):
    return dt.Schedule(ExponentialLR(optimizer, 0.5), every="step")


def test_a_raised_limit_continues(ranks, tmp_path):
    def fit():
        for epochs in (1, 2, 3):
            run = trainer(tmp_path, max_epochs=epochs, global_batch_size=1)
            run.fit(Scalar(), numbers(3, 1), numbers(1, 1))
        return run.step

    assert ranks.run(fit) == [9] * ranks.size
    assert column(tmp_path, "val", "step") == [3, 6, 9]


def test_the_validation_after_a_resume_is_whole(ranks, tmp_path):
    def fit():
        loaders = numbers(12, 1), loader_of([1, 2, 3, 4], 1)
        fit_until(2, tmp_path, Scalar(), *loaders, max_epochs=1)
        trainer(tmp_path, max_epochs=1).fit(model := Scalar(), *loaders)
        return len(model.validated)

    assert sum(ranks.run(fit)) == 4
    assert column(tmp_path, "val", "val_loss") == [2.5]


def test_the_schedule_continues(ranks, tmp_path):
    def fit():
        fit_until(4, tmp_path, Scheduled(halving), numbers(30, 1), max_steps=5, log_every="1 step")
        trainer(tmp_path, max_steps=5, log_every="1 step").fit(Scheduled(halving), numbers(30, 1))

    ranks.run(fit)
    assert column(tmp_path, "train", "lr") == [1.0, 0.5, 0.25, 0.125, 0.0625]


def test_patience_continues(ranks, tmp_path):
    def fit():
        scores, loaders = [1.0, 1.1, 1.2, 1.3, 1.4, 1.5, 1.6], (numbers(1, 1), numbers(1, 1))
        for epochs in (3, 7):
            run = trainer(tmp_path, max_epochs=epochs, callbacks=[dt.EarlyStopping("val_loss")])
            run.fit(Scored(scores), *loaders)
        return run.step

    assert ranks.run(fit) == [4] * ranks.size


def test_another_batch_size_continues_at_the_first_unseen_sample(two_ranks, tmp_path):
    def fit():
        before = fit_until(3, tmp_path, Scalar(), numbers(24, 2, shuffle=True), max_epochs=1)
        (run := trainer(tmp_path, max_epochs=1)).fit(after := Scalar(), numbers(24, 3, shuffle=True))
        assert run.step == run.total_steps == 5
        return before.seen + after.seen

    assert sorted(samples_seen(two_ranks.run(fit))) == list(range(24))


def test_a_larger_batch_may_leave_nothing_of_the_epoch(tmp_path):
    fit_until(3, tmp_path, Scalar(), numbers(8, 2, drop_last=True), numbers(1, 1), max_epochs=2)
    trainer(tmp_path, max_epochs=2).fit(Scalar(), numbers(8, 4, drop_last=True), numbers(1, 1))
    assert column(tmp_path, "train", "step") == column(tmp_path, "val", "step") == [3, 5]


@pytest.mark.parametrize(
    ("settings", "batch_size", "steps"),
    [({}, 2, 6), ({}, 4, 6), ({"accumulate_grad_batches": 5}, 2, 3), ({"global_batch_size": 2}, 2, 11)],
)
def test_other_ranks_keep_the_global_batch_unless_the_user_changes_it(two_ranks, tmp_path, settings, batch_size, steps):
    two_ranks.run(lambda: fit_until(1, tmp_path, Scalar(), numbers(24, 2), max_epochs=1) and None)
    (run := trainer(tmp_path, max_epochs=1, **settings)).fit(Scalar(), numbers(24, batch_size))
    assert run.step == steps


def test_a_new_rate_is_used(ranks, tmp_path):
    def fit():
        fit_until(2, tmp_path, Scalar(lr=0.1), numbers(30, 1), max_steps=3, log_every="1 step")
        trainer(tmp_path, max_steps=3, log_every="1 step").fit(Scalar(lr=0.01), numbers(30, 1))

    ranks.run(fit)
    assert column(tmp_path, "train", "lr") == [0.1, 0.1, 0.01]


def test_each_difference_is_printed_with_the_value_that_is_used(tmp_path, capfd):
    fit_until(2, tmp_path, Scheduled(halving), numbers(9, 1), max_steps=3, seed=1)
    trainer(tmp_path, max_steps=4, seed=2, checkpoint_every="3steps", max_time="90 min").fit(
        Scheduled(halving, lr=8.0), numbers(9, 1)
    )
    said = capfd.readouterr().err
    assert "max_steps changed from 3 to 4. Using the new value." in said
    assert 'checkpoint_every changed from ["1 epoch", "15 min"] to "3 steps". Using the new value.' in said
    assert 'max_time changed from None to "90 min". Using the new value.' in said
    assert "lr changed from 1.0 to 8.0. Using the new value." in said
    assert "seed changed from 1 to 2. Using the saved value." in said
    assert (column(tmp_path, "train", "lr"), checkpoint(tmp_path)["seed"]) == ([1.0], 1)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer, run: dt.Schedule(CosineAnnealingLR(optimizer, run.total_steps), every="step"),
        lambda optimizer, run: dt.Schedule(LambdaLR(optimizer, lambda n: np.cos(n / run.total_steps)), every="step"),
        lambda optimizer, run: dt.Schedule(MultiStepLR(optimizer, [1, 3]), every="epoch"),
        lambda optimizer, run: dt.Schedule(ReduceLROnPlateau(optimizer, patience=0), monitor="val_loss"),
    ],
    ids=["cosine", "numpy", "epochs", "plateau"],
)
def test_after_a_raised_limit_the_rates_are_those_of_the_longer_run(tmp_path, schedule):
    for name, epochs in (("longer", 5), ("raised", 3), ("raised", 5)):
        trainer(tmp_path / name, max_epochs=epochs).fit(Scheduled(schedule), numbers(2, 1), loader_of([1], 1))
    expected = column(tmp_path / "longer", "train", "lr")[3:]
    assert column(tmp_path / "raised", "train", "lr")[3:] == pytest.approx(expected)
    assert expected[0] < 1


def test_a_finished_run_loads_its_weights_and_trains_nothing(tmp_path, capfd):
    (run := trainer(tmp_path / "first", max_epochs=1)).fit(trained := Scalar(), numbers(4, 1), loader_of([3], 1))
    with pytest.raises(ValueError, match=r"already finished.*own run_dir"):
        run.fit(Scalar(), numbers(4, 1))
    shutil.copytree(tmp_path / "first", tmp_path / "copy", symlinks=True)
    before = contents(tmp_path)
    (run := trainer(tmp_path / "copy", max_epochs=1)).fit(model := Scalar(), numbers(4, 1))
    assert (model.seen, model.weight, run.metrics["val_loss"], run.finished) == ([], trained.weight, 3.0, True)
    assert "nothing is trained" in capfd.readouterr().err and contents(tmp_path) == before


def test_a_path_starts_a_new_folder_and_leaves_its_own_alone(tmp_path):
    def fit(name, epochs, **settings):
        run = trainer(tmp_path / name, max_epochs=epochs, callbacks=[dt.KeepBest("val_loss")], **settings)
        run.fit(Scored([1, 2, 3, 4]), numbers(1, 1), numbers(1, 1))

    fit("first", 2)
    before, start = contents(tmp_path / "first"), tmp_path / "first/checkpoints/last.pt"
    fit("second", 3, resume=start)
    fit("second", 4, resume=start)
    assert column(tmp_path / "second", "train", "step") == [3, 4]
    assert checkpoint(tmp_path / "second", "best.pt")["step"] == 3
    assert contents(tmp_path / "first") == before


def test_a_compiled_part_leaves_no_mark_on_the_keys(tmp_path):
    model = Net()
    model.net[0] = torch.compile(model.net[0], backend="eager")
    trainer(tmp_path, max_steps=1).fit(model, DataLoader(Points(8), 2))
    (plain := Net()).load_state_dict(checkpoint(tmp_path)["model"])
    trained = weights(model).clone()
    torch.nn.init.zeros_(model.net[0].weight)
    trainer(tmp_path).validate(model, DataLoader(Points(2), 2), checkpoint="last")
    assert torch.equal(weights(plain), trained) and torch.equal(weights(model), trained)


class Holding(dt.Callback):
    def __init__(self, state):
        self.state_dict = lambda: {"held": state}


def from_the_future(run_dir):
    path = (run_dir / "checkpoints/last.pt").resolve()
    torch.save(checkpoint(run_dir) | {"format": 5}, path)


class OtherOptimizer(Net):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": lambda: Net(width=5)}, r"another model.*net\.0\.weight has shape \(8, 4\), not \(5, 4\)"),
        ({"model": Scalar}, "another model.*it lacks weight"),
        ({"model": OtherOptimizer}, "was AdamW and is now SGD"),
        ({"prepare": from_the_future}, "format 5.*Upgrade"),
        ({"samples": 21}, "length of the dataset has changed from 20 to 21"),
        ({"callbacks": [Holding(Path("x"))]}, r"\['Holding'\]\['held'\] is a PosixPath.*weights_only"),
        ({"callbacks": [Holding([collections.deque()])]}, r"\['held'\]\[0\] is a deque"),
        ({"callbacks": [Holding(np.zeros(2))]}, "is a ndarray"),
        ({"resume": "never"}, "already contains a run"),
    ],
)
def test_a_refused_resume_leaves_the_folder_untouched(tmp_path, change, message):
    fit_until(3, tmp_path, Net(), DataLoader(Points(20), 2), max_epochs=1, log_every="1 step")
    settings = dict(change)
    settings.pop("prepare", lambda _: None)(tmp_path)
    model, loader, before = (
        settings.pop("model", Net)(),
        DataLoader(Points(settings.pop("samples", 20)), 2),
        contents(tmp_path),
    )
    with pytest.raises((ValueError, TypeError), match=message):
        trainer(tmp_path, max_epochs=1, **settings).fit(model, loader)
    assert contents(tmp_path) == before
