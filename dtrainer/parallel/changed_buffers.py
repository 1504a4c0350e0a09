"""Warns of buffers that training changes, which `deterministic=True` cannot make equal on any number of ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterator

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
