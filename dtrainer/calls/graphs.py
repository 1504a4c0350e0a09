"""Gives each step method of a call its CUDA graphs, unless the settings rule them out."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack

from dtrainer import devices
from dtrainer.config import TrainerConfig
from dtrainer.distributed import World
from dtrainer.distributed.bandwidth import all_reduce_s_per_byte
from dtrainer.graphs.step_graphs import Shared, StepGraphs
from dtrainer.hosting import hooks_of
from dtrainer.module import Module
from dtrainer.parallel import DDP, FSDP, Strategy
from dtrainer.state import TrainingState
from dtrainer.train.objective import Objective


class CallGraphs:
    """Make it before the model is prepared, on a GPU, if `cuda_graphs` is on. The call then runs on a side stream.

    Args:
        is_default: The user has not asked for graphs, so they are used only where they save time.
        say: Prints a line on rank 0.

    Attributes:
        training_refusal: Why `training_step` runs eagerly, if the settings decide that.
    """

    def __init__(
        self,
        model: Module,
        config: TrainerConfig,
        parallel: DDP | FSDP,
        strategy: Strategy,
        world: World,
        cleanup: ExitStack,
        is_default: bool,
        say: Callable[[str], None],
    ) -> None:
        self.training_refusal: str | None = None
        self._model = model
        self._config = config
        self._parallel = parallel
        self._strategy = strategy
        self._world = world
        self._cleanup = cleanup
        self._is_default = is_default
        self._has_hooks = hooks_of(model).adapted_module() is not None
        """Lightning's hooks get the batch after the step."""
        self._shared = Shared(model, world.device, strategy.using_working_weights, say)
        cleanup.enter_context(devices.using_stream_for_graphs(world.device))

    def for_evaluation(self, method: str) -> StepGraphs:
        refusal = self._why_not(method, self._strategy.evaluation_needs_all_ranks)
        return self._closed_with_call(
            StepGraphs(name=method, shared=self._shared, refusal=refusal, may_change_batch=not self._has_hooks)
        )

    def for_training(
        self, objective: Objective, is_only_objective: bool, batches_per_step: int, state: TrainingState
    ) -> StepGraphs:
        """Every rank must call this."""
        self.training_refusal = self._why_not("training_step", self._strategy.training_needs_all_ranks)
        if self._world.size > 1 and self._parallel.options.get("static_graph"):
            self.training_refusal = "runs under DDP's static_graph"
        uses_batch_once = is_only_objective and not objective.needs_closure and not self._has_hooks
        first_step = state.step
        graphs = StepGraphs(
            name="training_step" if is_only_objective else f"training_step for optimizer {objective.index}",
            shared=self._shared,
            refusal=self.training_refusal,
            may_change_batch=uses_batch_once,
            may_capture=lambda: state.step > first_step,
            stand_in=objective.reducer.stand_in_for,
        )
        if self._is_default and self._world.size > 1 and not graphs.refusal:
            # An eager backward pass hides the all-reduce behind its own work, and a replay cannot.
            s_per_byte = all_reduce_s_per_byte(self._world.device) / math.ceil(batches_per_step / self._world.size)
            graphs.cost_s = lambda size_bytes: size_bytes * s_per_byte
        return self._closed_with_call(graphs)

    def _why_not(self, method: str, needs_all_ranks: bool) -> str | None:
        if self._config.compile in ("reduce-overhead", "max-autotune"):
            return "is compiled in a mode that has CUDA graphs of its own"
        if needs_all_ranks and self._world.size > 1:
            return "communicates with other ranks, through needs_all_ranks or SyncBatchNorm"
        return hooks_of(self._model).why_no_graphs(method)

    def _closed_with_call(self, graphs: StepGraphs) -> StepGraphs:
        self._cleanup.callback(graphs.close)
        return graphs
