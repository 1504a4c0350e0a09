"""Batches and results as nested tuples, lists, mappings and dataclasses, with tensors and constants at the ends."""

from __future__ import annotations

import copy
import dataclasses
import enum
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import Tensor

from dtrainer.batches import copy_mapping

CONSTANTS = (type(None), bool, int, float, complex, str, bytes, range, enum.Enum, torch.dtype, torch.device, torch.Size)


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return a copy of the containers, with `change` applied to everything else."""
    if isinstance(value, (Tensor, *CONSTANTS)):
        return change(value)
    if isinstance(value, list | tuple):
        items = [map_leaves(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping) and not isinstance(value, torch.nn.Module):
        changed = copy_mapping(value)
        for key, item in value.items():
            changed[key] = map_leaves(item, change)
        return changed
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        changed = copy.copy(value)
        for name, item in vars(value).items() if hasattr(value, "__dict__") else ():
            object.__setattr__(changed, name, map_leaves(item, change))
        return changed if hasattr(value, "__dict__") else change(value)
    return change(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(value, lambda leaf: found.append(leaf) or leaf)  # type: ignore[func-returns-value]
    return found


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def describe(value: Any, tensors: list[Tensor], others: list[Any]) -> Any:
    """Return what batches have in common if one graph can take them, and append their leaves in `map_leaves`'s order.

    `others` gets what a graph cannot take: anything but constants and plain tensors on the GPU.
    """
    if type(value) is Tensor and not (value.is_cpu or value.requires_grad or value.is_nested):
        if value.layout == torch.strided:
            tensors.append(value)
            return value.shape, value.stride(), value.dtype
    elif isinstance(value, CONSTANTS):
        return type(value), value
    elif isinstance(value, list | tuple):
        return type(value), *[describe(item, tensors, others) for item in value]
    elif isinstance(value, MutableMapping) or (dataclasses.is_dataclass(value) and hasattr(value, "__dict__")):
        items = value.items() if isinstance(value, MutableMapping) else vars(value).items()
        return type(value), *[(key, describe(item, tensors, others)) for key, item in items]
    others.append(value)
    return type(value)
