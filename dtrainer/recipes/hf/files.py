"""Tells a data file's format from its name, and opens it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from fsspec.implementations.local import LocalFileSystem

from dtrainer.errors import UsageError

TEXT_SUFFIXES = (".txt", ".md")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
CSV_SUFFIXES = (".csv", ".tsv")
TABLE_SUFFIXES = (".parquet", ".arrow")
RECORD_SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, *TABLE_SUFFIXES)
SUFFIXES = (*TEXT_SUFFIXES, *RECORD_SUFFIXES)

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
"""fsspec's names. Zip is missing because fsspec would read only the first file of an archive."""


def suffix_of(path: Path) -> str:
    """Return the extension that tells a file's format. For "a.jsonl.zst" that is ".jsonl"."""
    if path.suffix.lower() in _COMPRESSIONS:
        path = path.with_suffix("")
    return path.suffix.lower()


def is_text(path: Path) -> bool:
    return suffix_of(path) in TEXT_SUFFIXES


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Open a UTF-8 file, which may be compressed. An error in the `with` block becomes a message that names it."""
    compression = _COMPRESSIONS.get(path.suffix.lower())
    with naming_errors(path), LocalFileSystem().open(path, "rt", compression=compression, encoding="utf-8-sig") as file:
        yield file


@contextmanager
def naming_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 20]
        raise UsageError(f"{path} is not UTF-8 ({error.reason} in {near!r}). Save it again as UTF-8.") from None
    except Exception as error:  # Each compression has its own class of errors.
        raise UsageError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
