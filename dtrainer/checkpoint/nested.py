"""Tensors in nested lists, tuples and dicts."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor


def replace_tensors(value: Any, replace: Callable[[Tensor], Tensor]) -> Any:
    """Copy nested lists, tuples and dicts. A dict keeps its attributes, such as a state dict's module versions."""
    if isinstance(value, Tensor):
        return replace(value)
    if type(value) in (list, tuple):
        return type(value)(replace_tensors(item, replace) for item in value)
    if isinstance(value, dict):
        copied = copy.copy(value)
        for key, item in value.items():
            copied[key] = replace_tensors(item, replace)
        return copied
    return value


def find_tensors(value: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor with its place, such as "state['model']['bias']", in the order of `replace_tensors`."""
    if isinstance(value, Tensor):
        yield path, value
    elif type(value) in (list, tuple) or isinstance(value, dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from find_tensors(item, f"{path}[{key!r}]")
