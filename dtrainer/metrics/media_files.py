"""The files of logged texts and images, such as `media/val-sample/step-00000500.txt`. There is no other index."""

from __future__ import annotations

import re
from collections.abc import Iterator
from urllib.parse import quote, unquote

from dtrainer.metrics.media import Kind, Media
from dtrainer.storage import Storage

FOLDER = "media"
_EXTENSIONS: dict[Kind, str] = {"text": "txt", "image": "png"}
SERIES = re.compile(r"(train|val|test)-(.+)")
_FILE = re.compile(r"step-(\d{8,})\.(txt|png)")


def write(storage: Storage, item: Media) -> None:
    """A step that is repeated after a crash replaces its file."""
    series = f"{item.phase}-{quote(item.name, safe='')}"
    storage.write_bytes(f"{FOLDER}/{series}/step-{item.step:08d}.{_EXTENSIONS[item.kind]}", item.data)


def read(storage: Storage, last_step: int, most: int) -> Iterator[Media]:
    """Yield at most so many items of each name, up to `last_step`. They are evenly spread, and include the newest."""
    for series in storage.list(FOLDER) if storage.is_folder(FOLDER) else ():
        if not (labels := SERIES.fullmatch(series)) or not storage.is_folder(f"{FOLDER}/{series}"):
            continue
        matches = filter(None, map(_FILE.fullmatch, storage.list(f"{FOLDER}/{series}")))
        files = sorted((int(match[1]), match[0]) for match in matches if int(match[1]) <= last_step)
        if len(files) > most:
            files = [files[round(index * (len(files) - 1) / (most - 1))] for index in range(most)]
        for step, name in files:
            kind: Kind = "text" if name.endswith(".txt") else "image"
            yield Media(unquote(labels[2]), labels[1], step, kind, storage.read_bytes(f"{FOLDER}/{series}/{name}"))
