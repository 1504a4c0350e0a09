"""An exponential moving average of the weights."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from dtrainer import _compat, shards
from dtrainer.callbacks.base import Callback
from dtrainer.errors import UsageError
from dtrainer.trainer_view import TrainerView


class EMA(Callback):
    """Keeps an exponential moving average of the weights, which validation uses and `fit` leaves in the model.

    The averages start as the first weights. After each update, `average += (1 - decay) * (weight - average)`. Buffers
    are not averaged. A checkpoint's `model` has the trained weights, and the averages are in this callback's state.
    Whatever evaluates or exports that checkpoint takes the averages.

    Args:
        decay: From 0 to below 1. A larger value averages over more steps.
    """

    _runs_in_trials = True
    _averages: dict[str, Tensor]
    _model: weakref.ref[nn.Module] | None
    """Weak, since the model refers to its trainer's callbacks."""

    def __init__(self, decay: float = 0.999) -> None:
        if not isinstance(decay, Real) or not 0 <= decay < 1:
            raise UsageError(f"decay is {decay!r}; expected a number from 0 to below 1, such as 0.999.")
        self.decay: float = float(decay)
        self.reset()

    def on_fit_start(self, trainer: TrainerView) -> None:
        self.follow(trainer.model)

    def on_before_update(self, trainer: TrainerView) -> None:
        self._was_updated = True

    @torch.no_grad()
    def on_step_end(self, trainer: TrainerView) -> None:
        if self._was_updated:
            averages = _own_parts(self._averages.values())
            weights = [
                each.to(average.dtype) for each, average in zip(_own_parts(self._weights), averages, strict=True)
            ]
            torch._foreach_lerp_(averages, weights, 1 - self.decay)
        self._was_updated = False

    def wrap_evaluation(self, trainer: TrainerView) -> AbstractContextManager[None]:
        """Outside `fit`, the model is evaluated as it is. It may have got other weights since."""
        return self.applied(trainer.model) if trainer.fitting else nullcontext()

    def set_final_weights(self, trainer: TrainerView) -> None:
        _assign(_own_parts(self._weights), _own_parts(self._averages.values()))

    @contextmanager
    def applied(self, model: nn.Module) -> Iterator[None]:
        """Give the model the averaged weights during the `with` block. Any other model keeps its own weights."""
        weights = _own_parts(self._weights) if self._model and self._model() is model else []
        trained = [weight.detach().clone() for weight in weights]
        _assign(weights, _own_parts(self._averages.values()))
        try:
            yield
        finally:
            _assign(weights, trained)

    def state_dict(self) -> dict[str, Any]:
        model = self._model() if self._model else None
        if model is None:
            return {"averages": self._averages}
        # A parameter that user code has replaced is validated as it is, so its old average must not stand in for it.
        present = {id(weight) for weight in model.parameters()}
        pairs = zip(self._averages.items(), self._weights, strict=True)
        return {"averages": {name: average for (name, average), weight in pairs if id(weight) in present}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._model = None  # `follow` pairs the averages with a model's weights.
        self._averages = dict(state["averages"])

    def reset_state_dict(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget the averages."""
        self._averages = {}
        self._model = None
        self._weights: list[Tensor] = []
        self._was_updated = False

    def follow(self, model: nn.Module) -> None:
        """Give each weight an average on its device. Frozen weights get one too, since they may be unfrozen."""
        weights = {
            _compat.uncompiled_name(name): weight
            for name, weight in model.named_parameters()
            if weight.is_floating_point() or weight.is_complex()
        }
        # At least float32, since half precision would round the small changes away.
        self._averages = {
            name: shards.shard_like(self._averages.get(name, weight.detach()), weight).to(
                weight.device, torch.promote_types(weight.dtype, torch.float32), copy=name not in self._averages
            )
            for name, weight in weights.items()
        }
        self._model, self._weights = weakref.ref(model), list(weights.values())

    def __getstate__(self) -> dict[str, Any]:
        """A weak reference cannot be pickled, and a deep copy of it would refer to the original model."""
        return {**vars(self), "_model": self._model and self._model()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _model=None if state["_model"] is None else weakref.ref(state["_model"]))


def _own_parts(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Under FSDP, each rank averages its own shards."""
    return [shards.local(tensor) for tensor in tensors]


@torch.no_grad()
def _assign(weights: list[Tensor], values: list[Tensor]) -> None:
    if weights:
        torch._foreach_copy_(weights, values)
