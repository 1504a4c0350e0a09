"""Nothing that monitors a metric takes its worst value for the best."""

import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks as C
from lightning_modules import Plain, loader, make
from toys import trainer

from dtrainer.lightning import Trainer, adapt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class Scoring(Plain):
    def __init__(self, monitor="val_loss", mode="min", name="val_acc"):
        super().__init__()
        self.hits = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.distance = torchmetrics.MeanSquaredError()

    def validation_step(self, batch):
        self.hits.update(self(batch[0]), batch[1])
        self.distance.update(self(batch[0]), batch[0][:, :3].contiguous())
        self.log_dict({"val_loss": 1.0, self.hparams.name: 0.5, "hits": self.hits, "map_distance": self.distance})

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, self.hparams.mode)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": self.hparams.monitor}


def fit(owner, monitor, mode, folder):
    data = loader(4, 0), loader(4, 1)
    if owner == "an adapter's scheduler":
        trainer(folder, max_epochs=1).fit(adapt(Scoring(monitor, mode)), *data)
    elif owner == "a scheduler":
        make(Trainer, folder, enable_checkpointing=True, max_epochs=1).fit(Scoring(monitor, mode), *data)
    else:
        callback = getattr(C, owner)(monitor=monitor, mode=mode)
        options = {"enable_checkpointing": True, "max_epochs": 1, "num_sanity_val_steps": 0}
        make(Trainer, folder, callbacks=[callback], **options).fit(Scoring(), *data)


@pytest.mark.parametrize("owner", ["an adapter's scheduler", "a scheduler", "ModelCheckpoint", "EarlyStopping"])
def test_a_wrong_mode_is_refused_before_anything_is_saved(tmp_path, owner):
    for monitor, reason in (("val_acc", "by that name"), ("hits", "that torchmetrics object")):
        with pytest.raises(ValueError, match=f'{reason}.*higher is better. Pass mode="max"'):
            fit(owner, monitor, "min", tmp_path / monitor)
    assert not [*tmp_path.rglob("*.ckpt"), *tmp_path.rglob("*.pt")]
    fit(owner, "val_acc", "max", tmp_path / "right")
    fit(owner, "map_distance", "min", tmp_path / "the object outweighs the name")


def test_a_corrected_mode_holds_after_a_resume(tmp_path):
    data = loader(4, 0), loader(4, 1)
    (first := make(Trainer, max_epochs=1)).fit(Scoring("score", "min", "score"), *data)
    first.save_checkpoint(tmp_path / "a.ckpt")
    (second := make(Trainer, max_epochs=2)).fit(Scoring("val_acc", "max"), *data, ckpt_path=tmp_path / "a.ckpt")
    assert second.lr_scheduler_configs[0].scheduler.mode == "max"

    trainer(tmp_path / "run", max_epochs=1).fit(adapt(Scoring("score", "min", "score")), *data)
    trainer(tmp_path / "run", max_epochs=2).fit(adapt(Scoring("val_acc", "max")), *data)
