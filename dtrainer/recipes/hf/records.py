"""Reads records and documents from files, and from the datasets library."""

from __future__ import annotations

import glob
import gzip
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from dtrainer.errors import UsageError
from dtrainer.recipes.hf import require

TEXT_SUFFIXES = (".txt", ".md")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SUFFIXES = (*TEXT_SUFFIXES, *_JSON_SUFFIXES, ".parquet", ".arrow")
_NOT_DATA = ("readme.md", "dataset_info.json", "dataset_infos.json", "state.json", "dataset_dict.json")
_SPLIT = re.compile(r"(?:^|[/._-])(train|test|validation|valid|val|dev)(?=[/._-])")
_SPLIT_OF_RECORDS = re.compile(r"(train|test|eval)(ing|uation)?[._-]")
"""These words are common, so they mean a split only at the start of a name, and not that of a text file."""
_DATASET_NAME = re.compile(r"[^:]+(:[\w.-]+){1,2}|[\w-]+(/[\w.-]+)?")
_SPACE = re.compile(r"[ \t\r\n]*")


class Record(NamedTuple):
    fields: dict[str, Any]
    place: str
    """Begins an error message, such as "Line 3 of chat.jsonl"."""


def find_files(source: str) -> list[Path]:
    """Return the files of a source, in a fixed order. A dataset is downloaded, and its files are in the cache.

    Args:
        source: A file, a folder, a pattern such as "data/*.jsonl", or a dataset's name. That may be followed by a
            split, as in "org/name:test", or by a subset and a split, as in "org/name:en:train".
    """
    if "://" in (source := str(source)):
        raise UsageError(f"{source.partition(':')[0]}://... is a URL; expected a local file. Download it first.")
    path = Path(source).expanduser()
    if path.is_dir():
        files = [each for each in path.rglob("*") if _is_data_file(each.relative_to(path))]
        _refuse_several_splits(path, files)
    elif path.exists():
        return [path]
    elif "*" in source:
        files = [Path(each) for each in glob.glob(os.path.expanduser(source), recursive=True)]
    elif _DATASET_NAME.fullmatch(source) and suffix_of(path) not in (*_SUFFIXES, ".csv"):
        return _download_dataset(source)
    else:
        raise UsageError(f"Cannot read {path}: No such file or directory.")
    if not (files := sorted(each for each in files if not each.is_dir())):
        raise UsageError(f"{source} has no data files; expected names that end in {', '.join(_SUFFIXES)}.")
    return files


def suffix_of(path: Path) -> str:
    """Return the extension that tells a file's format, which may be followed by .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _is_data_file(path: Path) -> bool:
    is_hidden = any(part.startswith((".", "__MACOSX")) for part in path.parts)
    is_cache = path.match("cache-*.arrow")  # `map` leaves those beside a dataset that was saved to disk.
    return suffix_of(path) in _SUFFIXES and not (is_hidden or is_cache) and path.name.lower() not in _NOT_DATA


def _split_of(path: Path) -> str | None:
    match = _SPLIT.search(path.as_posix().lower())
    if not match and suffix_of(path) not in TEXT_SUFFIXES:
        match = _SPLIT_OF_RECORDS.match(path.name.lower())
    return match[1] if match else None


def _refuse_several_splits(folder: Path, files: list[Path]) -> None:
    splits = set(filter(None, (_split_of(each.relative_to(folder)) for each in files)))
    if "train" in splits and len(splits) > 1:
        example = folder / "train" if (folder / "train").is_dir() else f"{folder}:train"
        raise UsageError(
            f"{folder} has files of the splits {', '.join(sorted(splits))}. Name one, as in {example}, or give a "
            "pattern with * to read them together."
        )


def _download_dataset(source: str) -> list[Path]:
    require("datasets")
    import datasets

    name, *choices = source.split(":")
    *subset, split = choices or ["train"]
    try:
        dataset = datasets.load_dataset(os.path.expanduser(name), *subset, split=split)
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise UsageError(f"{source} is no file or folder, and cannot be loaded as a dataset: {error}") from None
    return [Path(each["filename"]) for each in dataset.cache_files]


def read_records(path: Path) -> Iterator[Record]:
    """Yield the records of a JSONL, JSON, parquet or arrow file."""
    suffix = suffix_of(path)
    if suffix in _JSON_SUFFIXES:
        values = _read_json(path)
    elif suffix in (".parquet", ".arrow"):
        values = _read_table(path)
    else:
        expected = "records, which a text file lacks:" if suffix in TEXT_SUFFIXES else "a text file (.txt), or"
        problem = "is a text file" if suffix in TEXT_SUFFIXES else "has an unknown extension"
        raise UsageError(f"{path} {problem}; expected {expected} a .jsonl, .json or .parquet file.")
    for value, place in values:
        if not isinstance(value, dict):
            raise UsageError(f"{place} is a {type(value).__name__}; expected an object, in curly braces.")
        yield Record(value, place)


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Open a UTF-8 file, and turn the errors of reading it into messages that name it."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 ({error.reason}). Save it again as UTF-8.") from None
    except (OSError, EOFError) as error:
        raise UsageError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _read_json(path: Path) -> Iterator[tuple[Any, str]]:
    with open_text(path) as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        for index, (number, line) in enumerate(lines):
            if index == 0 and line.lstrip().startswith("["):
                yield from _parse_array(line + file.read(), number, path)
                return
            place = f"Line {number} of {path}"
            try:
                yield json.loads(line), place
            except json.JSONDecodeError as error:
                raise UsageError(
                    f"{place}, which begins {line.strip()[:20]!r}, is not JSON ({error.msg}). "
                    "Write one whole object on each line, or make the file one JSON array."
                ) from None


def _parse_array(text: str, first_line: int, path: Path) -> Iterator[tuple[Any, str]]:
    """Yield the items of a JSON array, each with the line on which it begins."""
    try:
        count = len(json.loads(text))
    except json.JSONDecodeError as error:
        raise UsageError(
            f"Line {first_line + error.lineno - 1} of {path} is not JSON ({error.msg}). A file that begins with [ must "
            "be one array of objects."
        ) from None
    decoder, line, start, end = json.JSONDecoder(), first_line, 0, 0
    for index in range(count):
        previous, start = start, _skip_space(text, _skip_space(text, end) + 1)  # It passes the bracket or a comma.
        line += text.count("\n", previous, start)
        value, end = decoder.raw_decode(text, start)
        yield value, f"Record {index + 1}, in line {line} of {path},"


def _skip_space(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    return match.end() if match else position


def _read_table(path: Path) -> Iterator[tuple[Any, str]]:
    require("datasets")
    import datasets
    import pyarrow.parquet

    def batches() -> Iterable[list[Any]]:
        if suffix_of(path) == ".arrow":  # The library decodes its own kinds of column, such as JSON.
            return [datasets.Dataset.from_file(str(path))]
        return (batch.to_pylist() for batch in pyarrow.parquet.ParquetFile(path).iter_batches(1024))

    try:
        for number, row in enumerate(itertools.chain.from_iterable(batches()), 1):
            yield _without_nulls(row), f"Row {number} of {path}"
    except (OSError, pyarrow.ArrowException) as error:
        raise UsageError(f"Cannot read {path}: {error}") from None


def _without_nulls(value: Any) -> Any:
    """A table gives every record the keys that any record has, with null for those that it lacked."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def read_documents(path: Path, field: str = "text") -> Iterator[str]:
    """Yield a file's documents, and skip blank ones.

    Args:
        path: A UTF-8 text file, which is one document, or a file of records, each of which has one.
        field: The key of the text in a record.
    """
    if suffix_of(path) in TEXT_SUFFIXES:
        with open_text(path) as file:
            documents: Iterable[str] = [file.read()]
    else:
        documents = (_text_of(record, field) for record in read_records(path))
    yield from (document for document in documents if document.strip())


def _text_of(record: Record, field: str) -> str:
    fields, place = record
    if field not in fields:
        raise UsageError(
            f"{place} has the keys {list(fields)}; expected {field!r}, with a value that is not null. Remove the "
            "record, or set field to the text's key."
        )
    if not isinstance(text := fields[field], str):
        raise UsageError(f"{place} has {show(text)} under {field!r}; expected a string. Fix or remove it.")
    return check_unicode(text, place)


def show(value: Any) -> str:
    """Return the beginning of a value as JSON, for an error message."""
    return f"{json.dumps(value, default=repr):.40}"


def check_unicode(text: str, place: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(
            f"{place} contains {text[error.start]!r}, an unpaired surrogate that is not valid Unicode. Remove it."
        ) from None
    return text
