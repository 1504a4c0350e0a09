"""The host's part of a training step: seeds, loss weights, heartbeats and logs. `passes.py` has the device's part.

`TrainStep` takes a step's micro-batches, and gives them to an `ObjectiveStep`, which runs their passes and updates the
weights. That is the ordinary case. The others have their own files, and `calls/training.py` chooses among them once:

    idle_ranks.py   a rank that has fewer batches than the others
    closure.py      an optimizer that evaluates the loss several times, such as LBFGS
    objective.py    alternating updates, as in a GAN
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from torch import Tensor

from dtrainer.batches import first_dimensions
from dtrainer.data.micro_batch import MicroBatch, StepInfo, describe_batch
from dtrainer.data.prefetcher import Prefetcher
from dtrainer.data.sharding import EpochShard
from dtrainer.devices import Number, to_number
from dtrainer.distributed import World
from dtrainer.errors import add_note
from dtrainer.hosting import AdapterHooks
from dtrainer.metrics.recorder import Recorder
from dtrainer.metrics.timer import StepTimer
from dtrainer.module import LogEntry
from dtrainer.parallel.strategy import StepStats
from dtrainer.seeding import reseed
from dtrainer.state import TrainingState
from dtrainer.train.finite import BatchLoss
from dtrainer.train.idle_ranks import IdleRanks
from dtrainer.train.loss_weights import LossWeights
from dtrainer.train.objective import Objective, Train
from dtrainer.train.optim.schedulers import Schedulers
from dtrainer.train.passes import PassResult, RunPasses
from dtrainer.train.rows import UNLESS_LOGGED
from dtrainer.train.step_totals import StepTotals
from dtrainer.train.update import WeightUpdate


@dataclass(kw_only=True)
class TrainStep:
    """Calling this object makes one step. Call `start_epoch` first."""

    train: Train
    idle_ranks: IdleRanks
    totals: StepTotals
    loss_weights: LossWeights
    schedulers: Schedulers
    timer: StepTimer

    def start_epoch(self, prefetcher: Prefetcher, shard: EpochShard) -> bool:
        """Prepare for a new or resumed epoch, and return whether any rank has a batch left in it."""
        self._seeds = shard.batch_seeds()
        self.totals.start_epoch(prefetcher)
        return bool(self.totals.batches)

    def __call__(self, prefetcher: Prefetcher) -> StepInfo:
        """Make the prefetcher's next step, and return its `StepInfo` with all fields filled in."""
        step = self.totals.start_step(prefetcher)
        self.loss_weights.start_step(step.weight, self.totals.batches)
        micro_batches = self.idle_ranks.fill(prefetcher.take_step(), self.totals.batches)
        stats = self.train(self._count_and_seed(micro_batches))
        self.loss_weights.end_step()
        self.schedulers.after_step()
        self.totals.end_step(step, stats)
        self.idle_ranks.after_step(step)
        return step

    def _count_and_seed(self, micro_batches: Iterable[MicroBatch]) -> Iterator[MicroBatch]:
        for micro_batch in micro_batches:
            if micro_batch.batch_idx is not None:
                micro_batch.seed = self._seeds.for_step_method(micro_batch.batch_idx)
                if not micro_batch.is_repeat:
                    self.timer.samples += micro_batch.num_samples or max(first_dimensions(micro_batch.batch), default=1)
            yield micro_batch


@dataclass(slots=True)
class Losses:
    """This rank's losses for one objective in one step."""

    returned: list[BatchLoss] = field(default_factory=list)
    logged: list[LogEntry] = field(default_factory=list)
    """What `training_step` logged as `train_loss` itself. That replaces the returned losses in the row."""
    total: Number = 0.0
    """The sum of the returned losses, which is non-finite if any of them is."""


@dataclass(kw_only=True)
class ObjectiveStep:
    """Computes the gradient of one objective's mean loss over all ranks' batches, and steps its optimizers."""

    objective: Objective
    passes: RunPasses
    idle_ranks: IdleRanks
    totals: StepTotals
    loss_weights: LossWeights
    update: WeightUpdate
    hooks: AdapterHooks
    recorder: Recorder
    state: TrainingState
    world: World

    def __call__(self, micro_batches: Iterable[MicroBatch]) -> StepStats:
        self.update.prepare()
        losses = Losses()
        stats = self.accumulate_gradients(micro_batches, losses, self.recorder)
        self.update_weights(losses, stats, closure=None)
        return stats

    def accumulate_gradients(
        self, micro_batches: Iterable[MicroBatch], losses: Losses, recorder: Recorder | None
    ) -> StepStats:
        """Run the passes, fill in `losses`, and return all ranks' statistics. Without `recorder`, logs are dropped."""
        for micro_batch in micro_batches:
            try:
                result = self._run_passes(micro_batch, losses)
                self._keep(result, micro_batch, losses, recorder)
                if micro_batch.is_last:
                    stats = self.objective.reducer.finish_step(self._own_stats(losses))
                self.hooks.after_backward()
            except Exception as error:
                self._name_batch(error, micro_batch)
                if "backward through the graph a second time" in str(error) and not self.hooks.optimizes_itself:
                    add_note(error, "The trainer calls backward on the returned loss, so training_step must not.")
                raise
        return stats

    def update_weights(self, losses: Losses, stats: StepStats, closure: Callable[[], Tensor] | None) -> None:
        # Reading `loss_count` waits for the GPU, so only a rank that has no loss of its own does that.
        if losses.returned or float(stats.loss_count) > 0:
            norm = self.update.apply(self.objective, stats, losses.returned, closure)
            if norm is not None:
                self._record_update(losses, norm)

    def _run_passes(self, micro_batch: MicroBatch, losses: Losses) -> PassResult:
        reducer = self.objective.reducer
        self.world.heartbeat("in training_step or its backward pass")
        self.recorder.flush()
        reducer.start_pass(micro_batch.is_last)
        if micro_batch.is_last:
            reducer.before_last_pass(self._own_stats(losses), counts_loss=bool(micro_batch.weight))
        needs_backward = self.idle_ranks.needs_backward(micro_batch)
        loss_weight = self.loss_weights.for_batch(micro_batch.weight) if needs_backward else None
        reseed(micro_batch.seed + self.objective.seed_offset, self.world.device)
        return self.passes(micro_batch, loss_weight)

    def _keep(self, result: PassResult, micro_batch: MicroBatch, losses: Losses, recorder: Recorder | None) -> None:
        """Record what a micro-batch logged. Its loss waits in `losses`, so that a skipped update is left out."""
        if micro_batch.batch_idx is None:
            return
        if result.loss is not None and micro_batch.weight:
            value = to_number(result.loss)
            losses.total += value
            losses.returned.append(BatchLoss(value, micro_batch.weight, micro_batch.batch_idx, micro_batch.indices))
        if recorder and result.logged:
            others = [entry for entry in result.logged if entry.name != self.objective.loss_name]
            losses.logged += [
                entry._replace(weight=micro_batch.weight) if entry.weight is None else entry
                for entry in result.logged
                if entry.name == self.objective.loss_name
            ]
            recorder.record(others, lambda: micro_batch.weight, micro_batch.batch_idx)

    def _own_stats(self, losses: Losses) -> StepStats:
        return StepStats(len(losses.returned), losses.total, *self.totals.own_share_of_next_step())

    def _record_update(self, losses: Losses, norm: Number) -> None:
        if losses.logged:
            self.recorder.record(losses.logged)
        else:
            for loss in losses.returned:
                self.recorder.add(self.objective.loss_name, loss.value, loss.weight)
        if self.world.is_main:  # All ranks have the same norm.
            self.recorder.add(UNLESS_LOGGED + self.objective.norm_name, norm)

    def _name_batch(self, error: Exception, micro_batch: MicroBatch) -> None:
        if micro_batch.batch_idx is not None:
            batch = describe_batch(micro_batch.batch_idx, micro_batch.indices)
            add_note(error, f"This happened in {batch} of training epoch {self.state.epoch}.")
