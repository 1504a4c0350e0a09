"""The index, which says which objects make up the run's checkpoints and records, and which job owns the folder."""

from __future__ import annotations

import json
import posixpath
import re
import secrets
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dtrainer.errors import UsageError
from dtrainer.storage.names import CHECKPOINTS, CONFIG, CSV, EARLIER, LAUNCHES, METRICS, REMOVED_METRICS, RUN_ID
from dtrainer.storage.s3.bucket import Bucket

KEY, FORMAT = ".dtrainer-index.json", 1
WITHOUT_INDEX = 'Choose a new run_dir, and pass the URL of an object in checkpoints/ with ".pt" in its key as resume.'
PIECES = ".dtrainer-pieces"
_EARLIER = rf"({EARLIER}/\d+/)?"
_RECORD_NAMES = "|".join(map(re.escape, (METRICS, REMOVED_METRICS, CSV, CONFIG, LAUNCHES, RUN_ID)))
_RECORD = rf"({_RECORD_NAMES}|\.owner-\w+)"
_CHECKPOINT = r"(step-\d{8,}(\.\d+)?(\.damaged|\.old)?(\.pt)?|last\.pt|best\.pt)(/[^/]+)?"
"""A file, a link or a folder, or a file in that."""
_IS_RECORD = re.compile(_EARLIER + _RECORD)
_IS_IN_CHECKPOINTS = re.compile(rf"{_EARLIER}{CHECKPOINTS}(/{_CHECKPOINT})?")
_IS_UNIQUE_KEY = re.compile(
    rf"({CHECKPOINTS}/{_CHECKPOINT}|{re.escape(PIECES)}/{_EARLIER}{_RECORD})\.dt-[0-9a-f]{{16}}"
)


def is_record(name: str) -> bool:
    """Records are the small files beside the checkpoints, such as `metrics.jsonl`."""
    return bool(_IS_RECORD.fullmatch(name))


def is_indexed(name: str) -> bool:
    """Any other name is simply the key of an object."""
    return is_record(name) or bool(_IS_IN_CHECKPOINTS.fullmatch(name))


def new_key(name: str) -> str:
    """Return a key that no other upload has."""
    return f"{PIECES + '/' if is_record(name) else ''}{name}.dt-{secrets.token_hex(8)}"


def shard_key(name: str) -> str:
    """Return the key of a file that another rank writes, whose name is new for each save already."""
    return f"{name}.dt-{0:016x}"


def is_unique_key(key: str) -> bool:
    return bool(_IS_UNIQUE_KEY.fullmatch(key))


class Piece(NamedTuple):
    """One object. A file's contents are those of its pieces, in order."""

    key: str
    size: int
    crc32: int | None = None
    """A record's pieces have one. A checkpoint has checksums inside."""
    merges: int = 0
    """How often its bytes have been uploaded again, to join small pieces."""


@dataclass
class Index:
    files: dict[str, list[Piece]] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    """Each link's target, which is a name in the same subfolder."""
    owner: dict[str, Any] | None = None
    version: int = 0
    """It rises with each change, so no two have the same ETag."""

    def keys(self) -> set[str]:
        return {piece.key for pieces in self.files.values() for piece in pieces}

    def replace_keys(self, new_keys: dict[str, str]) -> None:
        for name, pieces in self.files.items():
            self.files[name] = [piece._replace(key=new_keys.get(piece.key, piece.key)) for piece in pieces]

    def forget(self, keys: set[str]) -> list[str]:
        """Drop the pieces with these keys, and any file or link that is then empty. Return the files that lost one."""
        names = [name for name, pieces in self.files.items() if any(piece.key in keys for piece in pieces)]
        for name in names:
            if kept := [piece for piece in self.files.pop(name) if piece.key not in keys]:
                self.files[name] = kept
        self.links = {
            link: to for link, to in self.links.items() if self.resolve(link) in self.files or self.entries(link)
        }
        return names

    def resolve(self, name: str) -> str:
        """Follow a link that is the name itself, or the folder that it is in."""
        for link in (name, posixpath.dirname(name)):
            if (target := self.links.get(link)) is not None:
                return posixpath.join(posixpath.dirname(link), target) + name.removeprefix(link)
        return name

    def entries(self, folder: str) -> set[str]:
        prefix = f"{self.resolve(folder)}/".lstrip("/")
        inside = (name.removeprefix(prefix) for name in (*self.files, *self.links) if name.startswith(prefix))
        return {name.partition("/")[0] for name in inside}

    def to_bytes(self) -> bytes:
        return json.dumps({"format": FORMAT, **vars(self)}, separators=(",", ":")).encode()


def read(bucket: Bucket) -> tuple[Index, str] | None:
    """Return the folder's index and its ETag, or None if it has none."""
    try:
        data, etag = bucket.get(KEY)
    except FileNotFoundError:
        return None
    try:
        stored = json.loads(data)
        if stored["format"] == FORMAT:
            files = {name: [Piece(*piece) for piece in pieces] for name, pieces in stored["files"].items()}
            return Index(files, stored["links"], stored["owner"], stored["version"]), etag
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UsageError(f"{bucket.url / KEY} is damaged. {WITHOUT_INDEX}") from None
    raise UsageError(f"{bucket.url / KEY} was written by a newer dtrainer. Upgrade this one.")


def of_plain_objects(bucket: Bucket) -> Index:
    """Return an index for a folder that has none, such as a copy of a local run folder."""
    sizes = bucket.list("")
    if CHECKPOINTS in sizes:
        sizes |= {f"{CHECKPOINTS}/{name}": size for name, size in bucket.list(CHECKPOINTS, is_deep=True).items()}
    names = (name for name in sizes if is_indexed(name) and not is_unique_key(name) and not name.startswith(".owner"))
    return Index({name: [Piece(name, size)] for name in names if (size := sizes[name]) is not None})
