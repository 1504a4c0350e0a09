"""Keeps two run folders from changing one subfolder through links.

After `cp -a` of a run whose `checkpoints` is a link, both runs would delete checkpoints in the same place. So a linked
subfolder gets a file with the path of the run folder that uses it. Another run folder is refused for as long as that
one still leads there. A run folder that has been moved takes its subfolders along.

Sometimes nothing tells the original from a copy: no path was recorded, or the run folder there is gone. The first to
launch then gets the subfolder, and the checkpoints in it are kept under a second name for any other.
"""

from __future__ import annotations

import itertools
import os
import re
import shutil
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

from dtrainer.errors import UsageError, listing
from dtrainer.storage.base import Storage
from dtrainer.storage.local import LocalStorage
from dtrainer.storage.names import LAUNCHES

_USED_BY = ".dtrainer-run-dir"
"""Its lines are the run folder's path and its inode number, which a move within a file system keeps."""
_CHECKPOINT = re.compile(r"(step-\d+|last|best)(\.pt)?")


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
                f"the run there.{_where_kept(storage, name)}"
            )
    own_path = str(storage.local_dir.resolve())
    own_inode = str(storage.local_dir.stat().st_ino)
    for name in linked:
        path, inode = _read_mark(storage, name)
        if (path or last_run_dir()) != own_path and inode != own_inode:
            _keep_checkpoints(storage, name)
        if (path, inode) != (own_path, own_inode):
            storage.write_bytes(f"{name}/{_USED_BY}", os.fsencode(f"{own_path}\n{own_inode}"))


def _read_mark(storage: Storage, name: str) -> tuple[str, str]:
    path, _, inode = os.fsdecode(storage.read_bytes(f"{name}/{_USED_BY}")).rpartition("\n")
    return path, inode


def _keep_checkpoints(storage: Storage, name: str) -> None:
    """Give the checkpoints second names in a new subfolder, where the trainer deletes nothing."""
    entries = list(filter(_CHECKPOINT.fullmatch, storage.list(name)))
    if not entries:
        return
    kept = next(each for number in itertools.count(1) if not storage.exists(each := f"{name}/kept-{number}"))
    source = storage.local_dir / name

    def others(folder: str, names: list[str]) -> set[str]:
        return set(names) - set(entries) if Path(folder) == source else set()

    shutil.copytree(source, storage.local_dir / kept, symlinks=True, ignore=others, copy_function=_link_or_copy)
    warnings.warn(
        f"{storage.location(name)} is a link, which a copy of this run folder may have too. So its checkpoints up to "
        f"now stay in {storage.location(kept)}. If there is no such copy, you can delete that folder.",
        stacklevel=1,
    )


def _link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:  # Not every file system has hard links.
        shutil.copy2(source, destination)


def _where_kept(storage: Storage, name: str) -> str:
    kept = [storage.location(f"{name}/{each}") for each in storage.list(name) if re.fullmatch(r"kept-\d+", each)]
    return f" The checkpoints from before that run took it over are in {listing(kept)}." if kept else ""


def _other_user(storage: Storage, name: str, last_run_dir: Callable[[], str | None]) -> Path | None:
    """Return the other run folder that has this linked subfolder, if there is one."""
    target = (storage.local_dir / name).resolve()
    candidates = []
    if (target.parent / LAUNCHES).exists():
        candidates.append(target.parent)
    if recorded := _read_mark(storage, name)[0] or last_run_dir():
        candidates.append(Path(recorded))
    for run_dir in candidates:
        if (run_dir / name).exists() and target.samefile(run_dir / name) and not run_dir.samefile(storage.local_dir):
            return run_dir
    return None
