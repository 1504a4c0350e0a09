"""`metrics.csv`, which has the rows of `metrics.jsonl` for a spreadsheet."""

from __future__ import annotations

import contextlib
import csv
import io
import re
import time
from collections.abc import Callable, Iterable
from typing import Any

from dtrainer.metrics.rows import ROW_LABELS, Row
from dtrainer.storage import Storage
from dtrainer.storage.names import CSV

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_FREE_REWRITE_S = 0.25
_REWRITE_FRACTION = 0.02
"""Beyond `_FREE_REWRITE_S`, rewrites may take this fraction of the launch's time."""


class CsvFile:
    """Appends rows to the file, and rewrites it when that is not enough, as when a row has a new column.

    A rewrite takes time in proportion to the whole file. If there are many, some are put off, and the file lags behind.

    Args:
        storage: The run folder.
        all_rows: Returns the rows of `metrics.jsonl`.
        set_aside: Renames the file, when it has columns that somebody else added.
    """

    def __init__(self, storage: Storage, all_rows: Callable[[], Iterable[Row]], set_aside: Callable[[], None]) -> None:
        self._storage, self._all_rows, self._set_aside = storage, all_rows, set_aside
        self._columns = dict.fromkeys(ROW_LABELS)
        self._earlier_columns: set[str] = set()
        self._size: int | None = None
        """The file's length as it was last left, or None if the file lacks some rows."""
        self._start_s, self._rewrite_s = time.monotonic(), 0.0

    def allow_columns(self, names: Iterable[str]) -> None:
        """Note the columns of a row that has been removed, which the file may still have."""
        self._earlier_columns.update(names)

    def add_columns(self, row: Row) -> None:
        if not row.keys() <= self._columns.keys():
            self._columns.update(dict.fromkeys(row))
            self._size = None

    def append(self, rows: list[Row], may_lag: bool) -> None:
        """Add rows that `metrics.jsonl` already has. If this raises, a later call repairs the file."""
        for row in rows:
            self.add_columns(row)
        size, self._size = self._size, None
        if size is not None and size == self._storage.size(CSV):
            csv.writer(lines := io.StringIO()).writerows(map(self._cells, rows))
            self._storage.append(CSV, data := lines.getvalue().encode())
            self._size = size + len(data)
            return
        start_s = time.monotonic()
        if not may_lag or self._rewrite_s <= _FREE_REWRITE_S + _REWRITE_FRACTION * (start_s - self._start_s):
            self.rewrite()
            self._rewrite_s += time.monotonic() - start_s

    def rewrite(self) -> None:
        if self._storage.exists(CSV) and not self._has_our_header():
            self._set_aside()
        with self._storage.write_text(CSV) as file:
            writer = csv.writer(file)
            writer.writerow(map(_heading, self._columns))
            writer.writerows(map(self._cells, self._all_rows()))
        self._size = self._storage.size(CSV)

    def _has_our_header(self) -> bool:
        # Reading turns each line end in a name into a newline.
        ours = {re.sub(r"\r\n?", "\n", _heading(name)) for name in (*self._columns, *self._earlier_columns)}
        with self._storage.read_text(CSV) as file, contextlib.suppress(csv.Error):
            header = next(csv.reader(file), [])
            return tuple(header[: len(ROW_LABELS)]) == tuple(ROW_LABELS) and ours.issuperset(header)
        return False

    def _cells(self, row: Row) -> list[Any]:
        return ["nan" if value is None else value for value in (row.get(name, "") for name in self._columns)]


def _heading(name: str) -> str:
    """The quote keeps a spreadsheet from running a name as a formula."""
    return f"'{name}" if name.lstrip(" ").startswith(_FORMULA_STARTS) else name
