"""The job as the data sees it. Under tensor or context parallelism, several ranks run each batch, and count as one."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from dtrainer.distributed.exact_sums import Exact
from dtrainer.distributed.sync import Synchronizer
from dtrainer.errors import UsageError

T = TypeVar("T")


class _Job(Protocol):
    rank: int
    size: int
    sync: Synchronizer

    def gather_to_main(self, obj: T) -> list[T]: ...

    def reduce_to_main(self, obj: T, combine: Callable[[T, T], T]) -> T: ...


class DataRanks:
    """This is `world.data`. Every rank must call its sums and gathers, and the first rank of each batch adds to them.

    Attributes:
        ranks_per_batch: How many consecutive ranks run the same batches.
    """

    def __init__(self, job: _Job, ranks_per_batch: int) -> None:
        self.ranks_per_batch = ranks_per_batch
        self._job = job
        self._checksum = 0
        """Of the batches that this rank has loaded since the last `sums`."""

    @property
    def rank(self) -> int:
        """The number of this rank's share of the data."""
        return self._job.rank // self.ranks_per_batch

    @property
    def size(self) -> int:
        """The number of shares."""
        return self._job.size // self.ranks_per_batch

    # The rest is for the trainer's own use.

    @property
    def counts(self) -> bool:
        """Whether this is the first rank of those that run its batches."""
        return self._job.rank % self.ranks_per_batch == 0

    def own_terms(self, values: Sequence[Any]) -> list[Any]:
        """Return what this rank adds to a sum over all ranks, so that each batch counts once."""
        return list(values) if self.counts else [0] * len(values)

    def sums(self, name: str, values: Sequence[float], must_match: Mapping[str, Any] | None = None) -> list[float]:
        """Run a sync point, and return the totals of `values`. See `Synchronizer.point`."""
        return self.at_point(lambda terms: self._job.sync.point(name, terms, must_match), values)

    def at_point(self, point: Callable[[list[float]], list[float]], values: Sequence[float]) -> list[float]:
        """Like `sums`, for another kind of sync point. It also checks that a batch's ranks have loaded the same."""
        if self.ranks_per_batch == 1:
            return point(list(values))
        checksum, self._checksum = self._checksum, 0
        # These add up to 0 if the checksums are equal.
        term = checksum * (self.ranks_per_batch - 1 if self.counts else -1)
        *totals, difference = point([*self.own_terms(values), term])
        if difference:
            raise UsageError(
                "Ranks that share a batch under tensor_parallel or context_parallel have loaded different ones. Split "
                "a stream by trainer.world.data.rank and not by the process's rank, and draw a dataset's random "
                "numbers from the global generators."
            )
        return totals

    def note_batch(self, describe: Callable[[], object]) -> None:
        """Take a batch that has been loaded into the next comparison."""
        if self.ranks_per_batch > 1:
            self._checksum = zlib.crc32(repr((self.rank, describe())).encode(), self._checksum)

    def exact_sums(self, values: Sequence[Exact]) -> list[Exact]:
        """See `Synchronizer.exact_sums`."""
        return self._job.sync.exact_sums(self.own_terms(values))

    def gather_to_main(self, obj: T) -> list[T]:
        """Return one `obj` for each share on rank 0, and an empty list on the other ranks."""
        by_rank: list[Any] = self._job.gather_to_main(obj if self.counts else None)
        return by_rank[:: self.ranks_per_batch]

    def reduce_to_main(self, items: dict[Any, T], combine: Callable[[Any, T, T], T]) -> dict[Any, T]:
        """Return all shares' items on rank 0, in the order of the shares, and nothing on the other ranks.

        Two values that have one key become `combine(key, earlier, later)`.
        """

        def merge(earlier: dict[Any, T], later: dict[Any, T]) -> dict[Any, T]:
            both = {key: combine(key, earlier[key], later[key]) for key in earlier.keys() & later.keys()}
            return earlier | later | both

        merged = self._job.reduce_to_main(items if self.counts else {}, merge)
        return merged if self._job.rank == 0 else {}
