"""The source for a stream: a loader that can only be read from front to back, such as an `IterableDataset`."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import signal
import sys
from collections.abc import Generator, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, NoReturn

from torch.utils.data import DataLoader

from dtrainer import _compat
from dtrainer.batches import first_dimensions
from dtrainer.data import contents, distributed_samplers, samplers, workers
from dtrainer.data.micro_batch import MicroBatch, StepInfo
from dtrainer.data.sharding import EpochShard
from dtrainer.data.source import BatchSource, length_of
from dtrainer.data.stream_reader import END, StreamReader
from dtrainer.distributed import World, signals
from dtrainer.errors import UsageError, UsageTypeError


@dataclass(frozen=True)
class Stream:
    """Tells the trainer how an iterable of batches is split between the ranks. Pass it in place of the loader.

    Args:
        loader: A `DataLoader`, or any other iterable of batches.
        sharded: True if each rank's loader yields only that rank's shard of the data. False if all ranks' loaders
            yield the same batches; each rank then reads them all and keeps its own.
    """

    loader: Iterable[Any]
    _: KW_ONLY
    sharded: bool

    def __post_init__(self) -> None:
        if not isinstance(self.loader, Iterable) or not isinstance(self.sharded, bool):
            raise UsageTypeError(
                f"Stream got a {type(self.loader).__name__} and sharded={self.sharded!r}; "
                "expected a loader or another iterable of batches, and True or False."
            )


class StreamSource(BatchSource):
    """Groups a stream's batches into steps. Every rank must construct it at the same time."""

    is_stream = True
    _has_state_of_an_end = False

    def __init__(self, name: str, stream: Stream, world: World) -> None:
        self.name, self.is_sharded_stream, self._world = name, stream.sharded, world
        self._loader: Any = stream.loader
        self._cleanup, self._epoch, self.batch_size = contextlib.ExitStack(), 0, None
        self.can_start_again = not (isinstance(stream.loader, Iterator) or hasattr(stream.loader, "load_state_dict"))
        own_length = length_of(stream.loader if stream.sharded else self._unshard(stream.loader))
        if isinstance(stream.loader, DataLoader):
            self.batch_size, self._loader = stream.loader.batch_size, workers.copy_loader(stream.loader, world.device)
            if any(hasattr(part, "set_epoch") for part in samplers.nested_objects(stream.loader.dataset)):
                # A stream sends its workers no indices, so persistent ones could not be told of the next epoch.
                vars(self._loader)["persistent_workers"] = False
            self._cleanup.callback(workers.shut_down_persistent, self._loader)

        self._generators = samplers.find_generators(self._loader)
        own = own_length, [samplers.generator_checksum(generator) for generator in self._generators]
        self._shard_lengths, checksums = zip(*(world.gather(own) if stream.sharded else [own]), strict=True)
        self.dataset_length = self.length = None if None in self._shard_lengths else sum(self._shard_lengths)
        # Generators that are equal on all ranks stay equal, since a sampler may take its part of a shared shuffle.
        self._generator_rank = 0 if all(checksum == checksums[0] for checksum in checksums) else world.data.rank

    def _unshard(self, loader: Any) -> Any:
        """Make the loader yield all ranks' batches, and return an object that has their number as its `len()`."""
        items = None
        if isinstance(loader, DataLoader):
            items = distributed_samplers.unshard_and_count(loader, self._world, self._cleanup)
        distributed_samplers.unshard(loader, getattr(loader, "batch_sampler", None), self._cleanup)
        return loader if items is None else distributed_samplers.with_length(_compat.index_sampler(loader), items)

    def set_epoch(self, shard: EpochShard) -> None:
        if shard.is_training and shard.data_epoch != self._epoch:
            self._epoch = shard.data_epoch
            samplers.set_epoch(self._loader, shard.data_epoch, shard.seed_for("set_epoch"))

    def catch_up(self, shard: EpochShard, is_between_epochs: bool) -> None:
        saved = shard.stream_state
        # Without a limit, a finished epoch counts as read to its end, also if a hook or a dropped step cut it short.
        is_read = is_between_epochs and shard.limit is None
        self._has_state_of_an_end = bool(saved and saved["loader"] is not None and (saved["ended"] or is_read))
        if self._has_state_of_an_end and is_between_epochs:  # The next epoch may depend on it.
            with self._open(shard):
                return
        # Without a limit each epoch reads the stream to its end, and the next one starts from the beginning.
        if shard.limit is None:
            return
        # This may take long, and it comes before the training loop catches signals.
        with self._world.signals.catch():
            self._repeat_finished_epochs(shard, is_between_epochs)
            if self._any_rank_saw_signal():
                self._exit_on_all_ranks()

    def _repeat_finished_epochs(self, shard: EpochShard, is_between_epochs: bool) -> None:
        saved = shard.stream_state
        if isinstance(self._loader, Iterator) and not hasattr(self._loader, "state_dict"):
            # A generator continues where the last epoch stopped, so the finished epochs are read again.
            finished_epochs = shard.epoch if is_between_epochs else shard.epoch - 1
            for epoch in range(shard.first_data_epoch, finished_epochs + 1):
                with self._open(dataclasses.replace(shard, epoch=epoch, stream_state=None)) as reader:
                    reader.skip_to(math.inf)
        elif saved and saved["loader"] is not None and is_between_epochs:
            # Some stateful loaders continue with their next iterator, and others restart. Restoring the last epoch's
            # iterator and closing it gives either kind what it would have had without the interruption.
            with self._open(shard):
                pass

    def micro_batches(self, shard: EpochShard) -> Generator[MicroBatch]:
        with self._open(shard) as reader:
            if saved := shard.stream_state:
                self._check_position(reader, saved["batches_read"], shard)
                self._check_same_batches(reader, saved, shard)
            else:
                reader.may_be_at_its_end, self._has_state_of_an_end = self._has_state_of_an_end, False
            micro_batches = self._group_into_steps(reader, shard)
            yield from self._drop_uneven(micro_batches, shard) if shard.drop_uneven else micro_batches

    def epoch_length(self, shard: EpochShard) -> int | None:
        if not self.is_sharded_stream or self.length is None:
            return super().epoch_length(shard)
        return sum(self._batches_by_rank(shard))

    def longest_shard(self, shard: EpochShard) -> int | None:
        return max(self._batches_by_rank(shard)) if self.is_sharded_stream and self.length is not None else None

    def close(self) -> None:
        self._cleanup.close()

    def _batches_by_rank(self, shard: EpochShard) -> list[int]:
        """Return how many batches of its shard each rank uses, after `limit` and `drop_uneven`."""
        lengths = list(self._shard_lengths[: shard.world_size])
        if shard.limit is not None:
            limits = [len(range(rank, shard.limit, shard.world_size)) for rank in range(len(lengths))]
            lengths = list(map(min, lengths, limits))
        return [min(lengths)] * shard.world_size if shard.drop_uneven else lengths

    @contextlib.contextmanager
    def _open(self, shard: EpochShard) -> Iterator[StreamReader]:
        self.set_epoch(shard)
        samplers.seed_generators(self._generators, shard.seed_for("generators", self._generator_rank))
        with contextlib.closing(StreamReader(self._loader, shard, self.is_sharded_stream, self._world)) as reader:
            reader.open(shard.stream_state)
            yield reader

    def _check_position(self, reader: StreamReader, saved_batches: int, shard: EpochShard) -> None:
        """On a resume, raise unless the reader has reached the saved position. Every rank must call this."""
        if self._any_rank_saw_signal():
            # Ending the workers may take seconds, and the watchdog ends a rank that is idle after another has left.
            reader.close()
            self._exit_on_all_ranks()
        if reader.batches_read < saved_batches and shard.limit is None:
            raise UsageError(
                f"{self.name} ended after {reader.batches_read} batches, but the checkpoint is "
                f"{saved_batches} batches into this epoch. Restore the data or, if it is new, change data_version."
            )

    def _check_same_batches(self, reader: StreamReader, saved: dict[str, Any], shard: EpochShard) -> None:
        """On a resume, raise if the batches that were read forward are other ones now. Every rank must call this.

        A stream with random numbers of its own differs each time that it is read. That is no reason to refuse it if
        only floats differ, as with augmented images, or if it may be endless, and so has no position to keep.
        """
        before, now = saved.get("digests", []), reader.digests
        has_changed = not all(map(contents.is_same, before, now))
        if not self._world.sync.point("the check of a stream's batches", [has_changed])[0]:
            return
        if self.can_start_again:
            reader.close()
            samplers.seed_generators(self._generators, shard.seed_for("generators", self._generator_rank))
            reader.open(saved)
            self._check_position(reader, saved["batches_read"], shard)
            is_random = not all(map(contents.is_same, now, reader.digests))
            may_be_endless = self.length is None and (shard.epoch == shard.first_data_epoch or shard.limit is not None)
            is_excused = is_random and (may_be_endless or all(map(contents.has_same_integers, before, now)))
            if not self._world.sync.point("the check for a random stream", [has_changed and not is_excused])[0]:
                return
        raise UsageError(
            f"The run stopped inside epoch {shard.epoch}, and the batches of {self.name} have changed, so samples "
            "would be skipped or repeated. Restore the data, draw from the global random generators, and shuffle a "
            "copy of a list and not the list itself. To read the data from its start, pass a new data_version."
        )

    def _any_rank_saw_signal(self) -> bool:
        """Wait for all ranks to read forward, and return whether a signal may have cut that short on any."""
        return any(self._world.sync.point("the end of reading a stream forward", [self._world.signal_seen]))

    def _exit_on_all_ranks(self) -> NoReturn:
        """Exit as the signal asks. Nothing has been trained in this launch, so there is nothing to save."""
        # A rank that was signalled while it waited at the last sync point can tell the signal's number only now.
        sync = self._world.sync
        sync.point("a signal while reading a stream forward")
        assert sync.signal is not None
        if self._world.is_main:
            with contextlib.suppress(OSError):
                cause = signal.Signals(sync.signal).name
                print(f"Stopped by {cause} while reading {self.name} forward, with nothing to save.", file=sys.stderr)
        # torchrun ends all ranks as soon as one exits, so all wait until rank 0 has printed.
        self._world.barrier()
        signals.raise_exit(sync.signal)

    def _group_into_steps(self, reader: StreamReader, shard: EpochShard) -> Iterator[MicroBatch]:
        own_in_step = range(shard.rank, shard.batches_per_step, shard.world_size)
        read_in_step = own_in_step if self.is_sharded_stream else range(shard.batches_per_step)
        step = StepInfo()
        while True:
            earlier_step = step
            read_before = reader.batches_read
            # Each micro-batch is kept back until it is known whether it is this rank's last of the step.
            step, previous = StepInfo(), None
            for index in read_in_step:
                batch_idx, batch = reader.read()
                if batch is END:
                    break
                if index in own_in_step:
                    if previous:
                        yield previous
                    previous = MicroBatch(step, False, batch_idx, batch)
            last = previous or MicroBatch(step, is_last=True)
            last.is_last, step.stream_state = True, reader.state_dict()
            if reader.batches_read == read_before:
                # The loader has ended, and may have changed its state for the next epoch. Batches are read ahead, so
                # the previous step has not been saved yet, and its checkpoint gets that state.
                earlier_step.stream_state = step.stream_state
            yield last

    def _drop_uneven(self, micro_batches: Iterator[MicroBatch], shard: EpochShard) -> Iterator[MicroBatch]:
        """In each step, keep on every rank as many full batches as the rank with the fewest has."""
        world = self._world
        while True:
            own = [next(micro_batches)]
            while not own[-1].is_last:
                own.append(next(micro_batches))
            full = [micro_batch for micro_batch in own if self._is_full(micro_batch)]
            (total,) = world.data.sums("a step of a stream", [sum(each.batch_idx is not None for each in own)])
            fewest = int(-world.sync.maxima([-len(full)])[0])
            if fewest * shard.world_size < total:
                shard.warn_of_dropped_batches()
            if total and not fewest:
                continue
            # When all streams have ended, `own` is the empty micro-batch that says so.
            kept = full[:fewest] or own
            kept[-1].is_last = True
            yield from kept

    def _is_full(self, micro_batch: MicroBatch) -> bool:
        sizes = first_dimensions(micro_batch.batch)
        is_short = self.batch_size and sizes and max(sizes) < self.batch_size
        return micro_batch.batch_idx is not None and not is_short
