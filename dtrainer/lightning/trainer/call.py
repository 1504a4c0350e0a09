"""One call of `fit`, `validate`, `test` or `predict`: its set-up, its end, and the host that dt.Trainer talks to."""

from __future__ import annotations

import hashlib
import math
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from dtrainer.data.source import length_of
from dtrainer.errors import add_note
from dtrainer.hosting import RoughPosition
from dtrainer.lightning.profiling import Profiling
from dtrainer.lightning.support import base_class
from dtrainer.lightning.trainer import checkpoints, csv_history, internals
from dtrainer.lightning.trainer.attributes import LightningAttributes
from dtrainer.lightning.trainer.data import HostedData, get_random_state
from dtrainer.lightning.trainer.fit_hooks import FitHooks
from dtrainer.lightning.trainer.module import HostedModule
from dtrainer.lightning.trainer.results import Results

_PHASES = {"fit": "val", "validate": "val", "test": "test", "predict": "predict"}
PRECISIONS = {"bf16-mixed": "bf16", "16-mixed": "fp16"}
_UNEVEN_NOTE = (
    "In an evaluation, dtrainer repeats no sample, so a rank may have fewer batches than another, or none. If that is "
    "the cause, set needs_all_ranks = True on the LightningModule."
)


class LightningCall:
    """Runs `validate`, `test` or `predict`. `LightningFitCall` adds what training needs.

    Args:
        trainer: Its module, datamodule and `state.fn` are set.
        loaders: Those that were passed to the call, by phase.
        checkpoint: The contents of `ckpt_path`, or None.
        compiler: See `HostedModule`.
    """

    position: Mapping[str, Any] | RoughPosition | None = None

    def __init__(
        self,
        trainer: LightningAttributes,
        loaders: Mapping[str, Any],
        checkpoint: dict[str, Any] | None,
        compiler: Callable[[Any], Any] | None,
    ) -> None:
        self.trainer, self.checkpoint, self._compiler = trainer, checkpoint, compiler
        self.name, self.world = str(trainer.state.fn.value), trainer._core.world
        saved = (checkpoint or {}).get(checkpoints.KEY, {})
        # The seed follows from the caller's generator, however that was seeded.
        own_state = self.world.broadcast(get_random_state())
        self.seed = int.from_bytes(hashlib.blake2b(own_state["torch"].numpy().tobytes(), digest_size=7).digest(), "big")
        # An evaluation sets up its data as the training did, so that a datamodule makes the same split.
        self.setup_state = saved.get("setup_state") or trainer._setup_state or own_state
        self.data = HostedData(trainer, loaders, self.setup_state, self._set_up)
        self.model = HostedModule(trainer, compiler)
        self.hooks = self.model._hook_caller
        self.fit_hooks = FitHooks(trainer, self.hooks, self.data, self._start_fit)

    def run(self) -> None:
        trainer, core = self.trainer, self.trainer._core
        vars(core).update(self._core_settings(), _host=self)
        trainer._evaluated_batches = 0
        trainer._call, self.model.call_context = self, self._in_core_call
        try:
            getattr(core, self.name)(self.model, datamodule=self.data)
            trainer.state.status = trainer._lightning.trainer.states.TrainerStatus.FINISHED
        finally:
            trainer._call, trainer.state.stage, trainer._is_handling_exception = None, None, False
            vars(core).update(_host=None, callbacks=[])
            core._model = core._datamodule = None
            # dt.Trainer has restored the generators, and the next call needs a new seed and a new split.
            torch.rand((), device="cpu"), random.random(), np.random.random()

    def _core_settings(self) -> dict[str, Any]:
        trainer = self.trainer
        return {
            "seed": self.seed,
            "callbacks": [self.fit_hooks, *trainer._trial_callbacks],
            "precision": PRECISIONS.get(trainer.precision, "fp32"),
            "master_weights": False,  # Lightning trains each weight in the dtype that it has.
            "progress": trainer._shows_progress and trainer._own_progress_bar is None,
            "limit_val_batches": self._over_all_ranks(getattr(trainer, f"limit_{_PHASES[self.name]}_batches")),
        }

    def _over_all_ranks(self, batches: int | float) -> int | float:
        return batches * self.world.size if isinstance(batches, int) else batches

    @contextmanager
    def _in_core_call(self) -> Iterator[None]:
        trainer, model = self.trainer, self.model
        self.results = self.fit_hooks.results = Results(model, trainer)
        log = torch.compiler.disable(self.results.receive) if self._compiler else self.results.receive
        with model._calling_hooks(self.name, trainer, self.results, log), ExitStack() as stack:
            for callback in trainer.callbacks:
                vars(callback).update(log=model._original.log, log_dict=model._original.log_dict)
                stack.callback(_remove_log_methods, callback)
            try:
                yield
                self._tear_down()
            except BaseException as error:
                self._report(error)
                raise

    # Before the loop

    def _set_up(self) -> None:
        """Everything up to `configure_optimizers`."""
        trainer, module, stage = self.trainer, self.trainer.lightning_module, self.trainer.state.fn
        for each in self.model._lightning_modules():
            internals.set_device(each, self.world.device)
        # W&B must start first, to see the others' files.
        for logger in sorted(trainer.loggers, key=lambda each: not base_class(each, "WandbLogger")):
            csv_history.start_logger(logger, self.world.is_main, continues=self.checkpoint is not None)
        trainer._log_dir = None
        trainer._log_dir = self.world.broadcast(trainer.log_dir if self.world.is_main else None)
        internals.set_up_profiler(trainer)
        if not base_class(trainer.profiler, "PassThroughProfiler"):
            self.hooks.profiling = Profiling(trainer.profiler)
        if trainer.datamodule is not None:
            trainer.datamodule.setup(stage=stage)
        for callback in trainer.callbacks:
            callback.setup(trainer, module, stage=stage)
        module.setup(stage=stage)
        with trainer.precision_plugin.module_init_context():
            module.configure_model()
        if self.checkpoint is not None:
            self._restore_model(self.checkpoint)
        trainer.precision_plugin.convert_module(module)
        if trainer._sync_batchnorm and self.world.size > 1:
            torch.nn.SyncBatchNorm.convert_sync_batchnorm(module)
        trainer._forget_metrics()
        if self.name != "fit":
            self._log_hyperparameters()

    def _restore_model(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.restore_model(self.trainer, checkpoint)
        self.checkpoint = None

    def _start_fit(self) -> None:
        raise NotImplementedError

    def _log_hyperparameters(self) -> None:
        if self.trainer.enable_autolog_hparams:
            internals.log_hyperparameters(self.trainer)

    # After the loop

    def _tear_down(self) -> None:
        trainer, module, stage = self.trainer, self.trainer.lightning_module, self.trainer.state.fn
        self._leave_device()
        if trainer.datamodule is not None:
            trainer.datamodule.teardown(stage=stage)
        for callback in trainer.callbacks:
            callback.teardown(trainer, module, stage=stage)
        module.teardown(stage=stage)
        trainer._checkpoint_io.teardown()
        for logger in trainer.loggers:
            logger.finalize("success")
        self.hooks.profiling.stop()
        trainer.profiler.describe()

    def _leave_device(self) -> None:
        """Scripts count on Lightning's habit of leaving the module on the CPU, and the GPU free."""
        if self.trainer._is_sharded:
            return
        self.trainer.lightning_module.cpu()
        for state in (each for optimizer in self.trainer.optimizers for each in optimizer.state.values()):
            if isinstance(state, dict):
                state.update({key: value.cpu() for key, value in state.items() if isinstance(value, torch.Tensor)})

    def _report(self, error: BaseException) -> None:
        trainer = self.trainer
        trainer.state.status = trainer._lightning.trainer.states.TrainerStatus.INTERRUPTED
        trainer._is_handling_exception = True
        self.hooks.profiling.stop()
        if isinstance(error, Exception) and self.model.may_be_uneven and trainer.evaluating:
            add_note(error, _UNEVEN_NOTE)
        self.hooks.call_callbacks("on_exception", error)
        if trainer.datamodule is not None:
            trainer.datamodule.on_exception(error)
        for logger in trainer.loggers:
            logger.finalize("failed")

    # The members of `Host`

    def set_lengths(self, phase: str, batches: list[int | None]) -> None:
        size, loop = self.world.size, self.trainer.predict_loop
        self.trainer._lengths[phase] = [math.inf if each is None else math.ceil(each / size) for each in batches]
        if members := self.data.combined_loaders.get(phase):  # Lightning counts the batches of each.
            (most,) = self.trainer._lengths[phase]
            lengths = [length_of(each) for each in members]
            self.trainer._lengths[phase] = [most if n is None else min(most, math.ceil(n / size)) for n in lengths]
        if phase == "predict":
            loop.by_loader, loop.epoch_batch_indices = [[] for _ in batches], [[] for _ in batches]

    def progress_values(self, of_evaluation: bool) -> Mapping[str, float]:
        is_evaluated = self.trainer._is_bar_metric_evaluated
        values = self.trainer.progress_bar_metrics
        return {name: value for name, value in values.items() if is_evaluated[name] == of_evaluation}


def _remove_log_methods(callback: Any) -> None:
    for name in ("log", "log_dict"):
        vars(callback).pop(name, None)
