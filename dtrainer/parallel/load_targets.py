"""Which of a model's tensors a checkpoint's values may be read straight into, before `load_state_dict` is called."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dtrainer import _compat


def find_load_targets(model: nn.Module, state: Mapping[str, Any]) -> list[tuple[Tensor, Tensor]]:
    """Pair a saved tensor with a parameter or buffer, where `load_state_dict` would only copy the one to the other.

    A module with loading code of its own is left out, with its submodules. That code may keep the present values, or
    swap or transpose the saved ones, so it needs the two apart. If a name or a shape differs, nothing is paired, so
    that a checkpoint which is refused leaves the model as it was.
    """
    own = {_compat.uncompiled_name(name): value for name, value in model.state_dict(keep_vars=True).items()}
    if own.keys() != state.keys() or any(_differ_in_shape(value, state[name]) for name, value in own.items()):
        return []
    custom = {
        tensor
        for module in model.modules()
        if _compat.has_own_loading_code(module)
        for tensor in itertools.chain(module.parameters(), module.buffers())
    }
    saved_by_target: dict[Tensor, set[Tensor]] = {}
    named = itertools.chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
    for name, tensor in named:
        saved = state.get(_compat.uncompiled_name(name))
        if isinstance(saved, Tensor) and _is_plain(tensor) and tensor not in custom:
            saved_by_target.setdefault(tensor, set()).add(saved)
    # Weights that are tied now and were not when they were saved have several values. `load_state_dict` picks one.
    return [(saved.pop(), target) for target, saved in saved_by_target.items() if len(saved) == 1]


def find_state_of_parameters(model: nn.Module, state: Any) -> list[Tensor]:
    """Return the tensors in nested containers that seem to belong to a parameter each, as its moving average does.

    Those have a parameter's shape, and are either under that parameter's name, or in a list of one for each parameter
    or for each trainable one.
    """
    parameters = dict(model.named_parameters(remove_duplicate=False))
    shapes = {key: each.shape for name, each in parameters.items() for key in (name, _compat.uncompiled_name(name))}
    lists = [[p.shape for p in model.parameters() if p.requires_grad or keeps_frozen] for keeps_frozen in (True, False)]

    def find(value: Any) -> Iterator[Tensor]:
        if isinstance(value, Mapping):
            for key, item in value.items():
                yield from [item] if isinstance(item, Tensor) and shapes.get(key) == item.shape else find(item)
        elif isinstance(value, list | tuple):
            is_one_for_each = [isinstance(item, Tensor) and item.shape for item in value] in lists
            yield from value if is_one_for_each else (found for item in value for found in find(item))

    return list(find(state))


def _differ_in_shape(own: Any, saved: Any) -> bool:
    has_shape = isinstance(own, Tensor) and not nn.parameter.is_lazy(own)
    return has_shape and own.shape != getattr(saved, "shape", None)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta
