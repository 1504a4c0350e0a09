"""The training loader as the loop sees it: epochs that start where the run is, and a position that can be saved."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from dtrainer.config import TrainerConfig
from dtrainer.data import contents
from dtrainer.data.batch_weights import choose_batch_weight
from dtrainer.data.loaders import empty_loader_error
from dtrainer.data.micro_batch import MicroBatch, StepInfo
from dtrainer.data.prefetcher import Prefetcher
from dtrainer.data.sharding import EpochShard
from dtrainer.data.source import BatchSource
from dtrainer.data.transfer import DeviceTransfer
from dtrainer.distributed import World
from dtrainer.errors import Mistake, RankError, UsageError
from dtrainer.hosting import hooks_of
from dtrainer.metrics.timer import StepTimer
from dtrainer.module import Module
from dtrainer.redaction import redact
from dtrainer.state import TrainingState
from dtrainer.train import data_checks, lazy_modules, run_length, step_size
from dtrainer.train.changes import Notice

_MAX_EMPTY_EPOCHS = 1000
"""In a row. A run without a limit of epochs would otherwise never end."""


class TrainingData:
    """Opens each epoch at the training state's position, and moves that position forward after each step.

    Args:
        source: The training loader.
        model: Its `batch_weight` weighs the batches.
        needs_all_ranks: Every rank must have the same number of full batches in each step.
        config: The trainer's settings.
        state: On a resume, it must already be restored.
        world: The ranks.
        min_batches_per_step: Applies unless `global_batch_size` or a checkpoint gives the size of a step.
    """

    def __init__(
        self,
        source: BatchSource,
        model: Module,
        needs_all_ranks: bool,
        config: TrainerConfig,
        state: TrainingState,
        world: World,
        min_batches_per_step: int,
    ) -> None:
        self.source, self.needs_all_ranks, self._model = source, needs_all_ranks, model
        self._config, self._state, self._world = config, state, world
        if config.overfit_batches and not source.can_start_again:
            raise UsageError(
                f"overfit_batches needs the same batches in each epoch, and {source.name} may go on where it stopped. "
                "Pass its first batches as a list."
            )
        if config.sample_budget and not (source.knows_batch_sizes and source.batch_size):
            raise UsageError(
                f"sample_budget needs a map-style DataLoader with a batch_size, and {source.name} is not one. "
                "Limit the run with max_steps."
            )
        self.replace_source(source)
        self._first_length, self._first_dataset_length = source.length, source.dataset_length
        self.stream_state: dict[str, Any] | None = None
        """The position of this rank's stream after the last step."""
        self.may_have_empty_epochs = False
        """A stream, such as a queue, may have no batch in some epochs after the first."""
        self._empty_epochs = 0
        self._drops_for_hooks = False
        """See `AdapterHooks.once_dropped_batches`."""
        self._step_multiple = world.data.size if needs_all_ranks or source.is_sharded_stream else 1
        self.batches_per_step = step_size.from_config(
            config, source, world.data.size, self._step_multiple, min_batches_per_step
        )
        self.total_steps = self.count_total_steps()
        self.changes: list[Notice] = []
        """After a resume: notices of what differs from the checkpoint."""

    def replace_source(self, source: BatchSource) -> None:
        """Use another loader. The current epoch must have had no batch yet."""
        limit_name = "overfit_batches" if self._config.overfit_batches else "limit_train_batches"
        self.source, self._limit = source, source.resolve_limit(limit_name, self._config.limit_train_batches)
        self._first_source_epoch = self._state.epochs_trained + 1
        """The epoch from which this loader has been in use."""
        self._tables = self._digest_tables()
        """The dataset's digests as it was built."""
        self._epochs_to_repeat: list[EpochShard] = []

    def _digest_tables(self) -> dict[str, contents.Digest]:
        return contents.digests_of_tables(self.source.dataset) if self._world.is_main else {}

    def shard(self) -> EpochShard:
        """Return this rank's shard of what is left of the current epoch."""
        state = self._state
        return EpochShard(
            seed=state.seed,
            epoch=state.epoch,
            repeats_first_epoch=bool(self._config.overfit_batches),
            rank=self._world.data.rank,
            world_size=self._world.data.size,
            batches_per_step=self.batches_per_step,
            limit=self._limit,
            drop_uneven=self.needs_all_ranks,
            batches_done=state.epoch_batches,
            samples_done=state.epoch_samples,
            order_digest=state.order_digest,
            stream_state=self.stream_state if state.epoch_batches else None,
            first_data_epoch=state.first_data_epoch,
        )

    def first_shard(self) -> EpochShard:
        """Return this rank's shard of the whole first epoch, wherever the run is."""
        return dataclasses.replace(self._whole_epoch(), epoch=1, order_digest=0, stream_state=None)

    @contextmanager
    def open_epoch(self, timer: StepTimer) -> Iterator[Prefetcher]:
        """Yield the prefetcher for the rest of the current epoch."""
        shard = self.shard()
        with timer.measure("data"):
            self.source.set_epoch(shard)
        batch_weight = choose_batch_weight(self._model, self.source)
        micro_batches = self.source.micro_batches(shard)
        try:
            device = None if hooks_of(self._model).moves_batches else self._world.device
            transfer = DeviceTransfer(device, self._model.before_transfer)
            yield Prefetcher(self._timed(micro_batches, timer), batch_weight, transfer)
        finally:
            self._world.heartbeat("closing the training loader")
            with timer.measure("data"):
                micro_batches.close()

    def advance(self, step: StepInfo) -> None:
        """Count a finished step in the training state."""
        self.stream_state = step.stream_state
        self._empty_epochs = 0
        self._state.advance(step.batches or 0, step.samples, step.order_digest, bool(step.ends_epoch))

    def end_epoch_without_step(self) -> None:
        """Handle an epoch with no batch left. That is an error, unless a resume changed the batch size or the limit."""
        self._empty_epochs += 1
        is_excused = self.may_have_empty_epochs and self.source.can_start_again and self._state.step > 0
        if not self._state.epoch_batches and not (is_excused and self._empty_epochs <= _MAX_EMPTY_EPOCHS):
            raise empty_loader_error(self.source, self._state.epoch)
        self._state.data_exhausted = True

    def epoch_length(self) -> int | None:
        """Return the current epoch's length in batches, if that is known."""
        return run_length.epoch_length(self.source, self.shard())

    def whole_epoch_length(self) -> int | None:
        """Like `epoch_length`, for an epoch that no resume has changed."""
        return run_length.epoch_length(self.source, self._whole_epoch())

    def most_micro_batches(self, step_batches: int) -> int:
        """Return a number of micro-batches that no rank exceeds in a step that has this many batches in all."""
        if self.source.is_sharded_stream:  # The last batches may all be on one rank.
            return min(step_batches, math.ceil(self.batches_per_step / self._world.data.size))
        return math.ceil(step_batches / self._world.data.size)

    def check_intervals(self, validates: bool) -> None:
        if self.whole_epoch_length() is None:
            run_length.check_intervals_without_length(self._config, self.source, validates, self._world.is_main)

    def state_dict(self) -> dict[str, Any]:
        # Only the shards of a sharded stream are at different positions on different ranks.
        if self.source.is_sharded_stream:
            streams = self._world.data.gather_to_main(self.stream_state)
        else:
            streams = [self.stream_state] * self._world.data.size
        own = {"streams": streams, "tables": self._steady_tables(), "first_source_epoch": self._first_source_epoch}
        return {**self._describe(), **own, "drops_for_hooks": self._drops_for_hooks}

    def _steady_tables(self) -> dict[str, contents.Digest]:
        """A table that changes as the dataset is used, such as a cache, says nothing about the data."""
        if not self._is_inside_epoch():
            return {}
        changed = contents.changed_tables(self._tables, self._digest_tables())
        return {path: digest for path, digest in self._tables.items() if path not in changed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if hooks_of(self._model).once_dropped_batches and state.get("drops_for_hooks", state["world_size"] > 1):
            self._drops_for_hooks = self.needs_all_ranks = True
            self._step_multiple = self._world.data.size
        kept_size = step_size.from_checkpoint(
            state, self._config, self.source, self._world.data.size, self._step_multiple
        )
        self.batches_per_step = kept_size or self.batches_per_step
        is_new_data = redact(state["data_version"]) != self._config.data_version and not self._state.finished
        if is_new_data and self._config.data_version is None:
            raise UsageError(
                f"The checkpoint has data_version={state['data_version']!r}, and this launch has none. Pass that name "
                "to continue in its data, or a new one to read the data from its start."
            )
        if is_new_data:
            self._state.start_data_afresh()
        # A total that was estimated from a stream's len() would change as epochs end, and schedules must not.
        has_same_inputs = self._total_steps_inputs() == state["total_steps_inputs"] and not is_new_data
        self.total_steps = state["total_steps"] if has_same_inputs else self.count_total_steps()
        if not (self._state.finished or is_new_data):
            if self._model.needs_all_ranks:
                data_checks.check_same_loss(state, self._describe())
            self._restore_position(state)
        self.changes = data_checks.list_changes(state, self._describe())
        if is_new_data:
            self.changes.append(f"The training data is read from its start, as epoch {self._state.first_data_epoch}.")
        elif self.source.is_stream and self._is_inside_epoch() and not self._state.finished:
            self.changes.append(
                f"The stream continues after its first {self._state.epoch_batches:,} batches. If it has new data, "
                "change data_version, to read it from its start."
            )

    def _describe(self) -> dict[str, Any]:
        """Return the values that a resume compares with the saved ones."""
        source = self.source
        return {
            "world_size": self._world.data.size,
            "batch_size": source.batch_size,
            "batches_per_step": self.batches_per_step,
            "total_steps": self.total_steps,
            "dataset_length": source.dataset_length,
            "first_dataset_length": self._first_dataset_length,  # Before any `set_epoch`.
            "kind": _kind_of(source),
            "total_steps_inputs": self._total_steps_inputs(),
            "data_version": self._config.data_version,
            "global_batch_size": self._config.global_batch_size,
            "accumulate_grad_batches": self._config.accumulate_grad_batches,
        }

    def _is_inside_epoch(self) -> bool:
        state = self._state
        return state.in_epoch and not state.data_exhausted and state.epoch_batches > 0

    def _restore_position(self, saved: Mapping[str, Any]) -> None:
        state, source, world = self._state, self.source, self._world
        is_inside_epoch = self._is_inside_epoch()
        self._first_source_epoch = saved.get("first_source_epoch", 1)
        self._epochs_to_repeat = self._earlier_epochs(saved["batches_per_step"])
        if is_inside_epoch:
            if source.has_set_epoch:  # The dataset's length may depend on the epoch.
                self.repeat_earlier_orders()
                source.set_epoch(self.shard())
            data_checks.check_same_loader(saved, self._describe(), source, state.epoch)
            if (tables := saved.get("tables")) is not None:
                world.run_on_main(lambda: data_checks.check_same_tables(tables, self._tables, state.epoch))
                self._tables = {path: digest for path, digest in self._tables.items() if path in tables}
        if source.is_sharded_stream and saved["world_size"] != world.data.size:
            # The saved positions are those of other shards. This is between two epochs, so the new ones just start.
            return
        self.stream_state = saved["streams"][world.data.rank if source.is_sharded_stream else 0]
        shard = self.shard()
        if not is_inside_epoch:
            shard = dataclasses.replace(shard, epoch=state.epochs_trained, stream_state=self.stream_state)
        source.catch_up(shard, is_between_epochs=not is_inside_epoch)

    def continue_from_loader_state(self, loader_state: Any) -> None:
        """Take a stream's position from another trainer's checkpoint. The training state must have been set."""
        batches = self._state.epoch_batches // (self._world.data.size if self.source.is_sharded_stream else 1)
        self.stream_state = {"batches_read": batches, "ended": not batches, "loader": loader_state}
        if not batches:
            shard = dataclasses.replace(self.shard(), stream_state=self.stream_state)
            self.source.catch_up(shard, is_between_epochs=True)

    def _earlier_epochs(self, batches_per_step: int) -> list[EpochShard]:
        state, first = self._state, self.first_shard()
        epochs = range(max(state.first_data_epoch, self._first_source_epoch), state.epochs_trained + 1)
        most_batches = self._limit or state.step * batches_per_step
        shards = [dataclasses.replace(first, epoch=epoch, limit=most_batches) for epoch in epochs]
        if epochs.start == 1 and lazy_modules.count_lazy(self._model):
            shards.insert(0, dataclasses.replace(first, limit=batches_per_step))  # Lazy modules took a first batch.
        return shards

    def repeat_earlier_orders(self) -> None:
        """After a resume, take the loader through the finished epochs. A second call does nothing.

        A sampler or a `set_epoch` may shuffle in place, so that an epoch's order depends on all earlier ones. This
        waits until after `on_fit_start`, which may set a sampler up, unless a check needs the epoch's length earlier.
        """
        shards = self._epochs_to_repeat
        self._epochs_to_repeat = []
        for shard in shards:
            try:
                self.source.repeat_order(shard)
            except (Mistake, RankError):
                raise
            except Exception as error:
                raise UsageError(
                    f"The sampler or a set_epoch of {self.source.name} raised {error!r} when the resume went through "
                    f"epoch {shard.epoch} again. Later orders may depend on that epoch's, so the resume would not be "
                    "exact. If a callback sets the sampler up, give it its first indices when you build it. To read "
                    "the data from its start, give the trainer a new data_version."
                ) from error

    def _total_steps_inputs(self) -> list[Any]:
        config = self._config
        budget = [config.sample_budget, self.source.batch_size] if config.sample_budget else []
        return [config.max_epochs, config.max_steps, self._first_length, self._limit, self.batches_per_step, *budget]

    def count_total_steps(self) -> int | None:
        per_epoch = run_length.steps_left(self.source, self._whole_epoch())
        left = run_length.steps_left(self.source, self.shard())
        totals = [run_length.total_steps(self._config, self._state, per_epoch, left)]
        if budget := self._config.sample_budget:
            steps = run_length.steps_for_samples(
                budget - self._state.samples_seen, self.source, self.shard(), self._state
            )
            totals.append(self._state.step + steps)
        return min((total for total in totals if total is not None), default=None)

    def _whole_epoch(self) -> EpochShard:
        return dataclasses.replace(self.shard(), batches_done=0, samples_done=0)

    def _timed(self, micro_batches: Iterator[MicroBatch], timer: StepTimer) -> Iterator[MicroBatch]:
        """Count the wait for each micro-batch as time for data."""
        stopwatch = timer.stopwatches["data"]
        hooks = hooks_of(self._model)
        while True:
            self._world.heartbeat("loading a training batch")
            stopwatch.start()
            with hooks.loading_batch():
                micro_batch = next(micro_batches, None)
            stopwatch.stop()
            if micro_batch is None:
                return
            self._world.data.note_batch(functools.partial(contents.digest, micro_batch.batch))
            yield micro_batch


def _kind_of(source: BatchSource) -> str:
    if source.is_stream:
        return "a sharded stream" if source.is_sharded_stream else "a stream"
    return "a map-style loader"
