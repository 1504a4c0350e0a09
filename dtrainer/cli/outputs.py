"""Writes metrics and predictions as standard JSON, which has no NaN or infinity."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from dtrainer.cli.console import say
from dtrainer.errors import UsageError, UsageTypeError
from dtrainer.storage import Url, parse_location
from dtrainer.storage.local import atomic_path
from dtrainer.storage.names import CHECKSUM_FILE

_START_OF_LINE = re.compile(rb'\{"dataloader_idx": (\d+), "batch_idx": (\d+), "output": ')


def as_json(value: Any) -> str:
    """Return one line of JSON. Tensors and arrays become lists, and non-finite numbers become null."""
    return json.dumps(_to_json_types(value))


def check_replaceable(path: Path) -> None:
    """Refuse a file that contains anything but earlier predictions. A pipe or a device has nothing to lose."""
    try:
        if not path.is_file() or not path.stat().st_size or _is_as_written(path):
            return
    except OSError as error:
        raise _cannot_write(path, error) from None
    raise UsageError(
        f"{path} exists, and dtrainer predict did not write it as it is. Move it, or choose another file with --output."
    )


def _is_as_written(path: Path) -> bool:
    """A file without a checksum, as after a kill or a copy, must have only lines that `predict` could have written."""
    if _checksum_path(path).is_file():
        return _checksum_path(path).read_bytes() == _checksum(path)
    batches_read: Counter[int] = Counter()
    with path.open("rb") as file:
        for line in file:
            start = _START_OF_LINE.match(line)
            if not start or int(start[2]) != batches_read[int(start[1])]:
                return False
            batches_read[int(start[1])] += 1
            if line.endswith(b"\n") and not _is_one_value(line[start.end() :].removesuffix(b"}\n")):
                return False
    return True


def _is_one_value(text: bytes) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _checksum_path(path: Path) -> Path:
    return path.with_name(f".{path.name}{CHECKSUM_FILE}")


def _checksum(path: Path) -> bytes:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest().encode()


def _save_checksum(path: Path) -> None:
    """The predictions are complete without it, so a folder that takes no other file is no error."""
    with suppress(OSError):
        if path.is_file() and not path.is_symlink():  # /dev/stdout is a link.
            with atomic_path(_checksum_path(path)) as partial:
                partial.write_bytes(_checksum(path))


def _cannot_write(path: Path, error: OSError) -> UsageError:
    return UsageError(f"Cannot write {path}: {error.strerror}. Choose another file with --output.")


@contextmanager
def writing_predictions(path: Path, shown_as: str) -> Iterator[Callable[[Any, int], None]]:
    """Yield a function for `Trainer.predict(on_output=...)` that writes each output to `path` as a line of JSON.

    The file is opened at the first output, so a command that fails earlier does not overwrite older predictions.
    A hidden file beside it gets its checksum, by which `check_replaceable` notices an edit. A bucket needs none, since
    an object says who wrote it.
    """
    file: TextIO | None = None
    batches_written: Counter[int] = Counter()  # By dataloader_idx.

    def write(output: Any, dataloader_idx: int) -> None:
        nonlocal file
        batch_idx = batches_written[dataloader_idx]
        line = as_json({"dataloader_idx": dataloader_idx, "batch_idx": batch_idx, "output": output})
        try:
            if file is None:
                path.parent.mkdir(parents=True, exist_ok=True)
                _checksum_path(path).unlink(missing_ok=True)
                file = files.enter_context(path.open("w", encoding="ascii"))
            print(line, file=file, flush=True)
        except OSError as error:
            raise _cannot_write(path, error) from None
        batches_written[dataloader_idx] += 1

    with ExitStack() as files:
        yield write
    if file is not None and not isinstance(parse_location(shown_as), Url):
        _save_checksum(path)
    total = batches_written.total()
    noun = "batch" if total == 1 else "batches"
    say(f"Wrote the outputs of {total:,} {noun} to {shown_as}.")


def _to_json_types(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, Mapping):
        return {str(key): _to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_types(item) for item in value]
    if dataclasses.is_dataclass(value):
        return {field.name: _to_json_types(getattr(value, field.name)) for field in dataclasses.fields(value)}
    raise UsageTypeError(
        f"predict_step returned a {type(value).__name__}, which cannot be written as JSON. Return tensors, arrays, "
        "numbers or text, alone or in lists, dicts and dataclasses."
    )
