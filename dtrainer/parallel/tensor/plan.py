"""Finds the layers that tensor parallelism splits. A plan gives a style to each pattern of names:

    {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}

The styles have the names that transformers gives them. A transformers model brings its own plan.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

from dtrainer import _compat
from dtrainer.errors import UsageError, listing
from dtrainer.module import Module
from dtrainer.parallel.blocks import is_lora_layer, transformers_models
from dtrainer.parallel.master_weights import find_places


class Style(NamedTuple):
    is_colwise: bool
    """Each rank computes some of the output features. Otherwise it takes some of the inputs, and the ranks add up."""
    has_split_input: bool = False
    has_split_output: bool = False


STYLES = {
    "colwise": Style(True, has_split_output=True),
    "colwise_gather_output": Style(True),
    "rowwise": Style(False, has_split_input=True),
    "rowwise_split_input": Style(False),
    "embedding_rowwise": Style(False),
}
SEES_SPLIT_INPUT = "replicated_with_grad_allreduce"
"""The style of a layer that is not split but runs on split activations, such as a norm of each head."""
_COUNTS_OF_HEADS = ("heads", "num_heads", "n_heads", "n_head")


@dataclass
class Plan:
    named: dict[nn.Module, Style] = field(default_factory=dict)
    """The layers that the plan names. One with LoRA has several linear layers inside."""
    split: dict[nn.Module, Style] = field(default_factory=dict)
    """The linear layers and embeddings whose weights are split."""
    summed: list[nn.Module] = field(default_factory=list)
    """Each rank computes a term of these layers' gradients."""


def find_plan(model: Module, size: int) -> Plan:
    """Raise an error unless the model can be split over so many ranks."""
    paths = {layer: _compat.uncompiled_name(path) for path, layer in model.named_modules()}
    chosen: dict[nn.Module, str] = {}
    for net in reversed(transformers_models(model)):
        chosen |= _plan_of_transformers(net, model)
    for pattern, style in model.tensor_parallel_plan().items():
        layers = list(_matches(model, pattern.split(".")))
        if not layers:
            raise UsageError(f"tensor_parallel_plan names {pattern}, but the model has no such submodule.")
        chosen |= dict.fromkeys(layers, _name_of(style))
    if not chosen and (nets := transformers_models(model)):
        raise UsageError(
            f"tensor_parallel is {size}, but transformers has no plan for {type(nets[0]).__name__}. Leave "
            "tensor_parallel out, or return a plan from the method tensor_parallel_plan of your module."
        )
    if not chosen:
        raise UsageError(
            f"tensor_parallel is {size}, but {type(model).__name__} has no plan for it. Give it the method "
            'tensor_parallel_plan, which returns one such as {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}.'
        )

    plan = Plan()
    for layer, name in chosen.items():
        if name == SEES_SPLIT_INPUT:
            plan.summed.append(layer)
        elif name in STYLES:
            plan.named[layer] = STYLES[name]
            plan.split |= _layers_to_split(layer, STYLES[name], paths[layer])
        else:
            raise UsageError(
                f"The plan for tensor_parallel gives {paths[layer]} the style {name}; expected one of "
                f"{listing([*STYLES, SEES_SPLIT_INPUT], 6)}. Leave tensor_parallel out for this model."
            )
    _check_size(model, plan, size, paths)
    for layer, style in plan.split.items():
        _check_not_empty(layer, style, size, paths[layer])
    return plan


def _matches(module: nn.Module, patterns: list[str]) -> Iterator[nn.Module]:
    if not patterns:
        yield module
        return
    for name, child in module.named_children():
        if fnmatchcase(name, patterns[0]):
            yield from _matches(child, patterns[1:])


def _name_of(style: Any) -> str:
    """A plan may have torch's `ColwiseParallel` and `RowwiseParallel` in the place of the names."""
    if isinstance(style, str):
        return style
    sides = (*getattr(style, "input_layouts", ()), *getattr(style, "output_layouts", ()))
    layouts = tuple("whole" if each.is_replicate() else getattr(each, "dim", None) for each in sides)
    names: Mapping[Any, str] = {
        ("ColwiseParallel", "whole", -1): "colwise",
        ("ColwiseParallel", "whole", "whole"): "colwise_gather_output",
        ("RowwiseParallel", -1, "whole"): "rowwise",
        ("RowwiseParallel", "whole", "whole"): "rowwise_split_input",
    }
    return names.get((type(style).__name__, *layouts), repr(style))


def _plan_of_transformers(net: Any, model: nn.Module) -> dict[nn.Module, str]:
    """Stacks of experts are left unsplit."""
    chosen: dict[nn.Module, str] = {}
    patterns = {pattern: style for pattern, style in (net.tp_plan or {}).items() if "experts" not in pattern.split(".")}
    for pattern, style in patterns.items():
        *outer, last = pattern.split(".")
        if any(isinstance(getattr(each, last, None), nn.Parameter) for each in _matches(net, outer)):
            raise UsageError(
                f"{type(net).__name__} splits the parameter {pattern} itself, which tensor_parallel cannot."
            )
        chosen |= dict.fromkeys(_matches(net, [*outer, last]), style)
    chosen = {layer: style for layer, style in chosen.items() if not _has_tokens(layer, net)}
    return chosen | _plan_of_vocabulary(net, model) if chosen and net.can_generate() else chosen


def _has_tokens(layer: nn.Module, net: Any) -> bool:
    return layer is net.get_output_embeddings() or any(isinstance(each, nn.Embedding) for each in layer.modules())


def _plan_of_vocabulary(net: Any, model: nn.Module) -> dict[nn.Module, str]:
    """Split the head and the embedding by their tokens, unless one has an adapter or is tied to one that has."""
    styles = {net.get_output_embeddings(): "colwise_gather_output", net.get_input_embeddings(): "embedding_rowwise"}
    plain = {layer for layer in styles if _can_be_split(layer)}
    places = find_places(model)
    return {
        layer: styles[layer]
        for layer in styles
        if layer in plain and {each for each, _ in places[layer.weight]} <= plain
    }


def _can_be_split(layer: Any) -> bool:
    is_linear = isinstance(layer, nn.Linear) and type(layer).forward is nn.Linear.forward
    if not (is_linear or isinstance(layer, nn.Embedding)):
        return False
    return dict(layer.named_parameters()).keys() <= {"weight", "bias"}


def _layers_to_split(layer: Any, style: Style, path: str) -> dict[nn.Module, Style]:
    """Of LoRA's two matrices, the one that has the layer's split dimension is split in the same way."""
    layers = [layer]
    if is_lora_layer(layer):
        if layer.lora_variant:
            raise UsageError(f"tensor_parallel cannot split {path}, which has DoRA or another variant of LoRA.")
        layers = [layer.base_layer, *(layer.lora_B if style.is_colwise else layer.lora_A).values()]
    for each in layers:
        if not _can_be_split(each):
            raise UsageError(
                f"tensor_parallel cannot split {path}, which is a {type(each).__name__}. It takes nn.Linear, also with "
                "plain LoRA, and nn.Embedding."
            )
    return dict.fromkeys(layers, style)


def _check_size(model: nn.Module, plan: Plan, size: int, paths: Mapping[nn.Module, str]) -> None:
    counts: dict[str, int] = {}
    for parent in model.modules():
        for layer in parent.children():
            if layer in plan.named and plan.named[layer].has_split_output:
                counts |= _counts_to_divide(parent, layer, paths[layer])
    if uneven := [name for name, count in counts.items() if count % size]:
        common = math.gcd(*counts.values())
        sizes = [str(each) for each in range(2, min(common, 64) + 1) if common % each == 0]
        advice = f"These sizes divide all that must be split: {', '.join(sizes)}." if sizes else "No size above 1 does."
        raise UsageError(f"tensor_parallel is {size}, which does not divide the {uneven[0]}. {advice}")


def _check_not_empty(layer: Any, style: Style, size: int, path: str) -> None:
    """The parts of a vocabulary may be uneven, but FSDP takes no empty one."""
    length = layer.weight.shape[0 if style.is_colwise == isinstance(layer, nn.Linear) else 1]
    if math.ceil(length / size) * (size - 1) >= length:
        raise UsageError(
            f"tensor_parallel is {size}, which would leave a rank none of the {length} features of {path}."
        )


def _counts_to_divide(parent: nn.Module, layer: Any, path: str) -> dict[str, int]:
    features = getattr(layer, "out_features", None) or layer.embedding_dim
    heads = next((count for name in _COUNTS_OF_HEADS if isinstance(count := getattr(parent, name, None), int)), None)
    if isinstance(head_size := getattr(parent, "head_dim", None), int) and features % head_size == 0:
        heads = features // head_size
    counts = {f"{heads} heads of {path}": heads} if heads else {}
    return counts | {f"{features} outputs of {path}": features}
