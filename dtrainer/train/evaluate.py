"""Validation, the sanity check and `test`."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from dtrainer.batches import copy_to_cpu
from dtrainer.callbacks.runner import CallbackRunner
from dtrainer.config import TrainerConfig
from dtrainer.data.batch_weights import choose_batch_weight, weigh
from dtrainer.data.sharding import EpochShard
from dtrainer.data.source import BatchSource
from dtrainer.distributed import World
from dtrainer.graphs.step_graphs import StepGraphs
from dtrainer.hosting import hooks_of
from dtrainer.loggers.progress import EvaluationProgress, Progress
from dtrainer.loggers.row_writer import RowWriter
from dtrainer.metrics import torchmetrics_state
from dtrainer.metrics.recorder import Recorder
from dtrainer.metrics.rows import Row, readable
from dtrainer.module import Module
from dtrainer.parallel import Strategy
from dtrainer.seeding import derive_seed, reseed
from dtrainer.state import TrainingState
from dtrainer.train.evaluation_pass import EvaluationPass, evaluation_mode, in_loader_order, total_batches
from dtrainer.train.step_method import EVALUATION_METHODS, StepMethod

_LABELS = {"val": "Validation", "test": "Test"}


@dataclass(kw_only=True)
class Evaluation:
    """Runs `validation_step` or `test_step` over some loaders, so that each sample counts once, and writes the row."""

    phase: str
    """Either "val" or "test"."""
    sources: Mapping[str, BatchSource]
    """By the suffix that their metrics get."""
    limit: int | float | None
    """Use only this number or fraction of each loader's batches."""
    model: Module
    strategy: Strategy
    callbacks: CallbackRunner
    writer: RowWriter
    progress: Progress
    config: TrainerConfig
    state: TrainingState
    world: World
    graphs: StepGraphs | None = None
    warns_of_empty_row: bool = True

    def __post_init__(self) -> None:
        self._method_name, self._label = EVALUATION_METHODS[self.phase], _LABELS[self.phase]
        self._method = StepMethod(self.model, self._method_name, self.config, self.world.device)
        self.use_sources(self.sources)
        self._collects_outputs = "outputs" in inspect.signature(self.model.on_validation_end).parameters
        self._is_sanity_check = False

    def use_sources(self, sources: Mapping[str, BatchSource]) -> None:
        self.sources = sources
        self._limits = [source.resolve_limit("limit_val_batches", self.limit) for source in sources.values()]

    def run(self, on_row: Callable[[Row], None] = lambda row: None) -> list[Row] | None:
        """Evaluate, and return the rows that were written, or None if a signal interrupted the evaluation.

        What callbacks log in `on_validation_end` makes a second row, since the first is written before that hook.

        Args:
            on_row: Gets each row before any callback does.
        """
        world = self.world
        shards = [
            EpochShard.for_evaluation(self.state.seed, world.data.rank, world.data.size, limit)
            for limit in self._limits
        ]
        world.sync.point("the start of an evaluation")
        start_s, undo_metric_updates = world.sync.elapsed_s, torchmetrics_state.snapshot(self.model)
        with evaluation_mode(self.strategy, self.callbacks):
            first_recorder = self._new_recorder(next(iter(self.sources)))
            with first_recorder.recording():
                self.callbacks.call("on_validation_start")
            with self.progress.evaluation(self._label, self._total_batches(shards), leave=False) as progress:
                values, _ = self._run_loaders(shards, first_recorder, progress)
            if values is None:
                undo_metric_updates()
                return None
            rows = [self.writer.write(self.phase, {**values, "sys/duration_s": world.sync.elapsed_s - start_s})]
            on_row(rows[0])
            if from_callbacks := self._record(lambda: self.callbacks.call("on_validation_end"), suffix=""):
                rows.append(self.writer.write(self.phase, from_callbacks))
                on_row(rows[1])
        has_logged = values or from_callbacks or self.phase in self.writer.phases_with_media
        if world.is_main and not has_logged and self.warns_of_empty_row:
            warnings.warn(
                f"{self._method_name} logged nothing, so its row has no metrics. What it returns is not logged: "
                f'call self.log("{self.phase}_loss", loss).',
                stacklevel=2,
            )
        self.warns_of_empty_row = False
        return rows

    def planned_sanity_batches(self) -> list[int]:
        """Return how many batches of each loader `check_sanity` will run, as far as that is known."""
        pairs = zip(self.sources.values(), self._sanity_shards(), strict=True)
        return [source.epoch_length(shard) or shard.limit or 0 for source, shard in pairs]

    def check_sanity(self) -> tuple[set[str], list[int]]:
        """Run the same first batches on every rank, and leave no row and no metric state.

        Returns:
            The names that were logged, and how many batches of each loader were run.
        """
        shards, self._is_sanity_check = self._sanity_shards(), True
        with (
            evaluation_mode(self.strategy, self.callbacks),
            torchmetrics_state.preserved(self.model),
            self.progress.evaluation("Sanity check", self._total_batches(shards), leave=True) as progress,
        ):
            values, batches = self._run_loaders(shards, self._new_recorder(next(iter(self.sources))), progress)
        self._is_sanity_check = False
        return set(values or ()), batches

    def _run_loaders(
        self, shards: list[EpochShard], recorder: Recorder, progress: EvaluationProgress
    ) -> tuple[dict[str, float] | None, list[int]]:
        """Return the metrics of all loaders, or None after a signal, and the number of batches of each finished one.

        `recorder` is the first loader's. It may already have what was logged before that loader.
        """
        values: dict[str, float] = {}
        counts: list[int] = []
        with recorder.recording():
            hooks_of(self.model).before_evaluation()
        for index, (suffix, source) in enumerate(self.sources.items()):
            if index:
                recorder = self._new_recorder(suffix)
            own_outputs: list[tuple[int, Any]] = []
            with recorder.recording():
                count = self._run_loader(source, shards[index], index, recorder, progress, own_outputs)
            if count is None:
                recorder.clear()
                return None, counts
            counts.append(count)
            progress.advance_to(sum(counts))

            # The module logs names without the suffix, so its hooks can also read this loader's values without it.
            own = recorder.reduce("a validation's row")
            values |= _with_suffix(own, suffix)
            arguments = {"outputs": self._gather_in_order(own_outputs)} if self._collects_outputs else {}
            hook = functools.partial(self.model.on_validation_end, **arguments)
            from_hook = self._run_end_hook(hook, suffix, visible=values | own)
            values |= _with_suffix(from_hook, suffix)
            if index == len(shards) - 1:
                last_hook = hooks_of(self.model).after_evaluation
                values |= self._run_end_hook(last_hook, "", visible=values | own | from_hook)
            # Only now, since it resets the torchmetrics objects, which the hooks may use.
            recorder.clear()
        return values, counts

    def _run_loader(
        self,
        source: BatchSource,
        shard: EpochShard,
        index: int,
        recorder: Recorder,
        progress: EvaluationProgress,
        outputs: list[tuple[int, Any]],
    ) -> int | None:
        """Run this rank's batches of one loader. Return the loader's number of batches, or None after a signal.

        If the module wants them, `outputs` gets each `batch_idx` with what the step method returned.
        """
        self._call_hook(self.model.on_validation_start, "on_validation_start")
        recorder.flush()
        batches_before = progress.batches
        one_pass = EvaluationPass(
            self.model, self._method, source, shard, index, self.strategy, self.world, self.graphs
        )
        batch_weight = choose_batch_weight(self.model, source)
        for micro_batch, output in one_pass.outputs():
            if micro_batch.batch_idx is not None:
                # The weight is worked out at most once, and only if something is logged without its own weight.
                weight = functools.cache(functools.partial(weigh, micro_batch, batch_weight))
                recorder.after_batch(micro_batch.batch_idx, weight)
                if self._collects_outputs and output is not None:
                    outputs.append((micro_batch.batch_idx, copy_to_cpu(output)))
                progress.advance_to(batches_before + micro_batch.batch_idx + shard.world_size)
        return one_pass.finish()

    def _gather_in_order(self, own: list[tuple[int, Any]]) -> list[Any]:
        """In the sanity check, each rank has run all batches itself."""
        return in_loader_order([own] if self._is_sanity_check else self.world.gather(own))

    def _new_recorder(self, suffix: str) -> Recorder:
        receiver = self.writer.receiver(self.phase, readable(suffix), writes_media=not self._is_sanity_check)
        return Recorder(self.model, self.world, receiver)

    def _run_end_hook(self, hook: Callable[[], None], suffix: str, visible: dict[str, float]) -> dict[str, float]:
        """Call a hook of the module with `visible` added to `trainer.metrics` meanwhile, and return what it logs."""
        before, self.state.metrics = self.state.metrics, self.state.metrics | visible
        try:
            return self._record(lambda: self._call_hook(hook, "on_validation_end"), suffix)
        finally:
            self.state.metrics = before

    def _call_hook(self, hook: Callable[[], None], name: str) -> None:
        self.world.heartbeat(f"in the module's {name}")
        reseed(derive_seed(self.state.seed, "the module's hooks"), self.world.device)
        hook()

    def _record(self, function: Callable[[], None], suffix: str) -> dict[str, float]:
        """Call `function`, and return what it logs, reduced over the ranks."""
        recorder = self._new_recorder(suffix)
        with recorder.recording():
            function()
        return recorder.finish_row("the end of an evaluation")

    def _sanity_shards(self) -> list[EpochShard]:
        """Every rank acts as the only one, so that all run the same batches, and so the same number of them."""
        wanted = self.config.num_sanity_val_steps
        limits = [limit if wanted < 0 else min(wanted, limit or wanted) for limit in self._limits]
        return [EpochShard.for_evaluation(self.state.seed, rank=0, world_size=1, limit=each) for each in limits]

    def _total_batches(self, shards: list[EpochShard]) -> int | None:
        return total_batches(list(self.sources.values()), shards)


def _with_suffix(values: dict[str, float], suffix: str) -> dict[str, float]:
    return {name + readable(suffix): value for name, value in values.items()}
