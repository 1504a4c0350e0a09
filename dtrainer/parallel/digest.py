"""Digests of tensors, with which ranks compare their weights without sending them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dtrainer import _compat
from dtrainer.distributed import World

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_CHUNK = 2**22
"""How many elements are summed at once, since torch first makes a copy of them as int64."""
_MODULUS = 2**53 - 111
"""The largest prime up to which a float64, in which the ranks exchange numbers, holds every integer."""


def find_differing_weights(model: nn.Module, world: World) -> list[str]:
    """Return the names of the parameters that have a digest, and whose digests differ between the ranks."""
    weights = {name: weight for name, weight in model.named_parameters() if has_digest(weight)}
    own = digests(list(weights.values()))
    world.sync.point("comparing the ranks' weights", must_match={"the number of parameters": len(own)})
    extremes = world.sync.maxima([*own, *(-digest for digest in own)])
    rows = zip(weights, extremes[: len(own)], extremes[len(own) :], strict=True)
    return [_compat.uncompiled_name(name) for name, largest, minus_smallest in rows if largest != -minus_smallest]


def has_digest(tensor: Tensor) -> bool:
    """Return False for a sparse or quantized tensor or a tensor subclass, whose bits cannot be read as they are."""
    return type(tensor.detach()) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized


def digests(tensors: Sequence[Tensor]) -> list[int]:
    """Return a number for each tensor, which changes if one of its elements does. This waits for the GPU once.

    It is the sum of the elements' bits, read as integers. Unlike a sum of floats, it does not depend on the order of
    the additions, and so not on the device or the number of threads.
    """
    sums = [_sum_of_bits(tensor.detach()) for tensor in tensors]
    return [total % _MODULUS for total in torch.stack(sums).tolist()] if sums else []


def _sum_of_bits(tensor: Tensor) -> Tensor:
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    bits = real.contiguous().view(-1).view(_INTEGER_OF_SIZE[min(real.element_size(), 4)])
    # A sum in the elements' own width would wrap around, and be the same for 512 ones as for 512 zeros.
    return torch.stack([chunk.sum(dtype=torch.int64) for chunk in bits.split(_CHUNK)]).sum()
