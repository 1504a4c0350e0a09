"""`torch.save` through a `Storage`, with checksums and with heartbeats for the watchdog."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, BinaryIO

import torch
from torch.utils.serialization import config

from dtrainer.storage import Storage

_CHUNK_BYTES = 2**24


def save(contents: Any, storage: Storage, name: str, heartbeat: Callable[[], None]) -> None:
    with storage.write(name) as file:
        save_to(file, contents, heartbeat)


def save_to(file: Any, contents: Any, heartbeat: Callable[[], None]) -> None:
    """`file` needs only `write` and `flush`."""
    with config.patch({"save.compute_crc32": True}):  # type: ignore[attr-defined]
        writer = _ChunkWriter(file, heartbeat)
        try:
            torch.save(contents, writer)  # type: ignore[arg-type]
        except RuntimeError as error:
            # torch replaces an OSError, such as that of a full disk, with a less helpful error of its own.
            raise writer.error or error from None


class _ChunkWriter:
    """A file for `torch.save` that sends a heartbeat after each chunk, and remembers the first error."""

    def __init__(self, file: BinaryIO, heartbeat: Callable[[], None]) -> None:
        self._file, self._heartbeat, self.flush = file, heartbeat, file.flush
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        view = memoryview(data)
        try:
            for start in range(0, len(view), _CHUNK_BYTES):
                self._file.write(view[start : start + _CHUNK_BYTES])
                self._heartbeat()
        except OSError as error:
            self.error = self.error or error
            raise
        return len(view)
