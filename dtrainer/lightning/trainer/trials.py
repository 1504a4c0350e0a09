"""The finders' trials for a LightningModule. They are calls of a copy of the trainer."""

from __future__ import annotations

import copy
from typing import Any

from dtrainer.callbacks.base import Callback
from dtrainer.distributed import World
from dtrainer.finders.core_trials import CoreTrials
from dtrainer.finders.job import Job
from dtrainer.finders.trials import Measurement
from dtrainer.lightning.adapter.data import AdaptedData
from dtrainer.lightning.adapter.module import AdaptedModule
from dtrainer.lightning.support import base_class
from dtrainer.lightning.trainer.attributes import LightningAttributes
from dtrainer.lightning.trainer.call import PRECISIONS, LightningCall
from dtrainer.lightning.trainer.fit_call import LightningFitCall
from dtrainer.loggers.progress import Progress


class LightningTrials:
    """`call` is "fit", "validate", "test" or "predict"."""

    def __init__(self, trainer: Any, call: str = "fit") -> None:
        self._trainer = trainer
        self._call = call
        self.world: World = trainer._core.world

    def train(self, job: Job, steps: int, callback: Callback) -> None:
        trainer = self._copy_trainer(job, steps)
        trainer._trial_callbacks = [callback]
        # Hooks at an epoch's end may read what the validation has logged.
        trainer.limit_val_batches = 1 if trainer.limit_val_batches else 0
        self._run(trainer, job)

    def try_memory(self, job: Job, steps: int) -> Any:
        trainer = self._copy_trainer(job, steps)
        if job.model.automatic_optimization:
            trainer.accumulate_grad_batches = 2
        trainer.limit_train_batches = steps * trainer.accumulate_grad_batches
        for phase in ("val", "test", "predict"):
            if getattr(trainer, f"limit_{phase}_batches"):
                setattr(trainer, f"limit_{phase}_batches", steps)
        self._run(trainer, job)
        return trainer._core._attributes.loader_size

    def estimate(self, job: Job) -> Measurement | None:
        """This goes through `adapt`, which leaves out the hooks of optimization."""
        if self._call != "fit" or not job.model.automatic_optimization:
            return None
        core = copy.copy(self._trainer._core)
        vars(core).update(precision=PRECISIONS.get(self._trainer.precision, "fp32"), master_weights=False)
        datamodule = None if job.datamodule is None else AdaptedData(job.datamodule)
        return CoreTrials(core).estimate(Job(AdaptedModule(job.model), datamodule, job.loaders))

    def global_batch_size(self, batch_size: int) -> int:
        return batch_size * self._trainer.accumulate_grad_batches * self.world.size

    def say(self, text: str) -> None:
        Progress(self.world.is_main, self._trainer._shows_progress).info(text)

    def _copy_trainer(self, job: Job, steps: int) -> Any:
        original = self._trainer
        trainer = copy.copy(original)
        LightningAttributes.__init__(trainer)
        core = copy.copy(original._core)
        vars(core).update(
            _attributes=type(core._attributes)(is_trial=True), on_nonfinite="skip", devices=self.world.size
        )
        vars(trainer).update(
            _core=core,
            precision_plugin=copy.copy(original.precision_plugin),
            profiler=original._lightning.profilers.PassThroughProfiler(),
            callbacks=[],
            loggers=[original._lightning.loggers.logger.DummyLogger()] if original.loggers else [],
            _shows_progress=False,
            max_steps=steps,
            max_epochs=original.max_epochs or -1,  # The module may read it. The trial does not stop there.
            min_steps=None,
            min_epochs=0,
            num_sanity_val_steps=0,
            val_check_interval=1.0,
            check_val_every_n_epoch=1,
            _val_check_time_interval=None,
        )
        trainer._attach(self._call, job.model, job.loaders, job.datamodule)
        # These freeze layers. Others may write files.
        trainer.callbacks = [copy.deepcopy(each) for each in original.callbacks if base_class(each, "BaseFinetuning")]
        return trainer

    def _run(self, trainer: Any, job: Job) -> None:
        if self._call == "fit":
            LightningFitCall(trainer, job.loaders, None, None, restarts=None, is_restart=False).run()
        else:
            LightningCall(trainer, job.loaders, None, None).run()
