"""Counts the bytes of live storages over time."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from dtrainer import shards


class MemoryLog:
    """Numbers each storage, and logs every change of its size.

    A tensor turns out to be a gradient or an optimizer's state only after it was made, so `peak` takes the storages
    to leave out afterwards.
    """

    def __init__(self) -> None:
        self._numbers: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._sizes: list[int] = []
        self._changes: list[tuple[int, int]] = []
        """A storage's number, and the bytes that it has gained or lost."""

    def add(self, tensor: Tensor) -> int:
        """Count the tensor's storage for as long as it lives, and return its number."""
        storage = shards.local(tensor).untyped_storage()
        if storage not in self._numbers:
            self._numbers[storage] = len(self._sizes)
            self._sizes.append(0)
            weakref.finalize(storage, self._set_size, self._numbers[storage], 0).atexit = False
        self._set_size(self._numbers[storage], storage.nbytes())
        return self._numbers[storage]

    def sizes_of(self, tensors: Iterable[Tensor]) -> dict[int, int]:
        """Return the bytes of these tensors' storages, by their numbers."""
        numbers = [self.add(tensor) for tensor in tensors if tensor.layout == torch.strided]
        return {number: self._sizes[number] for number in numbers}

    def restart(self) -> None:
        """Forget the past, so that `peak` is that from now on."""
        self._changes = [(number, size) for number, size in enumerate(self._sizes) if size]

    def peak(self, without: Collection[int] = ()) -> int:
        """Return the most bytes that were live at once, not counting the storages with these numbers."""
        return max(itertools.accumulate(change for number, change in self._changes if number not in without), default=0)

    @contextmanager
    def following_resizes(self) -> Iterator[None]:
        """FSDP frees a block's weights by resizing their storages, which is no operation that a mode would see."""
        original = UntypedStorage.resize_

        def resize_(storage: UntypedStorage, size: int) -> Any:
            if storage in self._numbers:
                self._set_size(self._numbers[storage], size)
            return original(storage, size)

        UntypedStorage.resize_ = resize_  # type: ignore[method-assign,assignment]
        try:
            yield
        finally:
            del UntypedStorage.resize_  # The original is inherited.

    def _set_size(self, number: int, size: int) -> None:
        if size != self._sizes[number]:
            self._changes.append((number, size - self._sizes[number]))
            self._sizes[number] = size
