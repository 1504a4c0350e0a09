"""What the pickle in a `torch.save` file contains, found without building a tensor or importing anything it names."""

from __future__ import annotations

import io
import math
import pickle
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dtrainer import _compat


@dataclass
class Outline:
    """`torch.save` stores the bytes of each tensor storage in a record of their own, which the pickle names by key."""

    contents: Any
    """The saved object. Its numbers, strings, lists, tuples and dicts are real, and all else is a placeholder."""
    keys: list[str]
    """The records that are not empty, in the order in which `torch.load` asks for them."""
    dense_keys: set[str]
    """Those that hold just one contiguous tensor, which only lists, tuples and dicts refer to. Nothing looks at such
    a tensor's values during `torch.load`, so they can be read later. That is not so for a sparse tensor's indices."""


def read_outline(pickled: bytes) -> Outline:
    unpickler = _Unpickler(io.BytesIO(pickled))
    contents = unpickler.load()
    found = set(_find_tensors(contents, True, set()))
    dense_keys = {key for key, _ in found if (key, False) not in found and unpickler.uses[key] == 1}
    return Outline(contents, list(unpickler.uses), dense_keys)


class _Object:
    """Stands for any class or function in the pickle, and for its result. It keeps whatever it is given."""

    parts: list[Any]

    def __new__(cls, *arguments: Any, **keywords: Any) -> _Object:
        self = super().__new__(cls)
        self.parts = [*arguments, keywords]
        return self

    def _keep(self, *parts: Any) -> None:
        self.parts += parts

    __setstate__ = __setitem__ = append = _keep


class _Tensor(_Object):
    """Stands for one of torch's functions that build a tensor from a storage."""

    def is_contiguous_and_plain(self) -> bool:
        _, offset, shape, strides, requires_grad, *rest = self.parts
        expected = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        # A dict among the other arguments has hooks, or flags such as that of a conjugate.
        has_flags = requires_grad or any(isinstance(part, dict) and part for part in rest)
        return offset == 0 and strides == expected and not has_flags


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, encoding="utf-8")
        self.uses: Counter[str] = Counter()

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        return _Tensor if f"{module}.{name}" in _compat.DENSE_TENSOR_BUILDERS else _Object

    def persistent_load(self, saved_id: Any) -> str:
        _, _, key, _, length = saved_id
        if length:
            self.uses[key] += 1
        return key


def _find_tensors(value: Any, is_in_containers: bool, seen: set[tuple[int, bool]]) -> Iterator[tuple[str, bool]]:
    """Yield each tensor's key, and whether it is a plain tensor with only lists, tuples and dicts around it."""
    if (id(value), is_in_containers) in seen:
        return
    seen.add((id(value), is_in_containers))
    if isinstance(value, _Tensor):
        yield value.parts[0], is_in_containers and value.is_contiguous_and_plain()
    elif isinstance(value, _Object):
        yield from _find_tensors(value.parts, False, seen)
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _find_tensors(item, is_in_containers, seen)
        for key in value if isinstance(value, dict) else ():
            yield from _find_tensors(key, False, seen)
