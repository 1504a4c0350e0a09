"""Decides for each batch of one step method whether it runs eagerly, is rehearsed, is captured or is replayed."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dtrainer import devices
from dtrainer.graphs import trees
from dtrainer.graphs.gradients import KeptGradients
from dtrainer.graphs.graph import Graph, UnusableGPUError
from dtrainer.graphs.rehearsal import Rehearsal, rehearse
from dtrainer.graphs.step import Step, collecting_no_garbage, loss_in, seeming_to_capture
from dtrainer.graphs.unsafe import Unsafe, describe_error
from dtrainer.module import Module

MAX_GRAPHS = 16
_MAX_WAITING_SHAPES = 256
_FIRST_CHECKS = (200, 1000)
_CHECK_EVERY = 5000
"""After these numbers of replays, a graph's step is rehearsed again."""
_REPLAYS_THAT_REPAY = 20
_MAX_WASTED_CAPTURES = 3
"""If the module changes this often in a row before its graphs have been replayed that often, it runs eagerly."""


@dataclass
class Shared:
    """What all graphs of one call of the trainer have in common."""

    model: Module
    device: torch.device
    using_working_weights: Callable[[], AbstractContextManager[None]]
    say: Callable[[str], None]
    graphs: weakref.WeakSet[Graph] = field(default_factory=weakref.WeakSet)
    _pool: Any = None

    def pool(self) -> Any:
        """CUDA frees a pool with its last graph."""
        if not self.graphs:
            self._pool = devices.new_graph_pool()
        return self._pool


@dataclass(kw_only=True, eq=False)
class StepGraphs:
    """Call it inside `one_pass`, in the place of the step method.

    Args:
        name: The method's name, for messages.
        shared: See above.
        refusal: Why the step must run eagerly, if that is known from the start.
        may_change_batch: Nothing uses a batch after the step.
        may_capture: Whether the run's other large tensors, such as the optimizer's state, exist by now.
        cost_s: Given the bytes of the gradients, returns the time that a replay must save to be worth it.
        stand_in: In training, the reducer's `stand_in_for`.
    """

    name: str
    shared: Shared
    refusal: str | None = None
    may_change_batch: bool = True
    may_capture: Callable[[], bool] = lambda: True
    cost_s: Callable[[int], float] | None = None
    stand_in: Callable[[Tensor, list[Tensor]], Tensor] | None = None

    def __post_init__(self) -> None:
        self.graphs: dict[Hashable, Graph] = {}
        self._waiting: dict[Hashable, Rehearsal | None] = {}
        """The shapes that have run eagerly, each with its first rehearsal."""
        self._gradients = KeptGradients()
        self._largest_batch = 0
        self._wasted_captures = 0
        self._has_announced = False
        self._stack: ExitStack | None = None
        self._loss_weight: Tensor | None = None

    @contextmanager
    def one_pass(self, loss_weight: Tensor | None = None) -> Iterator[None]:
        """The context of a step method and, if that runs eagerly, of its backward pass."""
        self._loss_weight = loss_weight
        with seeming_to_capture(), ExitStack() as self._stack:
            yield

    def __call__(
        self, method: Callable[..., Any], call: Callable[[Any, int], Any], batch: Any, batch_idx: int, variant: Hashable
    ) -> Any:
        """Return the step's output. `variant` is its other arguments, and `Step` explains `method` and `call`."""
        assert self._stack is not None
        drops_loss = self.stand_in is not None and self._loss_weight is None
        if not (self.refusal or drops_loss):
            tensors: list[Tensor] = []
            graph = None
            try:
                if graph := self._find_graph(method, call, batch, batch_idx, variant, tensors):
                    graph.load(tensors, self._loss_weight)
            except UnusableGPUError:
                raise
            except Unsafe as unsafe:
                self.refusal = str(unsafe)
            except Exception as error:  # If it is the step's own, the eager run raises it again.
                self.refusal = f"could not be prepared for a graph: {describe_error(error)}"
            if self.refusal:
                del graph
                self._give_up()
            elif graph:
                return self._replay(graph)
        self._stack.enter_context(self.shared.using_working_weights())
        return call(batch, batch_idx)

    def close(self) -> None:
        if self.graphs:
            devices.synchronize(self.shared.device)  # A replay may still be using their memory.
        self.graphs.clear()
        self._waiting.clear()
        self._gradients = KeptGradients()

    def _replay(self, graph: Graph) -> Any:
        output = graph.replay()
        if self.stand_in is None:
            return output
        loss = self.stand_in(loss_in(output), graph.rehearsal.trained)
        return loss if isinstance(output, Tensor) else {**output, "loss": loss}

    def _find_graph(
        self, method: Any, call: Any, batch: Any, batch_idx: int, variant: Hashable, tensors: list[Tensor]
    ) -> Graph | None:
        others: list[Any] = []
        shape = trees.describe(batch, tensors, others), variant, torch.is_inference_mode_enabled()
        if others:
            what = "a tensor that is on the CPU, sparse or needs a gradient" if isinstance(others[0], Tensor) else ""
            raise Unsafe(f"gets a batch with {what or f'a {type(others[0]).__name__}'}")
        graph = self.graphs.get(shape)
        rehearsal = graph.rehearsal if graph else self._waiting.get(shape)
        if rehearsal and (path := rehearsal.state.first_change()):
            self._start_again(rehearsal, path)
            graph = rehearsal = None
        if graph and not (graph.replays in _FIRST_CHECKS or graph.replays % _CHECK_EVERY == 0):
            return graph
        if not graph and shape not in self._waiting:
            self._note_new_shape(shape, sum(each.numel() for each in tensors))
            return None
        if not graph and (len(self.graphs) >= MAX_GRAPHS or not self.may_capture()):
            return None

        shared = self.shared
        step = Step(
            model=shared.model,
            device=shared.device,
            method=method,
            call=call,
            using_working_weights=shared.using_working_weights,
        )
        with collecting_no_garbage():
            latest = rehearse(step, batch, batch_idx, self._loss_weight, self.may_change_batch)
        if rehearsal is None:
            self._waiting[shape] = latest
            return None
        latest.check_same_trace(rehearsal)
        if graph is None:
            del self._waiting[shape]
            graph = self.graphs[shape] = self._capture(step, batch, batch_idx, latest)
        return graph

    def _note_new_shape(self, shape: Hashable, size: int) -> None:
        if size > self._largest_batch:
            # An eager pass of this size may need the graphs' memory. They are captured again, beside its own.
            self._largest_batch = size
            known = list(self.graphs)
            if known:
                self.close()
            self._waiting |= dict.fromkeys(known)
        if len(self._waiting) >= _MAX_WAITING_SHAPES:
            del self._waiting[next(iter(self._waiting))]
            self._announce(f"{self.name} runs without CUDA graphs so far, because no shape of batch recurs.")
        self._waiting[shape] = None

    def _capture(self, step: Step, batch: Any, batch_idx: int, rehearsal: Rehearsal) -> Graph:
        try:
            graph = Graph(step, batch, batch_idx, self._loss_weight, rehearsal, self._gradients, self.shared.pool())
        except Unsafe:
            self.shared.graphs.clear()  # A pool in which a capture has failed takes no further graphs.
            raise
        if self.cost_s and graph.saved_s < self.cost_s(sum(each.nbytes for each in rehearsal.trained)):
            raise Unsafe("would lose more by reducing its gradients after a replay than it would gain")
        self.shared.graphs.add(graph)
        self._announce(f"{self.name} is replayed as a CUDA graph.")
        return graph

    def _start_again(self, rehearsal: Rehearsal, path: str) -> None:
        has_repaid = sum(graph.replays for graph in self.graphs.values()) >= _REPLAYS_THAT_REPAY
        self._wasted_captures = 0 if has_repaid else self._wasted_captures + 1
        if self._wasted_captures >= _MAX_WASTED_CAPTURES:
            raise Unsafe(f"depends on {path}, which keeps changing", rehearsal.line_naming(path))
        self.close()

    def _give_up(self) -> None:
        self.close()
        self.shared.say(f"{self.name} runs without CUDA graphs, because it {self.refusal}.")

    def _announce(self, text: str) -> None:
        if not self._has_announced:
            self._has_announced = True
            self.shared.say(text)
