"""Finds `dt.EMA`'s averages in a checkpoint. They are the weights that were validated, so they are handed out."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dtrainer import _compat
from dtrainer.checkpoint.format import Checkpoint
from dtrainer.errors import UsageError, listing


def use_averages(checkpoint: Checkpoint, ema: bool | None = None) -> dict[str, torch.dtype]:
    """Put the averages in the place of the trained weights in the checkpoint's "model" state. No value is read.

    Args:
        checkpoint: It has the states "model" and "callbacks".
        ema: None uses the averages if there are any, True requires them, and False leaves the trained weights.

    Returns:
        The dtype of each weight that was replaced, by its name. An average is at least float32.
    """
    averages = {} if ema is False else find_averages(checkpoint)
    if ema and not averages:
        raise UsageError(
            f"{checkpoint.location} has no averages. Fit with the callback dt.EMA, or leave out --ema or ema=True."
        )
    state = checkpoint.states["model"]
    dense = {
        name: value for name, value in state.items() if isinstance(value, Tensor) and value.layout == torch.strided
    }
    # A tied weight has its average only under the first of its names.
    by_tie = {tie_key(dense[name]): average for name, average in averages.items() if name in dense}
    unplaced = {name: average.shape for name, average in averages.items() if name not in state}
    without_average = {value.shape for value in dense.values() if tie_key(value) not in by_tie}
    left_out = checkpoint.states.get("left_out", {})
    if renamed := [name for name, shape in unplaced.items() if shape in without_average and name not in left_out]:
        raise UsageError(
            f"{checkpoint.location} has averages of {listing(renamed, 3)}, but the model's state_dict has none of "
            "those names. To get the trained weights, pass ema=False to dt.load_weights, or --no-ema to export."
        )
    dtypes = {}
    for name, trained in dense.items():
        if tie_key(trained) in by_tie:
            state[name] = by_tie[tie_key(trained)]
            dtypes[name] = trained.dtype
    return dtypes


def find_averages(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Return the averages by their weights' names, or nothing. Of several `dt.EMA`, the last one's were validated."""
    for name, state in reversed(checkpoint.states["callbacks"].items()):
        averages = state.get("averages") if isinstance(state, dict) else None
        if isinstance(averages, dict) and (name == "EMA" or _are_weights(averages, checkpoint.states["model"])):
            return {_compat.name_in_state_dict(weight): average for weight, average in averages.items()}
    return {}


def _are_weights(averages: dict[Any, Any], model_state: dict[str, Any]) -> bool:
    """A subclass's state is saved under its own name, and another callback may have "averages" of something else."""
    return bool(averages.keys() & model_state.keys()) and all(isinstance(each, Tensor) for each in averages.values())


def tie_key(tensor: Tensor) -> tuple[Any, ...]:
    """Return a key that is equal for tied weights, which a checkpoint stores once."""
    return tensor.data_ptr() or id(tensor), tensor.dtype, tensor.shape
