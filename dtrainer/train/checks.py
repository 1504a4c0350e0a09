"""Checks that the loop makes as it runs, for mistakes that would otherwise give a worse model without an error."""

from __future__ import annotations

import warnings
from collections.abc import Callable

from torch import nn
from torch.optim import Optimizer

from dtrainer.distributed import World
from dtrainer.errors import UsageError, listing
from dtrainer.metrics.rows import Row
from dtrainer.parallel import Strategy
from dtrainer.train.optim.configured import parameters_of

_STEPS_WITHOUT_UPDATE = 50
_SLOW_RATIO, _SLOW_STEPS = 1.1, 100
_MIN_LOST_S = 1.0
"""Over very short steps, rank 0 is slower only because it writes the rows."""


class DriftCheck:
    """Equal gradients keep the ranks equal only if nothing but the optimizers writes to the weights."""

    def __init__(self, strategy: Strategy, world: World) -> None:
        self._strategy, self._world = strategy, world

    def raise_if_ranks_differ(self, step: int) -> None:
        """Every rank must call this. If a parameter differs, all of them raise an error."""
        self._world.heartbeat("comparing the ranks' weights")
        if names := self._strategy.find_differing_weights():
            raise UsageError(
                f"The weights {listing(names, 4)} differ between the ranks at step {step}, and were not saved. "
                "Something changes them on each rank by itself, as nn.Embedding's max_norm does in the forward pass. "
                "Make such a change alike on all ranks, for example in a callback's on_step_end."
            )


class UnoptimizedParameters:
    """Warns of trainable parameters that no optimizer has. They stay as they are, and do not count in clipping.

    The loop calls `check` after its first step and at each training row, since callbacks may unfreeze later.
    """

    def __init__(self, model: nn.Module, optimizers: list[Optimizer], world: World) -> None:
        self._optimizers = optimizers
        self._unreported = dict(model.named_parameters()) if world.is_main else {}

    def check(self) -> None:
        optimized = set(map(id, parameters_of(*self._optimizers)))
        names = [name for name, each in self._unreported.items() if each.requires_grad and id(each) not in optimized]
        if names:
            warnings.warn(
                f"These parameters are trainable but in no optimizer, so they do not train: {listing(names, 4)}. "
                "Give them to an optimizer, which may also have frozen ones, or call requires_grad_(False) on them.",
                stacklevel=2,
            )
        for name in names:
            del self._unreported[name]


class MissingUpdates:
    """Warns once if a new run has made no update by the end of its first epoch, or by step 50.

    A training row has a `grad_norm` only if it covers an update. With `is_due` False, nothing is checked.
    """

    def __init__(self, is_due: bool) -> None:
        self._is_due = is_due

    def after_row(self, row: Row, ends_epoch: bool) -> None:
        self._is_due &= not any(name.startswith("grad_norm") for name in row)
        if self._is_due and (ends_epoch or row["step"] >= _STEPS_WITHOUT_UPDATE):
            self._is_due = False
            warnings.warn(
                f"No weight has been updated by step {row['step']}. training_step has returned None for every batch, "
                "or every update was skipped. Check that it returns the loss.",
                stacklevel=2,
            )


class SlowRanks:
    """Names a rank that has been at least 10% slower than the rest in every training row of 100 steps, once."""

    def __init__(self, world: World, step: int, notice: Callable[[str], None]) -> None:
        self._world, self._notice = world, notice
        self._rank: int | None = None
        self._since_step = self._last_step = step
        self._busy_s = self._lost_s = 0.0
        """Since that step: the other ranks' mean time, and how much longer this one took."""
        self._named: set[int] = set()

    def after_row(self, row: Row) -> None:
        """Every rank must call this."""
        if (ratio := row.get("sys/slowest_rank_ratio")) is None:
            return
        rank = int(row["sys/slowest_rank"]) if ratio >= _SLOW_RATIO else None
        if rank != self._rank:
            self._rank, self._since_step, self._busy_s, self._lost_s = rank, self._last_step, 0.0, 0.0
        self._last_step, size = row["step"], self._world.size
        busy_s = (row["sys/data_s"] + row["sys/compute_s"]) * size / (size - 1 + ratio)
        self._busy_s, self._lost_s = self._busy_s + busy_s, self._lost_s + busy_s * (ratio - 1)
        is_lasting = row["step"] - self._since_step >= _SLOW_STEPS and self._lost_s >= _MIN_LOST_S
        if rank is not None and is_lasting and rank not in self._named:
            self._named.add(rank)
            machine, share = self._world.machine_of(rank), self._lost_s / self._busy_s
            self._notice(
                f"Rank {rank}, on {machine}, has been {share:.0%} slower than the rest since step {self._since_step}. "
                "Check its GPU, its loader and what else runs there."
            )
