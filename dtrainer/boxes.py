"""A box is a part of a tensor: an offset and a size in each dimension. Each shard of a tensor is one."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Box(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Box:
        return cls((0,) * len(shape), tuple(shape))

    def numel(self) -> int:
        return math.prod(self.sizes)

    def overlap(self, other: Box) -> Box:
        """Return the elements that are in both. There may be none."""
        starts = tuple(map(max, self.offsets, other.offsets))
        stops = map(min, self._stops(), other._stops())
        return Box(starts, tuple(max(0, stop - start) for start, stop in zip(starts, stops, strict=True)))

    def of(self, tensor: Tensor, place: Box | None = None) -> Tensor:
        """Return a view of this box. `tensor` has the elements of `place`, or by default all."""
        origins = (place or Box.whole(tensor.shape)).offsets
        rows = zip(self.offsets, self._stops(), origins, strict=True)
        return tensor[tuple(slice(start - origin, stop - origin) for start, stop, origin in rows)]

    def runs(self, most_elements: int, dim: int = 0) -> Iterator[Box]:
        """Cut it into smaller boxes that follow each other in the memory of a contiguous tensor of its size."""
        if self.numel() <= most_elements:
            yield from [self] if self.numel() else []
            return
        rows = max(1, most_elements // math.prod(self.sizes[dim + 1 :]))
        for start in range(0, self.sizes[dim], rows):
            part = self.narrow(dim, self.offsets[dim] + start, min(rows, self.sizes[dim] - start))
            yield from part.runs(most_elements, dim + 1)

    def narrow(self, dim: int, offset: int, size: int) -> Box:
        """Return this box with another offset and size in one dimension."""
        before, after = slice(dim), slice(dim + 1, None)
        return Box(
            (*self.offsets[before], offset, *self.offsets[after]), (*self.sizes[before], size, *self.sizes[after])
        )

    def first_position_in(self, outer: Box) -> int:
        """Return how many elements of `outer` come before this box's first."""
        position = 0
        for offset, origin, size in zip(self.offsets, outer.offsets, outer.sizes, strict=True):
            position = position * size + offset - origin
        return position

    def positions_in(self, shape: Sequence[int], device: torch.device) -> Tensor:
        """Return where each of this box's elements is in the flattened tensor of that shape."""
        positions = torch.zeros((), dtype=torch.int64, device=device)
        for start, stop, size in zip(self.offsets, self._stops(), shape, strict=True):
            positions = positions[..., None] * size + torch.arange(start, stop, device=device)
        return positions

    def _stops(self) -> Iterator[int]:
        return (offset + size for offset, size in zip(self.offsets, self.sizes, strict=True))
