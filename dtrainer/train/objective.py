"""A loss, and the optimizers that it trains."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from dtrainer.data.micro_batch import MicroBatch
from dtrainer.hosting import hooks_of
from dtrainer.module import Module, needs_closure
from dtrainer.parallel import Strategy
from dtrainer.parallel.strategy import StepStats
from dtrainer.train.optim.configured import parameters_of

_SEEDS_BETWEEN_OBJECTIVES = 0x9E3779B1
_NOTHING_FROZEN = nullcontext()

Train = Callable[[Iterable[MicroBatch]], StepStats]
"""Trains on one step's micro-batches, and returns all ranks' statistics."""


class Objective:
    """Most models have one objective: `training_step`'s loss trains all optimizers.

    If `training_step` takes `optimizer_idx`, as a GAN's does, each optimizer has its own objective. A step then runs
    its micro-batches once for each, with the other optimizers' parameters frozen.

    Args:
        model: The module that is trained.
        optimizers: Those that this loss trains.
        optimizer_idx: The value for `training_step`, or None if that does not take one.
        strategy: Makes the objective's `reducer`.
        batches_per_step: Over all ranks.
    """

    def __init__(
        self,
        model: Module,
        optimizers: list[Optimizer],
        optimizer_idx: int | None,
        strategy: Strategy,
        batches_per_step: int,
    ) -> None:
        self.optimizers, self.index = optimizers, optimizer_idx or 0
        self.loss_name = "train_loss" if optimizer_idx is None else f"train_loss/{optimizer_idx}"
        self.norm_name = self.loss_name.replace("train_loss", "grad_norm")
        self.needs_closure = any(map(needs_closure, optimizers)) and not hooks_of(model).optimizes_itself
        self.seed_offset = self.index * _SEEDS_BETWEEN_OBJECTIVES
        """Added to a batch's or an update's seed, so that each objective draws different random numbers."""
        self._alternates, self._all_parameters = optimizer_idx is not None, list(model.parameters())
        with self.others_frozen():
            self.reducer = strategy.make_reducer(batches_per_step)

    def gradients(self) -> list[Tensor]:
        """Return the gradients that this objective's optimizers would use. A parameter that two share is there once."""
        return [gradient for each in parameters_of(*self.optimizers) if (gradient := each.grad) is not None]

    def others_frozen(self) -> AbstractContextManager[None]:
        """With alternating updates, freeze all parameters but this objective's during the `with` block."""
        return self._freeze_others() if self._alternates else _NOTHING_FROZEN

    @contextmanager
    def _freeze_others(self) -> Iterator[None]:
        own = set(parameters_of(*self.optimizers))
        others = [parameter for parameter in self._all_parameters if parameter.requires_grad and parameter not in own]
        for parameter in others:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            for parameter in others:
                parameter.requires_grad_(True)


@dataclass
class AlternatingSteps:
    """A `Train` that runs the micro-batches once for each objective, with the other objectives' parameters frozen."""

    objectives: list[Objective]
    steps: list[Train]

    def __call__(self, micro_batches: Iterable[MicroBatch]) -> StepStats:
        micro_batches = list(micro_batches)
        for objective, step in zip(self.objectives, self.steps, strict=True):
            with objective.others_frozen():
                stats = step(micro_batches)
        return stats


def make_objectives(
    model: Module, optimizers: list[Optimizer], alternates: bool, strategy: Strategy, batches_per_step: int
) -> list[Objective]:
    if not alternates:
        return [Objective(model, optimizers, None, strategy, batches_per_step)]
    return [Objective(model, [each], index, strategy, batches_per_step) for index, each in enumerate(optimizers)]
