"""Checks that the loop makes as it runs, for mistakes that would otherwise give a worse model without an error."""

from __future__ import annotations

import warnings

from torch import nn
from torch.optim import Optimizer

from dtrainer.distributed import World
from dtrainer.errors import UsageError, listing
from dtrainer.parallel import Strategy
from dtrainer.train.optim.configured import parameters_of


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
