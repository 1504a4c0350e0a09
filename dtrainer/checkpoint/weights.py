"""A checkpoint's weights, read in one process and without the model's code."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Collection
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn

from dtrainer import _compat, deferred, fingerprints, first_dtypes, shards
from dtrainer.checkpoint import formats
from dtrainer.checkpoint.averages import use_averages
from dtrainer.checkpoint.folder import CheckpointFolder, read_checkpoint
from dtrainer.checkpoint.format import Checkpoint
from dtrainer.checkpoint.late_checks import starting_over_after_damage
from dtrainer.checkpoint.links import BEST, LAST
from dtrainer.checkpoint.loader import read_all_tensors
from dtrainer.errors import UsageError, listing
from dtrainer.storage import Location, is_folder, open_file, open_storage, parse_location
from dtrainer.storage.names import CHECKPOINTS


def load_weights(
    path: str | os.PathLike[str], *, base: nn.Module | None = None, ema: bool | None = None
) -> dict[str, Any]:
    """Return the model's state dict from a checkpoint, with whole tensors on the CPU. Tied weights stay tied.

    It needs no process group, whichever strategy and number of ranks wrote the checkpoint.

    Args:
        path: A checkpoint of either format, such as "runs/a/checkpoints/best.pt", or a run folder, which stands for its
            last checkpoint. It may be an s3:// URL.
        base: For a checkpoint that leaves out frozen weights: a model that is built as the run's was. Its frozen
            weights are checked, and complete the result. Without it, a warning says which weights are missing.
        ema: Whether to return `dt.EMA`'s averages in the place of the trained weights. By default it does if the
            checkpoint has them, since those are the weights that were validated.
    """
    checkpoint = _read_weights(path, ema)
    state, left_out = checkpoint.states["model"], checkpoint.states["left_out"]
    if left_out and base is None:
        advice = "For a whole state dict, pass a model that has them, as in dt.load_weights(path, base=model)."
        warnings.warn(f"{describe_left_out(checkpoint)} {advice}", stacklevel=2)
    elif left_out and base is not None:
        state.update(_frozen_weights_of(base, left_out))
    return state


@starting_over_after_damage
def load_callback_states(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return what each callback's `state_dict` put into a checkpoint, by the callback's name.

    Args:
        path: As for `load_weights`.
    """
    return read_all_tensors(open_checkpoint(path, only=("callbacks",))).states["callbacks"]


@starting_over_after_damage
def _read_weights(path: str | os.PathLike[str], ema: bool | None) -> Checkpoint:
    """Read either a weight or its average, and nothing else of the callbacks' states."""
    checkpoint = open_checkpoint(path, only=("left_out", "model", "callbacks"))
    assert checkpoint.reader is not None
    with closing(checkpoint.reader):
        dtypes = use_averages(checkpoint, ema)
        del checkpoint.states["callbacks"]
        checkpoint = read_all_tensors(checkpoint)
    state = checkpoint.states["model"]
    cast = functools.cache(Tensor.to)  # Tied weights stay tied.
    for name, dtype in dtypes.items():
        state[name] = cast(state[name], dtype)
    return checkpoint


def describe_left_out(checkpoint: Checkpoint) -> str:
    names = checkpoint.states["left_out"]
    return f"{checkpoint.location} leaves out {len(names):,} of the weights, which are frozen: {listing(names, 3)}."


def _frozen_weights_of(base: nn.Module, left_out: fingerprints.LeftOut) -> dict[str, Tensor]:
    if any(map(shards.is_distributed, base.parameters())):
        raise UsageError("base is a sharded model, and no rank has its weights. Pass a model that is whole.")
    deferred.materialize(base)
    own = {_compat.uncompiled_name(name): value for name, value in base.state_dict(keep_vars=True).items()}
    round_to_bf16 = functools.cache(Tensor.bfloat16)  # Tied weights stay tied.
    for name, weight in own.items():
        # The run may have rounded its float32 base, as a LoRA run on a GPU does.
        if left_out.get(name, {}).get("dtype") == "bfloat16" and getattr(weight, "dtype", None) == torch.float32:
            own[name] = round_to_bf16(weight)
    first = first_dtypes.find(base)
    version = fingerprints.version_of(left_out)

    def describe(name: str) -> dict[str, Any] | None:
        if not fingerprints.has_fingerprint(own.get(name)):
            return None
        weight = own[name]
        total = fingerprints.own_part(weight, first.get(weight), version)
        return fingerprints.describe(weight, total, first.get(weight), version)

    fingerprints.check_same_base(left_out, describe)
    return {name: own[name].detach().cpu() for name in left_out}


def open_checkpoint(path: str | os.PathLike[str], only: Collection[str]) -> Checkpoint:
    """Verify the checkpoint at `path`, or a run folder's last. `CheckpointFormat.read` describes the result."""
    folder = folder_at(parse_location(path))
    return folder.read("last", only) if folder else read_checkpoint(path, only=only)


def folder_at(path: Location) -> CheckpointFolder | None:
    """Return the checkpoints of a run folder, or of the `checkpoints` folder in one. For a checkpoint, return None."""
    if not is_folder(path) or f"{path.parent.name}/{path.name}" in (LAST, BEST):
        return None
    if formats.format_at(*open_file(path)) is formats.SHARDED:
        return None
    is_inner_folder = path.name == CHECKPOINTS and not open_storage(path).exists(CHECKPOINTS)
    return CheckpointFolder(open_storage(path.parent if is_inner_folder else path))


def model_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Return the entries of the model's state that are tensors, as dense ones. Some may be `Checkpoint.unread`."""
    state = checkpoint.states["model"]
    return {name: value.to_dense() for name, value in state.items() if isinstance(value, Tensor)}
