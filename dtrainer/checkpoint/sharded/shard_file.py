"""A shard file: one rank's box of every sharded tensor, as raw bytes, one tensor after another.

In format 4 those bytes come first, and a little-endian CRC32 for each block of them follows. In format 2 the file
begins with a CRC32 for each tensor. Every offset follows from the boxes, so a reader goes straight to what it needs.
"""

from __future__ import annotations

import functools
import itertools
import math
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dtrainer.boxes import Box
from dtrainer.checkpoint.format import (
    FileRecord,
    LateDamageError,
    MissingCheckpointError,
    Read,
    ReadError,
    ShardFiles,
    TensorReader,
    bytes_of,
)
from dtrainer.checkpoint.retrying_file import RetryingFile
from dtrainer.checkpoint.sharded.checked_files import ChecksumWriter
from dtrainer.storage import Storage

MAX_OPEN_FILES = 32
BLOCK_BYTES = 2**16
_CRC = np.dtype("<u4")
_REQUEST_BYTES = 2**22
_REQUESTS_AHEAD = 16


def write_shard_file(
    tensors: Sequence[Tensor], storage: Storage, folder: str, name: str, heartbeat: Callable[[], None]
) -> FileRecord:
    """Write one rank's part of each tensor. They must be contiguous, and on the CPU."""
    checksums: list[int] = []
    position = 0
    with storage.write(f"{folder}/{name}") as file:
        writer = ChecksumWriter(file, heartbeat)
        for content in map(bytes_of, tensors):
            writer.write(content)
            while content:
                used = position % BLOCK_BYTES
                piece, content = content[: BLOCK_BYTES - used], content[BLOCK_BYTES - used :]
                checksums.append(zlib.crc32(piece, checksums.pop() if used else 0))
                position += len(piece)
        writer.write(np.array(checksums, _CRC).tobytes())
    return writer.record(name)


def boxes_of_format_2(shape: Sequence[int], count: int) -> list[Box]:
    """It has split each tensor along its first dimension, as `torch.chunk` does."""
    rows = math.ceil(shape[0] / count)
    whole = Box.whole(shape)
    return [whole.narrow(0, index * rows, rows).overlap(whole) for index in range(count)]


class _Extent(NamedTuple):
    """Consecutive bytes of a file, which have `box` of the tensor that `read` asks for."""

    start: int
    stop: int
    box: Box
    read: Read


class ShardReader(TensorReader):
    """Reads any boxes of the sharded tensors. It goes through each file once, and joins neighbouring reads."""

    def __init__(self, storage: Storage, files: ShardFiles, heartbeat: Callable[[], None]) -> None:
        self._storage, self._files, self._heartbeat = storage, files, heartbeat
        self._numbers = {tensor: number for number, tensor in enumerate(files.tensors)}
        self._open_files: dict[int, RetryingFile] = {}
        self._announced: set[int] = set()
        """The shards whose checksums have been asked for."""
        self._offsets = functools.cache(self._find_offsets)
        self._checksums = functools.cache(self._read_checksums)

    def has(self, saved: Tensor) -> bool:
        return saved in self._numbers

    def open_early(self, reader_index: int = 0, readers: int = 1) -> None:
        """Open the files that one of `readers` will mostly need. They stay readable if a live run deletes them."""
        count = len(self._files.names)
        first, last = reader_index * count // readers, ((reader_index + 1) * count - 1) // readers
        for shard in range(first, last + 1)[:MAX_OPEN_FILES]:
            self._open(shard)

    def fill(self, reads: Sequence[Read]) -> None:
        by_shard = defaultdict(list)
        for read in reads:
            for shard, extent in self._extents_of(read):
                by_shard[shard].append(extent)
        waiting: deque[tuple[int, list[_Extent]]] = deque()
        for shard, extents in sorted(by_shard.items()):
            for request in _join_neighbours(extents):
                file = self._open(shard, needed={shard for shard, _ in waiting})
                if self._files.version != 2 and shard not in self._announced:
                    self._announced.add(shard)
                    file.expect([range(self._offsets(shard)[-1], file.size_bytes)])
                file.expect([self._span_of(shard, request)])
                waiting.append((shard, request))
                if len(waiting) == _REQUESTS_AHEAD:
                    self._read_request(*waiting.popleft())
        for each in waiting:
            self._read_request(*each)

    def close(self) -> None:
        while self._open_files:
            self._open_files.popitem()[1].close()

    def _extents_of(self, read: Read) -> Iterator[tuple[int, _Extent]]:
        number, itemsize = self._numbers[read.saved], read.saved.itemsize
        for shard, stored in enumerate(self._files.boxes[number]):
            if not (wanted := stored.overlap(read.box)).numel():
                continue
            rows = stored.narrow(0, wanted.offsets[0], wanted.sizes[0])
            for run in rows.runs(_REQUEST_BYTES // itemsize):
                if run.overlap(wanted).numel():
                    start = self._offsets(shard)[number] + run.first_position_in(stored) * itemsize
                    yield shard, _Extent(start, start + run.numel() * itemsize, run, read)

    def _find_offsets(self, shard: int) -> list[int]:
        """Return where each tensor's bytes begin in the file, and where the last one's end."""
        files = self._files
        sizes = [boxes[shard].numel() * each.itemsize for each, boxes in zip(files.tensors, files.boxes, strict=True)]
        return list(itertools.accumulate(sizes, initial=len(sizes) * _CRC.itemsize if files.version == 2 else 0))

    def _span_of(self, shard: int, request: list[_Extent]) -> range:
        """Whole blocks are read, so that their checksums can be compared. Format 2 has no blocks."""
        start, stop = request[0].start, max(each.stop for each in request)
        if self._files.version == 2:
            return range(start, stop)
        return range(start - start % BLOCK_BYTES, min(stop + -stop % BLOCK_BYTES, self._offsets(shard)[-1]))

    def _read_request(self, shard: int, request: list[_Extent]) -> None:
        file, span = self._open(shard), self._span_of(shard, request)
        expected = None if self._files.version == 2 else self._checksums(shard)[span.start // BLOCK_BYTES :]
        data = self._read_exactly(file, span)
        if expected is not None:
            found = [zlib.crc32(data[at : at + BLOCK_BYTES]) for at in range(0, len(data), BLOCK_BYTES)]
            if found != expected[: len(found)].tolist():
                raise self._wrong_bytes(file)
        _copy_to_targets(data[request[0].start - span.start :], request)

    def _read_checksums(self, shard: int) -> np.ndarray:
        file = self._open(shard)
        return np.frombuffer(self._read_exactly(file, range(self._offsets(shard)[-1], file.size_bytes)), _CRC)

    def _read_exactly(self, file: RetryingFile, span: range) -> memoryview:
        file.seek(span.start)
        if len(data := file.read(len(span))) != len(span):
            raise self._wrong_bytes(file)
        return memoryview(data)

    def _wrong_bytes(self, file: RetryingFile) -> ReadError:
        if not self._files.are_verified:
            return LateDamageError(f"{file.location} does not match its checksums.")
        return ReadError(
            f"{file.location} matched its checksum, and then gave other bytes. Check the disk, and that nothing else "
            "writes to the file. Then run the same command again."
        )

    def _open(self, shard: int, needed: Container[int] = ()) -> RetryingFile:
        if shard in self._open_files:
            return self._open_files[shard]
        if len(self._open_files) >= MAX_OPEN_FILES:
            # Reads go through the files in a cycle, so the one that was opened last is needed last.
            self._open_files.pop(max(reversed(self._open_files), key=lambda each: each not in needed)).close()
        name = f"{self._files.folder}/{self._files.names[shard]}"
        try:
            self._open_files[shard] = RetryingFile(self._storage, name, self._heartbeat)
        except MissingCheckpointError:
            raise MissingCheckpointError(
                f"{self._storage.location(name)} was deleted while its checkpoint was being read. If a live run did "
                "that, run the same command again, or raise that run's keep_checkpoints."
            ) from None
        return self._open_files[shard]


def _join_neighbours(extents: list[_Extent]) -> Iterator[list[_Extent]]:
    """Group one file's extents into requests."""
    request: list[_Extent] = []
    for extent in sorted(extents, key=lambda each: each.start):
        is_near = request and extent.start - request[-1].stop < BLOCK_BYTES
        if request and not (is_near and extent.stop - request[0].start <= _REQUEST_BYTES):
            yield request
            request = []
        request.append(extent)
    yield request


def _copy_to_targets(data: memoryview, request: list[_Extent]) -> None:
    for start, stop, box, read in request:
        values = torch.empty(box.sizes, dtype=read.saved.dtype, device="cpu")
        bytes_of(values)[:] = data[start - request[0].start : stop - request[0].start]
        wanted = box.overlap(read.box)
        wanted.of(read.target, read.box).copy_(wanted.of(values, box))
