"""`dtrainer estimate`: builds the training step as `fit` does, and runs it on fake tensors as one rank of a job."""

from __future__ import annotations

import dataclasses
import math
import traceback
from collections.abc import Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from dtrainer import _compat, deferred
from dtrainer.batches import first_dimensions, map_movable
from dtrainer.calls.call import Call
from dtrainer.calls.loaders import Loaders
from dtrainer.calls.summary import describe_precision
from dtrainer.calls.training import build_step
from dtrainer.calls.training_mode import PretrainedModes, enter_training_mode
from dtrainer.data.batch_weights import choose_batch_weight
from dtrainer.data.loaders import empty_loader_error
from dtrainer.data.micro_batch import MicroBatch
from dtrainer.data.prefetcher import Prefetcher
from dtrainer.data.transfer import DeviceTransfer
from dtrainer.errors import Mistake
from dtrainer.estimate import stand_ins
from dtrainer.estimate.fake_tensors import FakeTensors
from dtrainer.estimate.memory_log import MemoryLog
from dtrainer.metrics.recorder import Recorder
from dtrainer.parallel import FSDP
from dtrainer.train.optim.configured import parameters_of
from dtrainer.train.step_method import require_method

_STEPS = 2
"""The first step makes the optimizers' state, so the second is the first that runs with it."""
_MAX_MICRO_BATCHES = 2
"""The second runs while the gradients of the first exist, and later ones need no more than that."""


@dataclass(kw_only=True)
class Estimate:
    """One rank's memory. The sizes are in bytes."""

    description: str
    weights: int
    """With the buffers."""
    gradients: int
    optimizer: int
    callbacks: int
    activations: int | None
    """The most that everything else needs at once, or None after a `failure`."""
    peak: int | None
    is_offloaded: bool
    """Whether the first four are in CPU memory. `peak` then leaves them out."""
    snapshot: int
    """The copy in CPU memory from which a checkpoint is written."""
    snapshot_ranks: str
    guessed_operations: list[str]
    failure: str | None


class EstimateCall:
    """Needs a `SimulatedWorld` with its fake group. It leaves the run folder alone, and the model without values.

    Args:
        call: It must not be deterministic, since that reducer reads values.
        loaders: The first training batches are loaded.
        is_deterministic: Whether the real run is. `_stand_in_for_ddp` then counts that reducer's memory.
    """

    def __init__(self, call: Call, loaders: Loaders, is_deterministic: bool) -> None:
        self._call = call
        self._loaders = loaders
        self._is_deterministic = is_deterministic

    def estimate(self, is_for_gpu: bool) -> Estimate:
        """Return the memory of one rank. `is_for_gpu` follows a GPU where it is known to differ."""
        call = self._call
        call.attributes.state = call.state
        self._is_offloaded = isinstance(call.parallel, FSDP) and call.parallel.cpu_offload
        self._recorder, self._log = Recorder(call.model, call.world), MemoryLog()
        self._gradient_bytes = 0
        """The most that any optimizer's update has seen."""
        self._all_gradients: set[int] = set()
        """The log's numbers of the storages that have held gradients."""
        require_method(call.model, "training_step")
        call.choose_seed(None)
        call.choose_settings(earlier={}, as_on_gpu=is_for_gpu)
        self._load_first_step()
        deferred.materialize(call.model, parameters=False)

        fake_tensors = FakeTensors(self._log)
        attention = stand_ins.attention_as_on_gpu() if is_for_gpu else nullcontext()
        with (
            torch.compiler.set_stance("force_eager"),  # An optimizer may compile its own update.
            self._recorder.recording(),
            torch.enable_grad(),
            self._log.following_resizes(),
            fake_tensors,
            attention,
        ):
            self._prepare_model()
            self._set_up_training(is_for_gpu)
            failure = self._try_steps()
            return self._summarize(failure, sorted(fake_tensors.guessed_operations))

    def _load_first_step(self) -> None:
        call = self._call
        self._data, _ = self._loaders.open()
        call.attributes.total_steps = self._data.total_steps
        call.state.start_epoch()
        source, shard = self._data.source, self._data.shard()
        source.set_epoch(shard)
        self._micro_batches: list[MicroBatch] = []
        with closing(source.micro_batches(shard)) as micro_batches:
            for micro_batch in micro_batches:
                self._micro_batches.append(micro_batch)
                if micro_batch.is_last or len(self._micro_batches) == _MAX_MICRO_BATCHES:
                    break
        if not self._micro_batches or self._micro_batches[0].batch_idx is None:
            raise empty_loader_error(source, call.state.epoch)

    def _prepare_model(self) -> None:
        call = self._call
        self._buckets: list[Tensor] = []
        if not call.strategy.is_sharded:
            stand_ins.empty_parameters(call.model)
        enter_training_mode(call)
        call.prepare_model(trains=True)
        if not call.strategy.is_sharded:
            self._stand_in_for_ddp()
        self._log.sizes_of(call.model.buffers())

    def _stand_in_for_ddp(self) -> None:
        call = self._call
        if self._is_deterministic:
            buckets = list(stand_ins.GradientBuckets(call.model, 1, True).buckets.values())
            running_totals = [each.new_empty(each.numel() // call.world.size) for each in buckets]
            self._buckets = buckets + running_totals
        elif call.world.size > 1:
            are_views = call.parallel.options["gradient_as_bucket_view"]
            ddp = stand_ins.GradientBuckets(call.model, len(self._micro_batches), are_views)
            self._buckets = list(ddp.buckets.values())

    def _set_up_training(self, is_for_gpu: bool) -> None:
        step = build_step(self._call, self._data, self._recorder)
        PretrainedModes(self._call, step.optimizers.all, saved_settings={})
        self._train_step = step.run
        self._optimizers = step.optimizers
        if is_for_gpu and not self._is_offloaded:
            stand_ins.update_as_on_gpu(self._optimizers.all)
        for optimizer in self._optimizers.all:
            optimizer.register_step_pre_hook(lambda *_: self._note_gradients())
        self._call.callbacks.call("on_fit_start")
        self._optimizers.modes.train()
        self._log.restart()

    def _try_steps(self) -> str | None:
        """Run the steps. If that fails, make gradients and optimizer state without them, and return the reason."""
        try:
            self._run_steps()
            return None
        except Mistake:
            raise
        except Exception as error:
            failure = _describe_failure(error)
        self._call.strategy.close()
        self._buckets = []  # The gradients below stand in for them.
        for parameter in parameters_of(*self._optimizers.all):
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        for optimizer in self._optimizers.all:
            optimizer.step()
        return failure

    def _run_steps(self) -> None:
        call = self._call
        batch_weight = choose_batch_weight(call.model, self._data.source)
        transfer = DeviceTransfer(call.world.device, call.model.before_transfer)
        prefetcher = Prefetcher(self._repeat_first_step(), batch_weight, transfer)
        self._train_step.start_epoch(prefetcher, self._data.shard())
        for _ in range(_STEPS):
            self._data.advance(self._train_step(prefetcher))
            call.callbacks.call("on_step_end")

    def _repeat_first_step(self) -> Iterator[MicroBatch]:
        first = self._micro_batches
        step = dataclasses.replace(first[0].step, batches=len(first) * self._call.world.data.size, ends_epoch=False)
        for _ in range(_STEPS):
            for micro_batch in first:
                # A copy counts as memory, as the one on a GPU would.
                batch = map_movable(micro_batch.batch, lambda item: item.clone() if isinstance(item, Tensor) else item)
                yield dataclasses.replace(micro_batch, step=step, batch=batch, is_last=micro_batch is first[-1])

    def _note_gradients(self) -> None:
        gradients = [parameter.grad for parameter in self._call.model.parameters() if parameter.grad is not None]
        sizes = self._log.sizes_of([*gradients, *self._buckets])
        self._gradient_bytes = max(self._gradient_bytes, sum(sizes.values()))
        self._all_gradients.update(sizes)

    def _summarize(self, failure: str | None, guessed_operations: list[str]) -> Estimate:
        call = self._call
        log = self._log
        weights = log.sizes_of([*call.model.parameters(), *call.model.buffers()])
        optimizer = log.sizes_of(_compat.tensors_in([list(each.state.values()) for each in self._optimizers.all]))
        callbacks = log.sizes_of(_compat.tensors_in(call.callbacks.state_dict()))
        activations = log.peak(without={*weights, *self._all_gradients, *optimizer, *callbacks})
        peak = activations if self._is_offloaded else log.peak()
        return Estimate(
            description=self._describe(),
            weights=sum(weights.values()),
            gradients=self._gradient_bytes,
            optimizer=sum(optimizer.values()),
            callbacks=sum(callbacks.values()),
            activations=None if failure else activations,
            peak=None if failure else peak,
            is_offloaded=self._is_offloaded,
            snapshot=sum((weights | optimizer | callbacks).values()),
            snapshot_ranks=self._who_saves(),
            guessed_operations=guessed_operations,
            failure=failure,
        )

    def _describe(self) -> str:
        call = self._call
        ranks, parameters = call.world.size, sum(parameter.numel() for parameter in call.model.parameters())
        spread = call.strategy.describe() or ("DDP" if ranks > 1 else "not sharded")
        first = self._micro_batches[0]
        name = type(call.model).__name__
        samples = first.num_samples or max(first_dimensions(first.batch), default=1)
        return (
            f"{name}, {parameters:,} parameters, on {ranks} rank{'s' * (ranks > 1)} ({spread}).\n"
            f"Precision {describe_precision(self._call)}, batch size {samples}, "
            f"accumulation {math.ceil(self._data.batches_per_step / call.world.data.size)}."
        )

    def _who_saves(self) -> str:
        if not isinstance(self._call.parallel, FSDP):
            return "on rank 0"
        return "on each rank" if self._call.parallel.replicas == 1 else "on each rank of the first replica"


def _describe_failure(error: Exception) -> str:
    """Return the error's first line, and the innermost place that is in neither torch nor dtrainer."""
    libraries = (Path(torch.__file__).parent, Path(__file__).parents[1])
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, libraries))] or frames
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__} at {own[-1].filename}:{own[-1].lineno}: {first_line}"
