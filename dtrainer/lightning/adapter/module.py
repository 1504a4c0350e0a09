"""What `adapt` makes of a LightningModule, for `dt.Trainer`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from dtrainer import _compat
from dtrainer.lightning import optimizers
from dtrainer.lightning.adapter.callback import LightningHooks
from dtrainer.lightning.adapter.data import AdaptedData
from dtrainer.lightning.adapter.logs import Logs
from dtrainer.lightning.code_names import gathers_in_training
from dtrainer.lightning.proxy import TrainerProxy
from dtrainer.lightning.steps import LightningSteps
from dtrainer.lightning.support import DATA_HOOKS, defines
from dtrainer.module import DataModule
from dtrainer.trainer_view import TrainerView


class AdaptedModule(LightningSteps):
    """Its `log` calls go to the trainer's rows, and its schedulers are the trainer's."""

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        vars(self).update(hparams=_compat.logged_hparams(original))
        self.own_datamodule = AdaptedData(original) if any(defines(original, hook) for hook in DATA_HOOKS) else None
        self.own_callbacks = (LightningHooks(self._hook_caller),)

    @contextmanager
    def around_call(self, trainer: TrainerView, call: str, datamodule: DataModule | None) -> Iterator[None]:
        original = self._original
        proxy = TrainerProxy(trainer, call, getattr(datamodule, "_original", datamodule))
        self.training = original.training
        # These hooks often change weights. A rank without a batch would skip them, and its weights would then differ.
        batch_hooks = ("on_train_batch_start", "on_after_backward", "on_train_batch_end")
        has_batch_hooks = any(defines(original, hook) for hook in batch_hooks)
        is_at_risk = has_batch_hooks and not hasattr(original, "needs_all_ranks")
        # A loss over all ranks' batches has no right value in a short step, so that step is dropped.
        drops_batches = is_at_risk and call == "fit" and trainer.world.size > 1 and gathers_in_training(original)
        self.repeats_batches = self.once_dropped_batches = is_at_risk and not drops_batches
        self.needs_all_ranks = getattr(original, "needs_all_ranks", drops_batches)
        self.save_frozen_weights = getattr(original, "save_frozen_weights", self.save_frozen_weights)
        if has_batch_hooks and call == "fit":
            trainer.world.warn_of_rank_dependence(
                "the results",
                "on_train_batch_start and on_train_batch_end run on each rank for its own batches.",
            )
        with self._calling_hooks(call, proxy, Logs(self, proxy)), ExitStack() as stack:
            for module in self._lightning_modules():  # They get their trainer back, and so still work under Lightning.
                stack.callback(vars(module).update, _trainer=vars(module)["_trainer"])
                vars(module).update(_trainer=proxy)
            yield
            original.teardown(call)

    def configure_optimizers(self) -> list[Any]:
        optimizer, schedulers = optimizers.configure(self._original)
        self._hook_caller.trainer.lr_scheduler_configs.extend(schedulers)
        return [optimizer, *(each.as_schedule() for each in schedulers)]

    def after_evaluation(self) -> None:
        hooks = self._hook_caller
        assert isinstance(hooks.logs, Logs)
        hooks.logs.end_evaluation()
        hooks.call(f"on_{hooks.phase}_epoch_end")
        # If a row is written, the callback does this after it, so that the last hook finds it in callback_metrics.
        if hooks.trainer.sanity_checking or hooks.trainer.predicting:
            hooks.call(f"on_{hooks.phase}_end")
