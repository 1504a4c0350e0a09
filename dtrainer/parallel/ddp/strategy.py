"""Data parallelism with `DistributedDataParallel`: every rank has the complete model."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from dtrainer.config import TrainerConfig
from dtrainer.distributed import World
from dtrainer.errors import UsageError, UsageTypeError, listing
from dtrainer.hosting import hooks_of
from dtrainer.module import Module
from dtrainer.parallel.activation_checkpointing import check_setting
from dtrainer.parallel.buffers import (
    StepBroadcast,
    broadcast_non_persistent_buffers,
    broadcast_persistent_buffers,
    broadcast_tensors,
)
from dtrainer.parallel.ddp.deterministic_reducer import DeterministicReducer
from dtrainer.parallel.ddp.manual_reducer import ManualReducer
from dtrainer.parallel.ddp.reducer import DDPReducer
from dtrainer.parallel.digest import find_differing_weights
from dtrainer.parallel.full_model import FullModelStrategy
from dtrainer.parallel.master_weights import MasterWeights
from dtrainer.parallel.strategy import GradientReducer

_TORCH_OPTIONS = inspect.signature(DistributedDataParallel).parameters
BUFFERS_OPTION = "forward_sync_buffers" if "forward_sync_buffers" in _TORCH_OPTIONS else "broadcast_buffers"
"""torch 2.13 renamed this option."""
_PLACEMENT_OPTIONS = {"module", "device_ids", "output_device", "process_group", "device_mesh"}


class DDP:
    """The options for `DistributedDataParallel`. Pass it as the trainer's `parallel`.

    Args:
        find_unused_parameters: Set this if some steps do not use all trainable parameters.
        static_graph: Promise that every step uses the same parameters. It does not work with accumulation.
        broadcast_buffers: Give all ranks rank 0's persistent buffers, such as BatchNorm's statistics, in every step.
        bucket_cap_mb: The size of the buckets in which gradients are reduced. None is PyTorch's default.
        activation_checkpointing: Compute activations again in the backward pass, to save their memory. True does that
            for the blocks that `dt.FSDP` would find. A list names the classes of the blocks.
        options: Any other option of `DistributedDataParallel`, except those that choose the device and the process
            group. `gradient_as_bucket_view` is True by default here.
    """

    activation_checkpointing: bool | list[str | type] = False

    def __init__(
        self,
        *,
        find_unused_parameters: bool = False,
        static_graph: bool = False,
        broadcast_buffers: bool = True,
        bucket_cap_mb: int | None = None,
        activation_checkpointing: bool | Sequence[str | type] = False,
        **options: Any,
    ) -> None:
        if unknown := [name for name in options if name not in _TORCH_OPTIONS or name in _PLACEMENT_OPTIONS]:
            raise UsageTypeError(
                f"DDP got {listing(unknown)}; expected options of DistributedDataParallel, such as "
                "find_unused_parameters. The trainer chooses the device and the process group."
            )
        self.activation_checkpointing = check_setting(activation_checkpointing)
        self.options = {
            "find_unused_parameters": find_unused_parameters,
            "static_graph": static_graph,
            BUFFERS_OPTION: broadcast_buffers,
            "bucket_cap_mb": bucket_cap_mb,
            "gradient_as_bucket_view": True,
            **options,
        }


class DDPStrategy(FullModelStrategy):
    """Keeps the ranks' models equal: it copies rank 0's at the start, and averages the gradients in each step."""

    def __init__(self, model: Module, world: World, options: dict[str, Any]) -> None:
        super().__init__(model, world)
        self.gradient_divisor = world.size
        self._options = options
        self._reducers: list[DDPReducer | DeterministicReducer] = []

    def place(self, masters: MasterWeights, config: TrainerConfig, saved: Mapping[str, Any]) -> None:
        super().place(masters, config, saved)
        broadcast_tensors(self._model.parameters())
        broadcast_persistent_buffers(self._model, self._world)
        broadcast_non_persistent_buffers(self._model, self._world)

    def close(self) -> None:
        while self._reducers:
            self._reducers.pop().close()

    def make_reducer(self, batches_per_step: int) -> GradientReducer:
        if hooks_of(self._model).optimizes_itself:
            return ManualReducer(self._model, self._world, self._options[BUFFERS_OPTION])
        if self._options["static_graph"] and batches_per_step > self._world.size:
            raise UsageError("DDP's static_graph does not work with accumulation. Remove one of the two.")
        options = dict(self._options)
        if self._model.may_skip_parameters and not options["static_graph"]:
            options["find_unused_parameters"] = True
        self._reducers.append(DDPReducer(self._model, self._world, options))
        return self._reducers[-1]

    def take_reduce_wait_s(self) -> float:
        return sum(reducer.wait_timer.take_s() for reducer in self._reducers)

    def find_differing_weights(self) -> list[str]:
        return find_differing_weights(self._model, self._world)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        # Each rank's last forward pass has updated its own BatchNorm statistics. Checkpoints save rank 0's.
        broadcast_persistent_buffers(self._model, self._world)
        with super().evaluating():
            yield


_DEFAULT_BUCKET_MIB = 25


class DeterministicStrategy(DDPStrategy):
    """Differs from DDP only in its reducer. Of DDP's options, it uses `broadcast_buffers` and `bucket_cap_mb`."""

    reduces_every_micro_batch = True

    def __init__(self, model: Module, world: World, options: dict[str, Any]) -> None:
        super().__init__(model, world, options)
        self.gradient_divisor = 1

    def make_reducer(self, batches_per_step: int) -> GradientReducer:
        reducer = DeterministicReducer(
            self._model,
            self._world,
            StepBroadcast(self._model, self._world, self._options[BUFFERS_OPTION]),
            max_bucket_bytes=math.ceil(2**20 * (self._options["bucket_cap_mb"] or _DEFAULT_BUCKET_MIB)),
            overlaps=not self.training_needs_all_ranks,
        )
        self._reducers.append(reducer)
        return reducer
