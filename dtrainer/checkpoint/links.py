"""`last.pt` and `best.pt`. They are only for the user's convenience: the trainer finds checkpoints without them."""

from __future__ import annotations

import shlex
import warnings
from collections.abc import Callable, Collection

from dtrainer.checkpoint import formats
from dtrainer.checkpoint.retrying_file import retry
from dtrainer.errors import UsageError
from dtrainer.storage import Storage
from dtrainer.storage.names import CHECKPOINTS

LAST, BEST = f"{CHECKPOINTS}/last.pt", f"{CHECKPOINTS}/best.pt"
_CHUNK_BYTES = 2**24


def is_empty_folder(storage: Storage, name: str) -> bool:
    """That is what `shutil.make_archive` leaves of a link to a folder. It counts as a missing link."""
    return storage.read_link(name) is None and storage.is_folder(name) and not storage.list(name)


class Links:
    """Keeps the two links up to date, and never replaces anything else that has their names.

    `scp`, `zip` and `cp -L` turn a link into a copy of its target. Such a copy may be all that is left of a checkpoint.
    """

    def __init__(self, storage: Storage, heartbeat: Callable[[], None]) -> None:
        self._storage, self._heartbeat = storage, heartbeat
        self._warnings: set[str] = set()

    def step_of(self, link: str) -> int | None:
        """Return the step that the link points to, or None if it is not a link that `point` made."""
        return formats.step_of(self._storage.read_link(link) or "")

    def copied_step(self, link: str) -> int | None:
        """If a checkpoint is in the link's place, return its step."""
        summary = formats.read_summary(self._storage, link) if self._is_other_file(link) else None
        return summary.step if summary else None

    def refuse_only_copies(self, saved_steps: Collection[int], best_steps: Collection[int]) -> None:
        """Raise an error if the run needs a checkpoint that is only in a link's place: its newest, or a best one."""
        renames = []
        for link in filter(self._is_other_file, (LAST, BEST)):
            step, location = self.copied_step(link), self._storage.location(link)
            if step is None and not saved_steps:
                raise UsageError(
                    f"{location} is damaged or is not a dtrainer checkpoint, and the folder has no other checkpoint to "
                    "resume from. Move that file away to start a new run here, or choose another run_dir."
                )
            if step is None or step in saved_steps:
                continue
            if step in best_steps or step > max(saved_steps, default=-1):
                new_name = formats.format_at(self._storage, link).name_for(step)
                new_location = self._storage.location(f"{CHECKPOINTS}/{new_name}")
                renames.append(shlex.join(["mv", location, new_location]))
        if renames:
            raise UsageError(
                f"{self._storage.location(CHECKPOINTS)} has checkpoints in the place of the links last.pt or best.pt, "
                "as after a copy. To resume from them, give them the names of their steps, and run again:\n  "
                + "\n  ".join(renames)
                + "\nTo leave them as they are, choose another run_dir, and pass one of them as resume."
            )

    def point(self, link: str, name: str | None) -> None:
        """Make the link point to the checkpoint with this name. With None, remove it if it points to nothing.

        A file or a folder in its place is replaced only if it has the same bytes as that checkpoint.
        """
        if name is None:
            if self.step_of(link) is not None and not self._storage.exists(link):
                self._storage.delete(link)
            return
        if is_empty_folder(self._storage, link):
            self._storage.delete_empty_folder(link)
        elif self._is_other_file(link):
            if not self._are_duplicates(link, name):
                self._warn_once(
                    f"{self._storage.location(link)} is not a link that dtrainer made, so it stays as it is and will "
                    "not follow this run. Move it away to get the link back."
                )
                return
            if self._storage.is_folder(link):
                formats.SHARDED.delete(self._storage, link)
        target = name.removeprefix(f"{CHECKPOINTS}/")
        if self._storage.read_link(link) != target and not self._storage.link(link, target):
            self._storage.delete(link)
            self._warn_once(
                f"{self._storage.location(CHECKPOINTS)} cannot have symbolic links, so it gets no last.pt and best.pt. "
                'Resuming, checkpoint="last" and checkpoint="best" work without them.'
            )

    def _is_other_file(self, link: str) -> bool:
        names = retry(lambda: self._storage.list(CHECKPOINTS), self._heartbeat)
        is_present = link.removeprefix(f"{CHECKPOINTS}/") in names and not is_empty_folder(self._storage, link)
        return is_present and self.step_of(link) is None

    def _are_duplicates(self, name: str, other: str) -> bool:
        if self._storage.read_link(name) is not None or self._storage.read_link(other) is not None:
            return False
        if self._storage.is_folder(name) or self._storage.is_folder(other):
            # A copy that has any of the user's files in it could not be deleted.
            files = formats.SHARDED.files_of(self._storage, other)
            is_alike = files and self._storage.is_folder(name) and sorted(files) == sorted(self._storage.list(name))
            return bool(is_alike) and all(self._are_duplicates(f"{name}/{file}", f"{other}/{file}") for file in files)
        if self._storage.size(name) != self._storage.size(other):
            return False
        with self._storage.read(name) as file, self._storage.read(other) as other_file:
            while chunk := file.read(_CHUNK_BYTES):
                self._heartbeat()
                if chunk != other_file.read(_CHUNK_BYTES):
                    return False
        return True

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warnings.warn(message, stacklevel=2)
