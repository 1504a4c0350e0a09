"""Lists the files in a folder of data, and recognizes the names of splits."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from dtrainer.errors import UsageError

_SYSTEM_NAMES = ("__MACOSX", "__pycache__", "@eaDir", "Thumbs.db", "desktop.ini")
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(train|test|val|dev|eval|holdout|heldout)(?:ing|id|idation|uation)?(?:set|data)?(?![a-z])"
)


def local_path(source: str | Path) -> Path:
    if "://" in str(source):
        raise UsageError(f"{str(source).partition(':')[0]}://... is a URL; expected a local path. Download it first.")
    return Path(source).expanduser()


def visible_in(folder: Path) -> list[Path]:
    """Return a folder's entries in sorted order, without hidden ones and those that systems leave behind."""
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise UsageError(f"Cannot read {folder}: {error.strerror}.") from None
    return [folder / name for name in names if not name.startswith(".") and name not in _SYSTEM_NAMES]


def files_under(folder: Path, parents: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the visible files at any depth. Links are followed, except back to a folder that is being listed."""
    real = folder.resolve()
    if real in parents:
        return
    for path in visible_in(folder):
        if path.is_dir():
            yield from files_under(path, (*parents, real))
        else:
            yield path


def stat(path: Path) -> os.stat_result:
    try:
        return path.stat()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def identity(path: Path) -> tuple[int, int]:
    """Return a value that is equal for all paths and links to one file."""
    found = stat(path)
    return found.st_dev, found.st_ino


def splits_in(name: str) -> tuple[str, ...]:
    """Return the splits that a name mentions. For "wiki_validation-00.jsonl" that is ("val",)."""
    return tuple(_SPLIT_WORD.findall(name.lower()))


def join(items: Sequence[object], limit: int = 8) -> str:
    """Join the first `limit` items for a message, and say how many more there are."""
    text = ", ".join(str(item) for item in items[:limit])
    return f"{text} and {len(items) - limit} more" if len(items) > limit else text
