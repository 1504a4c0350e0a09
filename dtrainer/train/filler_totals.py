"""What an evaluation step adds to the counts and totals among its module's attributes."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dtrainer.train.filler_traces import Field, stored_values

Totals = dict[Field, Tensor]

_MAX_ELEMENTS = 2**14
_MAX_KEYS = 256
"""A larger dict, such as a vocabulary, would slow each step down."""


def read_totals(module: nn.Module) -> Totals:
    """Copy the numbers and the small arrays, also those inside a dict. This does not wait for a GPU."""
    totals: Totals = {}
    for name, value in stored_values(module).items():
        items: dict[Field, Any] = {(name,): value}
        if isinstance(value, dict) and len(value) <= _MAX_KEYS:
            items = {(name, str(key)): item for key, item in value.items()}
        totals |= {field: total for field, item in items.items() if (total := _as_total(item)) is not None}
    return totals


def added_since(before: Totals, module: nn.Module) -> Totals:
    """A total that is new has grown from 0. An array that has changed its shape is no total."""
    added = {}
    for field, total in read_totals(module).items():
        if field not in before:
            added[field] = total
        elif before[field].shape in (total.shape, ()):
            added[field] = total - before[field].to(total.device, non_blocking=total.is_cuda)
    return added


def is_same_amount(first: Tensor, second: Tensor) -> bool:
    """A sum of floats is rounded, so equal additions change it by slightly different amounts."""
    return first.shape == second.shape and torch.allclose(first.cpu(), second.cpu(), rtol=1e-3, equal_nan=True)


def is_dense(value: Any) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and not (value.is_meta or value.is_quantized)


def _as_total(value: Any) -> Tensor | None:
    is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "iuf" and value.size <= _MAX_ELEMENTS
    if type(value) in (int, float) or is_array:
        return torch.from_numpy(np.array(value, np.float64))
    if is_dense(value) and value.numel() <= _MAX_ELEMENTS and not value.is_complex():
        return value.detach().to(torch.float64, copy=True)
    return None
