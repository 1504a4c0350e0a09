"""A wrong setting or use gets an error that says what to do."""

from unittest import mock

import pytest
import torch
import torchmetrics
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.utils.data import TensorDataset
from toys import Flow, Scalar, csv_rows, numbers, rows, trainer

import dtrainer as dt
from dtrainer.errors import Mistake


def refused(message):
    return pytest.raises(Mistake, match=message, check=lambda error: isinstance(error, ValueError | TypeError))


def scalar_with(**methods):
    return type("Model", (Scalar,), methods)()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_epochs": 1.5}, "max_epochs is 1.5; expected a whole number"),
        ({"max_steps": -1}, "max_steps is -1"),
        ({"max_time": 60}, 'max_time is 60; expected a time with its unit: "90 s"'),
        ({"timeout": "5 steps"}, "timeout is '5 steps'"),
        ({"validate_every": 500}, 'validate_every is 500; .*"500 steps"'),
        ({"log_every": "500"}, "log_every is '500'"),
        ({"log_every": "0 steps"}, "above 0"),
        ({"log_every": "1.5 steps"}, "log_every is '1.5 steps'"),
        ({"checkpoint_every": ["1 epoch", "3 batches"]}, "checkpoint_every is '3 batches'"),
        ({"keep_checkpoints": 0}, "1 or more"),
        ({"limit_val_batches": 2.0}, "a fraction from 0.0 to 1.0, or a count"),
        ({"precision": "16-mixed"}, "expected one of 'auto', 'fp32', 'tf32', 'bf16', 'fp16'"),
        ({"gradient_clip_norm": 0}, "None for no clipping"),
        ({"accumulate_grad_batches": 2, "global_batch_size": 8}, "Keep one"),
        ({"device": "gpu"}, "expected one of 'auto', 'cpu', 'cuda'"),
        ({"resume": True}, '"auto", "never", "restart" or a'),
        ({"callbacks": [dt.KeepBest]}, "is the class KeepBest; expected an instance"),
        ({"callbacks": dt.KeepBest("x")}, "expected a list"),
    ],
)
def test_a_wrong_setting(settings, message):
    with refused(message):
        dt.Trainer("run", **settings)


def with_optimizer(make):
    return scalar_with(configure_optimizers=lambda self: make(torch.optim.SGD(self.parameters(), 0.1)))


def lazy_init(self):
    Scalar.__init__(self)
    self.lazy = torch.nn.LazyLinear(1)


def logging(*arguments, **options):
    return scalar_with(training_step=lambda self, batch: self.log(*arguments, **options))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (torch.nn.Linear(1, 1), "expected an instance of dt.Module"),
        (dt.Module(), r"has no training_step.*Define training_step\(self, batch\)"),
        (scalar_with(validation_step=None), "has no validation_step"),
        (scalar_with(configure_optimizers=None), "has no configure_optimizers"),
        (scalar_with(training_step=lambda self, batch, index: None), "takes .batch, index.; expected.*batch_idx"),
        (scalar_with(training_step=lambda self, batch: self.weight * batch[0]), r"shape \(2,\).*loss.mean\(\)"),
        (scalar_with(training_step=lambda self, batch: {"loss": self.weight}), "returned a dict"),
        (scalar_with(training_step=lambda self, batch: torch.zeros(())), "return None"),
        (scalar_with(batch_weight=lambda self, batch: -1), "batch_weight returned -1"),
        (with_optimizer(lambda sgd: None), "returned NoneType; expected an optimizer"),
        (with_optimizer(lambda sgd: (sgd, StepLR(sgd, 1))), r'bare StepLR.*dt.Schedule\(scheduler, every="step"\)'),
        (with_optimizer(lambda sgd: (sgd, dt.Schedule(StepLR(sgd, 1), "batch"))), 'every="step" or'),
        (with_optimizer(lambda sgd: (sgd, dt.Schedule(ReduceLROnPlateau(sgd), every="epoch"))), "monitor="),
        (with_optimizer(lambda sgd: (sgd, dt.Schedule(ReduceLROnPlateau(sgd), monitor="val"))), "monitors 'val'"),
        (with_optimizer(lambda sgd: torch.optim.SGD([torch.ones(1, requires_grad=True)])), "not the module's"),
        (scalar_with(__init__=lazy_init), "lazy.weight.*Call the model on one batch"),
        (logging("epoch", 1), "'epoch' labels every row"),
        (logging("x", torch.ones(2)), r"has shape \(2,\); expected one number"),
        (logging("x", "good"), "is a str"),
        (logging("x", 1, reduce="median"), "reduce='median'"),
        (logging("x", torchmetrics.MeanMetric()), "Make it an attribute"),
    ],
)
def test_a_wrong_model(tmp_path, model, message):
    with refused(message):
        trainer(tmp_path, max_epochs=1).fit(model, numbers(4, 2), numbers(2, 1))


@pytest.mark.parametrize(
    ("loaders", "settings", "message"),
    [
        ([None], {}, "no training data"),
        ([numbers(0, 2)], {}, "train_dataloader is empty"),
        ([numbers(1, 2, drop_last=True)], {}, "is empty.*drop_last"),
        ([Flow([])], {}, "train_dataloader is empty"),
        ([numbers(2, 1), [numbers(1, 1), numbers(0, 1)]], {}, "val_dataloader/1 is empty"),
        ([TensorDataset(torch.ones(2))], {}, "Wrap a dataset in DataLoader"),
        ([[numbers(1, 1), numbers(1, 1)]], {}, "expected one loader"),
        ([iter(Flow([1]))], {}, "no batch in epoch 2.*only once"),
        ([numbers(2, 1), iter(Flow([1]))], {}, "can be read only once"),
        ([[(torch.ones(2), torch.ones(3))]], {}, r"\[2, 3\].*Define batch_weight"),
        ([numbers(8, 3)], {"global_batch_size": 8}, "a multiple of the loader's batch size, 3"),
        ([numbers(8, 3)], {"max_epochs": None}, "Set max_epochs, max_steps or max_time"),
        ([numbers(8, 3)], {"resume": "gone.pt"}, "Cannot open the checkpoint gone.pt"),
    ],
)
def test_wrong_data(tmp_path, loaders, settings, message):
    with refused(message):
        trainer(tmp_path, **{"max_epochs": 2, **settings}).fit(Scalar(), *loaders)


@pytest.mark.parametrize(("sanity_steps", "raised_at"), [(2, 1), (0, 4)])
def test_a_monitor_that_is_never_logged_is_found_early(ranks, tmp_path, sanity_steps, raised_at):
    def fit():
        settings = {"max_epochs": 2, "global_batch_size": 1, "num_sanity_val_steps": sanity_steps}
        run = trainer(tmp_path, callbacks=[dt.KeepBest("val_los")], **settings)
        with refused("KeepBest monitors 'val_los'.*Logged so far: grad_norm, lr, train_loss, val_loss"):
            run.fit(Scalar(), numbers(4, 1), numbers(1, 1))
        assert run.step == raised_at
        trainer(tmp_path, callbacks=[dt.KeepBest("val_los", strict=False)], **settings).fit(Scalar(), numbers(4, 1))

    ranks.run(fit)


def test_total_steps_says_why_it_is_not_known(tmp_path):
    model = scalar_with(configure_optimizers=lambda self: self.trainer.total_steps)
    with refused("not known, because train_dataloader has no length. Set max_steps"):
        trainer(tmp_path, max_epochs=1).fit(model, Flow([1]))


def test_more_ranks_than_gpus(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with mock.patch("torch.cuda.device_count", return_value=2), refused("4 ranks.*2 GPUs.*--nproc-per-node 2"):
        dt.Trainer("run", device="cuda")


def test_a_name_never_becomes_a_formula(tmp_path):
    name = '=HYPERLINK("x"),\né'
    trainer(tmp_path, max_steps=1).fit(logging(name, -1), numbers(2, 1))
    assert (rows(tmp_path)[0][name], csv_rows(tmp_path)[0][f"'{name}"]) == (-1.0, "-1.0")
