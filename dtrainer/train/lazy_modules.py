"""Gives lazy modules their weights, by running a step method on the loader's first batch.

Every rank runs the same batch with the same seed, so the weights do not depend on the number of ranks.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from dtrainer import deferred
from dtrainer.batches import copy_containers, move
from dtrainer.config import TrainerConfig
from dtrainer.data.sharding import EpochShard
from dtrainer.data.source import BatchSource
from dtrainer.distributed import World
from dtrainer.errors import add_note
from dtrainer.module import Module
from dtrainer.seeding import derive_seed, reseed
from dtrainer.train.filler_traces import leaving_no_trace
from dtrainer.train.step_method import StepMethod


def initialize(
    model: Module, name: str, source: BatchSource, shard: EpochShard, config: TrainerConfig, world: World
) -> None:
    """Run the step method `name` if the model has lazy modules. `prepare_model` refuses any that are left."""
    if not count_lazy(model) or not source.can_start_again:
        return
    world.heartbeat("initialising lazy modules")
    with closing(source.micro_batches(shard)) as micro_batches:
        first = next(micro_batches, None)
    batch = world.broadcast(first and move(first.batch, torch.device("cpu")))
    if batch is None:
        return
    deferred.materialize(model)
    model.to(world.device)
    method = StepMethod(model, name, dataclasses.replace(config, compile=False, compiler=None), world.device)
    reseed(derive_seed(shard.seed, "lazy modules"), world.device)
    # With alternating updates, each optimizer's loss may use other modules.
    for optimizer_idx in itertools.count():
        before = count_lazy(model)
        try:
            with _keeping_first_buffers(model), leaving_no_trace(model):
                method(move(copy_containers(batch), world.device), 0, 0, optimizer_idx)
        except Exception as error:
            add_note(error, f"The trainer was calling {name} on the first batch, to initialise the lazy modules.")
            raise
        if count_lazy(model) in (0, before) or "optimizer_idx" not in method.keywords:
            return


def count_lazy(model: nn.Module) -> int:
    return sum(map(is_lazy, itertools.chain(model.parameters(), model.buffers())))


@contextmanager
def _keeping_first_buffers(model: nn.Module) -> Iterator[None]:
    """Undo a forward pass's changes to the buffers that it initialises, such as a `LazyBatchNorm1d`'s statistics."""
    first_values: dict[Tensor, Tensor] = {}

    def remember(module: nn.Module, _: Any) -> None:  # It runs after the module's own hook, which initialises it.
        for buffer in module.buffers(recurse=False):
            first_values.setdefault(buffer, buffer.clone())

    with ExitStack() as hooks:
        for module in model.modules():
            if any(map(is_lazy, module.buffers(recurse=False))):
                hooks.enter_context(module.register_forward_pre_hook(remember))
        yield
    for buffer, values in first_values.items():
        buffer.detach().copy_(values)
