"""Which of torch's operations can be recorded. Any other operation is computed at once, which is always correct."""

from __future__ import annotations

from typing import Any

import torch

from dtrainer import _compat

MIN_ELEMENTS = 2**14
"""Smaller tensors are real, so a constructor that reads them, as with `.item()`, replays nothing."""

RANDOM_FILLS = {
    *("normal_", "uniform_", "random_", "bernoulli_", "exponential_", "log_normal_", "cauchy_", "geometric_"),
}
OVERWRITING = {"fill_", "zero_", "copy_", *RANDOM_FILLS}
"""In-place operations that do not read the tensor that they write."""

FACTORIES = {
    *("empty", "empty_strided", "empty_permuted", "zeros", "ones", "full", "eye", "arange", "linspace", "logspace"),
    *("rand", "randn", "randint", "randperm", "normal"),
}
LIKE_FACTORIES = {
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like"),
    *("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"),
}
"""Operations that use the shape and the dtype of their first argument, but not its values."""

_COPIES = {_compat.TO_OPERATION, "clone", "cat", "stack", "repeat", "tril", "triu", "flip", "roll", "constant_pad_nd"}


def name_of(operation: Any) -> str:
    """Return "add_" for `aten.add_.Tensor`, and "" for an operation of another library."""
    return operation.overloadpacket.__name__ if operation.namespace == "aten" else ""


def is_random(operation: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operation.tags


def is_view(operation: Any) -> bool:
    """Return whether the results share the first argument's storage. The "unsafe" views do not declare that."""
    unsafe = (_compat.RESHAPE_OPERATION, "unsafe_split", "unsafe_split_with_sizes")
    return operation.is_view or name_of(operation) in unsafe


def is_in_place_view(operation: Any) -> bool:
    """Return whether the operation changes a tensor's shape or strides, but not its storage."""
    return name_of(operation) in ("t_", "transpose_", "squeeze_", "unsqueeze_", "as_strided_", "detach_")


def needs_own_memory(operation: Any) -> bool:
    """Return whether copies of the arguments will not do. Batch norm changes its statistics without declaring it."""
    name = name_of(operation)
    return name in ("set_", "is_set_to") or "batch_norm" in name


def can_record_result(operation: Any) -> bool:
    """Return whether the operation makes one new tensor, at a cost of about one pass over that tensor."""
    if operation.namespace == "dtrainer":  # The recipes' quantization.
        return True
    name = name_of(operation)
    is_pointwise = bool(name) and torch.Tag.pointwise in operation.tags
    return is_pointwise or name in FACTORIES or name in LIKE_FACTORIES or name in _COPIES


def can_record_write(operation: Any) -> bool:
    """Return whether the operation only changes the values of its first argument."""
    name = name_of(operation)
    if is_random(operation):
        return name in RANDOM_FILLS
    return name.endswith("_") and not name.startswith("_foreach_") and torch.Tag.inplace_view not in operation.tags
