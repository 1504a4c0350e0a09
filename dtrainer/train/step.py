"""One training step: the gradient of the mean loss over all ranks' batches, and the optimizers' update."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dtrainer.batches import copy_containers, first_dimensions
from dtrainer.data.micro_batch import MicroBatch, StepInfo, describe_batch
from dtrainer.data.prefetcher import Prefetcher
from dtrainer.data.sharding import BatchSeeds, EpochShard
from dtrainer.devices import Number, to_number
from dtrainer.distributed import World
from dtrainer.distributed.exact_sums import exact
from dtrainer.errors import UsageError, UsageTypeError, add_note
from dtrainer.metrics.recorder import Recorder
from dtrainer.metrics.timer import StepTimer
from dtrainer.module import LogEntry
from dtrainer.parallel.strategy import StepStats
from dtrainer.seeding import reseed
from dtrainer.state import TrainingState
from dtrainer.train.filler_traces import discarding_metrics
from dtrainer.train.finite import BatchLoss
from dtrainer.train.idle_ranks import Fillers, pad, with_repeats
from dtrainer.train.loss_weights import LossWeights
from dtrainer.train.objective import Objective
from dtrainer.train.optim.schedulers import Schedulers
from dtrainer.train.rows import UNLESS_LOGGED
from dtrainer.train.step_method import StepMethod
from dtrainer.train.update import WeightUpdate


@dataclass(kw_only=True)
class TrainStep:
    """Calling this object makes one step. Call `start_epoch` first."""

    training_step: StepMethod
    objectives: list[Objective]
    """One, unless `training_step` takes `optimizer_idx`. Then there is one for each optimizer."""
    needs_all_ranks: bool
    """The backward pass may run collectives, so no rank may skip it."""
    fillers: list[Fillers]
    """One for each objective, if the strategy needs every rank in every pass."""
    count_micro_batches: Callable[[int], int] | None
    """For such a strategy: gives the number of micro-batches on each rank, from the step's number of batches."""
    full_step_batches: int | None
    """If it is given, the ranks fill up a step that has fewer batches with repeats."""
    after_backward: Callable[[], None] | None
    loss_weights: LossWeights
    update: WeightUpdate
    schedulers: Schedulers
    recorder: Recorder
    timer: StepTimer
    state: TrainingState
    world: World

    def __post_init__(self) -> None:
        self._seeds = BatchSeeds(0, 0)
        self._reruns_batches = len(self.objectives) > 1 or self.objectives[0].needs_closure
        # The next step's totals over all ranks. An ordinary DataLoader's step has them in its `StepInfo` instead.
        self._next_weight: Number = 0.0
        self._next_batches: Number = 0.0

    def __call__(self, prefetcher: Prefetcher) -> StepInfo:
        """Make the prefetcher's next step, and return its `StepInfo` with all fields filled in."""
        step = prefetcher.peek_step()
        assert step is not None
        step.weight = self._next_weight if prefetcher.loads_step_ahead else step.samples
        self.loss_weights.start_step(step.weight, step.batches or self._next_batches)
        micro_batches: Iterable[MicroBatch] = prefetcher.take_step()
        if self.count_micro_batches:
            micro_batches = pad(
                micro_batches, self.count_micro_batches(step.batches or round(float(self._next_batches)))
            )
        if self.full_step_batches and (step.batches or round(float(self._next_batches))) < self.full_step_batches:
            micro_batches = with_repeats(micro_batches, self.world)
        if self._reruns_batches:
            micro_batches = list(micro_batches)

        for objective in self.objectives:
            with objective.others_frozen():
                stats = self._update(objective, micro_batches, prefetcher)
        self.loss_weights.end_step()
        self.schedulers.after_step()

        if step.batches is None:  # A stream, for which only the sums over the ranks tell these two.
            step.batches = round(float(self._next_batches))
            step.ends_epoch = round(float(stats.next_batches)) == 0
        if step.batches < self.world.size:
            self.objectives[0].reducer.after_step_with_idle_ranks()
        self._next_weight, self._next_batches = stats.next_weight, stats.next_batches
        if self.world.is_deterministic and prefetcher.loads_step_ahead:
            self._sum_next_weight_exactly(prefetcher)
        return step

    def _update(self, objective: Objective, micro_batches: Iterable[MicroBatch], prefetcher: Prefetcher) -> StepStats:
        """Compute one objective's gradients, step its optimizers, and return all ranks' statistics."""
        self.update.prepare()
        losses = _Losses([], [], counts_samples=objective.index == 0)
        closure = self._make_closure(objective, micro_batches, losses, prefetcher) if objective.needs_closure else None
        stats = self._accumulate_gradients(objective, micro_batches, losses, prefetcher)
        # Reading `loss_count` waits for the GPU, so only a rank that has no loss of its own does that.
        if losses.returned or float(stats.loss_count) > 0:
            norm = self.update.apply(objective, stats.loss_sum, losses.returned, closure)
            if norm is not None:
                self._record(objective, losses, norm)
                self.schedulers.mark_updated(objective.optimizers)
        return stats

    def _accumulate_gradients(
        self, objective: Objective, micro_batches: Iterable[MicroBatch], losses: _Losses, prefetcher: Prefetcher
    ) -> StepStats:
        """Run the micro-batches' forward and backward passes, fill in `losses`, and return all ranks' statistics."""
        reducer = objective.reducer
        for micro_batch in micro_batches:
            compute_loss = functools.partial(self._compute_loss, micro_batch, objective, losses)
            if self.fillers:
                seed = self._seed_for(micro_batch.batch_idx or 0, objective)
                compute_loss = functools.partial(self.fillers[objective.index].run, compute_loss, micro_batch, seed)
            try:
                loss = reducer.forward(compute_loss, micro_batch.is_last)
                loss_weight = None if loss is None else self.loss_weights.for_batch(micro_batch.weight, loss)
                if loss is not None and micro_batch.weight:
                    losses.total += (value := to_number(loss))
                    losses.returned.append((value, micro_batch.weight, micro_batch.batch_idx, micro_batch.indices))
                self.world.heartbeat("in the backward pass")
                if micro_batch.is_last:
                    next_totals = prefetcher.next_step_totals() if prefetcher.loads_step_ahead else (0.0, 0.0)
                    stats = StepStats(len(losses.returned), losses.total, *next_totals)
                    stats = reducer.backward_and_reduce(loss, loss_weight, stats)
                else:
                    reducer.backward(loss, loss_weight)
                if self.after_backward:
                    self.after_backward()
                if micro_batch.is_last:
                    return stats
            except Exception as error:
                if micro_batch.batch_idx is not None:
                    batch = describe_batch(micro_batch.batch_idx, micro_batch.indices)
                    add_note(error, f"This happened in {batch} of training epoch {self.state.epoch}.")
                raise
            if self.training_step.uses_cuda_graphs:
                self.update.detach_gradients_from_graph()
        raise AssertionError("Every step ends with a micro-batch that has is_last.")

    def _make_closure(
        self, objective: Objective, micro_batches: Iterable[MicroBatch], first: _Losses, prefetcher: Prefetcher
    ) -> Callable[[], Tensor]:
        """Return the argument for the `step` of an optimizer such as LBFGS.

        Its first call finds the gradients there already. Each later one runs the same batches with the same random
        numbers, and logs nothing. All ranks get the same loss, so their optimizers make the same number of calls.
        """
        unused = _copies_of(micro_batches)  # A step may take items out of its batch.
        is_first_call = True

        @torch.enable_grad()
        def closure() -> Tensor:
            nonlocal is_first_call
            losses = first
            if not is_first_call:
                losses = _Losses([], [], counts_samples=False)
                self.recorder.flush()
                with discarding_metrics(self.update.model):
                    self.update.clear_gradients()
                    self._accumulate_gradients(objective, _copies_of(unused), losses, prefetcher)
                    self.update.finish_gradients_again(objective)
            is_first_call = False
            return torch.tensor(self._mean_over_ranks(losses.returned), dtype=torch.float64, device="cpu")

        return closure

    def _mean_over_ranks(self, losses: list[BatchLoss]) -> float:
        """Return the loss whose gradient the step has: a batch without a loss still counts in the total weight."""
        self.world.sync.point("the loss of a closure")
        (total,) = self.world.sync.exact_sums([sum(exact(float(loss) * weight) for loss, weight, _, _ in losses)])
        return float(total) / float(self.loss_weights.step_weight)

    def _compute_loss(self, micro_batch: MicroBatch, objective: Objective, losses: _Losses) -> Tensor | None:
        """Run `training_step`. Return its loss, or None if this micro-batch needs no backward pass."""
        if micro_batch.batch_idx is None:
            return None
        if losses.counts_samples and not micro_batch.is_repeat:
            self.timer.samples += micro_batch.num_samples or max(first_dimensions(micro_batch.batch), default=1)
        self.world.heartbeat("in training_step")
        self.recorder.flush()
        reseed(self._seed_for(micro_batch.batch_idx, objective), self.world.device)
        loss = self.training_step(micro_batch.batch, micro_batch.batch_idx, 0, objective.index, micro_batch)
        losses.logged += self.recorder.after_batch(
            micro_batch.batch_idx, lambda: micro_batch.weight, withhold=objective.loss_name
        )
        # A batch of weight 0 may have a NaN loss, and 0 times NaN is NaN. So its backward pass is skipped if possible.
        needs_backward = micro_batch.weight or self.needs_all_ranks or micro_batch.is_repeat
        return _check_loss(loss) if loss is not None and needs_backward else None

    def _seed_for(self, batch_idx: int, objective: Objective) -> int:
        return self._seeds.for_step_method(batch_idx) + objective.seed_offset

    def _record(self, objective: Objective, losses: _Losses, norm: Number) -> None:
        """Add the losses and the norm to the training row. This follows the update, so a skipped step is left out."""
        if losses.logged:
            self.recorder.record(losses.logged)
        else:
            for loss, weight, _, _ in losses.returned:
                self.recorder.add(objective.loss_name, loss, weight)
        if self.world.is_main:  # All ranks have the same norm.
            self.recorder.add(UNLESS_LOGGED + objective.norm_name, norm)

    def start_epoch(self, prefetcher: Prefetcher, shard: EpochShard) -> bool:
        """Prepare for a new or resumed epoch, and return whether any rank has a batch left in it.

        No earlier step has brought the totals of the first one, so the ranks add them up here.
        """
        self._seeds, step = shard.batch_seeds(), prefetcher.peek_step()
        # Rounded as they would be in `StepStats`, so that a resumed run has the same bits as an uninterrupted one.
        rounded = functools.partial(torch.tensor, dtype=self.objectives[0].reducer.stats_dtype, device="cpu")
        own_totals = rounded(prefetcher.next_step_totals()).tolist()
        totals = self.world.sync.point("the start of an epoch", own_totals, {"data order": step and step.order_digest})
        self._next_weight, self._next_batches = rounded(totals).tolist()
        if self.world.is_deterministic:
            self._sum_next_weight_exactly(prefetcher)
        return bool(self._next_batches)

    def _sum_next_weight_exactly(self, prefetcher: Prefetcher) -> None:
        """The rounding of an ordinary sum of fractional weights depends on which rank has which batch."""
        self.world.sync.point("adding up a step's weights")
        (total,) = self.world.sync.exact_sums([sum(map(exact, prefetcher.next_step_weights()))])
        self._next_weight = float(total)


@dataclass(slots=True)
class _Losses:
    """This rank's losses for one objective in one step."""

    returned: list[BatchLoss]
    logged: list[LogEntry]
    """What `training_step` logged as `train_loss` itself. That replaces the returned losses in the row."""
    counts_samples: bool
    """Whether this is the first time that the step runs its batches."""
    total: Number = 0.0
    """The sum of the returned losses, which is non-finite if any of them is."""


def _copies_of(micro_batches: Iterable[MicroBatch]) -> list[MicroBatch]:
    return [dataclasses.replace(each, batch=copy_containers(each.batch)) for each in micro_batches]


def _check_loss(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor):
        raise UsageTypeError(
            f"training_step returned a {type(loss).__name__}; expected the loss as a scalar tensor, or None. "
            "Return only the loss, and pass other values to self.log."
        )
    if loss.numel() != 1:
        raise UsageError(
            f"training_step returned a loss of shape {tuple(loss.shape)}; expected a scalar. "
            "Reduce it before returning, for example with loss.mean()."
        )
    if loss.is_complex():
        raise UsageTypeError("training_step returned a complex loss; expected a real one, such as loss.abs().")
    if not loss.requires_grad:
        raise UsageError(
            "training_step returned a loss that depends on no trainable parameter. Check for detach, no_grad "
            "and frozen weights. To skip a batch, return None."
        )
    return loss.reshape(()) if loss.ndim else loss
