"""A step method as the graphs run it: by itself, with its backward pass, and without any effect in Python."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dtrainer import _compat
from dtrainer.graphs import trees
from dtrainer.graphs.later import LaterCall, LaterCalls
from dtrainer.graphs.unsafe import Unsafe, owner_of
from dtrainer.hosting import Pending, hooks_of, state_owner
from dtrainer.metrics.recorder import logging_into
from dtrainer.metrics.torchmetrics_state import is_metric
from dtrainer.module import LogEntry, Module


class Result(NamedTuple):
    output: Any
    """What the step method returned, detached."""
    calls: list[LaterCall]

    def tensors(self) -> list[Tensor]:
        return trees.tensors_in([self.output, [(call.arguments, call.keywords) for call in self.calls]])


@dataclass(kw_only=True)
class Step:
    model: Module
    device: torch.device
    method: Callable[..., Any]
    """The user's own method."""
    call: Callable[[Any, int], Any]
    """Calls it with a batch and its index: under autocast, and compiled if the settings ask for that."""
    using_working_weights: Callable[[], AbstractContextManager[None]]

    def run(
        self,
        batch: Any,
        batch_idx: int,
        loss_weight: Tensor | None,
        watching: Callable[[str], AbstractContextManager[None]] = lambda part: nullcontext(),
    ) -> Result:
        """With `loss_weight`, add to the gradients. `watching` gives a context for "forward" and for "backward"."""
        later = LaterCalls(self.device)
        with self.using_working_weights():
            with self._taking_logs(later), later.taking_updates(self.metrics()), watching("forward"):
                output = self.call(batch, batch_idx)
            if loss_weight is not None:
                loss = loss_in(output)
                if not (isinstance(loss, Tensor) and loss.requires_grad and loss.numel() == 1):
                    raise Unsafe("returns no loss")
                with watching("backward"):
                    loss.reshape(()).backward(loss_weight)
        return Result(trees.map_leaves(output, _detach), later.calls)

    def metrics(self) -> list[nn.Module]:
        return [module for module in self.model.modules() if is_metric(module)]

    @contextmanager
    def _taking_logs(self, later: LaterCalls) -> Iterator[None]:
        entries: list[LogEntry] = []
        with logging_into(entries, self.model), hooks_of(self.model).putting_off_logs(later.add):
            yield
        # `Module.log` has made the copies.
        later.calls += [LaterCall(self._log, tuple(entry), {}) for entry in entries]

    def _log(self, *fields: Any) -> None:
        entry = LogEntry(*fields)
        assert self.model._log_entries is not None
        if not entry.name and isinstance(entry.value, Mapping) and not is_metric(entry.value):
            # `log_dict` has got what a `MetricCollection` returns.
            self.model._log_entries += [entry._replace(name=name, value=value) for name, value in entry.value.items()]
        else:
            self.model._log_entries.append(entry)


def loss_in(output: Any) -> Any:
    return output.get("loss") if isinstance(output, Mapping) else output


def _detach(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach()
    if not isinstance(leaf, (Pending, *trees.CONSTANTS)):
        raise Unsafe(f"returns a {type(leaf).__name__}; a graph returns only tensors, in lists, dicts or dataclasses")
    return leaf


def copy_batch(batch: Any) -> Any:
    return trees.map_leaves(batch, lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf)


@contextmanager
def setting_gradients(parameters: Sequence[Tensor], gradients: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """During the `with` block, the parameters have these gradients, or None."""
    before = [parameter.grad for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.grad = gradients.get(parameter)
        yield
    finally:
        for parameter, gradient in zip(parameters, before, strict=True):
            parameter.grad = gradient


@contextmanager
def keeping_values(tensors: Sequence[Tensor]) -> Iterator[None]:
    saved = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, values in zip(tensors, saved, strict=True):
            tensor.detach().copy_(values)


@contextmanager
def collecting_no_garbage() -> Iterator[None]:
    """A rehearsal would take a finalizer for a part of the step, and one that calls CUDA would break a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def buffers_of(model: Module) -> list[Tensor]:
    """BatchNorm changes its statistics, although its operation does not declare that."""
    buffers = state_owner(model).buffers()
    return [each for each in buffers if each.is_floating_point() and _compat.has_storage(each) and _is_dense(each)]


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_inference()


@contextmanager
def seeming_to_capture() -> Iterator[None]:
    """Tell models that a graph is being captured, so that they take the same path in every pass.

    transformers, for one, reads the attention mask to see whether it can be dropped, except during a capture.
    """
    real = torch.cuda.is_current_stream_capturing

    def answer() -> bool:
        return owner_of(sys._getframe(1).f_code.co_filename) != "torch" or real()

    torch.cuda.is_current_stream_capturing = answer
    try:
        yield
    finally:
        torch.cuda.is_current_stream_capturing = real
