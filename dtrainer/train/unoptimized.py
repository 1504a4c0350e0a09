"""Warns of trainable parameters that no optimizer updates."""

from __future__ import annotations

import warnings

from torch import nn
from torch.optim import Optimizer

from dtrainer.distributed import World
from dtrainer.errors import listing
from dtrainer.train.optimizer_config import parameters_of


class UnoptimizedParameters:
    """The loop calls `check` after its first step and at each training row, since callbacks may unfreeze later."""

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
