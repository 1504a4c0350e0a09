"""`dtrainer.lightning.Trainer` in one process, with Lightning's own trainer as the oracle."""

import copy
import csv
import inspect
import pickle
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import callbacks as C
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import CombinedLoader
from lightning_modules import FORMS, Data, Full, Gan, Plain, assert_same_weights, loader, make, variant
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, random_split

from dtrainer.lightning import Trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
BOTH = (L.Trainer, Trainer)
HOOKS = [name for name in vars(L.Callback) if name.startswith("on_") or name in ("setup", "teardown")]


def fit_both(make_module, data=None, tmp_path=None, options=dict, **fixed):
    """Train with each trainer, compare the weights, and return the two trainers."""
    trainers = []
    for kind in BOTH:
        L.seed_everything(0, verbose=False)
        trainers.append(make(kind, tmp_path and tmp_path / kind.__module__, **options(), **fixed))
        trainers[-1].fit(make_module(), *(data() if data else (loader(16, 0), loader(6, 1))))
    theirs, ours = (each.lightning_module.state_dict() for each in trainers)
    assert_same_weights(ours, theirs)
    assert (trainers[1].global_step, trainers[1].current_epoch) == (trainers[0].global_step, trainers[0].current_epoch)
    return trainers


def numbers(values):
    return {name: float(value) for name, value in values.items()}


class Spy(L.Callback):
    """Notes each hook with its indices, the counters and the names that it can see."""

    def __init__(self):
        self.calls = []
        for name in HOOKS:
            setattr(self, name, lambda trainer, module, *rest, name=name, **named: self.note(name, trainer, rest))

    def note(self, name, trainer, arguments):
        indices = [each for each in arguments if isinstance(each, int)]
        state = trainer.state.fn, trainer.state.stage, trainer.current_epoch, trainer.global_step
        shown = numbers(trainer.callback_metrics) if name.endswith(("epoch_end", "train_batch_end")) else {}
        self.calls.append((name, indices, state, {key: round(value, 5) for key, value in shown.items()}))


class Complete(Full):
    test_step = Full.validation_step

    def predict_step(self, batch):
        return self(batch[0])

    def on_train_epoch_end(self):
        self.log("gap", self.trainer.callback_metrics["train_loss"] - 1)

    def on_validation_epoch_end(self):
        self.log("val_error", 1 - self.val_scores["acc"].compute(), prog_bar=True)


SETTINGS = {
    "epochs": ({}, {"monitor": "val_loss", "save_top_k": 2, "save_last": True, "filename": "{epoch}-{val_loss:.3f}"}),
    "early stop": (
        {"max_epochs": 30, "min_epochs": 4, "gradient_clip_val": 0.3},
        {"monitor": "val_acc", "mode": "max"},
    ),
    "accumulation": ({"accumulate_grad_batches": 2, "val_check_interval": 0.67}, {"monitor": "val_loss"}),
    "max_steps": ({"max_steps": 9, "check_val_every_n_epoch": None, "val_check_interval": 4}, {"save_top_k": -1}),
    "in steps": ({"check_val_every_n_epoch": 2, "limit_val_batches": 1}, {"every_n_train_steps": 5, "save_top_k": -1}),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_one_script_gives_the_same_weights_files_logs_and_hooks(tmp_path, name):
    def script(kind, folder):
        settings, saving = SETTINGS[name]
        spy, stopping = Spy(), C.EarlyStopping("val_loss", patience=2, min_delta=0.05)
        callbacks = [C.ModelCheckpoint(**saving), stopping, C.LearningRateMonitor(), spy]
        trainer = make(kind, folder, callbacks=callbacks, logger=CSVLogger(folder), log_every_n_steps=2, **settings)
        trainer.fit(module := Complete(), loader(24, 0), loader(10, 1))
        last = copy.deepcopy(module.state_dict())
        results = trainer.test(dataloaders=loader(6, 2), verbose=False) + trainer.validate(module, loader(5, 3))
        predictions = trainer.predict(module, loader(6, 4))
        with open(folder / "lightning_logs/version_0/metrics.csv") as file:
            rows = [numbers({key: each for key, each in row.items() if each}) for row in csv.DictReader(file)]
        files = sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))
        return last, module.state_dict(), predictions, results + rows, files, spy.calls

    theirs, ours = (script(kind, tmp_path / kind.__module__) for kind in BOTH)
    torch.testing.assert_close(ours[:3], theirs[:3], rtol=0, atol=1e-10)
    assert ours[3] == [pytest.approx(row, abs=1e-6) for row in theirs[3]]
    assert ours[4] == theirs[4] and any(".ckpt" in path for path in ours[4])

    def without_saves(calls):  # ModelCheckpoint comes after a validation of its step, and not before.
        return [call for call in calls if call[0] != "on_save_checkpoint" or name != "in steps"]

    assert without_saves(ours[5]) == without_saves(theirs[5])


def test_float32_weights_are_equal_to_the_bit():
    def floats(samples, seed):
        return DataLoader([(x.float(), y) for x, y in loader(samples, seed).dataset], 4)

    theirs, ours = fit_both(
        lambda: Full().float(), lambda: (floats(22, 0), floats(6, 1)), precision=32, gradient_clip_val=0.5
    )
    assert_same_weights(ours.lightning_module.state_dict(), theirs.lightning_module.state_dict(), atol=0)
    assert numbers(ours.callback_metrics) == pytest.approx(numbers(theirs.callback_metrics), abs=1e-6)
    assert numbers(ours.logged_metrics) == pytest.approx(numbers(theirs.logged_metrics), abs=1e-6)
    assert ours.progress_bar_metrics == pytest.approx(theirs.progress_bar_metrics, abs=1e-6)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_half_precision(precision):
    floats = lambda: (DataLoader([(x.float(), y) for x, y in loader(16, 0).dataset], 4),)  # noqa: E731
    fit_both(lambda: Plain().float(), floats, precision=precision)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_configure_optimizers(form):
    fit_both(lambda: variant(configure_optimizers=lambda self: FORMS[form](Plain.configure_optimizers(self))))


def warm_up(self, epoch, batch_idx, optimizer, closure):
    optimizer.step(closure=closure)
    optimizer.param_groups[0]["lr"] = 0.01 * (self.trainer.global_step + batch_idx + epoch + 1)


def halve_gradients(self):
    self.scale.grad *= 0.5


OVERRIDES = {
    "backward": {"backward": lambda self, loss: (2 * loss).backward()},
    "optimizer_step": {"optimizer_step": warm_up},
    "optimizer_zero_grad": {"optimizer_zero_grad": lambda self, epoch, index, optimizer: self.net.zero_grad()},
    "on_after_backward": {"on_after_backward": halve_gradients},
    "clipping": {
        "configure_gradient_clipping": lambda self, optimizer, **_: self.clip_gradients(optimizer, 0.1, "value")
    },
    "a closure": {"configure_optimizers": lambda self: torch.optim.LBFGS(self.parameters(), 0.1, max_iter=3)},
    "no optimizer": {"configure_optimizers": lambda self: None},
    "skipping": {"training_step": lambda self, batch, index: None if index == 1 else Plain.training_step(self, batch)},
    "transfer": {
        "on_before_batch_transfer": lambda self, batch, index: {"x": batch[0] + 1, "y": batch[1]},
        "transfer_batch_to_device": lambda self, batch, device, index: (batch["x"].to(device), batch["y"]),
        "on_after_batch_transfer": lambda self, batch, index: (2 * batch[0], batch[1]),
    },
    "own callbacks": {"configure_callbacks": lambda self: C.EarlyStopping("val_loss", patience=0, min_delta=9)},
    "should_stop": {"on_train_batch_end": lambda self, *_: setattr(self.trainer, "should_stop", self.global_step > 2)},
}


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("name", OVERRIDES)
def test_hooks_that_change_the_training(name, accumulation):
    theirs, ours = fit_both(lambda: variant(**OVERRIDES[name]), accumulate_grad_batches=accumulation)
    assert numbers(ours.callback_metrics) == pytest.approx(numbers(theirs.callback_metrics))


@pytest.mark.parametrize("limit", [{}, {"max_steps": 10}])
def test_manual_optimization(limit):
    spies = []
    _, ours = fit_both(Gan, options=lambda: {"callbacks": [spies.append(Spy()) or spies[-1]]}, **limit)
    assert spies[1].calls == spies[0].calls and ours.global_step == limit.get("max_steps", 24)


class Transforming(Data):
    def setup(self, stage):
        self.parts = random_split(loader(24, 0).dataset, [16, 8])

    def train_dataloader(self):
        return DataLoader(self.parts[0], 4 + 4 * (self.trainer.current_epoch > 0))

    def val_dataloader(self):
        return DataLoader(self.parts[1], 4)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * (2 if self.trainer.training else 3), batch[1]


@pytest.mark.parametrize("every", [0, 1, 2])
def test_a_datamodule_makes_lightnings_split_and_is_reloaded(every):
    def setup(self, stage):
        self.net[-1] = nn.Linear(8, 3)
        self.planned = self.trainer.estimated_stepping_batches

    trainers = fit_both(
        lambda: variant(setup=setup), lambda: (Transforming(),), reload_dataloaders_every_n_epochs=every
    )
    assert (trainers[1].global_step, trainers[1].lightning_module.planned) == ([12, 8, 10][every], 12)


@pytest.mark.parametrize("mode", [None, "min_size", "max_size_cycle"])
def test_combined_loaders(mode):
    def data():
        loaders = {"a": loader(16, 0), "b": loader(8, 1)}
        return CombinedLoader(loaders, mode) if mode else loaders, CombinedLoader(dict(loaders), mode or "min_size")

    theirs, ours = fit_both(
        lambda: variant(
            training_step=lambda self, batch: sum(Plain.training_step(self, each) for each in batch.values()),
            validation_step=lambda self, batch, index: Plain.validation_step(self, batch["b"], index),
        ),
        data,
    )
    assert numbers(ours.callback_metrics) == pytest.approx(numbers(theirs.callback_metrics))
    assert (ours.num_training_batches, list(ours.train_dataloader if not mode else "ab")) == (
        theirs.num_training_batches,
        ["a", "b"],
    )


def test_several_loaders_an_override_of_log_and_values_by_step(tmp_path):
    class Several(Plain):
        def log(self, name, *args, **kwargs):
            super().log(f"my_{name}", *args, **kwargs)

        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log_dict({"mean": batch[0].mean(), "index": float(batch_idx)}, on_step=True, on_epoch=True)
            self.log(f"own_{dataloader_idx}", len(batch[0]), add_dataloader_idx=False, reduce_fx="sum")
            self.log("hidden", 1.0, logger=False)

        def on_validation_epoch_end(self):
            self.log("seen", float(len(self.trainer.callback_metrics)))

    found = []
    for kind in BOTH:
        trainer = make(kind, logger=CSVLogger(tmp_path, kind.__module__))
        results = trainer.validate(Several(), [loader(6, 0), loader(9, 1)])
        with open(f"{trainer.log_dir}/metrics.csv") as file:
            rows = [numbers({key: each for key, each in row.items() if each}) for row in csv.DictReader(file)]
        found.append([*results, numbers(trainer.callback_metrics), *rows])
    assert found[1] == [pytest.approx(each) for each in found[0]]


def test_the_modes_are_the_modules_own():
    seen = []

    def validation_step(self, batch):
        seen.append((self.net[2].training, self.net[0].training, torch.is_grad_enabled()))

    def on_validation_model_eval(self):
        self.net[0].eval()
        torch.set_grad_enabled(True)

    def make_module():
        module = variant(validation_step=validation_step, on_validation_model_eval=on_validation_model_eval)
        module.net[1].eval()
        return module

    theirs, ours = fit_both(make_module, inference_mode=False)
    assert set(seen) == {(True, False, True)}
    assert [each.training for each in ours.model.modules()] == [each.training for each in theirs.model.modules()]


class Writer(C.BasePredictionWriter):
    def __init__(self):
        super().__init__("batch_and_epoch")
        self.written = []

    def write_on_batch_end(self, trainer, module, prediction, batch_indices, batch, batch_idx, dataloader_idx):
        self.written.append((prediction.tolist(), batch_indices, batch_idx, dataloader_idx))

    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        self.written.append(([len(each) for each in predictions], batch_indices))


@pytest.mark.parametrize("count", [1, 2])
def test_a_prediction_writer(count):
    writers = Writer(), Writer()
    for kind, writer in zip(BOTH, writers, strict=True):
        module = variant(predict_step=lambda self, batch, batch_idx, dataloader_idx=0: self(batch[0]))
        trainer = make(kind, callbacks=[writer], limit_predict_batches=2)
        assert trainer.predict(module, [loader(6, 0), loader(13, 1)][:count], return_predictions=False) is None
    assert writers[1].written == writers[0].written != []


def test_each_prediction_draws_new_random_numbers():
    module, trainer = variant(predict_step=lambda self, batch: torch.rand(1).item()), make(Trainer)
    assert trainer.predict(module, loader(4, 0)) != trainer.predict(module, loader(4, 0))


class Unfreezing(C.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


BUILT_IN = {
    "bar": lambda: [C.TQDMProgressBar(), C.ModelSummary(2), C.DeviceStatsMonitor(), C.Timer("00:01:00:00")],
    "rich": lambda: [C.RichProgressBar(), C.RichModelSummary()],
    "averages": lambda: [C.StochasticWeightAveraging(0.05, swa_epoch_start=1, device=None)],
    "throughput": lambda: [C.ThroughputMonitor(lambda batch: len(batch[0]))],
    "ema": lambda: [C.WeightAveraging()],
    "fine-tuning": lambda: [Unfreezing()],
}


def test_a_progress_line_has_only_its_own_phases_values(capsys):
    def validation_step(self, batch, batch_idx):
        self.log("score", float(self.current_epoch + 1), prog_bar=True)

    def training_step(self, batch, batch_idx):
        return sum(parameter.square().sum() for parameter in self.parameters())

    module = variant(validation_step=validation_step, training_step=training_step)
    make(Trainer, enable_progress_bar=True, max_epochs=2).fit(module, loader(16, 0), loader(6, 1))
    lines = capsys.readouterr().err.splitlines()
    assert [line.split()[-4:] for line in lines if "score" in line] == [
        ["epoch", "1", "score", "1"],
        ["epoch", "2", "score", "2"],
    ]
    training = [line for line in lines if line.startswith("train step")]
    assert training and all("train_loss" in line for line in training)


@pytest.mark.parametrize("name", BUILT_IN)
def test_lightnings_other_callbacks(tmp_path, name, capsys):
    def make_module():
        module = variant(
            configure_optimizers=lambda self: torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.1)
        )
        module.example_input_array = torch.zeros(2, 4, dtype=torch.float64)
        return module

    options = {"enable_progress_bar": True, "logger": True, "log_every_n_steps": 2}
    ours = fit_both(make_module, tmp_path=tmp_path, options=lambda: {"callbacks": BUILT_IN[name](), **options})[1]
    capsys.readouterr()
    ours.validate(ours.model, loader(4, 0))
    assert "val_loss" in capsys.readouterr().out


def test_the_attributes_that_real_code_reads():
    names = ["num_training_batches", "num_val_batches", "limit_train_batches", "fast_dev_run", "is_last_batch"]
    names += ["max_epochs", "min_epochs", "max_steps", "precision", "num_devices", "estimated_stepping_batches"]
    names += ["num_sanity_val_batches", "val_check_interval", "state", "enable_validation", "checkpoint_callback"]
    seen = []

    def on_train_batch_start(self, batch, batch_idx):
        trainer, loop = self.trainer, self.trainer.fit_loop
        seen.append([copy.copy(getattr(trainer, name)) for name in names])
        seen[-1] += [loop.max_epochs, loop.epoch_loop.batch_idx, loop.epoch_loop.total_batch_idx, loop.max_batches]
        seen[-1] += [loop.epoch_loop.val_loop._data_source.is_defined(), len(loop._data_source.dataloader())]
        seen[-1] += [len(trainer.train_dataloader), len(trainer.val_dataloaders), loop.epoch_progress.current.processed]

    fit_both(lambda: variant(on_train_batch_start=on_train_batch_start), limit_train_batches=0.75)
    assert seen[9:] == seen[:9]


def test_the_arguments_are_lightnings():
    theirs, ours = (dict(inspect.signature(kind).parameters) for kind in BOTH)
    assert {name: ours[name].default for name in theirs if name in ours} == {
        name: each.default for name, each in theirs.items()
    }
    for method in ("fit", "validate", "test", "predict", "save_checkpoint"):
        assert list(inspect.signature(getattr(Trainer, method)).parameters) == list(
            inspect.signature(getattr(L.Trainer, method)).parameters
        )


def test_a_second_fit_continues_the_count():
    def continued(kind):
        trainer, module = make(kind, max_epochs=1), Full()
        for _ in range(2):
            trainer.fit(module, loader(16, 0), loader(4, 1))
        trainer.fit_loop.max_epochs += 2
        trainer.fit(module, loader(8, 2), loader(4, 1))
        return module.state_dict(), trainer.global_step, trainer.current_epoch

    torch.testing.assert_close(continued(Trainer), continued(L.Trainer), rtol=0, atol=1e-10)


def test_a_trial_writes_nothing(tmp_path):
    ours = fit_both(Full, tmp_path=tmp_path, fast_dev_run=2, logger=True, enable_checkpointing=True)[1]
    assert ours.global_step == 2 and list(tmp_path.iterdir()) == []


def test_the_trainer_can_be_pickled_and_lightning_is_left_as_it_was():
    log, copies = L.LightningModule.log, []
    trainer = make(
        Trainer, callbacks=[C.LambdaCallback(on_train_end=lambda _, module: copies.append(copy.deepcopy(module)))]
    )
    trainer.fit(module := Plain(), Data())
    trainer.callbacks = []
    assert pickle.loads(pickle.dumps(trainer)).global_step == 18
    assert L.LightningModule.log is log and module.trainer is trainer
    assert_same_weights(copies[0].state_dict(), module.state_dict(), atol=0)


def test_trainers_in_threads_each_get_their_own_logs():
    log, second_has_started, first_has_ended = L.LightningModule.log, threading.Event(), threading.Event()

    def validate(value, start, end):
        module = variant(on_validation_start=start, validation_step=lambda self, batch: self.log("value", value))
        result = make(Trainer).validate(module, loader(4, 0), verbose=False)
        end()
        return result

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(validate, 1.0, lambda _: second_has_started.wait(30), first_has_ended.set)
        second = pool.submit(validate, 2.0, lambda _: (second_has_started.set(), first_has_ended.wait(30)), list)
    assert (first.result(), second.result()) == ([{"value": 1}], [{"value": 2}])
    assert L.LightningModule.log is log


def test_each_new_trainer_gives_setup_new_random_numbers():
    draws = []
    module = variant(setup=lambda self, stage: draws.extend([random.random(), np.random.rand(), torch.rand(())]))
    for _ in range(2):
        make(Trainer, max_epochs=1).fit(module, loader(4, 0))
    assert len(set(map(float, draws))) == 6


@pytest.mark.parametrize("empty", [[], loader(0, 1)], ids=["no loader", "no sample"])
def test_empty_validation_data_means_no_validation(empty):
    assert not fit_both(Plain, lambda: (loader(8, 0), empty))[1].enable_validation


@pytest.mark.parametrize("samples", [(0, 4, 8), (4, 0, 8)])
def test_reloaded_validation_data_may_be_empty_in_some_epochs(samples):
    class Growing(L.LightningDataModule):
        def train_dataloader(self):
            return loader(8, 0)

        def val_dataloader(self):
            return loader(samples[self.trainer.current_epoch], 1)

    trainers = fit_both(Plain, lambda: (Growing(),), max_epochs=3, reload_dataloaders_every_n_epochs=1)
    theirs, ours = (each.callback_metrics["val_loss"].item() for each in trainers)
    assert ours == pytest.approx(theirs)


def test_a_module_logs_again_after_a_hook_has_used_it_inside_another_trainers():
    class Probe(L.LightningModule):
        def __init__(self, backbone):
            super().__init__()
            self.backbones = torch.nn.ModuleList([backbone])

        def validation_step(self, batch):
            self.log("probe", self.backbones[0](batch[0]).mean())

    def probe(self):
        make(type(self.trainer)).validate(Probe(self), loader(4, 3), verbose=False)

    theirs, ours = fit_both(lambda: variant(on_train_epoch_end=probe))
    assert numbers(ours.callback_metrics) == pytest.approx(numbers(theirs.callback_metrics))


def test_an_iterable_loaders_batches_count_equally():
    batches = [next(iter(loader(size, size))) for size in (4, 1, 2, 3)]
    fit_both(Plain, lambda: (batches_as_stream(batches),), accumulate_grad_batches=2)


def batches_as_stream(batches):
    return DataLoader(type("Batches", (IterableDataset,), {"__iter__": lambda self: iter(batches)})(), batch_size=None)


def test_a_module_may_have_dropped_its_reference_to_a_trainer():
    del (module := Plain())._trainer
    assert "val_loss" in make(Trainer).validate(module, loader(4, 0))[0]


def test_the_timeout_is_the_strategys():
    assert make(Trainer, strategy=DDPStrategy(timeout=timedelta(hours=5)))._core.timeout == "18000.000000 s"


def test_deterministic_is_pytorchs_setting():
    try:
        make(Trainer, deterministic="warn")
        assert torch.are_deterministic_algorithms_enabled() and torch.is_deterministic_algorithms_warn_only_enabled()
    finally:
        torch.use_deterministic_algorithms(False)


def test_an_error_reaches_the_callbacks_and_can_be_saved(tmp_path):
    module = variant(on_train_batch_end=lambda self, *_: 1 / (self.global_step - 6))
    trainer = make(Trainer, callbacks=[C.OnExceptionCheckpoint(tmp_path)])
    with pytest.raises(ZeroDivisionError):
        trainer.fit(module, loader(16, 0, shuffle=True))
    assert trainer.interrupted
    make(Trainer, callbacks=[C.OnExceptionCheckpoint(tmp_path)]).fit(resumed := Plain(), loader(16, 0, shuffle=True))
    make(Trainer).fit(whole := Plain(), loader(16, 0, shuffle=True))
    assert_same_weights(resumed.state_dict(), whole.state_dict(), atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": 4}, "inside pytest.*torchrun --nproc-per-node 4 train.py$"),
        ({"devices": 2, "num_nodes": 3}, "torchrun --nproc-per-node 2 --nnodes 3 "),
        ({"devices": [2, 3]}, r"devices is \[2, 3\], but PyTorch sees"),
        ({"devices": "many"}, "devices is 'many'"),
        ({"accelerator": "tpu"}, "accelerator is 'tpu'"),
        ({"strategy": "deepspeed"}, "strategy is 'deepspeed'"),
        ({"strategy": DDPStrategy(ddp_comm_hook=print)}, "ddp_comm_hook"),
        ({"strategy": DDPStrategy(model_averaging_period=2)}, "model_averaging_period"),
        ({"strategy": DDPStrategy(process_group_backend="mpi")}, "process_group_backend"),
        ({"precision": "transformer-engine"}, "precision is 'transformer-engine'"),
        ({"plugins": [L.pytorch.plugins.DoublePrecision()]}, "plugin DoublePrecision"),
        (
            {"callbacks": [type("Mine", (C.LearningRateFinder,), {})()]},
            "Mine is a subclass of one of Lightning's finders",
        ),
        ({"callbacks": [C.LambdaCallback(on_fit_start=lambda trainer, _: trainer.tuner)]}, "trainer.tuner is Light"),
        ({"val_check_interval": 9}, "val_check_interval is 9, but an epoch has 4 batches"),
        ({"limit_train_batches": 1.5}, "limit_train_batches is 1.5"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(options, message, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--name=a b"])
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", None)
    with pytest.raises(ValueError, match=message):
        make(Trainer, **options).fit(Plain(), loader(16, 0), loader(4, 1))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"training_step": lambda self, dataloader_iter: None}, "dataloader_iter in training_step"),
        ({"on_train_start": lambda self: setattr(self.trainer.strategy, "optimizers", [])}, "optimizers cannot change"),
        ({"on_train_start": lambda self: make(Trainer).validate(self, loader(4, 0))}, "deepcopy"),
        ({"optimizer_step": lambda self, *_: None}, "did not run its closure"),
        ({"on_train_start": lambda self: self.log("x", torch.ones(2))}, "'x' has shape"),
        ({"configure_optimizers": lambda self: [Plain.configure_optimizers(self)] * 2}, "need manual optimization"),
    ],
)
def test_a_module_that_cannot_work_is_refused(members, message):
    with pytest.raises(ValueError, match=message):
        make(Trainer).fit(variant(**members), loader(4, 0))


def test_the_older_package_works_beside_the_newer(tmp_path):
    import pytorch_lightning as pl

    class Older(pl.LightningModule):
        __init__ = lambda self: (pl.LightningModule.__init__(self), self.add_module("net", Plain().net))[0]  # noqa: E731

        def training_step(self, batch):
            self.log("loss", loss := F.cross_entropy(self.net(batch[0]), batch[1]))
            return loss

        def optimizer_step(self, *arguments):
            super().optimizer_step(*arguments)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    make(pl.Trainer, gradient_clip_val=0.1).fit(theirs := Older(), loader(8, 0))
    trainer = Trainer(max_epochs=3, default_root_dir=tmp_path, precision=64, gradient_clip_val=0.1, accelerator="cpu")
    trainer.fit(Older(), loader(8, 0))
    loaded = Older.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert_same_weights(loaded.state_dict(), theirs.state_dict())
