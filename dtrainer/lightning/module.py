"""A LightningModule as a `dt.Module`."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from torch import Tensor

from dtrainer.errors import UsageError, listing
from dtrainer.lightning import optimizers
from dtrainer.lightning.data import AdaptedData
from dtrainer.lightning.events import LightningHooks
from dtrainer.lightning.logs import Logs
from dtrainer.lightning.standin import TrainerStandIn
from dtrainer.lightning.support import DATA_HOOKS, STEPS, base_class, defines
from dtrainer.metrics.objects import is_metric
from dtrainer.module import DataModule, Module

if TYPE_CHECKING:
    from dtrainer.trainer import Trainer

_PHASES = {"fit": "validation", "validate": "validation", "test": "test", "predict": "predict"}


class AdaptedModule(Module):
    """Shares the original's submodules, parameters and buffers, so each has the name that it has there."""

    _original: Any
    _standin: TrainerStandIn
    _logs: Logs
    """These two are there during a call of the trainer."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        vars(self).update({name: vars(original)[name] for name in ("_modules", "_parameters", "_buffers")})
        vars(self).update(_original=original, training=original.training)
        vars(self).update({step: None for step in STEPS if step != "predict_step" and not defines(original, step)})
        if hasattr(original, "batch_weight"):
            vars(self).update(batch_weight=original.batch_weight)
        self.own_datamodule = AdaptedData(original) if any(defines(original, hook) for hook in DATA_HOOKS) else None
        self.own_callbacks = (LightningHooks(self),)
        self._has_epoch_end = defines(original, "on_train_epoch_end")
        self._unended_batch: tuple[Any, Any, int] | None = None
        self._argument_counts: dict[str, int] = {}
        for phase in ("validation", "test", "predict"):
            for name in (f"on_{phase}_batch_start", f"{phase}_step", f"on_{phase}_batch_end"):
                self._argument_counts[name] = _count_arguments(getattr(original, name))
        self._argument_counts["training_step"] = _count_arguments(original.training_step)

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

    @contextmanager
    def _joining(self, trainer: Trainer, call: str, datamodule: DataModule | None) -> Iterator[None]:
        original = self._original
        self._standin = TrainerStandIn(trainer, call, getattr(datamodule, "_original", datamodule))
        self._logs, self._unended_batch = Logs(self, self._standin), None
        self.training = original.training
        # These hooks often change weights, which would part the ranks if one of them had no batch.
        has_batch_hooks = defines(original, "on_train_batch_start") or defines(original, "on_train_batch_end")
        is_at_risk = has_batch_hooks and call == "fit" and trainer.world.size > 1
        self.needs_all_ranks = getattr(original, "needs_all_ranks", is_at_risk)
        with ExitStack() as stack:
            for module in original.modules():
                if base_class(module, "LightningModule"):
                    stack.enter_context(self._attached(module))
            yield
            original.teardown(call)

    @contextmanager
    def _attached(self, module: Any) -> Iterator[None]:
        """Only for a while, so that the module works under Lightning afterwards."""
        attributes = vars(module)
        before = attributes["_trainer"]
        attributes.update(_trainer=self._standin, log=self._log, log_dict=self._log_dict)
        try:
            yield
        finally:
            attributes.update(_trainer=before)
            del attributes["log"], attributes["log_dict"]

    def _log(self, *args: Any, **kwargs: Any) -> None:
        if self._logged is not None:
            self._logs.log(*args, **kwargs)

    def _log_dict(self, dictionary: Any, *args: Any, **kwargs: Any) -> None:
        # A collection stays whole, since its members may share their state.
        for name, value in [("", dictionary)] if is_metric(dictionary) else dictionary.items():
            self._log(name, value, *args, **kwargs)

    def configure_optimizers(self) -> list[Any]:
        optimizer, schedulers = optimizers.configure(self._original)
        self._standin.lr_scheduler_configs.extend(schedulers)
        return [optimizer, *(each.as_schedule() for each in schedulers)]

    def training_step(self, batch: Any, batch_idx: int) -> Tensor | None:
        original = self._original
        self._end_batch()
        self._logs.in_step, self._logs.batch = True, batch
        batch = original.on_after_batch_transfer(batch, 0)
        if original.on_train_batch_start(batch, batch_idx) == -1:
            raise UsageError(
                "on_train_batch_start returned -1, and dtrainer does not cut an epoch short. "
                "Set limit_train_batches, or return None from training_step to skip a batch."
            )
        output = self._call("training_step", batch, batch_idx, 0)
        if isinstance(output, Mapping) and "loss" not in output:
            raise UsageError(f"training_step returned a dict with {listing(output) or 'no keys'}; expected loss too.")
        outputs = dict(output) if isinstance(output, Mapping) else {} if output is None else {"loss": output}
        loss = outputs.get("loss")
        if isinstance(loss, Tensor):
            original.on_before_backward(loss)
            outputs["loss"] = loss.detach()
        self._unended_batch, self._logs.batch = (outputs, batch, batch_idx), None
        return loss

    def _end_batch(self) -> None:
        """Call on_train_batch_end, once the batch's backward pass and any update are done."""
        if self._unended_batch:
            (outputs, self._logs.batch, batch_idx), self._unended_batch = self._unended_batch, None
            self._original.on_train_batch_end(outputs, self._logs.batch, batch_idx)
            self._logs.batch = None

    def _on_evaluation_start(self) -> None:
        self._logs.set_epoch_aside()
        self._standin._evaluating = True
        self._hook("start")
        self._hook("epoch_start")

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int) -> Any:
        phase = _PHASES[self._standin._stage]
        batch = self._original.on_after_batch_transfer(batch, dataloader_idx)
        self._call(f"on_{phase}_batch_start", batch, batch_idx, dataloader_idx)
        output = self._call(f"{phase}_step", batch, batch_idx, dataloader_idx)
        self._call(f"on_{phase}_batch_end", output, batch, batch_idx, dataloader_idx)
        return output

    test_step = predict_step = validation_step

    def on_validation_end(self) -> None:
        self._logs.close_loader()

    def _on_evaluation_end(self) -> None:
        self._logs.close_evaluation()
        self._hook("epoch_end")
        # Otherwise the hook waits for the row, so that it finds every value in callback_metrics.
        if self._standin.sanity_checking or self._standin.predicting:
            self._leave_evaluation()

    def _leave_evaluation(self) -> None:
        self._hook("end")
        self._standin._evaluating = False
        self._logs.bring_epoch_back()

    def _hook(self, event: str) -> None:
        getattr(self._original, f"on_{_PHASES[self._standin._stage]}_{event}")()

    def _call(self, name: str, *arguments: Any) -> Any:
        """Lightning passes by position, and leaves out batch_idx and dataloader_idx where they are not wanted."""
        given = arguments if arguments[-1] else arguments[:-1]
        count = self._argument_counts[name]
        return getattr(self._original, name)(*(given if count < 0 else arguments[:count]))


def _count_arguments(method: Any) -> int:
    """How many arguments the method takes by position; -1 for any number."""
    kinds = [parameter.kind for parameter in inspect.signature(method).parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return -1
    return sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
