"""Hyperparameters reach the run's records, and the module and the datamodule reach each other."""

import argparse
import copy
import dataclasses
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from toys import Scalar, numbers, trainer

import dtrainer as dt
from dtrainer.hyperparameters import flatten
from dtrainer.launch.report import write_report


@dataclasses.dataclass
class Sizes:
    layers: tuple = (2, 3)


class Tuned(Scalar):
    def __init__(self, rate=0.1, token="open sesame", **more):
        super().__init__(rate)
        self.save_hyperparameters(ignore="token")


class Numbers(dt.DataModule):
    def __init__(self, count=4, folder=Path("data")):
        self.save_hyperparameters("count")

    def train_dataloader(self):
        return numbers(self.hparams.count, 1)


class Settings(dt.Logger):
    def start(self, run):
        self.own = {name: value for name, value in run.config.items() if not name.startswith("trainer.")}


def test_they_reach_the_loggers_and_the_report_and_changes_are_printed(tmp_path, capfd):
    script = argparse.Namespace(note="<b>first</b>")
    run = trainer(tmp_path, max_steps=1, hparams=script, loggers=[logger := Settings()])
    run.fit(Tuned(sizes=Sizes(), activation=torch.nn.ReLU()), datamodule=Numbers())
    assert logger.own == {
        "model": "Tuned",
        "model.rate": 0.1,
        "model.sizes.layers": [2, 3],
        "model.activation": "ReLU",
        "data.count": 4,
        "hparams.note": "<b>first</b>",
    }
    page = write_report([tmp_path]).read_text()
    assert "model.sizes.layers" in page and "&lt;b&gt;first" in page
    assert not any(b"open sesame" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

    capfd.readouterr()
    trainer(tmp_path, max_steps=2, hparams={"note": "second"}).fit(
        Tuned(sizes=Sizes((2, 4)), activation=torch.nn.ReLU()), datamodule=Numbers()
    )
    changes = [line for line in capfd.readouterr().err.splitlines() if line.startswith(("model", "data", "hparams"))]
    assert changes == [
        "model.sizes.layers changed from [2, 3] to [2, 4]. Using the new value.",
        'hparams.note changed from "<b>first</b>" to "second". Using the new value.',
    ]


def test_a_subclass_adds_to_them_and_they_survive_a_copy():
    class Deeper(Tuned):
        def __init__(self, options, rate=0.25):
            super().__init__(rate=2 * rate)
            self.save_hyperparameters(options)

    assert copy.deepcopy(Deeper({"depth": 3})).hparams == {"rate": 0.5, "options": {"depth": 3}, "depth": 3}
    assert pickle.loads(pickle.dumps(Tuned())).hparams.rate == 0.1
    with pytest.raises(ValueError, match=r"got 'depth'.*which has options, rate"):
        Deeper("depth")


def test_any_value_is_recorded_small_and_without_an_address():
    cycle = {}
    cycle["self"] = cycle
    values = {"f": np.float32(0.5), "t": torch.ones(2), "big": torch.ones(999), "set": {"b", "a"}, "path": Path("a/b")}
    values |= {
        "dtype": torch.bfloat16,
        "function": torch.nn.functional.relu,
        "object": object(),
        "words": ["a"] * 999,
        3: None,
    }
    assert flatten("x", values) == {
        **{"x.f": 0.5, "x.t": [1.0, 1.0], "x.big": "Tensor of shape (999,)", "x.set": ["a", "b"], "x.path": "a/b"},
        **{"x.dtype": "torch.bfloat16", "x.function": "relu", "x.object": "object", "x.words": "list of 999 items"},
        "x.3": None,
    }
    assert len(json.dumps(flatten("x", {"cycle": cycle, "text": "a" * 10**6}))) < 2000


@pytest.mark.slow
@pytest.mark.parametrize("logger", [True, False])
def test_a_lightning_module_keeps_its_choice_not_to_log_them(tmp_path, logger):
    import lightning

    from dtrainer.lightning import adapt

    class Model(lightning.LightningModule):
        def __init__(self, token):
            super().__init__()
            self.save_hyperparameters(logger=logger)

        def test_step(self, batch):
            self.log("is_trial", float(self.trainer.fast_dev_run))

    assert trainer(tmp_path, loggers=[seen := Settings()]).test(adapt(Model("secret")), numbers(1, 1)) == {
        "is_trial": 0
    }
    assert ("model.token" in seen.own) == logger


class Sized(Numbers):
    def setup(self):
        self.rate = self.trainer.model.lr
        self.pickled = pickle.dumps(self)


def test_the_module_and_the_datamodule_reach_each_other(tmp_path):
    class Model(Scalar):
        def configure_optimizers(self):
            self.lr = self.trainer.datamodule.rate * 2
            return super().configure_optimizers()

    run = trainer(tmp_path, max_steps=1)
    assert run.datamodule is None
    run.fit(Model(lr=0.25), datamodule=(data := Sized()))
    assert run.metrics["lr"] == 0.5 and run.datamodule is data
    assert data.trainer is None and b"Trainer" not in data.pickled


def test_a_subclass_keeps_its_own_attributes_of_those_names(tmp_path):
    model, data = Scalar(), Numbers()
    model.hparams, data.trainer = "anything", "mine"
    trainer(tmp_path, max_steps=1).fit(model, datamodule=data)
    (run := trainer(tmp_path)).datamodule = data
    assert run.datamodule is data and (model.hparams, data.trainer) == ("anything", "mine")
