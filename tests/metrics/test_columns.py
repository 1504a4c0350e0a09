"""`grad_norm`, the groups' rates, a column for each class, metrics for each epoch, and collected outputs."""

import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader
from toys import Flow, Net, Points, Scalar, column, fit_until, loader_of, numbers, rows, trainer

import dtrainer as dt


@pytest.mark.parametrize("parallel", [dt.DDP, dt.FSDP])
def test_grad_norm_is_the_mean_of_the_steps_norms_before_clipping(ranks, tmp_path, parallel):
    settings = {"max_epochs": 1, "global_batch_size": 6, "log_every": "2 steps", "gradient_clip_norm": 0.01}
    ranks.run(lambda: trainer(tmp_path, parallel=parallel(), **settings).fit(Net(), DataLoader(Points(18), 2)))
    model, norms = Net(), []
    optimizer, schedule = model.configure_optimizers()
    for batch in DataLoader(Points(18), 6):
        optimizer.zero_grad()
        model.loss(batch).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.01).item())
        optimizer.step()
        schedule.scheduler.step()
    assert column(tmp_path, "train", "grad_norm") == pytest.approx([sum(norms[:2]) / 2, norms[2]], abs=1e-10)


class Grouped(Net):
    def configure_optimizers(self):
        first = torch.optim.SGD([{"params": self.net[0].weight}, {"params": self.net[0].bias, "lr": 0.5}], 0.25)
        second = torch.optim.SGD(self.net[3].parameters(), 0.125)
        return first, second, dt.Schedule(torch.optim.lr_scheduler.ExponentialLR(first, 0.5), every="step")


def test_each_group_has_its_rate_and_the_released_columns_stay(tmp_path):
    fit_until(2, tmp_path, Grouped(), DataLoader(Points(18), 2), max_steps=5)
    trainer(tmp_path, max_steps=2).fit(Grouped(), DataLoader(Points(18), 2))  # It only writes the row of step 2.
    rates = {name: value for name, value in rows(tmp_path)[0].items() if name.startswith("lr")}
    assert rates == {"lr": 0.125, "lr/1": 0.125, "lr/0/0": 0.125, "lr/0/1": 0.25}


def test_a_name_that_the_user_logs_wins_also_in_later_rows_and_launches(two_ranks, tmp_path):
    class Own(Grouped):
        def training_step(self, batch, batch_idx):
            if batch_idx == 1:
                self.log_dict({"grad_norm": 7, "lr/0/1": 8}, reduce="max")
            return self.loss(batch)

    for max_steps in (2, 3):
        two_ranks.run(
            lambda last: trainer(tmp_path, max_steps=last, log_every="1 step").fit(Own(), DataLoader(Points(18), 2)),
            max_steps,
        )
    assert [(row.get("grad_norm"), row.get("lr/0/1")) for row in rows(tmp_path)] == [(7, 8), (None, None), (None, None)]


class Classes(Scalar):
    def __init__(self, metric):
        super().__init__()
        self.metric = metric

    def validation_step(self, batch):
        self.metric.update(batch[0].long() // 3, batch[0].long() % 3)
        self.log("recall", self.metric)


def test_a_metric_with_a_value_for_each_class(ranks, tmp_path):
    def validate(metric):
        return trainer(tmp_path).validate(Classes(metric), loader_of([0, 0, 0, 3, 4, 1, 2], 2))

    expected = {"recall_0": 0.75, "recall_1": 0.5, "recall_2": 0.0}
    assert ranks.run(lambda: validate(torchmetrics.Recall("multiclass", num_classes=3, average=None)))[-1] == expected
    with pytest.raises(ValueError, match=r"shape \(3, 3\); expected one number, or one for each"):
        validate(torchmetrics.ConfusionMatrix("multiclass", num_classes=3))


class PerEpoch(Scalar):
    def __init__(self):
        super().__init__()
        self.total = torchmetrics.SumMetric()

    def training_step(self, batch):
        self.total.update(batch[0])
        self.log("mean", batch[0].mean() * self.trainer.epoch, on_epoch=True)
        self.log_dict({"total": self.total}, on_epoch=True)
        return self.weight * batch[0].mean()

    def validation_step(self, batch):
        self.total.update(1000)
        self.log("val_total", self.total, on_epoch=True)


@pytest.mark.parametrize(("before", "after"), [(1, 1), (3, 2), (2, 3)])
def test_a_metric_for_each_epoch_survives_validations_and_a_resume(pools, tmp_path, before, after):
    settings = {"max_epochs": 2, "global_batch_size": 6, "log_every": "1 step", "validate_every": "1 step"}
    data = numbers(17, 2, shuffle=True), numbers(1, 1)
    pools[before].run(
        lambda: fit_until(5, tmp_path, PerEpoch(), *data, callbacks=[dt.KeepBest("mean", "min")], **settings) and None
    )
    pools[after].run(
        lambda: trainer(tmp_path, callbacks=[dt.KeepBest("mean", "min")], **settings).fit(PerEpoch(), *data)
    )
    found = {row["step"]: (row["mean"], row["total"]) for row in rows(tmp_path, "train") if "mean" in row}
    assert found == {3: (pytest.approx(8), 136), 6: (pytest.approx(16), 136)}
    assert set(column(tmp_path, "val", "val_total")) == {1000}


def test_a_run_that_finishes_inside_an_epoch_reports_it_so_far_and_can_go_on(tmp_path):
    for max_steps in (2, 4):
        trainer(tmp_path, max_steps=max_steps).fit(PerEpoch(), numbers(4, 1))
    assert [(row["mean"], row["total"]) for row in rows(tmp_path)] == [(0.5, 1), (1.5, 6)]


def test_an_early_stop_after_the_steps_row_still_reports_the_epoch(two_ranks, tmp_path):
    settings = {"max_epochs": 1, "log_every": "1 step", "validate_every": "1 step"}
    stop = dt.EarlyStopping("val_total", patience=1, mode="min")
    two_ranks.run(lambda: trainer(tmp_path, callbacks=[stop], **settings).fit(PerEpoch(), numbers(9, 1), numbers(1, 1)))
    assert rows(tmp_path)[-1] == {"step": 2, "epoch": 1, "phase": "train", "mean": 1.5, "total": 6}


def test_a_grad_norm_from_on_epoch_end_wins_too(tmp_path):
    own = dt.Callback()
    own.on_epoch_end = lambda trainer: trainer.model.log("grad_norm", -1)
    for epochs in (2, 3):
        trainer(tmp_path, max_epochs=epochs, callbacks=[own]).fit(Scalar(), numbers(3, 3))
    assert [row.get("grad_norm") for row in rows(tmp_path)] == [1, -1, None, -1, None, -1]


@pytest.mark.parametrize(("name", "match"), [("mean", "Use two names"), ("other", "Use two objects")])
def test_one_name_or_object_is_not_both_for_each_row_and_for_each_epoch(tmp_path, name, match):
    class Both(PerEpoch):
        def training_step(self, batch):
            self.log(name, 1.0 if name == "mean" else self.total)
            return super().training_step(batch)

    with pytest.raises(ValueError, match=match):
        trainer(tmp_path, max_epochs=1).fit(Both(), numbers(4, 1))


class Collects(Scalar):
    def validation_step(self, batch):
        return None if 2 in batch[0] else {"values": batch[0] + 0 * self.weight}

    test_step = validation_step

    def on_validation_end(self, outputs):
        self.validated.append(torch.cat([each["values"] for each in outputs]).tolist())
        self.log("median", torch.tensor(self.validated[-1]).median())


@pytest.mark.parametrize("needs_all_ranks", [False, True])
def test_every_rank_gets_each_output_once_in_the_loaders_order(ranks, tmp_path, needs_all_ranks):
    def fit():
        (model := Collects()).needs_all_ranks = needs_all_ranks
        run = trainer(tmp_path, max_steps=1)
        run.fit(model, numbers(6, 1), [numbers(9, 2), dt.Stream(Flow([5]), sharded=False)])
        return model.validated, run.test(model, numbers(2, 1))

    in_sanity_check, in_validation = [[0, 1], [5]], [[0, 1, 4, 5, 6, 7, 8], [5]]
    assert ranks.run(fit) == [([*in_sanity_check, *in_validation, [0, 1]], {"median": 0})] * ranks.size
    assert rows(tmp_path, "val")[0] == {"step": 1, "epoch": 1, "phase": "val", "median/0": 5, "median/1": 5}
