"""Puts the model into training mode for `fit`.

A submodule in eval mode stays in it, as a frozen backbone should. The exception is a transformers model, which
`from_pretrained` has put in eval mode, and not the user. It is in training mode for as long as it is being trained.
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


class PretrainedModes:
    """Puts the transformers models that are being trained into training mode, and warns of other trained submodules.

    Args:
        call: Its automatic settings have been chosen.
        optimizers: A model that is in none of them, such as a teacher, is not trained even if it is not frozen.
        saved_settings: Those of the checkpoint that is resumed. A new run has none.
    """

    def __init__(self, call: Call, optimizers: Sequence[Optimizer], saved_settings: Mapping[str, Any]) -> None:
        self._model = call.model
        self._optimizers = optimizers
        self._first_modes: dict[nn.Module, bool] = {}
        """The `training` flags that all layers of those models came with."""
        self._in_training_mode: set[nn.Module] = set()
        self._trainable: list[bool] = []
        if transformers_models(call.model):
            is_on = not saved_settings or saved_settings.get("automatic", {}).get(_CHOICE, False)
            call.attributes.automatic[_CHOICE] = is_on
            if is_on:
                self._first_modes = {module: module.training for module in _left_in_eval_mode(call.model)}
        self.update()
        if call.world.is_main:
            _warn_of_eval_mode(call.model, self._trained())

    def update(self) -> None:
        """Call this before each step, since a callback may have unfrozen or frozen a model."""
        if not self._first_modes:
            return
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        trainable = [parameter.requires_grad for group in groups for parameter in group["params"]]
        if trainable == self._trainable:
            return
        self._trainable = trainable
        trained = self._trained()
        wanted = set(self._first_modes)
        for each in transformers_models(self._model):
            if trained.isdisjoint(each.parameters()):
                wanted.difference_update(each.modules())
        for module in self._in_training_mode - wanted:
            module.training = self._first_modes[module]
        _train_only(self._model, wanted - self._in_training_mode)
        self._in_training_mode = wanted

    def _trained(self) -> set[Tensor]:
        return {parameter for parameter in parameters_of(*self._optimizers) if parameter.requires_grad}


def _left_in_eval_mode(model: nn.Module) -> set[nn.Module]:
    """Return the submodules that only `from_pretrained` has put in eval mode."""
    pretrained = transformers_models(model)
    # `from_pretrained` sets the mode of the model that it returns. That of a part or of a wrapper is the user's choice.
    # A part was loaded by itself if it has a name and its owner has none, as after `from_encoder_decoder_pretrained`.
    parts = {
        part
        for owner in pretrained
        for part in transformers_models(owner)[1:]
        if owner.name_or_path or not part.name_or_path
    }
    found: set[nn.Module] = set()
    for module in _trained_in_eval_mode(model, "", set(model.parameters())).values():
        original, _, _ = _compat.unwrap_compiled(module)
        if original in pretrained and original not in parts and _is_wholly_in_eval_mode(original):
            found.update(module.modules())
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
