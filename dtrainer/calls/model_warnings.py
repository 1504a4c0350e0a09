"""Warnings of mistakes in a model that would train without an error, only worse."""

from __future__ import annotations

import warnings

import torch
from torch import nn

from dtrainer.calls.summary import DTYPE_NAMES
from dtrainer.errors import listing
from dtrainer.parallel.master_weights import HALF_DTYPES


def warn_of_eval_mode(model: nn.Module) -> None:
    if not (found := _trainable_in_eval_mode(model, "")):
        return
    # transformers sets this attribute on the modules that would recompute, and they do so only in training mode.
    inside = (each for module in found.values() for each in module.modules())
    wants_checkpointing = any(getattr(each, "gradient_checkpointing", None) is True for each in inside)
    checkpointing = " The gradient checkpointing that you enabled is off too." if wants_checkpointing else ""
    warnings.warn(
        f"These submodules have trainable weights but are in eval mode, and stay so: {listing(found)}.{checkpointing} "
        "from_pretrained returns a model in eval mode, which turns off dropout, BatchNorm's updates and gradient "
        "checkpointing. Call .train() on them.",
        stacklevel=2,
    )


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


def _trainable_in_eval_mode(module: nn.Module, path: str) -> dict[str, nn.Module]:
    """Return the outermost submodules that are in eval mode and have trainable weights, by their paths."""
    if not module.training:
        return {path.lstrip("."): module} if any(each.requires_grad for each in module.parameters()) else {}
    found: dict[str, nn.Module] = {}
    for name, child in module.named_children():
        found |= _trainable_in_eval_mode(child, f"{path}.{name}")
    return found
