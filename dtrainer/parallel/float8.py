"""`precision="fp8"`: the blocks' large linear layers compute their matrix products in float8, with torchao.

A layer's input, weight and output gradient are each scaled by their largest value, and rounded to 8 bits, for one
product at a time. That is torchao's tensorwise recipe, and it has no state. torchao would replace the layers. Here only
their `forward` is replaced, so that master weights, FSDP, peft and checkpoints see the layers that they know.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dtrainer import devices
from dtrainer.distributed import World
from dtrainer.errors import UsageError
from dtrainer.parallel.blocks import Classes, call_forward, find_blocks, replacing_forward
from dtrainer.parallel.master_weights import can_be_cast

_MIN_OUTPUTS = 1024
"""In a smaller layer, scaling and rounding take longer than the product saves."""
_MULTIPLE = 16
"""A GPU's float8 kernels need every size of a product to be a multiple of this."""
_LINEAR_FORWARDS = ("torch.nn.modules.linear.Linear.forward", "transformers.pytorch_utils.Conv1D.forward")
_MAX_RELATIVE_ERROR = 0.15
"""Rounding to float8 changes a product by about 0.04, and its gradients by about 0.06."""


class _Product(NamedTuple):
    """torchao's differentiable `inputs @ matrix`, and the settings that it takes after those two."""

    function: Any
    kernel_settings: Any
    recipe: Any


@contextmanager
def computing_in_float8(model: nn.Module, wrap: Classes | None, world: World) -> Iterator[None]:
    """Use float8 in the blocks that FSDP would find, during the `with` block. Every rank must call this."""
    layers = _find_layers(model, wrap)
    if not layers:
        raise UsageError(
            f'precision is "fp8", but no block of the model has a linear layer with at least {_MIN_OUTPUTS:,} outputs '
            f"and sizes that are multiples of {_MULTIPLE}. The blocks are the members of a ModuleList or a Sequential. "
            'Use precision="bf16".'
        )
    product = _make_product(world.device)
    if devices.is_gpu(world.device):
        world.run_on_all(lambda: _check_gpu(product, world.device))
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(replacing_forward(layer, functools.partial(_forward, product)))
        yield


def _find_layers(model: nn.Module, wrap: Classes | None) -> set[nn.Module]:
    return {
        layer
        for block in find_blocks(model, "wrap", wrap)
        for name, layer in block.named_modules()
        if "lora_" not in name and _is_plain_linear(layer) and _is_large(layer)
    }


def _is_plain_linear(layer: Any) -> bool:
    """A layer with a `forward` of its own, such as a quantized one, may compute something else."""
    if isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return False  # `MultiheadAttention` uses its weight, and never calls it.
    if "forward" in vars(layer):
        return False
    forward = type(layer).forward
    name = f"{forward.__module__}.{getattr(forward, '__qualname__', None)}"
    return name in _LINEAR_FORWARDS and can_be_cast(layer.weight)


def _is_large(layer: Any) -> bool:
    if isinstance(layer, nn.Linear):
        outputs, inputs = layer.weight.shape
    else:
        inputs, outputs = layer.weight.shape
    return outputs >= _MIN_OUTPUTS and inputs % _MULTIPLE == 0 and outputs % _MULTIPLE == 0


def _make_product(device: torch.device) -> _Product:
    if importlib.util.find_spec("torchao") is None:
        raise UsageError(
            'precision="fp8" needs torchao. Install dtrainer\'s torchao extra: in its source folder, run '
            "pip install '.[torchao]'."
        )
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from torchao.float8.float8_linear import matmul_with_hp_or_float8_args

    # The defaults are the tensorwise recipe. Converting a layer also applies torchao's fixes to the compiler.
    recipe = Float8LinearConfig(emulate=not devices.is_gpu(device))
    example = convert_to_float8_training(nn.Linear(_MULTIPLE, _MULTIPLE, device="meta"), config=recipe)
    return _Product(matmul_with_hp_or_float8_args, example.linear_mm_config, recipe)


def _multiply(product: _Product, inputs: Tensor, matrix: Tensor) -> Tensor:
    return product.function.apply(inputs, matrix, product.kernel_settings, product.recipe)


def _forward(product: _Product, layer: Any, earlier: Any, /, input: Tensor) -> Tensor:
    """Where autocast is off, the model wants more precision than bf16, so it gets no float8 either."""
    device_type = input.device.type
    if input.is_nested or not torch.is_autocast_enabled(device_type):
        return call_forward(layer, earlier, input)
    rows = input.numel() // input.shape[-1]
    if rows == 0 or rows % _MULTIPLE != 0:
        return call_forward(layer, earlier, input)

    matrix = layer.weight.t() if isinstance(layer, nn.Linear) else layer.weight
    output = _multiply(product, input.to(torch.get_autocast_dtype(device_type)), matrix)
    if layer.bias is None:
        # A view that an autograd function has returned must not be changed in place, as by `ReLU(inplace=True)`.
        return output.clone()
    return output + layer.bias.to(output.dtype)


def _check_gpu(product: _Product, device: torch.device) -> None:
    """Compare one small product and its two gradients with those in bf16."""
    name = devices.device_name(device)
    try:
        results = _run_example(functools.partial(_multiply, product), device)
    except RuntimeError as error:
        raise UsageError(
            f'precision is "fp8", but the {name} could not multiply in float8. That needs an NVIDIA GPU of compute '
            f'capability 8.9 or more, such as an L40S or an H100, or an AMD MI300 or newer. Use precision="bf16". '
            f"torch said: {error!s:.300}"
        ) from error
    for result, expected in zip(results, _run_example(torch.mm, device), strict=True):
        difference = float((result - expected).norm() / expected.norm())
        if not difference < _MAX_RELATIVE_ERROR:
            raise UsageError(
                f'precision is "fp8", but on the {name} a float8 product differs from the bf16 one by '
                f"{difference:.0%}, and rounding explains at most {_MAX_RELATIVE_ERROR:.0%}. Install a torchao that is "
                f'made for torch {torch.__version__}, or use precision="bf16".'
            )


@torch.inference_mode(False)
@torch.enable_grad()
def _run_example(multiply: Callable[[Tensor, Tensor], Tensor], device: torch.device) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, torch.bfloat16)

    inputs = draw(32, 64).requires_grad_()
    weight = draw(128, 64).requires_grad_()
    output = multiply(inputs, weight.t())
    gradients = torch.autograd.grad(output, (inputs, weight), draw(32, 128))
    return [each.detach().float() for each in (output, *gradients)]
