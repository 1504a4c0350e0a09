"""A step for an optimizer that computes the loss and the gradients several times, such as LBFGS."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from dtrainer.batches import copy_containers
from dtrainer.config import TrainerConfig
from dtrainer.data.micro_batch import MicroBatch
from dtrainer.distributed.exact_sums import exact
from dtrainer.errors import UsageError
from dtrainer.module import needs_closure
from dtrainer.parallel.strategy import StepStats, Strategy
from dtrainer.train.filler_traces import discarding_metrics
from dtrainer.train.objective import Objective
from dtrainer.train.step import Losses, ObjectiveStep


@dataclass
class ClosureStep:
    """Wraps an ordinary step, and gives its optimizer a closure.

    The closure's first call finds the gradients there already. Each later one runs the same batches with the same
    random numbers, and logs nothing. All ranks get the same loss, so their optimizers make the same number of calls.
    """

    step: ObjectiveStep

    def __call__(self, micro_batches: Iterable[MicroBatch]) -> StepStats:
        micro_batches = list(micro_batches)
        unused = _copies_of(micro_batches)  # A step may take items out of its batch.
        self.step.update.prepare()
        first_losses = Losses()
        stats = self.step.accumulate_gradients(micro_batches, first_losses, self.step.recorder)
        waiting = [first_losses]

        def closure() -> Tensor:
            losses = waiting.pop() if waiting else self._run_again(_copies_of(unused))
            return self._mean_over_ranks(losses)

        self.step.update_weights(first_losses, stats, closure)
        return stats

    @torch.enable_grad()
    def _run_again(self, micro_batches: list[MicroBatch]) -> Losses:
        update = self.step.update
        losses = Losses()
        self.step.recorder.flush()
        with discarding_metrics(update.model):
            update.clear_gradients()
            self.step.accumulate_gradients(micro_batches, losses, recorder=None)
            update.finish_gradients_again(self.step.objective)
        return losses

    def _mean_over_ranks(self, losses: Losses) -> Tensor:
        """Return the loss whose gradient the step has: a batch without a loss still counts in the total weight."""
        world = self.step.world
        world.sync.point("the loss of a closure")
        (total,) = world.data.exact_sums([sum(exact(float(loss.value) * loss.weight) for loss in losses.returned)])
        mean = float(total) / float(self.step.loss_weights.step_weight)
        return torch.tensor(mean, dtype=torch.float64, device="cpu")


def check_closures(objectives: list[Objective], config: TrainerConfig, strategy: Strategy) -> None:
    """Refuse what cannot work with an optimizer that computes the step's loss and gradients several times."""
    for objective in (each for each in objectives if each.needs_closure):
        name = next(type(each).__name__ for each in objective.optimizers if needs_closure(each))
        if len(objective.optimizers) > 1:
            problem = "it would overwrite the gradients of the other optimizers. Let training_step take optimizer_idx"
        elif config.precision == "fp16":
            problem = 'fp16 cannot skip part of an update after an overflow. Use precision="bf16" or "fp32"'
        elif strategy.is_sharded:
            problem = "that does not work with dt.FSDP. Use dt.DDP"
        else:
            continue
        raise UsageError(f"{name} needs a closure, and {problem}, or use another optimizer.")


def _copies_of(micro_batches: Iterable[MicroBatch]) -> list[MicroBatch]:
    return [dataclasses.replace(each, batch=copy_containers(each.batch)) for each in micro_batches]
