"""What `python_state.py` needs to know about each kind of Python object: where its state is, and how to compare it."""

from __future__ import annotations

import array
import collections
import contextvars
import ctypes
import functools
import gc
import io
import operator
import queue
import random
import sys
import threading
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dtrainer.graphs import trees
from dtrainer.graphs.unsafe import is_model_code, owner_of

_CACHED_FUNCTION = type(functools.cache(print))
_HIDDEN_STATE = {
    "a random generator": (random.Random, np.random.Generator, np.random.RandomState, torch.Generator),
    "an iterator or a file": (Iterator, io.IOBase),
    "a queue": (queue.Queue, queue.SimpleQueue),
    "raw memory": (array.array, ctypes.Array, ctypes._SimpleCData),
}


class Attributes:
    """Shows attributes that are in no dict, such as slots and a closure's cells, as items."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._owner, name, value)


class ContextValue:
    """Shows a context variable's value as an item."""

    def __init__(self, variable: contextvars.ContextVar[Any]) -> None:
        self._variable = variable

    def __getitem__(self, key: None) -> Any:
        return self._variable.get(None)

    def __setitem__(self, key: None, value: Any) -> None:
        self._variable.set(value)


def kind_with_hidden_state(value: Any) -> str | None:
    """If a change of the object could not be noticed or undone, say what it is."""
    if type(value).__module__.startswith("multiprocessing."):
        return "shared with other processes"
    return next((kind for kind, classes in _HIDDEN_STATE.items() if isinstance(value, classes)), None)


def is_users_cache(value: Any) -> bool:
    """The user's code may clear it, or change what it holds. Libraries cache constants."""
    if type(value) is not _CACHED_FUNCTION:
        return False
    code = getattr(value.__wrapped__, "__code__", None)
    return code is not None and owner_of(code.co_filename) == "user"


def held_by_cache(function: Any) -> dict[int, Any]:
    """Return, by their ids, the results that an `lru_cache` has, and some constants. It has no method for that."""
    parts = [each.values() if type(each) is dict else [each] for each in gc.get_referents(function)]
    return {id(each): each for part in parts for each in part}


def wrapped_by(value: Any) -> tuple[Any, ...]:
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, types.BuiltinMethodType):
        return (value.__self__,) if isinstance(value.__self__, list | dict | set | collections.deque) else ()
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if isinstance(value, types.FunctionType):
        return (value.__defaults__, value.__kwdefaults__) if is_model_code(value.__code__.co_filename) else ()
    if isinstance(value, types.MappingProxyType):
        return tuple(gc.get_referents(value))
    if isinstance(value, property):
        return (value.fget,)
    return (value(),) if isinstance(value, weakref.ref) else ()


def has_state(value: Any) -> bool:
    """The classes, modules and functions of Python and of torch are taken to be constant, and so is the compiler."""
    if isinstance(value, types.FunctionType):
        return is_model_code(value.__code__.co_filename)
    if isinstance(value, type | types.ModuleType):
        module = value if isinstance(value, types.ModuleType) else sys.modules.get(value.__module__)
        file = vars(module).get("__file__") if module else None
        is_script = module is None or module.__name__ == "__main__"
        return is_script or (file is not None and owner_of(file) in ("library", "user"))
    return not type(value).__module__.startswith("torch._") or isinstance(value, nn.Module)


def own_attributes(value: Any) -> Mapping[str, Any] | None:
    if isinstance(value, threading.local):
        return vars(value)
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None


def is_slot(member: Any) -> bool:
    return isinstance(member, types.MemberDescriptorType) and not member.__name__.startswith("__")


def is_equal_constant(value: Any, saved: Any) -> bool:
    if type(value) is not type(saved):
        return False
    if type(value) is tuple:
        return len(value) == len(saved) and all(
            a is b or is_equal_constant(a, b) for a, b in zip(value, saved, strict=True)
        )
    return isinstance(value, (*trees.CONSTANTS, np.generic)) and bool(value == saved)


def has_same_items(value: Any, saved: Any) -> bool:
    if isinstance(value, Tensor):
        return value.shape == saved.shape and bool(torch.isclose(value, saved, 0, 0, equal_nan=True).all())
    if isinstance(value, np.ndarray):
        return value.tobytes() == saved.tobytes()
    if isinstance(value, set):
        return value == saved
    return len(value) == len(saved) and all(map(operator.is_, value, saved))
