"""A file that reads an object, in bounded memory. Ranges that the reader has announced are fetched in parallel."""

from __future__ import annotations

import errno
import io
import os
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple

from dtrainer.storage.s3.bucket import REQUESTS_AT_ONCE, Bucket, ConditionError

_FIRST_BLOCK_BYTES, _MAX_BLOCK_BYTES = 2**18, 2**23


class _Block(NamedTuple):
    span: range
    response: Future[Any]


class Download(io.RawIOBase):
    """A seekable file that reads one object of a bucket.

    Ranges passed to `expect` are fetched ahead of time. Any other range is fetched when it is read, in blocks that grow
    while the reads are sequential. The last two blocks stay in memory, so a short seek backwards needs no request.
    """

    def __init__(self, bucket: Bucket, key: str, size: int, on_missing: Callable[[], None]) -> None:
        self._bucket, self._key, self._size, self._on_missing = bucket, key, size, on_missing
        self._position, self._etag = 0, ""
        self._planned: deque[range] = deque()
        self._ahead: deque[_Block] = deque()
        self._kept: deque[tuple[range, bytes]] = deque(maxlen=2)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def close(self) -> None:
        for blocks in (self._planned, self._ahead, self._kept):
            blocks.clear()
        super().close()

    def expect(self, spans: Iterable[range]) -> None:
        """These ranges will be read next, in this order."""
        for span in spans:
            stop = min(span.stop, self._size)
            starts = range(max(span.start, 0), stop, _MAX_BLOCK_BYTES)
            self._planned += (range(start, min(start + _MAX_BLOCK_BYTES, stop)) for start in starts)
        while self._planned and len(self._ahead) < REQUESTS_AT_ONCE:
            self._ahead.append(self._start(self._planned.popleft()))

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        span, block = next((each for each in self._kept if self._position in each[0]), None) or self._fetch()
        data = memoryview(block)[self._position - span.start :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch(self) -> tuple[range, bytes]:
        if block := next((each for each in self._ahead if self._position in each.span), None):
            while self._ahead.popleft() is not block:
                pass
            self.expect(())
        else:
            before = next((len(span) for span, _ in self._kept if span.stop == self._position), 0)
            size = min(max(4 * before, _FIRST_BLOCK_BYTES), _MAX_BLOCK_BYTES)
            block = self._start(range(self._position, min(self._position + size, self._size)))
        try:
            response = self._bucket.wait(block.response)
        except FileNotFoundError:
            self._on_missing()
            raise FileNotFoundError(errno.ENOENT, "It was deleted while it was read, as by a live run") from None
        self._etag = self._etag or response["ETag"]
        if response["ETag"] != self._etag:
            raise ConditionError(errno.ESTALE, "The object has been changed", self._bucket.url / self._key)
        self._kept.append((block.span, response["Body"]))
        return self._kept[-1]

    def _start(self, span: range) -> _Block:
        return _Block(span, self._bucket.start("get_object", self._key, Range=f"bytes={span.start}-{span.stop - 1}"))
