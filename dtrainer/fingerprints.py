"""Fingerprints of weights. A checkpoint stores one in the place of each frozen weight that it leaves out.

They are part of the checkpoint format, so their results must not change. A fingerprint is the sum of a hash of each
element's bits and position. Integer sums are exact, so the result is the same on any device, and the ranks' shards can
be added up. It finds a mistake, and not a forgery.

Version 1 multiplies the bits by an odd number in place of the hash. That sum misses changes that are alike in all
elements, such as halving. It is computed only to check the checkpoints that have it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dtrainer import shards
from dtrainer.errors import UsageError, listing

LeftOut = dict[str, dict[str, Any]]
"""For each weight that a checkpoint leaves out, by its name: its `dtype`, `shape`, `fingerprint` and `version`."""

VERSION = 2
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK_ON_CPU, _CHUNK_ON_GPU = 2**16, 2**22
"""How many elements are converted to int64 at once. A CPU keeps them in its cache, and a GPU launches few kernels."""
_FACTORS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85)


class OtherBaseError(UsageError):
    """The model's frozen weights are not those that a checkpoint left out."""


def has_fingerprint(value: Any) -> bool:
    """Return False for anything but a dense tensor of a plain type, which may be sharded."""
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return False
    is_plain = type(shards.local(value).detach()) is Tensor and value.layout == torch.strided
    return is_plain and not (value.is_quantized or value.is_complex() or value.is_meta)


def version_of(left_out: LeftOut) -> int:
    return min((entry.get("version", 1) for entry in left_out.values()), default=VERSION)


def own_part(tensor: Tensor, first_dtype: torch.dtype | None = None, version: int = VERSION) -> int:
    """Return what this rank's shard adds to the fingerprint. An ordinary tensor is its own only shard.

    A float32 master that still equals the weight of `first_dtype` that it was made from counts as that weight.
    """
    box, values = shards.own_box(tensor), shards.local(tensor).detach()
    if first_dtype and torch.equal((rounded := values.to(first_dtype)).to(values.dtype), values):
        values = rounded
    bits = values.view(_INTEGER_OF_SIZE[values.element_size()])
    total = torch.zeros((), dtype=torch.int64, device=bits.device)
    for run in box.runs(_CHUNK_ON_CPU if bits.is_cpu else _CHUNK_ON_GPU):
        chunk, odd_numbers = run.of(bits, box), run.positions_in(tensor.shape, bits.device).mul_(2).add_(1)
        total += (odd_numbers.mul_(chunk) if version == 1 else _hash(odd_numbers, chunk)).sum()  # It wraps around.
    return int(total)


def _hash(odd_numbers: Tensor, bits: Tensor) -> Tensor:
    result = odd_numbers.mul_(_FACTORS[0]).add_(bits)
    for factor in _FACTORS[1:]:
        result *= factor
        result ^= result >> 32
    return result


def describe(
    tensor: Tensor, total: int, first_dtype: torch.dtype | None = None, version: int = VERSION
) -> dict[str, Any]:
    """Return a weight's entry in `LeftOut`, given the sum of its shards' `own_part`."""
    dtype = str(first_dtype or tensor.dtype).removeprefix("torch.")
    return {"dtype": dtype, "shape": list(tensor.shape), "fingerprint": f"{total % 2**64:016x}", "version": version}


def check_same_base(left_out: LeftOut, found: Callable[[str], Mapping[str, Any] | None]) -> None:
    """Raise an error unless the model has the weights that a checkpoint left out. `found` describes the model's."""
    problems = []
    for name, saved in left_out.items():
        if (own := found(name)) is None:
            problems.append(f"it lacks {name}")
        elif (own["dtype"], own["shape"]) != (saved["dtype"], saved["shape"]):
            problems.append(f"its {name} is {own['dtype']} {own['shape']}, not {saved['dtype']} {saved['shape']}")
        elif own["fingerprint"] != saved["fingerprint"]:
            problems.append(f"its {name} has other values")
    if problems:
        raise OtherBaseError(
            f"The checkpoint leaves out the frozen weights, and this model's are not those that it was trained with: "
            f"{listing(problems, 3)}. Build the model anew, from the same pretrained weights, or choose a new "
            "run_dir."
        )
