"""`manifest.json`, which lists the files of a sharded checkpoint. It is the last file that a save writes."""

from __future__ import annotations

import json
import re
import sys
import zlib
from typing import Any, NamedTuple

from dtrainer.checkpoint.format import DamagedError, FileRecord, check_not_newer
from dtrainer.errors import UsageError

VERSION = 4
_VERSIONS = (2, VERSION)
DATA_FILE = re.compile(r"state-[0-9a-f]{8}\.pt|shard-\d{5,}-of-\d{5,}-[0-9a-f]{8}\.bin")
"""The names of the files that a manifest may list. None of them leads out of the folder."""


class Manifest(NamedTuple):
    step: int
    state: FileRecord
    shards: list[FileRecord]
    version: int = VERSION

    @property
    def files(self) -> list[FileRecord]:
        return [*self.shards, self.state]

    def to_bytes(self) -> bytes:
        fields = {
            "format": self.version,
            "step": self.step,
            "byteorder": sys.byteorder,
            "state": _describe(self.state),
            "shards": [_describe(shard) for shard in self.shards],
        }
        return json.dumps({**fields, "crc32": _checksum(fields)}, indent=1).encode() + b"\n"


def parse_manifest(data: bytes, location: str) -> Manifest:
    """Raise `DamagedError` if the bytes are wrong, and `UsageError` if they are intact but cannot be used."""
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise DamagedError(f"{location} is damaged (it is not a JSON object).")
    crc32 = fields.pop("crc32", None)
    # A later format may have another checksum. But a flipped bit in the format's number must count as damage.
    if all(crc32 != _checksum({**fields, "format": version}) for version in _VERSIONS):
        check_not_newer(fields.get("format"), location)
    if crc32 != _checksum(fields):
        raise DamagedError(f"{location} is damaged (it does not match its checksum).")

    try:
        state, *shards = (FileRecord(**record) for record in [fields["state"], *fields["shards"]])
        manifest, byteorder = Manifest(fields["step"], state, shards, fields["format"]), fields["byteorder"]
        is_valid = bool(shards) and all(DATA_FILE.fullmatch(record.name) for record in manifest.files)
    except (KeyError, TypeError):
        is_valid = False
    if not is_valid:
        raise UsageError(f"{location} does not list the files of a dtrainer checkpoint. Restore it from a copy.")
    if byteorder != sys.byteorder:
        raise UsageError(
            f"{location} was written on a {byteorder}-endian machine, and this one is {sys.byteorder}-endian. "
            "Run dtrainer export on a machine of that kind, and load the exported weights here."
        )
    return manifest


def _describe(record: FileRecord) -> dict[str, Any]:
    return {"name": record.name, "size_bytes": record.size_bytes, "crc32": record.crc32}


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())
