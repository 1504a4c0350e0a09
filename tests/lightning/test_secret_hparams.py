"""A LightningModule's secret hyperparameters are in none of a run's files."""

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
