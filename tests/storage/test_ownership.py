"""One job at a time owns a run folder, with or without a lock that works."""

import contextlib
import errno
import fcntl
import os
import shutil
import signal
import threading
from pathlib import Path

import pytest
from jobs import hold, outcome, saved_steps, train, wait_for
from toys import contents

from dtrainer.errors import FolderInUseError, FolderTakenError
from dtrainer.storage import open_storage, ownership
from dtrainer.storage.lock import FileLock


@pytest.fixture(autouse=True)
def short_times(monkeypatch):
    for name, seconds in {"BEAT_S": 0.02, "LEASE_S": 1.0, "_EXIT_WAIT_S": 0.05}.items():
        monkeypatch.setattr(ownership, name, seconds)


@pytest.fixture
def no_locks(monkeypatch):
    """Also jobs in one process then behave like jobs on several machines."""
    monkeypatch.setattr(FileLock, "try_acquire", lambda lock: lock._path.parent.mkdir(exist_ok=True) or "unsupported")


@pytest.fixture
def claim(tmp_path):
    def claim(messages=None):
        storage = open_storage(tmp_path / "run")
        owner = ownership.Ownership(storage)
        cleanup.callback(owner.release)
        owner.claim([].append if messages is None else messages.append)
        return storage, owner

    with contextlib.ExitStack() as cleanup:
        yield claim


def leave_dead_token(folder, host="elsewhere", time_ns=1):
    folder.mkdir(exist_ok=True)
    (token := folder / f".owner-{time_ns}-7-{host}").touch()
    return token


def test_without_locks_the_heartbeat_keeps_a_second_job_out(claim, no_locks, monkeypatch):
    monkeypatch.setattr(ownership, "LEASE_S", 100.0)
    storage, owner = claim()
    with pytest.raises(FolderInUseError, match=rf"live run \(process {os.getpid()} on .*according to .*/\.owner-"):
        claim()
    storage.write_bytes("a", b"")
    owner.release()
    messages = []
    claim(messages)
    assert messages == []


@pytest.mark.parametrize("time_ns", [1, 2**62], ids=["past", "from a clock that is ahead"])
def test_the_token_of_a_dead_job_on_another_machine_is_waited_for_and_named(claim, tmp_path, time_ns):
    token, messages = leave_dead_token(tmp_path / "run", time_ns=time_ns), []
    storage, _ = claim(messages)
    storage.write_bytes("a", b"")
    assert str(token) in messages[-1] and not token.exists()


def test_a_lock_that_outlives_its_machine_is_broken_and_named(claim, tmp_path, monkeypatch):
    leave_dead_token(tmp_path / "run")
    (stale := tmp_path / "run/.lock").write_text("process 7 on elsewhere")
    os.link(stale, tmp_path / "the locked file")
    lockf, messages = fcntl.lockf, []

    def held_for_ever(descriptor, flags):
        if os.path.samestat(os.fstat(descriptor), (tmp_path / "the locked file").stat()):
            raise OSError(errno.EAGAIN, "held")
        lockf(descriptor, flags)

    monkeypatch.setattr(fcntl, "lockf", held_for_ever)
    storage, _ = claim(messages)
    storage.write_bytes("a", b"")
    assert str(stale) in messages[-1] and str(os.getpid()) in stale.read_text()


def test_a_live_job_whose_lock_file_was_deleted_keeps_the_folder(claim, tmp_path, monkeypatch):
    monkeypatch.setattr(ownership, "LEASE_S", 100.0)
    storage, _ = claim()
    (tmp_path / "run/.lock").unlink()
    with pytest.raises(FolderInUseError):
        claim()
    storage.write_bytes("a", b"")


def test_a_frozen_job_that_was_replaced_can_change_nothing(claim, no_locks, tmp_path):
    frozen, frozen_owner = claim()
    frozen.write_bytes("a", b"old")
    unfinished = frozen.write("a")
    unfinished.__enter__().write(b"too late")
    frozen_owner._released.set()  # Stops its heartbeat.
    storage, owner = claim()
    storage.write_bytes("a", b"new")
    owner.release()
    changes = [lambda: unfinished.__exit__(None, None, None), lambda: frozen.append("a", b"!")]
    for change in [
        *changes,
        lambda: frozen.delete("a"),
        lambda: frozen.rename("a", "b"),
        lambda: frozen.link("a", "b"),
    ]:
        with pytest.raises(FolderTakenError):
            change()
    assert (tmp_path / "run/a").read_bytes() == b"new"


def test_of_jobs_that_start_together_one_gets_the_folder(claim, no_locks, monkeypatch):
    monkeypatch.setattr(ownership, "LEASE_S", 100.0)
    start, owners = threading.Barrier(4), []

    def start_job():
        start.wait()
        with contextlib.suppress(FolderInUseError):
            owners.append(claim())

    threads = [threading.Thread(target=start_job) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(owners) == 1


@pytest.mark.parametrize("new_job", ["has finished", "is running"])
def test_after_rm_and_a_new_job_the_old_job_stops_and_changes_nothing(jobs, new_job):
    def until(name):
        return lambda trainer: Path(name).exists()

    old = jobs.fork(lambda: train(hold(5, until("old goes on")))).reaches(jobs.folder / "held")
    wait_for((jobs.run_dir / "checkpoints/last.pt").exists)
    shutil.rmtree(jobs.run_dir)
    (jobs.folder / "held").unlink()
    new = jobs.fork(lambda: train(hold(5, until("new goes on"))), size=None).reaches(jobs.folder / "held")
    wait_for((jobs.run_dir / "checkpoints/last.pt").exists)
    if new_job == "has finished":
        (jobs.folder / "new goes on").touch()
        new.succeeds()

    def files():
        return {path: data for path, data in contents(jobs.run_dir).items() if not path.name.startswith(".owner")}

    before = files()
    (jobs.folder / "old goes on").touch()
    assert all("run now belongs to another job" in output for output in old.ends_with(1, 1).outputs)
    assert files() == before
    (jobs.folder / "new goes on").touch()
    new.succeeds()
    assert outcome(jobs.run_dir) == jobs.uninterrupted(size=None)


def test_a_copy_of_a_live_folder_resumes_at_once_and_the_original_goes_on(jobs):
    first = jobs.fork(lambda: train(hold(5)), size=None).reaches(jobs.folder / "held")
    wait_for((jobs.run_dir / "checkpoints/last.pt").exists)
    copy = shutil.copytree(jobs.run_dir, jobs.folder / "copy", symlinks=True)
    assert "Waiting" not in jobs.fork(lambda: train(run_dir="copy"), size=None).succeeds().output
    os.kill(first.processes[0].pid, signal.SIGTERM)
    first.ends_with(143)
    assert outcome(copy) == jobs.uninterrupted(size=None) and saved_steps(jobs.run_dir)[-1] in (5, 6)


def test_a_claim_that_is_always_contested_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(ownership.Ownership, "_try_to_create_token", lambda self, earlier: False)
    monkeypatch.setattr("secrets.randbelow", lambda limit: 0)
    with pytest.raises(FolderInUseError, match="in each of 20 attempts"):
        ownership.Ownership(open_storage(tmp_path)).claim(lambda message: None)
