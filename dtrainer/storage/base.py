"""The interface to the place where a run's files are kept."""

from __future__ import annotations

import io
import itertools
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import BinaryIO, Literal, TextIO


class Lock(ABC):
    """A lock on the run folder that ends with the process that holds it. Not every storage has locks that work."""

    location: str
    """For messages."""

    @abstractmethod
    def try_acquire(self) -> Literal["acquired", "held", "unsupported"]:
        """Create the run folder, and take the lock without waiting. It is "held" if somebody else has it."""

    @abstractmethod
    def holder(self) -> tuple[str, bool]:
        """Return who had the lock before `try_acquire`, and whether that process is known to be holding it now."""

    @abstractmethod
    def break_lock(self) -> None:
        """Take a held lock away from a holder that is dead."""

    @abstractmethod
    def release(self) -> None:
        """Release the lock if it was acquired. Remove the run folder if `try_acquire` created it and it is empty."""


class Storage(ABC):
    """One run folder. Files are named relative to it, as in "checkpoints/step-00000500.pt".

    An operation that fails raises `OSError`.
    """

    local_dir: Path
    """An absolute path on this machine for libraries that write files themselves, such as TensorBoard."""

    before_change: Callable[[], None] = staticmethod(lambda: None)
    """Every method calls this right before it changes anything. `Ownership` puts its check here."""

    @abstractmethod
    def location(self, name: str = "") -> str:
        """Return the path of a file, or of the run folder itself, for messages."""

    @abstractmethod
    def make_lock(self) -> Lock:
        """Return the folder's lock, without acquiring it."""

    @abstractmethod
    def exists(self, name: str) -> bool:
        """Return whether the file exists. A link exists if its target does."""

    @abstractmethod
    def is_folder(self, name: str) -> bool:
        """Return whether it is a subfolder, or a link to one."""

    @abstractmethod
    def size(self, name: str) -> int | None:
        """Return the file's current length in bytes, or None if it does not exist."""

    @abstractmethod
    def list(self, folder: str) -> list[str]:
        """Return the names of the files in a subfolder, without the subfolder. A missing one has none."""

    @abstractmethod
    def read(self, name: str) -> BinaryIO:
        """Open a file for reading. The result supports `seek`, and the caller closes it."""

    @abstractmethod
    def write(self, name: str) -> AbstractContextManager[BinaryIO]:
        """Write a file atomically: it replaces any older one only when the `with` block has ended without an error.

        This creates the file's subfolders, but never the run folder itself.
        """

    @abstractmethod
    def append(self, name: str, data: bytes) -> None:
        """Add all of `data` to the end of a file that exists or, after an error, none of it."""

    @abstractmethod
    def sync(self, name: str) -> None:
        """Return when everything that was appended to the file would survive a power cut."""

    @abstractmethod
    def rename(self, name: str, new_name: str) -> None:
        """Give a file or a subfolder another name. This creates the new name's subfolders, as `write` does."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Delete a file or a link, if it exists."""

    @abstractmethod
    def delete_empty_folder(self, name: str) -> None:
        """Delete a subfolder if it exists and has nothing in it."""

    @abstractmethod
    def delete_partial_files(self, folder: str, is_ours: Callable[[str], bool]) -> None:
        """Delete what killed processes left of unfinished `write`s in a subfolder, of the names that are ours."""

    @abstractmethod
    def link(self, name: str, target: str) -> bool:
        """Make `name` point to `target`, a name in the same subfolder. Return False if this storage has no links."""

    @abstractmethod
    def read_link(self, name: str) -> str | None:
        """Return the link's target as it is stored, or None if `name` is not a link."""

    def set_aside(self, name: str, suffix: str) -> str:
        """Rename a file to its name with this suffix, and with a number if that is taken. Return the new name."""
        stem, taken = posixpath.splitext(name)[0], self.list(posixpath.dirname(name))
        candidates = (f"{stem}{suffix}" if number == 1 else f"{stem}.{number}{suffix}" for number in itertools.count(1))
        new_name = next(each for each in candidates if posixpath.basename(each) not in taken)
        self.rename(name, new_name)
        return new_name

    def read_bytes(self, name: str) -> bytes:
        """Return a small file's contents. A missing one has none."""
        try:
            with self.read(name) as file:
                return file.read()
        except FileNotFoundError:
            return b""

    def write_bytes(self, name: str, data: bytes) -> None:
        with self.write(name) as file:
            file.write(data)

    def read_text(self, name: str) -> TextIO:
        """Open a UTF-8 file for reading. Invalid bytes, as in a half-written line, become U+FFFD."""
        return io.TextIOWrapper(self.read(name), encoding="utf-8-sig", errors="replace")

    @contextmanager
    def write_text(self, name: str) -> Iterator[TextIO]:
        """Write a UTF-8 file atomically, like `write`."""
        with self.write(name) as file:
            text = io.TextIOWrapper(file, encoding="utf-8", newline="", write_through=True)
            yield text
            text.detach()  # Leaves the file open, for `write` to finish.
