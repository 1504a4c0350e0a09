"""`metrics.csv`, which has the rows of `metrics.jsonl` for a spreadsheet.

The file is replaced only if it is, to the last character, the start of what those rows give. Any other is renamed.
"""

from __future__ import annotations

import csv
import io
import time
from collections.abc import Callable, Iterable
from typing import Any, Literal, TextIO

from dtrainer.metrics.rows import ROW_LABELS, Row
from dtrainer.storage import Storage
from dtrainer.storage.names import CSV

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_LINE_END = "\r\n"
_CHUNK_CHARACTERS = 2**20
_FREE_REWRITE_S = 0.25
_REWRITE_FRACTION = 0.02
"""Beyond `_FREE_REWRITE_S`, rewrites may take this fraction of the launch's time."""


class CsvFile:
    """Appends rows to the file, and rewrites it when that is not enough, as when a row has a new column.

    A rewrite takes time in proportion to the whole file. If there are many, some are put off, and the file lags behind.

    Args:
        storage: The run folder.
        all_rows: Returns the rows of `metrics.jsonl`.
        set_aside: Renames the file, when somebody else has changed it.
    """

    def __init__(self, storage: Storage, all_rows: Callable[[], Iterable[Row]], set_aside: Callable[[], None]) -> None:
        self._storage, self._all_rows, self._set_aside = storage, all_rows, set_aside
        self._columns = _positions(ROW_LABELS)
        self._earlier_columns: set[str] = set()
        self._size: int | None = None
        """The file's length as it was last left, or None if the file lacks some rows."""
        self._start_s, self._rewrite_s = time.monotonic(), 0.0

    def allow_columns(self, names: Iterable[str]) -> None:
        """Note the columns of a row that has been removed, which the file may still have."""
        self._earlier_columns.update(names)

    def add_columns(self, row: Row) -> None:
        if not row.keys() <= self._columns.keys():
            for name in row:
                self._columns.setdefault(name, len(self._columns))
            self._size = None

    def append(self, rows: list[Row], may_lag: bool) -> None:
        """Add rows that `metrics.jsonl` already has. If this raises, a later call repairs the file."""
        for row in rows:
            self.add_columns(row)
        size, self._size = self._size, None
        if size is not None and size == self._storage.size(CSV):
            data = "".join(_row_line(row, self._columns, len(self._columns)) for row in rows).encode()
            self._storage.append(CSV, data)
            self._size = size + len(data)
            return
        start_s = time.monotonic()
        if not may_lag or self._rewrite_s <= _FREE_REWRITE_S + _REWRITE_FRACTION * (start_s - self._start_s):
            if not self.check():
                self.rewrite()
            self._rewrite_s += time.monotonic() - start_s

    def check(self) -> bool:
        """Rename the file if somebody else has changed it. Return whether it is there and has all rows and columns."""
        state = self._compare() if self._storage.exists(CSV) else "incomplete"
        if state == "changed":
            self._set_aside()
        self._size = self._storage.size(CSV) if state == "complete" else None
        return state == "complete"

    def rewrite(self) -> None:
        """Call `check` first, while `metrics.jsonl` still has the rows from which the file was made."""
        self._size = None
        with self._storage.write_text(CSV) as file:
            file.write(_line(map(_heading, self._columns)))
            file.writelines(_row_line(row, self._columns, len(self._columns)) for row in self._all_rows())
        self._size = self._storage.size(CSV)

    def _compare(self) -> Literal["complete", "incomplete", "changed"]:
        with _open(self._storage) as file:
            header = _read_header(file)
            by_heading = _positions(header)
            names = (*self._columns, *self._earlier_columns)
            positions = {name: by_heading[_heading(name)] for name in names if _heading(name) in by_heading}
            if not header or len(set(positions.values())) != len(by_heading):
                return "changed"
            for row in self._all_rows():
                expected = _row_line(row, positions, len(header))
                found = file.read(len(expected))
                if found != expected:
                    # A launch that was killed may have left out the last rows, or a part of one.
                    return "incomplete" if expected.startswith(found) else "changed"
            if file.read(1):
                return "changed"
        return "complete" if positions == self._columns else "incomplete"


def ends_with(storage: Storage, row: Row) -> bool:
    """Return whether this is the file's last row. Only the file's two ends are read."""
    if not storage.exists(CSV):
        return False
    with _open(storage) as file:
        header = _read_header(file)
    if not header or not set(map(_heading, row)) <= set(header):
        return False
    expected = b"\n" + _line_under(header, row).encode()
    return storage.read_end(CSV, len(expected)) == expected


def extend(storage: Storage, row: Row) -> None:
    """Add a row to a file for which `ends_with` holds, without parsing its rows. New columns are empty in those."""
    with _open(storage) as old:
        header = _read_header(old)
        known = set(header)
        new_headings = [heading for heading in map(_heading, row) if heading not in known]
        line = _line_under(header + new_headings, row).encode()
        if not new_headings:
            storage.append(CSV, line)
            return
        longer_end = "," * len(new_headings) + _LINE_END
        with storage.write(CSV) as file:
            file.write(_line(header + new_headings).encode(errors="surrogateescape"))
            while lines := old.read(_CHUNK_CHARACTERS) + old.readline():
                file.write(lines.replace(_LINE_END, longer_end).encode(errors="surrogateescape"))
            file.write(line)


def _open(storage: Storage) -> TextIO:
    """Open the file so that reading changes no line end and loses no byte."""
    return io.TextIOWrapper(storage.read(CSV), encoding="utf-8", errors="surrogateescape", newline="")


def _read_header(file: TextIO) -> list[str]:
    """Return the headings, or none if the file does not begin as the trainer's does."""
    try:
        header = next(csv.reader(file), [])
    except csv.Error:
        return []
    return header if tuple(header[: len(ROW_LABELS)]) == ROW_LABELS else []


def _positions(names: Iterable[str]) -> dict[str, int]:
    return {name: position for position, name in enumerate(names)}


def _line_under(header: list[str], row: Row) -> str:
    by_heading = {_heading(name): value for name, value in row.items()}
    return _row_line(by_heading, _positions(header), len(header))


def _row_line(row: Row, positions: dict[str, int], width: int) -> str:
    """Return the row as a line with `width` cells. A value whose name has no position is left out."""
    cells: list[Any] = [""] * width
    for name, value in row.items():
        if name in positions:
            cells[positions[name]] = "nan" if value is None else value
    return _line(cells)


def _line(cells: Iterable[Any]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator=_LINE_END).writerow(cells)
    return text.getvalue()


def _heading(name: str) -> str:
    """The quote keeps a spreadsheet from running a name as a formula."""
    return f"'{name}" if name.lstrip(" ").startswith(_FORMULA_STARTS) else name
