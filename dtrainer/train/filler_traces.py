"""Undoes what a step method does to its module while it runs a filler batch."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from dtrainer.hosting import state_owner
from dtrainer.metrics import torchmetrics_state
from dtrainer.metrics.recorder import discarding_logs
from dtrainer.module import Module
from dtrainer.parallel.buffers import copy_buffers, using_buffers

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
        self._values = users_attributes(module)
        self._undo_steps = {name: list(_remember(value, depth=2)) for name, value in self._values.items()}
        vars(module).update({name: value.clone() for name, value in self._values.items() if _is_small_tensor(value)})

    def restore(self, keep: Collection[str] = ()) -> None:
        """Undo all changes, except those to the attributes in `keep`."""
        attributes = vars(self._module)
        for name in users_attributes(self._module).keys() - self._values.keys() - set(keep):
            del attributes[name]
        for name in self._values.keys() - set(keep):
            attributes[name] = self._values[name]
            for undo in self._undo_steps[name]:
                undo()


def users_attributes(module: nn.Module) -> dict[str, Any]:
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
