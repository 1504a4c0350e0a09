"""Saves the `torch.Generator`s that a model keeps, which the trainer does not seed as it does the global ones."""

from __future__ import annotations

import torch
from torch import nn

from dtrainer import _compat
from dtrainer.distributed import World


class ModelGenerators:
    """The generators that are attributes of the model's modules when `fit` starts. Each rank has its own states."""

    def __init__(self, model: nn.Module, world: World) -> None:
        self._world = world
        self._generators = {
            _compat.uncompiled_name(f"{path}.{name}".lstrip(".")): value
            for path, module in model.named_modules()
            for name, value in vars(module).items()
            if isinstance(value, torch.Generator)
        }

    def state_dict(self) -> dict[str, list[list[int]]]:
        return {name: self._world.gather_to_main(each.get_state().tolist()) for name, each in self._generators.items()}

    def load_state_dict(self, state: dict[str, list[list[int]]]) -> None:
        """A rank that the run did not have, or a generator on another kind of device, starts from its own seed."""
        rank = self._world.rank
        for name, generator in self._generators.items():
            by_rank = state.get(name, [])
            if rank < len(by_rank) and len(by_rank[rank]) == len(generator.get_state()):
                generator.set_state(torch.tensor(by_rank[rank], dtype=torch.uint8, device="cpu"))
