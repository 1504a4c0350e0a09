"""The terms on which a source deals one pass over its batches, and what it hands out."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from dtrainer.errors import UsageError
from dtrainer.seeding import make_key


@dataclass(frozen=True)
class Deal:
    """One pass over a loader, for one rank."""

    seed: int
    epoch: int
    """From 1 in training. Every evaluation is epoch 0."""
    rank: int
    size: int
    batches_per_step: int
    limit: int | None = None
    whole_rounds: bool = False
    """Leave out a last round that cannot give every rank a full batch."""
    batches_done: int = 0
    samples_done: int = 0
    order_digest: int = 0
    stream_state: dict[str, Any] | None = None

    def key(self, *purpose: int | str) -> int:
        return make_key(self.seed, self.epoch, *purpose)

    def batch_key(self) -> int:
        """The batch at a position is loaded under this key + 2 * position, and stepped under the next."""
        return self.key("batch")

    def warn_of_dropped_round(self) -> None:
        if self.rank == 0:
            warnings.warn(
                "The steps run collectives (needs_all_ranks or SyncBatchNorm), so training drops an "
                "epoch's last round of batches, which cannot give every rank a full batch.",
                stacklevel=2,
            )


@dataclass(slots=True)
class StepFacts:
    """What a source knows of a whole step. Of a stream's step, only the ranks together know the size."""

    batches: int | None = None
    samples: int = 0
    ends_epoch: bool | None = None
    order_digest: int = 0
    stream_state: dict[str, Any] | None = None


@dataclass(slots=True)
class Turn:
    """One of this rank's batches. A rank with no batch in a step gets one idle turn, with no position."""

    step: StepFacts
    closes_step: bool
    position: int | None = None
    batch: Any = None
    indices: int | None = None
    weight: float = 0.0


class Source(ABC):
    """A user's loader, made ready for dealing."""

    name: str
    length: int | None
    """Batches in the whole loader, as far as it says."""
    batch_size: int | None
    dataset_length: int | None = None
    counts_indices = False
    """Every rank knows how many samples each batch has without loading it."""
    is_stream = sharded = False

    @abstractmethod
    def begin(self, deal: Deal) -> None:
        """Tell the loader of a training epoch, once. Its length may change with that."""

    def catch_up(self, deal: Deal) -> None:  # noqa: B027
        """On a resume: leave the loader as the finished epochs did. Between two, `deal` is the earlier one's."""

    @abstractmethod
    def turns(self, deal: Deal) -> Generator[Turn]:
        """This rank's turns, step by step. A stream's go on for ever, and are idle after its end."""

    def epoch_length(self, deal: Deal) -> int | None:
        """The position at which the pass is expected to end."""
        return None if self.length is None else trim(self.length, deal)

    def longest_part(self, deal: Deal) -> int | None:
        """Of a sharded stream whose parts state their lengths, in batches."""
        return None

    def close(self) -> None:  # noqa: B027
        """End the workers, and give the user's objects back as they were."""

    def resolve_limit(self, name: str, limit: int | float | None) -> int | None:
        if not isinstance(limit, float):
            return limit
        if limit in (0.0, 1.0):
            return None if limit else 0
        if self.length is None:
            raise UsageError(f"{name} is the share {limit}, but {self.name} has no length. Give a count instead.")
        return max(1, int(Fraction(str(limit)) * self.length))


def trim(end: int, deal: Deal) -> int:
    end = end if deal.limit is None else min(end, deal.limit)
    return end - (end - deal.batches_done) % deal.size if deal.whole_rounds else end


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError, OverflowError):
        return None
