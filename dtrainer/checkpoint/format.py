"""A checkpoint in memory, and the interface to its bytes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtrainer.boxes import Box
from dtrainer.errors import UsageError
from dtrainer.storage import Storage

BestCheckpoints = dict[str, tuple[list[int], int]]
"""For each callback, by its name: the steps that it ranks, best first, and how many of their checkpoints to keep.

With 0, all of the steps stay and none counts as the best. See `retention.py`.
"""

MakeShard = Callable[[Tensor], Tensor]
"""Returns an empty `DTensor` with the shape and dtype of its argument, sharded like a parameter."""

NEWEST_VERSION = 4


class DamagedError(UsageError):
    """A checkpoint is truncated, or does not match its checksums."""


class MissingCheckpointError(UsageError):
    """A checkpoint's file does not exist."""


class ReadError(UsageError):
    """The storage did not deliver a checkpoint's bytes. The checkpoint itself may be intact."""


class LateDamageError(ReadError):
    """A checkpoint that was not verified first has failed a check while it was loaded. See `late_checks.py`."""


def check_not_newer(version: object, location: str) -> None:
    if isinstance(version, int) and version > NEWEST_VERSION:
        raise UsageError(
            f"{location} has format {version}, and this dtrainer reads formats up to {NEWEST_VERSION}. "
            "Upgrade dtrainer."
        )


class FileRecord(NamedTuple):
    """One file of a checkpoint that is a folder."""

    name: str
    size_bytes: int
    crc32: int


VerifyFiles = Callable[[Storage, str, Sequence[FileRecord], Callable[[], None]], None]
"""Does what `checked_files.verify_files` does, perhaps with the help of other ranks."""


class ShardFiles(NamedTuple):
    """What another rank needs to read a checkpoint's sharded tensors."""

    root: str
    """What `open_storage` takes to give the storage that has `folder`."""
    folder: str
    names: list[str]
    """One file for each shard."""
    tensors: list[Tensor]
    """Those of `Checkpoint.unread` that the files have, in their order there."""
    boxes: list[list[Box]]
    """For each of those tensors, the box that each file has."""
    version: int
    are_verified: bool


class Read(NamedTuple):
    """A request for some values of a tensor."""

    saved: Tensor
    """One of `Checkpoint.unread`."""
    box: Box
    target: Tensor
    """Gets the values. It has the box's shape, with any strides and dtype, and on any device."""


def bytes_of(tensor: Tensor) -> memoryview:
    """Return the memory of a contiguous tensor on the CPU."""
    return tensor.view(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(b"")


class TensorReader(ABC):
    """The open files of a checkpoint, which have the values of `Checkpoint.unread`."""

    def expect(self, tensors: Iterable[Tensor]) -> None:  # noqa: B027
        """Announce that the next calls of `fill` will read these tensors, in this order."""

    @abstractmethod
    def fill(self, reads: Sequence[Read]) -> None:
        """Fill the targets. Of a tensor that is not stored in shards, a box must be the whole or one of its `runs`.

        Raises:
            ReadError: The storage failed, or did not give the bytes that were verified.
        """

    @abstractmethod
    def close(self) -> None:
        """Close the files that are open."""


@dataclass
class Checkpoint:
    """What a checkpoint contains, whatever its format."""

    step: int
    epoch: int
    seed: int
    states: dict[str, Any]
    """The `state_dict()` of each object that was registered with the `Checkpointer`, by its name there."""
    best: BestCheckpoints

    # These describe a checkpoint that was read.
    location: str = ""
    version: int = 0
    size_bytes: int = 0
    unread: list[Tensor] = field(default_factory=list)
    """The tensors in `states` that have no values. They are contiguous, and on the meta device."""
    reader: TensorReader | None = None
    """Gives those values. The code in `loader.py` uses it, and closes it."""
    shard_files: ShardFiles | None = None
    """Only a checkpoint that is a folder has them."""

    def sharded_tensors(self) -> set[Tensor] | None:
        """Return those of `unread` that were sharded when they were saved, or None if the format does not say."""
        return None if self.shard_files is None else set(self.shard_files.tensors)


class CheckpointFormat(ABC):
    """Finds, reads and deletes the checkpoints of one format. Long reads call `heartbeat` as they make progress.

    Each format has its own methods for writing, since one rank writes a single file and many write a folder.
    """

    @abstractmethod
    def name_for(self, step: int) -> str:
        """Return the name of this step's checkpoint inside the `checkpoints` folder."""

    @abstractmethod
    def step_of(self, name: str) -> int | None:
        """Return the step for which `name_for` gives this name, or None if it is no such name."""

    @abstractmethod
    def is_saved(self, storage: Storage, name: str) -> bool:
        """Return whether something that has a step's name counts as a checkpoint, which may be a damaged one."""

    @abstractmethod
    def fingerprint(self, storage: Storage, name: str) -> object:
        """Return something quick to get that changes if the checkpoint is replaced, or None if it is missing."""

    @abstractmethod
    def delete(self, storage: Storage, name: str) -> None:
        """Delete a checkpoint. A kill meanwhile leaves either all of it, or nothing that counts as a checkpoint."""

    @abstractmethod
    def read(
        self,
        storage: Storage,
        name: str,
        heartbeat: Callable[[], None],
        only: Collection[str] | None,
        verify_files: VerifyFiles,
    ) -> Checkpoint:
        """Verify all of a checkpoint, and load everything but the values of its dense tensors.

        Its files stay open. Pass the result to `CheckpointLoader` or `read_all_tensors`, which read those values.
        In a bucket, they may be verified only then: see `late_checks.py`.
        With `only`, `states` has just those names. A format that has several files passes them to `verify_files`.

        Raises:
            MissingCheckpointError: The file does not exist.
            ReadError: The storage failed, also when it was tried again.
            DamagedError: The verification failed.
            UsageError: It is not a checkpoint that this release can read.
        """

    @abstractmethod
    def read_summary(self, storage: Storage, name: str) -> Checkpoint | None:
        """Return a checkpoint with empty `states`, quickly. Its tensors are neither read nor verified.

        The result is None if the file is missing, is seen to be damaged, or is not a checkpoint that `read` accepts.

        Raises:
            ReadError: The storage failed, also when it was tried again.
        """
