"""One call of `fit`: where it starts, and what it saves."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from dtrainer.distributed import slurm
from dtrainer.errors import SaveError, UsageError
from dtrainer.hosting import HostedRun, RoughPosition
from dtrainer.lightning.support import base_class
from dtrainer.lightning.trainer import checkpoints, setup_checks, weight_averaging
from dtrainer.lightning.trainer.attributes import LightningAttributes
from dtrainer.lightning.trainer.call import LightningCall
from dtrainer.lightning.trainer.checkpoint_callbacks import CheckpointCallbacks
from dtrainer.lightning.trainer.counters import Counters
from dtrainer.lightning.trainer.data import state_from_lightning, states_for_lightning
from dtrainer.lightning.trainer.fit_hooks import core_limits
from dtrainer.lightning.trainer.resuming import Restarts, has_unused_save, resume_path, set_aside
from dtrainer.redaction import redact_message


class LightningFitCall(LightningCall):
    """Besides what its callbacks save, it writes a file to resume from, every 15 minutes and after a signal.

    Args:
        restarts: Learns of each checkpoint. A trial has none.
        is_restart: `checkpoint` is that of the job's earlier attempt. The other arguments are those of `LightningCall`.
    """

    def __init__(
        self,
        trainer: LightningAttributes,
        loaders: Mapping[str, Any],
        checkpoint: dict[str, Any] | None,
        compiler: Callable[[Any], Any] | None,
        restarts: Restarts | None,
        is_restart: bool,
    ) -> None:
        trainer._setup_state = None
        super().__init__(trainer, loaders, checkpoint, compiler)
        trainer._setup_state = self.setup_state
        self.restarts, self._is_restart = restarts, is_restart
        self._run: HostedRun | None = None
        """While the loop runs."""
        self._saved_path: str | None = None
        self._has_unused_save = False
        """On rank 0: an earlier launch has left a file to resume from, and this one has not resumed from it."""
        self._resumed: dict[str, Any] | None = None
        """The checkpoint's result of `_exact_state`, if it has one."""
        if checkpoint is not None:
            self._find_position(checkpoint)
        counters = trainer._counters
        trainer._batch_idx = counters.epoch_batches - 1
        self.data.loaded_epoch = self._resumed["loaded_epoch"] if self._resumed else counters.epoch
        self.data.val_loaded_epoch = self.data.loaded_epoch
        if self._resumed and "val_loaded_epoch" in self._resumed:
            self.data.val_loaded_epoch = self._resumed["val_loaded_epoch"]
        trainer._is_resuming = checkpoint is not None
        trainer._skips_backward = trainer._is_epoch_cut = False
        self._first_accumulation = trainer.accumulate_grad_batches
        if self._resumed:
            self.position = self._resumed["position"]
            self.fit_hooks.resumed_accumulation = self._resumed.get("accumulation")
        elif counters.steps:  # That includes a second fit of one trainer.
            states = ((checkpoint or {}).get("loops") or {}).get("fit_loop", {}).get("state_dict", {})
            loader_state = state_from_lightning(states.get("combined_loader", []))
            batches = counters.epoch_batches * self.world.size
            self.position = RoughPosition(counters.steps, counters.epoch, batches, loader_state)
        trainer._saved_by_fit = {"seed": self.seed, "setup_state": self.setup_state}

    def _find_position(self, checkpoint: dict[str, Any]) -> None:
        trainer, saved = self.trainer, checkpoint.get(checkpoints.KEY, {})
        if "optimizer_states" not in checkpoint:
            raise UsageError(
                f"{trainer.ckpt_path} has only weights, so training cannot continue from it. To start anew from them, "
                "use load_from_checkpoint."
            )
        self.seed = saved.get("seed", self.seed)
        trainer._counters = self._counters_in(checkpoint)
        # If somebody has edited the file's counters, those hold.
        if saved.get("exact") and saved["exact"]["counters"]["global_step"] == trainer.global_step:
            self._resumed = saved["exact"]
            trainer._counters = Counters(**saved["exact"]["counters"])
            # A user who continues a finished run wants more of it, as after raising max_time.
            trainer.should_stop = saved["exact"]["should_stop"] and (self._is_restart or not saved["exact"]["finished"])
        extra_epochs = len(trainer._swa_callbacks)  # SWA may add an epoch, to update BatchNorm's statistics.
        if trainer.max_epochs not in (None, -1) and trainer.current_epoch > (trainer.max_epochs or 0) + extra_epochs:
            raise UsageError(f"{trainer.ckpt_path} is of epoch {trainer.current_epoch}, past max_epochs. Raise that.")

    def _counters_in(self, checkpoint: Mapping[str, Any]) -> Counters:
        return Counters.from_loops(checkpoint.get("loops"), self.trainer.lightning_module.automatic_optimization)

    def _core_settings(self) -> dict[str, Any]:
        trainer = self.trainer
        seconds, sanity_batches = trainer._val_check_time_interval, trainer.num_sanity_val_steps
        max_epochs, max_steps = core_limits(trainer)
        return super()._core_settings() | {
            "max_epochs": max_epochs,
            "max_steps": max_steps,
            "accumulate_grad_batches": trainer.accumulate_grad_batches,
            "limit_train_batches": self._over_all_ranks(trainer.limit_train_batches),
            "overfit_batches": self._over_all_ranks(trainer.overfit_batches),
            "num_sanity_val_steps": -1 if sanity_batches == float("inf") else sanity_batches,
            "validate_every": f"{seconds} s" if seconds else "1 step",
            "log_every": "1 step" if trainer._trial_callbacks else "1 s",
            "checkpoint_every": "15 min",
        }

    def run(self) -> None:
        try:
            with torch.autograd.set_detect_anomaly(True) if self.trainer._detect_anomaly else contextlib.nullcontext():
                super().run()
        except SystemExit:
            self._requeue_if_asked()
            raise

    def _requeue_if_asked(self) -> None:
        """The ranks end only after rank 0 has asked, since srun may end all tasks with the first."""
        is_asked = self.world.sync.signal == self.trainer._requeue_signal and "SLURM_JOB_ID" in os.environ
        if is_asked and self.world.sync.signal and self._saved_path:
            with self.world.signals.catch():
                self.world.run_on_main(lambda: print(slurm.requeue(), file=sys.stderr))

    # Before the loop

    def _restore_model(self, checkpoint: dict[str, Any]) -> None:
        trainer, counters = self.trainer, self._counters_in(checkpoint)
        for callback in trainer.callbacks if self._is_restart else ():
            # In the new version folder, it would forget which checkpoints are the best.
            if base_class(callback, "ModelCheckpoint") and callback.state_key in checkpoint["callbacks"]:
                callback.dirpath = checkpoint["callbacks"][callback.state_key]["dirpath"]
        checkpoints.restore_model(trainer, checkpoint)
        setup_checks.warn_of_missing_callbacks(trainer, checkpoint)
        del checkpoint["state_dict"]
        if self._counters_in(checkpoint) != counters:
            raise UsageError(
                'on_load_checkpoint changed the checkpoint\'s "loops", which dtrainer has read by then. To start anew '
                "from its weights, use load_from_checkpoint."
            )

    def attach(self, run: HostedRun) -> None:
        trainer = self.trainer
        setup_checks.check_intervals(trainer)
        setup_checks.warn_of_missing_step(trainer, self.data.has_val_data())
        self._run = self.fit_hooks.run = run
        self.fit_hooks.checkpoints = CheckpointCallbacks(trainer, self.results)
        trainer._counters.epoch_batches = -(-run.state.epoch_batches // self.world.size) if run.state.in_epoch else 0
        if run.scaler:
            trainer.precision_plugin.scaler = run.scaler
        if self._resumed:
            self.results.load_state_dict(self._resumed["results"], is_inside_epoch=run.state.in_epoch)
            self.fit_hooks.checkpoints.waiting = set(self._resumed["waiting"])
            trainer._has_validated = bool(run.state.validated_step)
        if self.checkpoint is not None and self.world.is_main:
            path = redact_message(str(trainer.ckpt_path))
            print(f"Resuming from {path}: global step {trainer.global_step}.", file=sys.stderr)
        self._has_unused_save = self.world.is_main and has_unused_save(trainer)
        if self._has_unused_save:
            print(
                f"An earlier launch saved {resume_path(trainer)}, and this one does not resume from it, since it is "
                "not the ckpt_path. If this launch saves there too, it first renames that file.",
                file=sys.stderr,
            )

    def _start_fit(self) -> None:
        self.hooks.call("on_fit_start")
        self._log_hyperparameters()
        if self.checkpoint is not None:
            checkpoints.restore_optimizers(self.trainer, self.checkpoint)
            self.checkpoint = None
        if self._resumed and self._resumed.get("unused_scores"):
            self.fit_hooks.catch_up(self._resumed["unused_scores"])

    def should_validate(self, is_interval_due: bool) -> bool:
        return self.fit_hooks.should_validate(is_interval_due)

    # Saving

    def exact_state(self, keeps_stop: bool = False) -> dict[str, Any] | None:
        """Return what an exact resume needs, or None outside the loop. Every rank must call this."""
        trainer, hooks = self.trainer, self.fit_hooks
        if self._run is None or not self._run.state.step or trainer._is_handling_exception:
            return None
        counters, accumulation = trainer._counters, trainer.accumulate_grad_batches
        if hooks.has_ended_epoch:
            counters = dataclasses.replace(counters, epoch=counters.epoch + 1, epoch_batches=0)
        return {
            "position": self._run.position(hooks.needs_validation, hooks.has_ended_epoch),
            "counters": dataclasses.asdict(counters),
            "results": self.results.state_dict(),
            "waiting": sorted(hooks.checkpoints.waiting),
            "unused_scores": hooks.unused_scores(),
            "loaded_epoch": self.data.loaded_epoch,
            "val_loaded_epoch": self.data.val_loaded_epoch,
            "accumulation": accumulation if accumulation != self._first_accumulation else None,
            "finished": self._run.state.finished,
            "should_stop": keeps_stop and trainer.strategy.reduce_boolean_decision(trainer.should_stop, all=False),
        }

    def loader_states(self) -> list[Any]:
        """Return what Lightning needs to resume a stateful training loader."""
        return states_for_lightning(self._run and self._run.loader_state())

    def save(self) -> None:
        """The callbacks' own files are still there, so a failure is no reason to end the run."""
        try:
            self._save_for_resume()
        except SaveError as error:
            if self.world.is_main:
                warnings.warn(f"{error} Training continues.", stacklevel=2)

    def _save_for_resume(self) -> None:
        if path := resume_path(self.trainer):
            self.world.run_on_main(lambda: set_aside(path) if self._has_unused_save else None)
            self._has_unused_save = False
            self.trainer._save(path, weights_only=False, exact=self.exact_state(keeps_stop=True))
            self._saved_path = self.trainer._own_resume_path = path

    def end_launch(self) -> None:
        assert self._run is not None
        trainer, state = self.trainer, self._run.state
        ends_inside_epoch = state.finished and state.in_epoch
        if ends_inside_epoch:
            self.fit_hooks.end_epoch(is_complete=False)
        if not state.finished or (self.restarts and self.restarts.are_expected):
            self._save_for_resume()
        elif (path := resume_path(trainer)) and (self._saved_path or _is_same_path(path, trainer.ckpt_path)):
            trainer.strategy.remove_checkpoint(path)
        trainer._saved_loader_states = self.loader_states()
        trainer._saved_by_fit["exact"], self._run = self.exact_state(), None
        if ends_inside_epoch:
            self.results.reset_finished()
            trainer._counters.epoch, trainer._counters.epoch_batches = trainer.current_epoch + 1, 0

    def describe_stop(self, cause: str) -> str:
        if self._saved_path is None:
            return f"Stopped by {cause}, with nothing saved."
        step = self.trainer.global_step
        return f"Stopped by {cause}, and saved global step {step}.\nTo resume, pass ckpt_path={self._saved_path!r}."

    # After the loop

    def _tear_down(self) -> None:
        self._run = None
        if self.fit_hooks.has_started_training:
            self.hooks.call("on_train_end")
        else:
            weight_averaging.resume_after_last_epoch(self.trainer)
        self._leave_device()
        self.hooks.call("on_fit_end")
        super()._tear_down()


def _is_same_path(path: str, other: Any) -> bool:
    return isinstance(other, str | os.PathLike) and os.path.realpath(path) == os.path.realpath(other)
