"""The interface through which the trainer reads any kind of loader."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator
from fractions import Fraction
from typing import Any

from dtrainer.data.micro_batch import MicroBatch
from dtrainer.data.sharding import EpochShard
from dtrainer.errors import UsageError


class BatchSource(ABC):
    """Wraps a user's loader, and yields one rank's micro-batches from it."""

    name: str
    """For messages, such as "val_dataloader/0"."""
    length: int | None
    """The number of batches in the whole loader, if it has a `len()`. A stream's may be wrong."""
    batch_size: int | None
    dataset: Any = None
    """A map-style loader's dataset, or the list of batches."""
    dataset_length: int | None = None
    sampled_length: int | None = None
    """The number of indices that the loader's sampler yields, unless it has a batch sampler of its own."""
    reads_whole_dataset = False
    """A pass has each sample of `dataset` once. With a custom sampler, that is not known."""
    has_set_epoch = False
    """A map-style loader's sampler or dataset has `set_epoch`, so its length may depend on the epoch."""
    knows_batch_sizes = False
    """Every rank knows how many samples each batch has without loading it, from its indices."""
    can_start_again = True
    """Each pass starts at the first batch. An iterator, or a loader with a state, may go on where it stopped."""
    is_stream = False
    is_sharded_stream = False
    """Each rank's loader yields only that rank's shard of the data."""

    @abstractmethod
    def set_epoch(self, shard: EpochShard) -> None:
        """Call `set_epoch` on the loader's samplers and datasets, once per training epoch. `length` may change."""

    def repeat_order(self, shard: EpochShard) -> None:  # noqa: B027
        """On a resume, take a map-style loader through a finished epoch again, without loading its batches."""

    def catch_up(self, shard: EpochShard, is_between_epochs: bool) -> None:  # noqa: B027
        """On a resume, bring a stream that carries state from epoch to epoch to where earlier epochs left it.

        Args:
            shard: The epoch that was interrupted or, between two epochs, the one that has ended.
            is_between_epochs: Which of the two it is.
        """

    @abstractmethod
    def micro_batches(self, shard: EpochShard) -> Generator[MicroBatch]:
        """Yield this rank's micro-batches, step by step.

        After its end, a stream yields empty micro-batches for ever, since other ranks' streams may be longer.
        """

    def epoch_length(self, shard: EpochShard) -> int | None:
        """Return the `batch_idx` at which the epoch is expected to end, or None if that is not known."""
        return None if self.length is None else shard.end(self.length)

    def longest_shard(self, shard: EpochShard) -> int | None:
        """For a sharded stream whose shards have a `len()`, return the number of batches in the longest."""
        return None

    @abstractmethod
    def close(self) -> None:
        """End the loader's workers, and undo any changes to the user's objects."""

    def resolve_limit(self, name: str, limit: int | float | None) -> int | None:
        """Turn the trainer's argument `name`, a count or a fraction of the batches, into a count. None is no limit."""
        if not isinstance(limit, float):
            return limit
        if limit in (0.0, 1.0):
            return None if limit else 0
        if self.length is None:
            raise UsageError(f"{name} is the fraction {limit}, but {self.name} has no length. Give a count instead.")
        return max(1, int(Fraction(str(limit)) * self.length))


def length_of(loader: Any) -> int | None:
    """Return `len(loader)`, or None if it has none."""
    try:
        return len(loader)
    except (TypeError, NotImplementedError, OverflowError):
        return None
