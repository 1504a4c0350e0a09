"""The record that a deferred storage has in place of memory, and getting a tensor's values from it."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor, UntypedStorage

from dtrainer import _compat
from dtrainer.deferred.history import Layout, Step, replay

_ATTRIBUTE = "dtrainer_record"
_MAX_REPLAYS = 16
_NO_MEMORY = (
    "This tensor was made under dt.defer_init() and has no memory yet, but this code uses its memory directly. "
    "Run that code inside the dt.defer_init() block if it assigns to .data, and otherwise build the model without it."
)


class Record:
    """The contents of one deferred storage, which all views of that storage share.

    Attributes:
        step: The last operation that wrote to the storage, or None once the storage has memory.
        memory: The real storage, once something has needed it to last.
    """

    def __init__(self, step: Step) -> None:
        self.step: Step | None = step
        self.memory: UntypedStorage | None = None
        self._replays = 0

    def make_real(self) -> UntypedStorage:
        """Return the memory that holds the contents from now on."""
        if self.step is not None:
            self.memory, self.step = replay(self.step), None
        assert self.memory is not None
        return self.memory

    def read(self) -> UntypedStorage:
        """Return the contents for an operation that only reads them."""
        self._replays += 1
        # A loop that reads a tensor row by row would otherwise replay all of it for each row.
        if self.step is None or self._replays > _MAX_REPLAYS:
            return self.make_real()
        return replay(self.step)


def deferred_bytes(step: Step, count: int) -> Tensor:
    """Return the bytes of a new storage without memory, whose contents are the result of the step."""
    with _compat.plain_dispatch():
        tensor = _compat.bytes_without_memory(count, _NO_MEMORY)
        # On the storage, the record follows views and assignments to `.data` by itself.
        setattr(tensor.untyped_storage(), _ATTRIBUTE, Record(step))
    return tensor


def record_of(tensor: Tensor) -> Record | None:
    """Return the record of the tensor's storage, or None for an ordinary tensor."""
    if not tensor.is_cpu or tensor.layout != torch.strided or torch.nn.parameter.is_lazy(tensor):
        return None
    return getattr(Tensor.untyped_storage(tensor), _ATTRIBUTE, None)


def is_deferred(tensor: Tensor) -> bool:
    """Return whether the tensor was made under `defer_init`, and still needs `materialize` or `compute`."""
    return record_of(tensor) is not None


def address_of(tensor: Tensor) -> Hashable:
    """Return a value that is equal for tensors that start at the same memory. Unlike `data_ptr`, it allocates none."""
    record = record_of(tensor)
    if record is None or record.step is None:
        return tensor.data_ptr()
    return record, tensor.storage_offset() * tensor.element_size()


def compute(tensor: Tensor) -> Tensor:
    """Return the values of a deferred tensor as a plain CPU tensor without grad, and any other tensor detached.

    The tensor itself stays deferred, and the random generators stay as they are.
    """
    record = record_of(tensor)
    if record is None:
        return tensor.detach()
    with _compat.plain_dispatch():
        return Layout.of(tensor).on(replay(record.step) if record.step else record.make_real())
