"""`dtrainer inspect` and `dtrainer export`: a checkpoint, read without its model's code."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm

from dtrainer.checkpoint import export as exporting
from dtrainer.checkpoint.averages import find_averages, tie_key
from dtrainer.checkpoint.folder import read_checkpoint
from dtrainer.checkpoint.format import Checkpoint, DamagedError, LateDamageError
from dtrainer.checkpoint.late_checks import starting_over_after_damage
from dtrainer.checkpoint.weights import describe_left_out, folder_at, model_tensors
from dtrainer.cli.console import printable, say
from dtrainer.errors import UsageError, listing
from dtrainer.fingerprints import LeftOut
from dtrainer.redaction import redact
from dtrainer.storage import Location, Url
from dtrainer.storage.names import CHECKPOINTS


def describe(source: Location, which: str | None, lists_tensors: bool) -> str:
    """Return the output of `inspect` for a checkpoint, or for a run folder's "best" or "last" checkpoint."""
    checkpoint = read(source, which, prefers_best=False, only=("state", "settings", "data", *exporting.STATES))
    if checkpoint.reader:
        checkpoint.reader.close()
    state, data, settings = (checkpoint.states[name] for name in ("state", "data", "settings"))
    size = tqdm.format_sizeof(checkpoint.size_bytes, "B")
    step = f"{checkpoint.step} of {data['total_steps']}" if data["total_steps"] else str(checkpoint.step)
    metrics = {name: f"{value:.6g}" for name, value in state["metrics"].items() if not name.startswith("sys/")}
    settings.pop("at_default", None)  # It only helps a resume to word its notices.
    tensors = model_tensors(checkpoint)
    lines = [
        ("File", f"{checkpoint.location} ({size}, verified, format {checkpoint.version})"),
        ("Step", f"{step}, finished" if state["finished"] else step),
        ("Epoch", checkpoint.epoch),
        ("Seed", checkpoint.seed),
        ("Data ranks", data["world_size"]),
        ("Model", _describe_model(tensors)),
        *([("Left out", _describe_left_out(left_out))] if (left_out := checkpoint.states["left_out"]) else []),
        ("Callbacks", listing(checkpoint.states["callbacks"]) or "none"),
        *_table("Metrics", metrics),
        *_table("Settings", {name: value for name, value in redact(settings).items() if value is not None}),
    ]
    if lists_tensors:
        lines += _table("Tensors", {name: f"{_dtype(t)} {list(t.shape)}" for name, t in tensors.items()})
    return "\n".join(f"{label:<11} {text}" for label, text in lines)


def _describe_model(tensors: dict[str, Tensor]) -> str:
    distinct = list({tie_key(tensor): tensor for tensor in tensors.values()}.values())
    dtypes = dict.fromkeys(_dtype(tensor) for tensor in distinct)
    tied = f", {len(tensors) - len(distinct)} tied" if len(distinct) < len(tensors) else ""
    return f"{sum(tensor.numel() for tensor in distinct):,} values in {len(tensors)} tensors{tied}; {listing(dtypes)}"


def _describe_left_out(left_out: LeftOut) -> str:
    return f"{len(left_out):,} frozen tensors: {listing(left_out, 3)}"


@starting_over_after_damage
def export(
    source: Location, which: str | None, output: Location | None, ema: bool | None, merges: bool = False
) -> Location:
    """Write a checkpoint's weights, and return the path of the one file, of the index, or of a model's folder."""
    checkpoint = read(source, which, prefers_best=True, only=exporting.STATES)
    try:
        return export_checkpoint(checkpoint, source, output, ema, merges)
    except DamagedError as error:  # A recipe reads the weights itself, and cannot choose another checkpoint.
        raise LateDamageError(str(error)) from None


def export_checkpoint(
    checkpoint: Checkpoint, source: Location, output: Location | None, ema: bool | None, merges: bool
) -> Location:
    exporting.require_safetensors()
    recipe_state = find_recipe_state(checkpoint)
    wants_file = output is not None and output.suffix == ".safetensors"
    if merges or (recipe_state and not wants_file):
        return _export_folder(checkpoint, recipe_state, source, output, ema, merges)
    if checkpoint.states["left_out"]:
        say(f"{printable(describe_left_out(checkpoint))} So does the export.")
    output = output or (source / "model.safetensors" if folder_at(source) else _beside(source))
    if others := [name for name, value in checkpoint.states["model"].items() if not isinstance(value, Tensor)]:
        say(f"Leaving out {printable(listing(others))}, since safetensors stores only tensors.")
    kind = "averaged weights" if ema is not False and find_averages(checkpoint) else "weights"
    written = exporting.write_at(output, lambda path: exporting.write_export(checkpoint, path, None, ema))
    say(f"Exported the {kind} of {checkpoint.location}, of step {checkpoint.step}.")
    return written


def find_recipe_state(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the state of the recipes' `SavePretrained` if a folder can be written from it, and else nothing."""
    for state in checkpoint.states["callbacks"].values():
        if not isinstance(state, dict):
            continue
        if "causal_lm_with_lora" in state:
            return state
        description = state.get("transformers_model")
        if isinstance(description, dict) and "class_name" in description:
            has_all_weights = "adapter" in description or not checkpoint.states["left_out"]
            return state if has_all_weights else {}
    return {}


def _export_folder(
    checkpoint: Checkpoint,
    recipe_state: dict[str, Any],
    source: Location,
    output: Location | None,
    ema: bool | None,
    merges: bool,
) -> Location:
    if checkpoint.reader:
        checkpoint.reader.close()
    has_lora = "causal_lm_with_lora" in recipe_state
    if merges and not has_lora:
        raise UsageError(f"--merge needs a run of the causal_lm recipe with lora_rank, and {source} is not one.")
    if output and output.suffix == ".safetensors":
        raise UsageError(
            "A merged model is a folder. For one file with the checkpoint's own tensors, leave out --merge."
        )
    from dtrainer.recipes.export import Export

    if merges:
        kind = "merged"
    elif has_lora or "adapter" in recipe_state["transformers_model"]:
        kind = "adapter"
    else:
        kind = "model"
    output = output or (source / kind if folder_at(source) else _beside(source).with_suffix(f".{kind}"))

    def write(path: Path) -> Path:
        Export(checkpoint.location, recipe_state, ema).write(path.absolute(), merges)
        return path

    exporting.write_at(output, write)
    say(f"Exported the {'merged model' if merges else kind} of {checkpoint.location}, of step {checkpoint.step}.")
    return output


def _beside(checkpoint: Location) -> Location:
    """A checkpoint that is a folder may have been given as "." or "..", which cannot take a suffix."""
    if isinstance(checkpoint, Url):  # Only the run writes to its checkpoints folder.
        is_in_run = checkpoint.parent.name == CHECKPOINTS
        return (checkpoint.parent.parent / checkpoint.name if is_in_run else checkpoint).with_suffix(".safetensors")
    return (checkpoint.resolve() if checkpoint.name in ("", "..") else checkpoint).with_suffix(".safetensors")


def read(source: Location, which: str | None, prefers_best: bool, only: tuple[str, ...]) -> Checkpoint:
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
