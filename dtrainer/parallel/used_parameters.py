"""Finds the parameters for which no rank has a gradient. With zeros instead, an optimizer would decay them."""

from __future__ import annotations

from collections.abc import Sequence

from dtrainer.distributed import World


class UsedParameters:
    """Keeps the maximum over the ranks of one small number for each parameter, which is 0 if a rank has not used it.

    Most steps use the same parameters as the last one. Two numbers in the step's sync point show whether that is so,
    and only otherwise does a further all-reduce follow.
    """

    def __init__(self, expected: Sequence[int], world: World) -> None:
        self.on_any_rank, self._world = list(expected), world
        self._own: list[int] = []

    def compare(self, own: Sequence[int]) -> list[float]:
        """Take this rank's numbers. Add the result up at a sync point, and pass the sums to `update` right after."""
        self._own = list(own)
        uses_more = any(now > before for now, before in zip(own, self.on_any_rank, strict=True))
        return [self._own == self.on_any_rank, uses_more]

    def update(self, ranks_with_same: float, ranks_with_more: float) -> None:
        if ranks_with_more or not ranks_with_same:
            self.on_any_rank = [int(maximum) for maximum in self._world.sync.maxima(self._own)]
