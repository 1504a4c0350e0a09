"""`dtrainer inspect` and `dtrainer export`: a checkpoint, read without its model's code."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm

from dtrainer.checkpoint import export as exporting
from dtrainer.checkpoint.folder import read_checkpoint
from dtrainer.checkpoint.format import Checkpoint
from dtrainer.checkpoint.weights import folder_at, model_tensors, tie_key
from dtrainer.cli.console import printable, say
from dtrainer.errors import UsageError, listing


def describe(source: Path, which: str | None, lists_tensors: bool) -> str:
    """Return the output of `inspect` for a checkpoint, or for a run folder's "best" or "last" checkpoint."""
    checkpoint = _read(source, which, prefers_best=False, only=("state", "settings", "data", "model", "callbacks"))
    if checkpoint.reader:
        checkpoint.reader.close()
    state, data, settings = (checkpoint.states[name] for name in ("state", "data", "settings"))
    size = tqdm.format_sizeof(checkpoint.size_bytes, "B")
    step = f"{checkpoint.step} of {data['total_steps']}" if data["total_steps"] else str(checkpoint.step)
    metrics = {name: f"{value:.6g}" for name, value in state["metrics"].items() if not name.startswith("sys/")}
    tensors = model_tensors(checkpoint)
    lines = [
        ("File", f"{checkpoint.location} ({size}, verified, format {checkpoint.version})"),
        ("Step", f"{step}, finished" if state["finished"] else step),
        ("Epoch", checkpoint.epoch),
        ("Seed", checkpoint.seed),
        ("Ranks", data["world_size"]),
        ("Model", _describe_model(tensors)),
        ("Callbacks", listing(checkpoint.states["callbacks"]) or "none"),
        *_table("Metrics", metrics),
        *_table("Settings", {name: value for name, value in settings.items() if value is not None}),
    ]
    if lists_tensors:
        lines += _table("Tensors", {name: f"{_dtype(t)} {list(t.shape)}" for name, t in tensors.items()})
    return "\n".join(f"{label:<10} {text}" for label, text in lines)


def _describe_model(tensors: dict[str, Tensor]) -> str:
    distinct = list({tie_key(tensor): tensor for tensor in tensors.values()}.values())
    dtypes = dict.fromkeys(_dtype(tensor) for tensor in distinct)
    tied = f", {len(tensors) - len(distinct)} tied" if len(distinct) < len(tensors) else ""
    return f"{sum(tensor.numel() for tensor in distinct):,} values in {len(tensors)} tensors{tied}; {listing(dtypes)}"


def export(source: Path, which: str | None, output: Path | None, uses_ema: bool) -> Path:
    """Write a checkpoint's weights as safetensors, and return the path of the one file or of the index."""
    exporting.require_safetensors()
    checkpoint = _read(source, which, prefers_best=True, only=exporting.STATES)
    output = output or (source / "model.safetensors" if folder_at(source) else _beside(source))
    if others := [name for name, value in checkpoint.states["model"].items() if not isinstance(value, Tensor)]:
        say(f"Leaving out {printable(listing(others))}, since safetensors stores only tensors.")
    if not uses_ema and exporting.ema_averages(checkpoint):
        say("This run was validated with dt.EMA's averages. Pass --ema to export those.")
    written = exporting.write_export(checkpoint, output, names=None, ema=uses_ema)
    kind = "averaged weights" if uses_ema else "weights"
    say(f"Exported the {kind} of {checkpoint.location}, of step {checkpoint.step}.")
    return written


def _beside(checkpoint: Path) -> Path:
    """A checkpoint that is a folder may have been given as "." or "..", which cannot take a suffix."""
    return (checkpoint.resolve() if checkpoint.name in ("", "..") else checkpoint).with_suffix(".safetensors")


def _read(source: Path, which: str | None, prefers_best: bool, only: tuple[str, ...]) -> Checkpoint:
    """`source` is a checkpoint, a run folder, or the `checkpoints` folder inside one. No tensor is read yet."""
    if folder := folder_at(source):
        return folder.read(which or ("best" if prefers_best and folder.has_best() else "last"), only)
    if which:
        raise UsageError(f"--checkpoint chooses within a run folder, and {source} is not one. Leave it out.")
    return read_checkpoint(source, only=only)


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _table(label: str, values: Mapping[str, Any]) -> list[tuple[str, str]]:
    width = max(map(len, values), default=0)
    return [("" if row else label, f"{name:<{width}}  {value}") for row, (name, value) in enumerate(values.items())]
