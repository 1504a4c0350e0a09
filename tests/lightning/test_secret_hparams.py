"""A LightningModule's secret hyperparameters are in none of a run's files."""

import functools
from argparse import Namespace
from collections import namedtuple
from dataclasses import dataclass

import lightning as L
import pytest
import torch
from lightning_modules import Plain, loader, make
from toys import checkpoint, contents, trainer

from dtrainer.lightning import Trainer, adapt
from dtrainer.lightning.hyperparameters import without_secrets

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class Keyed(Plain):
    def __init__(self, api_key, url="https://me:hunter22@host/a", pad_token="[PAD]", lr=0.1):
        super().__init__(lr)
        self.save_hyperparameters()


def test_the_trainer_records_no_secret_and_loading_asks_for_it(tmp_path):
    logger = L.pytorch.loggers.CSVLogger(tmp_path)
    (run := make(Trainer, tmp_path, logger=logger, enable_checkpointing=True)).fit(Keyed("hunter22"), loader(4, 0))
    assert not [path for path, data in contents(tmp_path).items() if b"hunter22" in data]
    assert "[PAD]" in next(tmp_path.rglob("hparams.yaml")).read_text()

    path = run.checkpoint_callback.best_model_path
    assert torch.load(path)["hyper_parameters"]["pad_token"] == "[PAD]"
    with pytest.raises(TypeError, match="api_key"):
        Keyed.load_from_checkpoint(path)
    assert Keyed.load_from_checkpoint(path, api_key="new").hparams.api_key == "new"


def test_the_adapter_saves_no_secret(tmp_path):
    trainer(tmp_path, max_epochs=1).fit(adapt(Keyed("hunter22")), loader(4, 0))
    saved = checkpoint(tmp_path)["callbacks"]["LightningHooks"]["hparams"]
    assert saved["pad_token"] == "[PAD]" and "hunter22" not in str(saved)


@dataclass(frozen=True)
class Service:
    api_key: str | None = "built-in"
    size: int = 1


class Configured(Plain):
    def __init__(self, cfg=None, pool_token="cls", label2id=None, url=None):
        super().__init__(0.1)
        self.save_hyperparameters("cfg", "pool_token", "label2id", "url")


@pytest.mark.parametrize(
    ("cfg", "expected"),
    [
        (Namespace(api_key="hunter22", size=3), Namespace(size=3)),
        (Service("hunter22", 3), Service(None, 3)),
        ({"a": [Service("hunter22", 3)], "api_keys": ["hunter22"]}, {"a": [Service(None, 3)]}),
    ],
)
def test_a_loaded_model_has_every_value_but_the_nested_secrets(tmp_path, cfg, expected):
    ordinary = {"pool_token": "mean", "label2id": {"O": 0, "B-PASSWORD": 1}}
    model = Configured(cfg, url="pg://me:hunter22@host/a", **ordinary)
    run = make(Trainer, tmp_path, logger=L.pytorch.loggers.CSVLogger(tmp_path), enable_checkpointing=True)
    run.fit(model, loader(4, 0))
    assert not [path for path, data in contents(tmp_path).items() if b"hunter22" in data]
    assert "hunter22" in repr(model.hparams.cfg) and "hunter22" in repr(model.hparams_initial.cfg)

    loaded = Configured.load_from_checkpoint(run.checkpoint_callback.best_model_path, weights_only=False)
    assert loaded.hparams == {"cfg": expected, "url": "pg://me@host/a", "lr": 0.1, "dropout": 0.0, **ordinary}


class Client:
    """It is no dataclass, and a part of it refers back to it."""

    def __init__(self, api_key, size):
        self.api_key, self.size, self.parts = api_key, size, [Namespace(owner=self)]


@dataclass(slots=True)
class Slotted:
    api_key: str
    size: int


Pair = namedtuple("Pair", "api_key size")


@pytest.mark.parametrize(
    ("kind", "read"),
    [
        (Client, lambda cfg: (cfg.parts[0].owner.api_key, cfg.size)),
        (Slotted, lambda cfg: (cfg.api_key, cfg.size)),
        (Pair, tuple),
        (functools.partial(functools.partial, dict), lambda cfg: (cfg().get("api_key"), cfg()["size"])),
    ],
)
def test_a_secret_inside_any_object_is_not_recorded(tmp_path, kind, read):
    cfg = kind(api_key="hunter22", size=3)
    run = make(Trainer, tmp_path, logger=L.pytorch.loggers.CSVLogger(tmp_path), enable_checkpointing=True, max_epochs=1)
    run.fit(Configured(cfg), loader(4, 0))
    assert not [path for path, data in contents(tmp_path).items() if b"hunter22" in data]
    loaded = Configured.load_from_checkpoint(run.checkpoint_callback.best_model_path, weights_only=False)
    assert (read(loaded.hparams.cfg), read(cfg)) == ((None, 3), ("hunter22", 3))


def test_objects_without_a_secret_are_recorded_as_they_are():
    hparams = {"client": Client(None, 3), "net": Plain(), "dtype": torch.float16, "rows": (each for each in ())}
    assert without_secrets(hparams) is hparams


class Needy(Plain):
    def __init__(self, cfg, sizes):
        super().__init__(0.1)
        self.save_hyperparameters("cfg", "sizes")


def test_loading_asks_for_an_argument_that_had_a_secret_in_it(tmp_path):
    run = make(Trainer, tmp_path, enable_checkpointing=True, max_epochs=1)
    run.fit(Needy({"api_key": "hunter22", "size": 3}, {"width": 2}), loader(4, 0))
    path = run.checkpoint_callback.best_model_path
    with pytest.raises(TypeError, match="1 required positional argument: 'cfg'"):
        Needy.load_from_checkpoint(path)
    cfg = torch.load(path, weights_only=True)["dtrainer"]["hyper_parameters"]["cfg"]
    loaded = Needy.load_from_checkpoint(path, cfg=cfg | {"api_key": "new"})
    assert (loaded.hparams.cfg, loaded.hparams.sizes) == ({"size": 3, "api_key": "new"}, {"width": 2})


def test_the_advice_to_use_torchrun_quotes_the_command_without_its_secret(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py", "--api_key", "hunter22"])
    monkeypatch.setattr("__main__.__spec__", None)
    monkeypatch.setattr("dtrainer.distributed.own_ranks._has_worked", True)
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    with pytest.raises(ValueError, match=r"torchrun .* --api_key '<redacted>'$"):
        make(Trainer, devices=2)


def test_an_omegaconf_config_keeps_its_references_and_its_parent_leaks_nothing(tmp_path, monkeypatch):
    omegaconf = pytest.importorskip("omegaconf")
    monkeypatch.setenv("SERVICE_KEY", "hunter22")
    model = {"rate": "${lr}", "later": "???", "api_key": "${oc.env:SERVICE_KEY}"}
    config = omegaconf.OmegaConf.create({"lr": 0.5, "models": [model], "db": {"password": "hunter22"}})
    run = make(Trainer, tmp_path, logger=L.pytorch.loggers.CSVLogger(tmp_path), enable_checkpointing=True)
    run.fit(Configured(config.models[0]), loader(4, 0))
    assert not [path for path, data in contents(tmp_path).items() if b"hunter22" in data]

    loaded = Configured.load_from_checkpoint(run.checkpoint_callback.best_model_path, weights_only=False).hparams.cfg
    assert omegaconf.OmegaConf.to_container(loaded) == model
    assert (loaded.rate, loaded.api_key, config.db.password) == (0.5, "hunter22", "hunter22")


def test_a_secret_may_be_bytes():
    assert without_secrets({"private_key": b"hunter22", "magic": b"\xff"}) == {"magic": b"\xff"}
