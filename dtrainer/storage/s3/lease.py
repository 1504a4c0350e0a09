"""One job's claim on a run folder in a bucket, and the changes that it makes to the index.

The index names its owner, who replaces it every few seconds. One that has not changed for the lease is taken to be
that of a dead job. If that job was only frozen, its next replacement fails, because the index is no longer the one that
it wrote. It deletes only objects that its own replacements have dropped, so it cannot harm its successor.
"""

from __future__ import annotations

import errno
import os
import secrets
import socket
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from dtrainer.errors import FolderInUseError, FolderTakenError, SaveError, StoreError, UsageError, advice_for, listing
from dtrainer.storage.base import CLAIM_ATTEMPTS, Claim
from dtrainer.storage.names import CHECKPOINTS, CONFIG
from dtrainer.storage.s3 import index as indexes
from dtrainer.storage.s3 import records
from dtrainer.storage.s3.bucket import Bucket, ConditionError, lease_s
from dtrainer.storage.s3.contents import Contents
from dtrainer.storage.s3.index import Index, Piece
from dtrainer.storage.s3.local_files import holding, local_files_of

_RENEWALS_PER_LEASE = 6
_REPLACE_ATTEMPTS = 5


class Lease(Claim):
    """While it is held, `index` is the folder as this job wants it, and `commit` makes the bucket's the same.

    Attributes:
        lock: Guards `index`, `changed` and the local copies. Nobody waits for the store while holding it.
        changed: The records whose local copies have changes, each with whether it was written anew.
        copies: The folder of the local copies, which is new for each claim.
    """

    copies: Path

    def __init__(self, bucket: Bucket) -> None:
        self.is_held = self.is_taken = False
        self.missing_since_s = None
        self.index, self.changed, self.lock = Index(), dict[str, bool](), threading.RLock()
        self._bucket, self._id, self._lease_s = bucket, secrets.token_hex(8), lease_s()
        self._etag: str | None = None
        self._stored_keys: set[str] = set()
        """Those that the bucket's index may have, or that this job has uploaded for it."""
        self._commit_lock = threading.Lock()
        self._failure: OSError | None = None
        self._taken_by, self._ended = "", threading.Event()

    @property
    def token_name(self) -> str:
        return f".owner-{self._id}"

    # Taking the folder

    def claim(self, while_waiting: Callable[[str], None]) -> None:
        for _ in range(CLAIM_ATTEMPTS):
            if self._try_to_take(self._wait_for_last_owner(while_waiting)):
                break
            time.sleep(secrets.randbelow(200) / 1000)
        else:
            raise self.contested_error()
        self._check_store()
        quiet = self._bucket.without_heartbeat()
        self._repeat(lambda: self.commit(quiet, is_renewal=True), self._lease_s / _RENEWALS_PER_LEASE)
        contents = Contents(self._bucket)
        if names := self._forget(contents.lost_keys(self.index)):
            warnings.warn(f"Objects of {listing(names)} have been deleted from {self._bucket.url}.", stacklevel=1)
        self._delete_remains(contents)
        self._repeat(lambda: self.upload_local_files(quiet, is_last=False), self._lease_s)

    @contextmanager
    def visit(self) -> Iterator[None]:
        found = indexes.read(self._bucket)
        if (owner := found and found[0].owner) and not _has_ended_here(owner):
            raise FolderInUseError(f"{owner['process']} may be using it")
        if not self._try_to_take(found):
            raise FolderInUseError("another job has just begun to use it")
        try:
            yield
        finally:
            self._give_up()

    def _wait_for_last_owner(self, while_waiting: Callable[[str], None]) -> tuple[Index, str] | None:
        """Return the bucket's index once its owner is known to be gone."""
        start_s, first = time.monotonic(), None
        while (found := indexes.read(self._bucket)) and (owner := found[0].owner) and not _has_ended_here(owner):
            first, waited_s, owners_lease_s = first or found[1], time.monotonic() - start_s, owner["lease_s"]
            # A restarted job may begin while its previous attempt is still exiting.
            if found[1] != first and waited_s > owners_lease_s / 3:
                raise FolderInUseError(
                    f"{self._bucket.url} is in use by a live run ({owner['process']}). Stop that run, or choose "
                    "another run_dir."
                )
            if found[1] == first and waited_s > owners_lease_s:
                break
            message = f"Waiting up to {owners_lease_s:g} s to see whether {owner['process']} is still running."
            while_waiting(message if waited_s > owners_lease_s / 10 else "")
            time.sleep(owners_lease_s / 30)
        return found

    def _try_to_take(self, found: tuple[Index, str] | None) -> bool:
        """Return False if another job was faster."""
        index, self._etag = found or (self._make_first_index(), None)
        self._stored_keys = index.keys()
        if config := self._bucket.head(CONFIG):  # The user has put it in the place of the last launch's.
            index.files[CONFIG] = [Piece(CONFIG, config.size)]
        index.owner = {"id": self._id, "process": f"process {os.getpid()} on {socket.gethostname()}"}
        index.owner |= {"pid": os.getpid(), "machine": _machine(), "lease_s": self._lease_s}
        index.files = {name: pieces for name, pieces in index.files.items() if not name.startswith(".owner-")}
        index.files[self.token_name] = []
        self.index, self.changed, self._ended = index, {}, threading.Event()
        self.copies = local_files_of(self._bucket.url).new_private_folder("records")
        try:
            self.commit()
        except FolderTakenError:
            self.is_taken = False
            return False
        self.is_held = True
        return True

    def _make_first_index(self) -> Index:
        has_checkpoints = any(key.startswith(CHECKPOINTS) for key in Contents(self._bucket).keys)
        if has_checkpoints and indexes.read(self._bucket) is None:
            raise UsageError(
                f"{self._bucket.url} has checkpoints, but not their index, {indexes.KEY}. If the folder is a copy, "
                f"copy that too. {indexes.WITHOUT_INDEX}"
            )
        return indexes.of_plain_objects(self._bucket)

    def _check_store(self) -> None:
        self.commit()  # This finds out in which form the store takes an ETag. The wrong one below then has that form.
        with suppress(ConditionError):
            self._bucket.put(indexes.KEY, self.index.to_bytes(), IfMatch=f'"{0:032x}"')
            raise UsageError(
                f"The store of {self._bucket.url} ignores If-Match, so it cannot keep two jobs from writing to one "
                "folder. Upgrade it, or use another store."
            )

    def _forget(self, lost_keys: set[str]) -> list[str]:
        with self.between_commits():
            return self.index.forget(lost_keys)

    def _delete_remains(self, contents: Contents) -> None:
        """Delete what broken uploads have left. No checkpoint of this job may be under way."""
        # If this succeeds, no other job had taken over when those were listed. So none of them is a successor's.
        self.commit()
        with self.between_commits():
            keys_in_use = self.index.keys()
        contents.delete_remains(keys_in_use)

    def _repeat(self, work: Callable[[], None], period_s: float) -> None:
        ended = self._ended

        def run() -> None:
            while not ended.wait(period_s) and not self.is_taken:
                try:
                    work()
                except (FolderTakenError, FileNotFoundError):
                    pass  # The next save deals with these.
                except OSError as error:
                    warnings.warn(f"{error}. Training continues, and what is not uploaded is kept.", stacklevel=1)

        threading.Thread(target=run, name="dtrainer-lease", daemon=True).start()

    # Changing it

    def commit(
        self, bucket: Bucket | None = None, added: dict[str, list[Piece]] | None = None, is_renewal: bool = False
    ) -> None:
        """Upload the records' changes, replace the index, and then delete the objects that it no longer has.

        Args:
            bucket: In place of the one with heartbeats.
            added: Files that have been uploaded, and that count only if this succeeds.
            is_renewal: Do nothing if the folder has been given up while this waited for its turn.
        """
        bucket = bucket or self._bucket
        with holding(self._commit_lock, bucket.heartbeat), ExitStack() as open_files:
            if is_renewal and self._ended.is_set():
                return
            self._raise_if_taken()
            with self.lock:
                changed, self.changed = self.changed, {}
                self.index.version += 1
                new = Index(dict(self.index.files), dict(self.index.links), self.index.owner, self.index.version)
                copies = {name: open_files.enter_context((self.copies / name).open("rb")) for name in changed}
                sizes = {name: os.fstat(file.fileno()).st_size for name, file in copies.items()}
            updates = dict(added or {})
            try:
                for name, file in copies.items():
                    updates[name] = records.upload_changes(
                        bucket, name, file, sizes[name], new.files[name], changed[name]
                    )
                new.files |= updates
                self._replace_index(bucket, new)
            except BaseException as error:
                with self.lock:
                    self.changed = {
                        name: changed.get(name) or self.changed.get(name, False) for name in changed | self.changed
                    }
                self._failure = error if isinstance(error, StoreError) else None
                raise
            finally:
                self._stored_keys |= new.keys() | Index(updates).keys()
            with self.lock:
                self.index.files |= updates
            self._failure = None
            with suppress(OSError):  # The next commit tries again.
                end_s = time.monotonic() + self._lease_s / _RENEWALS_PER_LEASE  # Many shards must not delay a renewal.
                for key in self._stored_keys - new.keys():
                    bucket.delete(key)
                    self._stored_keys.remove(key)
                    if time.monotonic() > end_s:
                        break

    def _replace_index(self, bucket: Bucket, new: Index) -> None:
        for _ in range(_REPLACE_ATTEMPTS):
            try:
                condition = {"IfMatch": self._etag} if self._etag else {"IfNoneMatch": "*"}
                self._etag = bucket.put(indexes.KEY, new.to_bytes(), **condition)
                return
            except (ConditionError, FileNotFoundError):
                found = indexes.read(bucket)
            if found is None:
                self.missing_since_s = self.missing_since_s or time.monotonic()
                raise FileNotFoundError(errno.ENOENT, f"{bucket.url} has been deleted")
            # An earlier try of this job's may have succeeded, and only its answer was lost.
            if found[0].to_bytes() == new.to_bytes():
                self._etag = found[1]
                return
            owner = found[0].owner or {}
            if found[1] != self._etag and owner.get("id") != self._id:
                self.is_taken, self._taken_by = True, owner.get("process", "one that has ended since")
                self._raise_if_taken()
            self._etag = found[1]
        problem = f"The store of {bucket.url} refuses If-Match, although nobody else has changed the object"
        raise StoreError(errno.EIO, problem, "Upgrade the store, or use another one")

    @contextmanager
    def between_commits(self) -> Iterator[None]:
        """For a change that an upload of the records must not overlap."""
        with holding(self._commit_lock, self._bucket.heartbeat), self.lock:
            yield

    def upload_local_files(self, bucket: Bucket | None = None, is_last: bool = True) -> None:
        bucket = bucket or self._bucket

        def check_owner() -> None:
            if (found := indexes.read(bucket)) is None or (found[0].owner or {}).get("id") != self._id:
                self.commit(bucket)  # This raises the error that fits.

        local_files_of(bucket.url).upload(bucket, check_owner, is_last)

    # What the trainer asks before a save

    def is_missing(self) -> bool:
        self._raise_if_taken()
        return self.missing_since_s is not None

    def raise_if_unreachable(self) -> None:
        if failure := self._failure:
            raise failure.with_traceback(None)

    def claim_again(self) -> None:
        """Keep what is left, and the records of which there are local copies. The next commit makes the index again."""
        with self.between_commits():
            before = Index(dict(self.index.files))
        self._forget(Contents(self._bucket).lost_keys(before))
        with self.between_commits():
            self.changed = {name: True for name in before.files if (self.copies / name).is_file()}
            self.index.files |= {name: [] for name in self.changed}
            self._etag = self.missing_since_s = None

    def _raise_if_taken(self) -> None:
        if self.is_taken:
            raise self.taken_error(self._taken_by)

    def location(self) -> str:
        return self._bucket.url

    # Giving it up

    def release(self, has_failed: bool = False) -> None:
        if not self.is_held:
            return
        files = local_files_of(self._bucket.url)
        try:
            if has_failed:  # A store that is down would only delay the first error.
                self.raise_if_unreachable()
            self.upload_local_files()
            self._delete_remains(Contents(self._bucket))
            self._give_up()
        except FolderTakenError:
            if files.changed() and not has_failed:
                raise
        except OSError as error:
            files.must_stay = True
            message = (
                f"Not everything could be uploaded to {self._bucket.url}: {error}. The run's other files are in "
                f"{files.folder}, and its rows in {self.copies}. {advice_for(error)}, and run the same command again."
            )
            if not has_failed:
                raise SaveError(message) from None
            warnings.warn(message, stacklevel=2)
        finally:
            self._ended.set()
            self.is_held = False

    def _give_up(self) -> None:
        self._ended.set()
        self.commit()
        with self.between_commits():
            self.index.owner = None
            del self.index.files[self.token_name]
        # If this fails, everything is saved all the same, and the next job only waits for the lease.
        with suppress(OSError):
            self.commit()
        self.is_held = self.is_taken = False


def _machine() -> str:
    """Containers may share a host's name, and still not see each other's processes."""
    namespace = "/proc/self/ns/pid"
    return f"{socket.gethostname()} {round(psutil.boot_time())} {os.path.islink(namespace) and os.readlink(namespace)}"


def _has_ended_here(owner: dict[str, Any]) -> bool:
    return owner["machine"] == _machine() and not psutil.pid_exists(owner["pid"])
