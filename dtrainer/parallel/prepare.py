"""Makes the user's model ready for a call of the trainer. Every change to the model's structure is here, in order.

Without a checkpoint, lazy modules must have run on a batch before (`train/lazy_modules.py`).
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from dtrainer import _compat, deferred
from dtrainer.config import TrainerConfig
from dtrainer.distributed import World
from dtrainer.errors import UsageError, listing
from dtrainer.module import Module
from dtrainer.parallel import model_state
from dtrainer.parallel.activation_checkpointing import checkpointing_activations
from dtrainer.parallel.compiled_blocks import compiling_blocks
from dtrainer.parallel.ddp.strategy import DDP
from dtrainer.parallel.float8 import computing_in_float8
from dtrainer.parallel.fsdp.options import FSDP
from dtrainer.parallel.master_weights import MasterWeights
from dtrainer.parallel.strategy import Strategy


def prepare_model(
    model: Module,
    strategy: Strategy,
    parallel: DDP | FSDP,
    config: TrainerConfig,
    world: World,
    cleanup: ExitStack,
    *,
    trains: bool,
    saved: Mapping[str, Any] | None,
    is_saved_whole: bool,
    must_compile: bool,
) -> None:
    """Each call of the trainer calls this once, on every rank. A checkpoint's values and optimizers come afterwards.

    Args:
        model: It is changed in place. It keeps its masters, memory format and shards, and `cleanup` undoes the rest.
        strategy: Spreads the model over the ranks.
        parallel: The trainer's argument.
        config: Its automatic settings must have been chosen.
        world: The ranks, and this one's device.
        cleanup: Closed when the call ends.
        trains: Whether the call is `fit`.
        saved: The model's state in the checkpoint that will be loaded. Its tensors have shapes and dtypes only.
        is_saved_whole: False if that leaves out frozen weights. All initial weights are then needed, to check those.
        must_compile: Whether the user has asked for compiling. If not, blocks that fail to compile run eagerly.
    """
    saved = saved or {}
    wrap = parallel.wrap if isinstance(parallel, FSDP) else None
    if saved and is_saved_whole:  # Another model's checkpoint is refused before anything is changed.
        model_state.check_state(model, saved, _compat.may_change_entries_on_load)

    # 1. The weights get their shapes, dtypes and memory format.
    _size_lazy_tensors(model, saved)
    masters = MasterWeights(model, config.master_weights, config.autocast_dtype)
    if trains or saved or strategy.is_sharded:  # An evaluation of a whole model's own weights leaves their dtypes.
        masters.convert(trains, trained_before=_saved_as_float32(model, saved))
    if config.channels_last and not strategy.is_sharded:
        _use_channels_last(model)

    # 2. The large linear layers get their float8 products.
    if config.precision == "fp8":
        cleanup.enter_context(computing_in_float8(model, wrap, world))

    # 3. The blocks are checkpointed, and then compiled, so that the compiler sees what is recomputed.
    if trains:
        cleanup.enter_context(checkpointing_activations(model, parallel.activation_checkpointing, wrap))
    if config.compile == "blocks":
        cleanup.enter_context(compiling_blocks(model, wrap, must_compile))

    # 4. The model is split and sharded, or moved to the device. A weight gets rank 0's values unless it will be loaded.
    strategy.place(masters, config, saved if is_saved_whole else {})


def _saved_as_float32(model: nn.Module, saved: Mapping[str, Any]) -> set[Tensor]:
    dtypes = {name: getattr(value, "dtype", None) for name, value in saved.items()}
    parameters = model.named_parameters()
    return {each for name, each in parameters if dtypes.get(_compat.uncompiled_name(name)) == torch.float32}


def _use_channels_last(model: nn.Module) -> None:
    """A convolution gives its output the format of its weight, so the batches can stay as they are."""
    deferred.materialize(model)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _size_lazy_tensors(model: nn.Module, saved: Mapping[str, Any]) -> None:
    """Give each tensor of a lazy module its shape in the checkpoint. Without one, the first batch must have done it."""
    tensors = model.state_dict(keep_vars=True)
    lazy = {name: tensor for name, tensor in tensors.items() if nn.parameter.is_lazy(tensor)}
    shapes = {name: saved.get(_compat.uncompiled_name(name)) for name in lazy}
    if left := [name for name in lazy if not isinstance(shapes[name], Tensor)]:
        raise UsageError(
            f"{listing(left, 4)} belong to lazy modules, and have no values yet. The trainer initialises only "
            "those that the first batch reaches, and none under FSDP, in estimate, or if the loader is a generator "
            "or has a state. Call the model on one batch before you pass it to the trainer."
        )
    for name, tensor in lazy.items():
        if nn.parameter.is_lazy(tensor):  # A tied one is there twice.
            tensor.materialize(saved[_compat.uncompiled_name(name)].shape)
