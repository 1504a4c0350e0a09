"""Optimizers that have a train and an eval mode."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dtrainer import shards
from dtrainer.train.optim.configured import parameters_of


class OptimizerModes:
    """Switches the optimizers that have `train()` and `eval()`, as those of `schedulefree` do.

    Such an optimizer computes gradients at other weights than those that should be used, and the two methods overwrite
    the parameters with one set or the other. They round as they do so. So the training weights are put back from a
    copy, and the result does not depend on how often the run validates, saves or resumes.

    Attributes:
        training_weights: That copy, inside `evaluating`. Checkpoints store it.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers: list[Any] = [
            each for each in optimizers if all(callable(getattr(each, name, None)) for name in ("train", "eval"))
        ]
        self.training_weights: list[Tensor] = []

    def train(self) -> None:
        for optimizer in self._optimizers:
            optimizer.train()

    def eval(self) -> None:
        for optimizer in self._optimizers:
            optimizer.eval()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Give the model the weights for evaluation during the `with` block."""
        self.train()  # A callback may have called eval().
        parameters = parameters_of(*self._optimizers)
        self.training_weights = [parameter.detach().clone() for parameter in parameters]
        self.eval()
        try:
            yield
        finally:
            self.train()
            _assign(parameters, self.training_weights)
            self.training_weights = []

    def resume_training(self, training_weights: Sequence[Tensor]) -> None:
        """Switch to train mode after a checkpoint was loaded. One that was saved in train mode has no such weights."""
        self.train()
        if training_weights:
            _assign(parameters_of(*self._optimizers), training_weights)


@torch.no_grad()
def _assign(parameters: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
    for parameter, weight in zip(parameters, weights, strict=True):
        parameter.copy_(shards.shard_like(weight, parameter))
