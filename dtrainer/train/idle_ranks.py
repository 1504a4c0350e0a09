"""What a rank runs when it has fewer batches in a step than the others."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtrainer.batches import copy_containers, move
from dtrainer.data.micro_batch import MicroBatch
from dtrainer.distributed import World
from dtrainer.module import Module
from dtrainer.parallel.strategy import LockstepReducer
from dtrainer.seeding import reseed
from dtrainer.train.filler_traces import leaving_no_trace
from dtrainer.train.objective import Objective
from dtrainer.train.step_method import StepMethod


class Filler(NamedTuple):
    """A batch for which `training_step` ran the model, with what it takes to repeat that."""

    batch: Any
    batch_idx: int
    seed: int


def pad(micro_batches: Iterable[MicroBatch], count: int) -> Iterator[MicroBatch]:
    """Yield a step's micro-batches, and then empty ones until there have been `count`."""
    for number, micro_batch in enumerate(micro_batches, 1):
        if micro_batch.is_last and number < count:
            yield dataclasses.replace(micro_batch, is_last=False)
            yield from (MicroBatch(micro_batch.step, is_last=later == count) for later in range(number + 1, count + 1))
        else:
            yield micro_batch


def make_fillers(model: Module, training_step: StepMethod, objectives: list[Objective], world: World) -> list[Fillers]:
    """Return a `Fillers` for each objective, or none if a rank without a batch need not run the model."""
    return [
        Fillers(model, training_step, each.index, each.reducer, world)
        for each in objectives
        if isinstance(each.reducer, LockstepReducer) and each.reducer.has_blocks and world.size > 1
    ]


class Fillers:
    """Repeats an earlier batch on a rank that has none, or whose `training_step` returns None without using the model.

    A filler adds nothing to the gradients, and leaves no trace in the module. Each rank repeats the last batch that it
    ran itself. Until all ranks have one, each forward pass has a sync point, at which one hands its batch over:

        rank 0: `training_step` reaches its first block, offers its batch, and then runs the block
        rank 1: has no batch, or gets None from `training_step`; takes rank 0's batch, and runs that
    """

    def __init__(
        self, model: Module, training_step: StepMethod, optimizer_idx: int, reducer: LockstepReducer, world: World
    ) -> None:
        self._model, self._training_step, self._optimizer_idx = model, training_step, optimizer_idx
        self._reducer, self._world = reducer, world
        self._filler: Filler | None = None

    def run(self, compute_loss: Callable[[], Tensor | None], micro_batch: MicroBatch, seed: int) -> Tensor | None:
        """Return the result of `compute_loss`. If that has no loss and ran no block, run a filler too."""
        own = None
        if micro_batch.batch_idx is not None:  # A copy, since `training_step` may take items out of a dict.
            own = Filler(copy_containers(micro_batch.batch), micro_batch.batch_idx, seed)
        with self._sharing_first_filler(own):
            loss = compute_loss()
        if self._reducer.has_run_block:
            self._filler = own
        elif loss is None and self._filler is not None:
            self._run_filler(self._filler)
        return loss

    @contextmanager
    def _sharing_first_filler(self, own: Filler | None) -> Iterator[None]:
        if self._filler is not None:
            yield
            return

        def offer() -> None:
            self._reducer.call_before_blocks(None)
            self._share(own)

        self._reducer.call_before_blocks(offer)
        try:
            yield
        finally:
            self._reducer.call_before_blocks(None)
        if not self._reducer.has_run_block:
            self._share(None)

    def _share(self, offered: Filler | None) -> None:
        world = self._world
        (offers,) = world.sync.point("the first block of a step", [offered is not None])
        if 0 < offers < world.size:
            (giver,) = world.sync.maxima([-1 if offered is None else world.rank])
            given = move(offered, torch.device("cpu")) if world.rank == giver else None
            self._filler = move(world.gather(given)[int(giver)], world.device)

    def _run_filler(self, filler: Filler) -> None:
        model, world = self._model, self._world
        world.heartbeat("in training_step, with a filler batch")
        reseed(filler.seed, world.device)
        with leaving_no_trace(model):
            loss = self._training_step(copy_containers(filler.batch), filler.batch_idx, 0, self._optimizer_idx)
        if isinstance(loss, Tensor) and loss.requires_grad:
            self._reducer.follow_filler(loss)


def with_repeats(micro_batches: Iterable[MicroBatch], world: World) -> list[MicroBatch]:
    """Return this rank's batches of a step, followed by repeats until it has as many as any other rank.

    A repeat has the weight 0, so it adds nothing to the gradients. A rank that has no batch repeats another rank's.
    """
    given = list(micro_batches)
    own = [each for each in given if each.batch_idx is not None]
    (idle_ranks,) = world.sync.point("a short step", [not own])
    most, giver = map(int, world.sync.maxima([len(own), world.rank if own else -1]))
    first = (own[0].batch, own[0].batch_idx) if own else None
    if idle_ranks:
        offered = world.gather(move(first, torch.device("cpu")) if world.rank == giver else None)
        first = first or move(offered[giver], world.device)
    batch, first_idx = first[0], first[1] // world.size * world.size + world.rank  # type: ignore[index, operator]
    repeats = [
        MicroBatch(given[0].step, False, first_idx + number * world.size, copy_containers(batch), is_repeat=True)
        for number in range(len(own), most)
    ]
    return [dataclasses.replace(each, is_last=number == most) for number, each in enumerate(own + repeats, 1)]
