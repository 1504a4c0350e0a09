"""Keeps two run folders from changing one subfolder through links.

After `cp -a` of a run whose `checkpoints` is a link, both runs would delete checkpoints in the same place. So a linked
subfolder gets a file with the path of the run folder that uses it. Another run folder is refused for as long as that
one still leads there. A run folder that has been moved takes its subfolders along.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from dtrainer.errors import UsageError
from dtrainer.storage.base import Storage
from dtrainer.storage.local import LocalStorage
from dtrainer.storage.names import LAUNCHES

_USED_BY = ".dtrainer-run-dir"


def claim(storage: Storage, subfolders: Iterable[str], last_run_dir: Callable[[], str | None]) -> None:
    """Mark those of the subfolders that are links as this run folder's, or raise an error if one is another's.

    Args:
        storage: The run folder.
        subfolders: Their names.
        last_run_dir: Returns where the last launch ran. That decides for a link that was made since.
    """
    if not isinstance(storage, LocalStorage):
        return
    linked = [name for name in subfolders if storage.read_link(name) is not None and storage.is_folder(name)]
    for name in linked:
        if other := _other_user(storage, name, last_run_dir):
            raise UsageError(
                f"{storage.location(name)} is a link to {storage.read_link(name)}, which the run in {other} uses, so "
                "each run would replace the other's files. Put a copy of that folder in the link's place, or continue "
                "the run there."
            )
    own_path = os.fsencode(storage.local_dir.resolve())
    for name in linked:
        if storage.read_bytes(f"{name}/{_USED_BY}") != own_path:
            storage.write_bytes(f"{name}/{_USED_BY}", own_path)


def _other_user(storage: Storage, name: str, last_run_dir: Callable[[], str | None]) -> Path | None:
    """Return the other run folder that has this linked subfolder, if there is one."""
    target = (storage.local_dir / name).resolve()
    candidates = []
    if (target.parent / LAUNCHES).exists():
        candidates.append(target.parent)
    if recorded := os.fsdecode(storage.read_bytes(f"{name}/{_USED_BY}")) or last_run_dir():
        candidates.append(Path(recorded))
    for run_dir in candidates:
        if (run_dir / name).exists() and target.samefile(run_dir / name) and not run_dir.samefile(storage.local_dir):
            return run_dir
    return None
