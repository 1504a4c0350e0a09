"""Ordinary objects, whose keys are their names. Each says who wrote it, and only that writer replaces it."""

from __future__ import annotations

import itertools
import posixpath
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from dtrainer.storage.s3.bucket import Bucket, ConditionError, Head, UploadConflictError
from dtrainer.storage.s3.transfers import uploading

ANY_LAUNCH = "dtrainer"
"""The writer of the files that each launch may write again, such as images and the report."""
_WRITER = "written-by"
_UPLOAD_ATTEMPTS = 3


def writer_of(head: Head) -> str | None:
    return next((value for key, value in head.metadata.items() if key.lower() == _WRITER), None)


def replace(
    bucket: Bucket, name: str, writer: str, file: BinaryIO, size: int, check_owner: Callable[[], None] = lambda: None
) -> int:
    """Upload the file's first `size` bytes, and return their CRC-32. Another writer's object is renamed first."""
    for _ in range(_UPLOAD_ATTEMPTS - 1):
        with suppress(UploadConflictError):
            return _replace(bucket, name, writer, file, size, check_owner)
    return _replace(bucket, name, writer, file, size, check_owner)


def _replace(bucket: Bucket, name: str, writer: str, file: BinaryIO, size: int, check_owner: Callable[[], None]) -> int:
    """Try once to upload the file. An object of that name that another writer made is renamed, and kept.

    The upload succeeds only if the object is still as it was before `check_owner`. So if this job freezes and another
    takes over the run, the upload fails instead of replacing that job's file.
    """
    head = bucket.head(name)
    check_owner()
    if head is not None and writer_of(head) != writer:
        stem, suffix = posixpath.splitext(name)
        new_names = (f"{stem}.old-{number}{suffix}" for number in itertools.count(1))
        rename(bucket, name, head, next(each for each in new_names if bucket.head(each) is None))
        head = None
    condition = {"IfMatch": head.etag} if head else {"IfNoneMatch": "*"}
    file.seek(0)
    try:
        with uploading(bucket, name, condition, {_WRITER: writer}) as upload:
            crc32 = upload.copy_from(file, size)
    except ConditionError:
        check_owner()  # Or else an answer was lost, and the object is that of an earlier try.
        if (head := bucket.head(name)) is None or (head.size, writer_of(head)) != (upload.size, writer):
            raise
    return crc32


def rename(bucket: Bucket, name: str, head: Head, new_name: str) -> None:
    bucket.move(name, new_name, head.etag)
    warnings.warn(f"Renamed {bucket.url / name} to {new_name}, because this launch did not write it.", stacklevel=1)
