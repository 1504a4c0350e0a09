"""`validate`, `test` and `predict`, when they are called by themselves and not from `fit`."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

from dtrainer import recipe_format
from dtrainer.calls import automatic
from dtrainer.calls.call import Call
from dtrainer.data.loaders import loaders_by_suffix
from dtrainer.data.source import BatchSource
from dtrainer.errors import FolderInUseError, UsageError
from dtrainer.metrics.rows import ROW_LABELS
from dtrainer.train.predict import Prediction
from dtrainer.train.step_method import EVALUATION_METHODS, StepMethod

T = TypeVar("T")

CheckpointChoice = str | os.PathLike[str] | None
"""Either "best", "last" or a path. None uses the model's current weights."""


class EvaluateCall:
    """Runs `validate`, `test` or `predict` on a copy of the trainer's state. Only `metrics` is shared with that."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._has_started_loggers = self._is_folder_unusable = False

    def evaluate(self, phase: str, loaders: Any, checkpoint: CheckpointChoice) -> dict[str, float]:
        """Run the phase "val" or "test", add its row to the run folder, and return the metrics."""
        call = self._call
        if phase == "val" and call.config.limit_val_batches == 0:
            raise UsageError("limit_val_batches is 0, so there is nothing to validate. Raise it, or set it to None.")
        with self._set_up(phase, loaders, checkpoint) as sources:
            evaluation = call.make_evaluation(phase, sources)
            with self._saving_rows(is_of_new_run=call.will_restart and checkpoint is None):
                rows = evaluation.run() or []
            for row in rows:
                call.callbacks.call("on_metrics", row)
        left_out = (*ROW_LABELS, "sys/duration_s")
        return {name: value for row in rows for name, value in row.items() if name not in left_out}

    def predict(self, loaders: Any, checkpoint: CheckpointChoice, on_output: Callable[[Any, int], None] | None) -> Any:
        call = self._call
        with self._set_up("predict", loaders, checkpoint) as sources:
            outputs: list[list[Any]] = [[] for _ in sources]
            prediction = Prediction(
                sources=list(sources.values()),
                model=call.model,
                predict_step=StepMethod(call.model, "predict_step", call.config, call.world.device),
                strategy=call.strategy,
                callbacks=call.callbacks,
                progress=call.progress,
                seed=call.state.seed,
                limit=call.limit_for("predict"),
                world=call.world,
            )
            prediction.run(on_output or (lambda output, dataloader_idx: outputs[dataloader_idx].append(output)))
        if on_output or not call.world.is_main:
            return None
        is_one_loader = "" in sources
        return outputs[0] if is_one_loader else outputs

    @contextmanager
    def _set_up(self, phase: str, loaders: Any, checkpoint: CheckpointChoice) -> Iterator[dict[str, BatchSource]]:
        """Prepare the data and the model, and yield the loaders by the suffix of their metrics."""
        call = self._call
        call.cleanup.callback(self._upload_local_files)  # It runs after the loggers have been closed.
        with self._showing_own_state(), call.world.watch(call.state), call.callbacks.reporting_exceptions():
            call.check_ranks_agree(phase)
            loader = call.open_checkpoint(self._choose_checkpoint(checkpoint))
            saved = loader.checkpoint
            fit_seed = None if call.host else call.attributes.fit_seed  # A host gives each call its seed.
            call.choose_seed(saved.seed if saved else fit_seed)
            if saved:
                call.attributes.origin = recipe_format.origin_in(loader.peek("settings"))
            call.choose_settings(automatic.choices_in(loader.peek("settings")) if saved else call.attributes.automatic)
            sources = self._open_sources(phase, loaders)
            if phase != "predict":
                call.start_graphs()
            if not saved:
                call.initialize_lazy_modules(EVALUATION_METHODS[phase], next(iter(sources.values())))
            call.prepare_model(trains=False, peek=loader.peek)
            if saved:
                call.load_weights(loader)
                call.state.move_to(saved.step, saved.epoch)
            yield sources
            call.world.barrier()

    def _upload_local_files(self) -> None:
        call = self._call
        try:
            # If another job has the folder, they stay on this machine.
            if call.world.is_main and not self._is_folder_unusable:
                call.storage.upload_local_files()
        except OSError as error:
            call.progress.notice(f"The files in {call.storage.local_dir} were not uploaded: {error}.")

    def _open_sources(self, phase: str, loaders: Any) -> dict[str, BatchSource]:
        call = self._call
        method = f"{phase}_dataloader"
        (loaders,) = call.set_up_data(**{method: loaders})
        if not (loaders := loaders_by_suffix(loaders)):
            raise UsageError(f"There is no data. Pass dataloaders, or a datamodule that has {method}().")
        return call.open_sources(phase, loaders, call.cleanup)

    @contextmanager
    def _showing_own_state(self) -> Iterator[None]:
        """During the call, `trainer.step` and `trainer.epoch` are those of the checkpoint that is evaluated."""
        call = self._call
        before, call.attributes.state = call.attributes.state, call.state
        try:
            yield
        finally:
            call.attributes.state = before

    def _choose_checkpoint(self, which: CheckpointChoice) -> CheckpointChoice:
        """A `fit` with `fast_dev_run` has saved nothing, and the rest of the script should still run."""
        call = self._call
        if call.config.fast_dev_run and which in ("best", "last") and call.attributes.fit_seed is not None:
            call.progress.info(f'Using the model\'s weights for checkpoint="{which}", since fast_dev_run saves none.')
            return None
        return which

    def _saving_rows(self, is_of_new_run: bool) -> AbstractContextManager[None]:
        """Until `fit` has restarted, the folder still holds the earlier run, so the new run's rows are kept back."""
        call = self._call
        if call.host or call.config.fast_dev_run:
            return nullcontext()
        if is_of_new_run:
            return call.row_writer.saving_with(call.attributes.rows_before_restart.append, None)
        return call.row_writer.saving_with(
            functools.partial(self._save_if_possible, call.run_folder.add_row_as_visitor),
            functools.partial(self._save_if_possible, call.run_folder.add_media_as_visitor),
        )

    def _save_if_possible(self, save: Callable[[T], list[str]], item: T) -> None:
        """The metrics are returned in any case, so a folder that cannot take a row or media is no reason to fail."""
        call = self._call
        if self._is_folder_unusable:
            return
        try:
            for notice in save(item):
                call.progress.notice(notice)
            if not self._has_started_loggers:
                self._has_started_loggers = True
                call.start_loggers(resumed_step=None)
        except FolderInUseError as error:
            reason = str(error)
        except OSError as error:
            reason = f"it cannot be written ({error})"
        else:
            return
        self._is_folder_unusable = True
        call.progress.notice(f"No row is added to {call.storage.location()} or sent to loggers, because {reason}.")
