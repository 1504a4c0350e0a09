"""The interface between the training code and the way in which the model is spread over the ranks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dtrainer.config import TrainerConfig
from dtrainer.devices import Number
from dtrainer.distributed import World
from dtrainer.module import Module
from dtrainer.parallel import model_state, optimizer_state
from dtrainer.parallel.master_weights import MasterWeights

T = TypeVar("T")

SHARDING_ATTRIBUTE = "_dtrainer_sharding"
"""A model has this attribute once a strategy has sharded it."""


class StepStats(NamedTuple):
    """The numbers that the ranks must add up in every step, besides the gradients."""

    loss_count: Number
    """How many micro-batches had a loss. If none had, there is no update."""
    loss_sum: Number
    """It is non-finite if any rank's loss is, so all ranks raise or skip together. A reducer may leave the sum over the
    ranks to its strategy's `loss_and_gradient_norm`."""
    next_weight: Number
    """The total `batch_weight` of the next step, if the prefetcher has loaded that step. Otherwise 0."""
    next_batches: Number
    """The number of batches in the next step, likewise. A stream's epoch ends when this is 0."""


class RunHooks(torch.autograd.Function):
    """Returns its first argument. Its backward pass also runs the hooks of the others, for which a reducer waits.

    It gives each of those the gradient None. With zeros, an optimizer would decay parameters that no rank used.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *(None,) * ctx.count


class GradientReducer(ABC):
    """Runs the forward and backward passes of a step's micro-batches, and reduces the gradients over the ranks.

    The calls of one step are:

        for each micro-batch:
            start_pass
            before_last_pass    (only for the last)
            forward             (these two are the device's part: see `train/passes.py`)
            backward
        finish_step

    The loss is None if this rank has no batch, or if `training_step` returned None.
    """

    stats_dtype: torch.dtype
    """The precision in which `StepStats` are added up."""

    def start_pass(self, is_last: bool) -> None:  # noqa: B027
        """Prepare for a micro-batch. `is_last` says whether it is this rank's last one in the step."""

    def before_last_pass(self, stats: StepStats, counts_loss: bool) -> None:  # noqa: B027
        """For a reducer that sends the statistics along with the gradients: take those of the earlier micro-batches.

        With `counts_loss`, the last micro-batch's loss must be added to them.
        """

    @abstractmethod
    def forward(self, compute_loss: Callable[[], Tensor | None]) -> Tensor | None:
        """Call `compute_loss`, and return its result."""

    @abstractmethod
    def backward(self, loss: Tensor | None, loss_weight: Tensor | None) -> None:
        """Add the gradient of `loss_weight * loss` to this rank's gradients."""

    def stand_in_for(self, loss: Tensor, parameters: list[Tensor]) -> Tensor:
        """Inside `forward`: a CUDA graph has already added this loss's gradients. Return a loss for `backward`."""
        return RunHooks.apply(loss, *parameters)

    @abstractmethod
    def finish_step(self, stats: StepStats) -> StepStats:
        """Leave the reduced gradients in the parameters, and return the sum of all ranks' `stats`."""

    def after_step_with_idle_ranks(self) -> None:  # noqa: B027
        """Called on every rank after a step in which some rank had no batch."""


class LockstepReducer(GradientReducer):
    """A reducer whose passes run collectives in the model's blocks, so that every rank must run the same blocks.

    `train/idle_ranks.py` uses these members, from inside `forward`, to give a rank without a batch something to run.
    """

    has_blocks: bool
    """Without blocks, `forward` and `backward` make all collectives by themselves."""

    @property
    @abstractmethod
    def has_run_block(self) -> bool:
        """Whether a block has run in this forward pass."""

    @abstractmethod
    def call_before_blocks(self, function: Callable[[], None] | None) -> None:
        """Call `function` before each block's collectives in a forward pass, until this is called with None."""

    @abstractmethod
    def follow_filler(self, loss: Tensor) -> None:
        """Have the next backward pass make the collectives of this loss's, and add nothing to the gradients."""


class Strategy(ABC):
    """Owns every operation on the model that depends on how it is spread over the ranks. It lives for one call.

    Every rank calls each method at the same point of the program, so the methods may run collectives.
    """

    gradient_divisor: float
    """Reducing the gradients adds them up over the batches, and divides the sum by this number."""
    is_sharded = False
    """Whether each rank has only a part of the parameters. `shards.py` has the functions for such tensors."""
    reduces_every_micro_batch = False
    """Whether each backward pass has collectives. A rank with fewer batches than others then gets empty ones."""

    masters: MasterWeights
    """From `place` on."""

    def __init__(self, model: Module, world: World) -> None:
        self._model, self._world = model, world
        self._converted: set[Tensor] = set()
        """The parameters that have another dtype than in the checkpoint."""

    @property
    def training_needs_all_ranks(self) -> bool:
        """Whether the user's `training_step` runs collectives, so that every rank needs a real batch each time."""
        has_sync_norm = any(isinstance(module, nn.SyncBatchNorm) for module in self._model.modules())
        return self._model.needs_all_ranks or has_sync_norm

    @property
    def evaluation_needs_all_ranks(self) -> bool:
        """Whether the other step methods run collectives, so that all ranks must call them equally often."""
        return self._model.needs_all_ranks

    @abstractmethod
    def place(self, masters: MasterWeights, config: TrainerConfig, saved: Mapping[str, Any]) -> None:
        """Put the model on the ranks' devices, unsharded or sharded, with rank 0's weights. `prepare.py` calls this.

        Args:
            masters: Says in which dtypes the passes see the weights. It becomes this object's `masters`.
            config: Its automatic settings have been chosen.
            saved: The state that will be loaded afterwards, without values. Its weights may be left uninitialised.
        """

    @abstractmethod
    def using_working_weights(self) -> AbstractContextManager[None]:
        """Return a context for a forward pass and its backward pass, in which the model computes with those."""

    @abstractmethod
    def close(self) -> None:
        """Remove anything that was attached to the model."""

    def describe(self) -> str | None:
        """Return a line for the opening summary, if there is more to say than the number of ranks."""
        return None

    # Training

    def give_masters_to_unfrozen(self) -> None:
        """Convert the half-precision parameters that have become trainable since the last call."""
        self.masters.convert_unfrozen()

    def check_optimizer(self, optimizer: Optimizer) -> None:  # noqa: B027
        """Raise an error if the optimizer cannot work on this strategy's parameters."""

    @abstractmethod
    def make_reducer(self, batches_per_step: int) -> GradientReducer:
        """Return a reducer for the parameters that are trainable now. Alternating updates get one per optimizer."""

    @abstractmethod
    def take_reduce_wait_s(self) -> float:
        """Return the time spent waiting for other ranks' gradients since the last call. This may wait for the GPU."""

    @abstractmethod
    def gradient_norm(self, gradients: list[Tensor]) -> Number:
        """Return the 2-norm of the reduced gradients. It is the same on all ranks."""

    def loss_and_gradient_norm(self, loss_sum: Number, gradients: list[Tensor]) -> tuple[Number, Number]:
        """Return the sum of all ranks' losses, given the reducer's `loss_sum`, and the `gradient_norm`."""
        return loss_sum, self.gradient_norm(gradients)

    def clip_gradients(self, gradients: list[Tensor], norm: Number, max_norm: float) -> None:
        """Scale the gradients, whose `gradient_norm` is `norm`, down to `max_norm` if they exceed it."""
        scale = max_norm / (norm + 1e-6)
        if isinstance(scale, Tensor):
            # Always multiplied, since an `if` on a tensor would wait for the GPU.
            torch._foreach_mul_(gradients, scale.clamp(max=1.0))
        elif scale < 1:
            torch._foreach_mul_(gradients, scale)

    @abstractmethod
    def find_differing_weights(self) -> list[str]:
        """Return the names of the parameters that should be equal on the ranks, and are not. This waits for the GPU."""

    # Evaluation

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """During the `with` block, all ranks have the same model, in eval mode and without gradients."""
        was_training = {module: module.training for module in self._model.modules()}
        with torch.no_grad():
            self._model.eval()
            try:
                yield
            finally:
                # `train` is called too, since a module may override it to do more than set its flag.
                self._model.train(was_training[self._model])
                for module, training in was_training.items():
                    module.training = training

    def run_step_method(self, function: Callable[[], T]) -> T:
        """Inside `evaluating`: call a function that runs the model on one batch, and return its result."""
        with self.using_working_weights():
            return function()

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """Return the model's state, under the names of the plain, uncompiled model."""
        return model_state.get_state(self._model)

    @abstractmethod
    def load_targets(self, state: Mapping[str, Any]) -> list[tuple[Tensor, Tensor]]:
        """Pair saved tensors with the model's own that they may be read into, or none if it is another model's state.

        This comes before `load_state_dict`, when the saved tensors have shapes and no values.
        """

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the model's state from a checkpoint, or raise `UsageError` if it is another model's."""
        self._converted = model_state.converted_parameters(self._model, state)
        model_state.load_state(self._model, state)

    def empty_like_parameter(self, saved: Tensor, parameter: Tensor | None = None) -> Tensor:
        """Return a tensor of this shape and dtype that is placed as `parameter` is, or else as one of that shape."""
        return torch.empty(saved.shape, dtype=saved.dtype, device=self._world.device)

    def callback_load_targets(
        self, state: Mapping[str, Any], among: Container[Tensor] | None
    ) -> list[tuple[Tensor, Tensor]]:
        """Like `load_targets`, for the tensors in callbacks' states that belong to a parameter each.

        With `among`, the others stay unsharded.
        """
        return []

    def optimizer_state_dict(self, optimizer: Optimizer) -> dict[str, Any]:
        """Return an optimizer's state. Ranks whose result is not saved may return an empty dict."""
        return optimizer_state.get_state(optimizer, self._world)

    def load_optimizer_state_dict(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        optimizer_state.load_state(optimizer, state, self._converted)
