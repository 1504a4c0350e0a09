"""Puts the model into training mode when `fit` starts.

A submodule in eval mode stays in it, as a frozen backbone should. The exception is a transformers model that is being
trained: `from_pretrained` has put that one in eval mode, and not the user.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from dtrainer import _compat
from dtrainer.calls.call import Call
from dtrainer.errors import listing
from dtrainer.parallel.blocks import transformers_models
from dtrainer.train.optim.configured import parameters_of

_CHOICE = "pretrained_in_training_mode"
"""Its key among the run's automatic choices. A run that was saved without it goes on in the modes that it began in."""


def enter_training_mode(call: Call) -> None:
    if not call.model.training:
        call.model.train()


def train_pretrained_models(call: Call, optimizers: Sequence[Optimizer], saved_settings: Mapping[str, Any]) -> None:
    """Put the transformers models that are being trained into training mode, and warn of other trained submodules.

    Args:
        call: Its automatic settings have been chosen.
        optimizers: A model that is in none of them, such as a teacher, is not trained even if it is not frozen.
        saved_settings: Those of the checkpoint that is resumed. A new run has none.
    """
    trained = {parameter for parameter in parameters_of(*optimizers) if parameter.requires_grad}
    if transformers_models(call.model):
        is_on = not saved_settings or saved_settings.get("automatic", {}).get(_CHOICE, False)
        call.attributes.automatic[_CHOICE] = is_on
        if is_on:
            _train_only(call.model, _left_in_eval_mode(call.model, trained))
    if call.world.is_main:
        _warn_of_eval_mode(call.model, trained)


def _left_in_eval_mode(model: nn.Module, trained: set[Tensor]) -> set[nn.Module]:
    """Return the submodules that only `from_pretrained` has put in eval mode, without the frozen models among them."""
    pretrained = transformers_models(model)
    # `from_pretrained` sets the mode of the model that it returns. That of a part or of a wrapper is the user's choice.
    parts = {part for each in pretrained for part in transformers_models(each)[1:]}
    found: set[nn.Module] = set()
    for module in _trained_in_eval_mode(model, "", trained).values():
        original, _, _ = _compat.unwrap_compiled(module)
        if original in pretrained and original not in parts and _is_wholly_in_eval_mode(original):
            found.update(module.modules())
    for each in pretrained:
        if trained.isdisjoint(each.parameters()):
            found.difference_update(each.modules())
    return found


def _is_wholly_in_eval_mode(model: nn.Module) -> bool:
    """Layers that were added later, such as adapters or a new head, are in training mode only because they are new."""
    original = filter(_compat.was_built_by_transformers, model.modules())
    return not any(module.training for module in original)


def _train_only(model: nn.Module, modules: set[nn.Module]) -> None:
    """Call the whole model's `train`, which the user may have overridden to keep a part in eval mode."""
    if not modules:
        return
    others = {module: module.training for module in model.modules() if module not in modules}
    model.train()
    for module, was_training in others.items():
        if module.training and not was_training:
            module.eval()  # It may do more than set its flag.
    for module, was_training in others.items():
        module.training = was_training


def _warn_of_eval_mode(model: nn.Module, trained: set[Tensor]) -> None:
    if not (found := _trained_in_eval_mode(model, "", trained)):
        return
    # transformers sets this attribute on the modules that would recompute, and they do so only in training mode.
    inside = (each for module in found.values() for each in module.modules())
    wants_checkpointing = any(getattr(each, "gradient_checkpointing", None) is True for each in inside)
    checkpointing = " The gradient checkpointing that you enabled is off too." if wants_checkpointing else ""
    warnings.warn(
        f"These submodules are trained in eval mode, and stay so: {listing(found)}.{checkpointing} That turns off "
        "their dropout and BatchNorm's updates. If you want those, call .train() on them.",
        stacklevel=2,
    )


def _trained_in_eval_mode(module: nn.Module, path: str, trained: set[Tensor]) -> dict[str, nn.Module]:
    """Return the outermost submodules that are in eval mode and have trained weights, by their paths."""
    if not module.training:
        return {} if trained.isdisjoint(module.parameters()) else {path.lstrip("."): module}
    found: dict[str, nn.Module] = {}
    for name, child in module.named_children():
        found |= _trained_in_eval_mode(child, f"{path}.{name}", trained)
    return found
