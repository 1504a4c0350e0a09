import copy
import gc
import json
import pickle
import subprocess
import sys
import weakref

import lightning as L
import pytest
import torch
import torchmetrics
from lightning_modules import FORMS, Data, Full, Plain, assert_same_weights, loader, make, variant
from torch import nn
from torch.optim import lr_scheduler
from toys import At, interrupt, numbers

import dtrainer as dt
from dtrainer.lightning import adapt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning:lightning")


def trainer_in(folder, **options):
    return dt.Trainer(folder, **{"device": "cpu", "progress": False, "max_epochs": 3, **options})


def real_trainer(**options):
    return make(L.Trainer, **options)


def test_a_modules_batch_weight_weighs_only_its_losses(tmp_path):
    class Tokens(L.LightningModule):
        def batch_weight(self, batch):
            return batch[0].sum()

        def validation_step(self, batch, batch_idx):
            self.log_dict({"val_loss": batch[1].mean(), "exact_match": batch[1].mean()})

    batches = [(torch.tensor([2]), torch.ones(1)), (torch.tensor([98]), torch.zeros(1))]
    assert trainer_in(tmp_path).validate(adapt(Tokens()), batches) == pytest.approx(
        {"val_loss": 0.02, "exact_match": 0.5}
    )


def rows(folder):
    found = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [{name: value for name, value in row.items() if name != "time" and name[:4] != "sys/"} for row in found]


@pytest.mark.parametrize(("samples", "accumulation"), [(22, 1), (24, 2)])
def test_weights_and_metrics_agree_with_lightning(tmp_path, samples, accumulation):
    ours, theirs = Full(), Full()
    real = real_trainer(accumulate_grad_batches=accumulation, gradient_clip_val=0.5)
    real.fit(theirs, loader(samples, 0), loader(10, 1))
    trainer = trainer_in(tmp_path, accumulate_grad_batches=accumulation, gradient_clip_norm=0.5, log_every="2 steps")
    trainer.fit(adapt(ours), loader(samples, 0), loader(10, 1))

    assert_same_weights(ours.state_dict(), theirs.state_dict())
    assert not torch.allclose(ours.scale, Full().scale)
    names = ["train_loss_epoch", "train_acc", "seen", "gap", "val_loss", "val_most", "val_acc", "val_f1", "val_error"]
    assert {name: trainer.metrics[name] for name in names} == pytest.approx(
        {name: real.callback_metrics[name].item() for name in names}, abs=1e-6
    )
    assert [(row["epoch"], row["seen"]) for row in rows(tmp_path) if "seen" in row] == [(n, samples) for n in (1, 2, 3)]


def test_an_object_logged_by_step_lasts_the_epoch_and_stays_out_of_validations(tmp_path):
    class Counting(Plain):
        def __init__(self):
            super().__init__()
            self.count = torchmetrics.SumMetric()

        def training_step(self, batch):
            self.count(len(batch[0]))
            self.log("in_batch", self.count)
            return super().training_step(batch)

        def validation_step(self, batch):
            self.count.update(len(batch[0]))
            self.log("in_validation", self.count)

        def on_train_epoch_end(self):
            self.log("in_epoch", self.count)

    trainer_in(tmp_path, log_every="2 steps", validate_every="3 steps").fit(
        adapt(Counting()), loader(16, 0), loader(5, 1)
    )
    found = {(name, value) for row in rows(tmp_path) for name, value in row.items() if "in_" in name[:3] or "/" in name}
    assert found == {("in_batch", 4), ("in_validation", 5), ("in_epoch", 16)}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_configure_optimizers_agrees_with_lightning(tmp_path, form):
    ours, theirs = (
        variant(configure_optimizers=lambda self: FORMS[form](Plain.configure_optimizers(self))) for _ in range(2)
    )
    real_trainer().fit(theirs, loader(16, 0), loader(4, 1))
    trainer_in(tmp_path).fit(adapt(ours), loader(16, 0), loader(4, 1))
    assert_same_weights(ours.state_dict(), theirs.state_dict())


def test_the_modules_own_scheduler_step_is_used(tmp_path):
    def lr_scheduler_step(self, scheduler, metric):
        assert scheduler is self.lr_schedulers()
        self.optimizers().param_groups[0]["lr"] *= 0.1

    module = variant(
        configure_optimizers=lambda self: FORMS["two lists"](Plain.configure_optimizers(self)),
        lr_scheduler_step=lr_scheduler_step,
    )
    trainer_in(tmp_path).fit(adapt(module), loader(4, 0))
    assert [row["lr"] for row in rows(tmp_path)] == pytest.approx([0.1, 0.01, 0.001])


def spy(calls):
    """A module with loaders of its own, which notes each hook with its indices, the counters and the stage."""

    def noting(name):
        def hook(self, *arguments, **named):
            indices = [each for each in (*arguments, *named.values()) if isinstance(each, int | str)]
            flags = ("training", "sanity_checking", "validating", "testing", "predicting")
            stage = [flag for flag in flags if getattr(self.trainer, flag)] if "batch" in name else None
            counters = None if name in ("on_train_end", "on_fit_end") else (self.current_epoch, self.global_step)
            calls.append((name, indices, stage, counters))

        return hook

    names = ["prepare_data", "setup", "configure_model", "teardown", "on_fit_start", "on_fit_end"]
    names += ["on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_test_model_eval"]
    for phase in ("train", "validation", "test", "predict"):
        names += [f"on_{phase}{scope}_{edge}" for scope in ("", "_epoch", "_batch") for edge in ("start", "end")]
    return variant(
        **{name: noting(name) for name in names},
        test_step=Plain.validation_step,
        predict_step=lambda self, batch: self(batch[0]),
        on_before_batch_transfer=lambda self, batch, index: [batch[0] + 1, batch[1]],
        on_after_batch_transfer=lambda self, batch, index: [2 * batch[0], batch[1]],
        train_dataloader=lambda self: loader(16, 0),
        val_dataloader=lambda self: [loader(8, 1)],
        test_dataloader=lambda self: loader(4, 2),
        predict_dataloader=lambda self: loader(4, 3),
    )


def test_hooks_come_in_lightnings_order_with_its_counters(tmp_path):
    calls, results = ([], []), []
    options = {"max_epochs": 2, "accumulate_grad_batches": 2}
    runs = [(real_trainer(**options), spy(calls[0])), (trainer_in(tmp_path, **options), adapt(spy(calls[1])))]
    for trainer, module in runs:
        trainer.fit(module)
        trainer.validate(module)
        trainer.test(module)
        results.append(trainer.predict(module))
    assert calls[1] == calls[0]
    torch.testing.assert_close(results[1], results[0], rtol=0, atol=1e-10)


def test_the_end_of_validation_comes_once_for_several_loaders(tmp_path):
    class Several(Plain):
        ends = 0

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.log("index", float(dataloader_idx))
            self.log(f"own_{dataloader_idx}", 5.0 + dataloader_idx, add_dataloader_idx=False)

        def on_validation_epoch_end(self):
            self.ends += 1
            self.log("ends", float(self.ends))

    metrics = trainer_in(tmp_path).validate(adapt(Several()), [loader(4, 0), loader(4, 1)])
    assert metrics == {"index/0": 0, "index/1": 1, "own_0/0": 5, "own_1/1": 6, "own_0": 5, "own_1": 6, "ends": 1}


def compute_after_three_loaders(run, adapt):
    class Several(Plain):
        def __init__(self):
            super().__init__()
            self.each = nn.ModuleList(torchmetrics.SumMetric() for _ in range(3))
            self.shared = torchmetrics.MetricCollection({"sum": torchmetrics.SumMetric()})
            self.computed = []

        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.each[dataloader_idx].update(len(batch[0]))
            self.shared.update(len(batch[0]))
            self.log("own", self.each[dataloader_idx])
            self.log_dict(self.shared)

        def on_validation_epoch_end(self):
            self.computed.append([each.compute().item() for each in (*self.each, self.shared["sum"])])

    module = Several()
    for _ in range(2):
        metrics = run.validate(adapt(module), [loader(4, 0), loader(9, 1), loader(6, 2)])
    return module.computed, metrics


def test_the_end_hook_computes_a_logged_metric_over_all_loaders(ranks, tmp_path):
    expected, _ = compute_after_three_loaders(real_trainer(), lambda module: module)
    assert expected == [[4, 9, 6, 19]] * 2
    for computed, metrics in ranks.run(lambda: compute_after_three_loaders(trainer_in(tmp_path), adapt)):
        assert computed == expected
        assert [metrics[f"sum/{index}"] for index in range(3)] == [4, 9, 6]


def fit_full(folder, interrupt_at=None):
    module = Full(dropout=0.3)
    trainer = trainer_in(
        folder,
        max_epochs=4,
        global_batch_size=8,
        log_every="2 steps",
        checkpoint_every="1 step",
        callbacks=[At(interrupt_at, interrupt)],
    )
    trainer.fit(adapt(module), datamodule=adapt(Data()))
    return module.state_dict()


def fit_full_in_two_launches(folder):
    with pytest.raises(InterruptedError):
        fit_full(folder, interrupt_at=9)
    return fit_full(folder)


def test_two_ranks_and_a_resume_give_the_same_numbers(tmp_path, two_ranks):
    alone = fit_full(tmp_path / "alone")
    assert_same_weights(fit_full_in_two_launches(tmp_path / "alone-resumed"), alone, atol=0)
    assert rows(tmp_path / "alone-resumed") == rows(tmp_path / "alone")

    pair = two_ranks.run(fit_full, tmp_path / "pair")[1]
    assert_same_weights(pair, alone)
    assert rows(tmp_path / "pair") == [pytest.approx(row, abs=1e-6) for row in rows(tmp_path / "alone")]
    assert_same_weights(two_ranks.run(fit_full_in_two_launches, tmp_path / "pair-resumed")[1], pair, atol=0)
    assert rows(tmp_path / "pair-resumed") == rows(tmp_path / "pair")


def test_a_plateau_keeps_its_cuts_when_a_longer_run_makes_the_schedules_anew(tmp_path):
    for folder, budgets in (("whole", [5]), ("extended", [3, 5])):
        for epochs in budgets:
            module = variant(
                configure_optimizers=lambda self: FORMS["a monitor outside"](Plain.configure_optimizers(self))
            )
            trainer_in(tmp_path / folder, max_epochs=epochs).fit(adapt(module), loader(4, 0), loader(4, 1))
        rates = [row["lr"] for row in rows(tmp_path / folder) if "lr" in row]
        assert rates == [0.1, 0.1, 0.05, 0.025, 0.0125]


def test_a_plateau_forgets_the_score_of_a_trial_also_when_it_is_replayed(tmp_path):
    class Improving(Plain):
        def validation_step(self, batch):
            self.log("val_loss", batch[0].mean() - 0.1 * self.current_epoch)

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}

    for epochs, limit in ((1, 1), (3, None), (5, None)):
        run = trainer_in(tmp_path, max_epochs=epochs, limit_val_batches=limit)
        run.fit(adapt(Improving()), loader(4, 0), numbers(12, 2))
    assert [row["lr"] for row in rows(tmp_path) if "lr" in row] == [0.1] * 5


def test_a_finished_fit_is_freed_without_the_garbage_collector(tmp_path):
    class Model(Plain):
        def save_hyperparameters(self):
            """Lightning's own keeps the module in a cycle of frames."""

        def configure_optimizers(self):
            return FORMS["every second epoch"](torch.optim.SGD(self.parameters(), 0.1))

    def use_and_drop(name):
        original = Model()
        trainer_in(tmp_path / name, max_epochs=1).fit(adapt(original), loader(4, 0), loader(4, 0))
        return weakref.ref(original)

    use_and_drop("first")  # The imports in a process's first fit keep their callers' frames in a cycle.
    gc.disable()
    try:
        assert use_and_drop("second")() is None
    finally:
        gc.enable()


class Shrinking(Plain):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert not outputs["loss"].requires_grad
        self.scale.data *= 0.9

    def on_train_end(self):
        self.everyone = self.all_gather(self.global_rank + 1).tolist()


def test_a_batch_hook_that_changes_weights_keeps_the_ranks_equal(tmp_path, two_ranks):
    def fit():
        module = Shrinking()
        trainer_in(tmp_path).fit(adapt(module), loader(12, 0))
        return module.state_dict(), module.everyone

    (first, everyone), (second, _) = two_ranks.run(fit)
    assert_same_weights(first, second, atol=0)
    assert everyone == [1, 2]


class Collecting(Shrinking):
    def on_train_epoch_start(self):
        self.rows = []

    def training_step(self, batch):
        self.rows.append(batch[0])
        self.log("seen", float(len(batch[0])), on_step=False, on_epoch=True, reduce_fx="sum")
        return super().training_step(batch)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert self.rows[-1] is batch[0]
        if self.global_step != getattr(self, "shrunk_at", 0):  # Once in each step, however many batches it has.
            self.shrunk_at = self.global_step
            self.scale.data *= 0.9


@pytest.mark.parametrize(
    ("step_samples", "options"),
    [(8, {}), (12, {}), (4, {}), (12, {"deterministic": True}), (12, {"parallel": dt.FSDP(wrap=[nn.Linear])})],
    ids=["even", "three batches", "one batch", "deterministic", "FSDP"],
)
def test_with_a_batch_hook_each_sample_counts_once(tmp_path, two_ranks, step_samples, options):
    def fit():
        module = Collecting()
        if "parallel" in options:  # FSDP's weights must not be changed like this.
            module.on_train_batch_end = lambda *_: None
        trainer_in(tmp_path, global_batch_size=step_samples, **options).fit(adapt(module), loader(19, 0))
        return sum(map(len, module.rows))

    assert sum(two_ranks.run(fit)) == 19
    assert [row["seen"] for row in rows(tmp_path) if "seen" in row] == [19] * 3
    oracle = Plain()
    optimizer = oracle.configure_optimizers()
    for batch in list(torch.utils.data.DataLoader(loader(19, 0).dataset, step_samples)) * 3:
        optimizer.zero_grad()
        oracle.training_step(batch).backward()
        optimizer.step()
        oracle.scale.data *= 1 if "parallel" in options else 0.9
    assert_same_weights(dt.load_weights(tmp_path), oracle.state_dict())


def test_checkpoints_keep_the_modules_own_keys(tmp_path):
    module = Plain(lr=0.05)
    trainer_in(tmp_path, callbacks=[dt.EMA(0.5)]).fit(adapt(module), loader(8, 0))
    saved = torch.load(tmp_path / "checkpoints/last.pt", weights_only=True)
    assert saved["model"].keys() == module.state_dict().keys()
    assert_same_weights(saved["callbacks"]["EMA"]["averages"], module.state_dict(), atol=0)
    assert saved["callbacks"]["LightningHooks"]["hparams"] == {"lr": 0.05, "dropout": 0.0}


def test_layers_built_in_setup_are_trained_and_resumed(tmp_path):
    class Late(Plain):
        def setup(self, stage):
            self.net[-1] = nn.Linear(8, self.trainer.datamodule.samples).double()

    data = Data()
    first, second = Late(), Late()
    trainer_in(tmp_path, max_epochs=1).fit(adapt(first), datamodule=adapt(data))
    trainer_in(tmp_path).validate(adapt(second), datamodule=adapt(data), checkpoint="last")
    assert_same_weights(second.state_dict(), first.state_dict(), atol=0)
    assert (data.stage, data.trainer) == ("validate", None)


def test_the_module_can_be_copied_in_a_hook_and_is_left_as_it_was(tmp_path):
    copies = []

    def on_train_start(self):
        copies.append(copy.deepcopy(self))
        pickle.dumps(self.trainer.datamodule)

    module = variant(on_train_start=on_train_start)
    attributes = set(vars(module))
    trainer_in(tmp_path).fit(adapt(module), datamodule=adapt(Data()))
    assert_same_weights(copies[0].state_dict(), Plain().state_dict(), atol=0)
    assert set(vars(module)) == attributes
    assert "val_loss" in real_trainer().validate(module, loader(4, 0), verbose=False)[0]


def test_should_stop_finishes_the_run(tmp_path):
    module = variant(on_validation_end=lambda self: setattr(self.trainer, "should_stop", self.current_epoch == 1))
    trainer = trainer_in(tmp_path, max_epochs=9)
    trainer.fit(adapt(module), loader(8, 0), loader(4, 1))
    assert (trainer.step, trainer.finished) == (4, True)


@pytest.mark.parametrize(
    "hook",
    [
        *("backward", "optimizer_step", "optimizer_zero_grad", "configure_callbacks", "configure_gradient_clipping"),
        *("on_before_zero_grad", "on_save_checkpoint", "on_load_checkpoint"),
        *("validation_epoch_end", "automatic_optimization"),
    ],
)
def test_an_unsupported_hook_is_refused_by_name(hook):
    module = variant(**{hook: False if hook == "automatic_optimization" else lambda self: None})
    with pytest.raises(ValueError, match=f"Variant uses what dtrainer does not support: {hook} "):
        adapt(module)


def test_other_objects_are_refused():
    with pytest.raises(TypeError, match="the class Plain; expected an instance"):
        adapt(Plain)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"on_fit_start": lambda self: self.trainer.fit_loop}, "self.trainer.fit_loop is Lightning's.*global_step"),
        ({"on_fit_start": lambda self: setattr(self.trainer, "max_epochs", 1)}, "max_epochs cannot be set"),
        ({"on_fit_start": lambda self: self.log("x", 1, reduce_fx=torch.median)}, "reduce_fx=.*median"),
        ({"on_fit_start": lambda self: self.log("x", 1, enable_graph=True)}, "enable_graph"),
        ({"on_train_batch_start": lambda self, batch, index: -1}, "returned -1"),
        ({"training_step": lambda self, batch: {"cost": 1}}, "a dict with cost; expected loss"),
        ({"configure_optimizers": lambda self: [Plain.configure_optimizers(self)] * 2}, "SGD, SGD; expected one"),
        ({"configure_optimizers": lambda self: {"optimizer": None, "scheduler": None}}, "keys optimizer, scheduler"),
        (
            {"configure_optimizers": lambda self: FORMS["a monitor outside"](Plain.configure_optimizers(self))},
            "monitors 'val_loss'.*train_loss",
        ),
    ],
)
def test_what_shows_only_in_a_run_is_refused_there(tmp_path, members, message):
    with pytest.raises((ValueError, TypeError), match=message):
        trainer_in(tmp_path).fit(adapt(variant(**members)), loader(4, 0))


def test_a_datamodules_state_is_refused_unless_it_is_empty(tmp_path):
    trainer_in(tmp_path / "a").fit(adapt(Plain()), datamodule=adapt(variant(Data, state_dict=lambda self: {})))
    with pytest.raises(ValueError, match="state_dict returns state"):
        trainer_in(tmp_path / "b").fit(adapt(Plain()), datamodule=adapt(variant(Data, state_dict=lambda self: {1: 2})))


@pytest.mark.slow
def test_the_command_line_adapts_a_module_of_the_older_package(tmp_path):
    (tmp_path / "older.py").write_text(
        """
import sys
import dtrainer.lightning
assert not {"lightning", "pytorch_lightning"} & set(sys.modules), "dtrainer imported Lightning"
import pytorch_lightning as pl, torch

class Model(pl.LightningModule):
    def __init__(self, lr: float = 1.0):
        super().__init__()
        self.save_hyperparameters()
        self.weight = torch.nn.Parameter(torch.zeros(()))
    def training_step(self, batch, batch_idx):
        return self.weight * batch.mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)

class Data(pl.LightningDataModule):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(3))
"""
    )
    options = "--model older.Model --model.lr 0.5 --data older.Data --trainer.max_epochs 1 --trainer.run_dir run"
    command = [sys.executable, "-m", "dtrainer.launch", *options.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert torch.load(tmp_path / "run/checkpoints/last.pt", weights_only=True)["model"] == {"weight": -1.5}


def test_a_checkpoint_is_read_straight_into_the_weights(tmp_path, monkeypatch):
    """So that evaluating it needs no second copy of them in memory."""
    dt.Trainer(tmp_path, max_steps=1, progress=False, device="cpu").fit(adapt(trained := Plain()), loader(8, 0))
    model, load, addresses = Plain(), nn.Module.load_state_dict, []

    def recording(module, state, *arguments):
        addresses.append(state["scale"].data_ptr())
        return load(module, state, *arguments)

    monkeypatch.setattr(nn.Module, "load_state_dict", recording)
    dt.Trainer(tmp_path, progress=False, device="cpu").validate(adapt(model), loader(8, 1), checkpoint="last")
    assert addresses == [model.scale.data_ptr()] and model.scale == trained.scale != 1
