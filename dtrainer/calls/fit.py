"""One launch of `fit`: everything before its first step and after its last."""

from __future__ import annotations

import functools
import os
import signal
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from dtrainer.calls import determinism, finished_runs, model_warnings, restart, summary
from dtrainer.calls.base import Call
from dtrainer.checkpoint.checkpointer import Checkpointer
from dtrainer.data.loaders import is_iterator, loaders_by_suffix, open_sources
from dtrainer.data.source import BatchSource
from dtrainer.devices import device_name
from dtrainer.distributed import attempts, signals
from dtrainer.errors import USING_NEW_VALUE, UsageError, UsageTypeError
from dtrainer.fingerprints import OtherBaseError
from dtrainer.hosting import hooks_of
from dtrainer.metrics.recorder import Recorder
from dtrainer.metrics.saved_state import TrainingMetricsState
from dtrainer.metrics.timer import StepTimer
from dtrainer.parallel import activation_checkpointing_for
from dtrainer.parallel.saved_weights import FrozenWeights, SavedWeights
from dtrainer.seeding import fork_rng
from dtrainer.train import lazy_modules, resume, run_length
from dtrainer.train.checks import DriftCheck, MonitoredMetrics, UnoptimizedParameters
from dtrainer.train.data import TrainingData
from dtrainer.train.evaluate import Evaluation
from dtrainer.train.finite import FiniteCheck
from dtrainer.train.fit import FitLoop
from dtrainer.train.idle_ranks import make_fillers
from dtrainer.train.loss_weights import LossWeights
from dtrainer.train.objective import check_closures, make_objectives
from dtrainer.train.optim.optimizers import Optimizers
from dtrainer.train.rows import TrainingRows
from dtrainer.train.step import TrainStep
from dtrainer.train.step_method import StepMethod, require_method
from dtrainer.train.update import WeightUpdate
from dtrainer.train.validation_setup import ValidationSetup


class FitCall(Call):
    """Builds and restores everything that `FitLoop` needs, runs it, and reports how the launch ended."""

    _checkpointer_class = Checkpointer
    _first_checkpoint: str | os.PathLike[str] | None = None
    """The path to start from, if the run folder has no checkpoint."""
    _job: dict[str, Any] | None = None
    """With resume="restart": identifies this job to its later attempts."""
    _starts_anew = False
    """The folder's checkpoints are those of an earlier run, which is to be set aside."""

    def run(self, train_loader: Any, val_loaders: Any, resume_from: str | os.PathLike[str]) -> None:
        config = self.config
        self._check_has_limit()
        self.attributes.state = self.state
        self._recorder = Recorder(self.model, self.world, self.row_writer.receiver("train"), with_epoch=True)
        with (
            ExitStack() as signal_handlers,
            self.callbacks.reporting_exceptions(),
            self.world.watch(self.state),
            self._recorder.recording(),
            self._saving_rows(),
            torch.enable_grad(),
        ):
            self._check_ranks_agree("fit")
            if 0 in (config.max_epochs, config.max_steps):
                self._only_check_sanity(val_loaders)
                return
            if config.load_best_model_at_end and not any(
                k for _, k in self.callbacks.get_checkpoint_ranking().values()
            ):
                raise UsageError('load_best_model_at_end needs a best checkpoint. Add dt.KeepBest("val_loss").')
            self._open_run_folder(resume_from)
            self._set_up(train_loader, val_loaders)
            if self.state.finished:
                self._skip_training()
            else:
                signal_handlers.enter_context(self._catching_signals())
                self._train()
                self._exit_if_signalled(signal_handlers)
            if config.load_best_model_at_end:
                self._load_best_weights()
        # The watchdog has stopped, so one rank may take any time here, as for an export.
        self.callbacks.call("on_fit_end")

    # Before training

    def _check_has_limit(self) -> None:
        if not self.config.has_length and self.config.max_time is None:
            raise UsageError("fit needs a limit. Set max_epochs, max_steps or max_time on the Trainer.")

    def _saving_rows(self) -> AbstractContextManager[None]:
        return self.row_writer.saving_with(self.run_folder.metrics.append, self.run_folder.add_media)

    def _open_run_folder(self, resume: str | os.PathLike[str]) -> None:
        """Become the folder's owner, and decide where the run starts."""
        self._first_checkpoint = None if resume in ("auto", "never", "restart") else resume
        self._job = attempts.identify_job(self.world) if resume == "restart" else None
        self._starts_anew = self.world.run_on_main(lambda: self._claim_run_folder(resume))
        if self.strategy.is_sharded:
            self.run_folder.check_shared(self.world)

    def _claim_run_folder(self, resume_from: str | os.PathLike[str]) -> bool:
        """Return whether the run in the folder is to be set aside."""
        with self.run_folder.explaining_errors():
            self.run_folder.claim(self.cleanup, self.progress.notice)
            if self._job and not restart.is_next_attempt(self._job, self.run_folder.records):
                restart.check_can_set_aside(self.storage)
                return True
            self.checkpoints.check_can_fit()
            rows = self.run_folder.metrics.rows()
            if resume_from == "never" and (self.checkpoints.steps() or any(row["step"] for row in rows)):
                raise UsageError(
                    f'{self.storage.location()} already contains a run, and resume is "never". Choose another run_dir, '
                    'or pass resume="auto" to continue that run, or resume="restart" to set it aside.'
                )
            return False

    def _set_up(self, train_loader: Any, val_loaders: Any) -> None:
        """Build the run's objects. On a resume, each one is restored before the next is built from it.

        Nothing in the run folder changes here, so a resume that is refused leaves the folder as it was.
        """
        model, config, state, world, attributes = self.model, self.config, self.state, self.world, self.attributes
        require_method(model, "training_step")
        checkpointer = self._checkpointer = self._make_checkpointer()
        resumed_from = checkpointer.load_for_resume(self._first_checkpoint, self.cleanup, self._starts_anew)

        checkpointer.register_and_restore("state", state)
        self._choose_seed(state.seed if resumed_from else None)
        attributes.fit_seed = state.seed
        settings = self._settings = resume.SavedSettings(
            config, attributes.cli_settings, self._hyperparameters(), state, world.device
        )
        checkpointer.register_and_restore("settings", settings)
        if resumed_from and checkpointer.saved_steps():
            settings.refuse_to_mix_overfitting(self.storage.location())
        if state.finished:
            world.run_on_main(lambda: finished_runs.refuse_second_model(self.storage, model))

        self._data, val_sources = self._open_data(train_loader, val_loaders)
        checkpointer.register_and_restore("data", self._data)
        self._data.check_intervals(validates=bool(val_sources))
        attributes.total_steps = self._data.total_steps
        attributes.why_no_total_steps = run_length.why_no_total_steps(config, self._data.source)

        frozen = FrozenWeights(model, self.strategy, world)
        weights = SavedWeights(model, self.strategy, frozen)
        checkpointer.register_and_restore("left_out", frozen)
        checkpointer.register_and_restore("model", weights, weights.load_targets)
        self._enter_training_mode()
        if not self.strategy.is_sharded:
            lazy_modules.initialize(model, "training_step", self._data.source, self._data.first_shard(), config, world)
        self.strategy.setup()
        frozen.remember_first_values()
        self.cleanup.enter_context(activation_checkpointing_for(self.parallel, model))
        self._validation = self._make_evaluation("val", val_sources) if val_sources else None

        world.heartbeat("in configure_optimizers")
        self._reseed("configure_optimizers")
        self._optimizers = Optimizers(model, self.strategy, config, state, self._data.total_steps, world)
        attributes.optimizers = self._optimizers.all
        self._build_train_step()

        self.callbacks.reset_state_dict()
        targets = None if checkpointer.resumes_from_shards else self.strategy.callback_load_targets
        checkpointer.register_and_restore("callbacks", self.callbacks, targets, keys=self.callbacks.names())
        self.callbacks.forget_missing_checkpoints(checkpointer.saved_steps())
        checkpointer.register_and_restore("metrics", TrainingMetricsState(self._recorder, model, world))
        checkpointer.register_and_restore("optimizers", self._optimizers, self._optimizers.load_targets)
        checkpointer.check_saveable()

        self._resumed_from = resumed_from
        self._changes = [
            text for each in (settings, self._data, frozen, self.callbacks, self._optimizers) for text in each.changes
        ]
        if resumed_from:
            self._changes += world.run_on_main(lambda: settings.changed_arguments(self.run_folder.records.launches))

    def _make_checkpointer(self) -> Checkpointer:
        keep_newest = self.config.keep_checkpoints
        return self._checkpointer_class(
            self.checkpoints, self.world, self.state, keep_newest, self.callbacks, self.run_folder, self.make_shard
        )

    def _open_data(self, train_loader: Any, val_loaders: Any) -> tuple[TrainingData, dict[str, BatchSource]]:
        train_loader, val_loaders = self._set_up_data(train_dataloader=train_loader, val_dataloader=val_loaders)
        source = self._open_train_source(train_loader)
        val_sources = self._open_val_sources(val_loaders) if self.config.validate_every else {}
        needs_all_ranks = self.strategy.training_needs_all_ranks
        return TrainingData(source, self.model, needs_all_ranks, self.config, self.state, self.world), val_sources

    def _open_train_source(self, loader: Any) -> BatchSource:
        if loader is None:
            raise UsageError("fit has no training data. Pass train_dataloader, or a datamodule that has that method.")
        return open_sources("train_dataloader", {"": loader}, self.world, self._loaders_cleanup)[""]

    def _open_val_sources(self, val_loaders: Any) -> dict[str, BatchSource]:
        loaders = loaders_by_suffix(val_loaders) if self.config.limit_val_batches != 0 else {}
        with fork_rng(self.world.device):
            has_iterator = any(map(is_iterator, loaders.values()))
        if has_iterator:
            raise UsageTypeError(
                "A validation loader is an iterator, which can be read only once. Pass a list, a DataLoader, "
                "or an object whose __iter__ starts from the same first batch each time."
            )
        self.attributes.num_sanity_val_batches = [0] * len(loaders)
        return open_sources("val_dataloader", loaders, self.world, self._loaders_cleanup)

    @functools.cached_property
    def _loaders_cleanup(self) -> ExitStack:
        return self.cleanup.enter_context(ExitStack())

    def _enter_training_mode(self) -> None:
        """A submodule that the user put in eval mode stays in it, as a frozen backbone should."""
        if not self.model.training:
            self.model.train()
        if self.world.is_main:
            model_warnings.warn_of_eval_mode(self.model)

    def _build_train_step(self) -> None:
        model, config, strategy, optimizers = self.model, self.config, self.strategy, self._optimizers
        self._finite = FiniteCheck(model, config, self.state, self.world)
        self._timer = StepTimer(self.world, strategy.take_reduce_wait_s)
        training_step = StepMethod(model, "training_step", config, self.world.device)
        alternates = "optimizer_idx" in training_step.keywords
        is_mixed_precision = config.precision != "fp32"
        loss_weights = LossWeights(strategy.gradient_divisor, is_mixed_precision, optimizers.scaler, self.world.device)
        update = WeightUpdate(
            model=model,
            optimizers=optimizers,
            strategy=strategy,
            loss_weights=loss_weights,
            finite=self._finite,
            callbacks=self.callbacks,
            max_norm=config.gradient_clip_norm,
            state=self.state,
            world=self.world,
        )
        objectives = make_objectives(model, optimizers.all, alternates, strategy, self._data.batches_per_step)
        check_closures(objectives, config, strategy)
        fillers = make_fillers(model, training_step, objectives, self.world)
        # With needs_all_ranks, the data gives every rank the same number of batches.
        may_be_uneven = not self._data.needs_all_ranks
        repeats = may_be_uneven and hooks_of(model).repeats_batches and self.world.size > 1
        pads_steps = may_be_uneven and strategy.reduces_every_micro_batch and not repeats
        self._train_step = TrainStep(
            training_step=training_step,
            objectives=objectives,
            needs_all_ranks=self._data.needs_all_ranks,
            fillers=fillers,
            count_micro_batches=self._data.most_micro_batches if pads_steps else None,
            full_step_batches=self._data.batches_per_step if repeats else None,
            after_backward=hooks_of(model).after_backward,
            loss_weights=loss_weights,
            update=update,
            schedulers=optimizers.schedulers,
            recorder=self._recorder,
            timer=self._timer,
            state=self.state,
            world=self.world,
        )

    # Training

    def _train(self) -> None:
        state, progress, first_step = self.state, self.progress, self.state.step
        self.cleanup.callback(self._checkpointer.close)
        self.world.run_on_main(self._prepare_run_folder)
        last_step, sharding, run_dir = self._last_step(), self.strategy.describe(), self._describe_run_folder()
        progress.info(summary.opening(self.model, self._data, self.config, self.world, sharding, last_step, run_dir))
        if self._resumed_from:
            progress.notice(f"Resuming from {self._resumed_from}: step {state.step}, epoch {state.epoch}.")
        for change in self._changes:
            progress.notice(change)
        if self.config.deterministic:
            determinism.warn_of_training(self.model, self._data.source, self._data.needs_all_ranks, self.world)
        self.callbacks.call("on_fit_start")
        if self.world.is_main:
            model_warnings.warn_of_half_precision_weights(self.model)
        loop = self._build_loop(sanity_names=None if first_step else self._check_sanity(self._validation))

        self._timer.start()
        with progress.training(state.step, last_step):
            progress.start_epoch(state.epoch, self.config.max_epochs)
            loop.run()
            if self.config.limit_reached(state):
                progress.complete()

        progress.info(summary.closing(self._timer.summarize(), state.step - first_step, self.world.size))
        if state.finished:
            self._remember_finished()
        else:
            number = self.world.sync.signal
            progress.notice(self._describe_stop(signal.Signals(number).name if number else "max_time"))
        # torchrun ends all ranks as soon as one exits with a signal's status, so all wait until rank 0 has printed.
        self.world.barrier()

    def _remember_finished(self) -> None:
        finished_runs.remember_finished(self.storage, self.model)

    def _last_step(self) -> int | None:
        return self._data.total_steps

    def _describe_run_folder(self) -> str:
        return self.storage.location()

    def _describe_stop(self, cause: str) -> str:
        step = self.state.step
        saved = f"saved step {step} in {self.storage.location()}" if step else "had nothing to save"
        settings = 'this run_dir and resume="auto"' if self._job else "this run_dir"
        return f"Stopped by {cause}, and {saved}.\nRun again with {settings} to resume."

    def _load_best_weights(self) -> None:
        problem = "The run has no best checkpoint, so the model keeps its last weights."
        if self.world.run_on_main(self.checkpoints.has_best):
            try:
                self._load_weights(self._open_checkpoint("best"))
                return
            except OtherBaseError:
                problem = (
                    "The best checkpoint leaves out weights that were frozen then, and have changed since. So the "
                    "model keeps its last weights. To use that checkpoint, build the model anew."
                )
        if self.world.is_main:
            warnings.warn(problem, stacklevel=2)

    def _prepare_run_folder(self) -> None:
        """On rank 0: set aside what the last launch wrote after its checkpoint, and record this launch."""
        step = self.state.step
        with self.run_folder.explaining_errors():
            if self._starts_anew and (location := restart.set_aside(self.storage, self.run_folder.records)):
                self.progress.notice(f"Moved the earlier run to {location}.")
            # This comes before any writing, since a half-written checkpoint may be what fills the disk.
            self._checkpointer.clean_up()
            self.run_folder.delete_partial_files()
            for notice in self.run_folder.metrics.open(lambda row: resume.keeps_row(row, self.state, self.config)):
                self.progress.notice(notice)
            while self.attributes.rows_before_restart:
                self.run_folder.metrics.append(self.attributes.rows_before_restart.pop(0))
            info = self._start_loggers(resumed_step=step)
            launch = {"run_id": info.run_id, "step": step, "world_size": self.world.size}
            launch |= {"device": device_name(self.world.device), "config": info.config}
            if self._job:
                launch["job"] = self._job
            for notice in self.run_folder.records.add_launch(launch, self.attributes.config_yaml):
                self.progress.notice(notice)

    def _check_sanity(self, validation: Evaluation | None) -> set[str] | None:
        """Return the names that the sanity check logged, or None if the settings ask for no check."""
        if validation is None or not self.config.num_sanity_val_steps:
            return None
        self.attributes.num_sanity_val_batches = validation.planned_sanity_batches()
        self.attributes.sanity_checking = True
        try:
            names, self.attributes.num_sanity_val_batches = validation.check_sanity()
        finally:
            self.attributes.sanity_checking = False
        return names

    def _build_loop(self, sanity_names: set[str] | None) -> FitLoop:
        optimizers, recorder = self._optimizers, self._recorder
        own_names = [name for each in self._train_step.objectives for name in (each.loss_name, each.norm_name)]
        monitored = MonitoredMetrics(
            wanted=self.callbacks.get_monitored_metrics() | optimizers.schedulers.get_monitored_metrics(),
            modes=[*self.callbacks.get_monitor_modes(), *optimizers.schedulers.get_monitor_modes()],
            higher_is_better=self.row_writer.higher_is_better,
            known=[*own_names, *optimizers.learning_rates(), *optimizers.group_learning_rates(), *(sanity_names or ())],
            needs_validation=self._validation is not None and sanity_names is None,
            state=self.state,
            recorder=recorder,
            world=self.world,
        )
        validation_setup = ValidationSetup(
            sources=self._validation.sources if self._validation else {},
            limit=self.config.limit_val_batches,
            saved_limit=self._settings.saved.get("limit_val_batches"),
            state=self.state,
            callbacks=self.callbacks,
            schedulers=optimizers.schedulers,
            checkpointer=self._checkpointer,
            progress=self.progress,
        )
        return FitLoop(
            state=self.state,
            config=self.config,
            world=self.world,
            data=self._data,
            train_step=self._train_step,
            validation=self._validation,
            validation_setup=validation_setup,
            schedulers=optimizers.schedulers,
            optimizer_modes=optimizers.modes,
            callbacks=self.callbacks,
            rows=TrainingRows(
                self.model, self.world, recorder, self._timer, optimizers, self.callbacks, self.row_writer
            ),
            checkpointer=self._checkpointer,
            finite=self._finite,
            drift=DriftCheck(self.strategy, self.world),
            monitored=monitored,
            unoptimized=UnoptimizedParameters(self.model, optimizers.all, self.world),
            timer=self._timer,
            progress=self.progress,
        )

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        with self.world.signals.catch():
            try:
                yield
            except BaseException:
                # When one rank exits with an error, torchrun sends SIGTERM to the others. So the call's clean-up runs
                # now, while the handlers are installed, and can finish a write and close the loggers.
                with self.cleanup:  # Unlike close(), this passes the error on to the contexts in it.
                    raise

    def _exit_if_signalled(self, signal_handlers: ExitStack) -> None:
        if not self.world.sync.signal:
            # Remove the handlers first, and then check once more. A signal is then either recorded or handled normally.
            signal_handlers.close()
        if number := self.world.sync.signal or self.world.signals.received:
            signals.raise_exit(number)

    # Launches that train nothing

    def _skip_training(self) -> None:
        limits = "the data's budget or max_steps" if self.config.sample_budget else "max_steps or max_epochs"
        self.progress.notice(
            f"The run in {self.storage.location()} finished at step {self.state.step}, so its weights are loaded and "
            f"nothing is trained. Raise {limits} to continue it, choose a new run_dir, or pass "
            'resume="restart" to set it aside.'
        )
        if self._changes:
            changes = "".join(f"\n  {change.removesuffix(USING_NEW_VALUE)}" for change in self._changes)
            self.progress.notice(f"Those weights were trained with other settings than this launch has:{changes}")
        # on_fit_start and on_fit_end still run, since the last launch may have died during an export in on_fit_end.
        self.callbacks.call("on_fit_start")
        self.world.barrier()

    def _only_check_sanity(self, val_loaders: Any) -> None:
        """With a limit of 0, run the sanity check, and leave the run folder alone."""
        self._choose_seed(None)
        self.attributes.total_steps = 0
        sources = self._open_val_sources(*self._set_up_data(val_dataloader=val_loaders))
        if sources:
            self._initialize_for_evaluation("validation_step", next(iter(sources.values())))
        self.strategy.setup()
        self._check_sanity(self._make_evaluation("val", sources) if sources else None)
        self.world.barrier()
