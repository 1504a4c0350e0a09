"""Warnings of mistakes in a model that would train without an error, only worse."""

from __future__ import annotations

import warnings

import torch
from torch import nn

from dtrainer.calls.summary import DTYPE_NAMES
from dtrainer.errors import listing
from dtrainer.parallel.master_weights import HALF_DTYPES


def warn_of_half_precision_weights(model: nn.Module) -> None:
    """For a run that an earlier release began, and that therefore has no master weights."""
    half = {name: each for name, each in model.named_parameters() if each.requires_grad and each.dtype in HALF_DTYPES}
    if half:
        dtype = next(iter(half.values())).dtype
        warnings.warn(
            f"These trainable weights are in {DTYPE_NAMES[dtype]}: {listing(half, 4)}. An update of less than about "
            f"1/{round(2 / torch.finfo(dtype).eps)} of a weight is rounded away. This run began without float32 "
            "master weights, and goes on so. Pass master_weights=True to add them, or False to hide this warning.",
            stacklevel=2,
        )
