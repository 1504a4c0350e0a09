"""The device's part of a step: one micro-batch's forward and backward pass.

It takes a batch and its loss weight, adds to the gradients, and returns the loss and what was logged. It sets no seed,
reads no value from the device, and keeps no count. `step.py` does all of that around it. So a CUDA graph can take its
place: `training_step` is then a replay that has added the gradients already, and the reducer only reduces them.

There are two exceptions. A launch's first pass with master weights compares them with the working weights. And under
FSDP, `compute_loss` is `Fillers`, which must talk to the other ranks between the forward pass's collectives.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from dtrainer.data.micro_batch import MicroBatch
from dtrainer.errors import UsageError, UsageTypeError
from dtrainer.graphs.step_graphs import StepGraphs
from dtrainer.metrics.recorder import logging_into
from dtrainer.module import LogEntry, Module
from dtrainer.parallel.strategy import GradientReducer, Strategy
from dtrainer.train.step_method import StepMethod


class PassResult(NamedTuple):
    loss: Tensor | None
    """Detached. It is None if there was no backward pass from a loss."""
    logged: list[LogEntry]


ComputeLoss = Callable[[MicroBatch, bool], Tensor | None]
"""The second argument says whether the loss is needed. If not, the result is None."""
RunPasses = Callable[[MicroBatch, Tensor | None], PassResult]
"""A `Passes`, or something that wraps one."""


@dataclass(kw_only=True)
class Passes:
    model: Module
    strategy: Strategy
    reducer: GradientReducer
    compute_loss: ComputeLoss
    graphs: StepGraphs | None

    def __call__(self, micro_batch: MicroBatch, loss_weight: Tensor | None) -> PassResult:
        """Add the gradient of `loss_weight * loss` to the parameters'. With None, the loss is dropped."""
        logged: list[LogEntry] = []
        with self.graphs.one_pass(loss_weight) if self.graphs else self.strategy.using_working_weights():
            with logging_into(logged, self.model):
                loss = self.reducer.forward(functools.partial(self.compute_loss, micro_batch, loss_weight is not None))
            self.reducer.backward(loss, loss_weight)
        return PassResult(None if loss is None else loss.detach(), logged)


@dataclass
class TrainingStepCall:
    """The ordinary `ComputeLoss`. It calls `training_step`, unless the micro-batch is empty."""

    training_step: StepMethod
    optimizer_idx: int
    graphs: StepGraphs | None = None

    def __call__(self, micro_batch: MicroBatch, needs_loss: bool) -> Tensor | None:
        if micro_batch.batch_idx is None:
            return None
        loss = self.training_step(
            micro_batch.batch, micro_batch.batch_idx, 0, self.optimizer_idx, micro_batch, self.graphs
        )
        return _check_loss(loss) if needs_loss and loss is not None else None


class CopyingGradients:
    """Wraps the passes if `torch.compile` uses CUDA graphs, whose next replay overwrites the gradients of the last."""

    def __init__(self, passes: RunPasses, model: nn.Module) -> None:
        self._passes = passes
        self._parameters = list(model.parameters())
        self._copied: set[Tensor] = set()
        """The parameters whose gradients have been copied in this step."""

    def __call__(self, micro_batch: MicroBatch, loss_weight: Tensor | None) -> PassResult:
        result = self._passes(micro_batch, loss_weight)
        if micro_batch.is_last:
            self._copied.clear()
            return result
        for parameter in self._parameters:
            if parameter.grad is not None and parameter not in self._copied:
                parameter.grad = parameter.grad.clone()
                self._copied.add(parameter)
        return result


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
            "and frozen weights. The trainer calls backward and steps the optimizer, so the step must do neither. To "
            "skip a batch, return None."
        )
    return loss.reshape(()) if loss.ndim else loss
