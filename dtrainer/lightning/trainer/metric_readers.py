"""Tells from its code whether a hook reads the logged values, so that only such a program pays for reducing them."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

_NAMES = {"callback_metrics", "logged_metrics"}
_LIBRARIES = {"lightning", "pytorch_lightning", "torch", "torchmetrics", "dtrainer"}


def reads_metrics(owner: Any, hooks: Iterable[str]) -> bool:
    """Return whether these methods name `callback_metrics`, or call a method of `owner` or a function that does."""
    waiting = [each for hook in hooks for each in _members(owner, hook)]
    seen = set()
    while waiting:
        function = _as_function(waiting.pop())
        if function is None or function in seen:
            continue
        seen.add(function)
        names = set(_names_in(function.__code__))
        if names & _NAMES:
            return True
        waiting += [each for name in names for each in (*_members(owner, name), function.__globals__.get(name))]
    return False


def _members(owner: Any, name: str) -> list[Any]:
    """Those of the base classes too, which `super()` reaches."""
    return [vars(each)[name] for each in (owner, *type(owner).__mro__) if name in vars(each)]


def _as_function(member: Any) -> Any:
    """Return the user's function behind a method, a property or a decorator, or None."""
    if isinstance(member, property):
        member = member.fget
    if isinstance(member, staticmethod | classmethod) or inspect.ismethod(member):
        member = member.__func__
    if inspect.isfunction(member):
        member = inspect.unwrap(member)
    if inspect.isfunction(member) and str(member.__module__).partition(".")[0] not in _LIBRARIES:
        return member
    return None


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
