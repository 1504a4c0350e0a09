"""Seeding and configuring the samplers and datasets inside a user's loader, however they are nested."""

from __future__ import annotations

import contextlib
import pickle
import random
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from dtrainer.seeding import reseed

_USUAL_NAMES = ("sampler", "batch_sampler", "dataset")
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)

_trained: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""The parts of loaders that this process has trained with, by their ids."""


def nested_objects(root: Any) -> list[Any]:
    """Return `root` and the loaders, samplers and datasets inside it, each once."""
    found = {id(root): root}
    waiting = [root]
    while waiting:
        for part in _children(waiting.pop()):
            if id(part) not in found:
                found[id(part)] = part
                waiting.append(part)
    return list(found.values())


def _children(owner: Any) -> Iterator[Any]:
    for name, value in getattr(owner, "__dict__", {}).items():
        if name in _USUAL_NAMES or isinstance(value, Sampler | Dataset | DataLoader):
            yield value
        elif isinstance(value, list | tuple) and value and isinstance(value[0], Sampler | Dataset):
            yield from value


def set_epoch(root: Any, epoch: int, seed: int) -> None:
    """Call `set_epoch` on every part that has it. `epoch` counts from 1, and the parts count from 0, as in PyTorch."""
    reseed(seed)
    for part in nested_objects(root):
        if callable(getattr(part, "set_epoch", None)):
            part.set_epoch(epoch - 1)


def remember_training(root: Any) -> None:
    for part in _parts_with_state(root):
        with contextlib.suppress(TypeError):  # An object with __slots__ may allow no weak reference.
            _trained[id(part)] = part


def has_trained(root: Any) -> bool:
    return any(id(part) in _trained for part in _parts_with_state(root))


def _parts_with_state(root: Any) -> list[Any]:
    """Return the parts that an epoch may change: the user's own samplers, and all that has `set_epoch`."""
    parts = nested_objects(root)
    datasets = {id(getattr(part, "dataset", None)) for part in parts}
    return [
        part
        for part in parts
        if hasattr(part, "set_epoch")
        or not (id(part) in datasets or isinstance(part, Dataset | DataLoader) or is_from_library(part))
    ]


def is_from_library(sampler: Any) -> bool:
    """torch's samplers, and lists of indices, keep nothing from one epoch to the next."""
    return type(sampler).__module__.partition(".")[0] in ("torch", "numpy", "builtins")


def find_generators(root: Any) -> list[Any]:
    """Return the random generators that are attributes of the loaders and samplers inside `root`."""
    owners = (part for part in nested_objects(root) if not isinstance(part, Dataset))
    values = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
    return [value for value in values if isinstance(value, _GENERATORS)]


def generator_checksum(generator: Any) -> int:
    """Return a number that is equal for generators in the same state."""
    if isinstance(generator, torch.Generator):
        return zlib.crc32(generator.get_state().numpy().tobytes())
    return zlib.crc32(pickle.dumps(generator.bit_generator.state if hasattr(generator, "bit_generator") else generator))


def seed_generators(generators: list[Any], first_seed: int) -> None:
    """Give each generator a different seed."""
    for number, generator in enumerate(generators, 1):
        seed = (first_seed + number * 0x9E3779B9) % 2**32
        if isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            generator.seed(seed)
