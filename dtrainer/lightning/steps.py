"""A LightningModule's step methods, with the hooks around them, as those of a `dt.Module`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor

from dtrainer import _compat
from dtrainer.data.micro_batch import MicroBatch
from dtrainer.errors import UsageError, listing
from dtrainer.hosting import AdapterHooks
from dtrainer.lightning.hooks import HookCaller, OpenBatch
from dtrainer.lightning.log_calls import LogReceiver, redirecting_logs
from dtrainer.lightning.support import STEPS, base_class, defines
from dtrainer.module import Module


class LightningSteps(Module, AdapterHooks):
    """Shares the original's submodules, parameters and buffers, so that each has the same name in both.

    `adapt` returns one subclass, and `dtrainer.lightning.Trainer` uses another.
    """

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
        self._hook_caller = HookCaller(original)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._original(*args, **kwargs)

    def train(self, mode: bool = True) -> LightningSteps:
        self._original.train(mode)
        self.training = mode
        return self

    def to(self, *args: Any, **kwargs: Any) -> LightningSteps:
        self._original.to(*args, **kwargs)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._original.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, **kwargs: Any) -> Any:  # type: ignore[override]
        return self._original.load_state_dict(state_dict, strict and self._original.strict_loading, **kwargs)

    def adapted_module(self) -> Any:
        return self._original

    def _lightning_modules(self) -> list[Any]:
        return [module for module in self._original.modules() if base_class(module, "LightningModule")]

    @contextmanager
    def _calling_hooks(self, call: str, trainer: Any, logs: LogReceiver, log: Any = None) -> Iterator[None]:
        """The context of a call, in which `trainer` is what the hooks get. `log` takes the place of `logs.log`."""
        modules = self._lightning_modules()
        with self._hook_caller.during_call(call, trainer, logs), redirecting_logs(modules, log or logs.log):
            self.moves_batches = self._hook_caller.moves_batches
            if call == "fit" and self.repeats_batches and logs.world.size > 1:
                self._hook_caller.watch_repeats()
            yield

    def training_step(self, batch: Any, batch_idx: int, _micro_batch: MicroBatch | None = None) -> Tensor | None:
        hooks, batch_idx = self._hook_caller, self._shown_index(batch_idx)
        if _micro_batch is None:  # The trainer only needs the model to run.
            with hooks.logs.discarding():
                return as_outputs(self._run_step("training_step", self._transfer(batch, 0), batch_idx, 0)).get("loss")
        hooks.end_training_batch()  # That of the step's previous micro-batch.
        if hooks.repeats:
            hooks.repeats.before_batch(batch, _micro_batch)
        if batch is None:
            self._skip_training_batch(batch_idx)
            return None
        with hooks.repeating() if _micro_batch.is_repeat else nullcontext():
            hooks.logs.in_step = True
            hooks.logs.batch = batch = self._transfer(batch, 0)
            if not self._start_training_batch(batch, batch_idx, _micro_batch):
                return None
            with hooks.repeats.in_repeated_step() if hooks.repeats and _micro_batch.is_repeat else nullcontext():
                loss, outputs = self._train_on(batch, batch_idx, _micro_batch)
        hooks.open_batch = OpenBatch(outputs, batch, batch_idx, _micro_batch.is_repeat)
        return loss

    def _start_training_batch(self, batch: Any, batch_idx: int, micro_batch: MicroBatch) -> bool:
        """Return whether to train on it."""
        if self._hook_caller.call("on_train_batch_start", batch, batch_idx) == -1:
            raise UsageError(
                "on_train_batch_start returned -1, and adapt does not cut an epoch short. Use "
                "dtrainer.lightning.Trainer, or return None from training_step to skip a batch."
            )
        return True

    def _skip_training_batch(self, batch_idx: int) -> None:
        """The loader has yielded None."""

    def _train_on(self, batch: Any, batch_idx: int, micro_batch: MicroBatch) -> tuple[Tensor | None, dict[str, Any]]:
        """Return the loss for the trainer's backward pass, and the `outputs` for `on_train_batch_end`."""
        outputs = as_outputs(self._run_step("training_step", batch, batch_idx, 0))
        if isinstance(loss := outputs.get("loss"), Tensor):
            self._hook_caller.call("on_before_backward", loss)
            outputs["loss"] = loss.detach()
        return loss, outputs

    def after_backward(self) -> None:
        hooks = self._hook_caller
        if hooks.open_batch and hooks.open_batch.outputs and not self.optimizes_itself:
            with hooks.logs.discarding() if hooks.open_batch.is_repeat else nullcontext():
                hooks.call("on_after_backward")

    def validation_step(
        self, batch: Any, batch_idx: int, dataloader_idx: int, _micro_batch: MicroBatch | None = None
    ) -> Any:
        hooks, phase, batch_idx = self._hook_caller, self._hook_caller.phase, self._shown_index(batch_idx)
        is_real = _micro_batch is not None  # A callback might write a filler's outputs to a file, so none sees one.
        with nullcontext() if is_real else hooks.logs.discarding():
            hooks.logs.batch = batch = self._transfer(batch, dataloader_idx)
            arguments = batch, batch_idx, dataloader_idx
            hooks.call_with_batch(f"on_{phase}_batch_start", *arguments, with_callbacks=is_real)
            output = self._run_step(f"{phase}_step", *arguments)
            hooks.call_with_batch(f"on_{phase}_batch_end", output, *arguments, with_callbacks=is_real)
        hooks.logs.batch = None
        return output

    test_step = predict_step = validation_step

    def _shown_index(self, batch_idx: int) -> int:
        return batch_idx

    def _transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return self._hook_caller.transfer(batch, self._original.device, dataloader_idx)

    def _run_step(self, name: str, *arguments: Any) -> Any:
        return getattr(self._original, name)(*self._hook_caller.taken_by(self._original, name, *arguments))

    def before_evaluation(self) -> None:
        self._hook_caller.start_evaluation()

    def on_validation_end(self) -> None:
        self._hook_caller.logs.end_loader()


def as_outputs(returned: Any, needs_loss: bool = True) -> dict[str, Any]:
    """Return the result of `training_step` as a new dict, which is empty for None."""
    if not isinstance(returned, Mapping):
        return {} if returned is None else {"loss": returned}
    if needs_loss and "loss" not in returned:
        raise UsageError(f"training_step returned a dict with {listing(returned) or 'no keys'}; expected loss too.")
    return dict(returned)
