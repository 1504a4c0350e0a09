"""A shuffle that is computed by index. Its results are part of the checkpoint format."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

_LARGEST_TABLE = 4096
_ROUNDS = 8


class Permutation:
    """A keyed bijection of `range(length)`, in constant time and memory."""

    def __init__(self, length: int, key: int) -> None:
        self._length = length
        self._keys = _mix(np.arange(_ROUNDS, dtype=np.uint64) + np.uint64(key))
        # A Feistel network mixes a small range poorly, so a small range is sorted by hash instead.
        self._table = None
        if length <= _LARGEST_TABLE:
            self._table = np.argsort(_mix(np.arange(length, dtype=np.uint64) + self._keys[0]), kind="stable")

    def __call__(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        if self._table is not None:
            return self._table[places]
        values = self._encipher(places.astype(np.uint64))
        # The network's range is a little longer than ours. Going on along a cycle leads back into ours.
        while (outside := values >= self._length).any():
            values[outside] = self._encipher(values[outside])
        return values.astype(np.int64)

    def _encipher(self, values: NDArray[np.uint64]) -> NDArray[np.uint64]:
        side = np.uint64(math.isqrt(self._length - 1) + 1)
        left, right = np.divmod(values, side)
        for key in self._keys:
            # Scaling the hash's top bits into range(side) is quicker than a remainder.
            total = left + ((_mix(right + key) >> np.uint64(32)) * side >> np.uint64(32))
            left, right = right, np.minimum(total, total - side)
        return left * side + right


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The hash of SplitMix64. Unlike NumPy's generators, it cannot change with a library's version."""
    values = values * np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
