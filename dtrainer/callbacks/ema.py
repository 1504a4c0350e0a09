"""An exponential moving average of the weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from dtrainer.callbacks.base import Callback, TrainerView
from dtrainer.errors import UsageError


class EMA(Callback):
    """After each update, `average += (1 - decay) * (weight - average)`, from the first weights on.

    Validation, `test` and `predict` use the averages. A checkpoint's `model` holds the trained
    weights, and the averages are in this callback's state. Buffers are not averaged.
    """

    def __init__(self, decay: float = 0.999) -> None:
        if not isinstance(decay, Real) or not 0 <= decay < 1:
            raise UsageError(f"decay is {decay!r}; expected a number from 0 to below 1, such as 0.999.")
        self.decay: float = float(decay)
        self.reset()

    def reset(self) -> None:
        self._averages: dict[str, Tensor] = {}
        self._model: nn.Module | None = None
        self._weights: list[Tensor] = []
        self._updated = False

    def on_fit_start(self, trainer: TrainerView) -> None:
        self.follow(trainer.model)

    def follow(self, model: nn.Module) -> None:
        """Pair the averages with this model's weights. Frozen ones too, as they may thaw."""
        weights = {
            name.replace("_orig_mod.", ""): weight
            for name, weight in model.named_parameters()
            if weight.is_floating_point()
        }
        # In half precision a small step towards the weight would be rounded away.
        self._averages = {
            name: self._averages.get(name, weight.detach()).to(
                weight.device, torch.promote_types(weight.dtype, torch.float32), copy=True
            )
            for name, weight in weights.items()
        }
        self._model, self._weights = model, list(weights.values())

    def on_before_update(self, trainer: TrainerView) -> None:
        self._updated = True

    @torch.no_grad()
    def on_step_end(self, trainer: TrainerView) -> None:
        if self._updated:
            averages = list(self._averages.values())
            weights = [weight.to(average.dtype) for weight, average in zip(self._weights, averages, strict=True)]
            torch._foreach_lerp_(averages, weights, 1 - self.decay)
        self._updated = False

    @contextmanager
    def applied(self, model: nn.Module) -> Iterator[None]:
        """Give the model the averaged weights for a while. A model that has no averages keeps its own."""
        weights = self._weights if model is self._model else []
        trained = [weight.detach().clone() for weight in weights]
        _assign(weights, list(self._averages.values()))
        try:
            yield
        finally:
            _assign(weights, trained)

    def state_dict(self) -> dict[str, Any]:
        return {"averages": self._averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._averages = dict(state["averages"])


@torch.no_grad()
def _assign(weights: list[Tensor], values: list[Tensor]) -> None:
    if weights:
        torch._foreach_copy_(weights, values)
