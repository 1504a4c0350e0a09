"""The run's small files. Their owner works on local copies, so that training never waits for the store to add a row."""

from __future__ import annotations

import errno
import zlib
from typing import BinaryIO

from dtrainer.errors import StoreError
from dtrainer.storage.s3.bucket import Bucket
from dtrainer.storage.s3.index import Piece, new_key
from dtrainer.storage.s3.transfers import crc32_of, uploading

_PIECES_PER_MERGE, _MAX_MERGES = 16, 3
"""So a byte is uploaded at most 4 times, and the index gains one piece for every 4,096 uploads."""


def download(bucket: Bucket, pieces: list[Piece], file: BinaryIO) -> None:
    for piece in pieces:
        data, _ = bucket.get(piece.key)
        if piece.crc32 not in (None, zlib.crc32(data)):
            raise StoreError(
                errno.EIO, f"{bucket.url / piece.key} does not match its checksum", "Restore it from a copy"
            )
        file.write(data)


def upload_changes(
    bucket: Bucket, name: str, file: BinaryIO, size: int, pieces: list[Piece], is_replaced: bool
) -> list[Piece]:
    """Upload what the pieces lack of the file's first `size` bytes, and return the new list of pieces.

    Args:
        bucket: The run folder.
        name: The record's name.
        file: The local copy.
        size: Its length, at the end of a row.
        pieces: What has been uploaded of it.
        is_replaced: It has been written anew since then, and not just appended to.
    """
    kept = _unchanged(file, size, pieces) if is_replaced else list(pieces)
    if sum(piece.size for piece in kept) == size:
        return kept
    merges, others = 0, _PIECES_PER_MERGE - 1
    while merges < _MAX_MERGES and [piece.merges for piece in kept[-others:]] == [merges] * others:
        del kept[-others:]
        merges += 1
    start, key = sum(piece.size for piece in kept), new_key(name)
    with uploading(bucket, key) as upload:
        file.seek(start)
        crc32 = upload.copy_from(file, size - start)
    return [*kept, Piece(key, size - start, crc32, merges)]


def _unchanged(file: BinaryIO, size: int, pieces: list[Piece]) -> list[Piece]:
    """Return the pieces with which the file still begins."""
    start = file.seek(0)
    for count, piece in enumerate(pieces):
        if start + piece.size > size or crc32_of(file, piece.size) != piece.crc32:
            return pieces[:count]
        start += piece.size
    return list(pieces)
