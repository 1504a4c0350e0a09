"""The Python objects that a step may read, with their values, so that a change can be noticed or undone.

It starts from the model, and follows every list, dict and closure. It follows an object's attribute only once code that
names the attribute has been reported with `add_names`. So a counter that only a callback uses is not in it:

    state = PythonState(model)
    state.add_names({"weight_of_kl"})   # training_step has `self.weight_of_kl`
    model.weight_of_kl = 0.5
    state.first_change()                # "self.weight_of_kl"
"""

from __future__ import annotations

import collections
import functools
import io
import logging
import operator
import random
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dtrainer import _compat
from dtrainer.graphs import trees
from dtrainer.graphs.unsafe import Unsafe, is_model_code, owner_of
from dtrainer.metrics.torchmetrics_state import is_metric

MAX_ITEMS = 10_000
"""A longer list, or a larger array on the CPU, takes too long to compare before each replay."""
_RANDOM_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_HIDDEN_STATE = (*_RANDOM_GENERATORS, Iterator, io.IOBase)
_NOT_STATE = (*trees.CONSTANTS, np.generic, logging.Logger, types.CodeType, frozenset)
_OF_EVERY_MODULE = {"_parameters", "_buffers", "_modules", "training", "forward", "__call__", "__getitem__"}
_NEVER_WATCHED = ("_log_entries", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
"""The trainer sets the first for each pass, and the others change only with `_forward_hooks`."""
_OF_A_CLASS = ("__module__", "__dataclass_fields__", "__dict__", "__doc__")


class _Attributes:
    """Shows attributes that are in no dict, such as slots and a closure's cells, as items."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._owner, name, value)


class PythonState:
    """Attributes:
    tensors: Those on the GPU, each with its path.
    """

    def __init__(self, model: nn.Module, method: Callable[..., Any]) -> None:
        self.tensors: dict[Tensor, str] = {}
        self._names = set(_OF_EVERY_MODULE)
        self._reads_all = False
        self._seen: dict[int, Any] = {}
        self._unnamed: dict[str, list[tuple[Any, str, bool]]] = collections.defaultdict(list)
        """By name: the attributes that no code has named yet, as their holder, its path, and whether it is ours."""
        self._classes: dict[int, type] = {}
        """By the id of the read-only view of each one's attributes."""
        self._watched: set[tuple[int, Any]] = set()

        # One entry for each watched item. These are parallel lists, so that `map` can compare them without Python.
        self._holders: list[Any] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._paths: list[str] = []
        # One for each list or dict, and each object's attributes.
        self._containers: list[Any] = []
        self._lengths: list[int] = []
        self._contents: list[tuple[Any, str, bool]] = []
        """A copy, the path, and whether it is an object's attributes."""
        # One for each set, deque or array on the CPU: itself, a copy, and its path.
        self._compared: list[tuple[Any, Any, str]] = []
        self._dense: list[Tensor] = []
        self._addresses: list[int] = []
        self._data: list[Tensor] = []
        """Keeps the memory at those addresses alive, so that no other tensor can get it."""
        self._flags: list[Any] = []

        self.add(model, "self")
        self.add(method, method.__name__ if hasattr(method, "__name__") else "the step")
        self.add(_compat.global_module_hooks(), "the global module hooks")

    # Collecting

    def add_names(self, names: Iterable[str]) -> None:
        for name in set(names) - self._names:
            self._names.add(name)
            for holder, path, _ in self._unnamed.pop(name, ()):
                self._watch(holder, name, f"{path}.{name}")

    def add_all_names(self) -> None:
        """For code that computes an attribute's name: take every public attribute that is not the trainer's."""
        self._reads_all = True
        for name, places in list(self._unnamed.items()):
            for holder, path, is_ours in list(places):
                if not (is_ours or name.startswith("_")):
                    self._watch(holder, name, f"{path}.{name}")

    def add_globals(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        for name in namespace.keys() & set(names):
            self._watch(namespace, name, name)

    def add(self, value: Any, path: str) -> None:
        waiting = [(value, path)]
        while waiting:  # A model may be deeper than Python's stack.
            value, path = waiting.pop()
            if not (isinstance(value, _NOT_STATE) or id(value) in self._seen or is_metric(value)):
                self._seen[id(value)] = value
                waiting += self._take(value, path)

    def _watch(self, holder: Any, key: Any, path: str) -> None:
        for value, _ in self._note(holder, key, path):
            self.add(value, path)

    def _note(self, holder: Any, key: Any, path: str) -> list[tuple[Any, str]]:
        if (id(holder), key) in self._watched:
            return []
        try:
            value = holder[key]
        except (LookupError, AttributeError, ValueError):  # An empty slot or cell.
            return []
        self._watched.add((id(holder), key))
        self._holders.append(holder)
        self._keys.append(key)
        self._values.append(value)
        self._paths.append(path)
        return [(value, path)]

    def _take(self, value: Any, path: str) -> Iterator[tuple[Any, str]]:
        """Watch one object, and yield those that it leads to."""
        if isinstance(value, _HIDDEN_STATE):
            kind = "a random generator" if isinstance(value, _RANDOM_GENERATORS) else "an iterator or a file"
            raise Unsafe(f"uses {path}, which is {kind}")
        if isinstance(value, list | tuple | dict | set | collections.deque) and len(value) > MAX_ITEMS:
            raise Unsafe(f"uses {path}, which has more than {MAX_ITEMS:,} items")
        if isinstance(value, Tensor | np.ndarray):
            with _compat.plain_dispatch():  # A rehearsal must not take this for the step's own work.
                self._take_array(value, path)
        elif isinstance(value, set | collections.deque):
            self._compared.append((value, value.copy(), path))
        if isinstance(value, list | dict):
            self._take_length(value, path, are_attributes=False)
            for key in list(value) if isinstance(value, dict) else range(len(value)):
                yield from self._note(value, key, _item_path(path, key))
        elif isinstance(value, tuple | collections.deque):
            yield from ((item, f"{path}[{index}]") for index, item in enumerate(value))
        yield from ((each, path) for each in _wrapped_by(value))
        if isinstance(value, types.FunctionType):
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                yield from self._note(_Attributes(cell), "cell_contents", name)
        if _has_state(value):
            yield from self._take_attributes(value, path)

    def _take_array(self, value: Any, path: str) -> None:
        if isinstance(value, Tensor) and not value.is_cpu:
            self.tensors[value] = path
            self._flags.append(_compat.gradient_settings(value))
            if _compat.has_storage(value) and type(value) in (Tensor, nn.Parameter):
                self._dense.append(value)
                self._addresses.append(value.data_ptr())
                self._data.append(value.detach())
            return
        if np.prod(value.shape) > MAX_ITEMS:
            raise Unsafe(f"uses {path}, which is on the CPU and has more than {MAX_ITEMS:,} elements")
        self._compared.append((value, value.detach().clone() if isinstance(value, Tensor) else value.copy(), path))

    def _take_attributes(self, value: Any, path: str) -> Iterator[tuple[Any, str]]:
        is_ours = type(value).__module__.startswith("dtrainer.") and not isinstance(value, nn.Module)
        holders: list[tuple[Any, Iterable[str]]] = []
        if isinstance(value, type):
            holders.append((attributes := vars(value), [name for name in attributes if name not in _OF_A_CLASS]))
            self._classes[id(attributes)] = value
            yield from ((base, base.__name__) for base in value.__bases__)
        else:
            yield type(value), type(value).__name__
            slots = [name for kind in type(value).__mro__ for name, each in vars(kind).items() if _is_slot(each)]
            holders.append((_Attributes(value), slots))
            if isinstance(own := _own_attributes(value), dict):
                holders.append((own, own))
                self._take_length(own, path, are_attributes=True)
        for holder, names in holders:
            for name in [name for name in names if isinstance(name, str) and name not in _NEVER_WATCHED]:
                if name in self._names or (self._reads_all and not (is_ours or name.startswith("_"))):
                    yield from self._note(holder, name, f"{path}.{name}")
                else:
                    self._unnamed[name].append((holder, path, is_ours))

    def _take_length(self, container: Any, path: str, are_attributes: bool) -> None:
        self._containers.append(container)
        self._lengths.append(len(container))
        self._contents.append(
            (dict(container) if isinstance(container, dict) else list(container), path, are_attributes)
        )

    # Comparing

    def first_change(self) -> str | None:
        """Return the path of something that has changed, or None."""
        if list(map(len, self._containers)) != self._lengths and (path := self._changed_container()):
            return path
        try:
            is_same = all(map(operator.is_, map(operator.getitem, self._holders, self._keys), self._values))
        except (LookupError, AttributeError, ValueError):
            is_same = False
        if not is_same and (path := self._changed_item()):
            return path
        if list(map(Tensor.data_ptr, self._dense)) != self._addresses:
            pairs = zip(self._dense, self._addresses, strict=True)
            return next(self.tensors[tensor] for tensor, address in pairs if tensor.data_ptr() != address)
        if list(map(_compat.gradient_settings, self.tensors)) != self._flags:
            rows = zip(self.tensors.items(), self._flags, strict=True)
            return next(
                f"{path}.requires_grad" for (each, path), flags in rows if _compat.gradient_settings(each) != flags
            )
        return next((path for value, saved, path in self._compared if not _has_same_items(value, saved)), None)

    def _changed_container(self) -> str | None:
        for index, (container, (saved, path, are_attributes)) in enumerate(
            zip(self._containers, self._contents, strict=True)
        ):
            if len(container) == self._lengths[index]:
                continue
            if not are_attributes:
                return path
            if name := next((name for name in container if name not in saved and self._is_read(name)), None):
                return f"{path}.{name}"
            self._lengths[index] = len(container)
        return None

    def _is_read(self, name: str) -> bool:
        return name not in _NEVER_WATCHED and (name in self._names or (self._reads_all and not name.startswith("_")))

    def _changed_item(self) -> str | None:
        for index, (holder, key, saved) in enumerate(zip(self._holders, self._keys, self._values, strict=True)):
            try:
                value = holder[key]
            except (LookupError, AttributeError, ValueError):
                return self._paths[index]
            if value is not saved and not _is_equal_constant(value, saved):
                return self._paths[index]
            self._values[index] = value
        return None

    def restore(self) -> None:
        """Give everything the value that it had when it was added."""
        for container, (saved, _, are_attributes) in zip(self._containers, self._contents, strict=True):
            if are_attributes:
                for name in [name for name in container if name not in saved and self._is_read(name)]:
                    del container[name]
            elif len(container) != len(saved) or (isinstance(saved, dict) and container.keys() != saved.keys()):
                container.clear()
                (container.update if isinstance(saved, dict) else container.extend)(saved)
        for holder, key, saved in zip(self._holders, self._keys, self._values, strict=True):
            if (isinstance(holder, _Attributes | list) or key in holder) and holder[key] is saved:
                continue
            (_Attributes(self._classes[id(holder)]) if id(holder) in self._classes else holder)[key] = saved
        for tensor, data in zip(self._dense, self._data, strict=True):
            if tensor.data_ptr() != data.data_ptr():
                tensor.data = data
        for tensor, (requires_grad, *_) in zip(self.tensors, self._flags, strict=True):
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)
        for value, saved, _ in self._compared:
            if _has_same_items(value, saved):
                continue
            if isinstance(value, Tensor | np.ndarray):
                (value.detach() if isinstance(value, Tensor) else value)[...] = saved
            else:
                value.clear()
                (value.update if isinstance(value, set) else value.extend)(saved)


def _item_path(path: str, key: Any) -> str:
    owner, _, last = path.rpartition(".")
    return f"{owner}.{key}" if last in ("_parameters", "_buffers", "_modules") else f"{path}[{key!r}]"


def _wrapped_by(value: Any) -> tuple[Any, ...]:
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
    if isinstance(value, property):
        return (value.fget,)
    return (value(),) if isinstance(value, weakref.ref) else ()


def _has_state(value: Any) -> bool:
    """The classes, modules and functions of Python and of torch are taken to be constant, and so is the compiler."""
    if isinstance(value, types.FunctionType):
        return is_model_code(value.__code__.co_filename)
    if isinstance(value, type | types.ModuleType):
        module = value if isinstance(value, types.ModuleType) else sys.modules.get(value.__module__)
        file = vars(module).get("__file__") if module else None
        is_script = module is None or module.__name__ == "__main__"
        return is_script or (file is not None and owner_of(file) in ("library", "user"))
    return not type(value).__module__.startswith("torch._") or isinstance(value, nn.Module)


def _own_attributes(value: Any) -> Mapping[str, Any] | None:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None


def _is_slot(member: Any) -> bool:
    return isinstance(member, types.MemberDescriptorType) and not member.__name__.startswith("__")


def _is_equal_constant(value: Any, saved: Any) -> bool:
    if type(value) is not type(saved):
        return False
    if type(value) is tuple:
        return len(value) == len(saved) and all(
            a is b or _is_equal_constant(a, b) for a, b in zip(value, saved, strict=True)
        )
    return isinstance(value, (*trees.CONSTANTS, np.generic)) and bool(value == saved)


def _has_same_items(value: Any, saved: Any) -> bool:
    if isinstance(value, Tensor):
        return value.shape == saved.shape and bool(torch.isclose(value, saved, 0, 0, equal_nan=True).all())
    if isinstance(value, np.ndarray):
        return value.tobytes() == saved.tobytes()
    if isinstance(value, set):
        return value == saved
    return len(value) == len(saved) and all(map(operator.is_, value, saved))
