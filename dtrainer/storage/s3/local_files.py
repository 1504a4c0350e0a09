"""The local folder of a run in a bucket, whose files are uploaded as ordinary objects with the same names."""

from __future__ import annotations

import atexit
import functools
import itertools
import os
import secrets
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from dtrainer.errors import listing
from dtrainer.storage.names import CHECKSUM_FILE
from dtrainer.storage.s3 import objects
from dtrainer.storage.s3.bucket import Bucket
from dtrainer.storage.s3.index import is_indexed
from dtrainer.storage.s3.transfers import crc32_of
from dtrainer.storage.url import Url

_STAY_LOCAL = ("mlflow", "wandb")
"""These libraries' folders are databases, and caches of what they have sent to their servers."""
_MIN_GROWTH = 1.05
"""A file that grows is uploaded whole each time. Waiting for this much growth keeps the bytes in proportion."""


@functools.cache
def local_files_of(url: Url) -> LocalFiles:
    return LocalFiles(url)


class LocalFiles:
    """A process has one for each URL. The folder is deleted at the exit, unless it has what the bucket lacks.

    Attributes:
        must_stay: A private folder has something that the bucket lacks.
        repeatable: The names of the files that replace an earlier launch's. For any other, that one is renamed.
    """

    def __init__(self, url: Url) -> None:
        self._url, self._root = url, Path(tempfile.mkdtemp(prefix="dtrainer-"))
        self.folder = self._root / url.name
        self.folder.mkdir()
        self.must_stay = False
        self.repeatable: set[str] = set()
        self._writer = f"dtrainer {secrets.token_hex(8)}"
        self._uploaded: dict[str, tuple[int, int]] = {}
        """The size and the modification time that each file had."""
        self._crc32s: dict[str, int] = {}
        self._lock = threading.Lock()
        atexit.register(self._remove, os.getpid())

    def new_private_folder(self, purpose: str) -> Path:
        """Return an empty folder beside `folder`, which is not uploaded."""
        return Path(tempfile.mkdtemp(prefix=f"{purpose}-", dir=self._root))

    def changed(self) -> list[str]:
        """Return the names of the files that differ from what has been uploaded."""
        names = []
        for path in sorted(self.folder.rglob("*")):
            name = path.relative_to(self.folder).as_posix()
            is_unfinished = any(part.startswith(".") and part.endswith(".partial") for part in name.split("/"))
            with suppress(FileNotFoundError):
                if path.is_file() and not is_unfinished and self._uploaded.get(name) != _version(path.stat()):
                    names.append(name)
        return names

    def upload(self, bucket: Bucket, check_owner: Callable[[], None] = lambda: None, is_last: bool = True) -> None:
        """Upload the files that have changed.

        Args:
            bucket: The run folder.
            check_owner: Raises an error if another job has the folder now.
            is_last: Do not wait for a growing file to grow further.
        """
        with holding(self._lock, bucket.heartbeat):
            names = list(filter(_can_upload, self.changed()))
            marks = [name for name in names if name.endswith(f"/{CHECKSUM_FILE}")]
            for mark in marks:
                self._make_room_for_folder(bucket, mark.rpartition("/")[0], check_owner)
            for name in sorted(names, key=lambda name: name in marks):
                with suppress(FileNotFoundError), (self.folder / name).open("rb") as file:
                    status = os.fstat(file.fileno())
                    if not is_last and self._has_only_grown_a_little(name, file, status.st_size):
                        continue
                    writer = objects.ANY_LAUNCH if name in self.repeatable else self._writer
                    crc32 = objects.replace(bucket, name, writer, file, status.st_size, check_owner)
                    self._uploaded[name], self._crc32s[name] = _version(status), crc32

    def _has_only_grown_a_little(self, name: str, file: BinaryIO, size: int) -> bool:
        old_size, _ = self._uploaded.get(name, (0, 0))
        return old_size < size < _MIN_GROWTH * old_size and crc32_of(file, old_size) == self._crc32s[name]

    def _make_room_for_folder(self, bucket: Bucket, folder: str, check_owner: Callable[[], None]) -> None:
        """Delete the files of an earlier launch, and move the user's to another folder."""
        paths = (self.folder / folder).rglob("*")
        own = {path.relative_to(self.folder).as_posix() for path in paths if path.is_file()}
        self.repeatable |= own
        old_folders = (f"{folder}.old-{number}" for number in itertools.count(1))
        old_folder = next(each for each in old_folders if not bucket.list(each))
        for name in bucket.list(folder, is_deep=True):
            key = f"{folder}/{name}"
            if (key in own and key in self._uploaded and name != CHECKSUM_FILE) or not (head := bucket.head(key)):
                continue
            check_owner()
            if objects.writer_of(head) == objects.ANY_LAUNCH:
                bucket.delete(key, IfMatch=head.etag)
            else:
                objects.rename(bucket, key, head, f"{old_folder}/{name}")

    def _remove(self, owners_pid: int) -> None:
        if os.getpid() != owners_pid:
            return
        if names := self.changed():
            print(f"{self.folder} is kept, since {self._url} lacks its {listing(names, 3)}.", file=sys.stderr)
        elif not self.must_stay:
            shutil.rmtree(self._root, ignore_errors=True)


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _can_upload(name: str) -> bool:
    """A key must be valid text, and must not hide one of the trainer's own files."""
    is_text = name.encode(errors="replace").decode() == name
    return is_text and not is_indexed(name) and name.partition("/")[0] not in _STAY_LOCAL


@contextmanager
def holding(lock: threading.Lock, heartbeat: Callable[[], None]) -> Iterator[None]:
    """For a lock whose holder may be waiting for the store, which takes a bounded time."""
    while not lock.acquire(timeout=0.25):
        heartbeat()
    try:
        yield
    finally:
        lock.release()
