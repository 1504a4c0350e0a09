"""Fingerprints of weights. A checkpoint stores one in the place of each frozen weight that it leaves out.

They are part of the checkpoint format, so their results must not change. A fingerprint is the sum of a tensor's bits,
read as integers, each times an odd number that depends on its position. Integer sums are exact, so the result is the
same on any device, and the ranks' shards can be added up. It finds a mistake, and not a forgery.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dtrainer import shards
from dtrainer.errors import UsageError, listing

LeftOut = dict[str, dict[str, Any]]
"""For each weight that a checkpoint leaves out, by its name: its `dtype`, `shape` and `fingerprint`."""

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK = 2**20
"""How many elements are converted to int64 at once."""


class OtherBaseError(UsageError):
    """The model's frozen weights are not those that a checkpoint left out."""


def has_fingerprint(value: Any) -> bool:
    """Return False for anything but a dense tensor of a plain type, which may be sharded."""
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return False
    is_plain = type(shards.local(value).detach()) is Tensor and value.layout == torch.strided
    return is_plain and not (value.is_quantized or value.is_complex() or value.is_meta)


def own_part(tensor: Tensor, first_dtype: torch.dtype | None = None) -> int:
    """Return what this rank's shard adds to the fingerprint. An ordinary tensor is its own only shard.

    A float32 master that still equals the weight of `first_dtype` that it was made from counts as that weight.
    """
    first = shards.own_rows(tensor).start * math.prod(tensor.shape[1:]) if shards.is_sharded(tensor) else 0
    values = shards.local(tensor).detach().reshape(-1)
    if first_dtype and torch.equal((rounded := values.to(first_dtype)).to(values.dtype), values):
        values = rounded
    bits = values.view(_INTEGER_OF_SIZE[values.element_size()])
    total = torch.zeros((), dtype=torch.int64, device=bits.device)
    for chunk in bits.split(_CHUNK):
        factors = torch.arange(2 * first + 1, 2 * (first + len(chunk)) + 1, 2, device=bits.device)
        total += factors.mul_(chunk).sum()  # It wraps around at 2**64.
        first += len(chunk)
    return int(total)


def describe(tensor: Tensor, total: int, first_dtype: torch.dtype | None = None) -> dict[str, Any]:
    """Return a weight's entry in `LeftOut`, given the sum of its shards' `own_part`."""
    dtype = str(first_dtype or tensor.dtype).removeprefix("torch.")
    return {"dtype": dtype, "shape": list(tensor.shape), "fingerprint": f"{total % 2**64:016x}"}


def check_same_base(left_out: LeftOut, found: Callable[[str], Mapping[str, Any] | None]) -> None:
    """Raise an error unless the model has the weights that a checkpoint left out. `found` describes the model's."""
    problems = []
    for name, saved in left_out.items():
        if (own := found(name)) is None:
            problems.append(f"it lacks {name}")
        elif (own["dtype"], own["shape"]) != (saved["dtype"], saved["shape"]):
            problems.append(f"its {name} is {own['dtype']} {own['shape']}, not {saved['dtype']} {saved['shape']}")
        elif own != saved:
            problems.append(f"its {name} has other values")
    if problems:
        raise OtherBaseError(
            f"The checkpoint leaves out the frozen weights, and this model's are not those that it was trained with: "
            f"{listing(problems, 3)}. Build the model anew, from the same pretrained weights, or choose a new "
            "run_dir."
        )
