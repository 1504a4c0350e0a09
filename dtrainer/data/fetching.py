"""Loads the batches for this rank's indices. `choose_fetcher` picks the fastest way that gives the loader's result."""

from __future__ import annotations

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from dtrainer import _compat
from dtrainer.data import workers
from dtrainer.data.index_queue import IndexQueue, ThreadSafeIndexQueue
from dtrainer.data.sharding import EpochShard
from dtrainer.errors import UsageError
from dtrainer.seeding import reseed

Requests = Iterator[tuple[int, Any]]
"""The `batch_idx` and the indices of each batch to load."""
_END = object()


def choose_fetcher(loader: DataLoader[Any] | Sequence[Any], device: torch.device) -> Fetcher:
    if not isinstance(loader, DataLoader):
        return _ListFetcher(loader, device)
    if type(loader) is not DataLoader or loader.num_workers:
        return _DataLoaderFetcher(loader, device)
    dataset, _ = _unwrap_subsets(loader.dataset)
    is_plain = type(dataset) is TensorDataset and all(
        tensor.is_cpu and tensor.layout == torch.strided for tensor in dataset.tensors
    )
    if is_plain and _has_usual_collate(loader):
        return _TensorDatasetFetcher(loader, device)
    return _DatasetFetcher(loader, device)


class Fetcher(ABC):
    """Turns indices into batches."""

    def __init__(self, loader: Any, device: torch.device) -> None:
        self._loader, self._device = loader, device

    @abstractmethod
    def fetch(self, requests: Requests, shard: EpochShard) -> Generator[Any]:
        """Yield one batch for each request. A dataset that may draw random numbers is seeded for each batch."""

    def split_rows(self, indices: NDArray[np.int64]) -> Sequence[Any]:
        """Turn an array with one row for each batch into the indices of those requests. All at once is quicker."""
        return indices.tolist()

    def close(self) -> None:  # noqa: B027
        """End any workers."""


class _ListFetcher(Fetcher):
    def fetch(self, requests: Requests, shard: EpochShard) -> Generator[Any]:
        return (self._loader[index] for _, index in requests)


class _TensorDatasetFetcher(Fetcher):
    """Makes a batch with one `index_select` for each tensor, where a `DataLoader` looks up and stacks each sample."""

    def fetch(self, requests: Requests, shard: EpochShard) -> Generator[Any]:
        dataset, subsets = _unwrap_subsets(self._loader.dataset)
        for _, indices in requests:
            for subset in subsets:
                indices = [subset.indices[index] for index in indices]
            if isinstance(indices, list):
                array = np.array(indices, dtype=np.int64)
                array[array < 0] += len(dataset)
                indices = torch.from_numpy(array)
            yield [tensor.index_select(0, indices) for tensor in dataset.tensors]

    def split_rows(self, indices: NDArray[np.int64]) -> Sequence[Any]:
        return indices.tolist() if type(self._loader.dataset) is Subset else torch.from_numpy(indices).unbind()


class _DatasetFetcher(Fetcher):
    """Does what a plain `DataLoader` without workers does, without the overhead of its iterator."""

    def fetch(self, requests: Requests, shard: EpochShard) -> Generator[Any]:
        dataset, collate, seeds = self._loader.dataset, self._loader.collate_fn, shard.batch_seeds()
        is_batched = self._loader.batch_sampler is not None
        get_items = getattr(dataset, "__getitems__", None)
        for batch_idx, indices in requests:
            reseed(seeds.for_loading(batch_idx), self._device)
            if not is_batched:
                yield collate(dataset[indices])
            elif get_items:
                yield collate(get_items(indices))
            else:
                yield collate([dataset[index] for index in indices])


class _DataLoaderFetcher(Fetcher):
    """For workers and for subclasses: runs a copy of the user's loader, whose sampler yields this rank's indices."""

    def __init__(self, loader: DataLoader[Any], device: torch.device) -> None:
        super().__init__(workers.copy_loader(loader, device), device)
        self._sampler = _ReplacementSampler(_compat.index_sampler(loader))
        attribute = "sampler" if loader.batch_sampler is None else "batch_sampler"
        vars(self._loader).update({attribute: self._sampler, "generator": torch.Generator()})

    def fetch(self, requests: Requests, shard: EpochShard) -> Generator[Any]:
        for_sampler, expected = itertools.tee(requests)
        queue = self._sampler.items = self._make_queue(for_sampler, shard)
        self._loader.generator.manual_seed(shard.seed_for("workers"))
        reseed(loader_seed := shard.seed_for("loader"), self._device)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(queue.close)
            iterator = queue.call_loader(workers.start, self._loader)
            cleanup.callback(workers.end_epoch, self._loader, iterator)
            for received, (batch_idx, _) in enumerate(expected, 1):
                # A subclass may draw random numbers in its own `__iter__`, as one that mixes samples does.
                reseed(loader_seed + 1 + batch_idx, self._device)
                batch = queue.call_loader(next, iterator, _END)
                if batch is _END or received > queue.taken:
                    raise UsageError(
                        f"{type(self._loader).__name__} does not yield one batch for each item of its sampler, so the "
                        "trainer cannot choose its batches. Wrap it in dt.Stream(loader, sharded=False)."
                    )
                yield batch

    def _make_queue(self, requests: Requests, shard: EpochShard) -> IndexQueue:
        """Return what the loader's sampler yields: each batch's indices, which seed the process that will load it."""
        seeds = shard.batch_seeds()
        queue_class = IndexQueue if type(self._loader) is DataLoader else ThreadSafeIndexQueue
        if not self._loader.num_workers:
            return queue_class(requests, lambda batch_idx: reseed(seeds.for_loading(batch_idx), self._device))
        # Workers that persist from the last epoch have a copy of the dataset that missed this epoch's `set_epoch`.
        workers_need_epoch = shard.is_training and _compat.persistent_iterator(self._loader) is not None
        new_epoch = (shard.data_epoch, shard.seed_for("set_epoch")) if workers_need_epoch else None
        seeded = (
            (batch_idx, workers.SeededIndices(indices, seeds.for_loading(batch_idx), new_epoch))
            for batch_idx, indices in requests
        )
        return queue_class(seeded, seed=None)

    def close(self) -> None:
        workers.shut_down_persistent(self._loader)


class _ReplacementSampler:
    """Replaces the user's sampler in the copy of their loader. It yields `items`, and has the original's attributes."""

    def __init__(self, original: Any) -> None:
        self.original = original
        self.items: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.items

    def __len__(self) -> int:
        return len(self.original)

    def __getattr__(self, name: str) -> Any:
        # The original's state does not describe `items`. `original` itself is missing only while unpickling.
        if name in ("original", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.original, name)


def _has_usual_collate(loader: DataLoader[Any]) -> bool:
    is_batched = loader.batch_sampler is not None
    return is_batched and loader.collate_fn is default_collate and _compat.collates_tuples_as_usual()


def _unwrap_subsets(dataset: Any) -> tuple[Any, list[Subset[Any]]]:
    """Return the dataset inside any `Subset`s, and those from the outermost to the innermost."""
    subsets = []
    while type(dataset) is Subset:
        subsets.append(dataset)
        dataset = dataset.dataset
    return dataset, subsets
