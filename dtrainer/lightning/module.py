"""A LightningModule as a `dt.Module`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from dtrainer import _compat
from dtrainer.errors import UsageError, listing
from dtrainer.lightning import optimizers
from dtrainer.lightning.callback import LightningHooks
from dtrainer.lightning.data import AdaptedData
from dtrainer.lightning.hooks import HookCaller
from dtrainer.lightning.logs import Logs
from dtrainer.lightning.proxy import TrainerProxy
from dtrainer.lightning.support import DATA_HOOKS, STEPS, base_class, defines
from dtrainer.metrics.torchmetrics_state import is_metric
from dtrainer.module import DataModule, Module
from dtrainer.trainer_view import TrainerView


class AdaptedModule(Module):
    """Shares the original's submodules, parameters and buffers, so that each has the same name in both."""

    _original: Any

    def __init__(self, original: Any) -> None:
        super().__init__()
        _compat.share_members(self, original)
        # Through vars, since plain assignment would register the original as a submodule.
        vars(self).update(_original=original, training=original.training)
        # A step that the original lacks must be missing here too. Lightning's default predict_step works.
        vars(self).update({step: None for step in STEPS if step != "predict_step" and not defines(original, step)})
        if hasattr(original, "batch_weight"):
            vars(self).update(batch_weight=original.batch_weight)
        vars(self).update(hparams=_compat.logged_hparams(original))
        self._hook_caller = HookCaller(original)
        self.own_datamodule = AdaptedData(original) if any(defines(original, hook) for hook in DATA_HOOKS) else None
        self.own_callbacks = (LightningHooks(self._hook_caller),)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._original(*args, **kwargs)

    def train(self, mode: bool = True) -> AdaptedModule:
        self._original.train(mode)
        self.training = mode
        return self

    def to(self, *args: Any, **kwargs: Any) -> AdaptedModule:
        self._original.to(*args, **kwargs)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._original.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, **kwargs: Any) -> Any:  # type: ignore[override]
        return self._original.load_state_dict(state_dict, strict and self._original.strict_loading, **kwargs)

    def _state_owner(self) -> Any:
        return self._original

    @contextmanager
    def _call_context(self, trainer: TrainerView, call: str, datamodule: DataModule | None) -> Iterator[None]:
        original = self._original
        proxy = TrainerProxy(trainer, call, getattr(datamodule, "_original", datamodule))
        self.training = original.training
        # These hooks often change weights. A rank without a batch would skip them, and its weights would then differ.
        has_batch_hooks = defines(original, "on_train_batch_start") or defines(original, "on_train_batch_end")
        is_at_risk = has_batch_hooks and call == "fit" and trainer.world.size > 1
        self.needs_all_ranks = getattr(original, "needs_all_ranks", is_at_risk)
        self.save_frozen_weights = getattr(original, "save_frozen_weights", self.save_frozen_weights)
        if has_batch_hooks and call == "fit":
            trainer.world.warn_of_rank_dependence(
                "the results",
                "on_train_batch_start and on_train_batch_end run on each rank for its own batches, and on several "
                "ranks the trainer may drop an epoch's last batches for them.",
                key="needs_all_ranks",
            )
        with self._hook_caller.during_call(proxy, Logs(self, proxy)), ExitStack() as stack:
            for module in original.modules():
                if base_class(module, "LightningModule"):
                    stack.enter_context(self._attached(module, proxy))
            yield
            original.teardown(call)

    @contextmanager
    def _attached(self, module: Any, proxy: TrainerProxy) -> Iterator[None]:
        """Redirect the module's `trainer` and `log`, and restore them so that it still works under Lightning."""
        attributes = vars(module)
        before = attributes["_trainer"]
        attributes.update(_trainer=proxy, log=self._log, log_dict=self._log_dict)
        try:
            yield
        finally:
            attributes.update(_trainer=before)
            del attributes["log"], attributes["log_dict"]

    def _log(self, *args: Any, **kwargs: Any) -> None:
        if self._log_entries is not None:  # It is None in a copy of the module, whose logs go nowhere.
            self._hook_caller.logs.log(*args, **kwargs)

    def _log_dict(self, dictionary: Any, *args: Any, **kwargs: Any) -> None:
        # A MetricCollection is logged as one object, since its members may share their state.
        for name, value in [("", dictionary)] if is_metric(dictionary) else dictionary.items():
            self._log(name, value, *args, **kwargs)

    def configure_optimizers(self) -> list[Any]:
        optimizer, schedulers = optimizers.configure(self._original)
        self._hook_caller.proxy.lr_scheduler_configs.extend(schedulers)
        return [optimizer, *(each.as_schedule() for each in schedulers)]

    def training_step(self, batch: Any, batch_idx: int) -> Tensor | None:
        original, hooks = self._original, self._hook_caller
        hooks.end_training_batch()  # That of the step's previous micro-batch.
        hooks.logs.in_step, hooks.logs.batch = True, batch
        batch = original.on_after_batch_transfer(batch, 0)
        if original.on_train_batch_start(batch, batch_idx) == -1:
            raise UsageError(
                "on_train_batch_start returned -1, and dtrainer does not cut an epoch short. "
                "Set limit_train_batches, or return None from training_step to skip a batch."
            )
        output = hooks.call_with_batch("training_step", batch, batch_idx, 0)
        if isinstance(output, Mapping) and "loss" not in output:
            raise UsageError(f"training_step returned a dict with {listing(output) or 'no keys'}; expected loss too.")
        outputs = dict(output) if isinstance(output, Mapping) else {} if output is None else {"loss": output}
        loss = outputs.get("loss")
        if isinstance(loss, Tensor):
            original.on_before_backward(loss)
            outputs["loss"] = loss.detach()
        hooks.open_batch, hooks.logs.batch = (outputs, batch, batch_idx), None
        return loss

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int) -> Any:
        hooks, phase = self._hook_caller, self._hook_caller.phase
        batch = self._original.on_after_batch_transfer(batch, dataloader_idx)
        hooks.call_with_batch(f"on_{phase}_batch_start", batch, batch_idx, dataloader_idx)
        output = hooks.call_with_batch(f"{phase}_step", batch, batch_idx, dataloader_idx)
        hooks.call_with_batch(f"on_{phase}_batch_end", output, batch, batch_idx, dataloader_idx)
        return output

    test_step = predict_step = validation_step

    def _on_evaluation_start(self) -> None:
        self._hook_caller.start_evaluation()

    def on_validation_end(self) -> None:
        self._hook_caller.logs.end_loader()

    def _on_evaluation_end(self) -> None:
        hooks = self._hook_caller
        hooks.end_evaluation_epoch()
        # If a row is written, the callback does this after it, so that the last hook finds it in callback_metrics.
        if hooks.proxy.sanity_checking or hooks.proxy.predicting:
            hooks.end_evaluation()
