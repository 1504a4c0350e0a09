"""The `dt.Module` that `dtrainer.lightning.Trainer` trains, and the three ways in which it is optimized."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from dtrainer.batches import copy_to_cpu
from dtrainer.data.micro_batch import MicroBatch
from dtrainer.errors import UsageError
from dtrainer.lightning.hooks import OpenBatch
from dtrainer.lightning.optimizers import PacedScheduler, call_configure_optimizers
from dtrainer.lightning.steps import LightningSteps, as_outputs
from dtrainer.lightning.support import STEPS, base_class, defines
from dtrainer.lightning.trainer import internals
from dtrainer.lightning.trainer.attributes import LightningAttributes
from dtrainer.lightning.trainer.results import Results
from dtrainer.module import needs_closure

_OPTIMIZATION_HOOKS = ("backward", "optimizer_step", "optimizer_zero_grad")
_SCHEDULER_OPTIONS = ("scheduler", "name", "interval", "frequency", "reduce_on_plateau", "monitor", "strict")


class HostedModule(LightningSteps):
    """Usually dt.Trainer runs the backward pass and the update, as it does for any module.

    With manual optimization, `training_step` does that. And if the module overrides one of `_OPTIMIZATION_HOOKS`, or
    its optimizer needs a closure, this class does it as Lightning would. Those two use `trainer.strategy`, and not DDP.

    Args:
        trainer: It has the LightningModule.
        compiler: If the module came from `torch.compile`, compiles a function with the options that were given there.
    """

    applies_autocast = repeats_batches = True
    call_context: Callable[[], AbstractContextManager[None]]

    def __init__(self, trainer: LightningAttributes, compiler: Callable[[Any], Any] | None) -> None:
        super().__init__(original := trainer.lightning_module)
        self.training = True  # Lightning leaves the modes as they are.
        self.needs_all_ranks = getattr(original, "needs_all_ranks", False)
        self.prefers_cuda_graphs = getattr(original, "prefers_cuda_graphs", False)
        self.may_be_uneven = trainer.world_size > 1 and not self.needs_all_ranks and not trainer._is_sharded
        """Ranks may call an evaluation's step method different numbers of times."""
        self._host = trainer
        self._configured_optimizers: list[Any] = []
        self.saves_outside_tensors = trainer.world_size == 1
        steps = {name: getattr(original, name) for name in STEPS}
        self._steps = {name: compiler(step) if compiler and step else step for name, step in steps.items()}
        self._strategy_name = f"[Strategy]{'DDP' if trainer.world_size > 1 else 'SingleDevice'}Strategy"
        self._hook_caller.has_several_loaders = False
        self._has_warned_of_none = False
        self._is_plain_precision = trainer.precision == "32-true"
        self.evaluation_results: list[dict[str, float]] = []

    @property
    def _results(self) -> Results:
        assert isinstance(self._hook_caller.logs, Results)
        return self._hook_caller.logs

    def around_call(self, *_: Any) -> AbstractContextManager[None]:
        return self.call_context()

    def count_samples(self, batch: Any) -> int:
        """An iterable loader's batches count equally, as in Lightning. Their first dimension may well be time."""
        return 1

    def _shown_index(self, batch_idx: int) -> int:
        return batch_idx if self._host.sanity_checking else batch_idx // self._host.world_size

    def _transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if not self._is_plain_precision:
            batch = self._host.precision_plugin.convert_input(batch)
        return super()._transfer(batch, dataloader_idx)

    def _run_step(self, name: str, batch: Any, batch_idx: int, dataloader_idx: int) -> Any:
        def call(batch: Any, batch_idx: int) -> Any:
            arguments = self._hook_caller.taken_by(self._original, name, batch, batch_idx, dataloader_idx)
            if self._is_plain_precision:
                return self._steps[name](*arguments)
            with self._host.precision_plugin.forward_context():
                return self._steps[name](*arguments)

        results = self._results
        results.step_method = name, dataloader_idx
        try:
            with self._hook_caller.profiling.action(f"{self._strategy_name}.{name}"):
                if self.graphs is None:
                    return call(batch, batch_idx)
                return self.graphs(getattr(self._original, name), call, batch, batch_idx, dataloader_idx)
        finally:
            results.step_method = None

    def loading_batch(self) -> AbstractContextManager[Any]:
        return self._hook_caller.profiling.action("[_TrainingEpochLoop].train_dataloader_next")

    def after_backward(self) -> None:
        self._hook_caller.profiling.stop(f"{self._strategy_name}.backward")
        super().after_backward()
        if self._host._is_accumulating:
            self._hook_caller.profiling.stop("run_training_batch")

    def why_no_graphs(self, method: str) -> str | None:
        if method != "training_step":
            return None
        if self.optimizes_itself:
            return "is optimized by the module's own code"
        if self._hook_caller.listeners("on_before_backward") or defines(self._original, "on_before_backward"):
            return "is followed by on_before_backward, which must run between the forward and the backward pass"
        return None

    @contextmanager
    def putting_off_logs(self, put_off: Callable[..., Any]) -> Iterator[None]:
        self._results.put_off = put_off
        try:
            yield
        finally:
            self._results.put_off = None

    # Training

    def configure_optimizers(self) -> list[Any]:
        """dt.Trainer gets no schedulers, since `FitHooks` steps them in Lightning's order."""
        trainer, original = self._host, self._original
        optimizers, schedulers = call_configure_optimizers(original)
        if len(optimizers) > 1 and original.automatic_optimization:
            raise UsageError("Several optimizers need manual optimization. Set self.automatic_optimization = False.")
        reasons = [] if original.automatic_optimization else ["manual optimization"]
        reasons += [f"an override of {hook}" for hook in _OPTIMIZATION_HOOKS if defines(original, hook)]
        reasons += [type(each).__name__ for each in optimizers if hasattr(each, "step") and needs_closure(each)]
        if not optimizers:
            optimizers, reasons = [torch.optim.SGD([{"params": []}])], [*reasons, "a module without an optimizer"]
        if reasons and trainer._is_sharded:
            raise UsageError(f'FSDP does not work with {reasons[0]}. Use strategy="ddp".')
        self.optimizes_itself = bool(reasons)
        trainer.optimizers, self._configured_optimizers = optimizers, list(optimizers)
        trainer.lr_scheduler_configs = [self._scheduler_config(options) for options in schedulers]
        trainer._wrapped_optimizers = [
            internals.wrap_optimizer(trainer._lightning, each, trainer.strategy) for each in optimizers
        ]
        return optimizers

    def _scheduler_config(self, options: dict[str, Any]) -> Any:
        if not self._original.automatic_optimization:  # The module steps it, and passes it the metric.
            options = options | {"reduce_on_plateau": False}
        checked = PacedScheduler(self._original, options)
        values = {name: getattr(checked, name) for name in _SCHEDULER_OPTIONS} | {"monitor": checked.monitor or None}
        return self._host._lightning.utilities.types.LRSchedulerConfig(**values)

    def training_step(self, batch: Any, batch_idx: int, _micro_batch: MicroBatch | None = None) -> Tensor | None:
        results = self._results
        if self._host._is_epoch_cut:
            return None
        if _micro_batch and not self._host._is_sharded:
            with results.in_batch_hooks():
                return super().training_step(batch, batch_idx, _micro_batch)
        # Under FSDP the step must not wait for other ranks' logs, since those ranks may be waiting in a block.
        if _micro_batch and results.has_batch_reader and self._hook_caller.open_batch:
            results.reduce_step()
            with results.in_batch_hooks():
                self._hook_caller.end_training_batch()
        return super().training_step(batch, batch_idx, _micro_batch)

    def _start_training_batch(self, batch: Any, batch_idx: int, micro_batch: MicroBatch) -> bool:
        trainer = self._host
        if trainer.optimizers != self._configured_optimizers:
            raise UsageError(
                "trainer.optimizers cannot change during fit under dtrainer. Change the optimizer's param_groups, or "
                "call fit once for each optimizer."
            )
        trainer._batch_idx, trainer._is_accumulating = batch_idx, not micro_batch.is_last
        trainer._batches_in_step += 1
        ends_epoch = micro_batch.step.ends_epoch
        is_last = batch_idx + 1 == trainer.num_training_batches if ends_epoch is None else ends_epoch
        trainer._counters.is_last_batch = is_last and micro_batch.is_last
        trainer._is_epoch_cut = self._hook_caller.call("on_train_batch_start", batch, batch_idx) == -1
        if not trainer._is_epoch_cut:
            self._hook_caller.profiling.start("run_training_batch")
        return not trainer._is_epoch_cut

    def _skip_training_batch(self, batch_idx: int) -> None:
        self._host._batch_idx = batch_idx
        self._hook_caller.open_batch = OpenBatch({}, None, batch_idx, is_repeat=False)

    def _train_on(self, batch: Any, batch_idx: int, micro_batch: MicroBatch) -> tuple[Tensor | None, dict[str, Any]]:
        trainer = self._host
        if trainer._skips_backward:
            return None, self._compute_loss(batch, batch_idx)[1]
        if not self.optimizes_itself:
            loss, outputs = self._compute_loss(batch, batch_idx)
            if isinstance(loss, Tensor):
                self._hook_caller.call("on_before_backward", self._as_lightning_scales(loss))
                self._hook_caller.profiling.start(f"{self._strategy_name}.backward")
            return loss, outputs
        step_weight = float(micro_batch.step.weight)
        trainer.strategy._loss_weight = step_weight and micro_batch.weight * trainer.world_size / step_weight
        if self._original.automatic_optimization:
            return None, self._optimize_with_hooks(batch, batch_idx)
        for optimizer in trainer._wrapped_optimizers:
            internals.call_after_each_step(optimizer, self._count_update)
        with trainer.strategy._weighting_plain_backward():
            returned = as_outputs(self._run_step("training_step", batch, batch_idx, 0), needs_loss=False)
        return None, {name: value.detach() if isinstance(value, Tensor) else value for name, value in returned.items()}

    def _compute_loss(self, batch: Any, batch_idx: int) -> tuple[Any, dict[str, Any]]:
        """Run `training_step`. Lightning zeroes the gradients after a step's first one."""
        trainer = self._host
        outputs = as_outputs(self._run_step("training_step", batch, batch_idx, 0))
        if isinstance(loss := outputs.get("loss"), Tensor):
            outputs["loss"] = self._as_lightning_scales(loss.detach())
            if trainer._trial_callbacks and self.optimizes_itself:  # dt.Trainer gets no loss from such a module.
                self.log("loss", loss)
        elif not self._has_warned_of_none:
            self._has_warned_of_none = True
            warnings.warn("training_step returned None, so that batch trains nothing.", stacklevel=2)
        if trainer._batches_in_step == 1:
            self._hook_caller.call("on_before_zero_grad", trainer.optimizers[0])
            if self.optimizes_itself:
                self._original.optimizer_zero_grad(trainer.current_epoch, batch_idx, trainer.optimizers[0])
        return loss, outputs

    def _as_lightning_scales(self, loss: Tensor) -> Tensor:
        count = self._host.accumulate_grad_batches
        return loss if count == 1 else loss / count

    def _optimize_with_hooks(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        trainer, results = self._host, []

        @torch.enable_grad()
        def closure() -> Tensor | None:
            loss, outputs = self._compute_loss(batch, batch_idx)
            results.append(outputs)
            if loss is None:
                return None
            trainer.strategy.backward(loss, trainer.optimizers[0])
            return loss.detach()

        if trainer._is_accumulating:
            closure()
        else:
            self._original.optimizer_step(trainer.current_epoch, batch_idx, trainer._wrapped_optimizers[0], closure)
        if not results:
            raise UsageError("optimizer_step did not run its closure. Call optimizer.step(closure=optimizer_closure).")
        return results[-1]

    def _count_update(self) -> None:
        self._host._counters.global_step += 1

    # Evaluation

    def validation_step(
        self, batch: Any, batch_idx: int, dataloader_idx: int, _micro_batch: MicroBatch | None = None
    ) -> None:
        self._count_evaluated_batch()
        # A rank without this batch would never join a collective. A sync point makes that an error at once.
        with self._results.requiring_all_ranks() if self.may_be_uneven else nullcontext():
            super().validation_step(batch, batch_idx, dataloader_idx, _micro_batch)
        self._results.write_evaluated_batch(dataloader_idx)

    test_step = validation_step

    def predict_step(
        self, batch: Any, batch_idx: int, dataloader_idx: int, _micro_batch: MicroBatch | None = None
    ) -> None:
        """As in Lightning, each rank keeps its own outputs, so dt.Trainer gets none to gather."""
        self._count_evaluated_batch()
        loop = self._host.predict_loop
        loop.batches += 1
        has_indices = _micro_batch is not None and _micro_batch.num_samples is not None
        indices = _micro_batch.indices if _micro_batch and has_indices else []
        loop.current_batch_indices = indices.tolist() if hasattr(indices, "tolist") else list(indices)
        output = super().validation_step(batch, batch_idx, dataloader_idx, _micro_batch)
        writers = (each for each in self._host.callbacks if base_class(each, "BasePredictionWriter"))
        if _micro_batch and (loop.return_predictions or any(each.interval.on_epoch for each in writers)):
            loop.by_loader[dataloader_idx].append(copy_to_cpu(output))
            if has_indices:
                loop.epoch_batch_indices[dataloader_idx].append(loop.current_batch_indices)

    def _count_evaluated_batch(self) -> None:
        self._host._evaluated_batches += not self._host.sanity_checking
        self._host._batches_in_evaluation += 1

    def after_evaluation(self) -> None:
        trainer, hooks, results = self._host, self._hook_caller, self._results
        from_hooks: dict[str, Tensor] = {}
        with results.in_end_hooks(from_hooks):
            hooks.call(f"on_{hooks.phase}_epoch_end")
        rows = [row | from_hooks for row in results.rows_by_loader()]
        self.evaluation_results = [{name: value.item() for name, value in row.items()} for row in rows]
        if not trainer.sanity_checking:
            trainer._log_metrics({name: value for row in rows for name, value in row.items()})
        if trainer.state.fn == "fit":
            results.modes.check(trainer, trainer.callback_metrics)
        is_in_training = trainer.state.fn == "fit" and not trainer.sanity_checking
        hooks.call(f"on_{hooks.phase}_end", leave_out=("Checkpoint",) if is_in_training else ())
