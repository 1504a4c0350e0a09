"""The real tensors that recorded operations read. They must still have the same values when those are replayed."""

from __future__ import annotations

import weakref
from pathlib import Path

import torch
from torch import Tensor

from dtrainer import _compat
from dtrainer.deferred.operations import MIN_ELEMENTS
from dtrainer.errors import UsageError

_in_files: weakref.WeakSet[Constant] = weakref.WeakSet()


class Constant:
    """A copy of a real tensor or, if the tensor lies in a memory-mapped file, a reference to it."""

    def __init__(self, tensor: Tensor) -> None:
        if is_in_file(tensor):
            self._tensor = weakref.ref(tensor)
            # The alias keeps the memory even if the tensor's `data` is replaced.
            self._values = tensor.detach()
            self._version = _version(tensor)
            self._sample = _sample(self._values)
            self.addresses = _addresses(tensor)
            _in_files.add(self)
        else:
            self._values = tensor.detach().clone()

    @property
    def is_in_file(self) -> bool:
        return self in _in_files

    def read(self) -> Tensor:
        """Return the values, which the caller must not change."""
        if self.is_in_file and self._has_changed():
            raise UsageError(
                f"A tensor of shape {tuple(self._values.shape)} from a memory-mapped file was changed after a deferred "
                "tensor was made from it. Leave the file and its tensors as they are until training has started, "
                "or change them inside the dt.defer_init() block."
            )
        return self._values

    def copy_from_file(self) -> None:
        self._values = self.read().clone()
        _in_files.discard(self)

    def _has_changed(self) -> bool:
        tensor = self._tensor()
        is_on_file = tensor is not None and is_plain(tensor) and tensor.data_ptr() == self.addresses.start
        if tensor is not None and is_on_file and _version(tensor) != self._version:
            return True
        return not torch.equal(_sample(self._values), self._sample)


def before_write(tensor: Tensor) -> None:
    """Copy the constants that refer to memory of this real tensor, which is about to change."""
    if not _in_files or not is_plain(tensor):
        return
    written = _addresses(tensor)
    for constant in list(_in_files):
        if constant.addresses.start < written.stop and written.start < constant.addresses.stop:
            constant.copy_from_file()


def is_plain(tensor: Tensor) -> bool:
    """Return whether this is a dense CPU tensor of real numbers, and not of a subclass with behaviour of its own."""
    is_special = tensor.is_quantized or tensor.is_nested or tensor.is_complex() or tensor.is_neg()
    is_dense = tensor.is_cpu and tensor.layout == torch.strided
    return type(tensor) in (Tensor, torch.nn.Parameter) and is_dense and not is_special


def is_in_file(tensor: Tensor) -> bool:
    """Return whether a large tensor lies in a memory-mapped file. Only Linux tells; elsewhere the answer is False."""
    maps = Path("/proc/self/maps")
    if not is_plain(tensor) or tensor.numel() < MIN_ELEMENTS or not maps.exists():
        return False
    address = tensor.data_ptr()
    for line in maps.read_bytes().splitlines():
        span, permissions, _, _, inode = line.split(maxsplit=5)[:5]
        start, _, stop = span.partition(b"-")
        if int(start, 16) <= address < int(stop, 16):
            # Shared memory has an inode too, and other processes write to it.
            is_shared_memory = b"w" in permissions and b"s" in permissions
            return inode != b"0" and not is_shared_memory
    return False


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else _compat.tensor_version(tensor)


def _addresses(tensor: Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def _sample(tensor: Tensor) -> Tensor:
    """Return the bytes of a few values. They reveal writes through `.data` or to the file, which have no version."""
    count = len(_addresses(tensor)) // tensor.element_size()
    return tensor.as_strided((4, 16), (max(count - 16, 0) // 3, min(count // 16, 1))).clone().view(torch.uint8)
