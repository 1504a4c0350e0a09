"""The run folder during one call, as rank 0 uses it."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from dtrainer.checkpoint.shared_reading import ranks_that_cannot_see
from dtrainer.distributed import World
from dtrainer.distributed.heartbeat import Heartbeat
from dtrainer.errors import FolderTakenError, UsageError, advice_for, name_ranks
from dtrainer.loggers.launches import RunRecords
from dtrainer.metrics import media_files
from dtrainer.metrics.files import MetricsFiles
from dtrainer.metrics.media import Media
from dtrainer.metrics.rows import Row
from dtrainer.storage import Storage, linked_folders, make_claim
from dtrainer.storage.names import CHECKPOINTS

MISSING_WAIT_S = 30.0
"""How long a folder stays missing if no save is due. Whoever deleted it may be starting another job there."""


class RunFolder:
    """Owns the folder, and keeps the files beside the checkpoints complete, even if the folder gets deleted."""

    def __init__(self, storage: Storage, heartbeat: Heartbeat) -> None:
        self.metrics, self.records = MetricsFiles(storage, heartbeat), RunRecords(storage)
        self._storage, self._heartbeat, self._ownership = storage, heartbeat, make_claim(storage)

    def claim(self, cleanup: ExitStack, notice: Callable[[str], None]) -> None:
        """Keep other jobs out until `cleanup` closes.

        Args:
            cleanup: Gives the folder up.
            notice: Tells the user about a wait for a job that may be dead.
        """
        has_told = False

        def while_waiting(message: str) -> None:
            nonlocal has_told
            self._heartbeat("waiting for the run folder")
            if message and not has_told:
                has_told = True
                notice(message)

        cleanup.push(self._close)
        self._ownership.claim(while_waiting)
        linked_folders.claim(self._storage, (CHECKPOINTS, media_files.FOLDER), self._last_run_dir)

    def check_shared(self, world: World) -> None:
        """On every rank, after rank 0's `claim`: raise an error on all of them unless they all see that folder."""
        self._heartbeat("checking that the ranks share the run folder")
        token, location = world.broadcast((self._ownership.token_name, self._storage.address))
        if ranks := ranks_that_cannot_see(self._storage, token, world):
            raise UsageError(
                f"Rank 0's run folder is {location}, and {name_ranks(ranks)} cannot see it. With dt.FSDP every rank "
                "writes its own shards there. Put run_dir on a file system that all machines share, such as NFS or "
                "Lustre, and give every rank the same run_dir."
            )

    def add_row_as_visitor(self, row: Row) -> list[str]:
        """Add a row without owning the folder, and return notices. `Claim.visit` says what this raises."""
        with self._ownership.visit():
            self.records.run_id()
            return MetricsFiles(self._storage, self._heartbeat).add_one(row)

    def add_media(self, item: Media) -> None:
        """Until the metrics files are open, this drops its item, as they do. A failure is only a warning."""
        if not self.metrics.is_open:
            return
        try:
            media_files.write(self._storage, item)
        except OSError as error:
            # The text is the same each time, so Python shows it once.
            reason = error.strerror or type(error).__name__
            warnings.warn(
                f"Cannot write texts and images to {self._storage.location('media')}: {reason}.", stacklevel=1
            )

    def add_media_as_visitor(self, item: Media) -> list[str]:
        """Like `add_row_as_visitor`."""
        with self._ownership.visit():
            self.records.run_id()
            media_files.make_room(self._storage, item)
            media_files.write(self._storage, item)
        return []

    def needs_save(self) -> bool:
        """Return whether something has happened to the folder that `prepare_for_save` should deal with now."""
        missing_since_s = self._ownership.missing_since_s
        is_overdue = missing_since_s is not None and time.monotonic() - missing_since_s > MISSING_WAIT_S
        return is_overdue or self._ownership.is_taken

    def prepare_for_save(self, is_last: bool) -> None:
        """Make the folder again if it is gone, and write all rows so far, since a resume will not repeat them.

        Args:
            is_last: No training follows, so the save may wait for a store that seems to be down.

        Raises:
            FolderTakenError: It is another job's folder now.
        """
        if self._ownership.is_missing():
            if self.records.has_another_run():
                raise self._ownership.taken_error("one with another .run_id")
            self._ownership.claim_again()
            warnings.warn(f"{self._storage.location()} was deleted or moved, so it is made again.", stacklevel=2)
        self.records.write_missing()
        self.metrics.flush()
        if not is_last:
            self._ownership.raise_if_unreachable()

    def sync(self) -> None:
        self.metrics.sync()

    def delete_partial_files(self) -> None:
        self.metrics.delete_partial_files()
        self.records.delete_partial_files()

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Turn an error of the storage in the `with` block into one that all ranks can raise, with advice."""
        try:
            yield
        except FolderTakenError:
            raise
        except OSError as error:
            message = f"Cannot use the run folder {self._storage.location()}: {error}."
            raise UsageError(f"{message} {advice_for(error)}, and run again.") from None

    def _last_run_dir(self) -> str | None:
        """Return where the last launch ran. In a copy of a run folder, that is the original."""
        launches = self.records.launches()
        return launches[-1].get("run_dir") if launches else None

    def _close(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            self.metrics.close()
        finally:
            self._ownership.release(has_failed=error_type not in (None, SystemExit))
