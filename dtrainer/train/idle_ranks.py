"""What a rank does when it has fewer batches in a step than the others, as at the end of an epoch.

- With `needs_all_ranks` or SyncBatchNorm, that never happens, since `TrainingData` drops the uneven batches.
- Every rank must run Lightning's batch hooks. So it repeats a batch, with the weight 0 (`_with_repeats`).
- If every backward pass has collectives, it gets empty micro-batches until it has as many as the others (`_padded`).
- Otherwise, as with DDP, it runs the batches that it has, or else one empty micro-batch in which it only reduces.

Under FSDP, a pass that would not run the model, as for an empty micro-batch, runs a filler batch instead (`Fillers`).
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtrainer.batches import copy_containers, move
from dtrainer.data.micro_batch import MicroBatch, StepInfo
from dtrainer.devices import Number
from dtrainer.distributed import World
from dtrainer.graphs.step_graphs import StepGraphs
from dtrainer.hosting import hooks_of
from dtrainer.module import Module
from dtrainer.parallel.strategy import GradientReducer, LockstepReducer, Strategy
from dtrainer.seeding import reseed
from dtrainer.train.data import TrainingData
from dtrainer.train.filler_traces import leaving_no_trace
from dtrainer.train.objective import Objective
from dtrainer.train.passes import ComputeLoss, TrainingStepCall
from dtrainer.train.step_method import StepMethod


class IdleRanks:
    """Chooses one of those four for the run.

    Attributes:
        fill: Gets this rank's micro-batches of a step, and the step's number of batches. Returns those to run.
    """

    fill: Callable[[Iterable[MicroBatch], Number], Iterable[MicroBatch]]

    def __init__(
        self, model: Module, data: TrainingData, strategy: Strategy, reducer: GradientReducer, world: World
    ) -> None:
        self._model = model
        self._reducer = reducer
        self._world = world
        self._needs_all_ranks = data.needs_all_ranks
        if data.needs_all_ranks:
            self.fill = _unchanged
        elif hooks_of(model).repeats_batches and world.data.size > 1:
            self.fill = functools.partial(_with_repeats, data, world)
        elif strategy.reduces_every_micro_batch:
            self.fill = functools.partial(_padded, data)
        else:
            self.fill = _unchanged

    def compute_loss(self, training_step: StepMethod, objective: Objective, graphs: StepGraphs | None) -> ComputeLoss:
        """Return what calls `training_step` for this objective, with fillers if the strategy needs them."""
        reducer = objective.reducer
        if isinstance(reducer, LockstepReducer) and reducer.has_blocks and self._world.data.size > 1:
            return Fillers(self._model, training_step, objective, reducer, self._world)
        return TrainingStepCall(training_step, objective.index, graphs)

    def needs_backward(self, micro_batch: MicroBatch) -> bool:
        """A batch of weight 0 may have a NaN loss. So its backward pass is skipped, unless other ranks wait for it."""
        return bool(micro_batch.weight) or self._needs_all_ranks or micro_batch.is_repeat

    def after_step(self, step: StepInfo) -> None:
        if (step.batches or 0) < self._world.data.size:
            self._reducer.after_step_with_idle_ranks()


def _unchanged(micro_batches: Iterable[MicroBatch], step_batches: Number) -> Iterable[MicroBatch]:
    return micro_batches


def _padded(data: TrainingData, micro_batches: Iterable[MicroBatch], step_batches: Number) -> Iterator[MicroBatch]:
    """Yield a step's micro-batches, and then empty ones until there have been as many as on any rank."""
    count = data.most_micro_batches(round(float(step_batches)))
    for number, micro_batch in enumerate(micro_batches, 1):
        if micro_batch.is_last and number < count:
            yield dataclasses.replace(micro_batch, is_last=False)
            yield from (MicroBatch(micro_batch.step, is_last=later == count) for later in range(number + 1, count + 1))
        else:
            yield micro_batch


def _with_repeats(
    data: TrainingData, world: World, micro_batches: Iterable[MicroBatch], step_batches: Number
) -> Iterable[MicroBatch]:
    """Return this rank's batches of a step, followed by repeats until it has as many as any other rank.

    A repeat has the weight 0, so it adds nothing to the gradients. A rank that has no batch repeats another rank's.
    """
    if round(float(step_batches)) >= data.batches_per_step and data.batches_per_step % world.data.size == 0:
        return micro_batches
    given = list(micro_batches)
    own = [each for each in given if each.batch_idx is not None]
    (idle_ranks,) = world.data.sums("a short step", [not own])
    most, giver = map(int, world.sync.maxima([len(own), world.data.rank if own else -1]))
    first = (own[0].batch, own[0].batch_idx) if own else None
    if idle_ranks:
        offered = world.gather(move(first, torch.device("cpu")) if world.data.rank == giver else None)
        first = first or move(offered[giver], world.device)
    batch, first_idx = first[0], first[1] // world.data.size * world.data.size + world.data.rank  # type: ignore[index, operator]
    repeats = [
        MicroBatch(given[0].step, False, first_idx + number * world.data.size, copy_containers(batch), is_repeat=True)
        for number in range(len(own), most)
    ]
    return [dataclasses.replace(each, is_last=number == most) for number, each in enumerate(own + repeats, 1)]


class Filler(NamedTuple):
    """A batch for which `training_step` ran the model, with what it takes to repeat that."""

    batch: Any
    batch_idx: int
    seed: int


class Fillers:
    """Repeats an earlier batch on a rank that has none, or whose `training_step` returns None without using the model.

    A filler adds nothing to the gradients, and leaves no trace in the module. Each rank repeats the last batch that it
    ran itself. Until all ranks have one, each forward pass has a sync point, at which one hands its batch over:

        rank 0: `training_step` reaches its first block, offers its batch, and then runs the block
        rank 1: has no batch, or gets None from `training_step`; takes rank 0's batch, and runs that
    """

    def __init__(
        self, model: Module, training_step: StepMethod, objective: Objective, reducer: LockstepReducer, world: World
    ) -> None:
        self._model = model
        self._training_step = training_step
        self._objective = objective
        self._reducer = reducer
        self._world = world
        self._compute_loss = TrainingStepCall(training_step, objective.index)
        self._filler: Filler | None = None

    def __call__(self, micro_batch: MicroBatch, needs_loss: bool) -> Tensor | None:
        """Return the micro-batch's loss. If it has none and ran no block, run a filler too."""
        own = None
        if micro_batch.batch_idx is not None:  # A copy, since `training_step` may take items out of a dict.
            own = Filler(copy_containers(micro_batch.batch), micro_batch.batch_idx, micro_batch.seed)
        with self._sharing_first_filler(own):
            loss = self._compute_loss(micro_batch, needs_loss)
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
        (offers,) = world.data.sums("the first block of a step", [offered is not None])
        if 0 < offers < world.data.size:
            (giver,) = world.sync.maxima([-1 if offered is None else world.data.rank])
            given = move(offered, torch.device("cpu")) if world.data.rank == giver else None
            self._filler = move(world.gather(given)[int(giver)], world.device)

    def _run_filler(self, filler: Filler) -> None:
        model, world = self._model, self._world
        world.heartbeat("in training_step, with a filler batch")
        reseed(filler.seed + self._objective.seed_offset, world.device)
        with leaving_no_trace(model):
            loss = self._training_step(copy_containers(filler.batch), filler.batch_idx, 0, self._objective.index)
        if isinstance(loss, Tensor) and loss.requires_grad:
            self._reducer.follow_filler(loss)
