"""Keeps autocast from holding a half-precision copy of the whole model on every rank.

Under autocast, a layer casts its weight and autograd saves that copy until the backward pass, although FSDP has freed
the weight itself. These hooks save a reference to the weight instead, and cast it again when FSDP has gathered it for
the backward pass. The compiler is told to do the same.

Gathering the weights in half precision saves that memory too, but also rounds those of norms and embeddings, which
autocast leaves alone. So that is only for a module with master weights, which gets those numbers without FSDP too.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtrainer import _compat, shards


class _ViewOfCast(NamedTuple):
    parameter: Tensor
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: Any


class _Saved(NamedTuple):
    tensor: Tensor
    version: int


@contextmanager
def casting_again_in_backward(is_compiled: bool) -> Iterator[None]:
    """The context of a forward pass."""
    with (
        torch.autograd.graph.saved_tensors_hooks(_pack, _unpack),
        _compat.compiling_to_recompute_weight_casts() if is_compiled else nullcontext(),
    ):
        yield


@torch.compiler.disable
def _pack(tensor: Tensor) -> _ViewOfCast | _Saved:
    if not shards.is_distributed(tensor) and (parameter := _compat.parameter_cast_to(tensor)) is not None:
        return _ViewOfCast(parameter, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())
    return _Saved(tensor.detach(), _compat.tensor_version(tensor))


@torch.compiler.disable
def _unpack(saved: _ViewOfCast | _Saved) -> Tensor:
    if isinstance(saved, _ViewOfCast):
        cast = shards.local(saved.parameter).detach().to(saved.dtype)
        return cast.as_strided(saved.shape, saved.strides, saved.offset)
    if _compat.tensor_version(saved.tensor) != saved.version:  # Autograd checks this only where there are no hooks.
        raise RuntimeError(
            f"A tensor of shape {tuple(saved.tensor.shape)} that is needed for gradient computation has been modified "
            "by an inplace operation. Use torch.autograd.set_detect_anomaly(True) to find the operation that needs it."
        )
    return saved.tensor
