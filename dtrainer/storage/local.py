"""A run folder on a local or network file system."""

from __future__ import annotations

import errno
import os
import re
import secrets
import shutil
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from dtrainer.storage.base import Lock, Storage
from dtrainer.storage.lock import FileLock

_PARTIAL = re.compile(r"\.(?P<name>.+?)(\.[0-9a-f]{8})?\.partial")
_UNSUPPORTED = (errno.EPERM, errno.EACCES, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)
"""What file systems answer when they lack an operation."""


class LocalStorage(Storage):
    """Needs a file system that can rename files and append to them. It uses symbolic links and locks if it has them."""

    def __init__(self, folder: Path) -> None:
        self._as_given = folder
        self.address = self.local_dir = _absolute(folder)

    def location(self, name: str = "") -> str:
        with suppress(OSError):  # The working directory may have been deleted.
            if _absolute(self._as_given) == self.local_dir:
                return str(self._as_given / name)
        return str(self.local_dir / name)

    def make_lock(self) -> Lock:
        """Return the folder's lock, without acquiring it."""
        return FileLock(self.local_dir / ".lock", self.location(".lock"))

    def exists(self, name: str) -> bool:
        return (self.local_dir / name).exists()

    def is_folder(self, name: str) -> bool:
        # `os.path.isdir` would answer False after an I/O error, and so hide a checkpoint.
        with suppress(FileNotFoundError, NotADirectoryError):
            return stat.S_ISDIR((self.local_dir / name).stat().st_mode)
        return False

    def size(self, name: str) -> int | None:
        # The file is opened, because NFS may answer a plain `stat` from its cache.
        with suppress(FileNotFoundError), self.read(name) as file:
            return file.seek(0, os.SEEK_END)
        return None

    def list(self, folder: str) -> list[str]:
        with suppress(FileNotFoundError):
            return sorted(os.listdir(self.local_dir / folder))
        return []

    def read(self, name: str) -> BinaryIO:
        return (self.local_dir / name).open("rb")

    @contextmanager
    def write(self, name: str) -> Iterator[BinaryIO]:
        self.before_change()
        path = self.local_dir / name
        self._make_subfolders(name)
        with atomic_path(path, before_rename=self.before_change) as partial, partial.open("wb") as file:
            yield file

    def append(self, name: str, data: bytes) -> None:
        self.before_change()
        with open(os.open(self.local_dir / name, os.O_WRONLY | os.O_APPEND), "ab", buffering=0) as file:
            old_length = file.tell()
            try:
                while data:
                    data = data[file.write(data) :]
            except OSError:
                file.truncate(old_length)
                raise

    def sync(self, name: str) -> None:
        _fsync(self.local_dir / name)

    def rename(self, name: str, new_name: str) -> None:
        self.before_change()
        self._make_subfolders(new_name)
        try:
            (self.local_dir / name).replace(self.local_dir / new_name)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            shutil.move(self.local_dir / name, self.local_dir / new_name)  # A subfolder is a link to another disk.

    def delete(self, name: str) -> None:
        self.before_change()
        (self.local_dir / name).unlink(missing_ok=True)

    def delete_empty_folder(self, name: str) -> None:
        self.before_change()
        try:
            (self.local_dir / name).rmdir()
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
                raise

    def delete_partial_files(self, folder: str, is_ours: Callable[[str], bool]) -> None:
        for name in self.list(folder):
            if (partial := _PARTIAL.fullmatch(name)) and is_ours(partial["name"]):
                self.delete(os.path.join(folder, name))

    def link(self, name: str, target: str) -> bool:
        # The new link is renamed over the old one, so that a reader always finds one of the two.
        self.before_change()
        path = self.local_dir / name
        partial = _partial_path(path)
        try:
            os.symlink(target, partial)
        except OSError as error:
            if error.errno in _UNSUPPORTED:
                return False
            raise
        partial.replace(path)
        _fsync(path.parent)
        return True

    def read_link(self, name: str) -> str | None:
        path = self.local_dir / name
        return os.readlink(path) if path.is_symlink() else None

    def _make_subfolders(self, name: str) -> None:
        for subfolder in reversed(Path(name).parents[:-1]):
            if not (self.local_dir / subfolder).is_dir():
                (self.local_dir / subfolder).mkdir(exist_ok=True)
                _fsync(self.local_dir / subfolder.parent)


@contextmanager
def atomic_path(path: Path, before_rename: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """Yield a temporary path to write to. After the `with` block, that file is synced and renamed to `path`."""
    with atomic_paths([path], before_rename) as partials:
        yield partials[path]


@contextmanager
def atomic_paths(paths: Sequence[Path], before_rename: Callable[[], None]) -> Iterator[dict[Path, Path]]:
    """Like `atomic_path`, for several files in one folder. All are synced, and then all are renamed in this order."""
    partials = {path: _partial_path(path) for path in paths}
    try:
        yield partials
        for partial in partials.values():
            _fsync(partial)
        before_rename()
        for path, partial in partials.items():
            partial.replace(path)
    finally:
        for partial in partials.values():
            partial.unlink(missing_ok=True)
    _fsync(paths[0].parent)


def _absolute(folder: Path) -> Path:
    """Return a path that leads to the same folder after the working directory has been changed, moved or deleted."""
    return folder.resolve() if ".." in folder.parts else folder.absolute()


def _partial_path(path: Path) -> Path:
    """The name is new each time, so that two processes never write to one temporary file."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:  # SMB and FUSE mounts may be unable to sync a folder.
            raise
    finally:
        os.close(descriptor)
