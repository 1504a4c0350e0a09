"""Keeps frozen linear layers in NF4, the 4-bit format of QLoRA (Dettmers et al., 2023).

Each group of 64 weights is divided by its largest magnitude, its scale, and rounded to the nearest of 16 levels. A
layer's `packed` has a row of 34 bytes for each group: 32 with two levels' numbers each, and then the bf16 scale.

The levels are those of torchao and bitsandbytes. torchao's tensors also quantize the scales, around their mean. That
mean's rounding may depend on the machine, and a resume checks that the base has the same bits. Here every step is exact
or rounds one value by itself, and FSDP shards the plain bytes over any number of ranks.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from dtrainer.recipes.hf import vocabulary

_GROUP = 64
_LEVELS = [-1.0, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.09105, 0.0]
_LEVELS += [0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.562617, 0.7229568, 1.0]
_GROUPS_IN_A_CHUNK = 2**12
_SHARE_TO_MENTION = 0.1


def quantize_layers(net: Any, layers: Collection[nn.Module]) -> None:
    """Change those of `layers` in place that are plain and frozen. In `dt.defer_init()`, that takes no time."""
    levels = _pairs_of_levels()
    for layer in layers:
        weight: Any = layer.weight
        is_frozen_bf16 = weight.dtype == torch.bfloat16 and not weight.requires_grad
        if type(layer) in _QUANTIZED_CLASSES and is_frozen_bf16 and weight.numel() % _GROUP == 0:
            del layer.weight
            layer.__class__ = _QUANTIZED_CLASSES[type(layer)]
            layer.weight_shape = weight.shape
            layer.packed = nn.Parameter(to_nf4(weight.detach()), requires_grad=False)
            layer.register_buffer("levels", levels, persistent=False)
    _mention_the_rest(net)


def dequantize_layers(net: nn.Module) -> None:
    """Give each layer a float32 weight with the values that it has computed with."""
    plain_classes = {quantized: plain for plain, quantized in _QUANTIZED_CLASSES.items()}
    layer: Any
    for layer in net.modules():
        if type(layer) in plain_classes:
            weight = _unpack(layer.packed, layer.levels.float()).view(layer.weight_shape)
            del layer.packed, layer.levels, layer.weight_shape
            layer.__class__ = plain_classes[type(layer)]
            layer.weight = nn.Parameter(weight, requires_grad=False)


def named_weights(net: nn.Module) -> dict[str, Tensor]:
    """Return the parameters, with a meta tensor of the weight's shape in the place of each packed one."""
    shapes: Any = {layer.packed: layer.weight_shape for layer in net.modules() if isinstance(layer, _Quantized)}
    parameters = net.named_parameters()
    return {name: torch.empty(shapes[each], device="meta") if each in shapes else each for name, each in parameters}


def _mention_the_rest(net: Any) -> None:
    of_tokens = {each for layer in vocabulary.token_layers(net) for each in layer.parameters()}
    weights = {name: each for name, each in named_weights(net).items() if not (each.requires_grad or each in of_tokens)}
    left = {name: each.numel() for name, each in weights.items() if not name.endswith(".packed")}
    share = sum(left.values()) / sum(each.numel() for each in weights.values())
    if share > _SHARE_TO_MENTION:
        warnings.warn(
            f"base_dtype nf4 is for the plain linear layers that text passes through. {share:.0%} of the blocks' "
            f"weights stay in bf16, such as {max(left, key=left.__getitem__)}.",
            stacklevel=2,
        )


class _Quantized(nn.Module):
    packed: Tensor
    levels: Tensor
    weight_shape: torch.Size
    bias: Any

    @property
    def weight(self) -> Tensor:
        """For code that does not call the layer. peft reads the dtype and the device here."""
        return from_nf4(self.packed).view(self.weight_shape)

    def forward(self, inputs: Tensor) -> Tensor:
        if not (torch.is_grad_enabled() and inputs.requires_grad):
            return self._multiply(inputs, self.packed, self.bias)
        # Autograd would otherwise keep each layer's unpacked weight until the backward pass.
        return checkpoint(self._multiply, inputs, self.packed, self.bias, use_reentrant=False, preserve_rng_state=False)

    def _multiply(self, inputs: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        device = inputs.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else inputs.dtype
        weight = _unpack(packed, self.levels.to(dtype)).view(self.weight_shape)
        return F.linear(inputs, weight if isinstance(self, nn.Linear) else weight.t(), bias)


class NF4Linear(_Quantized, nn.Linear):  # type: ignore[override]
    pass


class NF4Conv1D(_Quantized, Conv1D):
    pass


_QUANTIZED_CLASSES: dict[Any, Any] = {nn.Linear: NF4Linear, Conv1D: NF4Conv1D}


# `dt.defer_init()` records operators of this namespace, so a model is quantized one layer at a time, as it is placed.


@torch.library.custom_op("dtrainer::to_nf4", mutates_args=())
def to_nf4(weight: Tensor) -> Tensor:
    nearest_levels = _nearest_levels().to(weight.device)
    packed = _empty_packed(weight)
    groups = weight.reshape(-1, _GROUP)
    for values, rows in zip(groups.split(_GROUPS_IN_A_CHUNK), packed.split(_GROUPS_IN_A_CHUNK), strict=True):
        values = values.float()
        scales = values.abs().amax(1, keepdim=True)
        bits = (values / scales).half().view(torch.uint16).int()
        numbers = nearest_levels.index_select(0, bits.flatten()).view(-1, _GROUP)
        rows[:, :-2] = numbers[:, ::2] * 16 + numbers[:, 1::2]
        rows[:, -2:] = scales.bfloat16().view(torch.uint8)
    return packed


@torch.library.custom_op("dtrainer::from_nf4", mutates_args=())
def from_nf4(packed: Tensor) -> Tensor:
    return _unpack(packed, _pairs_of_levels().to(packed.device, torch.bfloat16))


def _empty_packed(weight: Tensor) -> Tensor:
    return weight.new_empty(weight.numel() // _GROUP, _GROUP // 2 + 2, dtype=torch.uint8)


to_nf4.register_fake(_empty_packed)
from_nf4.register_fake(lambda packed: packed.new_empty(len(packed), _GROUP, dtype=torch.bfloat16))


def _unpack(packed: Tensor, pairs_of_levels: Tensor) -> Tensor:
    """Return a row for each group, in the dtype of the levels."""
    scales = (packed[:, -1:].int() << 24 | packed[:, -2:-1].int() << 16).view(torch.float32)
    levels = F.embedding(packed[:, :-2].int(), pairs_of_levels).flatten(1)
    return levels.mul_(scales.to(levels.dtype))


def _pairs_of_levels() -> Tensor:
    """Return the two levels that each byte stands for."""
    levels = torch.tensor(_LEVELS, dtype=torch.float32)
    return torch.cartesian_prod(levels, levels)


@functools.cache
def _nearest_levels() -> Tensor:
    """Return the number of the nearest level for each float16, by its bits."""
    levels = torch.tensor(_LEVELS, dtype=torch.float32, device="cpu")
    every_half = torch.arange(2**16, device="cpu").to(torch.uint16).view(torch.float16)
    return torch.bucketize(every_half.float(), (levels[1:] + levels[:-1]) / 2).to(torch.uint8)
