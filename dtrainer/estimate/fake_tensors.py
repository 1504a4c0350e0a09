"""Runs operations on fake tensors where they involve weights or much memory, and on real tensors otherwise."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dtrainer import _compat, deferred
from dtrainer.deferred.operations import is_view, name_of
from dtrainer.estimate.memory_log import MemoryLog

_MAX_REAL_ELEMENTS = 2**22


class FakeTensors(_compat.DispatchMode):
    """During the `with` block, uninitialized and large tensors are fake, and so is whatever is computed from them.

    The batch, and masks and positions that follow from it, keep their values, so a model takes the same branches as in
    training. A scalar that is computed from fake tensors is a real 1, so `loss.item()` and checks for NaN work.

    Attributes:
        guessed_operations: The names of operations that needed the values of fake tensors to find their result's shape.
    """

    def __init__(self, log: MemoryLog) -> None:
        super().__init__()
        self.guessed_operations: set[str] = set()
        self._log, self._fake_mode = log, _compat.make_fake_mode()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = _compat.tensors_in((args, kwargs))
        if any(hasattr(tensor, "__tensor_flatten__") or deferred.is_deferred(tensor) for tensor in inputs):
            return NotImplemented  # A DTensor comes back here with its shard, and the others with their values.
        if _compat.is_in_fake_mode() or func.namespace in ("prim", "profiler"):
            # DTensor runs an operation on fake tensors of the whole size, only to learn the shape of its result.
            return func(*args, **kwargs)
        result = self._run(func, args, kwargs, inputs)
        if not is_view(func):
            self._log.sizes_of(_compat.tensors_in(result))
        return result

    def _run(self, operation: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        name, has_fake_input = name_of(operation), any(map(_compat.is_fake, inputs))
        written = _compat.written_tensors(operation, args, kwargs)
        if is_view(operation) or (not has_fake_input and (written or operation.namespace != "aten")):
            return operation(*args, **kwargs)
        if name == "new_empty" and list(args[1]) == [0]:  # FSDP makes one for each rank that gets no rows.
            return torch.empty(0, dtype=kwargs.get("dtype") or args[0].dtype)
        if name == _compat.ITEM_OPERATION and has_fake_input:
            return _scalar(args[0].dtype, name).item()

        fakes = {id(tensor): self._fake(tensor) for tensor in inputs}
        fake_args, fake_kwargs = _compat.map_tensors(lambda tensor: fakes[id(tensor)], (args, kwargs))
        try:
            with self._fake_mode:
                result = _find_shapes(operation, fake_args, fake_kwargs)
        except Exception as error:
            if not has_fake_input:
                return operation(*args, **kwargs)
            if not _compat.needs_values(error):
                raise
            return self._run_on_guesses(operation, args, kwargs)

        if written or operation.namespace != "aten":
            originals = {id(fakes[id(tensor)]): tensor for tensor in inputs}
            return _compat.map_tensors(lambda tensor: originals.get(id(tensor), tensor), result)
        if name.startswith("empty"):
            return result
        if has_fake_input:
            return _compat.map_tensors(lambda each: each if each.ndim else _scalar(each.dtype, name), result)
        is_small = all(tensor.numel() <= _MAX_REAL_ELEMENTS for tensor in _compat.tensors_in(result))
        return operation(*args, **kwargs) if is_small else result

    def _fake(self, tensor: Tensor) -> Tensor:
        if _compat.is_fake(tensor):
            return tensor
        with self._fake_mode:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)

    def _run_on_guesses(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operation such as `nonzero` on zeros, and on masks that select everything."""

        def guess(tensor: Tensor) -> Tensor:
            if not _compat.is_fake(tensor):
                return tensor
            return torch.full((), tensor.dtype == torch.bool, dtype=tensor.dtype).expand(tensor.shape)

        # In `logits[mask]` only the mask matters, and one from the batch is real.
        deciding = args[1:] if name_of(operation) in ("index", "masked_select") else (args, kwargs)
        if any(map(_compat.is_fake, _compat.tensors_in(deciding))):
            self.guessed_operations.add(name_of(operation).lstrip("_"))
        args, kwargs = _compat.map_tensors(guess, (args, kwargs))
        result = operation(*args, **kwargs)
        return _compat.map_tensors(lambda each: self._fake(each) if each.is_floating_point() else each, result)


def _find_shapes(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if name_of(operation).lstrip("_") != "grouped_mm":
        return operation(*args, **kwargs)
    # Mixtures of experts use this. On fake tensors it takes only bfloat16, unlike on real ones.
    return operation(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)


def _scalar(dtype: torch.dtype, operation_name: str) -> Tensor:
    """Return a value that passes the usual checks, such as `isnan(x).any()` and `isfinite(x).all()`."""
    return torch.full((), dtype != torch.bool or operation_name == "all", dtype=dtype)
