"""`compile="blocks"`: compiles each block's `forward`, and leaves the code between the blocks eager.

Blocks of one class and size share their compiled code, so a model of 32 layers compiles as quickly as one of two. It is
compiled once for training and once for evaluation, and again when an input's size first changes.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import nn

from dtrainer import _compat
from dtrainer.compiling import CompiledOrEager
from dtrainer.errors import UsageError
from dtrainer.parallel.blocks import Classes, call_forward, find_blocks, replacing_forward, transformers_models

_CACHE_FIELDS = ("past_key_values", "cache", "cache_params")


@contextmanager
def compiling_blocks(model: nn.Module, wrap: Classes | None, must_compile: bool) -> Iterator[None]:
    """Compile the blocks that FSDP would find, during the `with` block. The names in the state dict do not change."""
    blocks = find_blocks(model, "wrap", wrap)
    if not blocks:
        raise UsageError(
            'compile is "blocks", but the model has no ModuleList or Sequential of blocks. '
            "Pass compile=True to compile its step methods."
        )
    with ExitStack() as stack:
        stack.enter_context(_compat.compiler_settings_for_blocks())
        if not must_compile:
            stack.enter_context(_compat.compiling_backward_with_forward())
        for module in transformers_models(model):
            if "use_cache" in inspect.signature(module.forward).parameters:
                stack.enter_context(replacing_forward(module, _forward_without_default_cache))
        compiled = _compiled if must_compile else functools.cache(_compiled_or_eager)
        for block in blocks:
            stack.enter_context(replacing_forward(block, functools.partial(_forward, compiled, _kind_of(block))))
        yield


def _kind_of(block: nn.Module) -> str:
    """Return a name that blocks share if they can share compiled code."""
    shapes = [(name, tuple(parameter.shape)) for name, parameter in block.named_parameters()]
    return f"{type(block).__name__}_{zlib.crc32(repr(shapes).encode()):08x}"


def _forward(compiled: Any, kind: str, block: nn.Module, earlier: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if torch.compiler.is_compiling():  # It is inside another block.
        return call_forward(block, earlier, *arguments, **keywords)
    if any(map(is_cache, (*arguments, *keywords.values()))):
        # Each block has its own index in a key-value cache, and would be compiled for it, and for each new length.
        if torch.is_grad_enabled():
            warnings.warn("Blocks that get a key-value cache are not compiled. Pass use_cache=False.", stacklevel=1)
        return call_forward(block, earlier, *arguments, **keywords)
    purpose = "training" if torch.is_grad_enabled() else "evaluation"
    return compiled(f"{kind}_for_{purpose}")(block, earlier, *arguments, **keywords)


@functools.cache
def _compiled(name: str) -> Callable[..., Any]:
    """Return a compiled copy of `call_forward`.

    torch keeps its compiled variants, their limit and the sizes that it has seen with a function's code. With a copy
    for each name, the sizes of one kind of block, or of a validation, do not make another's kernels general and slow.
    """
    code = call_forward.__code__.replace(co_name=name)
    return torch.compile(types.FunctionType(code, call_forward.__globals__))


def _compiled_or_eager(name: str) -> Callable[..., Any]:
    return CompiledOrEager(_compiled(name), call_forward, "The model's blocks run")


def _forward_without_default_cache(model: Any, earlier: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """A transformers model fills a key-value cache by default, even in training, where nothing reads it."""
    is_chosen = keywords.get("use_cache") is not None or any(map(is_cache, keywords.values()))
    if is_chosen or len(arguments) > 1 or not getattr(model.config, "use_cache", False):
        return call_forward(model, earlier, *arguments, **keywords)
    output = call_forward(model, earlier, *arguments, **{**keywords, "use_cache": False})
    if not (isinstance(output, Mapping) and dataclasses.is_dataclass(type(output))):
        return output
    kind: Any = type(output)
    missing = {field.name: _MissingCache() for field in dataclasses.fields(kind) if field.name in _CACHE_FIELDS}
    return kind(**{**output, **missing})


def is_cache(value: Any) -> bool:
    return hasattr(type(value), "get_seq_length")


class _MissingCache:
    """With None in its place, a step that passes the cache on would lose its context in silence."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError('With compile="blocks", a model returns a cache only if you pass use_cache=True.')
