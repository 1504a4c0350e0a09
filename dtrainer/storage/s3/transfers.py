"""A file that streams to an object, in bounded memory."""

from __future__ import annotations

import errno
import functools
import zlib
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from dtrainer.errors import StoreError
from dtrainer.storage.s3.bucket import REQUESTS_AT_ONCE, Bucket

PART_BYTES = 2**25
"""S3 allows 10,000 parts, so an object may have 335 GB."""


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
        kept = ("ETag", "ChecksumCRC32") if bucket.is_directory_bucket else ("ETag",)
        answers = enumerate(map(bucket.wait, self._parts), 1)
        parts = [{"PartNumber": n, **{name: answer[name] for name in kept if name in answer}} for n, answer in answers]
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
            options = {
                "Metadata": self._metadata,
                **({"ChecksumAlgorithm": "CRC32"} if bucket.is_directory_bucket else {}),
            }
            self._upload_id = bucket.request("create_multipart_upload", key, **options)["UploadId"]
        if len(self._parts) >= REQUESTS_AT_ONCE:
            bucket.wait(self._parts[-REQUESTS_AT_ONCE])
        body, self._buffer = self._buffer, bytearray()
        self._parts.append(
            bucket.start("upload_part", key, UploadId=self._upload_id, PartNumber=len(self._parts) + 1, Body=body)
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
