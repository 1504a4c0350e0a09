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
import contextvars
import dataclasses
import logging
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor, nn

from dtrainer import _compat
from dtrainer.graphs import objects, trees
from dtrainer.graphs.unsafe import Unsafe
from dtrainer.metrics.torchmetrics_state import is_metric

MAX_ITEMS = 10_000
"""A longer list, or a larger array on the CPU, takes too long to compare before each replay."""
_NOT_STATE = (*trees.CONSTANTS, np.generic, logging.Logger, types.CodeType, frozenset)
_OF_EVERY_MODULE = {"_parameters", "_buffers", "_modules", "training", "forward", "__call__", "__getitem__"}
_NEVER_WATCHED = ("_log_entries", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
"""The trainer sets the first for each pass, and the others change only with `_forward_hooks`."""
_OF_A_CLASS = ("__module__", "__dataclass_fields__", "__dict__", "__doc__")


class PythonState:
    """What one step method may read.

    Attributes:
        tensors: Those on the GPU, each with its path.
    """

    def __init__(self, model: nn.Module, method: Callable[..., Any]) -> None:
        self.tensors: dict[Tensor, str] = {}
        self._names = set(_OF_EVERY_MODULE)
        self._reads_all = False
        self._seen: dict[int, Any] = {id(each): each for each in model.modules() if is_metric(each)}
        """The model's metrics are left out, since they are updated after each replay."""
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
        self._caches: list[tuple[Any, set[int], str]] = []
        """For each `lru_cache`: itself, the ids of what it holds, and its path."""
        self._layers: list[tuple[dict[str, Any], dict[str, Any], str]] = []
        """For each `nn.Module`: its attributes, a copy, and its path."""
        self._dense: list[Tensor] = []
        self._addresses: list[int] = []
        self._data: list[Tensor] = []
        """Keeps the memory at those addresses alive, so that no other tensor can get it."""
        self._flags: list[Any] = []

        self.add(model, "self")
        self.add(method, method.__name__ if hasattr(method, "__name__") else "the step")
        self.add(_compat.global_module_hooks(), "the global module hooks")

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._seen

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
            if not (isinstance(value, _NOT_STATE) or value in self):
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
        if kind := objects.kind_with_hidden_state(value):
            raise Unsafe(f"uses {path}, which is {kind}")
        if is_metric(value):
            raise Unsafe(f"uses {path}, which is a torchmetrics object and no submodule")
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
        yield from ((each, path) for each in objects.wrapped_by(value))
        if isinstance(value, types.FunctionType):
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                yield from self._note(objects.Attributes(cell), "cell_contents", name)
        elif isinstance(value, contextvars.ContextVar):
            yield from self._note(objects.ContextValue(value), None, path)
        elif objects.is_users_cache(value):
            held = objects.held_by_cache(value)
            self._caches.append((value, set(held), path))
            yield tuple(held.values()), f"{path}'s cache"
        if objects.has_state(value):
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
            slots = [name for kind in type(value).__mro__ for name, each in vars(kind).items() if objects.is_slot(each)]
            holders.append((objects.Attributes(value), slots))
            if isinstance(own := objects.own_attributes(value), dict):
                holders.append((own, own))
                self._take_length(own, path, are_attributes=True)
                if isinstance(value, nn.Module):
                    self._layers.append((own, dict(own), path))
        # `dataclasses.asdict` reads the fields without naming them.
        reads_all = self._reads_all or (dataclasses.is_dataclass(value) and not isinstance(value, type))
        for holder, names in holders:
            for name in [name for name in names if isinstance(name, str) and name not in _NEVER_WATCHED]:
                if name in self._names or (reads_all and not (is_ours or name.startswith("_"))):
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
        for function, ids, path in self._caches:
            if not objects.held_by_cache(function).keys() >= ids:
                return path
        return next((path for value, saved, path in self._compared if not objects.has_same_items(value, saved)), None)

    def first_assignment(self) -> str | None:
        """Right after a rehearsal: find a layer's attribute that was set without being named, as by `setattr`."""
        for attributes, saved, path in self._layers:
            if names := _assigned(attributes, saved):
                return f"{path}.{names[0]}"
        return None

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
            if value is not saved and not objects.is_equal_constant(value, saved):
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
            with suppress(LookupError, AttributeError, ValueError):  # It has been deleted.
                if holder[key] is saved:
                    continue
            if id(holder) in self._classes:
                setattr(self._classes[id(holder)], key, saved)
            else:
                holder[key] = saved
        for attributes, saved, _ in self._layers:
            for name in _assigned(attributes, saved):
                if name in saved:
                    attributes[name] = saved[name]
                else:
                    del attributes[name]
        for tensor, data in zip(self._dense, self._data, strict=True):
            if tensor.data_ptr() != data.data_ptr():
                tensor.data = data
        for tensor, (requires_grad, *_) in zip(self.tensors, self._flags, strict=True):
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)
        for value, saved, _ in self._compared:
            if objects.has_same_items(value, saved):
                continue
            if isinstance(value, Tensor | np.ndarray):
                (value.detach() if isinstance(value, Tensor) else value)[...] = saved
            else:
                value.clear()
                (value.update if isinstance(value, set) else value.extend)(saved)


def _assigned(attributes: dict[str, Any], saved: dict[str, Any]) -> list[str]:
    def is_same(name: str) -> bool:
        if name not in attributes or name not in saved:
            return False
        return attributes[name] is saved[name] or objects.is_equal_constant(attributes[name], saved[name])

    return [name for name in attributes | saved if name not in _NEVER_WATCHED and not is_same(name)]


def _item_path(path: str, key: Any) -> str:
    owner, _, last = path.rpartition(".")
    return f"{owner}.{key}" if last in ("_parameters", "_buffers", "_modules") else f"{path}[{key!r}]"
