"""Which dataset indices each step takes, and which of them are this rank's.

These orders are part of the checkpoint format: a resumed epoch must continue the order in which it began.
"""

from __future__ import annotations

import itertools
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import BatchSampler

from dtrainer.data import samplers
from dtrainer.data.micro_batch import StepInfo
from dtrainer.data.permutation import Permutation
from dtrainer.data.sharding import EpochShard
from dtrainer.data.source import length_of
from dtrainer.errors import UsageError
from dtrainer.seeding import reseed

Step = tuple[StepInfo, list[tuple[int, Any]]]
"""A step, and the `batch_idx` and the indices of each of this rank's batches in it."""

SplitRows = Callable[[NDArray[np.int64]], Sequence[Any]]

_ADDRESS = re.compile(" at 0x[0-9a-f]+")
_INDICES_PER_BLOCK = 8192
_INDICES_PER_SEED = 256


class RangeOrder:
    """The indices 0 to `samples` - 1, in order or shuffled. A rank computes only its own, so no list of all is made.

    With `batch_size=None`, as in `DataLoader`, each batch is a single index. `split_rows` turns an array with a row for
    each batch into those batches' indices, in the form that their fetcher wants.
    """

    def __init__(
        self,
        samples: int,
        batch_size: int | None,
        drop_last: bool,
        shuffle: bool,
        split_rows: SplitRows = np.ndarray.tolist,
    ) -> None:
        self._split_rows = split_rows
        self._samples, self._drop_last, self._shuffle = samples, drop_last, shuffle
        self._is_batched, self._batch_size = batch_size is not None, batch_size or 1

    def epoch_length(self, shard: EpochShard) -> int:
        return shard.end(self._count_batches(shard, self._drop_last or shard.drop_uneven))

    def steps(self, shard: EpochShard) -> Iterator[Step]:
        batch_size, per_step, end = self._batch_size, shard.batches_per_step, self.epoch_length(shard)
        if end < min(self._count_batches(shard, self._drop_last), shard.limit or np.inf):
            shard.warn_of_dropped_batches()
        permute = Permutation(self._samples, shard.seed_for("order")) if self._shuffle else np.asarray
        # Batch i starts at sample `offset + i * batch_size`. The offset is 0 unless a resume changed the batch size.
        offset = shard.samples_done - shard.batches_done * batch_size
        own_in_step = np.arange(shard.rank, per_step, shard.world_size)
        # The indices of a block of steps are computed at once, since each NumPy call has a fixed cost.
        block_length = per_step * max(1, _INDICES_PER_BLOCK // (batch_size * max(1, len(own_in_step))))
        for block_start in range(shard.batches_done, end, block_length):
            step_starts = range(block_start, min(block_start + block_length, end), per_step)
            own_batches = np.add.outer(np.asarray(step_starts), own_in_step).ravel()
            positions = np.add.outer(offset + own_batches * batch_size, np.arange(batch_size))
            # Positions past the end are clamped here, and cut off below.
            rows = iter(self._split_rows(permute(np.minimum(positions, self._samples - 1))))
            for start in step_starts:
                stop = min(start + per_step, end)
                samples = min(offset + stop * batch_size, self._samples) - (offset + start * batch_size)
                own = []
                for batch_idx in range(start + shard.rank, stop, shard.world_size):
                    indices, samples_left = next(rows), self._samples - offset - batch_idx * batch_size
                    if samples_left < batch_size:
                        indices = indices[:samples_left]
                    own.append((batch_idx, indices if self._is_batched else indices[0]))
                yield StepInfo(stop - start, samples, stop == end), own

    def _count_batches(self, shard: EpochShard, drop_last: bool) -> int:
        """Return the batches done so far, plus those that the remaining samples make."""
        full, rest = divmod(self._samples - shard.samples_done, self._batch_size)
        return shard.batches_done + full + bool(rest and not drop_last)


class SamplerOrder:
    """A custom sampler's order. Every rank iterates over all of it, and keeps a checksum that the ranks compare.

    Lengths come from `sized`, which is the sampler itself unless its `len()` is known to be wrong.
    """

    def __init__(self, sampler: Any, sized: Any, is_batched: bool, heartbeat: Callable[[], None]) -> None:
        self._sampler, self._sized, self._is_batched, self._heartbeat = sampler, sized, is_batched, heartbeat
        self._generators = samplers.find_generators(sampler)

    @property
    def may_have_state(self) -> bool:
        """Whether an epoch's order may depend on the earlier ones, as when a list is shuffled in place."""
        sampler = self._sampler.sampler if type(self._sampler) is BatchSampler else self._sampler
        return not samplers.is_from_library(sampler)

    def go_through(self, shard: EpochShard) -> None:
        """Take as many items from the sampler as an epoch does."""
        for _ in itertools.islice(self._unseen_batches(shard), shard.limit):
            self._heartbeat()

    def epoch_length(self, shard: EpochShard) -> int | None:
        sampler = self._sized
        if type(sampler) is BatchSampler and (samples := length_of(sampler.sampler)) is not None:
            return RangeOrder(samples, sampler.batch_size, sampler.drop_last, False).epoch_length(shard)
        length = length_of(sampler)
        length = shard.limit if length is None else length
        return None if length is None else shard.end(length)

    def steps(self, shard: EpochShard) -> Iterator[Step]:
        digest, start = shard.order_digest, shard.batches_done
        batches_left = None if shard.limit is None else max(0, shard.limit - start)
        batches = itertools.islice(self._unseen_batches(shard), batches_left)
        step = self._take_step(batches, shard)
        while step:
            # The sampler may have no length, so only the next step shows whether this one ends the epoch.
            next_step = self._take_step(batches, shard)
            indices = [index for batch in step for index in batch]
            digest = _update_digest(digest, indices)
            own_in_step = range(shard.rank, len(step), shard.world_size)
            own = [(start + i, step[i] if self._is_batched else _as_python(step[i][0])) for i in own_in_step]
            yield StepInfo(len(step), len(indices), not next_step, digest), own
            start, step = start + len(step), next_step

    def _take_step(self, batches: Iterator[list[Any]], shard: EpochShard) -> list[list[Any]]:
        step = list(itertools.islice(batches, shard.batches_per_step))
        if shard.drop_uneven and step:
            ends_short = type(self._sampler) is BatchSampler and len(step[-1]) < self._sampler.batch_size
            kept = (len(step) - ends_short) // shard.world_size * shard.world_size
            if kept < len(step):
                shard.warn_of_dropped_batches()
            return step[:kept]
        return step

    def _unseen_batches(self, shard: EpochShard) -> Iterator[list[Any]]:
        """Yield the indices of each batch that this epoch has not yet trained on."""
        sampler = self._sampler
        if type(sampler) is not BatchSampler:
            items = (item for chunk in self._seeded_chunks(sampler, 1, shard) for item in chunk)
            return self._skip_seen((_as_list(item) if self._is_batched else [item] for item in items), shard)
        # The indices are drawn first and batched afterwards, so that they do not depend on the batch size.
        chunks = self._skip_seen(self._seeded_chunks(sampler.sampler, _INDICES_PER_SEED, shard), shard)
        return iter(BatchSampler(itertools.chain.from_iterable(chunks), sampler.batch_size, sampler.drop_last))

    def _seeded_chunks(self, sampler: Any, chunk_length: int, shard: EpochShard) -> Iterator[list[Any]]:
        """Yield the sampler's items in chunks. Each is seeded, since steps use the generators between two chunks."""
        items = None
        for seed in itertools.count(shard.seed_for("order")):
            reseed(seed)
            samplers.seed_generators(self._generators, seed)
            items = iter(sampler) if items is None else items
            if not (chunk := list(itertools.islice(items, chunk_length))):
                return
            yield chunk

    def _skip_seen(self, groups: Iterator[list[Any]], shard: EpochShard) -> Iterator[list[Any]]:
        """On a resume, drop the indices that were trained on. They must be the same ones as then."""
        to_skip, digest = shard.samples_done, 0
        for group in groups:
            if to_skip:
                self._heartbeat()
                digest = _update_digest(digest, group[:to_skip])
                group, to_skip = group[to_skip:], max(0, to_skip - len(group))
                # A position that Lightning has saved has no digest.
                if not to_skip and shard.order_digest not in (0, digest):
                    raise UsageError(
                        f"The sampler does not repeat the order that epoch {shard.epoch} began with, so samples would "
                        "be skipped or repeated. Make its order depend only on set_epoch, on earlier epochs and on "
                        "random numbers. To read the data from its start, give the trainer a new data_version."
                    )
            if group:
                yield group


def _as_python(index: Any) -> Any:
    return index.tolist() if isinstance(index, np.ndarray) else index


def _as_list(indices: Any) -> list[Any]:
    return indices.tolist() if hasattr(indices, "tolist") else list(indices)


def _update_digest(digest: int, indices: list[Any]) -> int:
    """Add indices to a running checksum. The result does not depend on how they were split between calls."""
    values = (index.tolist() if hasattr(index, "tolist") else index for index in indices)
    # The default repr of an object contains its address, which differs between the ranks.
    return zlib.crc32(_ADDRESS.sub("", "".join(f"{value}," for value in values)).encode(), digest)
