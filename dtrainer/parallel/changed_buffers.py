"""Warns of buffers that training changes, which `deterministic=True` cannot make equal on any number of ranks."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dtrainer.errors import listing


class ChangedBuffers:
    """Only rank 0 looks, since it has a batch in every step."""

    def __init__(self, model: nn.Module, is_main: bool) -> None:
        self._model, self._is_main = model, is_main
        self._reported: set[str] = set()

    @contextmanager
    def warning(self) -> Iterator[None]:
        """Warn once of each buffer whose values the `with` block changes. This waits for the GPU."""
        before = {name: buffer.clone() for name, buffer in self._unreported_buffers()}
        yield
        if names := [name for name, buffer in self._unreported_buffers() if _differs(buffer, before.get(name))]:
            self._reported.update(names)
            warnings.warn(
                f"training_step changes the buffers {listing(names, 4)}. They follow one rank's batches, so even with "
                "deterministic=True they depend on the number of ranks, as does anything that is computed from them. "
                "Put BatchNorm in eval mode, or use GroupNorm or LayerNorm in its place.",
                stacklevel=2,
            )

    def _unreported_buffers(self) -> Iterator[tuple[str, Tensor]]:
        for name, buffer in self._model.named_buffers() if self._is_main else ():
            if name not in self._reported and buffer.layout == torch.strided and not buffer.is_quantized:
                yield name, buffer


def _differs(buffer: Tensor, before: Tensor | None) -> bool:
    """A buffer that is new or has another shape is taken for a cache."""
    if before is None or before.shape != buffer.shape:
        return False
    return bool(((buffer != before) & ~(buffer.isnan() & before.isnan())).any())
