"""Which files a source has, and which records a file has."""

from __future__ import annotations

import glob
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow.parquet

from dtrainer.errors import UsageError
from dtrainer.recipes.hf import files, hub_datasets, records

_SUFFIXES = (".txt", ".md", ".jsonl", ".ndjson", ".json", ".parquet", ".arrow")
_NOT_DATA = ("readme.md", "dataset_info.json", "dataset_infos.json", "state.json", "dataset_dict.json")


def find_files(source: str) -> list[Path]:
    """Linked subfolders and files of other formats are skipped, and the validation files are not."""
    path = Path(source).expanduser()
    if path.is_dir():
        found = [each for each in path.rglob("*") if _is_data_file(each.relative_to(path))]
    elif path.exists():
        return [path]
    elif "*" in source:
        found = [Path(each) for each in glob.glob(os.path.expanduser(source), recursive=True)]
    elif hub_datasets.is_name(source):
        return hub_datasets.download(source)
    else:
        raise UsageError(f"Cannot read {path}: No such file or directory.")
    found = sorted(each for each in found if not each.is_dir())
    if not found:
        raise UsageError(f"{source} has none of the data files that this run began with.")
    return found


def _is_data_file(path: Path) -> bool:
    name = path.name.lower()
    if any(part.startswith((".", "__MACOSX")) for part in path.parts):
        return False
    if name in _NOT_DATA or path.match("cache-*.arrow"):
        return False
    return Path(name.removesuffix(".gz")).suffix in _SUFFIXES


def read_records(path: Path) -> Iterator[records.Record]:
    """A record may have any size. JSON columns stay text in a parquet file, and lose their nulls in an arrow file."""
    if files.suffix_of(path) not in files.TABLE_SUFFIXES:
        yield from records.read_records(path, max_characters=sys.maxsize - 1)
        return
    with files.naming_errors(path):
        for number, row in enumerate(_rows(path), 1):
            yield records.Record(_without_nulls(row), f"Row {number} of {path}")


def _rows(path: Path) -> Iterator[Any]:
    if files.suffix_of(path) == ".arrow":
        import datasets

        yield from datasets.Dataset.from_file(str(path))
    else:
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(1024):
            yield from batch.to_pylist()


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
