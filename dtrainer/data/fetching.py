"""Ways to turn this rank's indices into batches."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from dtrainer.data import workers
from dtrainer.data.dealing import Deal
from dtrainer.errors import UsageError
from dtrainer.seeding import reseed

Wanted = Iterator[tuple[int, Any]]
"""The position and the indices of each batch to load."""
_END = object()


class Fetcher:
    """Serves a list of batches. The subclasses load theirs."""

    def __init__(self, loader: Any, device: torch.device) -> None:
        self._loader, self._device = loader, device

    def fetch(self, wanted: Wanted, deal: Deal) -> Generator[Any]:
        return (self._loader[index] for _, index in wanted)

    def close(self) -> None:
        pass


class _TensorFetcher(Fetcher):
    """One `index_select` for each tensor, in place of a lookup for each sample and a stack."""

    def fetch(self, wanted: Wanted, deal: Deal) -> Generator[Any]:
        dataset, subsets = _unwrap(self._loader.dataset)
        for _, indices in wanted:
            for subset in subsets:
                indices = [subset.indices[index] for index in _as_python(indices)]
            if not isinstance(indices, np.ndarray):
                indices = np.array(indices, dtype=np.int64)
                indices[indices < 0] += len(dataset)
            index = torch.from_numpy(indices)
            yield [tensor.index_select(0, index) for tensor in dataset.tensors]


class _LocalFetcher(Fetcher):
    """What a plain `DataLoader` with no workers does, less its iterator's cost."""

    def fetch(self, wanted: Wanted, deal: Deal) -> Generator[Any]:
        dataset, collate, key = self._loader.dataset, self._loader.collate_fn, deal.batch_key()
        load_many = getattr(dataset, "__getitems__", None)
        for position, indices in wanted:
            reseed(key + 2 * position, self._device)
            if self._loader.batch_sampler is None:
                yield collate(dataset[_as_python(indices)])
            elif load_many:
                yield collate(load_many(_as_python(indices)))
            else:
                yield collate([dataset[index] for index in _as_python(indices)])


class _LoaderFetcher(Fetcher):
    """A copy of the user's loader, which samples this rank's indices."""

    def __init__(self, loader: DataLoader[Any], device: torch.device) -> None:
        super().__init__(workers.copy_loader(loader, device), device)
        self._sampler = _Requests(loader._index_sampler)
        role = "sampler" if loader.batch_sampler is None else "batch_sampler"
        vars(self._loader).update({role: self._sampler, "generator": torch.Generator()})

    def fetch(self, wanted: Wanted, deal: Deal) -> Generator[Any]:
        wanted, expected = itertools.tee(wanted)
        # Workers that are started now get the dataset as `set_epoch` has left it.
        are_stale = deal.epoch > 0 and self._loader._iterator is not None
        self._sampler.requests, self._sampler.made = self._request(wanted, deal, are_stale), 0
        self._loader.generator.manual_seed(deal.key("workers"))
        reseed(key := deal.key("loader"), self._device)
        iterator = workers.start(self._loader)
        try:
            for received, (position, _) in enumerate(expected, 1):
                # A subclass may draw in its own `__iter__`, as one that mixes samples does.
                reseed(key + 1 + position, self._device)
                batch = next(iterator, _END)
                if batch is _END or received > self._sampler.made:
                    raise UsageError(
                        f"{type(self._loader).__name__} does not yield one batch for each from its sampler, so the "
                        "trainer cannot choose its batches. Wrap it in dt.Stream(loader, sharded=False)."
                    )
                yield batch
        finally:
            workers.finish(self._loader, iterator)

    def _request(self, wanted: Wanted, deal: Deal, workers_are_stale: bool) -> Iterator[Any]:
        key, new_epoch = deal.batch_key(), (deal.epoch, deal.key("set_epoch")) if workers_are_stale else None
        for position, indices in wanted:
            self._sampler.made += 1
            if self._loader.num_workers:
                yield workers.Seeded(_as_python(indices), key + 2 * position, new_epoch)
            else:
                reseed(key + 2 * position, self._device)
                yield _as_python(indices)

    def close(self) -> None:
        workers.shut_down(self._loader._iterator)


class _Requests:
    """Stands in for the user's sampler in the copy of their loader."""

    def __init__(self, original: Any) -> None:
        self.original, self.made = original, 0
        self.requests: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.requests

    def __len__(self) -> int:
        return len(self.original)

    def __getattr__(self, name: str) -> Any:
        if name in ("original", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.original, name)


def choose_fetcher(loader: DataLoader[Any] | Sequence[Any], device: torch.device) -> Fetcher:
    if not isinstance(loader, DataLoader):
        return Fetcher(loader, device)
    if type(loader) is not DataLoader or loader.num_workers:
        return _LoaderFetcher(loader, device)
    dataset, _ = _unwrap(loader.dataset)
    is_plain = type(dataset) is TensorDataset and all(
        tensor.is_cpu and tensor.layout == torch.strided for tensor in dataset.tensors
    )
    if is_plain and loader.collate_fn is default_collate and loader.batch_sampler is not None:
        return _TensorFetcher(loader, device)
    return _LocalFetcher(loader, device)


def _unwrap(dataset: Any) -> tuple[Any, list[Subset[Any]]]:
    subsets = []
    while type(dataset) is Subset:
        subsets.append(dataset)
        dataset = dataset.dataset
    return dataset, subsets


def _as_python(indices: Any) -> Any:
    return indices.tolist() if isinstance(indices, np.ndarray) else indices
