"""The trainers that are compared. Each trains a workload the way its own documentation does, with its defaults.

None of them wraps the model in DDP on one rank. `race.py` gives all of them dtrainer's scheduling policy for gloo.
"""

from __future__ import annotations

import contextlib
import functools
import os
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler, default_collate

import dtrainer as dt
from benchmarks.costs import tokens
from benchmarks.trial import Trial


def with_ddp(model: nn.Module) -> nn.Module:
    return DistributedDataParallel(model) if dist.get_world_size() > 1 else model


@contextlib.contextmanager
def as_plain_process_on_one_rank():
    """Accelerate, and so the Hugging Face Trainer, wraps the model in DDP whenever LOCAL_RANK is set."""
    with mock.patch.dict(os.environ):
        if dist.get_world_size() == 1:
            del os.environ["LOCAL_RANK"]
        yield


def shard_by_hand(model: nn.Module) -> None:
    """Shard the built-in GPT as the FSDP2 tutorial does."""
    from torch.distributed.fsdp import fully_shard

    for block in model.gpt.blocks:
        fully_shard(block)
    fully_shard(model)


def by_hand_sharded(trial: Trial) -> None:
    """The baseline for FSDP. Its mixed precision is autocast, as dtrainer's is."""
    shard_by_hand(trial.model.to(trial.device))
    by_hand(trial, wrap=False)


def by_hand(trial: Trial, wrap: bool = True, compile: bool = False) -> None:
    """The baseline: a plain PyTorch loop with no logging, progress bar, checkpoints or checks."""
    work, device, sampler = trial.work, trial.device, DistributedSampler(trial.dataset)
    model = trial.model.to(device)
    model = with_ddp(model) if wrap else model
    model = torch.compile(model) if compile else model
    optimizer, loader = trial.optimizer(), trial.loader(sampler=sampler)
    for epoch in range(work.epochs):
        sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            if device.type == "cuda":
                with torch.autocast("cuda", torch.bfloat16, enabled=work.bf16):
                    loss = model(batch.to(device, non_blocking=True))
            else:
                loss = model(batch)
            loss.backward()
            if work.clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), work.clip_norm)
            optimizer.step()


def dtrainer(trial: Trial, parallel: type = dt.DDP, **settings: bool) -> None:
    class Model(dt.Module):
        def __init__(self):
            super().__init__()
            self.model = trial.model

        def training_step(self, batch):
            return self.model(batch)

        def configure_optimizers(self):
            return trial.optimizer()

    trainer = dt.Trainer(
        trial.folder,
        max_epochs=trial.work.epochs,
        gradient_clip_norm=trial.work.clip_norm,
        precision="bf16" if trial.work.bf16 else "fp32",
        device=trial.device.type,
        parallel=parallel(),
        log_every="10 steps" if trial.work.is_gpt and trial.device.type == "cpu" else "50 steps",
        **settings,
    )
    trainer.fit(Model(), trial.loader(shuffle=True))


def lightning(trial: Trial, use_dtrainer: bool = False) -> None:
    import lightning as L

    from dtrainer.lightning import Trainer

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = trial.model

        def training_step(self, batch):
            loss = self.model(batch)
            self.log("train_loss", loss)
            return loss

        def configure_optimizers(self):
            return trial.optimizer()

    trainer = (Trainer if use_dtrainer else L.Trainer)(
        default_root_dir=trial.folder,
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy="ddp" if dist.get_world_size() > 1 else "auto",
        max_epochs=trial.work.epochs,
    )
    trainer.fit(Model(), trial.loader(shuffle=True))


@as_plain_process_on_one_rank()
def hugging_face(trial: Trial) -> None:
    import transformers

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = trial.model

        def forward(self, batch):
            return {"loss": self.model(batch)}

    arguments = transformers.TrainingArguments(
        str(trial.folder),
        num_train_epochs=trial.work.epochs,
        per_device_train_batch_size=trial.work.batch_size,
        max_grad_norm=0,  # No other contender clips this workload.
        use_cpu=True,
        ddp_backend="gloo" if dist.get_world_size() > 1 else None,
        remove_unused_columns=False,
        report_to="none",
    )
    transformers.Trainer(
        Model(),
        arguments,
        data_collator=lambda samples: {"batch": default_collate(samples)},
        train_dataset=trial.dataset,
        optimizers=(trial.optimizer(), None),
    ).train()


@as_plain_process_on_one_rank()
def accelerate(trial: Trial) -> None:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(trial.model, trial.optimizer(), trial.loader(shuffle=True))
    for _ in range(trial.work.epochs):
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(model(batch))
            optimizer.step()


def ignite(trial: Trial) -> None:
    from ignite.engine import Engine, Events

    model, optimizer, sampler = with_ddp(trial.model), trial.optimizer(), DistributedSampler(trial.dataset)

    def step(engine, batch):
        optimizer.zero_grad()
        loss = model(batch)
        loss.backward()
        optimizer.step()
        return loss.item()

    engine = Engine(step)
    engine.add_event_handler(Events.EPOCH_STARTED, lambda: sampler.set_epoch(engine.state.epoch))
    engine.run(trial.loader(sampler=sampler), max_epochs=trial.work.epochs)


BASELINE, SHARDED_BASELINE, TOKENS_BASELINE = "Hand-written loop", "Hand-written FSDP loop", "Hand-written token loop"
CONTENDERS = {
    BASELINE: by_hand,
    "dtrainer": dtrainer,
    "dtrainer, deterministic": functools.partial(dtrainer, deterministic=True),
    TOKENS_BASELINE: tokens.by_hand,
    "dtrainer, tokens": tokens.dtrainer,
    "Hand-written, compiled": functools.partial(by_hand, compile=True),
    "dtrainer, compiled": functools.partial(dtrainer, compile=True),
    SHARDED_BASELINE: by_hand_sharded,
    "dtrainer, FSDP": functools.partial(dtrainer, parallel=dt.FSDP),
    "Lightning": lightning,
    "dtrainer.lightning": lambda trial: lightning(trial, use_dtrainer=True),
    "Hugging Face Trainer": hugging_face,
    "Accelerate": accelerate,
    "Ignite": ignite,
}
PEERS = ["Lightning", "Hugging Face Trainer", "Accelerate", "Ignite"]
