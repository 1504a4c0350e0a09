"""Notices when a resumed run validates on other data than before, as after a trial with `limit_val_batches=1`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dtrainer.callbacks.runner import CallbackRunner
from dtrainer.checkpoint.saver import Saver
from dtrainer.data.source import BatchSource
from dtrainer.loggers.progress import Progress
from dtrainer.metrics.rows import ROW_LABELS, Row, readable
from dtrainer.state import TrainingState
from dtrainer.train.optim.schedulers import Schedulers

Description = dict[str, dict[str, Any]]
"""What can be seen of each loader's data, by the suffix of its metrics. All ranks have the same."""


@dataclass(kw_only=True)
class ValidationSetup:
    """Compares this launch's validation data with that of the run's last validation.

    If they differ, the first validation makes the callbacks and the schedulers forget their earlier scores.
    """

    sources: Mapping[str, BatchSource]
    limit: int | float | None
    """The trainer's `limit_val_batches`."""
    saved_limit: int | float | None
    """The checkpoint's, which is all that some checkpoints record about their validation."""
    state: TrainingState
    callbacks: CallbackRunner
    schedulers: Schedulers
    saver: Saver
    progress: Progress

    def __post_init__(self) -> None:
        self._now = _describe(self.sources, self.limit)
        if self.sources and self.state.validated_step and self.state.validation_setup is None:
            self.state.validation_setup = _describe(self.sources, self.saved_limit)

    def before_scores_are_used(self, row: Row) -> None:
        """Call this with each row of a validation."""
        before = self.state.validation_setup
        if before is None or before == self._now:
            return
        unchanged = tuple(suffix for suffix in self._now if suffix and before.get(suffix) == self._now[suffix])
        metrics = [name for name in row if name not in ROW_LABELS and not name.endswith(unchanged)]
        with self.saver.keeping_best():
            self.callbacks.forget_scores(metrics)
        self.schedulers.forget_scores(metrics)

    def after_validation(self) -> None:
        before, self.state.validation_setup = self.state.validation_setup, self._now
        if before is not None and before != self._now:
            self.progress.notice(
                f"The validation data changed from {_as_text(before)} to {_as_text(self._now)}. Earlier scores are not "
                "comparable, so any KeepBest, EarlyStopping or ReduceLROnPlateau starts afresh. Checkpoints that were "
                "kept as the best stay in the folder."
            )


def _describe(sources: Mapping[str, BatchSource], limit: int | float | None) -> Description:
    return {readable(suffix): _describe_loader(source, limit) for suffix, source in sources.items()}


def _describe_loader(source: BatchSource, limit: int | float | None) -> dict[str, Any]:
    """Leave out what does not change which samples are used, such as the batch size when there is no limit."""
    description: dict[str, Any] = {}
    # A sharded stream's length is in batches, and may depend on the number of ranks.
    if source.dataset_length is not None and not source.is_sharded_stream:
        description["length"] = source.dataset_length
    if source.sampled_length not in (None, source.dataset_length):
        description["sampled"] = source.sampled_length
    if source.length is not None:
        limit = source.resolve_limit("limit_val_batches", limit)
        limit = limit if limit is not None and limit < source.length else None
    if limit is not None and (limit != 1.0 or isinstance(limit, int)):
        description |= {"batches": limit, "batch_size": None if source.is_sharded_stream else source.batch_size}
    return description


def _as_text(description: Description) -> str:
    """Return, for example, "the first 2 batches (batch size 8) of a dataset of 100"."""
    texts = []
    for suffix, loader in description.items():
        text = f"a dataset of {loader['length']:,}" if "length" in loader else "a stream"
        if "sampled" in loader:
            text = f"{loader['sampled']:,} samples of {text}"
        if "batches" in loader:
            batches = "batch" if loader["batches"] == 1 else f"{loader['batches']:,} batches"
            size = f" (batch size {loader['batch_size']})" if loader["batch_size"] else ""
            text = f"the first {batches}{size} of {text}"
        texts.append(f"{text} for {suffix}" if suffix else text)
    return " and ".join(texts)
