"""One CUDA graph: its capture, its comparison with eager runs, and its replay."""

from __future__ import annotations

import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor

from dtrainer import _compat, devices
from dtrainer.errors import UsageError
from dtrainer.graphs import trees
from dtrainer.graphs.gradients import KeptGradients
from dtrainer.graphs.later import make_calls
from dtrainer.graphs.rehearsal import Rehearsal
from dtrainer.graphs.step import Result, Step, collecting_no_garbage, copy_batch, keeping_values, setting_gradients
from dtrainer.graphs.unsafe import Line, Unsafe, best_line, describe_error
from dtrainer.seeding import fork_rng

_TIMES_THE_NOISE = 10
"""If eager runs differ from each other, a replay may differ from them by this multiple. Otherwise it may not differ."""
_RUNS_THAT_SHOW_NOISE = 10
"""A kernel that adds in no fixed order often gives the same bits a few times in a row."""


class UnusableGPUError(UsageError):
    """The one failure after which a step cannot run eagerly."""


class Graph:
    """Making it leaves no trace in the gradients, the buffers, the metrics or the random generators.

    Args:
        step: What to capture.
        batch: Its values are used for the comparison.
        batch_idx: The step does not depend on it.
        loss_weight: None in an evaluation.
        rehearsal: Of this step, on this batch.
        gradients: Gets room for the parameters that this graph trains.
        pool: The memory that all graphs share. A replay overwrites the outputs of the others.

    Attributes:
        saved_s: How much less time the replay took than an eager run.
    """

    total_replays: ClassVar[int] = 0
    """Of all graphs in this process, for the self-test."""

    def __init__(
        self,
        step: Step,
        batch: Any,
        batch_idx: int,
        loss_weight: Tensor | None,
        rehearsal: Rehearsal,
        gradients: KeptGradients,
        pool: Any,
    ) -> None:
        self.rehearsal = rehearsal
        self.replays = 0
        self._device = step.device
        self._parameters = list(step.model.parameters())
        self._gradients = gradients
        self._loss_weight = None if loss_weight is None else loss_weight.clone()
        self._last_loss_weight = loss_weight

        def run_eagerly() -> list[Tensor]:
            with setting_gradients(self._parameters, {}):
                return self._values_after(step.run(copy_batch(batch), batch_idx, loss_weight))

        with self._leaving_no_trace():
            changed = set(rehearsal.changed)
            expected = [each.detach().clone() if each in changed else each for each in run_eagerly()]
        with self._leaving_no_trace():
            with _refusing_waits():
                again = run_eagerly()
            noise = _difference(again, expected)
        del again

        gradients.make_room_for(rehearsal.trained)
        static_batch = copy_batch(batch)
        self._inputs = trees.tensors_in(static_batch)
        self._capture(lambda: step.run(static_batch, batch_idx, self._loss_weight), pool)
        with self._leaving_no_trace(), self._lending_gradients():
            self.graph.replay()
            error = _difference(self._values_after(self._result), expected)
            replay_s = self._time(self.graph.replay)
        # This run also shows that an eager pass still fits into the memory that the graph has left.
        with self._leaving_no_trace():
            self.saved_s = self._time(run_eagerly) - replay_s
        for _ in range(_RUNS_THAT_SHOW_NOISE):
            if error <= _TIMES_THE_NOISE * noise:
                return
            with self._leaving_no_trace():
                noise = max(noise, _difference(run_eagerly(), expected))
        raise Unsafe(f"gives another result in a graph, by {error:.1e} of its size")

    def load(self, tensors: Sequence[Tensor], loss_weight: Tensor | None) -> None:
        """Take the batch's tensors for the next replay. If this raises, the batch can still run eagerly."""
        if loss_weight is not None:
            assert self._loss_weight is not None
            self._gradients.take_over(self.rehearsal.trained)
            if loss_weight is not self._last_loss_weight:
                self._loss_weight.copy_(loss_weight)
                self._last_loss_weight = loss_weight
        for static, tensor in zip(self._inputs, tensors, strict=True):
            static.copy_(tensor)

    def replay(self) -> Any:
        """Add to the gradients, make the step's later calls, and return its output."""
        self.graph.replay()
        torch.autograd.graph.increment_version(self.rehearsal.changed)
        self.replays += 1
        Graph.total_replays += 1
        return make_calls(self._result.calls, self._result.output, self._device)

    def _capture(self, run: Callable[[], Result], pool: Any) -> None:
        kept = self._gradients.of(self.rehearsal.trained)
        failure = None
        with fork_rng(self._device), setting_gradients(self._parameters, kept), collecting_no_garbage():
            # Deleting any graph of this stream frees cuBLAS's workspace. So this graph must not use that of the eager
            # passes, but make one in its own pool.
            devices.capture_and_delete_a_graph(self._device)
            self.graph = devices.new_graph()
            try:
                with devices.capturing(self.graph, pool, self._device):
                    self._result = run()
            except (Exception, Unsafe) as error:
                failure = describe_error(error.__context__ or error)  # Ending a failed capture is an error too.
            if failure:
                del self.graph
                _recover(self._device, pool, failure)
                raise Unsafe(f"could not be captured: {failure}")
            if any(each.grad is not kept.get(each) for each in self._parameters):
                raise Unsafe("gives its gradients in another way during a capture")

    def _values_after(self, result: Result) -> list[Tensor]:
        gradients = [each.grad for each in self.rehearsal.trained if each.grad is not None]
        return [*(each for each in result.tensors() if not each.is_cpu), *gradients, *self.rehearsal.changed]

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        with fork_rng(self._device), keeping_values(self.rehearsal.changed):
            yield

    @contextmanager
    def _lending_gradients(self) -> Iterator[None]:
        """The kept tensors may hold the gradients of this step's earlier batches."""
        kept = self._gradients.of(self.rehearsal.trained)
        in_use = [gradient for parameter, gradient in kept.items() if parameter.grad is gradient]
        with keeping_values(in_use), setting_gradients(self._parameters, kept):
            for gradient in kept.values():
                gradient.zero_()
            yield

    def _time(self, function: Callable[[], Any]) -> float:
        devices.synchronize(self._device)
        start_s = time.perf_counter()
        function()
        devices.synchronize(self._device)
        return time.perf_counter() - start_s


def _difference(values: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the largest relative one of any tensor. With fp16's first loss scales, both may have infinities."""
    if [each.shape for each in values] != [each.shape for each in expected]:
        raise Unsafe("gives results of other shapes from one run to the next")
    differences = [torch.zeros((), device=expected[0].device if expected else "cpu")]
    for value, wanted in zip(values, expected, strict=True):
        dtype = torch.promote_types(wanted.dtype, torch.float32)
        value, wanted = (each.detach().to(dtype).nan_to_num(0.0, 1.0, -1.0) for each in (value, wanted))
        size = torch.maximum(torch.linalg.vector_norm(value), torch.linalg.vector_norm(wanted)).clamp(min=1e-30)
        differences.append((torch.linalg.vector_norm(value - wanted) / size).nan_to_num().float())
    return float(torch.stack(differences).max())


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """Some kernels read from the device without an operation that says so. In a capture, that would break it."""
    waits: list[Line] = []
    thread = threading.current_thread()

    def note(message: Any, category: Any, filename: str, lineno: int, *_: Any, **__: Any) -> None:
        if devices.WAIT_WARNING in str(message) and threading.current_thread() is thread:
            waits.append((filename, lineno))

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note
        with devices.warning_of_waits():
            yield
    if waits:
        raise Unsafe("makes the host wait for the GPU", best_line(waits))


def _recover(device: torch.device, pool: Any, failure: str) -> None:
    """After a capture that failed, CUDA's allocator and generator may still take it to be going on."""
    try:
        _compat.end_allocating_to_pool(device, pool)
        devices.capture_and_delete_a_graph(device)
        with fork_rng(device):
            torch.rand((), device=device).item()
    except RuntimeError as error:
        raise UnusableGPUError(
            f"Capturing a CUDA graph failed ({failure}), and has left the GPU unusable. Pass cuda_graphs=False, "
            "and run again to resume from the last checkpoint."
        ) from error
