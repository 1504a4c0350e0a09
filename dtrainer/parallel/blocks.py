"""Finds a model's blocks: the submodules that FSDP gathers one at a time, that are compiled or checkpointed."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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
        if not all(map(has_forward, matches)):
            raise UsageError(f"{argument} names {class_name(cls)}, which has no forward. Name its members' class.")
    return [module for module in submodules if any(_is_instance(module, cls) for cls in classes)]


def transformers_models(model: nn.Module) -> list[Any]:
    """Return the submodules that are models of the transformers library, from the outermost to the innermost."""
    return [module for module in model.modules() if _is_instance(module, "transformers.modeling_utils.PreTrainedModel")]


def adapters_of_parameters(model: nn.Module) -> list[Any]:
    """Return the submodules with which peft adds LoRA to a parameter and not to a layer, as for stacked experts."""
    return [module for module in model.modules() if _is_instance(module, "peft.tuners.lora.layer.ParamWrapper")]


def is_lora_layer(module: nn.Module) -> bool:
    return _is_instance(module, "peft.tuners.lora.layer.Linear")


@contextmanager
def replacing_forward(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """During the `with` block, the module's `forward` is `wrapper(module, earlier, *arguments, **keywords)`.

    The wrapper passes those on to `call_forward`. The module's hooks, and FSDP's among them, stay outside of it.
    """
    before = {"forward": module.forward} if "forward" in vars(module) else {}
    # Unlike a closure, a partial is copied and pickled along with its module.
    forward = functools.partial(wrapper, module, before.get("forward"))
    vars(forward)["__signature__"] = inspect.signature(module.forward)  # transformers reads it.
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        vars(module).update(before)


def call_forward(module: nn.Module, earlier: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Call the `forward` that `replacing_forward` has replaced. `earlier` is None for that of the module's class."""
    if earlier is None:
        return type(module).forward(module, *arguments, **keywords)
    return earlier(*arguments, **keywords)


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
    return has_forward(module) and next(module.parameters(), None) is not None


def has_forward(module: nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is not nn.Module.forward
