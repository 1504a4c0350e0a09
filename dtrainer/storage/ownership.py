"""Decides which job may write to a run folder on a file system, whose locks may not work.

A job that claims the folder creates a token: an empty file named `.owner-<time>-<process id>-<host>`. The newest token
owns the folder. The owner adds a byte to its token every two seconds, as a heartbeat. Before each change that it makes,
it checks that its token is still the newest.

A token whose heartbeat has stopped for `LEASE_S` is taken to be that of a dead job. The storage's lock, where it works,
tells the same at once. If the job was only frozen, its next check stops it.
"""

from __future__ import annotations

import copy
import errno
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from urllib.parse import quote

import psutil

from dtrainer.errors import FolderInUseError
from dtrainer.storage.base import CLAIM_ATTEMPTS, Claim
from dtrainer.storage.local import LocalStorage

LEASE_S = 30.0
BEAT_S = 2.0
_EXIT_WAIT_S = 2.0
"""How long to wait for a live owner. A restarted job may begin while its previous attempt is still exiting."""
_NAME = re.compile(r"\.owner-(\d+)-(\d+)-([^+]*)(\+ended)?")


@dataclass(frozen=True, order=True)
class _Token:
    time_ns: int
    pid: int
    host: str
    has_ended: bool = False

    @property
    def name(self) -> str:
        # Everything is in the name, so that a token can be made and ended on a full disk.
        return f".owner-{self.time_ns}-{self.pid}-{self.host}{'+ended' if self.has_ended else ''}"

    @property
    def process(self) -> str:
        return f"process {self.pid} on {self.host}"

    def is_running_here(self) -> bool:
        """Return whether a process on this machine has the token's id, and started before the token was made."""
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            return process.status() != psutil.STATUS_ZOMBIE and process.create_time() * 1e9 <= self.time_ns
        return False


class Ownership(Claim):
    """One job's claim on a local run folder. From `claim` on, every change through `storage` is checked first."""

    def __init__(self, storage: LocalStorage) -> None:
        self.is_taken, self.missing_since_s = False, None
        self._checked, self._storage, self._lock = storage, copy.copy(storage), storage.make_lock()
        self._token = _Token(0, os.getpid(), quote(socket.gethostname(), safe=""))
        self._has_changed_folder = False
        self._released = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, name="dtrainer-owner", daemon=True)

    @property
    def token_name(self) -> str:
        return self._token.name

    def claim(self, while_waiting: Callable[[str], None]) -> None:
        for _ in range(CLAIM_ATTEMPTS):
            if self._try_to_create_token(self._wait_for_last_owner(while_waiting)):
                break
            self._lock.release()
            time.sleep(secrets.randbelow(200) / 1000)
        else:
            raise self.contested_error()
        self._checked.before_change = self._before_change
        self._heartbeat.start()

    @contextmanager
    def visit(self) -> Iterator[None]:
        """It holds only the lock, and makes no token."""
        end_s = time.monotonic() + _EXIT_WAIT_S
        try:
            while True:
                lock_state = self._lock.try_acquire()
                owner = _owner(self._list_tokens())
                if self._is_free(lock_state, owner):
                    break
                if owner is not None and lock_state != "held":
                    file = self._storage.location(owner.name)
                    raise FolderInUseError(f"{owner.process} may be using it. If that has ended, delete {file}")
                if owner is not None or time.monotonic() > end_s:
                    raise FolderInUseError(f"a live run is using it, according to {self._lock.location}")
                time.sleep(0.1)  # It may be another visit.
            yield
        finally:
            self._lock.release()

    def is_missing(self) -> bool:
        tokens = self._list_tokens()
        self.is_taken = bool(tokens) and tokens[-1] != self._token
        if self.is_taken:
            raise self.taken_error(tokens[-1].process)
        self.missing_since_s = None if tokens else self.missing_since_s or time.monotonic()
        return not tokens

    def claim_again(self) -> None:
        self.missing_since_s = None
        self._lock.release()
        if self._lock.try_acquire() == "held":
            # If that is a job and not a visit, the next attempt finds its token.
            raise OSError(errno.EBUSY, f"{self._lock.holder()[0]} holds {self._lock.location}")
        # The token keeps its time, so a job that claims the folder at this very moment has a newer one.
        self._storage.write_bytes(self._token.name, b"")

    def release(self, has_failed: bool = False) -> None:
        self._released.set()
        if self._heartbeat.is_alive():
            self._heartbeat.join(BEAT_S)
        with suppress(OSError):
            if self._has_changed_folder and not self.is_missing():
                # The token stays, so that an earlier job that wakes up later still finds that it has been replaced.
                self._storage.rename(self._token.name, replace(self._token, has_ended=True).name)
        with suppress(OSError):
            self._storage.delete(self._token.name)
        self._lock.release()

    def location(self) -> str:
        return self._storage.location()

    def _wait_for_last_owner(self, while_waiting: Callable[[str], None]) -> list[_Token]:
        """Take the lock if that is possible, and return the folder's tokens once their owner is known to be gone."""
        start_s, lock_state, first_look, is_alive = time.monotonic(), "held", None, False
        while True:
            if lock_state == "held":
                lock_state = self._lock.try_acquire()
            tokens = self._list_tokens()
            if self._is_free(lock_state, owner := _owner(tokens)):
                return tokens

            holder, is_running = self._lock.holder() if lock_state == "held" else ("", False)
            holder, file = (owner.process, self._storage.location(owner.name)) if owner else (holder, "")
            look = owner, owner and self._storage.size(owner.name)
            first_look = first_look or look
            is_alive = is_alive or is_running or look != first_look
            files = " and ".join(filter(None, [self._lock.location if lock_state == "held" else "", file]))
            waited_s = time.monotonic() - start_s
            if is_alive and waited_s > _EXIT_WAIT_S:
                raise FolderInUseError(
                    f"{self._storage.location()} is in use by a live run ({holder}), according to {files}. "
                    "Stop that run, or choose another run_dir."
                )
            if not is_alive and waited_s > LEASE_S:
                if lock_state == "held":
                    self._lock.break_lock()
                return tokens
            message = f"Waiting up to {LEASE_S:g} s to see whether {holder} is still running, because of {files}."
            while_waiting(message if waited_s > _EXIT_WAIT_S + BEAT_S else "")
            time.sleep(0.1)

    def _is_free(self, lock_state: str, owner: _Token | None) -> bool:
        """Return whether it is certain, without waiting for a heartbeat, that no job is using the folder."""
        if owner is None:
            return lock_state != "held"
        # Some file systems have locks that exclude only the processes of one machine.
        if lock_state != "acquired" or owner.host != self._token.host:
            return False
        # If the owner's lock file was deleted, this is a new one, and getting its lock proves nothing.
        return self._lock.holder()[0].startswith(f"process {owner.pid} ") or not owner.is_running_here()

    def _try_to_create_token(self, earlier: list[_Token]) -> bool:
        """Return False if another job created a token at the same moment. Then both may have to try again."""
        # Clocks differ between machines, and the new token must be the newest.
        time_ns = max([time.time_ns(), *(token.time_ns + 1 for token in earlier)])
        self._token = replace(self._token, time_ns=time_ns)
        self._storage.write_bytes(self._token.name, b"")
        if set(self._list_tokens()) <= {*earlier, self._token}:
            return True
        self._storage.delete(self._token.name)
        return False

    def _before_change(self) -> None:
        if self.is_missing():
            raise FileNotFoundError(f"{self._storage.location()} has been deleted or moved")
        if not self._has_changed_folder:
            # Not before, so that a launch that changes nothing else leaves the folder exactly as it was.
            self._has_changed_folder = True
            for token in self._list_tokens():
                if token < self._token:
                    self._storage.delete(token.name)

    def _beat(self) -> None:
        while not self._released.wait(BEAT_S):
            with suppress(OSError):
                if not self.is_missing():
                    self._storage.append(self._token.name, b".")

    def _list_tokens(self) -> list[_Token]:
        """Return the folder's tokens, with the newest last."""
        matches = filter(None, map(_NAME.fullmatch, self._storage.list("")))
        return sorted(_Token(int(match[1]), int(match[2]), match[3], bool(match[4])) for match in matches)


def _owner(tokens: list[_Token]) -> _Token | None:
    return tokens[-1] if tokens and not tokens[-1].has_ended else None
