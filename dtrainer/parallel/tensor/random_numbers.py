"""Gives each rank its own dropout masks on split activations, and the same masks on all others.

The activations are split from the output of a "colwise" layer to the input of a "rowwise" one. Hooks on those layers
switch the generator. Compiled code can do that only with a graph break, so it switches only if the model has dropout.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from dtrainer import devices
from dtrainer.distributed import World
from dtrainer.errors import UsageError
from dtrainer.parallel.tensor.plan import Plan


class RandomNumbers:
    """Installs the hooks that switch the random generator around a model's split layers.

    Attributes:
        is_compiled: Whether the current call of the trainer compiles.
    """

    def __init__(self, root: nn.Module, blocks: Iterable[nn.Module], plan: Plan, world: World) -> None:
        self.is_compiled = False
        self._ranks = world.tensor
        self._generator = devices.generator_of(world.device)
        self._has_dropout = any(map(_names_dropout, root.modules()))
        self._state_before_block: Tensor | None = None
        root.register_forward_pre_hook(lambda *_: self._ranks.forget_random_numbers())
        for layer, style in plan.named.items():
            if style.has_split_input or style.has_split_output:
                layer.register_forward_pre_hook(functools.partial(self._switch, style.has_split_input))
                layer.register_forward_hook(functools.partial(self._switch, style.has_split_output))
        for block in () if self._has_dropout else blocks:
            block.register_forward_pre_hook(self._before_block)
            block.register_forward_hook(self._after_block)

    def _switch(self, is_split: bool, *_: Any) -> None:
        if self._has_dropout or not torch.compiler.is_compiling():
            self._switch_generator(is_split)

    @torch.compiler.disable
    def _switch_generator(self, is_split: bool) -> None:
        if is_split:
            self._ranks.use_own_random_numbers()
        else:
            self._ranks.use_shared_random_numbers()

    @torch.compiler.disable
    def _before_block(self, *_: Any) -> None:
        if self.is_compiled:
            self._state_before_block = self._generator.get_state()

    @torch.compiler.disable
    def _after_block(self, block: nn.Module, *_: Any) -> None:
        before, self._state_before_block = self._state_before_block, None
        if before is not None and not torch.equal(before, self._generator.get_state()):
            raise UsageError(
                "A compiled block draws random numbers, which under tensor_parallel would be the same for each rank's "
                "part. Keep the probability in an nn.Dropout, or pass compile=False."
            )


def _names_dropout(module: nn.Module) -> bool:
    """Attention often keeps the probability in an attribute, such as `attention_dropout`."""
    is_dropout = "drop" in type(module).__name__.lower()
    values = [value for name, value in vars(module).items() if is_dropout or "drop" in name]
    return any(isinstance(value, float) and value > 0 for value in values)
