"""Undoes what a step method does to its module while it runs a filler batch."""

from __future__ import annotations

import zlib
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dtrainer.hosting import state_owner
from dtrainer.metrics import torchmetrics_state
from dtrainer.metrics.recorder import discarding_logs
from dtrainer.module import Module
from dtrainer.parallel.buffers import copy_buffers, using_buffers

Field = tuple[str, ...]
"""An attribute's name and the keys below it. A list's items share their fields: `("outputs", "loss")` is all losses."""

_NOT_THE_USERS = {*vars(nn.Module()), "_log_entries"}
_CONTAINERS = (list, set, dict, OrderedDict, defaultdict, Counter)
_MAX_COPIED_ELEMENTS = 2**20
"""A larger tensor attribute is taken to be a constant, and not a running total."""


@contextmanager
def discarding_metrics(model: Module) -> Iterator[None]:
    """Discard what the `with` block logs, and its changes to torchmetrics objects."""
    with torchmetrics_state.preserved(model), discarding_logs(model):
        yield


@contextmanager
def leaving_no_trace(model: Module) -> Iterator[None]:
    """Do what `discarding_metrics` does, and undo the `with` block's changes to buffers and attributes too.

    The attributes matter for a step that counts samples, or appends its outputs to a list. Those of submodules, and the
    insides of objects other than lists, dicts, sets and tensors, are not restored.
    """
    saved = SavedAttributes(state_owner(model))
    try:
        with discarding_metrics(model), using_buffers(model, copy_buffers(model)):
            yield
    finally:
        saved.restore()


class SavedAttributes:
    """A module's attributes as they are now. Until `restore`, the module has copies of its small tensors."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._values = _attributes(module)
        self._undo_steps = {name: list(_remember(value, depth=2)) for name, value in self._values.items()}
        vars(module).update({name: value.clone() for name, value in self._values.items() if _is_small_tensor(value)})

    def restore(self, keep: Collection[str] = ()) -> None:
        """Undo all changes, except those to the attributes in `keep`."""
        attributes = vars(self._module)
        for name in _attributes(self._module).keys() - self._values.keys() - set(keep):
            del attributes[name]
        for name in self._values.keys() - set(keep):
            attributes[name] = self._values[name]
            for undo in self._undo_steps[name]:
                undo()


def field_checksums(module: nn.Module) -> dict[Field, int]:
    """Return a checksum of each field's numbers, strings and arrays. Any other object counts as 0."""
    checksums: dict[Field, int] = {}
    for name, value in _attributes(module).items():
        for field, leaf in _leaves(value, (name,), depth=4):
            checksums[field] = zlib.crc32(b"%d" % _checksum(leaf, depth=2), checksums.get(field, 0))
    return checksums


def _leaves(value: Any, field: Field, depth: int) -> Iterator[tuple[Field, Any]]:
    if depth and type(value) is list:
        for item in value:
            yield from _leaves(item, field, depth - 1)
    elif depth and is_record(value):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*field, str(key)), depth - 1)
    else:
        yield field, value


def is_record(value: Any) -> bool:
    """Return whether it is a tuple or a dict with names for keys, whose items are fields of their own."""
    if isinstance(value, dict) and type(value) in _CONTAINERS:
        return all(isinstance(key, str) for key in value)
    return type(value) is tuple


def _checksum(value: Any, depth: int) -> int:
    if type(value) is Tensor and value.layout == torch.strided and not (value.is_meta or value.is_quantized):
        flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu").copy_(value.detach().flatten())
        value = flat.view(torch.uint8).numpy()
    if isinstance(value, np.ndarray | np.generic):
        return zlib.crc32(value.tobytes())
    if depth and type(value) in (*_CONTAINERS, tuple):
        checksums = [_checksum(item, depth - 1) for item in (value.items() if isinstance(value, dict) else value)]
        return zlib.crc32(repr(sorted(checksums) if isinstance(value, set) else checksums).encode())
    return zlib.crc32(repr(value).encode()) if isinstance(value, int | float | str | bytes) else 0


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _NOT_THE_USERS}


def _remember(value: Any, depth: int) -> Iterator[Callable[[], None]]:
    """Yield functions that give a container, and those in it down to `depth`, the items that they have now."""
    if not depth or type(value) not in _CONTAINERS:
        return
    items = dict(value) if isinstance(value, dict) else list(value)

    def undo() -> None:
        value.clear()
        (value.extend if isinstance(value, list) else value.update)(items)

    yield undo
    for item in items.values() if isinstance(items, dict) else items:
        yield from _remember(item, depth - 1)


def _is_small_tensor(value: Any) -> bool:
    return type(value) is Tensor and value.numel() <= _MAX_COPIED_ELEMENTS
