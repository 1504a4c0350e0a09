"""Formats 2 and 4: a folder with a file for each shard, a state file, and a manifest. See `docs/formats.md`.

The state file has the keys of format 1, with a meta tensor in the place of each sharded tensor. Its key `sharded` lists
those in the order of the shard files, and `boxes` says which part of each is in which file.

The names of these files have a token that is new for each save. So a second save of one step overwrites nothing but the
manifest. During a save or a deletion the folder has a marker file, which tells what a killed job left from a checkpoint
that has lost its manifest.
"""

from __future__ import annotations

import errno
import posixpath
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from dtrainer.boxes import Box
from dtrainer.checkpoint.format import (
    Checkpoint,
    CheckpointFormat,
    DamagedError,
    FileRecord,
    MissingCheckpointError,
    Read,
    ReadError,
    ShardFiles,
    TensorReader,
    VerifyFiles,
)
from dtrainer.checkpoint.late_checks import verifies_first
from dtrainer.checkpoint.retrying_file import RetryingFile, retry
from dtrainer.checkpoint.sharded.checked_files import ChecksumWriter, check_sizes
from dtrainer.checkpoint.sharded.manifest import DATA_FILE, VERSION, Manifest, parse_manifest
from dtrainer.checkpoint.sharded.shard_file import ShardReader, boxes_of_format_2, write_shard_file
from dtrainer.checkpoint.single_file import format as format1
from dtrainer.checkpoint.single_file import torch_file
from dtrainer.checkpoint.single_file.torch_reader import TorchReader
from dtrainer.errors import UsageError
from dtrainer.storage import Storage

MANIFEST, MARKER = "manifest.json", ".incomplete"
_NAME = re.compile(r"step-(\d{8,})")


class ShardedFormat(CheckpointFormat):
    def name_for(self, step: int) -> str:
        return f"step-{step:08d}"

    def step_of(self, name: str) -> int | None:
        match = _NAME.fullmatch(name)
        return int(match[1]) if match else None

    def is_saved(self, storage: Storage, name: str) -> bool:
        if storage.read_link(name) is not None and not storage.exists(name):
            return True  # Its disk may not be mounted, and a resume must not pass over it in silence.
        files = _files_in(storage, name)
        if any(map(DATA_FILE.fullmatch, files)):
            return MANIFEST in files or MARKER not in files
        # A folder of the user's may have a step's name and a manifest too.
        return MANIFEST in files and b'"crc32"' in storage.read_bytes(f"{name}/{MANIFEST}")

    def has_own_files(self, storage: Storage, name: str) -> bool:
        """Return whether `name` is a folder with any file that only this format writes."""
        return any(file == MARKER or DATA_FILE.fullmatch(file) for file in _files_in(storage, name))

    def files_of(self, storage: Storage, name: str) -> list[str]:
        """Return the names of a checkpoint's files, without the user's. Without a manifest it has none."""
        files = _files_in(storage, name)
        return [MANIFEST, *filter(DATA_FILE.fullmatch, files)] if MANIFEST in files else []

    def fingerprint(self, storage: Storage, name: str) -> object:
        return storage.read_bytes(f"{name}/{MANIFEST}") or None

    # Reading

    def read(
        self,
        storage: Storage,
        name: str,
        heartbeat: Callable[[], None],
        only: Collection[str] | None,
        verify_files: VerifyFiles,
    ) -> Checkpoint:
        # A live run may move last.pt while its files are being read.
        target = storage.read_link(name) or ""
        folder = name if self.step_of(target) is None else posixpath.join(posixpath.dirname(name), target)
        manifest = self._read_manifest(storage, folder, heartbeat)
        try:
            check_sizes(storage, folder, manifest.files, heartbeat)
            # Format 2 has no checksums of blocks, with which a shard could be verified while it is read.
            is_whole = manifest.version == 2 or verifies_first(storage)
            verify_files(storage, folder, manifest.files if is_whole else [manifest.state], heartbeat)
            checkpoint = _open(storage, folder, manifest, heartbeat, only, is_whole)
        except UsageError as error:
            if self._read_manifest(storage, folder, heartbeat) != manifest:
                raise MissingCheckpointError(
                    f"{storage.location(name)} was saved again while it was being read. Run the same command again."
                ) from None
            if isinstance(error, MissingCheckpointError):
                files = retry(lambda: _files_in(storage, folder), heartbeat)
                if missing := [record.name for record in manifest.files if record.name not in files]:
                    raise DamagedError(f"{storage.location(name)} is damaged (it lacks {missing[0]}).") from None
            raise
        checkpoint.location = storage.location(name)
        return checkpoint

    def read_summary(self, storage: Storage, name: str) -> Checkpoint | None:
        try:
            manifest = self._read_manifest(storage, name, lambda: None)
            with TorchReader(storage, f"{name}/{manifest.state.name}", lambda: None) as opened:
                return format1.summarize(opened, manifest.version)
        except ReadError:
            raise
        except UsageError:
            return None  # `read` says what is wrong, if the checkpoint is used.

    def _read_manifest(self, storage: Storage, name: str, heartbeat: Callable[[], None]) -> Manifest:
        try:
            with RetryingFile(storage, f"{name}/{MANIFEST}", heartbeat) as file:
                return parse_manifest(file.read(), file.location)
        except MissingCheckpointError:
            if retry(lambda: storage.is_folder(name) and self.is_saved(storage, name), heartbeat):
                raise DamagedError(f"{storage.location(name)} is damaged (it lacks {MANIFEST}).") from None
            raise MissingCheckpointError(
                f"{storage.location(name)} is not a complete checkpoint: it does not exist, or its save or deletion "
                "has not finished. Check the path, or choose another checkpoint."
            ) from None

    # Writing. A save calls these in this order, and then `clean_up`.

    def begin(self, storage: Storage, name: str) -> str:
        """Mark the folder before any rank writes to it, and return the token for the names of this save's files."""
        storage.mark(f"{name}/{MARKER}")
        return secrets.token_hex(4)

    def write_shard(
        self,
        tensors: Sequence[Tensor],
        index: int,
        count: int,
        storage: Storage,
        name: str,
        token: str,
        heartbeat: Callable[[], None],
    ) -> FileRecord:
        return write_shard_file(tensors, storage, name, f"shard-{index:05d}-of-{count:05d}-{token}.bin", heartbeat)

    def write_state(
        self,
        checkpoint: Checkpoint,
        sharded: Sequence[Tensor],
        boxes: Sequence[Sequence[Box]],
        storage: Storage,
        name: str,
        token: str,
        heartbeat: Callable[[], None],
    ) -> FileRecord:
        """`sharded` has the meta tensors in `checkpoint.states`, in the order that `write_shard` gets their parts."""
        contents = {**format1.to_file(checkpoint), "format": VERSION, "sharded": list(sharded), **_store(boxes)}
        file_name = f"state-{token}.pt"
        with storage.write(f"{name}/{file_name}") as file:
            writer = ChecksumWriter(file, heartbeat)
            torch_file.save_to(writer, contents, heartbeat)
        return writer.record(file_name)

    def commit(self, manifest: Manifest, storage: Storage, name: str) -> None:
        """Make the checkpoint complete, unless a file has been lost since its rank wrote it."""
        for record in manifest.files:
            if not storage.confirm(f"{name}/{record.name}", record.size_bytes):
                raise OSError(errno.EIO, f"{storage.location(f'{name}/{record.name}')} was written and then lost")
        storage.write_bytes(f"{name}/{MANIFEST}", manifest.to_bytes())

    # Deleting

    def delete(self, storage: Storage, name: str) -> None:
        # In one atomic step, the folder stops being a checkpoint and is marked for clean-up. It needs no disk space.
        storage.rename(f"{name}/{MANIFEST}", f"{name}/{MARKER}")
        self.clean_up(storage, name)

    def clean_up(self, storage: Storage, name: str) -> None:
        """Delete the marker, and the files of this format that the manifest does not list. The user's files stay."""
        files = _files_in(storage, name)
        try:
            listed = self._read_manifest(storage, name, lambda: None).files if MANIFEST in files else []
        except UsageError:
            return  # It is not known which files the checkpoint needs.
        for file in set(filter(DATA_FILE.fullmatch, files)) - {record.name for record in listed}:
            storage.delete(f"{name}/{file}")
        storage.delete_partial_files(name, lambda file: file in (MANIFEST, MARKER) or bool(DATA_FILE.fullmatch(file)))
        storage.delete(f"{name}/{MARKER}")
        storage.delete_empty_folder(name)

    def clean_up_after_kill(self, storage: Storage, name: str) -> None:
        """Call `clean_up` if a save or a deletion was under way in this folder."""
        if storage.read_link(name) is not None or not storage.is_folder(name):
            return
        if MARKER in storage.list(name) or not self.is_saved(storage, name):
            self.clean_up(storage, name)


class _Reader(TensorReader):
    """Reads each tensor from the state file or from the shard files."""

    def __init__(self, state: TorchReader, shards: ShardReader) -> None:
        self._state, self._shards = state, shards

    def expect(self, tensors: Iterable[Tensor]) -> None:
        self._state.expect(saved for saved in tensors if not self._shards.has(saved))

    def fill(self, reads: Sequence[Read]) -> None:
        self._state.fill([read for read in reads if not self._shards.has(read.saved)])
        self._shards.fill([read for read in reads if self._shards.has(read.saved)])

    def close(self) -> None:
        self._state.close()
        self._shards.close()


def _open(
    storage: Storage,
    folder: str,
    manifest: Manifest,
    heartbeat: Callable[[], None],
    only: Collection[str] | None,
    is_verified: bool,
) -> Checkpoint:
    with ExitStack() as closing_on_error:
        opened = closing_on_error.enter_context(TorchReader(storage, f"{folder}/{manifest.state.name}", heartbeat))
        checkpoint = format1.summarize(opened, manifest.version)
        file, unread = opened.load()
        checkpoint.states = format1.read_states(file, only)
        checkpoint.size_bytes = sum(record.size_bytes for record in manifest.files)
        checkpoint.unread = [*unread, *file["sharded"]]
        names = [record.name for record in manifest.shards]
        boxes = _boxes_in(file, manifest)
        checkpoint.shard_files = ShardFiles(
            str(storage.address), folder, names, file["sharded"], boxes, manifest.version, is_verified
        )
        shards = ShardReader(storage, checkpoint.shard_files, heartbeat)
        closing_on_error.callback(shards.close)
        shards.open_early()
        checkpoint.reader = _Reader(opened, shards)
        closing_on_error.pop_all()
    return checkpoint


def _store(boxes: Sequence[Sequence[Box]]) -> dict[str, Any]:
    """Tensors of one shape mostly have the same boxes, which are stored once."""
    numbers = {each: number for number, each in enumerate(dict.fromkeys(map(tuple, boxes)))}
    return {
        "boxes": [[tuple(box) for box in each] for each in numbers],
        "boxes_of": [numbers[tuple(each)] for each in boxes],
    }


def _boxes_in(file: dict[str, Any], manifest: Manifest) -> list[list[Box]]:
    if manifest.version == 2:
        shapes = [tensor.shape for tensor in file["sharded"]]
        by_shape = {shape: boxes_of_format_2(shape, len(manifest.shards)) for shape in set(shapes)}
        return [by_shape[shape] for shape in shapes]
    distinct = [[Box(*box) for box in each] for each in file["boxes"]]
    return [distinct[number] for number in file["boxes_of"]]


def _files_in(storage: Storage, name: str) -> list[str]:
    return storage.list(name) if storage.is_folder(name) else []
