"""The order of pre-training's sequences. Any one is found from its index alone, however large that is.

A resumed run must continue the order in which it began, so the results of this file must not change.
"""

from __future__ import annotations

import hashlib
import heapq
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

_ENDLESS = 2**48
_TOTAL_WEIGHT = 10**12
"""Weights are scaled to whole numbers with about this sum, so that the order involves no rounding."""


class Tokens(Protocol):
    def read(self, start: int, count: int) -> NDArray[np.int64]: ...


class Sequences(Dataset[Tensor]):
    """Slices of `length + 1` tokens that overlap by one, so that each token is predicted once.

    Args:
        tokens: The tokens to slice.
        length: The number of tokens that the model reads, and predicts, in each sequence.
        numbers: Which of the slices these are.
    """

    def __init__(self, tokens: Tokens, length: int, numbers: range) -> None:
        self._tokens = tokens
        self._length = length
        self._numbers = numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> Tensor:
        return torch.from_numpy(self._tokens.read(self._numbers[index] * self._length, self._length + 1))


class _Group(NamedTuple):
    """One source, or two groups."""

    weight: int
    source: int
    """With two groups, one of their sources. It decides the order of groups with equal weights."""
    parts: tuple[_Group, ...] = ()


class Turns:
    """Says which source has the turn at an index, and how many turns that source has had before.

    The two lightest sources form a group, and so on, until one group has them all. Of a group's first n turns, its
    lighter part gets n times its share, rounded. So every source's turns are spread evenly, however small its weight.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        scale = _TOTAL_WEIGHT / math.fsum(weights)
        groups = [_Group(max(1, round(weight * scale)), source) for source, weight in enumerate(weights) if weight]
        heapq.heapify(groups)
        while len(groups) > 1:
            lighter = heapq.heappop(groups)
            heavier = heapq.heappop(groups)
            heapq.heappush(groups, _Group(lighter.weight + heavier.weight, lighter.source, (lighter, heavier)))
        self._all = groups[0]

    def __call__(self, index: int) -> tuple[int, int]:
        group = self._all
        turn = index
        while group.parts:
            lighter, heavier = group.parts
            lighter_turns, remainder = divmod(turn * lighter.weight + group.weight // 2, group.weight)
            if remainder + lighter.weight >= group.weight:
                group = lighter
                turn = lighter_turns
            else:
                group = heavier
                turn -= lighter_turns
        return group.source, turn


class Mixture(Dataset[Tensor]):
    """An endless order, in which the sources take turns.

    Each source gives all of its sequences in a shuffled order, and then starts again in another.
    """

    def __init__(self, sources: Sequence[Sequences], turns: Callable[[int], tuple[int, int]], seed: str) -> None:
        self._sources = sources
        self._turns = turns
        self._seed = seed

    def __len__(self) -> int:
        return _ENDLESS

    def __getitem__(self, index: int) -> Tensor:
        source, turn = self._turns(int(index))
        sequences = self._sources[source]
        passes, position = divmod(turn, len(sequences))
        return sequences[shuffled(position, len(sequences), f"{self._seed}/{source}/{passes}")]


def shuffled(position: int, length: int, seed: str) -> int:
    """Return the number at this position of a seeded permutation of `range(length)`. It is a Feistel network."""
    side, value = math.isqrt(length - 1) + 1, position
    while True:
        left, right = divmod(value, side)
        for round_number in range(4):
            digest = hashlib.blake2b(f"{seed}/{round_number}/{right}".encode(), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(digest, "big")) % side
        # The network permutes a slightly longer range. Applying it again to a value outside ours leads back inside.
        if (value := left * side + right) < length:
            return value
