"""Writes a checkpoint's weights under the names and in the shapes that they have on the Hugging Face Hub.

transformers renames some weights when it loads them, and stacks the experts. Its own way back needs all weights in
memory, so here it gets a few blocks at a time.
"""

from __future__ import annotations

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

import dtrainer as dt

_MAX_FILE_BYTES = 5 * 10**9
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def write(net: Any, checkpoint: str | Path, folder: Path, ema: bool | None = None) -> None:
    """Write the weights that the checkpoint has under `net.`. The model `net` itself needs no values."""
    shapes = _distinct_weights(net)
    names = {f"net.{name}": name for name in shapes}
    converted = revert_weight_conversion(net, dict(shapes))
    if all(shapes.get(name) is tensor for name, tensor in converted.items()):
        dt.export_weights(checkpoint, folder / _WEIGHTS, names=names, ema=ema)
        return

    unconverted = folder / ".unconverted"
    try:
        dt.export_weights(checkpoint, unconverted / _WEIGHTS, names=names, ema=ema)
        _convert_files(net, list(_parts(shapes)), unconverted, folder)
    finally:
        shutil.rmtree(unconverted, ignore_errors=True)


def _distinct_weights(net: Any) -> dict[str, Tensor]:
    """Return tensors without values. As in transformers, a tied weight has only the name that the others follow."""
    state = net.state_dict(keep_vars=True)
    followers = getattr(net, "all_tied_weights_keys", None) or {}
    kept_names: dict[int, str] = {}
    for name in sorted(state, key=lambda name: name in followers):
        kept_names.setdefault(id(state[name]), name)
    return {
        name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        for name, tensor in state.items()
        if kept_names[id(tensor)] == name
    }


def _parts(shapes: dict[str, Tensor]) -> Iterator[list[str]]:
    """Yield the names for each file. A block's weights stay together, since transformers may join them."""
    blocks = defaultdict(list)
    for name in shapes:
        block = re.match(r".*?\.\d+\.", name)
        blocks[block[0] if block else ""].append(name)
    part: list[str] = []
    for names in blocks.values():
        if part and sum(shapes[name].nbytes for name in (*part, *names)) > _MAX_FILE_BYTES:
            yield part
            part = []
        part += names
    yield part


def _convert_files(net: Any, parts: list[list[str]], source: Path, folder: Path) -> None:
    """Each file in `source` is deleted once it has been read, so that the disk need not hold the model twice."""
    unread = {}
    for path in source.glob("*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            unread.update(dict.fromkeys(file.keys(), path))

    def take(name: str) -> Tensor:
        path = unread.pop(name)
        with safetensors.safe_open(path, "pt") as file:
            tensor = file.get_tensor(name)
        if path not in unread.values():
            path.unlink()
        return tensor

    for earlier in (*folder.glob("model-?????-of-?????.safetensors"), folder / _WEIGHTS, folder / _INDEX):
        earlier.unlink(missing_ok=True)  # As transformers does. A loader might prefer them to the new files.
    weight_map: dict[str, str] = {}
    total_bytes = 0
    for number, names in enumerate(parts, start=1):
        file_name = _WEIGHTS if len(parts) == 1 else f"model-{number:05d}-of-{len(parts):05d}.safetensors"
        converted = revert_weight_conversion(net, {name: take(name) for name in names})
        tensors = {name: tensor.contiguous() for name, tensor in converted.items()}
        safetensors.torch.save_file(tensors, folder / file_name, {"format": "pt"})
        weight_map.update(dict.fromkeys(tensors, file_name))
        total_bytes += sum(tensor.nbytes for tensor in tensors.values())
    if len(parts) > 1:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / _INDEX).write_text(json.dumps(index, indent=2) + "\n")
