"""Writes a checkpoint's weights as safetensors files."""

from __future__ import annotations

import importlib.util
import json
import os
import re
import warnings
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from dtrainer.boxes import Box
from dtrainer.checkpoint.averages import use_averages
from dtrainer.checkpoint.format import Checkpoint, Read
from dtrainer.checkpoint.late_checks import starting_over_after_damage
from dtrainer.checkpoint.weights import describe_left_out, model_tensors, open_checkpoint
from dtrainer.errors import UsageError, listing
from dtrainer.storage import Location, open_storage, output_at, parse_location
from dtrainer.storage.local import atomic_paths

MAX_FILE_BYTES = 5 * 10**9
STATES = ("left_out", "model", "callbacks")
"""What an export needs of a checkpoint."""
_HEADER_BYTES_PER_TENSOR = 256
"""More than a tensor's entry in a file's header takes without its name, together with the file's metadata."""
_CHECKSUM_KEY = "dtrainer_crc32"
"""In a file's metadata. It tells an export from a file that has only copied an export's metadata."""
_WRITER = {"written_by": "dtrainer export"}


class _Weight(NamedTuple):
    saved: Tensor
    """It may be one of `Checkpoint.unread`."""
    dtype: torch.dtype


@starting_over_after_damage
def export_weights(
    path: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    names: Mapping[str, str] | None = None,
    ema: bool | None = None,
) -> Location:
    """Write a checkpoint's weights as safetensors. It needs no process group.

    A checkpoint that is one file is exported as one file. A sharded checkpoint, which FSDP writes, is exported in files
    of at most 5 GB, named as Hugging Face names them, with the index `<output>.index.json`. Only one file's tensors are
    in memory at a time.

    Args:
        path: A checkpoint of either format, or a run folder, which stands for its last checkpoint.
        output: The file to write, such as "model.safetensors". An earlier export is replaced, and nothing else is.
        names: The exported name for each name in the checkpoint. All other weights are left out.
        ema: Whether to write `dt.EMA`'s averages in the place of the trained weights. By default it does if the
            checkpoint has them, since those are the weights that were validated.

    Returns:
        `output`, or the index if the weights take several files. It is a `Path`, or for an s3:// URL a string.
    """
    require_safetensors()
    checkpoint = open_checkpoint(path, STATES)
    if checkpoint.states["left_out"] and names is None:
        warnings.warn(f"{describe_left_out(checkpoint)} So does the export.", stacklevel=3)
    return write_at(parse_location(output), lambda path: write_export(checkpoint, path, names, ema))


def write_at(output: Location, write: Callable[[Path], Path]) -> Location:
    """Call `write(output)`, and return where its result is. For a URL, it writes to a local path that is uploaded."""
    with output_at(output, "export") as path:
        return output.parent / write(path).name


def require_safetensors() -> None:
    if importlib.util.find_spec("safetensors") is None:
        raise UsageError(
            "The export needs the package safetensors, which is not installed. "
            "Install dtrainer's export extra: in its source folder, run pip install '.[export]'."
        )


def write_export(checkpoint: Checkpoint, output: Path, names: Mapping[str, str] | None, ema: bool | None) -> Path:
    """Do the work of `export_weights` for the result of `CheckpointFormat.read`, and close that."""
    from safetensors import SafetensorError

    reader, unread = checkpoint.reader, set(checkpoint.unread)
    assert reader is not None

    def read(weights: dict[str, _Weight]) -> dict[str, Tensor]:
        """safetensors cannot share memory. Each name gets its own copy, so that a strict `load_state_dict` works."""
        tensors, reads = {}, []
        for name, (saved, dtype) in weights.items():
            tensors[name] = torch.empty(saved.shape, dtype=dtype, device="cpu")
            if saved in unread:
                reads.append(Read(saved, Box.whole(saved.shape), tensors[name]))
            else:
                tensors[name].copy_(saved.detach())
        reader.fill(reads)
        return tensors

    with closing(reader):
        if output.suffix != ".safetensors":
            raise UsageError(f"The output is {output}; expected a file name that ends in .safetensors.")
        weights = _choose_weights(checkpoint, names, ema)
        has_index = checkpoint.shard_files is not None
        files = _divide_into_files(weights, output) if has_index else {output: weights}
        metadata = {"format": "pt", "step": str(checkpoint.step), "epoch": str(checkpoint.epoch)}
        try:
            _write_files(files, read, metadata, output, has_index)
        except (OSError, SafetensorError) as error:
            raise UsageError(f"Cannot write {output}: {error}. Choose another file with --output.") from None
    return output if output in files else _index_path(output)


def _choose_weights(checkpoint: Checkpoint, names: Mapping[str, str] | None, ema: bool | None) -> dict[str, _Weight]:
    dtypes = use_averages(checkpoint, ema)
    tensors = model_tensors(checkpoint)
    names = {name: name for name in tensors} if names is None else names
    if any(name in checkpoint.states["left_out"] for name in names):
        raise UsageError(f"{describe_left_out(checkpoint)} Export only the others, or use dt.load_weights with base.")
    if missing := [name for name in names if name not in tensors]:
        raise UsageError(
            f"{checkpoint.location} has no weights named {listing(missing)}. The keys of names must be among its "
            f"own: {listing(tensors)}."
        )
    if len(set(names.values())) < len(names):
        raise UsageError("names gives two weights the same exported name. Give each its own, or leave one out.")
    return {exported: _Weight(tensors[name], dtypes.get(name, tensors[name].dtype)) for name, exported in names.items()}


def _divide_into_files(weights: dict[str, _Weight], output: Path) -> dict[Path, dict[str, _Weight]]:
    """A tensor that is larger than the limit gets a file of its own."""
    groups: list[dict[str, _Weight]] = [{}]
    file_bytes = 0
    for name, weight in weights.items():
        size_bytes = weight.saved.numel() * weight.dtype.itemsize + len(json.dumps(name)) + _HEADER_BYTES_PER_TENSOR
        if groups[-1] and file_bytes + size_bytes > MAX_FILE_BYTES:
            groups.append({})
            file_bytes = 0
        groups[-1][name] = weight
        file_bytes += size_bytes
    if len(groups) == 1:
        return {output: groups[0]}
    return {
        output.with_stem(f"{output.stem}-{number:05d}-of-{len(groups):05d}"): group
        for number, group in enumerate(groups, start=1)
    }


def _write_files(
    files: dict[Path, dict[str, _Weight]],
    read: Callable[[dict[str, _Weight]], dict[str, Tensor]],
    metadata: dict[str, str],
    output: Path,
    has_index: bool,
) -> None:
    from safetensors.torch import save_file

    index = _index_path(output)
    written = [*files, index] if has_index else [*files]
    # `output` counts even if it is not written, since loaders prefer it to an index.
    for path in (output, *written):
        if path.exists() and not _is_exported(path):
            raise UsageError(
                f"{path} exists, and dtrainer export did not write it. Move it, or choose another file with --output."
            )
    output.parent.mkdir(parents=True, exist_ok=True)

    earlier = re.compile(rf"{re.escape(output.stem)}(-\d{{5}}-of-\d{{5}}\.safetensors|\.safetensors(\.index\.json)?)")
    open_storage(output.parent).delete_partial_files("", is_ours=lambda name: bool(earlier.fullmatch(name)))

    def remove_earlier_index() -> None:
        if index.exists() and _is_exported(index):
            index.unlink()

    # No file gets its name until all are written and synced. There is no index while they are being renamed, so a
    # loader never finds a mix of two exports.
    with atomic_paths(written, before_rename=remove_earlier_index) as partials:
        for path, weights in files.items():
            tensors = read(weights)
            partials[path].touch()
            mode = partials[path].stat().st_mode
            save_file(tensors, partials[path], {**metadata, _CHECKSUM_KEY: _checksum(tensors, tensors.__getitem__)})
            with suppress(OSError):  # safetensors lets only the owner read its files. Some file systems have no modes.
                partials[path].chmod(mode)
            del tensors  # Before the next file's are read.
        if has_index:
            partials[index].write_text(_index_text(files))

    for path in list(output.parent.iterdir()):
        if earlier.fullmatch(path.name) and path not in written and _is_exported(path):
            path.unlink()


def _index_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.index.json")


def _index_text(files: dict[Path, dict[str, _Weight]]) -> str:
    sizes = (weight.saved.numel() * weight.dtype.itemsize for weights in files.values() for weight in weights.values())
    weight_map = {name: path.name for path, weights in files.items() for name in weights}
    return json.dumps({"metadata": {"total_size": sum(sizes), **_WRITER}, "weight_map": weight_map}, indent=2) + "\n"


def _checksum(names: Iterable[str], get_tensor: Callable[[str], Tensor]) -> str:
    checksum = 0
    for name in sorted(names):
        checksum = zlib.crc32(name.encode(), checksum)
        checksum = zlib.crc32(get_tensor(name).detach().reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def _is_exported(path: Path) -> bool:
    """Return whether an export wrote this index, or this safetensors file with the tensors that it has now."""
    from safetensors import SafetensorError, safe_open

    try:
        if path.suffix == ".json":
            return _WRITER.items() <= json.loads(path.read_bytes())["metadata"].items()
        with safe_open(path, "pt") as file:
            return file.metadata()[_CHECKSUM_KEY] == _checksum(file.keys(), file.get_tensor)
    except (SafetensorError, ValueError, LookupError, TypeError, AttributeError):
        return False
