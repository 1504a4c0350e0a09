"""The strategy for `deterministic=True`: data parallelism whose gradients have the same bits on any number of ranks."""

from __future__ import annotations

import math
from typing import Any

from dtrainer.distributed import World
from dtrainer.module import Module
from dtrainer.parallel.broadcasts import StepBroadcast
from dtrainer.parallel.ddp import BUFFERS_OPTION, DDPStrategy
from dtrainer.parallel.deterministic_reducer import DeterministicReducer
from dtrainer.parallel.strategy import GradientReducer

_DEFAULT_BUCKET_MIB = 25


class DeterministicStrategy(DDPStrategy):
    """Differs from DDP only in its reducer. Of DDP's options, it uses `broadcast_buffers` and `bucket_cap_mb`."""

    reduces_every_micro_batch = True

    def __init__(self, model: Module, world: World, options: dict[str, Any]) -> None:
        super().__init__(model, world, options)
        self.gradient_divisor = 1

    def make_reducer(self, batches_per_step: int) -> GradientReducer:
        reducer = DeterministicReducer(
            self._model,
            self._world,
            StepBroadcast(self._model, self._world, self._options[BUFFERS_OPTION]),
            max_bucket_bytes=math.ceil(2**20 * (self._options["bucket_cap_mb"] or _DEFAULT_BUCKET_MIB)),
            overlaps=not self.training_needs_all_ranks,
        )
        self._reducers.append(reducer)
        return reducer
