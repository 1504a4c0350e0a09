"""Snapshots: CPU copies of the state, which are written while training continues to change the original."""

from __future__ import annotations

import copy
import io
import pickle
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dtrainer import devices, shards
from dtrainer.errors import UsageError, UsageTypeError

_PLAIN = (type(None), bool, int, float, str)


class SnapshotBuffers:
    """Copies each snapshot into the tensors of the last one. The first write to new memory is several times slower."""

    def __init__(self, heartbeat: Callable[[], None]) -> None:
        self._heartbeat = heartbeat
        self._buffers: dict[str, Tensor] = {}

    def take(
        self, state: dict[str, Any], placeholders: Collection[Tensor] = (), shares: bool = False
    ) -> dict[str, Any]:
        """Return a snapshot of `state`. The previous snapshot must no longer be in use.

        Args:
            state: Nested containers.
            placeholders: Tensors that have no values, and are not copied.
            shares: Nothing changes `state` until the snapshot is written, so a plain CPU tensor needs no copy.
        """
        snapshot, pairs = self._assign_buffers(state, set(placeholders), shares)
        for buffer, tensor in pairs:
            self._heartbeat()
            if buffer is not tensor:
                buffer.copy_(tensor, non_blocking=True)
        for gpu in {tensor.device for _, tensor in pairs if devices.is_gpu(tensor.device)}:
            devices.current_stream(gpu).synchronize()
        return snapshot

    def reserve(self, state: dict[str, Any], placeholders: Collection[Tensor] = ()) -> Callable[[], None]:
        """Allocate the buffers for `state`. Return a function that touches their pages, to run in the background."""
        self._assign_buffers(state, set(placeholders))
        buffers = list(self._buffers.values())

        def touch() -> None:
            for buffer in buffers:
                buffer.zero_()

        return touch

    def _assign_buffers(
        self, state: dict[str, Any], placeholders: set[Tensor], shares: bool = False
    ) -> tuple[dict[str, Any], list[tuple[Tensor, Tensor]]]:
        """Return `state` with an unfilled buffer in place of each tensor, and the (buffer, tensor) pairs to copy."""
        pairs: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}
        previous, self._buffers = self._buffers, {}
        shared: dict[Any, Any] = {}  # One view of each address, since `torch.save` refuses two of different dtypes.

        def buffer_for(tensor: Tensor, path: str) -> Tensor:
            if tensor in placeholders:
                return tensor
            tensor = tensor.detach()
            if tensor.layout != torch.strided or tensor.is_quantized:
                return tensor.to("cpu", copy=True)
            # Tied weights stay tied, and are stored once. A subclass that wraps other tensors has no address.
            address = tensor.data_ptr() or path
            view = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
            identity = (tensor.device, address, view)
            if shares and _fills_its_storage(tensor) and shared.setdefault(address, identity) == identity:
                pairs.setdefault(identity, (tensor, tensor))
            elif identity not in pairs:
                buffer = previous.pop(path, None)
                if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
                    pinned = devices.is_gpu(tensor.device)
                    buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=pinned)
                self._buffers[path], pairs[identity] = buffer, (buffer, tensor)
            return pairs[identity][0]

        return _copy(state, "state", buffer_for), list(pairs.values())


def _fills_its_storage(tensor: Tensor) -> bool:
    """Return whether its storage, which is what `torch.save` writes, has just its values in order, on the CPU."""
    is_plain = type(tensor) is Tensor and tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg())
    return is_plain and tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def check_saveable(state: dict[str, Any]) -> None:
    """Raise an error if `torch.load(weights_only=True)` could not load some part of `state`."""
    _copy(state, "state", lambda tensor, path: tensor)


def _copy(value: Any, path: str, copy_tensor: Callable[[Tensor, str], Tensor]) -> Any:
    """Copy nested containers. `path` is the place of `value` in the state, such as "state['model']['bias']"."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, Tensor):
        return copy_tensor(value, path)
    if isinstance(value, np.number | np.bool_ | np.str_):
        # `weights_only` refuses NumPy scalars, such as a learning rate computed with np.cos.
        return value.item()
    if kind in (list, tuple):
        return kind(_copy(item, f"{path}[{index}]", copy_tensor) for index, item in enumerate(value))
    if kind in (dict, OrderedDict, Counter):
        copied = copy.copy(value)
        copied.clear()
        for key, item in value.items():
            copied[_copy(key, path, copy_tensor)] = _copy(item, f"{path}[{key!r}]", copy_tensor)
        return copied
    return _round_trip(value, path)


def _round_trip(value: Any, path: str) -> Any:
    """Copy any other object by saving and loading it, which also shows whether a resume could load it."""
    buffer = io.BytesIO()
    try:
        _RefusingDTensors(path).dump(value)
        torch.save(value, buffer)
        buffer.seek(0)
        return torch.load(buffer, weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        raise UsageTypeError(
            f"The checkpoint's {path} is a {type(value).__name__}, which torch.load(weights_only=True) could "
            "not load. Make state_dict return tensors, numbers, strings, lists, tuples and dicts."
        ) from None


class _RefusingDTensors(pickle.Pickler):
    """Looks through an object for a `DTensor`, of which a pickle would have only this rank's part."""

    def __init__(self, path: str) -> None:
        super().__init__(io.BytesIO())
        self._path = path

    def persistent_id(self, obj: Any) -> str | None:
        if isinstance(obj, Tensor) and shards.is_distributed(obj):
            raise UsageError(
                f"The checkpoint's {self._path} has a DTensor inside it, and the trainer finds those only in lists, "
                "tuples and dicts. Make state_dict return it in one of them."
            )
        return "left out" if torch.is_tensor(obj) or torch.is_storage(obj) else None
