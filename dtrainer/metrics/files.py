"""The files of rows in the run folder. `metrics.jsonl` is the record, and `metrics.csv` is derived from it."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import shutil
import warnings
import zlib
from collections.abc import Callable, Iterator

from dtrainer.errors import FolderTakenError
from dtrainer.metrics import csv_file, media_files
from dtrainer.metrics.rows import Row
from dtrainer.storage import Storage
from dtrainer.storage.names import CSV, METRICS, REMOVED_METRICS

_END_BYTES = 2**20
"""How much of `metrics.jsonl` an evaluation reads to add its row."""


class MetricsFiles:
    """Reads and appends rows, on rank 0. Until `open` has succeeded, `append` drops its rows.

    It keeps a compressed copy of `metrics.jsonl`, and writes the file again from that if it is deleted during the run.
    """

    def __init__(self, storage: Storage, heartbeat: Callable[[], None]) -> None:
        self._storage, self._heartbeat = storage, heartbeat
        self._csv = csv_file.CsvFile(
            storage,
            all_rows=functools.partial(_read_rows, storage, heartbeat),
            set_aside=lambda: warnings.warn(_set_aside(storage, CSV), stacklevel=2),
        )
        self._copy = _CompressedBytes()
        self._unwritten: list[Row] = []
        self.is_open = False

    def rows(self) -> Iterator[Row]:
        return _read_rows(self._storage, self._heartbeat)

    def open(self, keep: Callable[[Row], bool]) -> list[str]:
        """Take out damaged lines and the rows for which `keep` is false, and bring the CSV file up to date.

        Logged texts and images go with their rows.

        Returns:
            Notices of what was moved where. Nothing is deleted.
        """
        notices, removed = [], []
        if self._storage.size(METRICS) and next(self.rows(), None) is None:
            notices.append(_set_aside(self._storage, METRICS))
        if self._storage.exists(CSV) and not self._storage.exists(METRICS):
            notices.append(_set_aside(self._storage, CSV))
        for line, row in _read_lines(self._storage, self._heartbeat):
            if row is not None and keep(row):
                self._csv.add_columns(row)
                self._copy.add(line)
            elif line.strip():
                self._csv.allow_columns(row or ())
                removed.append(line)
        is_csv_complete = self._csv.check()
        if removed:
            notices.append(self._add_to_removed(removed))
        if self._storage.exists(METRICS):
            if self._storage.size(METRICS) != self._copy.size:
                self._write_from_copy()
            if removed or not is_csv_complete:
                self._csv.rewrite()
        if moved := media_files.remove(self._storage, keep):
            location = self._storage.location(media_files.REMOVED_FOLDER)
            notices.append(f"Moved {moved:,} of the logged texts and images to {location}, with their rows.")
        self.is_open = True
        return notices

    def add_one(self, row: Row) -> list[str]:
        """Add a row in place of `open`, `append` and `close`. Return notices, or raise `OSError` if it is not added.

        Of a long file, only the end is parsed. If the CSV file lags behind that, the next `open` brings it up to date.
        """
        size = self._storage.size(METRICS) or 0
        end = self._storage.read_end(METRICS, _END_BYTES) if size > _END_BYTES else b""
        whole_lines, _, unfinished = end.rpartition(b"\n")
        row = _for_json(row)
        last_row = _parse(whole_lines.rpartition(b"\n")[2])
        if last_row is None:
            notices = self.open(keep=lambda row: True)
            self._unwritten.append(row)
            try:
                self.flush(csv_may_lag=False)
            except OSError:
                if self._unwritten:
                    raise
            return notices

        notices = []
        if unfinished_row := _parse(unfinished):  # It lacks only its line end.
            last_row = unfinished_row
            self._storage.append(METRICS, b"\n")
        elif unfinished:
            notices.append(self._add_to_removed([unfinished + b"\n"]))
            self._cut_to(size - len(unfinished))
        self._storage.append(METRICS, _as_line(row))
        with contextlib.suppress(OSError):  # The row is recorded, and the CSV file lags behind.
            if csv_file.ends_with(self._storage, last_row):
                csv_file.extend(self._storage, row)
        return notices

    def append(self, row: Row) -> None:
        """Write a row. If that fails, as on a full disk, the row stays in memory and is written with a later one."""
        if not self.is_open:
            return
        was_failing = bool(self._unwritten)
        self._unwritten.append(_for_json(row))
        try:
            self.flush()
        except OSError as error:
            if not was_failing and not isinstance(error, FolderTakenError):
                warnings.warn(f"Cannot write the metrics files: {error}. The rows stay in memory.", stacklevel=2)

    def flush(self, csv_may_lag: bool = True) -> None:
        """Write the rows that are still in memory, or raise `OSError`."""
        if not self._unwritten and not self._copy.size:
            return
        size = self._storage.size(METRICS)
        if size != self._copy.size:
            if size:  # Somebody else has changed or replaced it.
                warnings.warn(_set_aside(self._storage, METRICS), stacklevel=2)
            self._write_from_copy()
        rows = self._unwritten
        data = b"".join(map(_as_line, rows))
        self._storage.append(METRICS, data)
        self._copy.add(data)
        self._unwritten = []
        self._csv.append(rows, csv_may_lag)

    def sync(self) -> None:
        """Make the flushed rows durable. Another thread may call this."""
        if self._copy.size:
            self._storage.sync(METRICS)

    def close(self) -> None:
        """Write what is still to be written, or warn of the rows that are lost."""
        if not self.is_open:
            return
        try:
            self.flush(csv_may_lag=False)
        except OSError as error:
            if self._unwritten and not isinstance(error, FolderTakenError):
                location = self._storage.location(METRICS)
                warnings.warn(
                    f"No row from step {self._unwritten[0]['step']} on is in {location}: {error}.", stacklevel=2
                )

    def delete_partial_files(self) -> None:
        self._storage.delete_partial_files("", is_ours=lambda name: name in (METRICS, REMOVED_METRICS, CSV))

    def _cut_to(self, size: int) -> None:
        with self._storage.read(METRICS) as old, self._storage.write(METRICS) as file:
            for start in range(0, size, _END_BYTES):
                file.write(old.read(min(_END_BYTES, size - start)))

    def _write_from_copy(self) -> None:
        with self._storage.write(METRICS) as file:
            file.writelines(self._copy.pieces())

    def _add_to_removed(self, lines: list[bytes]) -> str:
        """Return the notice."""
        with self._storage.write(REMOVED_METRICS) as file:
            if self._storage.exists(REMOVED_METRICS):
                with self._storage.read(REMOVED_METRICS) as earlier:
                    shutil.copyfileobj(earlier, file)
            file.writelines(lines)
        count = "1 line" if len(lines) == 1 else f"{len(lines):,} lines"
        return (
            f"Moved {count} of {METRICS} to {self._storage.location(REMOVED_METRICS)}, "
            "because no checkpoint continues from there."
        )


class _CompressedBytes:
    """Bytes that are only added to, and take about a third of their size in memory."""

    def __init__(self) -> None:
        self.size = 0
        self._compressor, self._pieces = zlib.compressobj(level=1), list[bytes]()

    def add(self, data: bytes) -> None:
        self.size += len(data)
        if piece := self._compressor.compress(data):
            self._pieces.append(piece)

    def pieces(self) -> Iterator[bytes]:
        return map(zlib.decompressobj().decompress, [*self._pieces, self._compressor.copy().flush()])


def _set_aside(storage: Storage, name: str) -> str:
    new_name = storage.set_aside(name, f".old.{name.rpartition('.')[2]}")
    return f"Renamed {storage.location(name)} to {new_name}, because it is not what this run would write."


def _read_rows(storage: Storage, heartbeat: Callable[[], None]) -> Iterator[Row]:
    return (row for _, row in _read_lines(storage, heartbeat) if row is not None)


def _read_lines(storage: Storage, heartbeat: Callable[[], None]) -> Iterator[tuple[bytes, Row | None]]:
    """Yield each line of `metrics.jsonl`, with a line end, and its row, which is None if the line is damaged."""
    if not storage.exists(METRICS):
        return
    with storage.read(METRICS) as file:
        for line in file:
            heartbeat()
            yield line if line.endswith(b"\n") else line + b"\n", _parse(line)


def _parse(line: bytes) -> Row | None:
    try:
        row = json.loads(line.decode("utf-8-sig"))
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) and "phase" in row else None


def _as_line(row: Row) -> bytes:
    return json.dumps(row, allow_nan=False).encode() + b"\n"


def _for_json(row: Row) -> Row:
    """JSON has no NaN or infinity, so they are stored as null."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in row.items()
    }
