"""The trials of `dt.Trainer`. They are runs with `fast_dev_run`, by a copy of the trainer."""

from __future__ import annotations

import copy
import math
from typing import Any

from dtrainer.callbacks.base import Callback
from dtrainer.calls.attributes import LoaderSize, TrainerAttributes
from dtrainer.distributed import World
from dtrainer.finders.job import Job
from dtrainer.finders.trials import Measurement
from dtrainer.loggers.progress import Progress

_FOR_MEMORY = {"accumulate_grad_batches": 2, "global_batch_size": None, "limit_train_batches": None}
"""A step's second batch runs while the gradients of its first exist, and later ones need no more than that."""


class CoreTrials:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.world: World = trainer.world

    def train(self, job: Job, steps: int, callback: Callback) -> None:
        trainer = self._copy_trainer(job, steps, callbacks=[callback], log_every="1 step", validate_every=None)
        trainer._attributes.min_batches_per_step = self._trainer._attributes.min_batches_per_step
        trainer.fit(job.model, job.loaders["train"], datamodule=job.datamodule)

    def try_memory(self, job: Job, steps: int) -> LoaderSize | None:
        trainer = self._copy_trainer(job, steps, **_FOR_MEMORY)
        trainer.fit(job.model, job.loaders["train"], job.loaders["val"], datamodule=job.datamodule)
        return trainer._attributes.loader_size

    def estimate(self, job: Job) -> Measurement | None:
        trainer = self._copy_trainer(job, 2, compile=False, **_FOR_MEMORY)
        is_for_gpu = self.world.device.type != "cpu"
        estimate = trainer._estimate(job.model, job.loaders["train"], job.datamodule, 1, is_for_gpu)
        return None if estimate.peak is None else Measurement(estimate.peak, trainer._attributes.loader_size)

    def global_batch_size(self, batch_size: int) -> int:
        trainer, ranks = self._trainer, self.world.data.size
        batches = max(trainer.accumulate_grad_batches, math.ceil(trainer._attributes.min_batches_per_step / ranks))
        return trainer.global_batch_size or batch_size * batches * ranks

    def say(self, text: str) -> None:
        Progress(self.world.is_main, self._trainer.progress).info(text)

    def _copy_trainer(self, job: Job, steps: int, **settings: Any) -> Any:
        for datamodule in (job.datamodule, job.model.own_datamodule):
            if datamodule is not None:
                datamodule.sample_budget = None
        trainer = copy.copy(self._trainer)
        callbacks = [copy.copy(each) for each in trainer.callbacks if each._runs_in_trials]
        vars(trainer).update(
            _attributes=TrainerAttributes(is_trial=True),
            fast_dev_run=steps,
            max_steps=max(steps, trainer.max_steps or 0),
            callbacks=callbacks,
            loggers=(),
            progress=False,
            devices=self.world.size,
            on_nonfinite="skip",
            on_spike="train",
            load_best_model_at_end=False,
        )
        vars(trainer).update(settings)
        return trainer
