"""The strategy for one device, which has the complete model."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from dtrainer import _compat, deferred, devices
from dtrainer.config import TrainerConfig
from dtrainer.devices import Number
from dtrainer.hosting import state_owner
from dtrainer.parallel.master_weights import MasterWeights
from dtrainer.parallel.model_state import find_load_targets
from dtrainer.parallel.strategy import GradientReducer, StepStats, Strategy


class LocalReducer(GradientReducer):
    """Plain forward and backward passes, with nothing to reduce."""

    stats_dtype = torch.float64
    _has_gradients = False

    def forward(self, compute_loss: Callable[[], Tensor | None]) -> Tensor | None:
        self._has_gradients = False
        return compute_loss()

    def stand_in_for(self, loss: Tensor, parameters: list[Tensor]) -> Tensor:
        self._has_gradients = True
        return loss.requires_grad_()

    def backward(self, loss: Tensor | None, loss_weight: Tensor | None) -> None:
        if loss is not None and not self._has_gradients:
            loss.backward(loss_weight)

    def finish_step(self, stats: StepStats) -> StepStats:
        return stats


class FullModelStrategy(Strategy):
    """Works on a complete model, without communication. `DDPStrategy` adds that for several ranks."""

    gradient_divisor = 1

    def place(self, masters: MasterWeights, config: TrainerConfig, saved: Mapping[str, Any]) -> None:
        deferred.materialize(self._model)
        if not any(map(_compat.is_fake, self._model.parameters())):  # torch cannot move those of `estimate`.
            self._model.to(self._world.device)
        self.masters = masters
        masters.follow_model()

    def using_working_weights(self) -> AbstractContextManager[None]:
        return self.masters.using_working_weights()

    def close(self) -> None:
        pass

    def make_reducer(self, batches_per_step: int) -> GradientReducer:
        return LocalReducer()

    def take_reduce_wait_s(self) -> float:
        return 0.0

    def gradient_norm(self, gradients: list[Tensor]) -> Number:
        norms = torch._foreach_norm([grad.coalesce().values() if grad.is_sparse else grad for grad in gradients])
        if devices.is_free_to_read(norms[0]):
            return math.hypot(*map(Tensor.item, norms))
        return torch.linalg.vector_norm(torch.stack(norms))

    def find_differing_weights(self) -> list[str]:
        return []

    def load_targets(self, state: Mapping[str, Any]) -> list[tuple[Tensor, Tensor]]:
        return find_load_targets(state_owner(self._model), state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._model.to(self._world.device)  # A module's own loading code may keep a saved tensor, which is on the CPU.
        self.masters.follow_model()
