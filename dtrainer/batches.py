"""Moving and measuring a batch, which may be a tensor or any nesting of lists, tuples, mappings and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dtrainer.errors import UsageError


def map_movable(batch: Any, change: Callable[[Any], Any]) -> Any:
    """Return a batch of the same structure, with `change` applied to each outermost object that has a `to` method.

    If `change` returns None, as a `to` that works in place may, the result has the object that it changed.
    """
    if isinstance(batch, Tensor):
        return change(batch)
    if type(batch) is list:  # What a `DataLoader` usually yields.
        return [change(item) if type(item) is Tensor else map_movable(item, change) for item in batch]
    if _can_move_itself(batch):
        # The `to` of a tokenizer's output works in place, and `batch_weight` still needs the batch on the CPU.
        movable = copy_mapping(batch) if isinstance(batch, MutableMapping) else batch
        moved = change(movable)
        return movable if moved is None else moved
    if isinstance(batch, list | tuple):
        items = [map_movable(item, change) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, Mapping):
        changed = copy_mapping(batch) if isinstance(batch, MutableMapping) else {}
        for key, item in batch.items():
            changed[key] = map_movable(item, change)
        return changed
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        changed_object = copy.copy(batch)
        for field in dataclasses.fields(batch):
            # Plain setattr would fail on a frozen dataclass.
            object.__setattr__(changed_object, field.name, map_movable(getattr(batch, field.name), change))
        return changed_object
    return batch


def _can_move_itself(batch: Any) -> bool:
    """A dict with `__getattr__ = dict.__getitem__` raises `KeyError` for an attribute that it lacks."""
    try:
        return callable(getattr(batch, "to", None))
    except KeyError:
        return False


def copy_mapping(batch: MutableMapping[Any, Any]) -> Any:
    try:
        return copy.copy(batch)
    except KeyError:  # `copy` has looked for an optional method, such as `__setstate__`, in such a dict.
        if not isinstance(batch, dict):
            raise
    copied = type(batch).__new__(type(batch))
    vars(copied).update(vars(batch))
    copied.update(batch)
    return copied


def move(batch: Any, device: torch.device) -> Any:
    return map_movable(batch, lambda item: item.to(device))


def copy_to_cpu(output: Any) -> Any:
    """Always a copy, since pickling a view includes its whole storage, and a CUDA graph overwrites its outputs."""
    return map_movable(output, lambda item: item.to("cpu", copy=True) if isinstance(item, Tensor) else item.to("cpu"))


def copy_containers(batch: Any) -> Any:
    """Return a batch with the same tensors in new lists and dicts, so that it survives a `batch.pop("labels")`."""
    return map_movable(batch, lambda item: item)


def arrays(batch: Any) -> Iterator[Tensor | np.ndarray]:
    """Yield the tensors and NumPy arrays in a batch."""
    if isinstance(batch, Tensor | np.ndarray):
        yield batch
    elif isinstance(batch, list | tuple | Mapping):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from arrays(item)
    elif dataclasses.is_dataclass(batch):
        yield from arrays([getattr(batch, field.name) for field in dataclasses.fields(batch)])
    elif _can_move_itself(batch):
        yield from (item for item in getattr(batch, "__dict__", {}).values() if isinstance(item, Tensor))


def first_dimensions(batch: Any) -> set[int]:
    return {len(array) for array in arrays(batch) if array.ndim}


def count_samples(batch: Any) -> int:
    """Return the first dimension that all of the batch's tensors share."""
    sizes = first_dimensions(batch)
    if len(sizes) != 1:
        seen = f"tensors whose first dimensions are {sorted(sizes)}" if sizes else "no tensor with a dimension"
        raise UsageError(
            f"Cannot tell how many samples a batch has: this {type(batch).__name__} contains {seen}. "
            "Define batch_weight(self, batch) in the module, and return how many samples or tokens its loss "
            "averages over."
        )
    return sizes.pop()
