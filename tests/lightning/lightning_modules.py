"""Small LightningModules and their data, for the tests of `adapt` and of `dtrainer.lightning.Trainer`."""

import lightning as L
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


def make(kind, folder=None, **options):
    """Either trainer, with nothing that was not asked for."""
    has_checkpoints = any(isinstance(each, L.pytorch.callbacks.Checkpoint) for each in options.get("callbacks", ()))
    defaults = {**QUIET, "accelerator": "cpu", "precision": "64-true", "max_epochs": 3, "default_root_dir": folder}
    return kind(**{**defaults, "enable_checkpointing": has_checkpoints, **options})


def loader(samples, seed, **options):
    x = torch.randn(samples, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return DataLoader(TensorDataset(x, x[:, :3].argmax(1)), batch_size=4, **options)


class Plain(L.LightningModule):
    def __init__(self, lr=0.1, dropout=0.0):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3))
        self.scale = nn.Parameter(torch.ones(()))
        self.double()

    def forward(self, x):
        return self.scale * self.net(x)

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


class Full(Plain):
    """Its weights depend on the counters, on both kinds of scheduler and on a metric of the whole epoch."""

    def __init__(self, dropout=0.0):
        super().__init__(dropout=dropout)
        self.train_acc = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.val_scores = torchmetrics.MetricCollection(
            {
                "acc": torchmetrics.Accuracy("multiclass", num_classes=3),
                "f1": torchmetrics.F1Score("multiclass", num_classes=3, average="macro"),
            },
            prefix="val_",
        )

    def training_step(self, batch, index):
        x, y = batch
        logits = self(x)
        loss = F.cross_entropy(logits, y) * (1 + 0.1 * self.current_epoch + 0.01 * self.global_step)
        self.train_acc(logits, y)
        self.log("train_loss", loss, on_step=True, on_epoch=True, prog_bar=True, sync_dist=True)
        self.log("train_acc", self.train_acc, on_step=False, on_epoch=True)
        self.log("seen", float(len(x)), on_step=False, on_epoch=True, reduce_fx=torch.sum)
        return {"loss": loss, "logits": logits}

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.val_scores.update(self(x), y)
        self.log("val_loss", F.cross_entropy(self(x), y), batch_size=len(x))
        self.log("val_most", x.max(), reduce_fx="max")
        self.log_dict(self.val_scores)

    def on_validation_epoch_end(self):
        self.log("val_error", 1 - self.val_scores["acc"].compute())

    def on_before_optimizer_step(self, optimizer):
        self.scale.grad *= 0.5

    def on_train_epoch_end(self):
        self.log("gap", self.trainer.callback_metrics["val_loss"] - self.trainer.callback_metrics["train_loss"])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        cosine = lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches + 2)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)
        return [optimizer], [{"scheduler": cosine, "interval": "step"}, {"scheduler": plateau, "monitor": "train_loss"}]


def variant(base=Plain, **members):
    return type("Variant", (base,), members)()


def assert_same_weights(ours, theirs, atol=1e-10):
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=atol)


def halving(optimizer):
    return lr_scheduler.StepLR(optimizer, 1, 0.5)


def plateau(optimizer):
    return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)


FORMS = {
    "a list": lambda o: [o],
    "a tuple": lambda o: (o,),
    "two lists": lambda o: ([o], [halving(o)]),
    "a list and a scheduler": lambda o: ([o], halving(o)),
    "a dict": lambda o: {"optimizer": o},
    "a bare scheduler": lambda o: {"optimizer": o, "lr_scheduler": halving(o)},
    "a list of dicts": lambda o: [{"optimizer": o, "lr_scheduler": {"scheduler": halving(o), "name": "rate"}}],
    "every second epoch": lambda o: ([o], [{"scheduler": halving(o), "frequency": 2}]),
    "every second step": lambda o: ([o], [{"scheduler": halving(o), "interval": "step", "frequency": 2}]),
    "a monitor outside": lambda o: {"optimizer": o, "lr_scheduler": plateau(o), "monitor": "val_loss"},
    "a plateau in steps": lambda o: (
        [o],
        [{"scheduler": plateau(o), "monitor": "val_loss", "interval": "step", "frequency": 4}],
    ),
    "not strict": lambda o: ([o], [{"scheduler": plateau(o), "monitor": "absent", "strict": False}]),
}


class Data(L.LightningDataModule):
    def setup(self, stage):
        self.stage, self.samples = stage, 22

    def train_dataloader(self):
        return loader(self.samples, 0, shuffle=True)

    def val_dataloader(self):
        return loader(9, 1)


class Gan(Plain):
    """Manual optimization with two optimizers, a scheduler and clipping."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.critic = nn.Linear(3, 1).double()

    def training_step(self, batch):
        maker, critic = self.optimizers()
        self.toggle_optimizer(maker)
        loss = F.softplus(-self.critic(self(batch[0]))).mean()
        self.manual_backward(loss)
        self.clip_gradients(maker, 0.2, "norm")
        maker.step()
        maker.zero_grad()
        self.untoggle_optimizer(maker)

        with critic.toggle_model():
            fake, real = self.critic(self(batch[0]).detach()), self.critic(batch[0][:, :3])
            critic.zero_grad()
            self.manual_backward((F.softplus(fake) + F.softplus(-real)).mean())
            critic.step()
        self.log("loss", loss, on_epoch=True)
        if self.trainer.is_last_batch:
            self.lr_schedulers().step()
        return loss

    def configure_optimizers(self):
        maker = torch.optim.Adam([self.scale, *self.net.parameters()], 0.05)
        return [maker, torch.optim.SGD(self.critic.parameters(), 0.1, 0.9)], [halving(maker)]
