"""Runs a step once more than it should run, to see whether a graph can take its place, and leaves no trace of that."""

from __future__ import annotations

import random
import re
import sys
import traceback
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dtrainer import _compat
from dtrainer.graphs import trees
from dtrainer.graphs.operations import Operations, memory_of
from dtrainer.graphs.python_calls import BatchIndex, PythonCalls
from dtrainer.graphs.python_state import PythonState
from dtrainer.graphs.step import Result, Step, buffers_of, copy_batch, keeping_values, setting_gradients
from dtrainer.graphs.unsafe import Line, Stopper, Unsafe, best_line, describe_error
from dtrainer.hosting import Pending, state_owner
from dtrainer.metrics.torchmetrics_state import is_metric, metrics_in
from dtrainer.seeding import fork_rng


@dataclass
class Rehearsal:
    state: PythonState
    """What the step has read. A graph is right for as long as that stays as it is."""
    calls: PythonCalls
    trace: list[Hashable]
    lines: list[Line | None]
    trained: list[Tensor]
    """The tensors that got a gradient."""
    changed: list[Tensor]
    """The tensors that the step may change in place, other than the batch's."""

    def line_naming(self, path: str) -> Line | None:
        names = re.findall(r"\w+", re.sub(r"\[.*?\]", "", path))
        return next(filter(None, map(self.calls.line_naming, reversed(names))), None)

    def check_same_trace(self, other: Rehearsal) -> None:
        if self.trace != other.trace:
            pairs = enumerate(zip(self.trace, other.trace, strict=False))
            position = next((index for index, (first, second) in pairs if first != second), len(other.trace) - 1)
            line = next(filter(None, reversed(self.lines[: position + 1])), None)
            raise Unsafe("does other work from one batch to the next", line)


def rehearse(step: Step, batch: Any, batch_idx: int, loss_weight: Tensor | None, may_change_batch: bool) -> Rehearsal:
    """Raise `Unsafe` if a replay could give another result than the step itself."""
    state = PythonState(state_owner(step.model), step.method)
    parameters: list[Tensor] = list(step.model.parameters())
    if hooked := [each for each in parameters if _compat.has_gradient_hooks(each)]:
        raise Unsafe(f"trains {state.tensors[hooked[0]]}, which has a hook for its gradient")
    memories = list(map(memory_of, trees.tensors_in(batch)))
    shares_memory = len(set(memories)) < len(memories)
    batch = copy_batch(batch)
    batch_before = trees.leaves(batch)
    index = BatchIndex(batch_idx)
    stopper = Stopper(sys._getframe())
    calls = PythonCalls(state, index, stopper)
    # The step must not use the gradients, whether or not this batch is the first of its step.
    decoys = {each: each.new_zeros(()).expand(each.shape) for each in parameters if each.requires_grad}
    operations = Operations(_changing_tensors(step, decoys.values()), parameters, stopper)
    operations.batch = set(map(memory_of, trees.tensors_in(batch)))
    operations.known_types = set(map(type, [*state.tensors, *trees.tensors_in(batch)]))

    @contextmanager
    def watching(part: str) -> Iterator[None]:
        calls.is_in_forward = part == "forward"
        with setting_gradients(parameters, decoys) if part == "forward" else nullcontext():
            with calls.watching():
                yield
            stopper.raise_if_stopped()
            if part == "forward" and any(each.grad is not decoys.get(each) for each in parameters):
                raise Unsafe("changes the gradients", calls.line_naming("zero_grad") or calls.line_naming("grad"))

    with _undoing(step, state, operations, parameters):
        generators = _host_generators()
        # In this thread and uncompiled, all of the step's Python can be seen.
        with torch.autograd.set_multithreading_enabled(False), torch.compiler.set_stance("force_eager"), operations:
            result = _run(step, batch, index, loss_weight, watching)
        rehearsal = Rehearsal(state, calls, [*operations.trace, _outline(result)], operations.lines, [], [])
        if _host_generators() != generators:
            raise Unsafe("uses NumPy's random numbers", calls.line_naming("random"))
        if path := state.first_change() or state.first_assignment():
            raise Unsafe(f"changes {path}", rehearsal.line_naming(path))
        rehearsal.trained = _trained_tensors(state, parameters)

    calls.check_batch_index()
    of_batch = operations.batch
    _check_inputs(operations, state, of_batch | {memory_of(loss_weight)} if loss_weight is not None else of_batch)
    overwritten = {memory_of(tensor) for tensor, _ in operations.overwritten}
    has_same_leaves = list(map(id, trees.leaves(batch))) == list(map(id, batch_before))
    if not may_change_batch and (overwritten & of_batch or not has_same_leaves):
        raise Unsafe("changes its batch, which is used again afterwards")
    if shares_memory and overwritten & of_batch:
        raise Unsafe("changes its batch in place, whose tensors share their memory")
    changed = [each for each in state.tensors if memory_of(each) in overwritten]
    rehearsal.changed = list(dict.fromkeys([*changed, *buffers_of(step.model)]))
    return rehearsal


def _run(step: Step, *arguments: Any) -> Result:
    """The step has run eagerly before. So an error comes from the rehearsal, as from its stand-ins for metrics."""
    try:
        return step.run(*arguments)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        line = best_line((frame.filename, frame.lineno or 0) for frame in reversed(frames))
        if Pending.__name__ in str(error):
            raise Unsafe("computes with the value that a torchmetrics object returns", line) from None
        raise Unsafe(f"could not be rehearsed: {describe_error(error)}", line) from None


@contextmanager
def _undoing(step: Step, state: PythonState, operations: Operations, parameters: list[Tensor]) -> Iterator[None]:
    with fork_rng(step.device), keeping_values(buffers_of(step.model)), setting_gradients(parameters, {}):
        try:
            yield
        finally:
            operations.undo()
            state.restore()


def _changing_tensors(step: Step, gradients: Iterable[Tensor]) -> dict[int, str]:
    found = dict.fromkeys(map(memory_of, gradients), "the gradients")
    for metric in metrics_in(step.model).values():
        if next(metric.parameters(), None) is not None:
            raise Unsafe(f"may use {type(metric).__name__}, a torchmetrics object that has weights")
        found |= {
            memory_of(each): "the state of a torchmetrics object" for each in trees.tensors_in(metric.metric_state)
        }
    return found


def _host_generators() -> Any:
    _, keys, *position = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position


def _outline(result: Result) -> Hashable:
    """Return all that a graph would hand out after each replay, but for the values of its tensors."""

    def describe(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.tolist() if leaf.is_cpu else (tuple(leaf.shape), leaf.dtype)
        if is_metric(leaf) or callable(leaf):
            return id(leaf)
        if not isinstance(leaf, (Pending, np.generic, *trees.CONSTANTS)):
            raise Unsafe(f"logs a {type(leaf).__name__}")
        return leaf

    calls = [(call.function.__name__, call.arguments, call.keywords) for call in result.calls]
    return repr([describe(leaf) for leaf in trees.leaves([result.output, calls])])


def _trained_tensors(state: PythonState, parameters: list[Tensor]) -> list[Tensor]:
    trained = [each for each in parameters if each.grad is not None]
    if sparse := [each for each in trained if each.grad is not None and each.grad.layout != torch.strided]:
        raise Unsafe(f"gives {state.tensors[sparse[0]]} a sparse gradient")
    return trained


def _check_inputs(operations: Operations, state: PythonState, given: set[int]) -> None:
    """A graph keeps the addresses of its inputs. So it must be possible to notice when one of them is replaced."""
    known = given | set(map(memory_of, state.tensors))
    for memory, line in operations.inputs.items():
        if memory not in known:
            raise Unsafe("uses a tensor that is neither the module's nor the batch's", line)
