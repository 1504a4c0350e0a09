"""The order of Lightning's hooks, schedulers and logging around the steps of dt.Trainer's loop."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from dtrainer.callbacks.base import Callback
from dtrainer.errors import UsageError, listing
from dtrainer.hosting import HostedRun
from dtrainer.lightning.code_names import reads_metrics
from dtrainer.lightning.hooks import HookCaller
from dtrainer.lightning.optimizers import missing_monitor_error
from dtrainer.lightning.support import defines
from dtrainer.lightning.trainer import setup_checks, weight_averaging
from dtrainer.lightning.trainer.attributes import LightningAttributes
from dtrainer.lightning.trainer.checkpoint_callbacks import CheckpointCallbacks
from dtrainer.lightning.trainer.data import HostedData
from dtrainer.lightning.trainer.results import Results
from dtrainer.trainer_view import TrainerView

_BATCH_HOOKS = (
    *("on_train_batch_start", "training_step", "on_before_zero_grad", "on_before_backward", "on_after_backward"),
    *("on_before_optimizer_step", "optimizer_step", "on_train_batch_end"),
)


class FitHooks(Callback):
    """The only callback that dt.Trainer has. In `validate`, `test` and `predict`, only `wrap_evaluation` does anything.

    Attributes:
        needs_validation: The step that was just made is to be validated, and that has not happened yet.
        has_ended_epoch: `on_train_epoch_end` is being called, or the hooks that follow it.
    """

    run: HostedRun
    results: Results
    checkpoints: CheckpointCallbacks

    def __init__(
        self, trainer: LightningAttributes, hooks: HookCaller, data: HostedData, start: Callable[[], None]
    ) -> None:
        self._trainer, self._hooks, self._data, self._start = trainer, hooks, data, start
        self._module = hooks.original
        self.needs_validation = self.has_ended_epoch = self.has_started_training = False
        self._is_after_step = self._is_epoch_unscored = False
        self.is_inside_epoch = False
        self.resumed_accumulation: int | None = None
        """`accumulate_grad_batches` of the epoch that a resume continues, if a callback had changed it."""
        self._update_action = f"[LightningModule]{type(self._module).__name__}.optimizer_step"
        self._unsaved_batch: tuple[Any, Any, int] | None = None
        """The arguments of `on_train_batch_end`, until the checkpoint callbacks have had them."""

    def on_fit_start(self, trainer: TrainerView) -> None:
        self._start()
        if self.run.state.in_epoch:
            self._start_training()
            weight_averaging.resume_inside_epoch(self._trainer)
            self._trainer.accumulate_grad_batches = self.resumed_accumulation or self._trainer.accumulate_grad_batches
            self._open_epoch()
            self._agree_on_batch_end_hook()
        if self.run.state.validation_due:
            self._trainer._is_ending_step = self.needs_validation = True
            self._unsaved_batch = {}, None, self._trainer._batch_idx
        self._pass_on_stop(at_once=True)

    def _start_training(self) -> None:
        """In a new run, this waits for the sanity check."""
        if not self.has_started_training:
            self.has_started_training = True
            self._hooks.call("on_train_start")
            setup_checks.warn_of_eval_mode(self._trainer)

    def on_epoch_start(self, trainer: TrainerView) -> None:
        self._start_training()
        if (loader := self._data.reload_if_due()) is not None:
            self.run.replace_train_loader(loader)
        if not self._trainer.enable_validation:  # Its data may have been empty so far.
            self._reload_val_if_due()
        self._trainer._counters.is_last_batch, self._trainer._batch_idx = False, -1
        self._hooks.call("on_train_epoch_start")
        self._open_epoch()
        self._agree_on_batch_end_hook()
        self._pass_on_stop()

    def _open_epoch(self) -> None:
        if not self._trainer._skips_backward:
            self.run.set_accumulation(self._trainer.accumulate_grad_batches)
        self.is_inside_epoch = True
        self._hooks.profiling.start("run_training_epoch")

    def _reload_val_if_due(self) -> None:
        if self._data.is_val_reload_due():
            self.run.replace_val_loaders(self._data.reload_val())

    def on_before_update(self, trainer: TrainerView) -> None:
        host, optimizer = self._trainer, self._trainer.optimizers[0]
        if host._is_epoch_cut:  # Lightning drops what the step has accumulated.
            for parameter in (each for group in optimizer.param_groups for each in group["params"]):
                parameter.grad = None
            return
        self._hooks.profiling.start(self._update_action)
        self._hooks.call("on_before_optimizer_step", optimizer)
        self._module.configure_gradient_clipping(
            optimizer, gradient_clip_val=host.gradient_clip_val, gradient_clip_algorithm=host.gradient_clip_algorithm
        )

    def on_step_end(self, trainer: TrainerView) -> None:
        host, counters, state = self._trainer, self._trainer._counters, self.run.state
        self._hooks.profiling.stop(self._update_action, "run_training_batch")
        is_cut, host._is_epoch_cut = host._is_epoch_cut, False
        state.data_exhausted |= is_cut
        epoch_batches = math.ceil(state.epoch_batches / host.world_size)
        step_batches, counters.epoch_batches = epoch_batches - counters.epoch_batches, epoch_batches
        counters.batches += step_batches
        counters.global_step += self._counts_as_update() and not is_cut
        counters.steps += 1
        counters.is_last_batch, host._batches_in_step = state.data_exhausted, 0
        host._is_ending_step = True
        host._is_resuming = False
        self._is_after_step = not is_cut
        self.needs_validation = self._is_validation_due(step_batches) and not is_cut

        self._step_schedulers("step", are_plateaus=False)
        if state.data_exhausted:
            self._step_schedulers("epoch", are_plateaus=False)
        self._unsaved_batch = None if is_cut else (self._hooks.open_batch or ({}, None, host._batch_idx))[:3]
        self.results.sync_for_batch_end()
        with self.results.in_batch_hooks():
            self._hooks.end_training_batch()
        self._hooks.end_step()
        self.results.in_step = False
        if host._should_log_step:
            self.results.write_step()
        if not self.needs_validation:
            self._end_step()

    def _counts_as_update(self) -> bool:
        """One rank alone cannot tell that the batches of all were None."""
        host = self._trainer
        if host._skips_backward:
            return self.run.state.data_exhausted
        return self._module.automatic_optimization and bool(host._batches_in_step or host.world_size > 1)

    def _agree_on_batch_end_hook(self) -> None:
        """Tell all ranks whether any has a batch hook that may read a value logged with `sync_dist`.

        Progress bars and timers need no such value, and a `ModelCheckpoint` gets it when it compares scores.
        """
        world = self.results.world
        if world.size == 1:
            return
        listeners = self._hooks.listeners("on_train_batch_end", ("Checkpoint", "ProgressBar", "Timer"))
        has_hook = bool(listeners) or defines(self._module, "on_train_batch_end")
        has_reader = any(reads_metrics(owner, _BATCH_HOOKS) for owner in (self._module, *self._trainer.callbacks))
        hooks, readers = world.sync.point("the start of batches", [has_hook, has_reader])
        self.results.has_batch_end_hook = hooks + readers > 0
        self.results.has_batch_reader = readers > 0

    def _end_step(self) -> None:
        """This follows the step's validation, if it has one."""
        if self._unsaved_batch:
            arguments, self._unsaved_batch = self._unsaved_batch, None
            self._step_schedulers("step", are_plateaus=True)
            self.checkpoints.call("on_train_batch_end", *arguments)
        self._trainer._is_ending_step = False
        self._pass_on_stop(at_once=self._has_reached_max_steps)

    def on_epoch_end(self, trainer: TrainerView) -> None:
        self.end_epoch(is_complete=True)
        self._trainer._counters.epoch += 1
        self._trainer._counters.epoch_batches = 0
        self._pass_on_stop()

    def end_epoch(self, is_complete: bool) -> None:
        """Lightning ends an epoch even if the run finishes inside it. A resume continues that epoch."""
        host, hooks, results = self._trainer, self._hooks, self.results
        hooks.profiling.stop("run_training_epoch")
        self.has_ended_epoch, self._is_after_step, self.is_inside_epoch = is_complete, False, False
        self._is_epoch_unscored = is_complete
        row = results.reduce_epoch()
        with results.in_end_hooks(row):
            hooks.call("on_train_epoch_end", leave_out=("EarlyStopping", "Checkpoint"))
        self._use_epoch_scores(is_complete)
        if is_complete:
            results.reset_finished()
        host._is_ending_step = True
        host._log_metrics(row)
        host._is_ending_step = False
        self.checkpoints.call("on_train_epoch_end")
        self.has_ended_epoch = False

    def _use_epoch_scores(self, is_complete: bool) -> None:
        host = self._trainer
        self._is_epoch_unscored = False
        self.results.modes.check(host, host.callback_metrics)
        for callback in host.early_stopping_callbacks:
            callback.on_train_epoch_end(host, self._module)
        if is_complete and (self.run.state.epoch_batches or not self.run.state.in_epoch):  # It may have had no batch.
            self._step_schedulers("epoch", are_plateaus=True)

    # A save from one of the user's hooks, which come before early stopping and the plateau schedulers

    def unused_scores(self) -> dict[str, Any] | None:
        """Return what a resume from this moment needs to catch up with those two, or None if neither is due."""
        if self._is_epoch_unscored:
            host = self._trainer
            monitors = [each.monitor for each in (*host.early_stopping_callbacks, *host.lr_scheduler_configs)]
            return {"interval": "epoch", "missing": sorted(filter(self.results.is_still_to_be_logged, monitors))}
        if self._unsaved_batch and not self.needs_validation:  # Otherwise a resume validates, and ends the step.
            return {"interval": "step", "missing": []}
        return None

    def catch_up(self, unused: Mapping[str, Any]) -> None:
        """On a resume: take the result of `unused_scores`."""
        host = self._trainer
        if unused["missing"]:
            raise UsageError(
                f"{host.ckpt_path} was saved in on_train_epoch_end, before {listing(unused['missing'])} was logged "
                "there. Early stopping or a plateau scheduler needs that score, so a resume would not be exact. Resume "
                "from a ModelCheckpoint's file, or start anew from the weights with load_from_checkpoint."
            )
        if unused["interval"] == "step":
            self._step_schedulers("step", are_plateaus=True)
            return
        host._counters.epoch -= 1
        self._use_epoch_scores(is_complete=True)
        host._counters.epoch += 1

    # Validation

    def _is_validation_due(self, step_batches: int) -> bool:
        host, counters = self._trainer, self._trainer._counters
        interval, done = host.val_check_interval, counters.epoch_batches
        if not host._validates_in_this_epoch or host._val_check_time_interval is not None:
            return False
        if isinstance(interval, int):
            done = counters.batches if host.check_val_every_n_epoch is None else done
        elif interval == 1:
            return counters.is_last_batch
        else:
            interval = max(1, int(host.num_training_batches * interval))
        return done // interval > (done - step_batches) // interval

    def should_validate(self, is_time_up: bool) -> bool:
        if not self._wants_validation(is_time_up):
            return False
        self._reload_val_if_due()
        if not self._trainer.enable_validation:  # The new data is empty.
            self.needs_validation = False
            self._end_step()
        return self._trainer.enable_validation

    def _wants_validation(self, is_time_up: bool) -> bool:
        """Lightning also validates when `should_stop` ends an epoch early, but not when `max_steps` does."""
        if self.needs_validation or not self._is_after_step:
            return self.needs_validation
        host = self._trainer
        is_stopping = host._core.world.sync.stop_agreed and not self._has_reached_max_steps
        return (
            is_stopping or (is_time_up and host._val_check_time_interval is not None)
        ) and host._validates_in_this_epoch

    @contextmanager
    def wrap_evaluation(self, trainer: TrainerView) -> Iterator[None]:
        host, hooks = self._trainer, self._hooks
        stages, stage = host._lightning.trainer.states.RunningStage, host.state.stage
        if trainer.sanity_checking:
            host.state.stage = stages.SANITY_CHECKING
            hooks.call_callbacks("on_sanity_check_start")
        elif trainer.fitting:
            host.state.stage, host._is_ending_step = stages.VALIDATING, True
            self._module.on_validation_model_zero_grad()
        hooks.has_several_loaders = host._has_several_loaders
        host._batches_in_evaluation = 0
        with hooks.evaluating(), self.results.evaluating():
            yield
        if trainer.sanity_checking:
            hooks.call_callbacks("on_sanity_check_end")
            host._forget_metrics()
        host.state.stage = stage

    def on_metrics(self, trainer: TrainerView, row: Mapping[str, Any]) -> None:
        """After a validation, the model and the epoch's metrics are as training left them."""
        host = self._trainer
        if row["phase"] == "val" and trainer.fitting:
            self.needs_validation, host._has_validated = False, True
            self._end_step()
            host.state.stage, stage = host._lightning.trainer.states.RunningStage.VALIDATING, host.state.stage
            self.checkpoints.call("on_validation_end")
            host.state.stage = stage

    # Schedulers and stopping

    def _step_schedulers(self, interval: str, are_plateaus: bool) -> None:
        host = self._trainer
        count = host._counters.epoch_batches if interval == "step" else host.current_epoch + 1
        if host._is_trial or not self._module.automatic_optimization:
            return
        for config in host.lr_scheduler_configs:
            if (config.interval, config.reduce_on_plateau) != (interval, are_plateaus) or count % config.frequency:
                continue
            if are_plateaus:
                self.results.reduce_step()
                self.results.modes.check(host, host.callback_metrics)
            score = host.callback_metrics.get(config.monitor) if are_plateaus else None
            if score is not None or not are_plateaus:
                self._module.lr_scheduler_step(config.scheduler, score)
            elif config.strict:
                raise missing_monitor_error(config, host.callback_metrics)
            else:
                warnings.warn(f"{config.monitor!r} has not been logged, so its scheduler does not step.", stacklevel=2)

    @property
    def _has_reached_max_steps(self) -> bool:
        return 0 <= self._trainer.max_steps <= self._trainer.global_step

    def _pass_on_stop(self, at_once: bool = False) -> None:
        """With `at_once`, which must be equal on all ranks, no further step is made after a stop."""
        host = self._trainer
        self.run.set_limits(*core_limits(host))
        may_stop = host.current_epoch >= (host.min_epochs or 0) and host.global_step >= (host.min_steps or 0)
        if (host.should_stop and may_stop) or self._has_reached_max_steps:
            host._core.stop()
        if at_once:
            host._core.world.barrier()


def core_limits(trainer: LightningAttributes) -> tuple[int | None, int | None]:
    """Return dt.Trainer's `max_epochs` and `max_steps`. A hook may have changed the trainer's."""
    max_epochs = None if trainer.max_epochs == -1 or trainer._is_trial else trainer.max_epochs
    max_steps = None
    # With manual optimization, a step may have several updates. `FitHooks` stops the run then.
    if trainer.max_steps == 0 or (trainer.max_steps > 0 and trainer.lightning_module.automatic_optimization):
        steps_without_update = max(0, trainer._counters.steps - trainer.global_step)
        max_steps = trainer.max_steps and trainer.max_steps + steps_without_update
    return max_epochs if trainer.limit_train_batches else 0, max_steps
