"""Saves format 4: each rank writes its own shards in the background, and rank 0 completes the checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor

from dtrainer.checkpoint.folder import CheckpointFolder
from dtrainer.checkpoint.format import Checkpoint, FileRecord
from dtrainer.checkpoint.formats import SHARDED
from dtrainer.checkpoint.sharded.manifest import Manifest
from dtrainer.checkpoint.sharded.state import SplitState, split_state
from dtrainer.checkpoint.snapshot import SnapshotBuffers
from dtrainer.checkpoint.writer import ReportedError, WriteFailure
from dtrainer.distributed import World
from dtrainer.errors import name_ranks


class Destination(NamedTuple):
    """Where one save goes."""

    name: str
    token: str


class ShardedSaver:
    """The steps of a save under FSDP, which the `Checkpointer` calls in the order in which they are defined here.

    With HSDP, only the ranks of the first replica write. Rank 0 also writes everything that is not sharded.
    """

    def __init__(self, folder: CheckpointFolder, world: World, buffers: SnapshotBuffers) -> None:
        self._folder, self._world, self._buffers = folder, world, buffers
        self._reports = world.open_reports()

    def reserve(self, states: dict[str, Any]) -> Callable[[], None]:
        """On every rank: see `SnapshotBuffers.reserve`."""
        split = split_state(states, self._world)
        return self._buffers.reserve(self._to_write(split), placeholders=split.sharded)

    def take_snapshot(self, states: dict[str, Any]) -> SplitState:
        """On every rank: copy what this rank will write."""
        split = split_state(states, self._world)
        taken = self._world.run_on_all(lambda: self._buffers.take(self._to_write(split), placeholders=split.sharded))
        own_parts = taken.pop("own_parts")
        return split._replace(states=taken, own_parts=own_parts)

    def _to_write(self, split: SplitState) -> dict[str, Any]:
        own_parts = split.own_parts if self._world.rank < split.writers else {}
        return {**(split.states if self._world.is_main else {}), "own_parts": own_parts}

    def begin(self, step: int) -> Destination:
        """On rank 0, before any rank writes."""
        name = self._folder.make_room(step, SHARDED)
        return Destination(name, SHARDED.begin(self._folder.storage, name))

    def write_and_report(self, snapshot: SplitState, destination: Destination) -> None:
        """In the background thread of each rank but rank 0."""
        if self._world.rank >= snapshot.writers:
            return

        def heartbeat() -> None:
            self._world.heartbeat()
            self._reports.show_progress(destination.token)

        try:
            report: dict[str, Any] = {"file": self._write_shard(snapshot, destination, heartbeat)}
        except Exception as error:
            report = {"failure": WriteFailure.of(error)}
        self._reports.send(destination.token, report)

    def write_and_commit(
        self, checkpoint: Checkpoint, snapshot: SplitState, destination: Destination, sync_rows: Callable[[], None]
    ) -> None:
        """In rank 0's background thread: write its files, wait for those of the other ranks, and write the manifest."""
        storage, (name, token), heartbeat = self._folder.storage, destination, self._world.heartbeat
        others = range(1, snapshot.writers)
        reports = None
        try:
            try:
                sync_rows()
                state_file = SHARDED.write_state(
                    checkpoint, snapshot.sharded, snapshot.boxes, storage, name, token, heartbeat
                )
                own_file = self._write_shard(snapshot, destination, heartbeat)
            finally:
                reports = self._reports.collect(token, others, heartbeat)
            _raise_first_failure(dict(zip(others, reports, strict=True)))
            shard_files = [own_file, *(FileRecord(*report["file"]) for report in reports)]
            SHARDED.commit(Manifest(checkpoint.step, state_file, shard_files), storage, name)
            self._folder.remember_written(name)
        finally:
            # The marker must stay if a rank may still be writing. The next launch deletes whatever is left here.
            if reports is not None:
                with suppress(OSError):
                    SHARDED.clean_up(storage, name)

    def hand_over_reports(self) -> None:
        """In every rank's training thread, once the other ranks than rank 0 have waited for their writes."""
        self._reports.hand_over()

    def stop_waiting_soon(self) -> None:
        """Call this when the launch is ending, so that rank 0 does not wait for a rank that has died."""
        self._reports.stop_waiting_soon()

    def _write_shard(self, snapshot: SplitState, destination: Destination, heartbeat: Callable[[], None]) -> FileRecord:
        parts: list[Tensor] = list(snapshot.own_parts.values())
        index, count = self._world.rank, snapshot.writers
        storage = self._folder.storage
        return SHARDED.write_shard(parts, index, count, storage, destination.name, destination.token, heartbeat)


def _raise_first_failure(reports: dict[int, Any]) -> None:
    failures = {rank: WriteFailure(*report["failure"]) for rank, report in reports.items() if "failure" in report}
    if failures:
        reason, advice = next(iter(failures.values()))
        raise ReportedError(WriteFailure(f"{reason} (on {name_ranks(failures)})", advice))
