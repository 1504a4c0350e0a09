"""Getting all ranks' indices from a `DistributedSampler`, so that the trainer can shard them itself."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Sized
from contextlib import ExitStack
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from dtrainer import _compat
from dtrainer.data import samplers
from dtrainer.data.source import length_of
from dtrainer.distributed import World
from dtrainer.errors import UsageError
from dtrainer.seeding import fork_rng, reseed


def unshard(root: Any, batch_sampler: Any, cleanup: ExitStack) -> None:
    """Until `cleanup` closes, make each `DistributedSampler` inside `root` yield all ranks' indices.

    `batch_sampler` is the loader's, or None.
    """
    for sampler in _find(root):
        length = _dataset_length(sampler)
        one_rank = {"num_replicas": 1, "rank": 0, "num_samples": length, "total_size": length}
        if sampler is batch_sampler and not _has_default_sizes(sampler):
            # Its batches depend on these sizes, as when it fills up each bucket of similar samples.
            one_rank.update(num_samples=sampler.num_samples * sampler.num_replicas, total_size=sampler.total_size)
        cleanup.callback(vars(sampler).update, {name: getattr(sampler, name) for name in one_rank})
        vars(sampler).update(one_rank)


def unshard_and_count(loader: DataLoader[Any], world: World, cleanup: ExitStack) -> int | None:
    """Call `unshard`. If the sampler's `len()` is still that of one rank's part, return its number of items.

    That happens if it works out its length in `__init__`. For a plain `BatchSampler`, the items are its indices.
    """
    index_sampler = _compat.index_sampler(loader)
    sampler = index_sampler.sampler if type(index_sampler) is BatchSampler else index_sampler
    sharded = [(each.num_replicas, _dataset_length(each)) for each in _find(sampler) if each.num_replicas > 1]
    stated = length_of(sampler) if sharded else None
    unshard(index_sampler, loader.batch_sampler, cleanup)
    if stated is None or stated != length_of(sampler):
        return None
    replicas, dataset_length = max(sharded)
    # An endless sampler cannot be counted, and keeps the length that it states. That may be any large number.
    if stated > dataset_length:
        return None
    most = 2 * replicas * (stated + 1)
    items, indices = _count(sampler, most, world)
    if items <= stated and indices < dataset_length:
        raise UsageError(
            f"{type(sampler).__name__} yields only {indices} indices of a dataset of {dataset_length} when it is asked "
            "for those of all ranks, so the other samples would be left out. If it works out one rank's part in "
            "__init__, wrap its loader in dt.Stream(loader, sharded=True)."
        )
    return items if items < most else None


def with_length(sampler: Any, items: int | None) -> Sized:
    """Return an object with the length that an index sampler really has, given the result of `unshard_and_count`."""
    if items is None:
        return sampler
    if type(sampler) is BatchSampler:
        return BatchSampler(range(items), sampler.batch_size, sampler.drop_last)
    return range(items)


def _count(sampler: Any, most: int, world: World) -> tuple[int, int]:
    """Return the number of items, up to `most`, and of the indices in them. All ranks get the same result."""
    items = indices = 0
    with fork_rng(world.device):
        reseed(0)
        samplers.seed_generators(samplers.find_generators(sampler), 0)
        # A copy, since a sampler may count its passes in place of `set_epoch`.
        for item in itertools.islice(copy.copy(sampler), most):
            world.heartbeat("counting a sampler's batches")
            items, indices = items + 1, indices + (length_of(item) or 1)
    return items, indices


def _find(root: Any) -> list[DistributedSampler[Any]]:
    return [part for part in samplers.nested_objects(root) if isinstance(part, DistributedSampler)]


def _dataset_length(sampler: DistributedSampler[Any]) -> int:
    # Hugging Face's subclasses keep the samples' lengths in place of the dataset.
    samples = getattr(sampler, "dataset", getattr(sampler, "lengths", None))
    if samples is None:
        raise UsageError(
            f"{type(sampler).__name__} has no `dataset`, so the trainer cannot get all ranks' indices from it. "
            "Use a sampler of the whole dataset, or dt.Stream(loader, sharded=True)."
        )
    return len(samples)


def _has_default_sizes(sampler: DistributedSampler[Any]) -> bool:
    """Return whether `num_samples` and `total_size` are as `DistributedSampler.__init__` sets them."""
    per_rank = _dataset_length(sampler) / sampler.num_replicas
    is_rounded = sampler.num_samples in (math.floor(per_rank), math.ceil(per_rank))
    return is_rounded and sampler.total_size == sampler.num_samples * sampler.num_replicas
