"""Files that stream to and from an object, in bounded memory."""

from __future__ import annotations

import errno
import functools
import io
import os
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from dtrainer.errors import StoreError
from dtrainer.storage.s3.bucket import Bucket, checked_body

PART_BYTES = 2**25
"""S3 allows 10,000 parts, so an object may have 335 GB."""
_PARTS_AT_ONCE = 3
_FIRST_BLOCK_BYTES, _MAX_BLOCK_BYTES = 2**18, 2**23


class Upload:
    """Use it through `uploading`. A large object goes in parts, and appears only when `finish` joins them."""

    def __init__(self, bucket: Bucket, key: str, metadata: dict[str, str]) -> None:
        self.size = 0
        self._bucket, self._key, self._metadata = bucket, key, metadata
        self._buffer, self._upload_id = bytearray(), ""
        self._parts: list[Future[Any]] = []

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        self.size += (count := len(view))
        while view:
            room = PART_BYTES - len(self._buffer)
            self._buffer += view[:room]
            view = view[room:]
            if view:
                self._send_part()
        return count

    def flush(self) -> None:
        pass

    def copy_from(self, file: BinaryIO, size: int) -> int:
        """Add the file's next `size` bytes, and return their CRC-32. It may be growing."""
        crc32 = 0
        for chunk in _chunks(file, size):
            self.write(chunk)
            crc32 = zlib.crc32(chunk, crc32)
        return crc32

    def finish(self, condition: dict[str, str]) -> None:
        bucket, key = self._bucket, self._key
        if not self._upload_id:
            bucket.put(key, bytes(self._buffer), Metadata=self._metadata, **condition)
            return
        self._send_part()
        parts = [{"PartNumber": n, "ETag": bucket.wait(part)["ETag"]} for n, part in enumerate(self._parts, 1)]
        options = {"UploadId": self._upload_id, "MultipartUpload": {"Parts": parts}, **condition}
        # If an answer was lost, the next try finds that the upload is gone. The object's size then tells.
        with suppress(FileNotFoundError):
            bucket.request("complete_multipart_upload", key, **options)
        if (head := bucket.head(key)) is None or head.size != self.size:
            raise StoreError(errno.EIO, f"{bucket.url / key} was uploaded and then lost", "Check the store")

    def abort(self) -> None:
        """This does not wait. If it fails, the folder's next owner does it."""
        if self._upload_id:
            self._bucket.start("abort_multipart_upload", self._key, UploadId=self._upload_id)

    def _send_part(self) -> None:
        bucket, key = self._bucket, self._key
        if not self._upload_id:
            self._upload_id = bucket.request("create_multipart_upload", key, Metadata=self._metadata)["UploadId"]
        if len(self._parts) >= _PARTS_AT_ONCE:
            bucket.wait(self._parts[-_PARTS_AT_ONCE])
        body, self._buffer = checked_body(self._buffer), bytearray()
        self._parts.append(
            bucket.start("upload_part", key, UploadId=self._upload_id, PartNumber=len(self._parts) + 1, **body)
        )


def crc32_of(file: BinaryIO, size: int) -> int:
    """Return the CRC-32 of the file's next `size` bytes."""
    return functools.reduce(lambda crc32, chunk: zlib.crc32(chunk, crc32), _chunks(file, size), 0)


def _chunks(file: BinaryIO, size: int) -> Iterator[bytes]:
    while size and (chunk := file.read(min(size, 2**20))):
        size -= len(chunk)
        yield chunk


@contextmanager
def uploading(
    bucket: Bucket, key: str, condition: dict[str, str] | None = None, metadata: dict[str, str] | None = None
) -> Iterator[Upload]:
    """Yield a file to write. The object appears only if the `with` block ends without an error."""
    upload = Upload(bucket, key, metadata or {})
    try:
        yield upload
        upload.finish(condition or {})
    except BaseException:
        upload.abort()
        raise


class Download(io.RawIOBase):
    """Reads an object in blocks, which grow while it is read in order. It keeps two, for a reader that looks back."""

    def __init__(self, bucket: Bucket, key: str, size: int, on_missing: Callable[[], None]) -> None:
        self._bucket, self._key, self._size, self._on_missing = bucket, key, size, on_missing
        self._position, self._next_start, self._block_bytes = 0, -1, _FIRST_BLOCK_BYTES
        self._blocks: OrderedDict[int, bytes] = OrderedDict()
        self._same_object: dict[str, str] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        cached = (start for start, block in self._blocks.items() if start <= self._position < start + len(block))
        if (start := next(cached, None)) is None:
            try:
                start = self._fetch()
            except FileNotFoundError:
                self._on_missing()
                raise
        self._blocks.move_to_end(start)
        data = memoryview(self._blocks[start])[self._position - start :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch(self) -> int:
        start, size = self._position, _FIRST_BLOCK_BYTES
        if start == self._next_start:
            size = self._block_bytes = min(4 * self._block_bytes, _MAX_BLOCK_BYTES)
        end = min(start + size, self._size)
        try:
            block, etag = self._bucket.get(self._key, Range=f"bytes={start}-{end - 1}", **self._same_object)
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "It was deleted while it was read, as by a live run") from None
        self._same_object = {"IfMatch": etag}
        if start or self._next_start < 0:  # A look back at the file's start does not end the reading in order.
            self._next_start = end
        self._blocks[start] = block
        if len(self._blocks) > 2:
            self._blocks.popitem(last=False)
        return start
