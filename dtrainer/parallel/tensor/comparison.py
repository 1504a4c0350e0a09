"""Checks, on the first input of each kind of block, that the split block computes what the unsplit one does.

A plan can be wrong without any error. Attention that divides its rank's features by the number of all heads gets heads
of half the size. A layer that computes queries, keys and values at once gives the first rank only queries and keys.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dtrainer import _compat, devices, shards
from dtrainer.distributed import World
from dtrainer.errors import UsageError, add_note
from dtrainer.parallel.compiled_blocks import is_cache
from dtrainer.parallel.tensor.layers import SplitLayers

_TOLERANCE = {False: 2e-3, True: 5e-2}
"""By whether the activations have half precision. With TF32, float32 is rounded to about 5e-4."""
_ADVICE = (
    'Between a "colwise" and a "rowwise" layer, each rank has only some features or heads, so view them as '
    "(..., -1, head_size). If one layer makes several results, or the code needs all of its features, use "
    '"colwise_gather_output" and "rowwise_split_input".'
)


class Comparisons:
    """Make it once the model is sharded, so that its hooks run when a block's weights are gathered."""

    def __init__(self, model: nn.Module, units: Collection[nn.Module], layers: SplitLayers, world: World) -> None:
        self._layers = layers
        self._world = world
        self._paths = {layer: _compat.uncompiled_name(path) for path, layer in model.named_modules()}
        self._handles = {}
        first_of_kind = {type(each).__name__: each for each in reversed(list(self._find_blocks(model, set(units))))}
        for block in first_of_kind.values():
            self._handles[block] = block.register_forward_pre_hook(self._compare, with_kwargs=True)

    def _find_blocks(self, module: nn.Module, units: set[nn.Module]) -> Iterator[nn.Module]:
        """Yield the units, and outside of them the smallest modules, inside which the activations are split."""
        inner = [block for child in module.children() for block in self._find_blocks(child, units)]
        styles = [self._layers.plan.named.get(each) for each in module.modules()]
        splits = any(each and each.has_split_output for each in styles)
        joins = any(each and each.has_split_input for each in styles)
        has_inner_unit = any(each in units and each in self._layers.plan.named for each in module.modules())
        if module in units and units.isdisjoint(inner):
            inner = []
        yield from inner or ([module] if splits and joins and not has_inner_unit else [])

    @torch.compiler.disable
    def _compare(self, block: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if not any(_compat.is_fake(shards.local(each)) for each in block.parameters()):
            self._run_both_ways(block, arguments, keywords)
        # After an error the hook stays, since the recipes try several ways to run a model, and catch their errors.
        self._handles.pop(block).remove()

    def _run_both_ways(self, block: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        arguments = tuple(None if is_cache(each) else each for each in arguments)
        keywords = {name: None if is_cache(each) else each for name, each in keywords.items()}
        forward = functools.partial(block.forward, *arguments, **keywords)
        generator = devices.generator_of(self._world.device)
        with _evaluating(block, self._world.device):
            state = generator.get_state()
            with self._layers.unsplit(block.modules()):
                expected = self._split_inputs(block, forward)
            try:
                found = self._split_inputs(block, forward)
            except RuntimeError as error:
                add_note(error, f"{self._paths[block]} has run unsplit, and fails with tensor_parallel. {_ADVICE}")
                raise
            if not torch.equal(state, generator.get_state()):
                return
        self._world.run_on_all(lambda: self._check(found, expected))

    def _check(self, found: dict[nn.Module, Tensor], expected: dict[nn.Module, Tensor]) -> None:
        for layer, part in found.items():
            wanted = expected[layer].chunk(self._world.tensor.size, -1)[self._world.tensor.rank].double()
            if part.shape != wanted.shape or (part - wanted).norm() > _TOLERANCE[part.itemsize == 2] * wanted.norm():
                raise UsageError(
                    f"With tensor_parallel, {self._paths[layer]} gets another input than in one process. {_ADVICE}"
                )

    def _split_inputs(self, block: nn.Module, forward: Any) -> dict[nn.Module, Tensor]:
        inputs: dict[nn.Module, Tensor] = {}

        def keep(layer: nn.Module, arguments: Any) -> None:
            inputs.setdefault(layer, arguments[0])

        with ExitStack() as stack:
            for layer in block.modules():
                if (style := self._layers.plan.named.get(layer)) and style.has_split_input:
                    stack.enter_context(layer.register_forward_pre_hook(keep, prepend=True))
            forward()
        return inputs


@contextmanager
def _evaluating(block: nn.Module, device: torch.device) -> Iterator[None]:
    modes = {module: module.training for module in block.modules()}
    try:
        for module in modes:
            module.training = False
        with torch.no_grad(), devices.fork_torch_rng(device), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        torch.clear_autocast_cache()  # It has casts without a gradient.
        for module, is_training in modes.items():
            module.training = is_training
