"""One live run for each run folder."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from dtrainer.errors import UsageError

# A restarted job may begin while its last attempt is still leaving.
_PATIENCE_S = 2.0
_held: set[Path] = set()


@contextlib.contextmanager
def locked(run_dir: Path) -> Iterator[None]:
    """Make the folder and hold it. A folder that was made here and stayed empty is removed again.

    The lock is `lockf`'s, which the system drops when the process dies and forked workers do not inherit.
    """
    path, is_new = run_dir.resolve() / ".lock", not run_dir.exists()
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        descriptor = _acquire(path)
    except OSError as error:
        raise UsageError(f"Cannot use {run_dir} as the run folder: {error}. Choose another run_dir.") from None
    _held.add(path)
    try:
        yield
    finally:
        _held.discard(path)
        with contextlib.suppress(OSError):
            path.unlink()
            if is_new:
                run_dir.rmdir()
        os.close(descriptor)


def _acquire(path: Path) -> int:
    deadline_s = time.monotonic() + _PATIENCE_S
    # The system would grant this process its own lock a second time.
    holder = "this process"
    while path not in _held and time.monotonic() < deadline_s:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder removes the file, and may have done so since it was opened here.
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                with contextlib.suppress(OSError):
                    os.ftruncate(descriptor, 0)
                    os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
                return descriptor
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES, errno.ENOENT):
                os.close(descriptor)
                raise
        holder = os.read(descriptor, 200).decode(errors="replace") or "another process"
        os.close(descriptor)
        time.sleep(0.1)
    raise UsageError(f"{path.parent} is in use by a live run ({holder}). Stop that run, or choose another run_dir.")
