"""Finds a model's blocks: the submodules that FSDP gathers one at a time, or whose activations are recomputed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from dtrainer import _compat
from dtrainer.errors import UsageError, UsageTypeError, listing

Classes = Sequence[str | type]
"""Subclasses of `nn.Module`, or their names."""


def check_classes(argument: str, classes: Any) -> list[str | type]:
    """Return the argument as a list, or raise an error that names it."""
    is_list = isinstance(classes, list | tuple | set | frozenset)
    if not is_list or not all(isinstance(each, str) or _is_module_class(each) for each in classes):
        raise UsageTypeError(
            f'{argument} is {classes!r:.80}; expected a list of module classes or of their names, such as ["Block"].'
        )
    return sorted(classes, key=class_name)


def class_name(cls: str | type) -> str:
    return cls if isinstance(cls, str) else cls.__name__


def find_blocks(model: nn.Module, argument: str, classes: Classes | None) -> list[nn.Module]:
    """Return the submodules of these classes or, with None, the default blocks, in the order of `model.modules()`."""
    submodules = list(model.modules())[1:]
    if classes is None:
        found = set(_default_blocks(model, nn.ModuleList)) or set(_default_blocks(model, nn.Sequential))
        return [module for module in submodules if module in found]
    for cls in classes:
        matches = [module for module in submodules if _is_instance(module, cls)]
        if not matches:
            present = dict.fromkeys(type(module).__name__ for module in submodules if _can_be_block(module))
            raise UsageError(
                f"{argument} names {class_name(cls)}, but the model has no submodule of that class. "
                f"It has {listing(present, 12) or 'no submodule with parameters'}."
            )
        if not all(map(_has_forward, matches)):
            raise UsageError(f"{argument} names {class_name(cls)}, which has no forward. Name its members' class.")
    return [module for module in submodules if any(_is_instance(module, cls) for cls in classes)]


def _default_blocks(module: nn.Module, container: type[nn.Module]) -> Iterator[nn.Module]:
    """Yield the blocks that a Hugging Face model names itself, and the members of the outermost other containers."""
    names = _compat.hugging_face_block_names(module)
    if named := list(_outermost(module, lambda each: any(_is_instance(each, name) for name in names))):
        yield from named
    elif isinstance(module, container):
        yield from _outermost(module, _can_be_block)
    else:
        for child in module.children():
            yield from _default_blocks(child, container)


def _outermost(module: nn.Module, matches: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if matches(child) else _outermost(child, matches)


def _is_instance(module: nn.Module, cls: str | type) -> bool:
    if isinstance(cls, type):
        return isinstance(module, cls)
    return any(cls in (base.__name__, f"{base.__module__}.{base.__qualname__}") for base in type(module).__mro__)


def _is_module_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


def _can_be_block(module: nn.Module) -> bool:
    return _has_forward(module) and next(module.parameters(), None) is not None


def _has_forward(module: nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is not nn.Module.forward
