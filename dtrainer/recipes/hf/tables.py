"""Reads the rows of parquet and arrow files."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from dtrainer.recipes.hf import files

_BATCH_ROWS = 256


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Yield each row with all of its columns."""
    with files.naming_errors(path), pyarrow.OSFile(str(path)) as file:
        for batch in _batches(file, files.suffix_of(path)):
            kinds = {column.name: column.type for column in batch.schema}
            for start in range(0, len(batch), _BATCH_ROWS):
                for row in batch.slice(start, _BATCH_ROWS).to_pylist():
                    yield {name: _as_written(value, kinds[name]) for name, value in row.items()}


def _batches(file: Any, suffix: str) -> Iterator[Any]:
    if suffix == ".parquet":
        yield from pyarrow.parquet.ParquetFile(file, page_checksum_verification=True).iter_batches(_BATCH_ROWS)
    elif file.read_at(6, 0) == b"ARROW1":  # Arrow has a file layout, and a stream layout, which `datasets` writes.
        reader = pyarrow.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        file.seek(0)
        yield from pyarrow.ipc.open_stream(file)


def _as_written(value: Any, kind: Any) -> Any:
    """Undo what storing a value in a column of the arrow type `kind` did to it.

    A table gives every object the keys that any object in its column has, with null for those that it lacked. To avoid
    that, `datasets` stores objects with differing keys as JSON text.
    """
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict) and pyarrow.types.is_struct(kind):
        return {key: _as_written(item, kind[key].type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and pyarrow.types.is_map(kind):
        return {key: _as_written(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(item, kind.value_type) for item in value]
    return value
