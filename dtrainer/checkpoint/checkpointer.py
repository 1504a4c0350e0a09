"""Saves a run's objects while training continues, and restores them on a resume."""

from __future__ import annotations

import functools
import os
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

from dtrainer.checkpoint.folder import CheckpointFolder
from dtrainer.checkpoint.format import BestCheckpoints, Checkpoint, MakeShard
from dtrainer.checkpoint.loader import CheckpointLoader, LoadTargets
from dtrainer.checkpoint.rescue import NoRunFolder, RescueStorage
from dtrainer.checkpoint.retention import Retention
from dtrainer.checkpoint.saver import Saver, Stateful
from dtrainer.checkpoint.sharded_save import Destination, ShardedSaver
from dtrainer.checkpoint.snapshot import SnapshotBuffers
from dtrainer.checkpoint.writer import BackgroundWriter, WriteFailure
from dtrainer.distributed import World
from dtrainer.errors import FolderTakenError, SaveError
from dtrainer.state import TrainingState

_FIRST_RETRY_S = 5.0
_LONGEST_RETRY_S = 300.0


class RunFolder(Protocol):
    """The rest of the run folder, which must be complete before a checkpoint is. `calls/run_folder.py` has it."""

    def needs_save(self) -> bool: ...
    def prepare_for_save(self, is_last: bool) -> None: ...
    def sync(self) -> None: ...


class Rankings(Protocol):
    """The callbacks, which say which checkpoints are the best. `Callback` documents the methods."""

    def get_checkpoint_ranking(self) -> BestCheckpoints: ...
    def forget_missing_checkpoints(self, saved_steps: Sequence[int]) -> None: ...


class Checkpointer(Saver):
    """Decides what a checkpoint contains, when it is complete, which ones stay, and which one a run resumes from.

    A launch first calls `load_for_resume`. Without FSDP, only rank 0 touches the folder.

    Args:
        folder: Where the checkpoints are.
        world: The ranks.
        state: Gives each checkpoint its step, epoch and seed.
        keep_newest: How many of the newest checkpoints stay.
        rankings: Names the others that must stay.
        run_folder: Brought up to date before each checkpoint.
        make_shard: Given only under FSDP. Checkpoints then have format 4, and each rank writes and reads its shards.
    """

    def __init__(
        self,
        folder: CheckpointFolder,
        world: World,
        state: TrainingState,
        keep_newest: int,
        rankings: Rankings,
        run_folder: RunFolder,
        make_shard: MakeShard | None = None,
    ) -> None:
        super().__init__(world, is_sharded=make_shard is not None)
        self._folder = folder
        self._state = state
        self._run_folder = run_folder
        self._keep_newest = keep_newest
        self._rankings = rankings
        self._retention = Retention(rankings.get_checkpoint_ranking, saved={})
        self._buffers, self._writer = SnapshotBuffers(world.heartbeat), BackgroundWriter()
        self._make_shard = make_shard
        self._sharded = ShardedSaver(folder, world, self._buffers) if make_shard else None
        self._retry_at_s: float | None = None
        self._retry_delay_s = _FIRST_RETRY_S
        self._is_prepared = False

    # Resuming

    def load_for_resume(
        self, fallback: str | os.PathLike[str] | None, cleanup: ExitStack, starts_anew: bool = False
    ) -> None:
        """Load the checkpoint to resume from, if there is one.

        That is the folder's newest undamaged checkpoint or, if the folder has none, the one at the path `fallback`.
        With `starts_anew`, the folder's checkpoints are ignored.
        """

        def read() -> Checkpoint | None:
            checkpoint = None if starts_anew else self._folder.read_newest()
            if checkpoint is None and fallback is not None:
                return self._folder.read_path(fallback)
            return checkpoint

        self._loader = CheckpointLoader(self._world, read, cleanup, self._make_shard, self._folder)
        if checkpoint := self._loader.checkpoint:
            self.resumed_from = checkpoint.location
            self.sharded_tensors = checkpoint.sharded_tensors()
            settings = self._loader.peek("settings") or {}
            self._retention = Retention(
                self._rankings.get_checkpoint_ranking, checkpoint.best, settings.get("keep_checkpoints", 0)
            )

    def peek(self, name: str) -> Any:
        return self._loader.peek(name)

    def register_and_restore(
        self, name: str, obj: Stateful, targets: LoadTargets | None = None, keys: Collection[str] | None = None
    ) -> None:
        super().register_and_restore(name, obj)
        if self._loader.has(name):
            obj.load_state_dict(self._loader.take(name, targets, keys))

    def saved_steps(self) -> list[int]:
        return self._world.run_on_main(self._folder.steps)

    def clean_up(self) -> None:
        """On rank 0 only, before training: finish what a killed launch may have left half done in the folder."""
        self._folder.start_writing()
        self._retention.start_launch(self._state.step, self._folder.steps(), self._keep_newest)
        self._folder.update(self._keep_newest, self._retention.rankings())

    # Saving

    def reserve_memory(self, *names: str) -> None:
        states = {name: self._objects[name].state_dict() for name in names}
        if self._sharded:
            self._writer.wait()
            self._writer.start(self._sharded.reserve(states))
        elif self._world.is_main:
            self._writer.wait()
            self._writer.start(self._buffers.reserve(states))

    def save(self) -> None:
        """Take a snapshot of all registered objects, and start writing it in the background.

        Raises:
            FolderTakenError: Another job has taken over the run folder.
        """
        self._save(waits=False)

    def _save(self, waits: bool) -> None:
        self._world.heartbeat("saving a checkpoint")
        self._wait_for_other_ranks_writes()
        steps_left = self._world.run_on_main(lambda: self._prepare_folder(is_last=waits))
        if steps_left is not None:
            self._rankings.forget_missing_checkpoints([*steps_left, self._state.step])
        states = self.collect_states()
        if self._sharded:
            self._start_sharded_write(self._sharded, states)
        else:
            self._world.run_on_main(lambda: self._start_write(states, waits))

    def save_and_wait(self) -> None:
        """Make the launch's last save. If that fails twice, raise `SaveError` on all ranks."""
        if (failure := self._try_last_save()) is None:
            return
        raise SaveError(
            f"The last checkpoint, of step {self._state.step}, could not be saved in {self._folder.location}: "
            f"{failure.reason}. No older one was deleted. {failure.advice}, and run the same command again."
            f"{self._rescue()}"
        )

    def _rescue(self) -> str:
        """Save to the local disk if the run folder is elsewhere, and return what the error says of that."""
        if (path := self._world.run_on_main(self._folder.storage.make_rescue_folder)) is None:
            return ""
        folder = CheckpointFolder(RescueStorage(path), self._world.heartbeat)
        local = Checkpointer(folder, self._world, self._state, 1, self._rankings, NoRunFolder(), self._make_shard)
        local._objects = self._objects
        local._retention = self._retention
        self._buffers.take({})  # Frees the memory of the last snapshot.
        if failure := local._try_last_save():
            return f" It could not be saved in {path} either: {failure.reason}."
        location = self._world.run_on_main(lambda: folder.storage.location(folder.name_of(self._state.step)))
        on_each = " Each machine has the shards of its own ranks there, so copy them into one folder." * bool(
            self._make_shard
        )
        return (
            " That trains the steps since the last save again. But the checkpoint has been saved on the local disk, "
            f"as {location}.{on_each} To continue from it instead, pass that path as resume, with a new run_dir."
        )

    def _try_last_save(self) -> WriteFailure | None:
        def wait_on_main() -> WriteFailure | None:
            self._writer.wait()
            return self._writer.take_error()

        # The second attempt is for a passing error, and for a folder that was deleted during the first.
        for _ in range(2):
            self._save(waits=True)
            self._wait_for_other_ranks_writes()
            if (failure := self._world.run_on_main(wait_on_main)) is None:
                break
        return failure

    def request_save_if_needed(self) -> None:
        """Warn if a background write has failed, and request another save after a delay. This does not communicate."""
        self._report_failed_write()
        is_retry_due = self._retry_at_s is not None and time.monotonic() >= self._retry_at_s
        if is_retry_due or self._run_folder.needs_save():
            self._retry_at_s = None
            self._world.sync.save_requested = True

    @contextmanager
    def keeping_best(self) -> Iterator[None]:
        before = self._rankings.get_checkpoint_ranking() if self._world.is_main else {}
        yield
        after = self._rankings.get_checkpoint_ranking() if self._world.is_main else {}
        for name, (steps, k) in reversed(before.items()):
            if steps and k and (steps, k) != after.get(name):
                self._retention.keep_for_good(name, self._state.step, (steps, k))

    def close(self) -> None:
        """Let a write that has started finish, even after an error, unless Ctrl-C was pressed twice."""
        if self._sharded:
            self._sharded.stop_waiting_soon()
        if not self._world.signals.interrupted_twice:
            self._writer.wait()

    def _report_failed_write(self) -> None:
        if failure := self._writer.take_error():
            warnings.warn(
                f"A checkpoint could not be saved in {self._folder.location}: {failure.reason}. {failure.advice}. No "
                f"older one was deleted. Training continues, and tries again within {self._retry_delay_s:g} s.",
                stacklevel=2,
            )
            self._retry_at_s = time.monotonic() + self._retry_delay_s
            self._retry_delay_s = min(2 * self._retry_delay_s, _LONGEST_RETRY_S)

    def _wait_for_other_ranks_writes(self) -> None:
        """Rank 0's write waits for theirs. If it did so here, the watchdog would blame it for another's stuck disk."""
        if self._sharded:
            if not self._world.is_main:
                self._writer.wait()
            self._sharded.hand_over_reports()

    def _prepare_folder(self, is_last: bool) -> list[int] | None:
        """Return the steps that are left if checkpoints have vanished. After a failure, no write is started."""
        # The new snapshot reuses the memory of the previous one, so that must have been written.
        self._writer.wait()
        try:
            self._run_folder.prepare_for_save(is_last)
            steps_left, error = self._folder.forget_lost(), None
        except FolderTakenError:
            raise
        except OSError as caught:
            steps_left, error = None, caught
        self._report_failed_write()
        self._retry_at_s, self._is_prepared = None, error is None
        if error:
            self._writer.set_error(error)
        return steps_left

    def _start_write(self, states: dict[str, Any], waits: bool) -> None:
        """With `waits`, write on this thread. The state cannot change meanwhile, which saves the memory for a copy."""
        if not self._is_prepared:
            return
        state, snapshot = self._state, self._buffers.take(states, shares=waits)
        checkpoint = Checkpoint(state.step, state.epoch, state.seed, snapshot, self._retention.rankings())

        def write() -> None:
            self._run_folder.sync()
            self._folder.write(checkpoint)

        write_and_update = self._and_update(write, checkpoint.best)
        if waits:
            self._writer.run(write_and_update)
        else:
            self._writer.start(write_and_update)

    def _start_sharded_write(self, saver: ShardedSaver, states: dict[str, Any]) -> None:
        state, snapshot = self._state, saver.take_snapshot(states)

        def begin() -> Destination | None:
            try:
                return saver.begin(state.step) if self._is_prepared else None
            except FolderTakenError:
                raise
            except OSError as error:
                self._writer.set_error(error)
                return None

        if (destination := self._world.run_on_main(begin)) is None:
            return
        if self._world.is_main:
            checkpoint = Checkpoint(state.step, state.epoch, state.seed, snapshot.states, self._retention.rankings())
            write = functools.partial(saver.write_and_commit, checkpoint, snapshot, destination, self._run_folder.sync)
            self._writer.start(self._and_update(write, checkpoint.best))
        else:
            self._writer.start(lambda: saver.write_and_report(snapshot, destination))

    def _and_update(self, write: Callable[[], None], best: BestCheckpoints) -> Callable[[], None]:
        def write_and_update() -> None:
            write()
            self._folder.update(self._keep_newest, best)
            self._retry_delay_s = _FIRST_RETRY_S

        return write_and_update
