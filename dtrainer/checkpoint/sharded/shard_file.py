"""A shard file of format 2: one shard's rows of every sharded tensor.

The file begins with a little-endian CRC32 for each tensor's rows. Then come those rows as raw bytes, one tensor after
another. Every offset follows from the tensors' shapes, so a reader goes straight to the rows that it needs.
"""

from __future__ import annotations

import itertools
import math
import struct
import zlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dtrainer import shards
from dtrainer.checkpoint.format import FileRecord, MissingCheckpointError, ReadError, ShardFiles, TensorReader
from dtrainer.checkpoint.retrying_file import RetryingFile
from dtrainer.checkpoint.sharded.checked_files import ChecksumWriter
from dtrainer.storage import Storage

MAX_OPEN_FILES = 32
_CRC = struct.Struct("<I")
_CHUNK_BYTES = 2**20


def write_shard_file(
    tensors: Sequence[Tensor], storage: Storage, folder: str, name: str, heartbeat: Callable[[], None]
) -> FileRecord:
    """Write one shard's part of each tensor. They must be contiguous, and on the CPU."""
    contents = [_bytes_of(tensor) for tensor in tensors]
    with storage.write(f"{folder}/{name}") as file:
        writer = ChecksumWriter(file, heartbeat)
        for content in contents:
            writer.write(_CRC.pack(zlib.crc32(content)))
        for content in contents:
            writer.write(content)
    return writer.record(name)


def row_bytes(tensor: Tensor) -> int:
    return math.prod(tensor.shape[1:]) * tensor.itemsize


class ShardReader(TensorReader):
    """Reads any bytes of a sharded tensor from the shard files that have them."""

    def __init__(self, storage: Storage, files: ShardFiles, heartbeat: Callable[[], None]) -> None:
        self._storage, self._files, self._heartbeat = storage, files, heartbeat
        self._numbers = {tensor: number for number, tensor in enumerate(files.tensors)}
        self._open_files: dict[int, RetryingFile] = {}
        self._offsets: dict[int, list[int]] = {}
        self._read_up_to: tuple[int, int, int] | None = None
        """The shard, the tensor's number and the byte up to which `_crc32` covers that part."""
        self._crc32 = 0

    def has(self, saved: Tensor) -> bool:
        return saved in self._numbers

    def open_early(self, reader_index: int = 0, readers: int = 1) -> None:
        """Open the files that one of `readers` will mostly need. They stay readable if a live run deletes them."""
        count = len(self._files.names)
        first, last = reader_index * count // readers, ((reader_index + 1) * count - 1) // readers
        for shard in range(first, last + 1)[:MAX_OPEN_FILES]:
            self._open(shard)

    def read_into(self, buffer: Tensor, saved: Tensor, start_byte: int) -> None:
        view = _bytes_of(buffer)
        while len(view):
            shard, start = divmod(start_byte, self._part_bytes(saved, 0))
            size = min(len(view), self._part_bytes(saved, shard) - start, _CHUNK_BYTES)
            view[:size] = self._read_from_part(shard, saved, start, size)
            view, start_byte = view[size:], start_byte + size

    def close(self) -> None:
        while self._open_files:
            self._open_files.popitem()[1].close()

    def _part_bytes(self, saved: Tensor, shard: int) -> int:
        return len(shards.rows_of_shard(len(saved), shard, len(self._files.names))) * row_bytes(saved)

    def _read_from_part(self, shard: int, saved: Tensor, start: int, size: int) -> bytes:
        """If a shard's part of a tensor is read from its first byte to its last, check its CRC."""
        file, number = self._open(shard), self._numbers[saved]
        file.seek(self._offsets[shard][number] + start)
        data = file.read(size)
        if len(data) != size:
            raise _changed(file)
        if start == 0 or self._read_up_to == (shard, number, start):
            self._crc32 = zlib.crc32(data, self._crc32 if start else 0)
            self._read_up_to = (shard, number, start + size)
            if start + size == self._part_bytes(saved, shard):
                file.seek(number * _CRC.size)
                if file.read(_CRC.size) != _CRC.pack(self._crc32):
                    raise _changed(file)
        return data

    def _open(self, shard: int) -> RetryingFile:
        if shard in self._open_files:
            return self._open_files[shard]
        if len(self._open_files) >= MAX_OPEN_FILES:
            # Whole tensors go through the files in a cycle, so the one that was opened last is needed last.
            self._open_files.popitem()[1].close()
        name = f"{self._files.folder}/{self._files.names[shard]}"
        try:
            self._open_files[shard] = RetryingFile(self._storage, name, self._heartbeat)
        except MissingCheckpointError:
            raise MissingCheckpointError(
                f"{self._storage.location(name)} was deleted while its checkpoint was being read. If a live run did "
                "that, run the same command again, or raise that run's keep_checkpoints."
            ) from None
        if shard not in self._offsets:
            sizes = [self._part_bytes(tensor, shard) for tensor in self._files.tensors]
            self._offsets[shard] = list(itertools.accumulate(sizes, initial=len(sizes) * _CRC.size))
        return self._open_files[shard]


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(b"")


def _changed(file: RetryingFile) -> ReadError:
    return ReadError(
        f"{file.location} matched its checksum, and then gave other bytes. Check the disk, and that nothing else "
        "writes to the file. Then run the same command again."
    )
