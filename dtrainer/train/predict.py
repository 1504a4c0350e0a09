"""`predict`: each batch's output, brought to rank 0 in the loader's order."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from dtrainer.batches import copy_to_cpu
from dtrainer.callbacks.runner import CallbackRunner
from dtrainer.data.sharding import EpochShard
from dtrainer.data.source import BatchSource
from dtrainer.distributed import World
from dtrainer.hosting import hooks_of
from dtrainer.loggers.progress import Progress
from dtrainer.metrics.recorder import discarding_logs
from dtrainer.module import Module
from dtrainer.parallel import Strategy
from dtrainer.train.evaluation_pass import EvaluationPass, evaluation_mode, in_loader_order, total_batches
from dtrainer.train.step_method import StepMethod

_BATCHES_PER_GATHER = 16
"""On each rank. This bounds how many outputs are in memory at a time."""


@dataclass(kw_only=True)
class Prediction:
    """Runs `predict_step` over some loaders."""

    sources: list[BatchSource]
    model: Module
    predict_step: StepMethod
    strategy: Strategy
    callbacks: CallbackRunner
    progress: Progress
    seed: int
    limit: int | float | None
    """Use only this number or fraction of each loader's batches."""
    world: World

    def run(self, on_output: Callable[[Any, int], None]) -> None:
        """On rank 0, call `on_output` with each batch's output and the index of its loader."""
        world = self.world
        limits = [source.resolve_limit("limit_predict_batches", self.limit) for source in self.sources]
        shards = [EpochShard.for_evaluation(self.seed, world.data.rank, world.data.size, limit) for limit in limits]
        total = total_batches(self.sources, shards)
        with (
            evaluation_mode(self.strategy, self.callbacks),
            self.progress.evaluation("Predict", total, leave=True) as progress,
        ):
            hooks_of(self.model).before_evaluation()
            for index, (source, shard) in enumerate(zip(self.sources, shards, strict=True)):
                one_pass = EvaluationPass(self.model, self.predict_step, source, shard, index, self.strategy, world)
                with closing(one_pass.outputs()) as own_outputs:
                    for output in self._gather_in_order(own_outputs):
                        world.heartbeat("delivering a prediction")
                        on_output(output, index)
                        progress.advance_to(progress.batches + 1)
                one_pass.finish()
            hooks_of(self.model).after_evaluation()

    def _gather_in_order(self, own_outputs: Iterator[tuple[Any, Any]]) -> Iterator[Any]:
        """Yield all ranks' outputs on rank 0, and nothing on the other ranks."""
        while True:
            with discarding_logs(self.model):
                chunk = itertools.islice(own_outputs, _BATCHES_PER_GATHER)
                own = [(micro_batch.batch_idx, copy_to_cpu(output)) for micro_batch, output in chunk]
            (total,) = self.world.data.sums("gathering predictions", [len(own)])
            if not total:
                return
            yield from in_loader_order(self.world.data.gather_to_main(own))
