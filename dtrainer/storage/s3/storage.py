"""The `Storage` for a folder in a bucket."""

from __future__ import annotations

import errno
import functools
import io
import os
import posixpath
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

from dtrainer.errors import StoreError
from dtrainer.storage.base import Storage
from dtrainer.storage.local import LocalStorage
from dtrainer.storage.names import CHECKPOINTS, CONFIG, EARLIER
from dtrainer.storage.s3 import index as indexes
from dtrainer.storage.s3 import objects, records
from dtrainer.storage.s3.bucket import Bucket, require_boto3
from dtrainer.storage.s3.contents import without_deleted_checkpoints
from dtrainer.storage.s3.download import Download
from dtrainer.storage.s3.index import Index, Piece, is_indexed, is_record, is_unique_key
from dtrainer.storage.s3.lease import Lease
from dtrainer.storage.s3.local_files import local_files_of
from dtrainer.storage.s3.transfers import uploading
from dtrainer.storage.url import Url

_FRESH_S = 1.0
"""For how long a reader uses an index before it gets that again."""
_READ_ATTEMPTS = 5
_INSIDE_RUN = re.compile(rf"{EARLIER}/\d+|({EARLIER}/\d+/)?{CHECKPOINTS}(/[^/]+)?")


class BucketStorage(Storage):
    """For the folder's owner, only writing or reading a checkpoint and `commit` wait for the store.

    Its other changes to checkpoints and records are made in memory or to a local copy, and go with the next commit.
    Without the lease, it can write only ordinary objects, and the shards that the owner then `confirm`s.
    """

    def __init__(self, url: Url) -> None:
        require_boto3()
        self.address = url
        self._bucket = Bucket(url, lambda: self.heartbeat())
        self.lease = Lease(self._bucket)
        self._seen: tuple[float, Bucket, str, Index] | None = None
        self._listed: dict[str, int | None] = {}

    def __copy__(self) -> BucketStorage:
        return BucketStorage(self._bucket.url)

    @functools.cached_property
    def local_dir(self) -> Path:  # type: ignore[override]
        return local_files_of(self._bucket.url).folder

    def location(self, name: str = "") -> str:
        return self._bucket.url / name

    # Reading

    def exists(self, name: str) -> bool:
        return self.size(name) is not None or self.is_folder(name)

    def is_folder(self, name: str) -> bool:
        return bool(self.list(name))

    def size(self, name: str) -> int | None:
        if copy := self._local_copy(name):
            return copy.stat().st_size
        pieces = self._find(name)[1]
        return None if pieces is None else sum(piece.size for piece in pieces)

    def list(self, folder: str) -> list[str]:
        _, prefix, index = self._view()
        folder_in_run = f"{prefix}{folder}".rstrip("/")
        names = index.entries(folder_in_run)
        if not (self.lease.is_held and is_indexed(folder_in_run)):  # The owner's saves must not wait for this.
            for name in self._bucket.list(folder):
                key = f"{folder_in_run}/{name}".lstrip("/")
                if not (is_indexed(key) or is_unique_key(key) or key in (indexes.KEY, indexes.PIECES)):
                    names.add(name)
        return sorted(names)

    def read(self, name: str) -> BinaryIO:
        if self.lease.is_held and is_record(name) and name in self.lease.index.files:
            return self._copy_of_record(name).open("rb")
        for _ in range(_READ_ATTEMPTS):
            bucket, pieces = self._find(name)
            if pieces is None:
                break
            if len(pieces) == 1 and pieces[0].crc32 is None:
                return cast(
                    BinaryIO, io.BufferedReader(Download(bucket, pieces[0].key, pieces[0].size, self._look_again))
                )
            try:
                records.download(bucket, pieces, file := io.BytesIO())
            except FileNotFoundError:  # A live run has just joined some of its pieces.
                self._look_again()
                continue
            file.seek(0)
            return file
        number = errno.EISDIR if self.is_folder(name) else errno.ENOENT
        raise OSError(number, os.strerror(number), self.location(name))

    def read_ahead(self, file: BinaryIO, spans: Iterable[range]) -> None:
        if isinstance(download := getattr(file, "raw", None), Download):
            download.expect(spans)

    def read_link(self, name: str) -> str | None:
        _, prefix, index = self._view()
        return index.links.get(prefix + name)

    def _find(self, name: str) -> tuple[Bucket, list[Piece] | None]:  # type: ignore[valid-type]
        """Return a file's pieces or None, and the folder that their keys are in."""
        bucket, prefix, index = self._view()
        in_run = prefix + name
        pieces = index.files.get(index.resolve(in_run))
        if self.lease.is_held:
            may_be_plain = not is_indexed(in_run)
        else:  # The user may have put a checkpoint beside the run's, or a config in the place of its own.
            may_be_plain = in_run == CONFIG or (pieces is None and not is_record(in_run))
        if name and may_be_plain and (head := bucket.head(in_run)):
            pieces = [Piece(in_run, head.size)]
        return bucket, pieces

    def _look_again(self) -> None:
        self._seen = None

    def _view(self) -> tuple[Bucket, str, Index]:
        """Return the run folder that has this folder, this folder's path in that, and the run's index."""
        if self.lease.is_held:
            return self._bucket, "", self.lease.index
        if self._seen is None or time.monotonic() - self._seen[0] > _FRESH_S:
            view = self._look()
            self._seen = time.monotonic(), *view
        return self._seen[1:]

    def _look(self) -> tuple[Bucket, str, Index]:
        if found := indexes.read(self._bucket):
            return self._bucket, "", without_deleted_checkpoints(self._bucket, found[0])
        url = root = self._bucket.url
        while root.key:
            root = root.parent
            if _INSIDE_RUN.fullmatch(path := url.removeprefix(f"{root}/")):
                with suppress(StoreError):  # The credentials may be only for this folder.
                    if (found := indexes.read(run := self._bucket.at(root))) and found[0].entries(path):
                        return run, f"{path}/", without_deleted_checkpoints(run, found[0])
        return self._bucket, "", indexes.of_plain_objects(self._bucket)

    # Records

    def _local_copy(self, name: str) -> Path | None:
        return path if self.lease.is_held and is_record(name) and (path := self.lease.copies / name).exists() else None

    def _copy_of_record(self, name: str) -> Path:
        if not self._local_copy(name):
            with LocalStorage(self.lease.copies).write(name) as file:
                records.download(self._bucket, self.lease.index.files[name], file)
        return self.lease.copies / name

    def append(self, name: str, data: bytes) -> None:
        self._copy_of_record(name)
        with self.lease.lock:
            LocalStorage(self.lease.copies).append(name, data)
            # An ordinary object, from a copy of a local run, would stay there without the new rows.
            is_plain = any(piece.key == name for piece in self.lease.index.files[name])
            self.lease.changed[name] = is_plain or self.lease.changed.get(name, False)

    @contextmanager
    def _write_record(self, name: str) -> Iterator[BinaryIO]:
        lease, unfinished = self.lease, self.lease.copies / "unfinished"
        with unfinished.open("wb") as file:
            yield file
        with lease.lock:
            LocalStorage(lease.copies).rename(unfinished.name, name)
            lease.index.files.setdefault(name, [])
            lease.changed[name] = True

    # Writing

    @contextmanager
    def write(self, name: str) -> Iterator[BinaryIO]:
        lease = self.lease
        if not is_indexed(name) and lease.is_held:
            local_files_of(self._bucket.url).repeatable.add(name)
            with LocalStorage(self.local_dir).write(name) as file:
                yield file
        elif not is_indexed(name):
            with tempfile.TemporaryFile() as file:
                yield cast(BinaryIO, file)
                objects.replace(self._bucket, name, objects.ANY_LAUNCH, cast(BinaryIO, file), file.tell())
        elif not lease.is_held:
            with uploading(self._bucket, indexes.shard_key(name)) as upload:
                yield cast(BinaryIO, upload)
        elif is_record(name):
            with self._write_record(name) as file:
                yield file
        else:
            with uploading(self._bucket, key := indexes.new_key(name)) as upload:
                yield cast(BinaryIO, upload)
            lease.commit(added={name: [Piece(key, upload.size)]})

    def mark(self, name: str) -> None:
        with self.lease.lock:
            self.lease.index.files[name] = []

    def confirm(self, name: str, size: int) -> bool:
        if name not in self.lease.index.files:
            folder, entry = posixpath.split(key := indexes.shard_key(name))
            if entry not in self._listed:  # One listing has all of a save's shards, whose names are new.
                self._listed = self._bucket.list(folder)
            if (found := self._listed.get(entry)) is not None:
                with self.lease.lock:
                    self.lease.index.files[name] = [Piece(key, found)]
        return super().confirm(name, size)

    def sync(self, name: str) -> None:
        """The rows need nothing, since they go with the commit of the checkpoint that follows.

        But a resume does not repeat the texts and images of those steps either, so they are uploaded now.
        """
        with suppress(StoreError):  # The checkpoint matters more, and they are tried again later.
            self.lease.upload_local_files(is_last=False)

    def commit(self) -> None:
        self.lease.commit()

    def upload_local_files(self) -> None:
        local_files_of(self._bucket.url).upload(self._bucket)

    def make_rescue_folder(self) -> Path:
        files = local_files_of(self._bucket.url)
        files.must_stay = True
        return files.new_private_folder("unsaved")

    def rename(self, name: str, new_name: str) -> None:
        if not is_indexed(name):
            self._move_objects(name, new_name)
        elif not is_indexed(new_name):
            self._move_out_of_index(name, new_name)
        else:
            self._rename_in_index(name, new_name)

    def _move_out_of_index(self, name: str, new_name: str) -> None:
        """A record that is set aside becomes an ordinary object, which the user can see."""
        with self.read(name) as file:
            objects.replace(self._bucket, new_name, "the user", file, file.seek(0, os.SEEK_END))
        with self.lease.between_commits():
            self.lease.index.files.pop(name)
            self.lease.changed.pop(name, None)
            (self.lease.copies / name).unlink()

    def _rename_in_index(self, name: str, new_name: str) -> None:
        def is_renamed(each: str) -> bool:
            return each == name or each.startswith(f"{name}/")

        lease = self.lease
        with lease.lock:
            plain = [key for key in filter(is_renamed, lease.index.keys()) if not is_unique_key(key)]
        # An ordinary object, from a copy of a local run, would keep the old name as its key. The commit deletes it.
        new_keys = {key: indexes.new_key(key) for key in plain}
        for key, new_key in new_keys.items():
            self._bucket.copy(key, new_key)
        with lease.between_commits():
            lease.index.replace_keys(new_keys)
            for table in cast(list[dict[str, object]], [lease.index.files, lease.index.links, lease.changed]):
                for each in [*filter(is_renamed, table)]:
                    table[new_name + each.removeprefix(name)] = table.pop(each)
            if self._local_copy(name):
                LocalStorage(lease.copies).rename(name, new_name)

    def _move_objects(self, name: str, new_name: str) -> None:
        for key in [name, *(f"{name}/{inner}" for inner in self._bucket.list(name, is_deep=True))]:
            if head := self._bucket.head(key):
                if self.lease.is_held:
                    self.lease.commit()  # It raises an error if another job has the folder.
                self._bucket.move(key, new_name + key.removeprefix(name), head.etag)

    def delete(self, name: str) -> None:
        """The trainer deletes only checkpoints and links."""
        with self.lease.lock:
            self.lease.index.files.pop(name, None)
            self.lease.index.links.pop(name, None)

    def delete_empty_folder(self, name: str) -> None:
        """A folder exists only while it has files."""

    def delete_partial_files(self, folder: str, is_ours: Callable[[str], bool]) -> None:
        """The lease deletes the remains of broken uploads."""

    def link(self, name: str, target: str) -> bool:
        with self.lease.lock:
            self.lease.index.files.pop(name, None)
            self.lease.index.links[name] = target
        return True
