"""Reaching into a user's samplers and datasets, however they are nested."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Sampler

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


def set_epoch(root: Any, epoch: int) -> None:
    """`epoch` counts from 1, as the clock does; PyTorch's convention counts from 0."""
    for part in parts(root):
        if callable(getattr(part, "set_epoch", None)):
            part.set_epoch(epoch - 1)


def own_generators(root: Any) -> list[Any]:
    owners = (part for part in parts(root) if not isinstance(part, Dataset))
    values = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
    return [value for value in values if isinstance(value, _GENERATORS)]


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
            length = len(part.dataset)  # type: ignore[arg-type]
            whole = {"num_replicas": 1, "rank": 0, "num_samples": length, "total_size": length}
            undo.callback(vars(part).update, {name: getattr(part, name) for name in whole})
            vars(part).update(whole)
