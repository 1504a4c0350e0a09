"""Digests of tensors, with which ranks compare their weights without sending them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dtrainer import _compat, shards
from dtrainer.boxes import Box
from dtrainer.distributed import World

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_CHUNK = 2**22
"""How many elements are summed at once, since torch first makes a copy of them as int64."""
_MODULUS = 2**53 - 111
"""The largest prime up to which a float64, in which the ranks exchange numbers, holds every integer."""


def find_differing_weights(model: nn.Module, world: World) -> list[str]:
    """Return the names of the parameters that differ between ranks which should have the same values."""
    weights = {_compat.uncompiled_name(name): weight for name, weight in model.named_parameters()}
    sharded = {name: weight for name, weight in weights.items() if shards.is_sharded(weight)}
    unsharded = {name: weight for name, weight in weights.items() if name not in sharded}
    return _differing_between_ranks(unsharded, world) + _differing_between_replicas(sharded, world)


def _differing_between_ranks(weights: dict[str, nn.Parameter], world: World) -> list[str]:
    own = digests(list(weights.values()))
    world.sync.point("comparing the ranks' weights", must_match={"the number of parameters": len(own)})
    extremes = world.sync.maxima([*own, *(-digest for digest in own)])
    rows = zip(weights, extremes[: len(own)], extremes[len(own) :], strict=True)
    return [name for name, largest, minus_smallest in rows if largest != -minus_smallest]


def _differing_between_replicas(weights: dict[str, nn.Parameter], world: World) -> list[str]:
    """With HSDP or tensor parallelism, several ranks have the same shard."""
    weights = {name: weight for name, weight in weights.items() if shards.shard_count(weight) < world.size}
    if not weights:
        return []
    own = zip(weights, map(shards.own_box, weights.values()), digests(list(weights.values())), strict=True)
    first: dict[tuple[str, Box], int] = {}
    differing = {
        name
        for of_rank in world.gather_to_main(list(own))
        for name, box, digest in of_rank
        if first.setdefault((name, box), digest) != digest
    }
    return world.broadcast([name for name in weights if name in differing])


def digests(tensors: Sequence[Tensor]) -> list[int]:
    """Return a number for each tensor, which changes if one of its elements does. This waits for the GPU once.

    It is the sum of the elements' bits, read as integers. Unlike a sum of floats, it does not depend on the order of
    the additions, and so not on the device or the number of threads.
    """
    sums = [functools.reduce(torch.add, map(_sum_of_bits, _dense_parts(tensor.detach()))) for tensor in tensors]
    return [total % _MODULUS for total in torch.stack(sums).tolist()] if sums else []


def _dense_parts(tensor: Any) -> list[Tensor]:
    """Return ordinary tensors that hold the values of any tensor. For a sharded one, they hold the local shard's."""
    if hasattr(tensor, "__tensor_flatten__"):  # A subclass that wraps other tensors, as those of torchao do.
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [part for each in inner if isinstance(each, Tensor) for part in _dense_parts(each.detach())]
    if tensor.is_quantized:
        return [tensor.dequantize()]
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse().coalesce()
        return [sparse.indices(), sparse.values()]
    if type(tensor) is Tensor:
        return [tensor]
    # A subclass with a dispatch of its own may have no memory, and does not say where its values are.
    has_own_dispatch = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return [torch.zeros(0, device=tensor.device) if has_own_dispatch else tensor.as_subclass(Tensor)]


def _sum_of_bits(tensor: Tensor) -> Tensor:
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    bits = real.contiguous().view(-1).view(_INTEGER_OF_SIZE[min(real.element_size(), 4)])
    # A sum in the elements' own width would wrap around, and be the same for 512 ones as for 512 zeros.
    return torch.stack([chunk.sum(dtype=torch.int64) for chunk in bits.split(_CHUNK)]).sum()
