"""One pass over one loader without gradients, for evaluation and prediction."""

from __future__ import annotations

import functools
import math
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch

from dtrainer.batches import arrays, copy_containers, move
from dtrainer.callbacks.runner import CallbackRunner
from dtrainer.data import contents
from dtrainer.data.loaders import empty_loader_error
from dtrainer.data.micro_batch import MicroBatch, StepInfo, describe_batch
from dtrainer.data.sharding import EpochShard
from dtrainer.data.source import BatchSource
from dtrainer.data.transfer import DeviceTransfer
from dtrainer.distributed import World
from dtrainer.errors import Mistake, RankError, add_note
from dtrainer.graphs.step_graphs import StepGraphs
from dtrainer.hosting import hooks_of, state_owner
from dtrainer.module import Module
from dtrainer.parallel import Strategy
from dtrainer.seeding import reseed
from dtrainer.train.filler_round import FillerRound, LastBatch
from dtrainer.train.filler_totals import added_since, read_totals
from dtrainer.train.filler_traces import discarding_metrics, leaving_no_trace
from dtrainer.train.step_method import StepMethod


@contextmanager
def evaluation_mode(strategy: Strategy, callbacks: CallbackRunner) -> Iterator[None]:
    """Let the callbacks change the model, as EMA does, and then put it in eval mode.

    The order matters for a module whose `eval()` derives something from its weights, as a LoRA layer may.
    """
    with torch.no_grad(), callbacks.wrap_evaluation(), strategy.evaluating():
        yield


class EvaluationPass:
    """Runs a step method on this rank's batches of a loader. Use up `outputs`, and then call `finish`.

    Normally each rank runs its batches without waiting for the others. With `needs_all_ranks` or FSDP, all ranks must
    make the same number of calls. A rank that has run out of batches then repeats one as a filler, whose results are
    discarded and which `world.gather` and `world.all_gather` leave out.
    """

    def __init__(
        self,
        model: Module,
        method: StepMethod,
        source: BatchSource,
        shard: EpochShard,
        dataloader_idx: int,
        strategy: Strategy,
        world: World,
        graphs: StepGraphs | None = None,
    ) -> None:
        self._graphs = graphs
        self._model, self._method, self._source, self._shard = model, method, source, shard
        self._dataloader_idx, self._strategy, self._world = dataloader_idx, strategy, world
        self._needs_all_ranks = strategy.evaluation_needs_all_ranks
        self._transfer = DeviceTransfer(None if hooks_of(model).moves_batches else world.device, model.before_transfer)
        self._batches = self._rounds = self._order_digest = 0
        self._filler: Any = None
        self._filler_error: Exception | None = None
        self._last_batch: LastBatch | None = None
        self._has_idle_ranks = False
        self._is_interrupted = False

    def outputs(self) -> Generator[tuple[MicroBatch, Any]]:
        """Yield each micro-batch with the step method's output. For a filler, yield an empty micro-batch and None."""
        world, name, seeds = self._world, self._source.name, self._shard.batch_seeds()
        with closing(self._source.micro_batches(self._shard)) as micro_batches:
            while True:
                world.heartbeat(f"loading a batch of {name}")
                micro_batch = next(micro_batches, None) or MicroBatch(StepInfo(order_digest=self._order_digest), True)
                self._order_digest = micro_batch.step.order_digest
                if not self._should_run(micro_batch):
                    return
                world.heartbeat(f"evaluating a batch of {name}")
                output = None
                with self._sorting_out_fillers(micro_batch):
                    if micro_batch.batch_idx is None:
                        self._strategy.run_step_method(self._run_filler)
                    else:
                        self._batches += 1
                        reseed(seeds.for_step_method(micro_batch.batch_idx), world.device)
                        output = self._run_own_batch(micro_batch)
                yield micro_batch, output
                self._rounds += 1

    def finish(self) -> int | None:
        """Wait for all ranks. Return the loader's number of batches, or None if a signal interrupted any rank."""
        world, name = self._world, self._source.name
        world.heartbeat(f"waiting at the end of {name}")
        batches, interrupted = world.data.sums(f"the end of {name}", [self._batches, self._is_interrupted])
        if interrupted:
            return None
        world.sync.point(f"the end of {name}", must_match={"data order": self._order_digest})
        if not batches:
            raise empty_loader_error(self._source)
        # In the sanity check the shard's world size is 1: every rank ran the same batches, and they count once.
        return math.ceil(batches * self._shard.world_size / world.data.size)

    def _should_run(self, micro_batch: MicroBatch) -> bool:
        """Return whether this rank calls the step method once more, on this batch or on a filler."""
        world, has_batch = self._world, micro_batch.batch_idx is not None
        if not self._needs_all_ranks:
            self._is_interrupted = has_batch and world.signal_seen
            return has_batch and not self._is_interrupted
        if has_batch:
            self._filler = copy_containers(micro_batch.batch)
            world.data.note_batch(functools.partial(contents.digest, micro_batch.batch))
        any_has_batch, any_lacks_filler = world.data.sums(
            f"a batch of {self._source.name}", [has_batch, self._filler is None]
        )
        self._has_idle_ranks = any_has_batch < world.data.size
        if any_has_batch and any_lacks_filler:  # The loader has fewer batches than there are ranks.
            fillers = world.gather(move(self._filler, torch.device("cpu")))
            self._filler = next(filler for filler in (self._filler, *fillers) if filler is not None)
        self._is_interrupted = bool(any_has_batch and world.sync.signal)
        return bool(any_has_batch) and not self._is_interrupted

    @contextmanager
    def _sorting_out_fillers(self, micro_batch: MicroBatch) -> Iterator[None]:
        """With `needs_all_ranks`, let a rank that runs a filler keep only what it has gathered."""
        if not self._model.needs_all_ranks or self._world.data.size == 1:
            yield
            return
        owner = state_owner(self._model)
        is_filler = micro_batch.batch_idx is None
        totals = read_totals(owner)
        filler_round = None
        if self._has_idle_ranks:
            filler_round = FillerRound(owner, self._world, is_filler, self._batches, self._last_batch)
        self._filler_error = None
        yield
        if filler_round:
            filler_round.finish(self._filler_error)
        if not is_filler:
            samples = next((len(array) for array in arrays(self._filler) if array.ndim), 1)
            self._last_batch = LastBatch(samples, added_since(totals, owner))

    def _run_own_batch(self, micro_batch: MicroBatch) -> Any:
        assert micro_batch.batch_idx is not None
        try:
            run = functools.partial(self._run, micro_batch.batch, micro_batch.batch_idx, micro_batch)
            if self._graphs is None:
                return self._strategy.run_step_method(run)
            with self._graphs.one_pass():
                return run()
        except Exception as error:
            batch = describe_batch(micro_batch.batch_idx, micro_batch.indices)
            add_note(error, f"This happened in {batch} of {self._source.name}.")
            raise

    def _run(self, batch: Any, batch_idx: int, micro_batch: MicroBatch | None = None) -> Any:
        graphs = self._graphs if micro_batch else None
        return self._method(self._transfer.start(batch)(), batch_idx, self._dataloader_idx, 0, micro_batch, graphs)

    def _run_filler(self) -> None:
        # With `needs_all_ranks`, `FillerRound` restores the attributes.
        discarding = discarding_metrics if self._model.needs_all_ranks else leaving_no_trace
        # Under FSDP it gets the index that this rank's next batch would have had, so that a step which runs the model
        # only for the first batches does so on all ranks.
        batch_idx = self._rounds * self._shard.world_size + self._shard.rank if self._strategy.is_sharded else 0
        with discarding(self._model), self._world.running_filler():
            try:
                self._run(copy_containers(self._filler), batch_idx)
            except (Mistake, RankError):
                raise
            except (IndexError, RuntimeError, ValueError) as error:
                # A step that looks for its own rows among those gathered fails here, but its result is not needed. If
                # it has left out a collective, the next sync point says so.
                self._filler_error = error


def in_loader_order(by_rank: list[list[tuple[Any, Any]]]) -> list[Any]:
    """Given each rank's pairs of `batch_idx` and output, return the outputs in order, without those of fillers."""
    by_batch_idx = {batch_idx: output for pairs in by_rank for batch_idx, output in pairs if batch_idx is not None}
    return [by_batch_idx[batch_idx] for batch_idx in sorted(by_batch_idx)]


def total_batches(sources: list[BatchSource], shards: list[EpochShard]) -> int | None:
    """Return the number of batches in all these passes, for a progress bar, or None if a loader has no length."""
    lengths = [source.epoch_length(shard) for source, shard in zip(sources, shards, strict=True)]
    return None if None in lengths else sum(length or 0 for length in lengths)
