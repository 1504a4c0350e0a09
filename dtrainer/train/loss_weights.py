"""How much each micro-batch's loss counts in its step.

A step's gradient is that of the weighted mean of its batches' losses, over all ranks. In fp32:

    loss weight = the batch's batch_weight / the step's total batch_weight * the strategy's gradient_divisor

The last factor cancels DDP's averaging over the ranks. In mixed precision it is the step's number of batches instead,
times fp16's loss scale, and `unscale` corrects for that. The loss weight is passed to `backward` as the loss's
gradient, which is cheaper than multiplying the loss.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dtrainer import shards
from dtrainer.devices import Number
from dtrainer.train.optim.configured import parameters_of

_TINY = 1e-30


class LossWeights:
    """Call `start_step`, then `for_batch` for each loss, `unscale` before each update, and `end_step`.

    Args:
        gradient_divisor: See `Strategy.gradient_divisor`.
        is_mixed_precision: Whether the step methods run under autocast, or see half-precision weights.
        scaler: The gradient scaler, with fp16.
        device: This rank's device.
    """

    def __init__(
        self,
        gradient_divisor: float,
        is_mixed_precision: bool,
        scaler: torch.amp.GradScaler | None,
        device: torch.device,
    ) -> None:
        self._divisor, self._is_mixed_precision = gradient_divisor, is_mixed_precision
        self._scaler, self._device = scaler, device
        self.step_weight: Number = 0.0
        self._sum: float = gradient_divisor
        """What the step's loss weights add up to, over all ranks."""
        self._cache: dict[float, Tensor] = {}
        """The last loss weight. Most steps have the same one, and making a tensor takes microseconds."""
        self._unscaled: list[Any] = []
        """What the scaler has unscaled in this step. It knows these objects by their ids, so they must stay alive."""

    def start_step(self, weight: Number, batches: Number) -> None:
        """Take the step's total `batch_weight` and number of batches, over all ranks."""
        self.step_weight = weight
        if self._is_mixed_precision:
            # The loss weights then average 1, so half precision rounds and overflows alike on any number of ranks.
            self._sum = round(float(batches))

    def for_batch(self, batch_weight: float) -> Tensor:
        """Return the gradient to pass to `loss.backward`. It is float64, and autograd casts it to the loss's dtype."""
        numerator = batch_weight * self._sum
        if isinstance(self.step_weight, Tensor):
            weight = self.step_weight.new_full((), numerator) / self.step_weight.clamp(min=_TINY)
        else:
            value = numerator / max(self.step_weight, _TINY)
            if value not in self._cache:
                self._cache = {value: torch.scalar_tensor(value, dtype=torch.float64, device=self._device)}
            weight = self._cache[value]
        return self._scaler.scale(weight) if self._scaler else weight

    def unscale(self, optimizers: Sequence[Optimizer], gradients: list[Tensor]) -> None:
        """Turn the reduced gradients into those of the mean loss. In fp32 they already are."""
        if self._scaler:
            # A scaler cannot unscale before its first `scale`, which a rank without a batch has not called.
            self._scaler.scale(torch.zeros((), device=self._device))
            # The optimizers are passed as one, or a parameter that two of them share would be unscaled twice.
            parameters = [each for each in parameters_of(*optimizers) if each.grad is not None]
            self._unscale_and_check(self._scaler, list(map(_with_plain_gradient, parameters)))
        if self._sum != self._divisor:
            torch._foreach_mul_(list(map(shards.local, gradients)), self._divisor / self._sum)

    def note_overflow_of_any_rank(self, gradient_norm: Number) -> None:
        """With sharded gradients, the scaler has seen only this rank's part, and must lower its scale like the rest."""
        if self._scaler:
            norm = torch.as_tensor(gradient_norm, device=self._device).to(torch.float32, copy=True)
            self._unscale_and_check(self._scaler, [_holder_of(norm)])

    def _unscale_and_check(self, scaler: torch.amp.GradScaler, parameters: list[Tensor]) -> None:
        self._unscaled.append(SimpleNamespace(param_groups=[{"params": parameters}]))
        scaler.unscale_(self._unscaled[-1])

    def end_step(self) -> None:
        if self._scaler and self._unscaled:
            self._scaler.update()
            self._unscaled.clear()


def _with_plain_gradient(parameter: Tensor) -> Tensor:
    """The scaler cannot unscale a complex gradient, and would run a collective for a sharded one. It gets a view."""
    assert parameter.grad is not None
    if parameter.is_complex():
        return _holder_of(torch.view_as_real(parameter.grad))
    return _holder_of(shards.local(parameter.grad)) if shards.is_distributed(parameter) else parameter


def _holder_of(gradient: Tensor) -> Tensor:
    holder = gradient.detach()
    holder.grad = gradient
    return holder
