"""Reaching into a user's samplers and datasets, however they are nested."""

from __future__ import annotations

import pickle
import random
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Sampler

from dtrainer.errors import UsageError
from dtrainer.seeding import reseed

_USUAL_NAMES = ("sampler", "batch_sampler", "dataset")
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def parts(root: Any) -> list[Any]:
    """`root` and the loaders, samplers and datasets inside it, each once."""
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


def set_epoch(root: Any, epoch: int, key: int) -> None:
    """`epoch` counts from 1, as the clock does; PyTorch's convention counts from 0."""
    reseed(key)
    for part in parts(root):
        if callable(getattr(part, "set_epoch", None)):
            part.set_epoch(epoch - 1)


def own_generators(root: Any) -> list[Any]:
    owners = (part for part in parts(root) if not isinstance(part, Dataset))
    values = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
    return [value for value in values if isinstance(value, _GENERATORS)]


def describe_state(generator: Any) -> int:
    if isinstance(generator, torch.Generator):
        return zlib.crc32(generator.get_state().numpy().tobytes())
    return zlib.crc32(pickle.dumps(generator.bit_generator.state if hasattr(generator, "bit_generator") else generator))


def reseed_own(generators: list[Any], key: int) -> None:
    for number, generator in enumerate(generators, 1):
        seed = (key + number * 0x9E3779B9) % 2**32
        if isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            generator.seed(seed)


def make_whole(root: Any, undo: ExitStack) -> None:
    """Make each `DistributedSampler` yield the whole order that it stands for, until `undo` closes."""
    for part in parts(root):
        if isinstance(part, DistributedSampler):
            # Hugging Face's subclasses keep the samples' lengths in place of the dataset.
            samples = getattr(part, "dataset", getattr(part, "lengths", None))
            if samples is None:
                raise UsageError(
                    f"{type(part).__name__} has no `dataset`, so the whole order that it stands for is not known. "
                    "Use a sampler of the whole dataset, or dt.Stream(loader, sharded=True)."
                )
            length = len(samples)
            whole = {"num_replicas": 1, "rank": 0, "num_samples": length, "total_size": length}
            undo.callback(vars(part).update, {name: getattr(part, name) for name in whole})
            vars(part).update(whole)
