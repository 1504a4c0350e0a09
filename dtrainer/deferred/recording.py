"""Turns an operation and its arguments into a `Step`, if the operation can be replayed with the same result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dtrainer import _compat
from dtrainer.deferred import constants, operations
from dtrainer.deferred.heap import release_freed_memory
from dtrainer.deferred.history import Input, Layout, Step
from dtrainer.deferred.record import is_deferred, record_of


def record_write(operation: Any, args: Sequence[Any], kwargs: dict[str, Any], draws: bool) -> bool:
    """Add an in-place operation to the record of its first argument. Return False if it must be run instead."""
    record = record_of(args[0]) if isinstance(args[0], Tensor) else None
    if record is None or not operations.can_record_write(operation):
        return False
    others = _compat.tensors_in((args[1:], kwargs))
    if not _can_replay(operation, others):
        return False
    # A random operation checks its own arguments when it advances the generator.
    if not operations.is_random(operation) and _on_meta(operation, args, kwargs) is None:
        return False
    layout = Layout.of(args[0])
    overwrites_all = operations.name_of(operation) in operations.OVERWRITING and layout.covers_storage()
    first = Input(None if overwrites_all else record.step, layout)
    record.step = _step(operation, (first, *args[1:]), kwargs, None, draws)
    return True


def record_result(
    operation: Any, args: Sequence[Any], kwargs: dict[str, Any], in_block: bool, draws: bool
) -> Step | None:
    """Return the step for an operation that makes a new tensor, or None if it must be run instead."""
    is_for_cpu = torch.device(kwargs.get("device") or "cpu").type == "cpu" and not kwargs.get("pin_memory")
    if not is_for_cpu or not operations.can_record_result(operation):
        return None
    is_like = operations.name_of(operation) in operations.LIKE_FACTORIES
    if is_like and not _gives_only_shape(args[0], has_device=kwargs.get("device") is not None):
        return None
    inputs = _compat.tensors_in((args[1:] if is_like else args, kwargs))
    if not _can_replay(operation, inputs) or not _saves_memory(inputs, in_block):
        return None
    result = _on_meta(operation, args, kwargs)
    if not isinstance(result, Tensor) or result.numel() < operations.MIN_ELEMENTS:
        return None
    if result.layout != torch.strided or result.is_complex():
        return None
    if is_like:
        args = (Input(None, Layout.of(args[0])), *args[1:])
    return _step(operation, args, kwargs, Layout.of(result), draws)


def _gives_only_shape(template: Tensor, has_device: bool) -> bool:
    """transformers makes the weights that its files lack as `empty_like(meta_tensor, device="cpu")`."""
    is_plain_meta = template.is_meta and type(template) in (Tensor, torch.nn.Parameter)
    return is_deferred(template) or constants.is_plain(template) or (is_plain_meta and has_device)


def _can_replay(operation: Any, inputs: list[Tensor]) -> bool:
    if operations.is_random(operation):
        # How many numbers it draws could depend on the values of its inputs.
        return not inputs
    return all(is_deferred(tensor) or constants.is_plain(tensor) for tensor in inputs)


def _saves_memory(inputs: list[Tensor], in_block: bool) -> bool:
    real = [tensor for tensor in inputs if not is_deferred(tensor)]
    if not in_block:
        # An operation that mixes weights with other data is part of a forward pass, whose results are needed at once.
        return all(tensor.ndim == 0 for tensor in real)
    large = [tensor for tensor in real if tensor.numel() >= operations.MIN_ELEMENTS]
    if not all(constants.is_in_file(tensor) for tensor in large):
        return False
    return not inputs or bool(large) or len(real) < len(inputs)


def _on_meta(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return the operation's result on the meta device. None means that only a real run gives a result or an error."""
    meta_args, meta_kwargs = _compat.map_tensors(lambda tensor: Layout.of(tensor).empty("meta"), (args, kwargs))
    if "device" in kwargs or not _compat.tensors_in((args, kwargs)):
        meta_kwargs["device"] = torch.device("meta")
    if "generator" in kwargs:
        meta_kwargs["generator"] = None
    try:
        return operation(*meta_args, **meta_kwargs)
    except Exception:
        return None


def _step(operation: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Layout | None, draws: bool) -> Step:
    def recorded(tensor: Tensor) -> Any:
        record = record_of(tensor)
        return Input(record.step, Layout.of(tensor)) if record else constants.Constant(tensor)

    args, kwargs = _compat.map_tensors(recorded, (tuple(args), kwargs))
    if not operations.is_random(operation):
        return Step(operation, tuple(args), kwargs, result, torch.get_default_dtype(), None)

    generator = kwargs.get("generator") or torch.default_generator
    if draws:
        state = generator.get_state()
        # Only the operation itself knows how many numbers it draws, so it runs once on memory that is freed at once.
        operation(*(value.layout.empty() if isinstance(value, Input) else value for value in args), **kwargs)
        release_freed_memory()
    else:
        seed = int(torch.randint(2**32, (), generator=generator, device="cpu"))
        state = torch.Generator().manual_seed(seed).get_state()
    return Step(operation, tuple(args), kwargs, result, torch.get_default_dtype(), state)
