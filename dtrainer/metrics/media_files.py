"""The files of logged texts and images, such as `media/val-sample/step-00000500.txt`. There is no other index."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Iterator
from urllib.parse import quote, unquote

from dtrainer.metrics.media import Kind, Media
from dtrainer.metrics.rows import Row
from dtrainer.storage import Storage
from dtrainer.storage.unused_names import unused_name

FOLDER = "media"
REMOVED_FOLDER = "media.removed"
_EXTENSIONS: dict[Kind, str] = {"text": "txt", "image": "png"}
SERIES = re.compile(r"(train|val|test)-(.+)")
_FILE = re.compile(r"step-(\d{8,})\.(txt|png)")


def write(storage: Storage, item: Media) -> None:
    storage.write_bytes(_name_of(item), item.data)


def make_room(storage: Storage, item: Media) -> None:
    """Keep a different file that has the item's name, such as that of an earlier evaluation of the same step."""
    name = _name_of(item)
    if storage.exists(name) and storage.read_bytes(name) != item.data:
        _move_to_removed(storage, name)


def remove(storage: Storage, keep: Callable[[Row], bool]) -> int:
    """Move the files to `REMOVED_FOLDER` unless `keep` holds for a row of their phase and step. Return how many."""
    count = 0
    for folder, phase, _ in _series(storage):
        for step, name in _files(storage, folder):
            # A file does not tell its epoch. With 0, it counts as one of the step's first row.
            if not keep({"step": step, "epoch": 0, "phase": phase}):
                _move_to_removed(storage, name)
                count += 1
    return count


def read(storage: Storage, last_step: int, most: int) -> Iterator[Media]:
    """Yield at most so many items of each name, up to `last_step`. They are evenly spread, and include the newest."""
    for folder, phase, logged_name in _series(storage):
        files = [(step, name) for step, name in _files(storage, folder) if step <= last_step]
        if len(files) > most:
            files = [files[round(index * (len(files) - 1) / (most - 1))] for index in range(most)]
        for step, name in files:
            kind: Kind = "text" if name.endswith(".txt") else "image"
            yield Media(logged_name, phase, step, kind, storage.read_bytes(name))


def _name_of(item: Media) -> str:
    return f"{FOLDER}/{item.phase}-{quote(item.name, safe='')}/step-{item.step:08d}.{_EXTENSIONS[item.kind]}"


def _series(storage: Storage) -> Iterator[tuple[str, str, str]]:
    """Yield the folder, the phase and the logged name of each series."""
    for entry in storage.list(FOLDER) if storage.is_folder(FOLDER) else ():
        labels = SERIES.fullmatch(entry)
        if labels and storage.is_folder(f"{FOLDER}/{entry}"):
            yield f"{FOLDER}/{entry}", labels[1], unquote(labels[2])


def _files(storage: Storage, folder: str) -> list[tuple[int, str]]:
    """Return the step and the name of each of a series' files, in order."""
    matches = filter(None, map(_FILE.fullmatch, storage.list(folder)))
    return sorted((int(match[1]), f"{folder}/{match[0]}") for match in matches)


def _move_to_removed(storage: Storage, name: str) -> None:
    stem, suffix = posixpath.splitext(REMOVED_FOLDER + name.removeprefix(FOLDER))
    storage.rename(name, unused_name(stem, suffix, storage.exists))
