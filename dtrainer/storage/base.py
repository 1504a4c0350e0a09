"""The interface to the place where a run's files are kept."""

from __future__ import annotations

import io
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import BinaryIO, Literal, TextIO

from dtrainer.errors import FolderInUseError, FolderTakenError
from dtrainer.storage.unused_names import unused_name
from dtrainer.storage.url import Location

CLAIM_ATTEMPTS = 20
"""How often a job tries to claim a folder that other jobs claim at the same moment."""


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


class Claim(ABC):
    """One job's claim on a run folder. From `claim` on, only that job can change the folder through its storage."""

    is_taken: bool
    """At the last look, another job had claimed the folder."""
    missing_since_s: float | None
    """When the folder was first found to be gone, as `time.monotonic()`."""

    @property
    @abstractmethod
    def token_name(self) -> str:
        """A file that only this claim's folder has."""

    @abstractmethod
    def location(self) -> str:
        """Return the folder's path, for messages."""

    @abstractmethod
    def claim(self, while_waiting: Callable[[str], None]) -> None:
        """Create the folder, and become its owner. Call `release` afterwards, even if this raises.

        Args:
            while_waiting: Called again and again with a message, while it is not clear whether the last owner is dead.

        Raises:
            FolderInUseError: Another job owns the folder.
        """

    @abstractmethod
    def visit(self) -> AbstractContextManager[None]:
        """Hold a folder that has no owner, for one short change. This stops no job.

        Raises:
            FolderInUseError: A job may own the folder. The message is a clause that says why.
        """

    @abstractmethod
    def is_missing(self) -> bool:
        """Return whether the folder has been deleted or moved. Raise `FolderTakenError` if another job has it now."""

    def raise_if_unreachable(self) -> None:  # noqa: B027
        """Raise the `OSError` of the last look, if a save would now most likely wait for the same error."""

    @abstractmethod
    def claim_again(self) -> None:
        """Make a missing folder again."""

    @abstractmethod
    def release(self, has_failed: bool = False) -> None:
        """Give the folder up. With `has_failed`, an error is on its way, and this raises no other."""

    def contested_error(self) -> FolderInUseError:
        return FolderInUseError(
            f"Another job claimed {self.location()} at the same moment, in each of {CLAIM_ATTEMPTS} attempts. Give "
            "each job its own run_dir."
        )

    def taken_error(self, by: str) -> FolderTakenError:
        return FolderTakenError(
            f"{self.location()} now belongs to another job ({by}), so this job stops without saving and "
            "leaves the folder as it is. Give each job its own run_dir, or end one job before you start the next."
        )


class Storage(ABC):
    """One run folder. Files are named relative to it, as in "checkpoints/step-00000500.pt".

    An operation that fails raises `OSError`.
    """

    address: Location
    """The folder's absolute path or its URL, with which another rank can open it."""

    local_dir: Path
    """An absolute path on this machine for libraries that write files themselves, such as TensorBoard."""

    before_change: Callable[[], None] = staticmethod(lambda: None)
    """Every method calls this right before it changes anything. `Ownership` puts its check here."""

    heartbeat: Callable[[], None] = staticmethod(lambda: None)
    """Called during a wait that is known to end, such as that for a server's answer."""

    @abstractmethod
    def location(self, name: str = "") -> str:
        """Return the path of a file, or of the run folder itself, for messages."""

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

    def read_ahead(self, file: BinaryIO, spans: Iterable[range]) -> None:  # noqa: B027
        """Announce that these ranges of a file from `read` will be read next, in this order."""

    def mark(self, name: str) -> None:
        """Make an empty file, which need not be there for others before the next `write` or `commit` has ended."""
        self.write_bytes(name, b"")

    def confirm(self, name: str, size: int) -> bool:
        """Return whether a file that any rank has written is there with this size. Only then does it count."""
        return self.size(name) == size

    def commit(self) -> None:  # noqa: B027
        """Return when others see the deletions, renamings and links so far. A file system shows them at once."""

    def upload_local_files(self) -> None:  # noqa: B027
        """Bring what has been written to `local_dir` into the folder, if those are two places."""

    def make_rescue_folder(self) -> Path | None:
        """Return a new local folder for a checkpoint that could not be saved, or None if this folder is local."""
        return None

    def set_aside(self, name: str, suffix: str) -> str:
        """Rename a file to its name with this suffix, and with a number if that is taken. Return the new name."""
        stem, taken = posixpath.splitext(name)[0], self.list(posixpath.dirname(name))
        new_name = unused_name(stem, suffix, lambda each: posixpath.basename(each) in taken)
        self.rename(name, new_name)
        return new_name

    def read_bytes(self, name: str) -> bytes:
        """Return a small file's contents. A missing one has none."""
        try:
            with self.read(name) as file:
                return file.read()
        except FileNotFoundError:
            return b""

    def read_end(self, name: str, size: int) -> bytes:
        """Return a file's last `size` bytes, or all of a shorter one."""
        with self.read(name) as file:
            length = file.seek(0, io.SEEK_END)
            file.seek(max(0, length - size))
            return file.read()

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
