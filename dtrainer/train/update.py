"""From a step's reduced gradients to new weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from dtrainer.callbacks.runner import CallbackRunner
from dtrainer.devices import Number
from dtrainer.distributed import World
from dtrainer.hosting import hooks_of
from dtrainer.module import Module
from dtrainer.parallel import Strategy
from dtrainer.parallel.strategy import StepStats
from dtrainer.seeding import derive_seed, reseed
from dtrainer.state import TrainingState
from dtrainer.train.finite import BatchLoss, FiniteCheck
from dtrainer.train.loss_weights import LossWeights
from dtrainer.train.objective import Objective
from dtrainer.train.optim.configured import parameters_of
from dtrainer.train.optim.optimizers import Optimizers
from dtrainer.train.spikes import SpikeCheck


@dataclass(kw_only=True)
class WeightUpdate:
    """The part of a step around the micro-batches: `prepare` comes before them, and `apply` after."""

    model: Module
    optimizers: Optimizers
    strategy: Strategy
    loss_weights: LossWeights
    finite: FiniteCheck
    spikes: SpikeCheck | None
    callbacks: CallbackRunner
    max_norm: float | None
    state: TrainingState
    world: World

    def __post_init__(self) -> None:
        self._parameters = list(self.model.parameters())
        self._complex_parameters = [parameter for parameter in self._parameters if parameter.is_complex()]
        self._first_seed = derive_seed(self.state.seed, "update")

    def prepare(self) -> None:
        self.strategy.give_masters_to_unfrozen()  # After a callback has unfrozen them.
        if not hooks_of(self.model).optimizes_itself:
            self.clear_gradients()
        self.finite.before_forward()

    def clear_gradients(self) -> None:
        """An optimizer may do more in `zero_grad`, and may have got parameters that the model did not have at first."""
        optimized = set(map(id, parameters_of(*self.optimizers.all)))
        for parameter in self._parameters:
            if id(parameter) not in optimized:
                parameter.grad = None
        for optimizer in self.optimizers.all:
            optimizer.zero_grad()

    def apply(
        self, objective: Objective, stats: StepStats, own: list[BatchLoss], closure: Callable[[], Tensor] | None
    ) -> Number | None:
        """Unscale, check and clip the gradients, and step the optimizers.

        Args:
            objective: Its optimizers are stepped.
            stats: From the reducer.
            own: This rank's losses, for an error message.
            closure: For an optimizer that needs one.

        Returns:
            The gradients' norm before clipping, or None if it or the loss was not finite, or there were no gradients.
        """
        self.strategy.give_masters_to_unfrozen()  # After `training_step` has.
        if not (gradients := self._unscaled_gradients(objective)):
            return None
        loss_sum, norm = self.strategy.loss_and_gradient_norm(stats.loss_sum, gradients)
        if self.strategy.is_sharded:
            self.loss_weights.note_overflow_of_any_rank(norm)
        if not self.finite.allows_update(self.state.step + 1, loss_sum, norm, own):
            return None
        is_spike = None
        if self.spikes:
            is_spike = self.spikes.judge(objective.loss_name, loss_sum / stats.loss_count, norm, own)
        self._adjust(objective, gradients, norm)
        del gradients  # A closure makes new ones.
        for optimizer in objective.optimizers:
            self.optimizers.step(optimizer, closure, unless=is_spike)
        self.optimizers.schedulers.mark_updated(objective.optimizers)
        return norm

    def finish_gradients_again(self, objective: Objective) -> None:
        """Inside a closure: treat the new gradients as `apply` treated the first ones. The optimizer checks them."""
        if gradients := self._unscaled_gradients(objective):
            self._adjust(objective, gradients, self.strategy.gradient_norm(gradients))

    def _unscaled_gradients(self, objective: Objective) -> list[Tensor]:
        for parameter in self._complex_parameters:
            if parameter.grad is not None:  # It may be a conjugate view, which cannot be scaled in place.
                parameter.grad = parameter.grad.resolve_conj()
        if gradients := objective.gradients():
            self.world.heartbeat("in the optimizer's update")
            self.loss_weights.unscale(objective.optimizers, gradients)
        return gradients

    def _adjust(self, objective: Objective, gradients: list[Tensor], norm: Number) -> None:
        """Let the callbacks change the gradients, and then clip them."""
        reseed(self._first_seed + self.state.step + 1 + objective.seed_offset, self.world.device)
        self.callbacks.call("on_before_update")
        if self.max_norm:
            if self.callbacks.has("on_before_update"):
                gradients = objective.gradients()
                norm = self.strategy.gradient_norm(gradients)
            self.strategy.clip_gradients(gradients, norm, self.max_norm)
