"""The training loops that are compared. Each trains a `Trial` in the way that its documentation shows.

`compile` is False, True or a mode of `torch.compile`. The peers run on one rank, with their progress bars, summaries
and checkpoints off. `dt.Trainer` keeps its own on.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler, default_collate

import dtrainer as dt
from benchmarks.trial import Trial


def _mode(compile: bool | str) -> str | None:
    return compile if isinstance(compile, str) else None


def shard_by_hand(model: nn.Module) -> None:
    """Shard the built-in GPT as the FSDP2 tutorial does."""
    from torch.distributed.fsdp import fully_shard

    for block in model.gpt.blocks:
        fully_shard(block)
    fully_shard(model)


def by_hand(trial: Trial, compile: bool | str = False, shard: bool = False) -> None:
    """The baseline: a plain PyTorch loop with no logging, progress bar, checkpoints or checks."""
    model = trial.model.to(trial.device)
    if shard:
        shard_by_hand(model)
    elif trial.ranks > 1:
        model = DistributedDataParallel(model)
    if compile:
        model = torch.compile(model, mode=_mode(compile))
    optimizer = trial.optimizer()
    scheduler = trial.scheduler(optimizer)
    sampler = DistributedSampler(trial.dataset) if trial.ranks > 1 else None
    loader = trial.loader(sampler)

    for epoch in range(trial.epochs):
        if sampler:
            sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            if trial.is_on_gpu:
                with torch.autocast("cuda", torch.bfloat16):
                    loss = model([part.to(trial.device, non_blocking=True) for part in batch])
            else:
                loss = model(batch)
            loss.backward()
            if trial.work.clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), trial.work.clip_norm)
            optimizer.step()
            if scheduler:
                scheduler.step()


class TrialModule(dt.Module):
    def __init__(self, trial: Trial) -> None:
        super().__init__()
        self.trial = trial
        self.model = trial.model

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.model(batch)

    def configure_optimizers(self) -> Any:
        optimizer = self.trial.optimizer()
        if scheduler := self.trial.scheduler(optimizer):
            return optimizer, dt.Schedule(scheduler, every="step")
        return optimizer


def dtrainer(trial: Trial, module: type[TrialModule] = TrialModule, **settings: Any) -> None:
    trainer = dt.Trainer(
        trial.folder / "run",
        max_epochs=trial.epochs,
        accumulate_grad_batches=trial.work.accumulation,
        gradient_clip_norm=trial.work.clip_norm,
        log_every=f"{trial.work.log_every_steps} steps",
        precision="bf16" if trial.is_on_gpu else "fp32",
        device=trial.device.type,
        **settings,
    )
    trainer.fit(module(trial), trial.loader())


def lightning(trial: Trial, compile: bool | str = False, use_dtrainer: bool = False, **settings: Any) -> None:
    """One Lightning script, with Lightning's trainer or with `dtrainer.lightning.Trainer`."""
    import lightning as L

    if use_dtrainer:
        from dtrainer.lightning import Trainer
    else:
        from lightning import Trainer

    class Model(L.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = trial.model

        def training_step(self, batch: list[Tensor]) -> Tensor:
            loss = self.model(batch)
            self.log("train_loss", loss)
            return loss

        def configure_gradient_clipping(self, *arguments: Any, **options: Any) -> None:
            # In mixed precision, Lightning refuses `gradient_clip_val` for a fused optimizer.
            nn.utils.clip_grad_norm_(self.parameters(), trial.work.clip_norm)

        def configure_optimizers(self) -> Any:
            optimizer = trial.optimizer()
            return [optimizer], [{"scheduler": trial.scheduler(optimizer), "interval": "step"}]

    if compile:
        trial.model.compile(mode=_mode(compile))
    trainer = Trainer(
        default_root_dir=trial.folder,
        accelerator=trial.device.type,
        devices=1,
        precision="bf16-mixed" if trial.is_on_gpu else "32-true",
        max_epochs=trial.epochs,
        logger=L.pytorch.loggers.CSVLogger(trial.folder),
        log_every_n_steps=trial.work.log_every_steps,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        **settings,
    )
    trainer.fit(Model(), trial.loader())


def hugging_face_settings(is_on_gpu: bool) -> dict[str, Any]:
    """Return the arguments that spare the Hugging Face Trainer, and TRL's, all work that is not training."""
    return {
        "use_cpu": not is_on_gpu,
        "bf16": is_on_gpu,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
        "logging_steps": 50,
        "logging_nan_inf_filter": False,  # It would wait for the device in every step.
    }


def hugging_face(trial: Trial, compile: bool = False) -> None:
    import transformers

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = trial.model

        def forward(self, batch: list[Tensor]) -> dict[str, Tensor]:
            return {"loss": self.model(batch)}

    arguments = transformers.TrainingArguments(
        str(trial.folder),
        num_train_epochs=trial.epochs,
        per_device_train_batch_size=trial.work.batch_size,
        max_grad_norm=trial.work.clip_norm,
        dataloader_num_workers=trial.loader_workers,
        accelerator_config={"non_blocking": trial.is_on_gpu},
        remove_unused_columns=False,
        torch_compile=compile,
        **hugging_face_settings(trial.is_on_gpu),
    )
    model = Model().to(trial.device)
    optimizer = trial.optimizer()
    trainer = transformers.Trainer(
        model,
        arguments,
        data_collator=lambda samples: {"batch": default_collate(samples)},
        train_dataset=trial.dataset,
        optimizers=(optimizer, trial.scheduler(optimizer)),
    )
    trainer.train()
