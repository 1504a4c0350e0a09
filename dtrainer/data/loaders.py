"""Recognises the kinds of loader that a user may pass, and wraps each in its `BatchSource`."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from dtrainer.batches import arrays
from dtrainer.data import samplers
from dtrainer.data.indexed import IndexedSource
from dtrainer.data.source import BatchSource
from dtrainer.data.streams import Stream, StreamSource
from dtrainer.distributed import World
from dtrainer.errors import UsageError, UsageTypeError
from dtrainer.seeding import reseed


def loaders_by_suffix(loaders: Any) -> dict[str, Any]:
    """Return a loader, a list or a dict of them by the suffix that their metrics get: "", "/0" or "/key"."""
    if isinstance(loaders, Mapping):
        return {f"/{key}": loader for key, loader in loaders.items()}
    if _is_list_of_loaders(loaders):
        return {f"/{index}": loader for index, loader in enumerate(loaders)}
    return {} if loaders is None else {"": loaders}


def open_sources(name: str, loaders: Mapping[str, Any], world: World, cleanup: ExitStack) -> dict[str, BatchSource]:
    """Wrap each loader, and check that all ranks have loaders of the same size.

    Args:
        name: For messages, such as "val_dataloader".
        loaders: From `loaders_by_suffix`. The result has the same keys.
        world: All its ranks must call this.
        cleanup: Closes the sources.
    """
    world.sync.point(f"opening {name}", must_match={f"the keys of {name}": list(loaders)})
    sources = {}
    for suffix, loader in loaders.items():
        source = sources[suffix] = _make_source(name + suffix, loader, world)
        cleanup.callback(source.close)
        sizes = {
            f"the batch size of {source.name}": None if source.is_sharded_stream else source.batch_size,
            f"the length of the dataset of {source.name}": source.dataset_length,
            f"the number of batches in {source.name}": source.length,
        }
        world.sync.point(f"opening {source.name}", must_match=sizes)
        if source.length == 0 and not source.is_stream:
            raise empty_loader_error(source)
    return sources


def is_iterator(loader: Any, may_move_on: bool = False) -> bool:
    """Return whether the loader can be read only once, like a generator.

    A class with `__next__` may start anew in its `__iter__`. It is trusted if it yields the same first batch twice,
    or with `may_move_on`.
    """
    loader = loader.loader if isinstance(loader, Stream) else loader
    if not isinstance(loader, Iterator):
        return False
    code = getattr(type(loader).__iter__, "__code__", None)
    only_returns_self = code is None or code.co_code == (lambda self: self).__code__.co_code
    return only_returns_self or (not may_move_on and _first_batch(loader) != _first_batch(loader))


def _first_batch(loader: Iterable[Any]) -> bytes:
    """Start a pass, and return the values of its first batch in a form that can be compared."""
    reseed(0)
    samplers.seed_generators(samplers.find_generators(loader), 0)
    batch = next(iter(loader), None)
    return pickle.dumps([array.tolist() for array in arrays(batch)] or repr(batch))


def empty_loader_error(source: BatchSource, epoch: int = 0) -> UsageError:
    if epoch > 1:
        return UsageError(
            f"{source.name} yielded no batch in epoch {epoch}. If it is a generator, it can be read only once: "
            "pass an object whose __iter__ starts from the beginning each time."
        )
    return UsageError(
        f"{source.name} is empty; expected at least one batch. Check its dataset, that drop_last, "
        "needs_all_ranks, overfit_batches or a limit does not leave out the only batch, and that its __iter__ starts "
        "from the beginning."
    )


def _make_source(name: str, loader: Any, world: World) -> BatchSource:
    if isinstance(loader, Stream):
        return StreamSource(name, loader, world)
    if isinstance(loader, Mapping) or _is_list_of_loaders(loader):
        raise UsageTypeError(
            f"{name} is a {type(loader).__name__} of loaders or tensors; expected one loader. "
            "Join the datasets, for example with ConcatDataset, and pass one DataLoader."
        )
    is_map_style = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    if is_map_style or isinstance(loader, list | tuple):
        return IndexedSource(name, loader, world)
    if not _is_iterable_of_batches(loader):
        raise UsageTypeError(
            f"{name} is a {type(loader).__name__}; expected a DataLoader, a list of batches or a stream. "
            "Wrap a dataset in DataLoader(dataset, batch_size=...)."
        )
    if world.data.size > 1:
        raise UsageError(
            f"{name} is a stream, and the trainer cannot tell how it is split between the {world.data.size} ranks. "
            "Pass dt.Stream(loader, sharded=True) if each rank's loader yields only its own part, or "
            "dt.Stream(loader, sharded=False) if all yield the same batches and the trainer should shard them."
        )
    return StreamSource(name, Stream(loader, sharded=False), world)


def _is_iterable_of_batches(loader: Any) -> bool:
    is_map_style = isinstance(loader, Dataset) and not isinstance(loader, IterableDataset)
    return isinstance(loader, Iterable) and not is_map_style and not isinstance(loader, str | Tensor | np.ndarray)


def _is_list_of_loaders(loaders: Any) -> bool:
    """Tell a list of loaders from a list of batches."""
    if not isinstance(loaders, list | tuple) or not loaders:
        return False
    # An item that is a list may be either, so the other items decide. A batch can be indexed or has a `to` method.
    others = [item for item in loaders if not isinstance(item, list)]
    return bool(others) and all(
        isinstance(item, DataLoader | Stream | IterableDataset)
        or (isinstance(item, Iterable) and not hasattr(item, "__getitem__") and not hasattr(item, "to"))
        for item in others
    )
