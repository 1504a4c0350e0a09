"""Gets and loads a model's state, under the names that it has without `torch.compile`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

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
