"""Activation checkpointing: a block keeps only its inputs, and runs again in the backward pass.

It changes neither the names in the state dict nor the numbers, and works with every strategy.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dtrainer.errors import UsageError
from dtrainer.parallel.blocks import Classes, call_forward, check_classes, find_blocks, replacing_forward
from dtrainer.parallel.buffers import copy_buffers, using_buffers

_ARGUMENT = "activation_checkpointing"


def check_setting(setting: Any) -> bool | list[str | type]:
    """Return the argument of `DDP` or `FSDP`, or raise an error that names it."""
    return setting if isinstance(setting, bool) else check_classes(_ARGUMENT, setting)


@contextmanager
def checkpointing_activations(model: nn.Module, setting: bool | Classes, wrap: Classes | None) -> Iterator[None]:
    """Checkpoint the blocks of the classes in `setting` during the `with` block. True stands for `wrap`."""
    blocks = find_blocks(model, _ARGUMENT, wrap if isinstance(setting, bool) else setting) if setting else []
    if setting and not blocks:
        raise UsageError(
            f"{_ARGUMENT} is True, but the model has no ModuleList or Sequential of blocks. "
            f"Name the classes to checkpoint, as in {_ARGUMENT}=[Block]."
        )
    with ExitStack() as stack:
        for module in _hugging_face_models(model) if blocks else []:
            # Its own switch also turns off its key-value cache, to which the second pass would append again.
            layers = [each for each in module.modules() if hasattr(each, "gradient_checkpointing") and each in blocks]
            if layers and not any(layer.gradient_checkpointing for layer in layers):
                # Newer releases of transformers have renamed these two methods.
                kind = "activation" if hasattr(module, "activation_checkpointing_enable") else "gradient"
                getattr(module, f"{kind}_checkpointing_enable")({"use_reentrant": False})
                stack.callback(getattr(module, f"{kind}_checkpointing_disable"))
        for block in blocks:
            if not getattr(block, "gradient_checkpointing", False):
                stack.enter_context(replacing_forward(block, _forward))
        yield


def _hugging_face_models(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if getattr(module, "supports_gradient_checkpointing", False)]


def _forward(block: nn.Module, earlier: Any, /, *arguments: Any, **keywords: Any) -> Any:
    forward = functools.partial(call_forward, block, earlier, **keywords)
    if not torch.is_grad_enabled():
        return forward(*arguments)
    options: dict[str, Any] = {}
    if not torch.compiler.is_compiling():  # The compiler repeats no change of a buffer.
        options["context_fn"] = functools.partial(_contexts_of_both_passes, block)
    return checkpoint(forward, *arguments, use_reentrant=False, **options)


def _contexts_of_both_passes(block: nn.Module) -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
    return nullcontext(), _SecondPass(block)


class _SecondPass(ExitStack):
    """Gives the second pass the buffers that the first one found, and then discards what it did to them.

    Otherwise BatchNorm would count each batch twice, and spectral norm would compute other weights the second time.
    """

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self._block, self._first_buffers = block, copy_buffers(block)

    def __enter__(self) -> _SecondPass:
        self.enter_context(using_buffers(self._block, {name: b.clone() for name, b in self._first_buffers.items()}))
        return self
