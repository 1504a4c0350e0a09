"""Reads the records of JSON, CSV, parquet and arrow files, with their values as they were written.

The JSON and CSV loaders of `datasets` are not used, since they give each column one type: "2024-01-01" would become a
date, 1 beside 1.5 a float, and "NA" a null.
"""

from __future__ import annotations

import csv
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dtrainer.errors import UsageError
from dtrainer.recipes.hf import files, tables

MAX_CHARACTERS = 2_000_000
"""The limit on a record that is tokenized in one piece, which takes up to 150 bytes of memory for each character."""

_SPACE = re.compile(r"[ \t\r\n]*")
_JSON_ERRORS = (ValueError, RecursionError)


class Record(NamedTuple):
    fields: dict[str, Any]
    place: str
    """Begins an error message, such as "Line 3 of chat.jsonl"."""


def read_records(path: Path, max_characters: int = MAX_CHARACTERS, keep_nulls: bool = False) -> Iterator[Record]:
    """Yield a file's records. The cells of a CSV file are strings.

    Args:
        path: The file.
        max_characters: A larger record is an error.
        keep_nulls: Give a table's records all of its columns, even those that are null.
    """
    suffix = files.suffix_of(path)
    if suffix in files.JSON_SUFFIXES:
        yield from _read_json(path, max_characters)
    elif suffix in files.CSV_SUFFIXES:
        yield from _read_csv(path, max_characters)
    elif suffix in files.TABLE_SUFFIXES:
        for number, row in enumerate(tables.read_rows(path), 1):
            place = f"Row {number} of {path}"
            _check_size(_characters_in(row), max_characters, place)
            yield Record({key: value for key, value in row.items() if keep_nulls or value is not None}, place)
    elif suffix in files.TEXT_SUFFIXES:
        raise UsageError(f"{path} is a text file; expected records, in one of {', '.join(files.RECORD_SUFFIXES)}.")
    else:
        raise UsageError(f"{path} has an unknown extension; expected one of {', '.join(files.SUFFIXES)}.")


def _check_size(characters: int, limit: int, place: str) -> None:
    if characters > limit:
        raise UsageError(f"{place} has more than {limit:,} characters, the limit for one record. Split or remove it.")


def _characters_in(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_characters_in, value.values()))
    if isinstance(value, list):
        return sum(map(_characters_in, value))
    return len(value) if isinstance(value, str) else 0


def _read_json(path: Path, max_characters: int) -> Iterator[Record]:
    with files.open_text(path) as file:
        is_first = True
        for number, line in enumerate(iter(lambda: file.readline(max_characters + 1), ""), 1):
            if line.isspace():
                continue
            if is_first and line.lstrip().startswith("["):
                yield from _parse_array(line + file.read(), number, path, max_characters)
                return
            is_first = False
            place = f"Line {number} of {path}"
            _check_size(len(line) - line.endswith("\n"), max_characters, place)
            try:
                value = json.loads(line)
            except _JSON_ERRORS as error:
                raise UsageError(
                    f"{place}, which begins {line.strip()[:20]!r}, is not JSON ({getattr(error, 'msg', error)}). "
                    "Write one whole object on each line, or make the file one JSON array."
                ) from None
            yield _as_record(value, place)


def _parse_array(text: str, first_line: int, path: Path, max_characters: int) -> Iterator[Record]:
    """Yield the items of a JSON array, each with the line on which it begins."""
    try:
        count = len(json.loads(text, object_hook=lambda _: None))  # The hook saves the memory of all the records.
    except json.JSONDecodeError as error:
        raise UsageError(
            f"Line {first_line + error.lineno - 1} of {path} is not JSON ({error.msg}). A file that begins with [ must "
            "be one array of objects."
        ) from None
    decoder = json.JSONDecoder()
    line = first_line
    start = end = 0
    for index in range(count):
        previous_start = start
        start = _skip_space(text, _skip_space(text, end) + 1)  # It passes the bracket or a comma.
        line += text.count("\n", previous_start, start)
        value, end = decoder.raw_decode(text, start)
        place = f"Record {index + 1}, in line {line} of {path},"
        _check_size(end - start, max_characters, place)
        yield _as_record(value, place)


def _skip_space(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    return match.end() if match else position


def _as_record(value: Any, place: str) -> Record:
    if not isinstance(value, dict):
        raise UsageError(f"{place} is a {type(value).__name__}; expected an object, in curly braces.")
    return Record(value, place)


def _read_csv(path: Path, max_characters: int) -> Iterator[Record]:
    names: list[str] = []
    for cells, place in _csv_rows(path, max_characters):
        if not names:
            names = [cell.strip() for cell in cells]
            if repeated := [name for name in names if name and names.count(name) > 1]:
                raise UsageError(f"{place} names the column {repeated[0]!r} twice. Rename or remove one.")
        elif len(cells) != len(names):
            raise UsageError(
                f"{place} has {len(cells)} cells; expected {len(names)}, for the columns {names}. The first line must "
                "name the columns, and a cell with the separator or a line break in it needs double quotes."
            )
        else:
            _check_size(sum(map(len, cells)), max_characters, place)
            yield Record({name: cell for name, cell in zip(names, cells, strict=True) if name or cell}, place)


def _csv_rows(path: Path, max_characters: int) -> Iterator[tuple[list[str], str]]:
    """Yield the rows that are not blank. The separator is the one that the first line has most often."""
    csv.field_size_limit(max(csv.field_size_limit(), max_characters + 1))
    with files.open_text(path) as file:
        number, header = next(((number, line) for number, line in enumerate(file, 1) if line.strip()), (1, ""))
        separator = max("\t" if files.suffix_of(path) == ".tsv" else ",;\t", key=header.count)
        reader = csv.reader(itertools.chain([header], file), delimiter=separator, strict=True)
        place = f"Line {number} of {path}"
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield cells, place
                place = f"Line {number + reader.line_num} of {path}"
        except csv.Error as error:
            raise UsageError(
                f"{place} begins a row that cannot be read ({error}). A cell that begins with a double quote must end "
                "with one, and those inside it must be doubled."
            ) from None


def show(value: Any) -> str:
    """Return the beginning of a value as JSON, for an error message."""
    text = json.dumps(value, default=repr)
    return text if len(text) <= 40 else f"{text[:40]}..."


def check_unicode(text: str, place: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(
            f"{place} contains {text[error.start]!r}, an unpaired surrogate that is not valid Unicode. Remove it."
        ) from None
    return text
