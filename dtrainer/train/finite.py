"""Finds non-finite losses, gradients and weights, without making an ordinary step wait for the GPU."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dtrainer import _compat, shards
from dtrainer.config import TrainerConfig
from dtrainer.data.micro_batch import describe_batch
from dtrainer.devices import Number
from dtrainer.distributed import World
from dtrainer.errors import NonFiniteError, listing
from dtrainer.state import TrainingState

_ADVICE = "The non-finite values were not saved. Lower the learning rate or check the data"
_MAX_UNCHECKED_STEPS = 4096
_MAX_BATCHES_SHOWN = 4


class BatchLoss(NamedTuple):
    """What `training_step` returned for one batch, with the fields of that batch's `MicroBatch`."""

    value: Number
    weight: float
    batch_idx: int
    indices: Any


class FiniteCheck:
    """Applies `on_nonfinite`. Its inputs are equal on all ranks, so all ranks raise or skip together."""

    def __init__(self, model: nn.Module, config: TrainerConfig, state: TrainingState, world: World) -> None:
        self._model, self._state, self._world = model, state, world
        self._skips, self._is_fp16 = config.on_nonfinite == "skip", config.precision == "fp16"
        self._first_bad_step: Tensor | None = None
        """On the GPU: the first non-finite step since the last check, or 0."""
        self._unchecked: dict[int, list[BatchLoss]] = {}
        """This rank's losses in each step since that check."""
        self._saved_buffers: list[tuple[str, Tensor, Tensor]] = []
        # A weight may be infinite on purpose, like the score of a forbidden transition in a CRF.
        self._nonfinite_from_start = set(self._nonfinite_weights())

    def before_forward(self) -> None:
        """If updates may be skipped, copy the buffers. A bad batch would leave NaN in BatchNorm's statistics."""
        if self._skips:
            self._saved_buffers = [(name, buffer, buffer.clone()) for name, buffer in self._model.named_buffers()]

    def allows_update(self, step: int, loss: Number, gradient_norm: Number, own: list[BatchLoss]) -> bool:
        """Return False if the update must be skipped, and raise if the step is an error.

        On a GPU, looking at the values would wait for the device. So if no update can be skipped, this only records a
        bad step there and returns True. `raise_if_nonfinite` raises later, before any row or checkpoint is written.
        """
        total = loss + gradient_norm
        if isinstance(total, Tensor) and not (self._skips or self._is_fp16):
            first = torch.zeros_like(total) if self._first_bad_step is None else self._first_bad_step
            self._first_bad_step = torch.where(total.isfinite() | (first > 0), first, step)
            self._unchecked.setdefault(step, []).extend(own)
            if len(self._unchecked) >= _MAX_UNCHECKED_STEPS:
                self.raise_if_nonfinite()
            return True
        if math.isfinite(total):
            return True
        is_fp16_overflow = self._is_fp16 and math.isfinite(loss)
        if not self._skips and not is_fp16_overflow:
            raise self._error("gradient" if math.isfinite(loss) else "loss", step, own)
        self._restore_buffers()
        return False

    def _restore_buffers(self) -> None:
        """The forward pass may have changed a buffer in place, resized it, or put another tensor in its place."""
        persistent = dict(_compat.persistent_buffers(self._model))
        for name, buffer, before in self._saved_buffers:
            if buffer.shape == before.shape:
                buffer.detach().copy_(before)
            # Others are left at their new size, since a module may keep the length of a cache in an attribute.
            if name in persistent:
                path, _, attribute = name.rpartition(".")
                setattr(self._model.get_submodule(path), attribute, buffer if buffer.shape == before.shape else before)

    def raise_if_nonfinite(self) -> None:
        """Raise the error that `allows_update` has put off, if there is one. This waits for the GPU."""
        first, self._first_bad_step = self._first_bad_step, None
        unchecked, self._unchecked = self._unchecked, {}
        if first is not None and (step := int(first)):
            raise self._error("loss or gradient", step, unchecked.get(step, []))

    def _error(self, what: str, step: int, own: list[BatchLoss]) -> NonFiniteError:
        """Name the batches whose losses are non-finite or, if none is, all of the step's. Every rank calls this."""
        described = [
            (loss.batch_idx, math.isfinite(loss.value), describe_batch(loss.batch_idx, loss.indices)) for loss in own
        ]
        batches = sorted({each for of_rank in self._world.gather(described) for each in of_rank})
        if bad := [text for _, is_finite, text in batches if not is_finite]:
            seen = f"the loss is non-finite in {listing(bad, _MAX_BATCHES_SHOWN)}"
        else:
            seen = f"that step had finite losses in {listing((text for _, _, text in batches), _MAX_BATCHES_SHOWN)}"
        return NonFiniteError(
            f'The {what} is non-finite at step {step}. {_ADVICE}, or pass on_nonfinite="skip".\n'
            f"In epoch {self._state.epoch}, {seen}."
        )

    def raise_if_weights_nonfinite(self, step: int) -> None:
        """Before a save: check the weights too, since an update can overflow with finite gradients."""
        self.raise_if_nonfinite()
        if names := [name for name in self._nonfinite_weights() if name not in self._nonfinite_from_start]:
            raise NonFiniteError(f"The weights {listing(names, 4)} are non-finite after step {step}. {_ADVICE}.")

    def _nonfinite_weights(self) -> list[str]:
        trainable = {name: weight for name, weight in self._model.named_parameters() if weight.requires_grad}
        parts = [shards.local(weight).detach() for weight in trainable.values()]
        # A sum is fast and needs no temporary tensor. It may overflow, so a weight with a bad sum is checked in full.
        sums = [part.sum().isfinite().to(parts[0].device) for part in parts]
        has_finite_sum = torch.stack(sums).tolist() if sums else []
        is_bad: list[float] = [
            not (ok or part.isfinite().all()) for part, ok in zip(parts, has_finite_sum, strict=True)
        ]
        if any(map(shards.is_distributed, self._model.parameters())):
            is_bad = self._world.sync.point("checking the weights", is_bad)
        return [name for name, bad in zip(trainable, is_bad, strict=True) if bad]
