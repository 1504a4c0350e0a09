"""Writes a folder all at once, and never replaces one that has files of the user's."""

from __future__ import annotations

import hashlib
import itertools
import shutil
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_CHECKSUM_FILE = ".dtrainer-sha256"


def write_folder(folder: Path, write: Callable[[Path], None]) -> None:
    """Have `write` fill a new folder, and give that the name `folder`."""
    partial = folder.with_name(f".dtrainer-{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        write(partial)
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    (partial / _CHECKSUM_FILE).write_bytes(_checksum(partial))
    for weights in partial.rglob("*.safetensors"):
        with suppress(OSError):  # safetensors lets only the owner read its files. Some file systems have no modes.
            shutil.copymode(partial / _CHECKSUM_FILE, weights)
    if is_replaceable(folder):
        shutil.rmtree(folder, ignore_errors=True)
    else:
        names = (folder.with_name(f"{folder.name}.old-{number}") for number in itertools.count(1))
        kept = folder.rename(next(name for name in names if not name.exists()))
        warnings.warn(f"{folder} may contain files of yours, so it was renamed to {kept.name}.", stacklevel=2)
    partial.rename(folder)


def is_replaceable(folder: Path) -> bool:
    """Return whether the folder is missing, empty, or exactly as `write_folder` left it."""
    if folder.is_symlink() or folder.is_file():
        return False
    saved = folder / _CHECKSUM_FILE
    return not any(folder.glob("*")) or (saved.is_file() and saved.read_bytes() == _checksum(folder))


def _checksum(folder: Path) -> bytes:
    """Return a checksum of the names and the contents of the files in a folder."""
    digest = hashlib.sha256()
    for path in sorted(set(folder.rglob("*")) - {folder / _CHECKSUM_FILE}):
        digest.update(bytes(path.relative_to(folder)))
        if path.is_file():
            with path.open("rb") as file:
                while chunk := file.read(2**20):
                    digest.update(chunk)
    return digest.hexdigest().encode()
