"""torchmetrics objects give, on any ranks, what one process gets from all the samples."""

import pytest
import torch
import torchmetrics as tm
from torch.utils.data import DataLoader, TensorDataset
from toys import Scalar, column, fit_until, loader_of, numbers, trainer

import dtrainer as dt

GENERATOR = torch.Generator().manual_seed(0)
SCORES, LABELS = torch.randn(41, 3, generator=GENERATOR).softmax(1), torch.randint(3, (41,), generator=GENERATOR)
CLASSES = {"task": "multiclass", "num_classes": 3}


def loader(count, batch_size=4):
    return DataLoader(TensorDataset(SCORES[:count], LABELS[:count]), batch_size)


class Measured(Scalar):
    def __init__(self):
        super().__init__()
        self.auroc, self.pearson = tm.AUROC(**CLASSES), tm.PearsonCorrCoef()
        self.classes = tm.ClasswiseWrapper(tm.Recall(average=None, **CLASSES))
        members = {"acc": tm.Accuracy(**CLASSES), "f1": tm.F1Score(average="macro", **CLASSES)}
        self.collection = tm.MetricCollection(members, prefix="all_")

    def validation_step(self, batch):
        for metric in (self.auroc, self.classes, self.collection):
            metric.update(*batch)
        self.pearson(batch[0][:, 0], batch[0][:, 1])
        self.log_dict({"auroc": self.auroc, "auroc_again": self.auroc, "pearson": self.pearson})
        self.log_dict(self.classes)
        self.log_dict(self.collection)

    def training_step(self, batch):
        self.validation_step(batch)
        return self.weight * 1


def oracle(start, stop):
    model = Measured()
    model.validation_step((SCORES[start:stop], LABELS[start:stop]))
    results = {"auroc": model.auroc.compute(), "auroc_again": model.auroc.compute(), "pearson": model.pearson.compute()}
    return {
        name: float(value) for name, value in (results | model.classes.compute() | model.collection.compute()).items()
    }


def test_uneven_and_idle_ranks_over_several_loaders(ranks, tmp_path):
    results = ranks.run(lambda: trainer(tmp_path).validate(Measured(), [loader(39), loader(7, 8)]))
    expected = {f"{name}/{index}": v for index, count in enumerate([39, 7]) for name, v in oracle(0, count).items()}
    assert results == [pytest.approx(expected, abs=1e-6)] * ranks.size


def test_fillers_update_no_metric(pools, tmp_path):
    class Together(Measured):
        needs_all_ranks = True

    (result, *_) = pools[3].run(lambda: trainer(tmp_path).validate(Together(), loader(14)))
    assert result == pytest.approx(oracle(0, 14), abs=1e-6)


@pytest.mark.parametrize("sizes", [(2, 2, 2), (3, 1, 2)], ids=str)
def test_training_metrics_cross_validations_and_resumes(pools, tmp_path, sizes):
    settings = {"max_epochs": 1, "global_batch_size": 6, "log_every": "4 steps", "validate_every": "3 steps"}
    loaders = loader(40, 2), loader(11)
    for step, size in zip((1, 2), sizes, strict=False):
        pools[size].run(lambda step: fit_until(step, tmp_path, Measured(), *loaders, **settings) and None, step)
    pools[sizes[2]].run(lambda: trainer(tmp_path, **settings).fit(Measured(), *loaders))
    for name in oracle(0, 24):
        assert column(tmp_path, "train", name) == pytest.approx([oracle(0, 24)[name], oracle(24, 40)[name]], abs=1e-6)
        assert column(tmp_path, "val", name) == pytest.approx([oracle(0, 11)[name]] * 3, abs=1e-6)


def test_the_sanity_check_leaves_no_state_even_in_a_metric_that_is_not_logged(tmp_path):
    class Unlogged(Measured):
        def validation_step(self, batch):
            self.auroc.update(*batch)

    trainer(tmp_path, max_epochs=0).fit(model := Unlogged(), val_dataloaders=loader(9))
    assert (model.auroc.update_count, model.auroc.preds) == (0, [])


class Extremes(Scalar):
    def __init__(self):
        super().__init__()
        self.train_mean, self.val_mean = tm.MinMaxMetric(tm.MeanMetric()), tm.MinMaxMetric(tm.MeanMetric())

    def training_step(self, batch):
        self.train_mean.update(batch[0])
        self.log("train", self.train_mean)
        return self.weight * 1

    def validation_step(self, batch):
        self.val_mean.update(99.0 if self.trainer.sanity_checking else [9.0, 7.0, 8.0][self.trainer.step // 2 - 1])
        self.log("val", self.val_mean)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (2, 2, 2), (3, 3, 3), (3, 1, 2)], ids=str)
def test_the_extremes_of_a_min_max_metric_survive_resumes(pools, tmp_path, sizes):
    settings = {"max_epochs": 1, "global_batch_size": 3, "log_every": "2 steps", "validate_every": "2 steps"}
    # The first step's mean is that of no row, so it must not count, although the monitor is looked for after it.
    settings["callbacks"] = [dt.KeepBest("train_raw", "min")]
    loaders = loader_of([value for value in (10, 8, 7, 7, 8, 8) for _ in range(3)], 1), numbers(3, 1)
    for step, size in zip((3, 5), sizes, strict=False):
        pools[size].run(lambda step: fit_until(step, tmp_path, Extremes(), *loaders, **settings) and None, step)
    pools[sizes[2]].run(lambda: trainer(tmp_path, **settings).fit(Extremes(), *loaders))
    for phase in ("train", "val"):
        assert column(tmp_path, phase, f"{phase}_max") == [9, 9, 9]
        assert column(tmp_path, phase, f"{phase}_min") == [9, 7, 7]


@pytest.mark.parametrize("first_logged_step", [0, 4])
def test_a_running_metric_keeps_its_window_across_a_validation_and_a_resume(ranks, tmp_path, first_logged_step):
    class Windowed(Scalar):
        def __init__(self):
            super().__init__()
            self.last_three = tm.wrappers.Running(tm.SumMetric(), window=3)

        def training_step(self, batch):
            self.last_three.update(batch[0])
            if self.trainer.step >= first_logged_step:
                self.log("last_three", self.last_three)
            return self.weight * 1

    def fit(size):
        settings, loaders = {"max_epochs": 1, "validate_every": "2 steps"}, (numbers(5 * size, 1), numbers(1, 1))
        fit_until(4, tmp_path, Windowed(), *loaders, **settings)
        trainer(tmp_path, **settings).fit(Windowed(), *loaders)

    ranks.run(fit, ranks.size)
    assert column(tmp_path, "train", "last_three") == [sum(range(2 * ranks.size, 5 * ranks.size))]


def test_a_metric_that_no_rank_has_updated_has_its_empty_result(two_ranks, tmp_path):
    class Idle(Scalar):
        def __init__(self):
            super().__init__()
            self.metrics = torch.nn.ModuleDict({"sum": tm.SumMetric(), "pearson": tm.PearsonCorrCoef()})

        def validation_step(self, batch):
            self.log_dict(dict(self.metrics))

    two_ranks.run(lambda: trainer(tmp_path).validate(Idle(), numbers(4, 1)))
    assert (column(tmp_path, "val", "sum"), column(tmp_path, "val", "pearson")) == ([0], [None])


def test_a_resume_uses_a_metrics_new_settings(tmp_path):
    class Thresholded(Scalar):
        def __init__(self, threshold):
            super().__init__()
            self.accuracy = tm.Accuracy("binary", threshold=threshold)

        def training_step(self, batch):
            self.accuracy.update(torch.tensor([0.6]), torch.tensor([1]))
            self.log("accuracy", self.accuracy)
            return self.weight * 1

    fit_until(1, tmp_path, Thresholded(0.5), numbers(4, 1), max_epochs=1)
    trainer(tmp_path, max_epochs=1).fit(Thresholded(0.7), numbers(4, 1))
    assert column(tmp_path, "train", "accuracy") == [0.25]


def test_unlogged_states_that_cannot_be_merged_refuse_fewer_ranks(two_ranks, tmp_path):
    class Correlated(Scalar):
        def __init__(self):
            super().__init__()
            self.pearson = tm.PearsonCorrCoef()

        def training_step(self, batch):
            self.pearson.update(batch[0].float(), batch[0].float().square())
            return self.weight * 1

    def resume():
        trainer(tmp_path, max_epochs=1, global_batch_size=4).fit(model := Correlated(), numbers(8, 2))
        return float(model.pearson.compute())

    two_ranks.run(
        lambda: fit_until(1, tmp_path, Correlated(), numbers(8, 2), max_epochs=1, global_batch_size=4) and None
    )
    with pytest.raises(ValueError, match="states of the metric pearson from more ranks"):
        resume()
    values = torch.cat([batch[0] for batch in numbers(8, 2)]).float()
    expected = torch.corrcoef(torch.stack([values, values.square()]))[0, 1].item()
    assert two_ranks.run(resume) == pytest.approx([expected] * 2, abs=1e-5)
