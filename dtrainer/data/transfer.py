"""Moves batches to the device. On a GPU the copy runs on a side stream, while the previous batch computes."""

from __future__ import annotations

import functools
import inspect
from collections import UserDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dtrainer import devices
from dtrainer.batches import map_movable


class DeviceTransfer:
    """Copies batches to one device, in two parts: `start`, and a call of its result. With None, nothing moves."""

    def __init__(self, device: torch.device | None, prepare: Callable[[Any], Any] = lambda batch: batch) -> None:
        self._device, self._prepare = device, prepare
        self._stream = devices.side_stream(device) if device and devices.is_gpu(device) else None
        self.is_async = self._stream is not None

    def start(self, batch: Any) -> Callable[[], Any]:
        """Start the copy, and return a function that returns the batch, ready for use on the current stream."""
        batch = batch if batch is None else self._prepare(batch)
        if self._device is None:
            return lambda: batch
        if self._stream is None:
            return functools.partial(map_movable, batch, self._keep_on_cpu)
        # The copy may get the memory of an earlier batch, which the work that is queued so far may still read. Unlike
        # `Tensor.record_stream`, waiting for that work also protects the tensors inside the user's own objects.
        self._stream.wait_stream(devices.current_stream(self._device))
        with devices.using_stream(self._stream):
            batch = map_movable(batch, self._send)
        return functools.partial(self._finish, batch, self._stream.record_event())

    def _keep_on_cpu(self, item: Any) -> Any:
        return item if type(item) is Tensor and item.is_cpu else item.to(self._device)

    def _send(self, item: Any) -> Any:
        kind: type = type(item)
        if isinstance(item, Tensor) or _takes_non_blocking(kind):
            return _pinned(item).to(self._device, non_blocking=True)
        return item.to(self._device)

    def _finish(self, batch: Any, copied: torch.Event) -> Any:
        assert self._device is not None
        devices.current_stream(self._device).wait_event(copied)
        return batch


def _pinned(item: Any) -> Any:
    """Only from pinned memory does a copy leave the host free."""
    if isinstance(item, dict | UserDict):  # `map_movable` has made a copy of it.
        for key, value in list(item.items()):
            item[key] = map_movable(value, _pinned)
    elif _is_dense(item) and item.is_cpu and not item.is_pinned():
        # Not `pin_memory()`, which keeps the strides and so cannot take an expanded tensor.
        return torch.empty_like(item, pin_memory=True).copy_(item)
    return item


def _is_dense(item: Any) -> bool:
    return isinstance(item, Tensor) and item.layout == torch.strided and not item.is_nested


@functools.cache
def _takes_non_blocking(kind: Any) -> bool:
    method = getattr(kind, "to", None)
    parameters = inspect.signature(method).parameters.values() if inspect.isfunction(method) else ()
    return any(each.name == "non_blocking" or each.kind is each.VAR_KEYWORD for each in parameters)
