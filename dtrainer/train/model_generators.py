"""Saves the random generators that a model keeps, which the trainer does not seed as it does the global ones."""

from __future__ import annotations

import json
import random
from typing import Any

import numpy as np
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
            if isinstance(value, torch.Generator | np.random.Generator | np.random.RandomState)
            or type(value) is random.Random
        }

    def state_dict(self) -> dict[str, list[dict[str, str]]]:
        return {name: self._world.data.gather_to_main(_get_state(each)) for name, each in self._generators.items()}

    def load_state_dict(self, state: dict[str, list[dict[str, str]]]) -> None:
        """A rank that the run did not have goes on like rank 0 if it was seeded like it, and else from its own seed."""
        rank = self._world.data.rank
        for name, generator in self._generators.items():
            if by_rank := state.get(name):
                own = _get_state(generator)
                is_like_main = self._world.broadcast(own) == own
                saved = by_rank[rank] if rank < len(by_rank) else by_rank[0] if is_like_main else own
                if saved["kind"] == own["kind"]:
                    _set_state(generator, json.loads(saved["state"]))


def _get_state(generator: Any) -> dict[str, str]:
    """A state fits only a generator of the same kind. It is JSON, since NumPy's has arrays and 128-bit integers."""
    state: Any
    if isinstance(generator, torch.Generator):
        kind = f"torch {generator.device.type}"
        state = generator.get_state()
    elif isinstance(generator, random.Random):
        kind = "random"
        state = generator.getstate()
    else:
        is_legacy = isinstance(generator, np.random.RandomState)
        state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
        kind = f"{type(generator).__name__} {state['bit_generator']}"
    return {"kind": kind, "state": json.dumps(state, default=lambda array: array.tolist())}


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))
    elif isinstance(generator, random.Random):
        version, words, next_gaussian = state
        generator.setstate((version, tuple(words), next_gaussian))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state
