"""With `deterministic=True`: follows what one rank's `training_step` does to buffers and to `requires_grad`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from dtrainer.distributed import World
from dtrainer.errors import listing


class ChangedBuffers:
    """Compares the buffers before and after the first forward pass, and again whenever a module's mode has changed.

    Only rank 0 does that, since it has a batch in every step.
    """

    def __init__(self, model: nn.Module, world: World) -> None:
        self._model, self._world = model, world
        self._modules = list(model.modules()) if world.is_main else []
        self._checked_modes: list[bool] = []
        self._reported: set[str] = set()

    def watch(self, compute_loss: Callable[[], Tensor | None]) -> Tensor | None:
        """Return the result of `compute_loss`. If the buffers are compared, this waits for the GPU."""
        if [module.training for module in self._modules] == self._checked_modes:
            return compute_loss()
        before = {name: buffer.clone() for name, buffer in self._unreported_buffers()}
        loss = compute_loss()
        if loss is not None:
            self._checked_modes = [module.training for module in self._modules]
        if names := [name for name, buffer in self._unreported_buffers() if _differs(buffer, before.get(name))]:
            self._reported.update(names)
            self._world.warn_of_rank_dependence(
                f"the buffers {listing(names, 4)}, and what is computed from them,",
                "training_step changes them, so they follow one rank's batches. Put BatchNorm in eval mode, or use "
                "GroupNorm or LayerNorm in its place.",
            )
        return loss

    def _unreported_buffers(self) -> Iterator[tuple[str, Tensor]]:
        for name, buffer in self._model.named_buffers():
            if name not in self._reported and buffer.layout == torch.strided and not buffer.is_quantized:
                yield name, buffer


def _differs(buffer: Tensor, before: Tensor | None) -> bool:
    """A buffer that is new or has another shape is taken for a cache."""
    if before is None or before.shape != buffer.shape:
        return False
    return bool(((buffer != before) & ~(buffer.isnan() & before.isnan())).any())


class TrainableParameters:
    """Every rank calls `before_forward` before each forward pass, and `agree` after it."""

    def __init__(self, model: nn.Module, world: World) -> None:
        self._world = world
        self._names = [name for name, _ in model.named_parameters()]
        self._parameters = list(model.parameters())
        self._agreed: list[bool] = []
        self._before_forward: list[bool] = []

    def before_forward(self) -> None:
        self._before_forward = self._flags()

    def agree(self, has_loss: bool) -> Sequence[Tensor] | None:
        """Run a sync point. Return the parameters that are trainable on any rank, or None if nothing has changed."""
        sync, flags = self._world.sync, self._flags()
        # Other ranks may have had no batch, and then have missed what `training_step` changes.
        is_up_to_date = has_loss or flags != self._before_forward
        if not sync.point("the start of a backward pass", [is_up_to_date and flags != self._agreed])[0]:
            return None
        own = [is_up_to_date, *(is_up_to_date and flag for flag in flags)]
        ranks, *counts = sync.point("a change of requires_grad", own)
        self._agreed = [bool(count) for count in counts]
        if not is_up_to_date:
            for parameter, flag in zip(self._parameters, self._agreed, strict=True):
                parameter.requires_grad_(flag)
        if disputed := [name for name, count in zip(self._names, counts, strict=True) if 0 < count < ranks]:
            self._world.warn_of_rank_dependence(
                "the weights",
                f"The ranks differ in requires_grad of {listing(disputed, 4)}. A change that training_step makes for "
                "one batch lasts only on that batch's rank. Make it in a callback, or according to trainer.step.",
                key="requires_grad",
            )
        return [parameter for parameter, flag in zip(self._parameters, self._agreed, strict=True) if flag]

    def _flags(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._parameters]
