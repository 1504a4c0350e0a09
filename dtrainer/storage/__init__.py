"""The run folder. Checkpoints and metrics are written, listed and deleted through a `Storage`.

`local.py` has the one for a file system, where `ownership.py` keeps two jobs from writing to one folder. `s3/` has the
one for a bucket.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from dtrainer.storage.base import Claim, Storage
from dtrainer.storage.local import LocalStorage
from dtrainer.storage.ownership import Ownership
from dtrainer.storage.s3 import BucketStorage, uploading_output
from dtrainer.storage.url import Location, Url, local_path, parse_location

__all__ = [
    "Location",
    "Storage",
    "Url",
    "is_folder",
    "local_path",
    "make_claim",
    "open_file",
    "open_storage",
    "output_at",
    "parse_location",
]


def open_storage(folder: str | os.PathLike[str], heartbeat: Callable[[], None] = lambda: None) -> Storage:
    """Return the storage for a folder that the user named. Nothing is created or read yet."""
    location = parse_location(folder)
    storage = BucketStorage(location) if isinstance(location, Url) else LocalStorage(location)
    storage.heartbeat = heartbeat
    return storage


def open_file(path: str | os.PathLike[str], heartbeat: Callable[[], None] = lambda: None) -> tuple[Storage, str]:
    """Return the storage that holds a file that the user named, and the file's name in it."""
    location = parse_location(path)
    return open_storage(location.parent, heartbeat), location.name


def is_folder(location: Location) -> bool:
    return open_storage(location).is_folder("") if isinstance(location, Url) else location.is_dir()


def output_at(location: Location, command: str) -> AbstractContextManager[Path]:
    """Give the local path to which a command writes its file or folder, and any others beside that.

    For a URL they are uploaded when the `with` block ends. They replace only an earlier output of that command.
    """
    return uploading_output(location, command) if isinstance(location, Url) else nullcontext(location)


def make_claim(storage: Storage) -> Claim:
    """Return the object through which a job becomes the folder's owner."""
    if isinstance(storage, BucketStorage):
        return storage.lease
    assert isinstance(storage, LocalStorage)
    return Ownership(storage)
