"""A copy of the state that training cannot change, and that `weights_only=True` can load."""

from __future__ import annotations

import copy
import io
import pickle
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dtrainer.errors import UsageTypeError

_PLAIN = (type(None), bool, int, float, str)


def take_snapshot(state: dict[str, Any], beat: Callable[[], None]) -> dict[str, Any]:
    copies: dict[tuple[Any, ...], Tensor] = {}
    gpus = set()

    def copy_tensor(tensor: Tensor) -> Tensor:
        beat()
        if tensor.layout != torch.strided:
            return tensor.detach().to("cpu", copy=True)
        # Tied weights stay tied, and are stored once.
        identity = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if identity not in copies:
            copies[identity] = _host_tensor_like(tensor).copy_(tensor.detach(), non_blocking=True)
            gpus.update([tensor.device] if tensor.is_cuda else [])
        return copies[identity]

    snapshot = _copy(state, "state", copy_tensor)
    for gpu in gpus:
        torch.cuda.current_stream(gpu).synchronize()
    return snapshot


def check_saveable(state: dict[str, Any]) -> None:
    _copy(state, "state", lambda tensor: tensor)


def _host_tensor_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda, requires_grad=False)


def _copy(value: Any, path: str, copy_tensor: Callable[[Tensor], Tensor]) -> Any:
    kind = type(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, Tensor):
        return copy_tensor(value)
    if isinstance(value, np.number | np.bool_ | np.str_):
        # A learning rate computed with NumPy is one, and the Python number is equal to it.
        return value.item()
    if kind in (list, tuple):
        return kind(_copy(item, f"{path}[{index}]", copy_tensor) for index, item in enumerate(value))
    if kind in (dict, OrderedDict, Counter):
        twin = copy.copy(value)
        twin.clear()
        for key, item in value.items():
            twin[_copy(key, path, copy_tensor)] = _copy(item, f"{path}[{key!r}]", copy_tensor)
        return twin
    return _round_trip(value, path)


def _round_trip(value: Any, path: str) -> Any:
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        buffer.seek(0)
        return torch.load(buffer, weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        raise UsageTypeError(
            f"The checkpoint's {path} is a {type(value).__name__}, which torch.load(weights_only=True) could "
            "not load. Make state_dict return tensors, numbers, strings, lists, tuples and dicts."
        ) from None
