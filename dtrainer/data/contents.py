"""Digests of data, by which a resume notices that its data is not what the checkpoint read.

A map-style dataset's digest is taken from the tables that it holds: tensors, arrays, lists and Arrow or pandas tables.
No sample is loaded, since that may be random, and may open a file that the workers would then share. Only a few evenly
spaced parts of a table are read, so this notices other data or another order, and not every edit.

The results are stored in checkpoints. To change them, store them under another key.
"""

from __future__ import annotations

import math
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, Subset

from dtrainer.data.source import length_of

Digest = list[float]
"""A checksum of the integers and texts, and a weighted sum and the norm of the floats."""

_PARTS = 64
_PARTS_OF_A_ROW = 8
_ELEMENTS_IN_A_PART = 512
_MAX_DEPTH = 4
_TOLERANCE = 1e-3
"""Floats that were computed on another kind of machine are rounded differently."""


def digest(value: Any) -> Digest:
    """Return the digest of a batch or a table. Objects of other kinds add nothing to it."""
    checksum, floats = 0, [np.zeros(0)]
    for leaf in _leaves(value, _PARTS, _MAX_DEPTH):
        if isinstance(leaf, bytes):
            checksum = zlib.crc32(leaf, checksum)
        else:
            floats.append(leaf)
    values = np.nan_to_num(np.concatenate(floats), posinf=0.0, neginf=0.0)
    return [checksum, float(values @ np.sin(np.arange(1.0, len(values) + 1) ** 2)), float(np.linalg.norm(values))]


def is_same(first: Digest, second: Digest) -> bool:
    margin = _TOLERANCE * max(first[2], second[2])
    pairs = zip(first[1:], second[1:], strict=True)
    return has_same_integers(first, second) and all(math.isclose(*pair, abs_tol=margin) for pair in pairs)


def has_same_integers(first: Digest, second: Digest) -> bool:
    return first[0] == second[0]


def digests_of_tables(dataset: Any) -> dict[str, Digest]:
    """Return the digests by the tables' paths, such as "dataset.tensors.0"."""
    return {path: digest(table) for path, table in _tables(dataset, "dataset", length_of(dataset) or 1, set())}


def digests_of_samples(dataset: Any) -> dict[str, Digest]:
    """Like `digests_of_tables`, but for a `Subset`, only its own rows count, and their order does not."""
    indices: Sequence[int] = range(len(dataset))
    while type(dataset) is Subset and indices:
        length = length_of(dataset.dataset)
        if not length or not hasattr(dataset.indices[0], "__index__"):  # Its indices are keys, and not rows.
            return {}
        indices = sorted(int(dataset.indices[index]) % length for index in indices)
        dataset = dataset.dataset
    chosen = [indices[position] for position in _evenly_spaced(len(indices), _PARTS)]
    digests = {}
    for path, table in _tables(dataset, "dataset", len(dataset) or 1, set()):
        if len(table) == len(dataset):
            digests[path] = digest(_rows_at(table, chosen))
        else:  # It is not known which rows are the samples'. So it is compared only with a table of its length.
            digests[f"{path} of {len(table)} rows"] = digest(table)
    return digests


def changed_tables(before: Mapping[str, Digest], now: Mapping[str, Digest]) -> list[str]:
    """A table that only one of the two has is a change of the code, and says nothing about the data."""
    return [path for path in now if path in before and not is_same(before[path], now[path])]


def _tables(value: Any, path: str, samples: int, visited: set[int]) -> Iterator[tuple[str, Any]]:
    """A table has a row for each of its dataset's `samples`. Shorter lists are settings, or hold tables."""
    if id(value) in visited or isinstance(value, nn.Module) or not hasattr(type(value), "__getitem__"):
        return
    if isinstance(value, Tensor) and value.is_nested:  # It may have no length.
        return
    visited.add(id(value))
    children: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, list | tuple | range | Tensor | np.ndarray) or _is_frame(value):
        length = length_of(value) or 0
        if length >= samples:
            yield path, value
        elif isinstance(value, list | tuple) and length < _PARTS:
            children = enumerate(value)
    elif isinstance(value, dict):
        children = value.items() if len(value) < _PARTS else ()
    else:
        children = getattr(value, "__dict__", {}).items()
        samples = (length_of(value) or samples) if isinstance(value, Dataset) else samples
    for name, child in children:
        yield from _tables(child, f"{path}.{name}", samples, visited)


def _is_frame(value: Any) -> bool:
    return hasattr(type(value), "iloc") or (hasattr(type(value), "to_pylist") and hasattr(type(value), "slice"))


def _leaves(value: Any, parts: int, depth: int) -> Iterator[bytes | np.ndarray]:
    """Yield bytes for what must be equal, and float64 arrays for what must be close."""
    if isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc"):
        yield from _elements(value, parts)
    elif isinstance(value, float | np.floating):
        yield np.array([value], np.float64)
    elif isinstance(value, int | np.integer):
        yield f"{int(value)},".encode()
    elif isinstance(value, str | bytes | os.PathLike):
        text = str(value)
        # Data may be copied to another folder for each launch.
        yield (os.path.basename(text) if os.sep in text else text).encode(errors="backslashreplace")
    elif depth:
        for row in _rows(value, parts):
            yield from _leaves(row, _PARTS_OF_A_ROW, depth - 1)


def _rows(value: Any, parts: int) -> list[Any]:
    if isinstance(value, Mapping):
        return [value[key] for key in sorted(value, key=str)] if len(value) < _PARTS else []
    if isinstance(value, list | tuple | range | np.ndarray) or _is_frame(value):
        return _rows_at(value, _evenly_spaced(length_of(value) or 0, parts))
    return []


def _rows_at(table: Any, indices: list[int]) -> list[Any]:
    if not _is_frame(table):
        return [table[index] for index in indices]
    if hasattr(table, "iloc"):
        return table.iloc[indices].to_numpy().tolist()
    return [table.slice(index, 1).to_pylist() for index in indices]


def _elements(array: Any, parts: int) -> Iterator[bytes | np.ndarray]:
    if isinstance(array, Tensor) and (
        array.layout != torch.strided or array.is_meta or array.is_nested or array.is_quantized
    ):
        return
    yield repr(tuple(array.shape)).encode()
    array = array[None] if not array.ndim else array
    rows = max(1, _ELEMENTS_IN_A_PART // max(1, math.prod(array.shape[1:])))
    for start in _evenly_spaced(math.ceil(len(array) / rows), parts):
        part = array[start * rows : (start + 1) * rows].reshape(-1)
        part = part[:: max(1, len(part) // _ELEMENTS_IN_A_PART) | 1]
        if isinstance(part, Tensor):
            part = part.detach().cpu()
            part = (part.double() if part.is_floating_point() else part).numpy()
        if part.dtype.kind in "fc" or part.dtype == np.uint8:  # Image decoders round differently too.
            yield part.real.astype(np.float64)
        else:
            yield part.astype("<i8").tobytes()


def _evenly_spaced(length: int, count: int) -> list[int]:
    return list(range(length)) if length <= count else [(length - 1) * each // (count - 1) for each in range(count)]
