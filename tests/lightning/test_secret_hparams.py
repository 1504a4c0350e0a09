"""A LightningModule's secret hyperparameters are in none of a run's files."""

from argparse import Namespace
from dataclasses import dataclass

import lightning as L
import pytest
import torch
from lightning_modules import Plain, loader, make
from toys import checkpoint, contents, trainer

from dtrainer.lightning import Trainer, adapt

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
