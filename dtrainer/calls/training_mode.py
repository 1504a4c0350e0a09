"""Puts the model into training mode when `fit` starts."""

from __future__ import annotations

import warnings

from torch import nn

from dtrainer.calls.call import Call
from dtrainer.errors import listing


def enter_training_mode(call: Call) -> None:
    """A submodule that the user put in eval mode stays in it, as a frozen backbone should."""
    if not call.model.training:
        call.model.train()
    if call.world.is_main:
        _warn_of_eval_mode(call.model)


def _warn_of_eval_mode(model: nn.Module) -> None:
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


def _trainable_in_eval_mode(module: nn.Module, path: str) -> dict[str, nn.Module]:
    """Return the outermost submodules that are in eval mode and have trainable weights, by their paths."""
    if not module.training:
        return {path.lstrip("."): module} if any(each.requires_grad for each in module.parameters()) else {}
    found: dict[str, nn.Module] = {}
    for name, child in module.named_children():
        found |= _trainable_in_eval_mode(child, f"{path}.{name}")
    return found
