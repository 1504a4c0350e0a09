"""Graphs under `dtrainer.lightning.Trainer`."""

from unittest import mock

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from graph_runs import loader, share_one_gpu, watching
from lightning.pytorch.loggers import Logger
from torch import nn

from dtrainer.lightning import Trainer


class Rows(Logger):
    name, version = "rows", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, {name: float(value) for name, value in metrics.items()}))

    def log_hyperparams(self, *arguments, **options):
        pass


class Classifier(L.LightningModule):
    why = None

    def __init__(self, smoothing=0.1):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 3))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.scores = torchmetrics.MetricCollection(
            {"f1": torchmetrics.F1Score("multiclass", num_classes=3, average="macro")}
        )
        self.seen = []

    def shared_step(self, batch, batch_idx, stage):
        logits = self.net(batch[0])
        loss = F.cross_entropy(logits, batch[1], label_smoothing=self.hparams.smoothing)
        self.log(f"{stage}_loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        return {"loss": loss, "logits": logits}

    def training_step(self, batch, batch_idx):
        outputs = self.shared_step(batch, batch_idx, "train")
        self.accuracy(outputs["logits"], batch[1])
        self.log("train_accuracy", self.accuracy, on_epoch=True)
        self.log_dict(self.scores(outputs["logits"], batch[1]))
        return outputs

    def validation_step(self, batch, batch_idx):
        return self.shared_step(batch, batch_idx, "val")

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen.append(outputs["logits"].detach())

    def on_train_epoch_end(self):
        self.hparams.smoothing = 0.3

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97), "interval": "step"}]


class WarmsUp(Classifier):
    why = r"reads trainer.global_step (test_lightning_graphs.py"

    def training_step(self, batch, batch_idx):
        outputs = super().training_step(batch, batch_idx)
        return outputs | {"loss": outputs["loss"] * min(1, (1 + self.global_step) / 9)}


class ChangesItsBatch(Classifier):
    why = "changes its batch"

    def training_step(self, batch, batch_idx):
        batch[0] = batch[0] * 2
        return super().training_step(batch, batch_idx)


class HookBeforeBackward(Classifier):
    why = "is followed by on_before_backward"

    def on_before_backward(self, loss):
        loss.mul_(2)


class Manual(Classifier):
    why = "is optimized by the module's own code"

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        outputs = super().training_step(batch, batch_idx)
        self.optimizers().zero_grad()
        self.manual_backward(outputs["loss"])
        self.optimizers().step()
        return outputs


def compare(kind, folder, samples=32, **settings):
    results = []
    for cuda_graphs in (False, True):
        model, logger = kind(), Rows()
        options = {"enable_checkpointing": False, "enable_model_summary": False, "log_every_n_steps": 2, **settings}
        trainer = Trainer(
            max_epochs=2, accelerator="gpu", logger=logger, default_root_dir=folder, cuda_graphs=cuda_graphs, **options
        )
        with watching() as seen:
            trainer.fit(model, loader(samples), loader(16))
        weights = {name: value.tolist() for name, value in model.state_dict().items()}
        results.append((weights, logger.rows, torch.cat(model.seen).tolist()))
    assert results[0] == results[1], seen["printed"]
    return seen


@pytest.mark.parametrize("settings", [{"gradient_clip_val": 0.5}, {"accumulate_grad_batches": 2}], ids=str)
def test_hooks_logs_and_metrics_are_those_of_eager_steps(gpu, tmp_path, settings):
    (seen,) = gpu.run(lambda: compare(Classifier, tmp_path, **settings))
    assert seen["training"] >= 11 and seen["evaluation"] >= 4, seen["printed"]


def test_on_two_ranks_with_a_repeated_batch(two_gpu_ranks, tmp_path):
    def run():
        share_one_gpu()
        with mock.patch.object(Classifier, "cpu"):  # The simulated GPU cannot move weights that DDP refers to.
            return compare(Classifier, tmp_path, samples=68)

    assert all(seen["training"] == 14 for seen in two_gpu_ranks.run(run))


@pytest.mark.parametrize("kind", [WarmsUp, ChangesItsBatch, HookBeforeBackward, Manual])
def test_an_unsafe_module_runs_eagerly(gpu, tmp_path, kind):
    (seen,) = gpu.run(lambda: compare(kind, tmp_path))
    assert not seen["training"] and kind.why in seen["printed"], seen["printed"]
