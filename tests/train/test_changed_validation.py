"""Scores from other validation data are not compared with the new ones."""

import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, Subset
from toys import Scalar, checkpoint, column, fit_until, loader_of, numbers, trainer

import dtrainer as dt

NOTICE = "Earlier scores are not comparable"


class Improving(Scalar):
    """The score is the mean of the data, less a little for each step."""

    def validation_step(self, batch):
        self.log("val_loss", batch[0].mean() - 0.01 * self.trainer.step)


class Worsening(Scalar):
    def validation_step(self, batch):
        self.log("val_loss", float(self.trainer.step))


class WithPlateau(Improving):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return optimizer, dt.Schedule(ReduceLROnPlateau(optimizer, factor=0.5, patience=0), monitor="val_loss")


def fit(run_dir, max_steps, val=None, monitor="val_loss", model=None, **settings):
    callbacks = [dt.KeepBest(monitor), dt.EarlyStopping(monitor, patience=2)]
    settings = {"validate_every": "2 steps", "log_every": "2 steps", "keep_checkpoints": 1, **settings}
    run = trainer(run_dir, max_steps=max_steps, callbacks=callbacks, **settings)
    run.fit(model or Improving(), numbers(60, 1), val or numbers(12, 2))
    return run.step, callbacks[0].best_step


def saved(run_dir):
    return sorted(int(path.stem[5:]) for path in run_dir.glob("checkpoints/step-*.pt"))


def test_the_score_of_a_trial_does_not_stop_the_real_job(ranks, tmp_path):
    def trial_and_job():
        fit(tmp_path, 2, limit_val_batches=1)
        return fit(tmp_path, 12)

    assert ranks.run(trial_and_job) == [(12, 12)] * ranks.size
    assert checkpoint(tmp_path, "best.pt")["step"] == 12
    assert saved(tmp_path) == [2, 12]


@pytest.mark.parametrize(
    ("first", "second", "said"),
    [
        ({"limit_val_batches": 1}, {}, "the first batch (batch size 2) of a dataset of 12 to a dataset of 12."),
        ({"val": numbers(4, 2)}, {}, "from a dataset of 4 to a dataset of 12."),
        ({"val": numbers(12, 2, sampler=range(2))}, {}, "from 2 samples of a dataset of 12 to a dataset of 12."),
        ({"limit_val_batches": 2}, {"limit_val_batches": 2, "val": numbers(12, 4)}, "2 batches (batch size 4)"),
        ({"val": loader_of(range(-12, 0), 2)}, {}, "has other contents than before."),
    ],
)
def test_other_data_is_said_once(tmp_path, capfd, first, second, said):
    fit(tmp_path, 2, **first)
    assert [fit(tmp_path, steps, **second) for steps in (8, 10)] == [(8, 8), (10, 10)]
    printed = capfd.readouterr().err
    assert said in printed and printed.count(NOTICE) == 1


@pytest.mark.parametrize(
    "same",
    [{"val": numbers(12, 5)}, {"limit_val_batches": 6}, {"limit_val_batches": 1.0}, {"validate_every": "1 step"}],
)
def test_scores_stay_if_the_same_samples_are_used(tmp_path, capfd, same):
    fit(tmp_path, 2, model=Worsening())
    step, best_step = fit(tmp_path, 12, model=Worsening(), **same)
    assert step <= 6 and best_step == 2 and NOTICE not in capfd.readouterr().err


def test_launches_without_a_validation_do_not_hide_the_change(tmp_path):
    fit(tmp_path, 2, limit_val_batches=1)
    callbacks = [dt.KeepBest("val_loss"), dt.EarlyStopping("val_loss", patience=2)]
    settings = {"max_steps": 12, "validate_every": "2 steps", "callbacks": callbacks}
    fit_until(3, tmp_path, Improving(), numbers(60, 1), numbers(12, 2), **settings)
    assert fit(tmp_path, 12) == (12, 12)


def test_a_checkpoint_that_records_only_its_limit(tmp_path):
    fit(tmp_path, 2, limit_val_batches=1)
    contents = checkpoint(tmp_path)
    del contents["clock"]["validation_setup"]
    torch.save(contents, tmp_path / "checkpoints/step-00000002.pt")
    assert fit(tmp_path, 12) == (12, 12)


@pytest.mark.parametrize(("monitor", "best_step"), [("val_loss/same", 2), ("val_loss/other", 4), ("train_loss", 2)])
def test_only_the_metrics_of_the_changed_loader_start_afresh(tmp_path, monitor, best_step):
    class Worsening(Scalar):
        def training_step(self, batch):
            return self.weight * 0 + self.trainer.step

        def validation_step(self, batch):
            self.log("val_loss", float(self.trainer.step))

    for steps, other in ((2, numbers(2, 2)), (4, numbers(6, 2))):
        result = fit(tmp_path, steps, {"same": loader_of([1], 1), "other": other}, monitor, Worsening())
    assert result == (4, best_step)


def test_a_plateau_schedule_starts_afresh_also_when_it_is_replayed(tmp_path):
    fit(tmp_path, 2, model=WithPlateau(), limit_val_batches=1)
    for steps in (6, 10):
        fit(tmp_path, steps, model=WithPlateau())
    assert column(tmp_path, "train", "lr") == [0.1] * 5


def part(values, indices):
    return DataLoader(Subset(loader_of(values, 1).dataset, indices), 2)


@pytest.mark.parametrize(
    ("values", "indices", "best_step"),
    [(range(9), [3, 2, 1], 2), ([7, 1, 2, 3, 7], [1, 2, 3], 2), (range(9), [1, 2, 4], 4), (range(1, 10), [1, 2, 3], 4)],
)
def test_only_the_rows_of_a_subset_count_and_all_ranks_agree(two_ranks, tmp_path, values, indices, best_step):
    def launches():
        fit(tmp_path, 2, part(range(9), [1, 2, 3]), model=Worsening())
        return fit(tmp_path, 4, part(values, indices), model=Worsening())

    assert two_ranks.run(launches) == [(4, best_step)] * 2


def test_a_cache_is_not_taken_for_other_data(tmp_path):
    class Caching:
        def __init__(self):
            self.cache = [0.0] * 4

        def __len__(self):
            return 4

        def __getitem__(self, index):
            self.cache[index] = index + 1.0
            return [self.cache[index]]

    used = Caching()
    for steps, dataset in ((2, used), (3, used), (4, Caching())):
        assert fit(tmp_path, steps, DataLoader(dataset, 2), model=Worsening()) == (steps, 2)
