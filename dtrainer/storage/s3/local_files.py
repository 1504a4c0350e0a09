"""The local folder of a run in a bucket, whose files are uploaded as ordinary objects with the same names."""

from __future__ import annotations

import atexit
import functools
import itertools
import os
import posixpath
import shutil
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dtrainer.storage.s3.bucket import Bucket, ConditionError
from dtrainer.storage.s3.index import is_indexed
from dtrainer.storage.s3.transfers import uploading
from dtrainer.storage.url import Url

_OURS = {"written-by": "dtrainer"}
_STAY_LOCAL = ("mlflow", "wandb")
"""These libraries' folders are databases, and caches of what they have sent to their servers."""
_MIN_GROWTH = 1.05
"""A file that grows is uploaded whole each time. Waiting for this much growth keeps the bytes in proportion."""


@functools.cache
def local_files_of(url: Url) -> LocalFiles:
    return LocalFiles(url)


class LocalFiles:
    """A process has one for each URL. The folder is temporary, and is deleted at the exit unless `must_stay` is set."""

    def __init__(self, url: Url) -> None:
        self._root = Path(tempfile.mkdtemp(prefix="dtrainer-"))
        self.folder = self._root / url.name
        self.folder.mkdir()
        self.must_stay = False
        self._uploaded: dict[str, tuple[int, int]] = {}
        """The size and the modification time that each file had."""
        self._lock = threading.Lock()
        atexit.register(self._remove, os.getpid())

    def new_private_folder(self, purpose: str) -> Path:
        """Return an empty folder beside `folder`, which is not uploaded."""
        return Path(tempfile.mkdtemp(prefix=f"{purpose}-", dir=self._root))

    def upload(self, bucket: Bucket, check_owner: Callable[[], None] = lambda: None, is_last: bool = True) -> None:
        """Upload the files that have changed.

        Args:
            bucket: The run folder.
            check_owner: Raises an error if another job has the folder now.
            is_last: Do not wait for a growing file to grow further.
        """
        with holding(self._lock, bucket.heartbeat):
            for name in self._names():
                with suppress(FileNotFoundError), (self.folder / name).open("rb") as file:
                    status, (size, time_ns) = os.fstat(file.fileno()), self._uploaded.get(name, (0, 0))
                    is_growing = not is_last and size < status.st_size < _MIN_GROWTH * size
                    if (status.st_size, status.st_mtime_ns) == (size, time_ns) or is_growing:
                        continue
                    # The owner is checked after the look at the object. So if this job freezes and another takes over,
                    # the upload fails where it would replace that job's file.
                    condition = _make_room(bucket, name, check_owner)
                    try:
                        with uploading(bucket, name, condition, _OURS) as upload:
                            upload.copy_from(file, status.st_size)
                    except ConditionError:
                        check_owner()  # Or else an answer was lost, and the object is that of an earlier try.
                        if (head := bucket.head(name)) is None or head.size != status.st_size:
                            raise
                    self._uploaded[name] = status.st_size, status.st_mtime_ns

    def _names(self) -> Iterator[str]:
        for path in sorted(self.folder.rglob("*")):
            parts = path.relative_to(self.folder).parts
            is_unfinished = any(part.endswith(".partial") for part in parts)
            name = "/".join(parts)
            if path.is_file() and not (is_unfinished or parts[0] in _STAY_LOCAL or is_indexed(name)):
                yield name

    def _remove(self, owners_pid: int) -> None:
        if not self.must_stay and os.getpid() == owners_pid:
            shutil.rmtree(self._root, ignore_errors=True)


def _make_room(bucket: Bucket, name: str, check_owner: Callable[[], None]) -> dict[str, str]:
    """Rename an object that dtrainer did not upload. Return the condition that the key is as it is now."""
    head = bucket.head(name)
    check_owner()
    if head is not None and _OURS.items() <= {key.lower(): value for key, value in head.metadata.items()}.items():
        return {"IfMatch": head.etag}
    if head is not None:
        stem, suffix = posixpath.splitext(name)
        names = (f"{stem}.old-{number}{suffix}" for number in itertools.count(1))
        bucket.move(name, new_name := next(each for each in names if bucket.head(each) is None), head.etag)
        warnings.warn(f"Renamed {bucket.url / name} to {new_name}, because dtrainer did not write it.", stacklevel=1)
    return {"IfNoneMatch": "*"}


@contextmanager
def holding(lock: threading.Lock, heartbeat: Callable[[], None]) -> Iterator[None]:
    """For a lock whose holder may be waiting for the store, which takes a bounded time."""
    while not lock.acquire(timeout=0.25):
        heartbeat()
    try:
        yield
    finally:
        lock.release()
