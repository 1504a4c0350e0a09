"""Reading a `torch.save` file: its checksums, its structure, and its tensors one piece at a time."""

from __future__ import annotations

import functools
import io
import pickle
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any, cast

import torch
from torch import Tensor, UntypedStorage

from dtrainer.boxes import Box
from dtrainer.checkpoint.format import DamagedError, LateDamageError, Read, ReadError, TensorReader, bytes_of
from dtrainer.checkpoint.nested import replace_tensors
from dtrainer.checkpoint.retrying_file import RetryingFile
from dtrainer.checkpoint.single_file.outline import Outline, read_outline
from dtrainer.errors import UsageError
from dtrainer.storage import Storage

_CHUNK_BYTES = 2**20
_NEAR_BYTES = 2**16


class TorchReader(TensorReader):
    """An open `torch.save` file, which is a zip of a pickle and of one record for each tensor storage.

    Only wrong bytes in the zip raise `DamagedError`. A failure of the storage raises `ReadError`, and a file that is
    intact but cannot be loaded raises a plain `UsageError`.
    """

    def __init__(self, storage: Storage, name: str, heartbeat: Callable[[], None]) -> None:
        self._file = RetryingFile(storage, name, heartbeat)
        self.location, self.size_bytes = self._file.location, self._file.size_bytes
        try:
            with self._detecting_damage():
                self._archive = zipfile.ZipFile(self._file)
                if not self._archive.infolist():
                    raise zipfile.BadZipFile("it lists no contents")
        except BaseException:
            self._file.close()
            raise
        self._folder = self._archive.namelist()[0].split("/")[0]
        self._keys: dict[Tensor, str] = {}
        self._record: IO[bytes] | None = None
        self._expected: set[Tensor] = set()
        self._checks_late = False

    def __enter__(self) -> TorchReader:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._archive.close()
        self._file.close()

    @functools.cached_property
    def outline(self) -> Outline:
        """This checks the CRC of the pickle, and reads no other record."""
        with self._detecting_damage():
            pickled = self._read("data.pkl") if self._has("data.pkl") else None
        with self._explaining_failure():
            return read_outline(pickled) if pickled else Outline(None, [], set())

    def verify(self, reads_all: bool = True) -> None:
        """`torch.load` accepts a file with flipped bits. But reading a zip's member to its end checks its CRC.

        Without `reads_all`, a member is checked only when it is loaded, and a failure is then a `LateDamageError`.
        """
        self._checks_late = not reads_all
        if reads_all:
            self._file.expect([range(self.size_bytes)])
        with self._detecting_damage():
            for member in self._archive.infolist():
                # No CRC covers the folder flag, and torch reads a member that has it as empty.
                if member.external_attr & 0x10:
                    raise zipfile.BadZipFile(f"{member.filename} is marked as a folder")
                if reads_all:
                    with self._archive.open(member) as content:
                        while content.read(_CHUNK_BYTES):
                            pass
        # No CRC covers the zip's list of its members either, and a wrong length in that can hide some.
        needed = ["version", *(f"data/{key}" for key in self.outline.keys)] if self._has("data.pkl") else []
        if missing := [record for record in needed if not self._has(record)]:
            raise self._damaged(f"it lacks {missing[0]}")

    def load(self) -> tuple[Any, list[Tensor]]:
        """Return what `torch.load(weights_only=True)` would, and the tensors in it that are left for `fill`.

        Those are the outline's dense tensors. Call `verify` first.
        """
        keys = iter(self.outline.keys)
        unread: dict[UntypedStorage, str] = {}

        def fill(storage: Any, location: str) -> Any:
            """Under `skip_data`, torch passes each `UntypedStorage` here unfilled, without its record's key."""
            if not storage.nbytes():
                return storage
            key = next(keys)
            if key in self.outline.dense_keys:
                storage = UntypedStorage(storage.nbytes(), device="meta")
                unread[storage] = key
            else:
                self._read_record_into(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage), key, 0)
            return storage

        with self._explaining_failure():
            if self._has("byteorder") and self._read("byteorder").decode() != sys.byteorder:
                # torch swaps the bytes of a storage only if it has read them itself.
                self._file.seek(0)
                return torch.load(cast(IO[bytes], self._file), map_location="cpu", weights_only=True, mmap=False), []
            with torch.serialization.skip_data():
                contents = torch.load(self._without_tensors(), map_location=fill, weights_only=True, mmap=False)

        def remember(tensor: Tensor) -> Tensor:
            if tensor.is_meta and tensor.untyped_storage() in unread:
                self._keys[tensor] = unread[tensor.untyped_storage()]
            return tensor

        replace_tensors(contents, remember)
        return contents, list(self._keys)

    def expect(self, tensors: Iterable[Tensor]) -> None:
        spans: list[range] = []
        for saved in tensors:
            if saved in self._expected:
                continue
            self._expected.add(saved)
            span = self._spans[f"{self._folder}/data/{self._keys[saved]}"]
            # A small tensor in between, such as Adam's step, is no reason for another request.
            is_near = spans and 0 <= span.start - spans[-1].stop < _NEAR_BYTES
            spans.append(range(spans.pop().start, span.stop) if is_near else span)
        self._file.expect(spans)

    @functools.cached_property
    def _spans(self) -> dict[str, range]:
        """Where each member lies in the file, with its header."""
        members = sorted(self._archive.infolist(), key=lambda member: member.header_offset)
        stops = [*(member.header_offset for member in members[1:]), self.size_bytes]
        return {each.filename: range(each.header_offset, stop) for each, stop in zip(members, stops, strict=True)}

    def fill(self, reads: Sequence[Read]) -> None:
        self.expect(read.saved for read in reads)
        for saved, box, target in reads:
            for run in box.runs(_CHUNK_BYTES // saved.itemsize):
                part = run.of(target, box)
                is_direct = part.is_cpu and part.is_contiguous() and part.dtype == saved.dtype
                values = part if is_direct else torch.empty(run.sizes, dtype=saved.dtype, device="cpu")
                start_byte = run.first_position_in(Box.whole(saved.shape)) * saved.itemsize
                with self._explaining_failure():
                    self._read_record_into(values, self._keys[saved], start_byte)
                if not is_direct:
                    part.copy_(values)

    def _read_record_into(self, buffer: Tensor, key: str, start_byte: int) -> None:
        """A record stays open between its pieces, so that zipfile checks its CRC again at the last one."""
        name = f"{self._folder}/data/{key}"
        if self._record is None or (self._record.name, self._record.tell()) != (name, start_byte):
            self._record = self._archive.open(name)
            self._record.seek(start_byte)
        view = bytes_of(buffer)
        for start in range(0, len(view), _CHUNK_BYTES):
            chunk = view[start : start + _CHUNK_BYTES]
            chunk[:] = self._record.read(len(chunk))

    def _without_tensors(self) -> io.BytesIO:
        """Return a zip of just the pickle, so that only zipfile ever reads the file and judges whether it is whole."""
        small = io.BytesIO()
        with zipfile.ZipFile(small, "w") as archive:
            for record in ("data.pkl", "version"):
                archive.writestr(f"archive/{record}", self._read(record))
        small.seek(0)
        return small

    def _has(self, record: str) -> bool:
        return f"{self._folder}/{record}" in self._archive.NameToInfo

    def _read(self, record: str) -> bytes:
        return self._archive.read(f"{self._folder}/{record}")

    def _damaged(self, reason: object) -> DamagedError:
        return DamagedError(f"{self.location} is damaged, or is not a checkpoint ({reason}).")

    @contextmanager
    def _detecting_damage(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # zipfile has many, since a flipped bit can make a member look compressed.
            raise self._file.failure or self._damaged(error) from None

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        """For work on bytes that have matched their checksums, where an error is no sign of damage."""
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:
            raise self._file.failure or self._explain(error) from None

    def _explain(self, error: Exception) -> UsageError:
        if self._checks_late:
            return LateDamageError(f"{self.location} cannot be loaded ({error}).")
        if isinstance(error, zipfile.BadZipFile):
            return ReadError(
                f"{self.location} matched its checksums, and then gave other bytes ({error}). Check the disk, and "
                "that nothing else writes to the file. Then run the same command again."
            )
        if isinstance(error, pickle.UnpicklingError):
            advice = "If you trust the classes in it, allow them with torch.serialization.add_safe_globals."
        else:
            advice = "Check that there is enough memory, and that torch is not older than the one that saved it."
        return UsageError(f"{self.location} matches its checksums, but cannot be loaded. {advice} The error: {error}")
