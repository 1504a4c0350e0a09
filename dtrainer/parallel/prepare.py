"""Makes the user's model ready for a call of the trainer. Every change to the model's structure is here, in order."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from dtrainer import _compat
from dtrainer.errors import UsageError, listing
from dtrainer.module import Module
from dtrainer.parallel import model_state
from dtrainer.parallel.activation_checkpointing import checkpointing_activations
from dtrainer.parallel.ddp.strategy import DDP
from dtrainer.parallel.fsdp.options import FSDP
from dtrainer.parallel.strategy import Strategy


def prepare_model(
    model: Module,
    strategy: Strategy,
    parallel: DDP | FSDP,
    cleanup: ExitStack,
    *,
    trains: bool,
    saved: Mapping[str, Any] | None = None,
    is_saved_whole: bool = True,
) -> None:
    """Each call of the trainer calls this once, on every rank. Optimizers and a checkpoint's values come afterwards.

    Args:
        model: It is changed in place. A sharded model stays sharded, and `cleanup` undoes the rest.
        strategy: Spreads the model over the ranks.
        parallel: The trainer's argument.
        cleanup: Closed when the call ends.
        trains: Whether the call is `fit`.
        saved: The model's state in the checkpoint that will be loaded. Its tensors have shapes and dtypes only.
        is_saved_whole: False if that leaves out frozen weights. All initial weights are then needed, to check those.
    """
    saved = saved or {}
    wrap = parallel.wrap if isinstance(parallel, FSDP) else None
    if saved and is_saved_whole:  # Another model's checkpoint is refused before anything is changed.
        model_state.check_state(model, saved, _compat.may_change_entries_on_load)
    _size_lazy_tensors(model, saved)

    if trains:
        cleanup.enter_context(checkpointing_activations(model, parallel.activation_checkpointing, wrap))
    strategy.place(saved if is_saved_whole else {})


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
