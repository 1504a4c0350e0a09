"""The module that scripts/compare trains."""

import math
from collections.abc import Callable

import torch
import torchmetrics
from torch import Tensor, nn
from torch.optim import lr_scheduler

import dtrainer as dt
from compare.configs import ModelConfig
from compare.data import FEATURES


class Net(dt.Module):
    """Predicts a number for each token.

    Args:
        config: Its layers, its optimizers and what it logs.
        monitor: The metric that a plateau scheduler follows.
        report: Called as `report(trainer, hook, *details)` from the module's hooks and steps.
    """

    def __init__(self, config: ModelConfig, monitor: str, report: Callable[..., None]) -> None:
        super().__init__()
        self.config, self.monitor, self.report = config, monitor, report
        self.needs_all_ranks = config.needs_all_ranks
        norm = nn.BatchNorm1d(6) if config.batch_norm else nn.Identity()
        self.body = nn.Sequential(nn.Linear(FEATURES, 6), norm, nn.Tanh(), nn.Dropout(config.dropout))
        self.head = nn.Linear(6, 1)
        if config.torchmetrics:
            # Training and validation share one object, which the trainer must keep apart.
            self.error = torchmetrics.MeanAbsoluteError()
            self.collection = torchmetrics.MetricCollection({"val_mse": torchmetrics.MeanSquaredError()})
        self.to(getattr(torch, config.dtype))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(x.flatten(0, 1))).view(len(x), -1).to(x.dtype)

    def loss(self, batch: list[Tensor], phase: str) -> Tensor:
        x, y, mask = batch
        prediction = self(x)
        if self.config.torchmetrics:
            self.error.update(prediction.detach(), y)
            self.log(f"{phase}_error", self.error)
            if phase == "val":
                self.collection.update(prediction, y)
                self.log_dict(self.collection)
        loss = self.mean((prediction - y).square(), mask)
        if self.needs_all_ranks:
            loss = loss + 0.1 * self.trainer.world.all_gather(prediction).mean().square()
        return loss

    def mean(self, errors: Tensor, mask: Tensor) -> Tensor:
        return errors.mean()

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor | None:
        return self.training_loss(batch, batch_idx, "train_loss")

    def training_loss(self, batch: list[Tensor], batch_idx: int, name: str) -> Tensor | None:
        config = self.config
        self.report(self.trainer, "training_step", name, batch_idx, batch[1].sum().item())
        # With needs_all_ranks, all ranks must return None in the same step.
        count = self.trainer.step if self.needs_all_ranks else batch_idx
        if config.none_every and count % config.none_every == 1:
            return None
        loss = self.loss(batch, "train")
        if config.nan_every and (batch_idx + self.trainer.epoch) % config.nan_every == 0:
            loss = loss * math.nan
        self.log("samples", len(batch[0]), reduce="sum")
        self.log("mean_input", batch[0].mean(), weight=self.batch_weight(batch))
        if config.logs_train_loss:
            self.log(name, 2 * loss.detach())
        return loss

    def validation_step(self, batch: list[Tensor], batch_idx: int, dataloader_idx: int) -> None:
        # How many batches run after a signal depends on timing, so a validation reports only its first.
        if self.trainer.sanity_checking or (batch_idx, dataloader_idx) == (0, 0):
            self.report(self.trainer, "validation_step", batch_idx, dataloader_idx)
        self.log("val_loss", self.loss(batch, "val"))
        self.log("val_draw", torch.rand(()), weight=batch_idx + 1)
        self.log("val_last_batch", batch_idx, reduce="max")

    def test_step(self, batch: list[Tensor]) -> None:
        self.log("test_loss", self.loss(batch, "test"))

    def predict_step(self, batch: list[Tensor], batch_idx: int) -> dict:
        return {"batch_idx": batch_idx, "prediction": self(batch[0]), "draw": torch.rand(())}

    def on_validation_start(self) -> None:
        self.report(self.trainer, "module.on_validation_start")

    def on_validation_end(self) -> None:
        self.report(self.trainer, "module.on_validation_end")

    def configure_optimizers(self) -> list:
        config = self.config
        optimizers = []
        for part in [self] if config.updates == "single" else [self.body, self.head]:
            if config.optimizer == "SGD":
                optimizers.append(torch.optim.SGD(part.parameters(), config.lr, momentum=0.9))
            else:
                optimizers.append(torch.optim.AdamW(part.parameters(), config.lr))
        schedules = [
            self.make_schedule(kind, optimizers[index % len(optimizers)])
            for index, kind in enumerate(config.schedulers)
        ]
        return optimizers + schedules

    def make_schedule(self, kind: str, optimizer: torch.optim.Optimizer) -> dt.Schedule:
        match kind:
            case "step":
                return dt.Schedule(lr_scheduler.ExponentialLR(optimizer, 0.95), every="step")
            case "cosine":
                return dt.Schedule(lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.total_steps), every="step")
            case "epoch":
                return dt.Schedule(lr_scheduler.StepLR(optimizer, 1, 0.7), every="epoch")
            case "plateau":
                plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.05)
                return dt.Schedule(plateau, monitor=self.monitor)
        raise ValueError(f"Unknown kind of scheduler: {kind!r}")


# The trainer looks at which methods and arguments a module has, so these two variations are classes.


class TokenNet(Net):
    """Its loss is a mean over the tokens that are not masked."""

    def batch_weight(self, batch: list[Tensor]) -> Tensor:
        return batch[2].sum()

    def mean(self, errors: Tensor, mask: Tensor) -> Tensor:
        # A batch of weight 0 has a NaN loss, which is allowed unless all ranks must run its backward pass.
        return (errors * mask).sum() / mask.sum().clamp(min=1 if self.needs_all_ranks else 0)


class AlternatingNet(Net):
    """Each of its two optimizers has a pass of its own."""

    def training_step(self, batch: list[Tensor], batch_idx: int, optimizer_idx: int) -> Tensor | None:
        return self.training_loss(batch, batch_idx, f"train_loss/{optimizer_idx}")


class AlternatingTokenNet(AlternatingNet, TokenNet):
    pass


def make_model(config: ModelConfig, monitor: str, report: Callable[..., None]) -> Net:
    if config.updates == "alternating":
        model_class = AlternatingTokenNet if config.weighs_tokens else AlternatingNet
    else:
        model_class = TokenNet if config.weighs_tokens else Net
    return model_class(config, monitor, report)
