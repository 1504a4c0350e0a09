"""The order of pre-training's sequences. Any one is found from its index alone, in constant time and memory.

A resumed run must continue the order in which it began, so the results of this file must not change.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.data import Dataset

from dtrainer.recipes.hf.token_shards import TokenShards

_PERIOD = 10_000
"""The sources take turns in a pattern of about this length, so a weight is rounded to a multiple of 0.0001."""
_ENDLESS = 2**48


class Sequences(Dataset[Tensor]):
    """Slices of `length + 1` tokens that overlap by one, so that each token is predicted once.

    Args:
        shards: The source's tokens.
        length: The number of tokens that the model reads, and predicts, in each sequence.
        numbers: Which of the source's sequences these are.
    """

    def __init__(self, shards: TokenShards, length: int, numbers: range) -> None:
        self._shards, self._length, self._numbers = shards, length, numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> Tensor:
        return torch.from_numpy(self._shards.read(self._numbers[index] * self._length, self._length + 1))


class Mixture(Dataset[Tensor]):
    """An endless order, in which the sources take turns by their weights.

    Each source gives all of its sequences in a shuffled order, and then starts again in another.
    """

    def __init__(self, sources: Sequence[Sequences], weights: Sequence[float], seed: str) -> None:
        self._sources, self._seed = sources, seed
        self._counts = [max(1, round(_PERIOD * weight / sum(weights))) if weight else 0 for weight in weights]
        # Each source's turns are spread evenly, so that every batch has close to the same mixture.
        turns = [
            ((turn + 0.5) / count, source, turn) for source, count in enumerate(self._counts) for turn in range(count)
        ]
        self._pattern = [(source, turn) for _, source, turn in sorted(turns)]

    def __len__(self) -> int:
        return _ENDLESS

    def __getitem__(self, index: int) -> Tensor:
        periods, position = divmod(index, len(self._pattern))
        source, turn = self._pattern[position]
        sequences = self._sources[source]
        passes, position = divmod(periods * self._counts[source] + turn, len(sequences))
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
