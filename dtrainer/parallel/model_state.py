"""Gets and loads a model's state, under the names that it has without `torch.compile`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dtrainer import _compat
from dtrainer.errors import UsageError, listing


def get_state(model: nn.Module) -> dict[str, Any]:
    own = model.state_dict()
    return _compat.with_module_versions(_uncompiled(own), _uncompiled(_compat.module_versions(own)))


def check_state(
    model: nn.Module, saved: Mapping[str, Any], has_loading_code: Callable[[nn.Module], bool]
) -> dict[str, str]:
    """Raise `UsageError` if `saved` is clearly another model's state. Otherwise return the entries that differ.

    A module with loading code of its own may resize, add or rename its entries, as a quantization observer does. So
    only the other modules' entries count here.
    """
    modules = model.named_modules(remove_duplicate=False)
    custom = [_compat.uncompiled_name(path) for path, module in modules if has_loading_code(module)]
    custom_prefixes = tuple(f"{path}." if path else "" for path in custom)
    mismatches = _find_mismatches(_uncompiled(model.state_dict()), saved)
    if problems := [problem for name, problem in mismatches.items() if not name.startswith(custom_prefixes)]:
        raise _another_model_error(model, listing(problems, 4))
    return mismatches


def load_state(model: nn.Module, saved: Mapping[str, Any]) -> None:
    """Load what `get_state` returned, or raise `UsageError` if it is another model's."""
    # This comes first, so that most mismatches leave the model as it was.
    mismatches = check_state(model, saved, _compat.may_change_entries_on_load)
    own, modules = model.state_dict(), dict(model.named_modules(remove_duplicate=False))

    # The last of several paths with one uncompiled name is the innermost, which has the entries.
    own_names, own_paths = ({_compat.uncompiled_name(name): name for name in names} for names in (own, modules))

    def own_name(name: str) -> str:
        path, _, attribute = name.rpartition(".")
        return own_names.get(name) or f"{own_paths.get(path, path)}.{attribute}".lstrip(".")

    saved_versions = _compat.module_versions(saved)
    versions = {
        name: saved_versions.get(_compat.uncompiled_name(name), version)
        for name, version in _compat.module_versions(own).items()
    }
    try:
        model.load_state_dict(_compat.with_module_versions({own_name(name): saved[name] for name in saved}, versions))
    except RuntimeError as error:
        if not mismatches:
            raise
        raise _another_model_error(model, " ".join(str(error).split()).rstrip(".")) from None


def converted_parameters(model: nn.Module, saved: Mapping[str, Any]) -> set[Tensor]:
    """Return the parameters that have another dtype than in the saved state."""
    parameters = _uncompiled(dict(model.named_parameters()))
    return {each for name, each in parameters.items() if getattr(saved.get(name), "dtype", each.dtype) != each.dtype}


def _uncompiled(by_name: Mapping[str, Any]) -> dict[str, Any]:
    return {_compat.uncompiled_name(name): value for name, value in by_name.items()}


def _find_mismatches(own: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, str]:
    """Return a description of each entry that differs, by its name."""
    problems = {name: f"it lacks {name}" for name in own if name not in saved}
    problems |= {name: f"the model has no {name}" for name in saved if name not in own}
    for name, value in own.items():
        has_shape = isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
        if has_shape and isinstance(saved.get(name), Tensor) and value.shape != saved[name].shape:
            problems[name] = f"its {name} has shape {tuple(saved[name].shape)}, not {tuple(value.shape)}"
    return problems


def _another_model_error(model: nn.Module, problems: str) -> UsageError:
    return UsageError(
        f"The checkpoint was saved from another model than this {type(model).__name__}: {problems}. "
        "Build the model as it was saved, or choose a new run_dir."
    )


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


def find_state_of_parameters(model: nn.Module, state: Any) -> list[tuple[Tensor, Tensor]]:
    """Pair the tensors in nested containers with the parameters that they seem to belong to, as a moving average does.

    Those have a parameter's shape, and are either under that parameter's name, or in a list of one for each parameter
    or for each trainable one.
    """
    named = model.named_parameters(remove_duplicate=False)
    by_name = {key: each for name, each in named for key in (name, _compat.uncompiled_name(name))}
    lists = [[p for p in model.parameters() if p.requires_grad or keeps_frozen] for keeps_frozen in (True, False)]

    def find(value: Any) -> Iterator[tuple[Tensor, Any]]:
        if isinstance(value, Mapping):
            for key, item in value.items():
                is_named = isinstance(item, Tensor) and key in by_name and by_name[key].shape == item.shape
                yield from [(item, by_name[key])] if is_named else find(item)
        elif isinstance(value, list | tuple):
            shapes = [isinstance(item, Tensor) and item.shape for item in value]
            if parameters := next((each for each in lists if [p.shape for p in each] == shapes), None):
                yield from zip(value, parameters, strict=True)
            else:
                yield from (found for item in value for found in find(item))

    return list(find(state))


def _differ_in_shape(own: Any, saved: Any) -> bool:
    has_shape = isinstance(own, Tensor) and not nn.parameter.is_lazy(own)
    return has_shape and own.shape != getattr(saved, "shape", None)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta
