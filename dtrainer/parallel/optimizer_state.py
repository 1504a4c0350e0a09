"""Gets and loads the complete state of an optimizer."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dtrainer import _compat, devices
from dtrainer.distributed import World


def get_state(optimizer: Optimizer, world: World) -> dict[str, Any]:
    """Every rank must call this. Only rank 0 is sure to get the state."""
    if not hasattr(optimizer, "consolidate_state_dict"):
        return optimizer.state_dict()
    # Each rank has a part of the state, as with ZeroRedundancyOptimizer.
    optimizer.consolidate_state_dict()
    devices.synchronize(world.device)  # It copies the parts to the CPU without waiting for them.
    return optimizer.state_dict() if world.is_main else {}


def has_own_state_format(optimizer: Optimizer) -> bool:
    """Return whether its class overrides `state_dict` or `load_state_dict`."""
    kind = type(optimizer)
    return (kind.state_dict, kind.load_state_dict) != (Optimizer.state_dict, Optimizer.load_state_dict)


def load_state(optimizer: Optimizer, saved: dict[str, Any], converted: Container[Tensor]) -> None:
    """Load the state with the dtypes that it was saved in.

    `Optimizer.load_state_dict` casts every tensor to its parameter's dtype, and garbles strings. That would change
    NAdam's float32 scalars on a float64 model, or float32 master weights on a bfloat16 one.

    Args:
        optimizer: If it has its own `state_dict` or `load_state_dict`, those are trusted to fit each other.
        saved: What `get_state` returned on rank 0.
        converted: The parameters whose dtype has changed since then. Their state is cast.
    """
    if has_own_state_format(optimizer):
        optimizer.load_state_dict(saved)
        return
    saved_ids = [each for group in saved["param_groups"] for each in group["params"]]
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    states, kept = dict(saved["state"]), []
    for saved_id, parameter in zip(saved_ids, parameters, strict=True):
        if saved_id in states and parameter not in converted and isinstance(states[saved_id], dict):
            values = {key: value for key, value in states[saved_id].items() if _is_changed(key, value, parameter)}
            states[saved_id] = states[saved_id] | _placeholders(values, parameter)
            kept.append((parameter, values))
    optimizer.load_state_dict({**saved, "state": states})
    for parameter, values in kept:
        optimizer.state[parameter].update(_on_device(values, parameter.device))
    for parameter in parameters:
        if not parameter.is_contiguous() and isinstance(state := optimizer.state.get(parameter), dict):
            state.update({key: _with_strides_of(parameter, value) for key, value in state.items()})


def _with_strides_of(parameter: Tensor, value: Any) -> Any:
    """A fused optimizer pairs elements by their place in memory, so a channels-last weight needs such a state."""
    if isinstance(value, Tensor) and value.shape == parameter.shape and value.layout == torch.strided:
        return torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)
    return value


def _is_changed(key: str, value: Any, parameter: Tensor) -> bool:
    """Return whether `Optimizer.load_state_dict` may change more than the value's device."""
    if isinstance(value, Tensor):
        return key != "step" and value.dtype != parameter.dtype
    return isinstance(value, str | list | tuple | dict)


def _placeholders(values: dict[str, Any], parameter: Tensor) -> dict[str, Any]:
    """Replace each tensor with one that needs neither memory nor a cast."""
    return _compat.map_tensors(lambda tensor: parameter.new_zeros(()).expand(tensor.shape), values)


def _on_device(values: dict[str, Any], device: torch.device) -> dict[str, Any]:
    return _compat.map_tensors(lambda tensor: tensor.to(device), values)
