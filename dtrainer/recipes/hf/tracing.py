"""Finds out how a language model is put together, by running a copy of it on the meta device.

That needs neither memory nor the weights' values, so it also works for a model that was built in `dt.defer_init()`.
"""

from __future__ import annotations

import copy
import functools
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dtrainer.recipes.head_loss import HeadShape
from dtrainer.recipes.hf import nets

_TINY, _HUGE = 2.0**-20, 2.0**40
"""A cap leaves the first as it is, and brings the second down to itself."""


@dataclass
class Trace:
    """What a model does with text. The defaults are for a model that cannot run without real values."""

    head: HeadShape | None = None
    """How the logits follow from the last hidden states, if that is by a linear layer, scales and a cap."""
    idle_layers: frozenset[str] = frozenset()
    """The names of the modules that an adapter would not work on: they are not called, as in a vision tower, get no
    gradient, or only look like linear layers."""
    uses_all_weights: bool = False
    """Whether every parameter is known to get a gradient."""


def trace(net: Any) -> Trace:
    """Trace a model of transformers that has no adapters."""
    try:
        with torch.device("meta"):
            twin = type(net)(copy.deepcopy(net.config))
        twin.train(not nets.has_layerdrop(net.config))  # Layers that are skipped at random are not idle.
        twin.tie_weights()
        with suppress(AttributeError, ValueError):  # Not every model has the choice.
            twin.set_experts_implementation("batched_mm")  # The other ways to run experts read the router's values.
        working: set[nn.Module] = set()
        for module in twin.modules():
            module.register_forward_hook(functools.partial(_record_call, working))
        used = _parameters_behind(_run(twin))
    except Exception:  # The model reads the values of a tensor.
        return Trace()
    idle = {module for module in twin.modules() if module not in working or used.isdisjoint(module.parameters())}
    trained = {name for name, each in net.named_parameters() if each.requires_grad}
    return Trace(
        head=_find_head_shape(twin),
        idle_layers=frozenset(name for name, module in twin.named_modules() if module in idle),
        uses_all_weights=all(each in used for name, each in twin.named_parameters() if name in trained),
    )


def _record_call(working: set[nn.Module], module: nn.Module, arguments: Any, output: Any) -> None:
    """A subclass of `nn.Linear` may do something else with its weight, as some routers do. That does not count."""
    if isinstance(module, nn.Linear) and arguments:
        expected_shape = (*arguments[0].shape[:-1], module.out_features)
        if getattr(output, "shape", None) != expected_shape:
            return
    working.add(module)


class _PlainSequence(TorchFunctionMode):
    """Answers what transformers asks about a batch's values: it has no padding token, and its masks are all true."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in (Tensor.__bool__, Tensor.__contains__) and arguments[0].is_meta:
            return function is Tensor.__bool__
        return function(*arguments, **(keywords or {}))


def _run(twin: Any) -> Tensor:
    with torch.enable_grad(), torch.random.fork_rng(devices=[]), _PlainSequence():
        return twin(input_ids=torch.zeros(1, 2, dtype=torch.int64, device="meta"), use_cache=False).logits


def _parameters_behind(result: Tensor) -> set[Tensor]:
    """Return the leaves of the result's autograd graph."""
    seen: set[Any] = set()
    waiting: list[Any] = [result.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def _find_head_shape(twin: Any) -> HeadShape | None:
    """Put known values in the place of the hidden states and of the head's output, and see what becomes of them."""
    head = twin.get_output_embeddings()
    if type(head) is not nn.Linear:
        return None
    hidden = torch.linspace(-99, 99, 2 * head.in_features).view(1, 2, -1)
    outputs = torch.linspace(-99, 99, 2 * head.out_features).view(1, 2, -1)
    outputs[0, 0, :2] = torch.tensor([_TINY, _HUGE])
    head_inputs = []

    def replace_hidden(module: nn.Module, arguments: Any, output: Any) -> None:
        output.last_hidden_state = hidden.clone()

    def record_input(module: nn.Module, arguments: Any) -> Tensor:
        head_inputs.append(arguments[0])
        return arguments[0].to("meta", head.weight.dtype)

    twin.base_model.register_forward_hook(replace_hidden)
    head.register_forward_pre_hook(record_input)
    head.register_forward_hook(lambda *_: outputs.clone())
    try:
        logits = _run(twin)
        of_tiny, of_huge = logits[0, 0, :2].tolist()
        scale = of_tiny / _TINY
        cap = of_huge if of_huge < scale * _HUGE / 2 else None
        shape = HeadShape((head_inputs[0][0, 0, 0] / hidden[0, 0, 0]).item(), scale, cap)
        torch.testing.assert_close((head_inputs[0], logits), (hidden * shape.input_scale, shape.finish(outputs)))
    except Exception:  # The model is not built that way: a layer on the meta device got the known values, say.
        return None
    return shape
