"""Watches the operations on tensors that a rehearsal runs, and stops before one that a graph cannot hold."""

from __future__ import annotations

import sys
from collections.abc import Collection, Hashable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from dtrainer import _compat
from dtrainer.graphs.unsafe import COMMUNICATES, Line, Stopper

_COPIES = ("copy_", _compat.TO_OPERATION)
_CHANGE_MEMORY = ("resize_", "resize_as_", "set_")


def memory_of(tensor: Tensor) -> int:
    """Return a number that a tensor has in common with its views."""
    has_own_memory = _compat.has_storage(tensor) and not hasattr(tensor, "__tensor_flatten__")
    return _compat.storage_id(tensor) if has_own_memory else id(tensor)


class Operations(_compat.DispatchMode):
    """Args:
        forbidden: By `memory_of`: tensors that differ from one pass to the next, each with what it is.
        parameters: The model's. No other tensor may get a gradient.
        stopper: Ends the rehearsal.

    Attributes:
        trace: Each operation with its arguments. Two batches for one graph must give the same.
        lines: The user's line for each of those.
        inputs: By `memory_of`: the tensors that were there before, each with the line that first used it.
        batch: The `memory_of` the batch's tensors.
        known_types: The classes of the module's and the batch's tensors.
        overwritten: Views of those that have been changed, each with a copy of its earlier values.
    """

    def __init__(self, forbidden: dict[int, str], parameters: Collection[Tensor], stopper: Stopper) -> None:
        super().__init__()
        self.trace: list[Hashable] = []
        self.lines: list[Line | None] = []
        self.inputs: dict[int, Line | None] = {}
        self.overwritten: list[tuple[Tensor, Tensor]] = []
        self.batch: set[int] = set()
        self.known_types: set[type] = set()
        self._forbidden = forbidden
        self._parameters = set(map(memory_of, parameters))
        self._stopper = stopper
        self._makers: dict[int, int] = {}
        """By `memory_of`: the position in `trace` of the operation that made a tensor."""
        self._input_numbers: dict[int, int] = {}
        self._from_gpu: set[int] = set()
        """Attention returns its seed in a tensor on the CPU, and takes that back in the backward pass."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(each, "__tensor_flatten__") and each not in self.known_types for each in types):
            # The step has wrapped its own tensors, as for float8. The wrapper's operations on those come back here.
            return NotImplemented
        profile = sys.getprofile()
        sys.setprofile(None)
        try:
            if torch.is_inference_mode_enabled():  # Only then does a mode see operations that consist of others.
                with self:
                    result = operation.decompose(*args, **(kwargs or {}))
                if result is not NotImplemented:
                    return result
            return self._run(operation, args, kwargs or {}, sys._getframe(1))
        finally:
            sys.setprofile(profile)

    def _run(self, operation: Any, args: Any, kwargs: dict[str, Any], frame: FrameType) -> Any:
        operands = _compat.tensors_in((args, kwargs))
        target = kwargs.get("device")
        is_on_gpu = any(not each.is_cpu for each in operands) or (target is not None and target.type != "cpu")
        with self._stopper.stopping_on_errors():
            line = self._stopper.line_of(frame)
            if reason := self._why_unsafe(operation, args, kwargs, operands, is_on_gpu):
                self._stopper.stop(reason, line)
            if is_on_gpu:
                self._note_inputs(operation, args, kwargs, operands, line)
                self.trace.append((operation, repr(_compat.map_tensors(self._describe, (args, kwargs)))))
                self.lines.append(line)
        given = set(map(memory_of, operands))
        result = operation(*args, **kwargs)
        for tensor in _compat.tensors_in(result):
            if memory_of(tensor) not in given or _name_of(operation) == "lift_fresh":
                self._makers[memory_of(tensor)] = len(self.trace)
                if is_on_gpu:
                    self._from_gpu.add(memory_of(tensor))
                else:
                    self._from_gpu.discard(memory_of(tensor))
        return result

    def _why_unsafe(
        self, operation: Any, args: Any, kwargs: Any, operands: list[Tensor], is_on_gpu: bool
    ) -> str | None:
        name = _name_of(operation)
        on_cpu = [each for each in operands if each.is_cpu and each.numel() and memory_of(each) not in self._from_gpu]
        if operation.namespace in ("c10d", "_c10d_functional"):
            return COMMUNICATES
        if any(isinstance(each, torch.Generator) for each in (*args, *kwargs.values())):
            return "uses a random generator of its own"
        if used := next((self._forbidden[each] for each in map(memory_of, operands) if each in self._forbidden), None):
            return f"uses {used}"
        if not is_on_gpu:
            if torch.Tag.nondeterministic_seeded in operation.tags:
                return "uses the CPU's random numbers"
            # In a backward pass, DDP notes on the CPU which parameters were used.
            is_old = name != "lift_fresh" and any(memory_of(each) not in self._makers for each in on_cpu)
            return "uses a tensor that is on the CPU" if is_old and not _compat.is_in_backward() else None
        if _makes_host_wait(operation, args, kwargs):
            return "reads a tensor's values on the host"
        is_constant = all(each.ndim == 0 and memory_of(each) in self._makers for each in on_cpu) and name not in _COPIES
        if name == "lift_fresh" or (on_cpu and not is_constant):
            return "copies a tensor from the CPU"
        if name in _CHANGE_MEMORY and memory_of(args[0]) not in self._makers:
            return "resizes a tensor that outlives the step"
        return None

    def _note_inputs(self, operation: Any, args: Any, kwargs: Any, operands: list[Tensor], line: Line | None) -> None:
        for tensor in operands:
            if memory_of(tensor) not in self._makers and not tensor.is_cpu:
                self.inputs.setdefault(memory_of(tensor), line)
                if (
                    tensor.requires_grad
                    and memory_of(tensor) not in self._parameters
                    and memory_of(tensor) not in self.batch
                ):
                    self._stopper.stop("uses a tensor that needs a gradient, and is no parameter of the module", line)
        for tensor in _compat.written_tensors(operation, args, kwargs):
            if memory_of(tensor) not in self._makers and torch.Tag.inplace_view not in operation.tags:
                self.overwritten.append((tensor.detach(), tensor.detach().clone()))

    def _describe(self, tensor: Tensor) -> Any:
        memory = memory_of(tensor)
        if tensor.is_cpu:
            return tensor.item() if tensor.ndim == 0 and memory not in self._from_gpu else "on the CPU"
        if memory in self._makers:
            source = f"result {self._makers[memory]}"
        else:
            source = f"input {self._input_numbers.setdefault(memory, len(self._input_numbers))}"
        place = (tensor.stride(), tensor.storage_offset()) if memory != id(tensor) else ()
        return source, tuple(tensor.shape), tensor.dtype, place

    def undo(self) -> None:
        with torch.no_grad():
            for tensor, values in reversed(self.overwritten):
                tensor.copy_(values)


def _name_of(operation: Any) -> str:
    return operation.overloadpacket.__name__


def _makes_host_wait(operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    name = _name_of(operation)
    if name == "copy_":
        return args[0].is_cpu
    if name == _compat.TO_OPERATION:
        return kwargs.get("device") is not None and kwargs["device"].type == "cpu"
    if name == "index":
        return any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in args[1])
    if kwargs.get("output_size") is not None:
        return False
    return torch.Tag.data_dependent_output in operation.tags or torch.Tag.dynamic_output_shape in operation.tags
