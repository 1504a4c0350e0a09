"""Under FSDP, every rank opens a checkpoint's shard files, and the ranks divide their verification among them."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from dtrainer.checkpoint.folder import CheckpointFolder
from dtrainer.checkpoint.format import FileRecord, ShardFiles
from dtrainer.checkpoint.sharded.checked_files import verify_files
from dtrainer.checkpoint.sharded.shard_file import ShardReader
from dtrainer.distributed import World
from dtrainer.errors import Mistake, UsageError, name_ranks
from dtrainer.storage import Storage, open_storage

T = TypeVar("T")

VISIBLE_WITHIN_S = 5.0
"""How long a network file system may take to show one machine a file that another has written."""


def ranks_that_cannot_see(storage: Storage, name: str, world: World) -> list[int]:
    """Every rank calls this with its own storage, and gets the ranks for which the file does not exist."""
    end_s = time.monotonic() + VISIBLE_WITHIN_S
    while not (is_visible := _can_open(storage, name)) and time.monotonic() < end_s:
        world.heartbeat()
        time.sleep(0.1)
    return [rank for rank, sees in enumerate(world.gather_from_each(is_visible)) if not sees]


def _can_open(storage: Storage, name: str) -> bool:
    try:
        # Listing the folder makes NFS forget that the file was missing.
        storage.list(name.rpartition("/")[0])
        return storage.size(name) is not None
    except OSError:
        return False


class SharedReading:
    """Every rank calls each method.

    Args:
        world: The ranks.
        folder: The run's checkpoints, as this rank reaches them. Any other checkpoint has rank 0's path on all ranks.
    """

    def __init__(self, world: World, folder: CheckpointFolder) -> None:
        self._world, self._folder = world, folder
        self._run_dir_on_main = world.broadcast(str(folder.storage.address))

    def run_on_main(self, read: Callable[[], T]) -> T:
        """Like `World.run_on_main`. Whenever `read` has the folder verify a checkpoint's files, all ranks do a part.

        Rank 0 therefore decides by itself what follows from a damaged checkpoint, as it does without FSDP.
        """
        if not self._world.is_main:
            self._verify_on_request()
        return self._world.run_on_main(lambda: self._read_with_requests(read))

    def _read_with_requests(self, read: Callable[[], T]) -> T:
        """On rank 0: broadcast a request for each checkpoint to verify, and then None."""
        world = self._world

        def verify_on_all(storage: Storage, folder: str, records: Sequence[FileRecord], _: object) -> None:
            self._verify(*world.broadcast((str(storage.address), folder, records)))

        try:
            with self._folder.verifying_with(verify_on_all):
                result = read()
        except Mistake:
            world.broadcast(None)
            raise
        world.broadcast(None)
        return result

    def _verify_on_request(self) -> None:
        """On the other ranks: answer those requests."""
        while request := self._world.broadcast(None):
            with suppress(Mistake):  # Rank 0 has this error too.
                self._verify(*request)

    def open_shards(self, files: ShardFiles) -> ShardReader:
        return ShardReader(self._storage_at(files.root), files, self._world.heartbeat)

    def _verify(self, root: str, folder: str, records: Sequence[FileRecord]) -> None:
        world, storage = self._world, self._storage_at(root)
        world.heartbeat("reading a checkpoint")
        if ranks := ranks_that_cannot_see(storage, f"{folder}/{records[-1].name}", world):
            raise UsageError(
                f"Rank 0 sees the checkpoint {storage.location(folder)}, but {name_ranks(ranks)} cannot. With dt.FSDP "
                "every rank reads its own shards. Put the checkpoint on a file system that all machines share."
            )
        world.run_on_all(lambda: verify_files(storage, folder, records[world.rank :: world.size], world.heartbeat))

    def _storage_at(self, root: str) -> Storage:
        return self._folder.storage if root == self._run_dir_on_main else open_storage(root, self._world.heartbeat)
