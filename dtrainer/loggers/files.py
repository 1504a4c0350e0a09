"""`metrics.jsonl`, and `metrics.csv`, which is always made from it."""

from __future__ import annotations

import csv
import json
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from dtrainer.disk import replacing_text
from dtrainer.metrics.recorder import ROW_LABELS

Row = Mapping[str, Any]
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


class MetricsFiles:
    def __init__(self, run_dir: Path, beat: Callable[[], None]) -> None:
        self.jsonl, self._csv, self._beat = run_dir / "metrics.jsonl", run_dir / "metrics.csv", beat
        self._columns = dict.fromkeys(ROW_LABELS)
        self._unwritten: list[Row] = []
        self._csv_is_stale = True

    def rows(self) -> Iterator[Row]:
        return (row for _, row in self._lines() if row is not None)

    def cut(self, keep: Callable[[Row], bool]) -> None:
        """Drop the rows that `keep` refuses and any torn line, and get ready to append."""
        is_clean = True
        for line, row in self._lines():
            if row is not None and keep(row):
                self._columns.update(dict.fromkeys(row))
            is_clean = is_clean and row is not None and keep(row) and line.endswith("\n")
        if not is_clean:
            with replacing_text(self.jsonl) as file:
                file.writelines(line.strip() + "\n" for line, row in self._lines() if row and keep(row))
        if self.jsonl.exists():
            self._rewrite_csv()

    def append(self, row: Row) -> None:
        """A row that the disk refuses waits in memory, and is written with a later one."""
        was_failing = bool(self._unwritten)
        self._unwritten.append({name: _strict(value) for name, value in row.items()})
        try:
            self.flush()
        except OSError as error:
            if not was_failing:
                warnings.warn(f"Cannot write the metrics files: {error}. The rows will be written later.", stacklevel=2)

    def flush(self) -> None:
        if rows := self._unwritten:
            _append_whole(self.jsonl, "".join(json.dumps(row, allow_nan=False) + "\n" for row in rows).encode())
            self._unwritten = []
        was_stale, self._csv_is_stale, known = self._csv_is_stale, True, len(self._columns)
        for row in rows:
            self._columns.update(dict.fromkeys(row))
        if was_stale or len(self._columns) > known:
            self._rewrite_csv()
        else:
            with self._csv.open("a", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows(map(self._cells, rows))
        self._csv_is_stale = False

    def _rewrite_csv(self) -> None:
        with replacing_text(self._csv) as file:
            writer = csv.writer(file)
            # A spreadsheet would run such a name as a formula.
            writer.writerow(
                f"'{name}" if name.lstrip(" ").startswith(_FORMULA_STARTS) else name for name in self._columns
            )
            writer.writerows(map(self._cells, self.rows()))
        self._csv_is_stale = False

    def _cells(self, row: Row) -> list[Any]:
        return ["nan" if value is None else value for value in (row.get(name, "") for name in self._columns)]

    def _lines(self) -> Iterator[tuple[str, Row | None]]:
        if not self.jsonl.exists():
            return
        with self.jsonl.open(encoding="utf-8-sig", errors="replace") as file:
            for line in file:
                self._beat()
                yield line, _parse(line)


def _parse(line: str) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) and "phase" in row else None


def _strict(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _append_whole(path: Path, data: bytes) -> None:
    with path.open("ab", buffering=0) as file:
        length = file.tell()
        try:
            while data:
                data = data[file.write(data) :]
        except OSError:
            file.truncate(length)
            raise
