"""The source for a loader whose batches can be asked for by index: a map-style `DataLoader`, or a list of batches."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Generator, Sequence
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from dtrainer import _compat
from dtrainer.data import distributed_samplers, samplers
from dtrainer.data.fetching import choose_fetcher
from dtrainer.data.micro_batch import MicroBatch
from dtrainer.data.orders import RangeOrder, SamplerOrder, SplitRows
from dtrainer.data.sharding import EpochShard
from dtrainer.data.source import BatchSource, length_of
from dtrainer.distributed import World


class IndexedSource(BatchSource):
    """Combines an order, which says which indices this rank gets, with a fetcher, which loads them."""

    def __init__(self, name: str, loader: DataLoader[Any] | Sequence[Any], world: World) -> None:
        self.name, self._loader, self._world = name, loader, world
        self.dataset = loader.dataset if isinstance(loader, DataLoader) else loader
        self._is_new = not samplers.has_trained(loader)
        """In a second `fit` with the same objects, they have already gone through the earlier epochs."""
        self.has_set_epoch = any(hasattr(part, "set_epoch") for part in samplers.nested_objects(loader))
        self._cleanup = contextlib.ExitStack()
        self._epoch, self.batch_size = 0, None
        self._counted_items: int | None = None
        """Takes the place of the sampler's `len()`, if that is the length of one rank's part."""
        if isinstance(loader, DataLoader):
            sampler = _compat.index_sampler(loader)
            self._counted_items = distributed_samplers.unshard_and_count(loader, world, self._cleanup)
            self.knows_batch_sizes = loader.batch_sampler is not None or isinstance(sampler, BatchSampler)
            self.batch_size = getattr(sampler, "batch_size", None)
        self._fetcher = choose_fetcher(loader, world.device)
        self._cleanup.callback(self._fetcher.close)
        self._update_order()

    def set_epoch(self, shard: EpochShard) -> None:
        if shard.is_training and shard.data_epoch != self._epoch:
            self._epoch = shard.data_epoch
            samplers.seed_generators(samplers.find_generators(self._loader), shard.seed_for("set_epoch"))
            samplers.set_epoch(self._loader, shard.data_epoch, shard.seed_for("set_epoch"))
        self._update_order()

    def repeat_order(self, shard: EpochShard) -> None:
        if not self._is_new:
            return
        self.set_epoch(shard)
        if isinstance(self._order, SamplerOrder) and self._order.may_have_state:
            self._order.go_through(shard)

    def epoch_length(self, shard: EpochShard) -> int | None:
        return self._order.epoch_length(shard)

    def micro_batches(self, shard: EpochShard) -> Generator[MicroBatch]:
        self.set_epoch(shard)
        if shard.is_training:
            samplers.remember_training(self._loader)
        # The fetcher gets its own copy of the steps, since workers read ahead. A rank that never has a batch would
        # never read that copy, and `tee` would keep all steps in memory for it.
        gets_batches = shard.rank < shard.batches_per_step
        steps, *copies = itertools.tee(self._order.steps(shard), 2 if gets_batches else 1)
        requests = (request for copy in copies for _, own in copy for request in own)
        with contextlib.closing(self._fetcher.fetch(requests, shard)) as batches:
            for step, own in steps:
                if not own:
                    yield MicroBatch(step, is_last=True)
                for batch_idx, indices in own:
                    is_last = batch_idx == own[-1][0]
                    num_samples = len(indices) if self.knows_batch_sizes else None
                    yield MicroBatch(step, is_last, batch_idx, next(batches), num_samples, indices)

    def close(self) -> None:
        self._cleanup.close()

    def _update_order(self) -> None:
        """Read the loader's length, which may change between epochs, and choose how its order is found."""
        self._order: RangeOrder | SamplerOrder
        if isinstance(self._loader, DataLoader):
            sampler = _compat.index_sampler(self._loader)
            sized = distributed_samplers.with_length(sampler, self._counted_items)
            self.length, self.dataset_length = length_of(sized), length_of(self._loader.dataset)
            self.sampled_length = length_of(sized.sampler) if type(sized) is BatchSampler else None
            self._order = _as_range_order(sampler, self._fetcher.split_rows) or SamplerOrder(
                sampler, sized, self.knows_batch_sizes, self._world.heartbeat
            )
        else:
            self.length = self.dataset_length = len(self._loader)
            self._order = RangeOrder(self.length, None, drop_last=False, shuffle=False)
        has_own_length = self.dataset_length is not None and self.sampled_length in (None, self.dataset_length)
        self.reads_whole_dataset = has_own_length and isinstance(self._order, RangeOrder)


def _as_range_order(sampler: Any, split_rows: SplitRows) -> RangeOrder | None:
    """Return the order that replaces the samplers of `DataLoader(shuffle=...)`, or None for any other sampler."""
    batch_size, drop_last = None, False
    if type(sampler) is BatchSampler:
        sampler, batch_size, drop_last = sampler.sampler, sampler.batch_size, sampler.drop_last
    shuffles = type(sampler) is RandomSampler and not sampler.replacement
    if (shuffles or type(sampler) is SequentialSampler) and len(sampler) == len(sampler.data_source):
        return RangeOrder(len(sampler), batch_size, drop_last, shuffles, split_rows)
    return None
