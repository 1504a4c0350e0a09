"""Files whose size and CRC32 are recorded when they are written, and verified before they are used."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO

from dtrainer.checkpoint.format import DamagedError, FileRecord
from dtrainer.checkpoint.retrying_file import RetryingFile
from dtrainer.storage import Storage

_WRITE_CHUNK_BYTES = 2**24
_READ_CHUNK_BYTES = 2**20


class ChecksumWriter:
    """Writes to `file`, and keeps the size and the CRC32 of what it has written."""

    def __init__(self, file: BinaryIO, heartbeat: Callable[[], None]) -> None:
        self._file, self._heartbeat, self.flush = file, heartbeat, file.flush
        self._size_bytes = self._crc32 = 0

    def write(self, data: Any) -> int:
        view = memoryview(data)
        for start in range(0, len(view), _WRITE_CHUNK_BYTES):
            chunk = view[start : start + _WRITE_CHUNK_BYTES]
            self._file.write(chunk)
            self._crc32 = zlib.crc32(chunk, self._crc32)
            self._heartbeat()
        self._size_bytes += len(view)
        return len(view)

    def record(self, name: str) -> FileRecord:
        return FileRecord(name, self._size_bytes, self._crc32)


def check_sizes(storage: Storage, folder: str, records: Sequence[FileRecord], heartbeat: Callable[[], None]) -> None:
    """Raise `MissingCheckpointError` if a file does not exist, and `DamagedError` if it has another size."""
    for record in records:
        with RetryingFile(storage, f"{folder}/{record.name}", heartbeat) as file:
            if file.size_bytes != record.size_bytes:
                raise DamagedError(
                    f"{file.location} is damaged (it has {file.size_bytes} bytes; expected {record.size_bytes})."
                )


def verify_files(storage: Storage, folder: str, records: Sequence[FileRecord], heartbeat: Callable[[], None]) -> None:
    """Read each file, and raise `DamagedError` if it does not match its checksum."""
    for record in records:
        with RetryingFile(storage, f"{folder}/{record.name}", heartbeat) as file:
            file.expect([range(file.size_bytes)])
            crc32 = 0
            while chunk := file.read(_READ_CHUNK_BYTES):
                crc32 = zlib.crc32(chunk, crc32)
            if crc32 != record.crc32:
                raise DamagedError(f"{file.location} is damaged (it does not match its checksum).")
