"""Notices writes through `tensor.data`, without looking at any values.

An in-place operation raises its tensor's version counter. `weight.data.clamp_()` leaves that of `weight` alone, since
each `weight.data` is a new tensor with a counter of its own. So during a pass, `Tensor.data` is a property that keeps
those new tensors, and their counters tell afterwards which ones were written to:

    with watching_data(is_copy) as written:
        loss = training_step(batch)
    if written: ...

Code that never uses `data` pays nothing. A subclass for just the watched tensors would break `torch.compile`. Compiled
code bypasses the property, but raises the counter of `weight` itself.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dtrainer import _compat

_OWN_DATA: Any = Tensor.data
"""torch's descriptor, which `Tensor` inherits."""


@dataclass(eq=False)
class _Watch:
    is_watched: Callable[[int], bool]
    handed_out: list[tuple[int, Tensor]] = field(default_factory=list)
    """The results of `tensor.data`, each after the id of its storage."""
    written: set[int] = field(default_factory=set)


_watches: list[_Watch] = []


@contextmanager
def watching_data(is_watched: Callable[[int], bool]) -> Iterator[set[int]]:
    """Yield a set that, after the `with` block, has the ids of the storages that were changed through `data`.

    Args:
        is_watched: Gets the id of a tensor's storage, whenever that tensor's `data` is used.
    """
    watch = _Watch(is_watched)
    _watches.append(watch)
    Tensor.data = _watching_property()  # type: ignore[assignment]
    try:
        yield watch.written
    finally:
        _watches.remove(watch)
        if not _watches:
            del Tensor.data
    watch.written.update(storage for storage, data in watch.handed_out if _compat.tensor_version(data))


@functools.cache
def _watching_property() -> property:
    """It is made on first use, since `torch.compiler.disable` imports the compiler."""
    return property(torch.compiler.disable(_get_data), torch.compiler.disable(_set_data))


def _get_data(tensor: Tensor) -> Tensor:
    data = _OWN_DATA.__get__(tensor)
    for watch, storage in _watches_of(tensor):
        watch.handed_out.append((storage, data))
    return data


def _set_data(tensor: Tensor, value: Tensor) -> None:
    watches = _watches_of(tensor)
    _OWN_DATA.__set__(tensor, value)
    for watch, storage in watches:
        watch.written.add(storage)


def _watches_of(tensor: Tensor) -> list[tuple[_Watch, int]]:
    if not _compat.has_storage(tensor):
        return []
    storage = _compat.storage_id(tensor)
    return [(watch, storage) for watch in _watches if watch.is_watched(storage)]
