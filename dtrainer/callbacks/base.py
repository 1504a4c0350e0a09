"""The base class of callbacks."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any


class Callback:
    """Code that the trainer calls at fixed points. Override the methods that you need.

    The `on_*` hooks run on every rank, in the order in which they are listed here, except that `on_metrics` follows
    every row. Their `trainer` is the `dt.Trainer`. It is annotated as `Any`, so that an override may name that class.
    """

    load_for_evaluation: bool = False
    """Whether `validate`, `test` and `predict` with `checkpoint=` also load this callback's state from it."""

    _runs_in_trials = False
    """Whether `estimate` and `find_batch_size` run it, to count its memory. It must write no file."""

    def on_fit_start(self, trainer: Any) -> None:
        """Called after a resume has restored all state, and before the sanity check."""

    def on_epoch_start(self, trainer: Any) -> None:
        """Called before an epoch's first batch is loaded, but not again when a run resumes inside the epoch."""

    def on_before_update(self, trainer: Any) -> None:
        """Called before the optimizers step, unless the update is skipped.

        The gradients have been accumulated, reduced over the ranks and unscaled, and have not yet been clipped.
        """

    def on_step_end(self, trainer: Any) -> None:
        """Called after the optimizers and schedulers have stepped. `trainer.step` includes this step."""

    def on_validation_start(self, trainer: Any) -> None:
        """Called before the first loader of a validation or a test, but not for the sanity check."""

    def on_validation_end(self, trainer: Any) -> None:
        """Called after the row of a validation or a test has been written. `trainer.metrics` has its values."""

    def on_metrics(self, trainer: Any, row: Mapping[str, Any]) -> None:
        """Called after each row, which has `step`, `epoch`, `phase`, `time` and the metrics."""

    def on_epoch_end(self, trainer: Any) -> None:
        """Called after the epoch's validation, but not when a run finishes inside an epoch."""

    def on_fit_end(self, trainer: Any) -> None:
        """Called when the last checkpoint is on disk, but not after a signal or an error.

        `trainer.finished` is False if `max_time` ended the launch.
        """

    def on_exception(self, trainer: Any, error: BaseException) -> None:
        """Called when an error or a signal ends the call. Other ranks may be gone, so run no collective here."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state to save in checkpoints. Every rank calls this, and rank 0's result is saved."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict` on a resume. Every rank gets the same `state`."""

    def reset_state_dict(self) -> None:
        """Forget the state of any earlier run. Each `fit` calls this, before any `load_state_dict`."""

    def get_training_columns(self, trainer: Any, values: Mapping[str, float]) -> Mapping[str, float]:
        """Return more columns for a training row, such as a speed in tokens. All ranks must return the same.

        `values` are the row's metrics, which are reduced over the ranks and not yet written. They keep their names.
        """
        return {}

    def get_monitored_metrics(self) -> Iterable[str]:
        """Return the names of the metrics that it needs. `fit` raises an error early if one is not logged."""
        return ()

    def get_checkpoint_ranking(self) -> tuple[Sequence[int], int]:
        """Return `(steps, k)` to keep the checkpoints of the first `k` of these steps that have one.

        List the best step first. `best.pt` points to the best step of the first callback that has any. Only rank 0
        calls this. To have a checkpoint of the current step, call `trainer.request_save()`.
        """
        return (), 0

    def forget_missing_checkpoints(self, saved_steps: Sequence[int]) -> None:
        """Called at the start of `fit`, after any `load_state_dict`, with the steps that have a checkpoint.

        A step that the callback remembers may be missing, as when the run was started from another folder's checkpoint.
        It is also called before a save, if checkpoints have been deleted during the run.
        """

    def choose_mode(self, metric: str, higher_is_better: bool | None) -> None:
        """Learn whether a higher value of this callback's `monitor` is better, before any hook sees its first value.

        `higher_is_better` is that of the torchmetrics object that is logged as `metric`, or None without one.
        """

    def forget_scores(self, metrics: Collection[str]) -> None:
        """Forget the earlier values of these metrics, because the resumed run validates on other data than before.

        It is called before any hook sees their first new values.
        """

    def wrap_evaluation(self, trainer: Any) -> AbstractContextManager[Any]:
        """Return a context manager that is open during each validation, sanity check, test and prediction.

        It is entered under `torch.no_grad()`, and before the model is put in eval mode.
        """
        return nullcontext()

    def set_final_weights(self, trainer: Any) -> None:
        """Change the weights that `fit` leaves in the model. It is called after the last save.

        `load_best_model_at_end` and every callback's `on_fit_end` come after it.
        """
