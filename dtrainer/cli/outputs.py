"""Writes metrics and predictions as standard JSON, which has no NaN or infinity."""

from __future__ import annotations

import dataclasses
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from dtrainer.cli.console import say
from dtrainer.errors import UsageError, UsageTypeError

_START_OF_PREDICTIONS = re.compile(rb'\{"dataloader_idx": \d+, "batch_idx": 0, "output": ')


def as_json(value: Any) -> str:
    """Return one line of JSON. Tensors and arrays become lists, and non-finite numbers become null."""
    return json.dumps(_to_json_types(value))


def check_replaceable(path: Path) -> None:
    """Refuse a file that contains anything but earlier predictions. A pipe or a device has nothing to lose."""
    try:
        if not path.is_file():
            return
        with path.open("rb") as file:
            start = file.read(100)
    except OSError as error:
        raise _cannot_write(path, error) from None
    if start and not _START_OF_PREDICTIONS.match(start):
        raise UsageError(
            f"{path} exists, and dtrainer predict did not write it. Move it, or choose another file with --output."
        )


def _cannot_write(path: Path, error: OSError) -> UsageError:
    return UsageError(f"Cannot write {path}: {error.strerror}. Choose another file with --output.")


@contextmanager
def writing_predictions(path: Path, shown_as: str) -> Iterator[Callable[[Any, int], None]]:
    """Yield a function for `Trainer.predict(on_output=...)` that writes each output to `path` as a line of JSON.

    The file is opened at the first output, so a command that fails earlier does not overwrite older predictions.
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
                file = files.enter_context(path.open("w", encoding="ascii"))
            print(line, file=file, flush=True)
        except OSError as error:
            raise _cannot_write(path, error) from None
        batches_written[dataloader_idx] += 1

    with ExitStack() as files:
        yield write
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
