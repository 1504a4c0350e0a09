"""The total weight and the number of a step's batches, over all ranks, which must be known before its first pass.

An ordinary `DataLoader`'s indices tell them. For other data, each rank loads one step ahead, and its share of the next
step's totals travels with this step's gradients, in `StepStats`.
"""

from __future__ import annotations

import functools

import torch

from dtrainer.data.micro_batch import StepInfo
from dtrainer.data.prefetcher import Prefetcher
from dtrainer.devices import Number
from dtrainer.distributed import World
from dtrainer.distributed.exact_sums import exact
from dtrainer.parallel.strategy import StepStats


class StepTotals:
    """Call `start_epoch`, and then `start_step` and `end_step` around each step.

    Args:
        stats_dtype: The precision in which the reducer adds up `StepStats`.
        world: Every rank must call each method.

    Attributes:
        batches: The number of batches in the step that has started, or that starts next. It may be on the GPU.
    """

    def __init__(self, stats_dtype: torch.dtype, world: World) -> None:
        self.batches: Number = 0.0
        self._weight: Number = 0.0
        self._stats_dtype = stats_dtype
        self._world = world
        self._prefetcher: Prefetcher | None = None
        """Only during a step, and only if it loads a step ahead."""

    def start_epoch(self, prefetcher: Prefetcher) -> None:
        """No earlier step has brought the totals of the first one, so the ranks add them up here."""
        step = prefetcher.peek_step()
        # Rounded as they would be in `StepStats`, so that a resumed run has the same bits as an uninterrupted one.
        rounded = functools.partial(torch.tensor, dtype=self._stats_dtype, device="cpu")
        own_totals = rounded(prefetcher.next_step_totals()).tolist()
        totals = self._world.data.sums("the start of an epoch", own_totals, {"data order": step and step.order_digest})
        self._weight, self.batches = rounded(totals).tolist()
        if self._world.is_deterministic:
            self._sum_weight_exactly(prefetcher)

    def start_step(self, prefetcher: Prefetcher) -> StepInfo:
        """Return the prefetcher's next step, with its `weight` filled in."""
        step = prefetcher.peek_step()
        assert step is not None
        self._prefetcher = prefetcher if prefetcher.loads_step_ahead else None
        step.weight = self._weight if self._prefetcher else step.samples
        self.batches = step.batches or self.batches
        return step

    def own_share_of_next_step(self) -> tuple[float, float]:
        """Once the step's last micro-batch is taken: return this rank's `next_weight` and `next_batches`."""
        return self._prefetcher.next_step_totals() if self._prefetcher else (0.0, 0.0)

    def end_step(self, step: StepInfo, stats: StepStats) -> None:
        """Fill in the rest of `step`, and keep the next step's totals."""
        if step.batches is None:  # A stream, for which only the sums over the ranks tell these two.
            step.batches = round(float(self.batches))
            step.ends_epoch = round(float(stats.next_batches)) == 0
        self._weight = stats.next_weight
        self.batches = stats.next_batches
        if self._prefetcher and self._world.is_deterministic:
            self._sum_weight_exactly(self._prefetcher)
        self._prefetcher = None

    def _sum_weight_exactly(self, prefetcher: Prefetcher) -> None:
        """The rounding of an ordinary sum of fractional weights depends on which rank has which batch."""
        self._world.sync.point("adding up a step's weights")
        (total,) = self._world.data.exact_sums([sum(map(exact, prefetcher.next_step_weights()))])
        self._weight = float(total)
