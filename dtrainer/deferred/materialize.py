"""Gives the deferred tensors of a model their memory and values."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from dtrainer import _compat
from dtrainer.deferred.record import is_deferred
from dtrainer.deferred.tensor import DeferredTensor, real_twin


def materialize(model: nn.Module, parameters: bool = True) -> None:
    """Turn the model's deferred tensors into ordinary ones.

    Each stays the same Python object, so ties, hooks, attributes and references from elsewhere are kept.

    Args:
        model: Its buffers and its modules' attributes are searched, also inside lists, tuples, sets and dicts.
        parameters: False leaves the parameters deferred.
    """
    found = [tensor for tensor in _tensors(model) if isinstance(tensor, DeferredTensor) or is_deferred(tensor)]
    # A view refers to its base, which can change its class only when the view no longer does.
    for tensor in sorted(found, key=lambda tensor: isinstance(tensor, nn.Parameter)):
        if parameters or not isinstance(tensor, nn.Parameter):
            _make_ordinary(tensor)


def _make_ordinary(tensor: Tensor) -> None:
    twin = real_twin(tensor)
    if isinstance(tensor, DeferredTensor) and tensor.is_leaf:
        twin.grad = None if tensor.grad is None else real_twin(tensor.grad)
        if _compat.turn_into(tensor, twin):
            return
    # An autograd graph or a view needs the tensor as it is. With an ordinary storage it works too, only more slowly.
    with _compat.plain_dispatch():
        tensor.data = twin


def _tensors(model: nn.Module) -> Iterator[Tensor]:
    seen: set[int] = set()
    stack: list[Any] = [model]
    while stack:
        value = stack.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            yield value
        if isinstance(value, Tensor | nn.Module):
            value = vars(value)
        members = value.values() if isinstance(value, dict) else value
        stack += [member for member in members if isinstance(member, _SEARCHED)]


_SEARCHED = (Tensor, nn.Module, dict, list, tuple, set)
