"""One epoch's pass over a stream."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

from dtrainer.data import contents, workers
from dtrainer.data.sharding import EpochShard
from dtrainer.data.stream_states import StatefulBetweenEpochs, has_whole_state
from dtrainer.distributed import World
from dtrainer.seeding import reseed

END = object()
"""What `StreamReader.read` returns in place of a batch after the last one."""


class StreamReader:
    """Reads a stream batch by batch, seeding each one. It can save its position, and return to it on a resume."""

    def __init__(self, loader: Any, shard: EpochShard, is_sharded: bool, world: World) -> None:
        self.batches_read = 0
        self.digests: list[contents.Digest] = []
        """Those of a training epoch's batches 1, 2, 4, 8 and so on. The list is replaced, and never changed."""
        self._loader, self._shard, self._world = loader, shard, world
        # The shards of a sharded stream count as interleaved: rank r has batches r, r + world_size, and so on.
        self._first_idx, self._stride = (shard.rank, shard.world_size) if is_sharded else (0, 1)
        self._seeds, self._has_ended = shard.batch_seeds(), False
        self._iterator: Iterator[Any] = iter(())
        self._saves_loader = shard.is_training and has_whole_state(loader)
        self._state_at_start: Any = None
        """That of a loader whose state holds only between epochs. Inside one, it is read forward from there."""
        self.may_be_at_its_end = False
        """The loader got the state of an epoch's end. Some then yield nothing, until they are started again."""

    def open(self, saved: dict[str, Any] | None) -> None:
        """Start at the beginning, or at a position that `state_dict` returned."""
        self.batches_read, self._has_ended, self.digests = 0, False, []
        if saved and saved["ended"]:
            self.batches_read, self._has_ended = saved["batches_read"], True
            self.digests = saved.get("digests", [])
            if self._saves_loader and saved["loader"] is not None:
                self._loader.load_state_dict(saved["loader"])
            return
        reseed(self._shard.seed_for("stream", self._first_idx), self._world.device)
        if not saved:
            if self._saves_loader and isinstance(self._loader, StatefulBetweenEpochs):
                self._state_at_start = copy.deepcopy(self._loader.state_dict())
            self._iterator = workers.start(self._loader)
            return
        if self._saves_loader and saved.get("at_start") is not None:
            self._state_at_start = saved["at_start"]
            self._loader.load_state_dict(copy.deepcopy(self._state_at_start))
        elif self._saves_loader and saved["loader"] is not None:
            self._loader.load_state_dict(saved["loader"])
            self.batches_read, self.digests = saved["batches_read"], saved.get("digests", [])
        with self._world.heartbeat.no_timeout("restoring a stream"):
            self._iterator = workers.start(self._loader)
        self.skip_to(saved["batches_read"])

    def skip_to(self, batches_read: float) -> None:
        """Read and discard batches until that many have been read, the stream ends or a stop signal arrives."""
        with self._world.heartbeat.no_timeout("reading a stream forward to the saved position"):
            while self.batches_read < batches_read and not self._world.signal_seen:
                if self.read()[1] is END:
                    return

    def read(self) -> tuple[int, Any]:
        """Return the next `batch_idx` and batch. The batch is `END` after the stream's end or the shard's limit."""
        batch_idx, limit = self._first_idx + self.batches_read * self._stride, self._shard.limit
        if self._has_ended or (limit is not None and batch_idx >= limit):
            return batch_idx, END
        reseed(self._seeds.for_loading(batch_idx), self._world.device)
        batch = next(self._iterator, END)
        if batch is END and self.may_be_at_its_end and not self.batches_read:
            self.may_be_at_its_end = False
            self.close()
            self.open(None)
            return self.read()
        if batch is END:
            self._has_ended = True
        else:
            self.batches_read += 1
            if self.batches_read == 2 ** len(self.digests) and self._shard.is_training:
                self.digests = [*self.digests, contents.digest(batch)]
        return batch_idx, batch

    def state_dict(self) -> dict[str, Any]:
        """Return the position. It is taken at every step, because at a save the prefetcher has read further."""
        loader = copy.deepcopy(self._loader.state_dict()) if self._saves_loader else None
        position: dict[str, Any] = {"batches_read": self.batches_read, "ended": self._has_ended}
        if self._state_at_start is not None:
            position["at_start"] = self._state_at_start
        return {**position, "loader": loader, "digests": self.digests}

    def close(self) -> None:
        workers.end_epoch(self._loader, self._iterator)
        # A generator cleans up when its last reference goes.
        self._iterator = iter(())
