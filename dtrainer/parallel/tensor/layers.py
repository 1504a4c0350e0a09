"""Splits the planned layers with torch's `parallelize_module`.

That function needs a weight's values, which a large model has for only one block at a time. So it runs on weights
without values, which gives each layer its hooks. `split_value` then splits each real weight in the same way.

Those hooks make the collectives. Between them, a linear layer multiplies its local tensors itself, since torch 2.13
cannot compile a `DTensor`'s product for a length that varies.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from dtrainer import _compat
from dtrainer.errors import UsageError
from dtrainer.parallel.master_weights import find_places
from dtrainer.parallel.tensor.plan import Plan, Style


class SplitLayers:
    def __init__(self, model: nn.Module, plan: Plan, mesh: DeviceMesh) -> None:
        self.plan = plan
        self._mesh = mesh
        self._placements: dict[tuple[nn.Module, str], Any] = {}
        self._hook_ids: set[int] = set()
        for layer, style in plan.split.items():
            self._parallelize(layer, style)
        places = find_places(model)
        for name, parameter in model.named_parameters():
            if len({self._placements.get(place) for place in places[parameter]}) > 1:
                raise UsageError(
                    f"{name} is tied to a weight that the plan for tensor_parallel splits in another way, or not at "
                    'all. For an embedding and its head, use "embedding_rowwise" and "colwise_gather_output".'
                )

    def split_value(self, value: nn.Parameter, place: tuple[nn.Module, str]) -> nn.Parameter:
        """Return this rank's part of a weight that all ranks have, or the weight itself if it is not planned."""
        if place not in self._placements:
            return value
        part = distribute_tensor(value.detach(), self._mesh, self._placements[place], src_data_rank=None)
        return nn.Parameter(part, value.requires_grad)

    def finish_outputs_first(self) -> None:
        """Call this once FSDP has added its hooks, which expect a layer's output to be an ordinary tensor."""
        for layer in self.plan.split:
            _compat.run_first_after_forward(layer, self._hook_ids)

    @contextmanager
    def unsplit(self, layers: Iterable[nn.Module]) -> Iterator[None]:
        """Inside a pass: let these layers run as in one process, with copies of all of their weights."""
        with ExitStack() as stack:
            for layer in filter(self.plan.split.__contains__, layers):
                stack.enter_context(_compat.without_forward_hooks(layer, self._hook_ids))
                for name, parameter in list(layer.named_parameters()):
                    stack.callback(_compat.set_parameter, layer, name, parameter)
                    _compat.set_parameter(layer, name, parameter.full_tensor())  # type: ignore[attr-defined]
            yield

    def _parallelize(self, layer: nn.Module, style: Style) -> None:
        parameters: dict[str, Tensor] = dict(layer.named_parameters())
        buffers = dict(layer.named_buffers())
        earlier_hooks = _compat.forward_hook_ids(layer)
        for name, parameter in parameters.items():
            _compat.set_parameter(layer, name, nn.Parameter(torch.empty(parameter.shape, device="meta")))
        parallelize_module(layer, self._mesh, _style_of_torch(style), src_data_rank=None)
        layer.register_forward_hook(_allow_writes)
        self._hook_ids |= _compat.forward_hook_ids(layer) - earlier_hooks
        for name, parameter in parameters.items():
            self._placements[layer, name] = getattr(layer, name).placements
            _compat.set_parameter(layer, name, parameter)
        for name, buffer in buffers.items():  # Such as an embedding's scale, which all ranks have in any case.
            setattr(layer, name, buffer)
        if isinstance(layer, nn.Linear):
            kind: Any = type(layer)
            layer.__class__ = _with_forward(kind, _colwise_forward if style.is_colwise else _rowwise_forward)


def _allow_writes(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    """torch's hook returns a view that autograd lets nothing write to, as `nn.ReLU(inplace=True)` would."""
    return _compat.untracked_view(output)


@functools.cache
def _with_forward(kind: Any, forward: Callable[..., Tensor]) -> type:
    return type(kind.__name__, (kind,), {"forward": forward})


def _colwise_forward(layer: Any, inputs: Any) -> Tensor:
    if not isinstance(inputs, DTensor):
        return F.linear(inputs, layer.weight, layer.bias)
    bias = None if layer.bias is None else layer.bias.to_local()
    outputs = F.linear(inputs.to_local(grad_placements=[Partial()]), layer.weight.to_local(), bias)
    # The ranks' parts may differ in size.
    whole = torch.empty(*outputs.shape[:-1], layer.out_features, device="meta")
    return DTensor.from_local(
        outputs,
        inputs.device_mesh,
        [Shard(outputs.ndim - 1)],
        run_check=False,
        shape=whole.shape,
        stride=whole.stride(),
    )


def _rowwise_forward(layer: Any, inputs: Any) -> Tensor:
    if not isinstance(inputs, DTensor):
        return F.linear(inputs, layer.weight, layer.bias)
    mesh = inputs.device_mesh
    terms = DTensor.from_local(F.linear(inputs.to_local(), layer.weight.to_local()), mesh, [Partial()], run_check=False)
    if layer.bias is None:
        return terms
    total = terms.full_tensor()
    return DTensor.from_local(total + layer.bias.to_local().to(total.dtype), mesh, [Replicate()], run_check=False)


def _style_of_torch(style: Style) -> ColwiseParallel | RowwiseParallel:
    if style.is_colwise:
        return ColwiseParallel(output_layouts=Shard(-1) if style.has_split_output else Replicate())
    return RowwiseParallel(input_layouts=Shard(-1) if style.has_split_input else Replicate())
