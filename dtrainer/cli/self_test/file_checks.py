"""Checks the run folder's file system, on rank 0 and through the `Storage` that the trainer uses."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dtrainer.cli.self_test.check import Check, Context, Failed, Skipped
from dtrainer.storage import Storage, open_storage
from dtrainer.storage.local import LocalStorage
from dtrainer.storage.ownership import LEASE_S

_ADVICE = "Check its free space and mount options, or put run_dir on another file system."
_TAKE_LOCK = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB)"


def _on_storage(check: Callable[[Storage], str]) -> Check:
    """Make a check of a function that only rank 0 calls, with the temporary folder as a run folder."""

    @functools.wraps(check)
    def on_rank_0(context: Context) -> str:
        world = context.world
        with world.watch():
            world.heartbeat("checking the file system")
            try:
                return check(open_storage(context.folder)) if world.is_main else ""
            except (Failed, Skipped) as raised:
                outcome = raised
        raise outcome  # Inside `watch`, it would be reported to the other ranks as the job's failure.

    return on_rank_0


@_on_storage
def check_files(storage: Storage) -> str:
    contents, line = os.urandom(2**20), b"a line\n"
    with _trying("write a file and rename it over another"):
        storage.write_bytes("files/first", b"older contents")
        storage.write_bytes("files/first", contents)
        _expect_contents(storage, "files/first", contents)
    with _trying("append to a file"):
        storage.append("files/first", line)
        storage.append("files/first", line)
        _expect_contents(storage, "files/first", contents + line + line)
    with _trying("sync a file"):
        storage.sync("files/first")
    with _trying("rename a file"):
        storage.rename("files/first", "files/second")
        _expect_names(storage, "files", ["second"])
    with _trying("delete a file"):
        storage.delete("files/second")
        _expect_names(storage, "files", [])
    return f"write, rename, append, sync, read and delete work in {storage.local_dir.parent}"


@_on_storage
def check_links(storage: Storage) -> str:
    with _trying("make a symbolic link and change its target"):
        for target in ("first", "second"):
            storage.write_bytes(f"links/{target}", target.encode())
            if not storage.link("links/last", target):
                raise Skipped("no symbolic links here, so runs get no last.pt and best.pt; they resume without them")
            _expect_contents(storage, "links/last", target.encode())
    return "symbolic links work"


@_on_storage
def check_locks(storage: Storage) -> str:
    assert isinstance(storage, LocalStorage)
    lock = storage.make_lock()
    with _trying("lock a file"):
        try:
            state = lock.try_acquire()
            if state == "held":
                raise OSError("lockf says that a new file is locked already")
            if state == "unsupported":
                raise Skipped(f"no lockf here, so after a job is killed, the next one waits {LEASE_S:g} s to start")
            other = subprocess.run([sys.executable, "-I", "-c", _TAKE_LOCK, lock.location], capture_output=True)
            if other.returncode == 0:
                raise Skipped("lockf excludes no other process here, so a second job in a run folder stops the first")
        finally:
            lock.release()
    return "lockf excludes another process on this machine"


@contextmanager
def _trying(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Failed(f"The file system could not {action}: {error.strerror or error}. {_ADVICE}") from None


def _expect_contents(storage: Storage, name: str, expected: bytes) -> None:
    seen = storage.read_bytes(name)
    if seen != expected:
        raise OSError(f"the {len(seen)} bytes that were read back are not the {len(expected)} that were written")


def _expect_names(storage: Storage, folder: str, expected: list[str]) -> None:
    seen = storage.list(folder)
    if seen != expected:
        raise OSError(f"the folder then had the files {seen}, and not {expected}")
