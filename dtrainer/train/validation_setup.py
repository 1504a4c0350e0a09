"""Notices when a resumed run validates on other data than before, as after a trial with `limit_val_batches=1`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dtrainer.callbacks.runner import CallbackRunner
from dtrainer.checkpoint.saver import Saver
from dtrainer.data import contents
from dtrainer.data.source import BatchSource
from dtrainer.distributed import World
from dtrainer.loggers.progress import Progress
from dtrainer.metrics.rows import ROW_LABELS, Row, readable
from dtrainer.state import TrainingState
from dtrainer.train.optim.schedulers import Schedulers

Description = dict[str, dict[str, Any]]
"""What can be seen of each loader's data, by the suffix of its metrics. All ranks have the same.

The key "tables" has digests of the contents, which are compared with a tolerance. The other values must be equal.
"""


@dataclass(kw_only=True)
class ValidationSetup:
    """Compares this launch's validation data with that of the run's last validation.

    If they differ, the first validation makes the callbacks and the schedulers forget their earlier scores. Make it
    before any hook has run or any validation sample has been loaded, since those may change a dataset's tables.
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
    world: World

    def __post_init__(self) -> None:
        if self.sources and self.state.validated_step and self.state.validation_setup is None:
            self.state.validation_setup = _describe(self.sources, self.saved_limit)
        self._before = self.state.validation_setup
        self._now = _describe(self.sources, self.limit)
        for suffix, tables in self._digest_tables().items():
            self._now[suffix]["tables"] = tables
        self._unchanged = [each for each in self._now if _is_same((self._before or {}).get(each), self._now[each])]
        self._has_changed = self._before is not None and {*self._before, *self._now} != set(self._unchanged)
        self._has_validated = False

    def before_scores_are_used(self, row: Row) -> None:
        """Call this with each row of a validation."""
        if self._has_validated or not self._has_changed:
            return
        unchanged = tuple(suffix for suffix in self._unchanged if suffix)
        metrics = [name for name in row if name not in ROW_LABELS and not name.endswith(unchanged)]
        with self.saver.keeping_best():
            self.callbacks.forget_scores(metrics)
        self.schedulers.forget_scores(metrics)

    def after_validation(self) -> None:
        if self._has_validated:
            return
        self._has_validated = True
        self._drop_unsteady_tables()
        self.state.validation_setup = self._now
        if self._before is not None and self._has_changed:
            before = _as_text(self._before)
            now = _as_text(self._now)
            change = "has other contents than before" if before == now else f"changed from {before} to {now}"
            self.progress.notice(
                f"The validation data {change}. Earlier scores are not comparable, so any KeepBest, EarlyStopping or "
                "ReduceLROnPlateau starts afresh. Checkpoints that were kept as the best stay in the folder."
            )

    def _digest_tables(self) -> dict[str, dict[str, contents.Digest]]:
        """Return rank 0's digests on all ranks. If a sampler picks some samples, it is not known which rows count."""
        datasets = {
            readable(suffix): source.dataset for suffix, source in self.sources.items() if source.reads_whole_dataset
        }
        if not datasets:
            return {}
        return self.world.run_on_main(
            lambda: {key: contents.digests_of_samples(each) for key, each in datasets.items()}
        )

    def _drop_unsteady_tables(self) -> None:
        """A table that changes as the dataset is used, such as a cache, says nothing about the data."""
        for suffix, after_use in self._digest_tables().items():
            tables = self._now[suffix].get("tables", {})
            steady = tables.keys() - contents.changed_tables(tables, after_use)
            if self._before and suffix in self._unchanged:  # In a second `fit`, a cache is already full.
                steady.intersection_update(self._before[suffix].get("tables", tables))
            self._now[suffix]["tables"] = {path: digest for path, digest in tables.items() if path in steady}


def _is_same(before: dict[str, Any] | None, now: dict[str, Any]) -> bool:
    if before is None or contents.changed_tables(before.get("tables", {}), now.get("tables", {})):
        return False
    return before | {"tables": None} == now | {"tables": None}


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
