"""Watching the torchrun that started this rank, and the other ranks that it started."""

from __future__ import annotations

import contextlib
import os
import resource
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import psutil

from dtrainer.redaction import redact_message

GONE = "torchrun has gone, so this rank ends too."
_POLL_S = 0.25
_OPEN_FILES = 2**17
_BACKEND_HEAD_START_S = 10.0
"""Where the backend has its own timeout, its error comes first."""

# Read at import, since a process gets a new parent when its parent dies.
_parent_pid = os.getppid()


def _note_parent() -> None:
    global _parent_pid
    _parent_pid = os.getppid()


os.register_at_fork(after_in_child=_note_parent)


def _under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def has_died() -> bool:
    """Return whether this rank was started by a torchrun that no longer runs."""
    return _under_torchrun() and os.getppid() != _parent_pid


@contextlib.contextmanager
def exiting_with_torchrun() -> Iterator[None]:
    """End the process if its torchrun has died, or dies during the `with` block.

    This is for joining the job, when no watchdog runs yet and torch would try to reach torchrun's store for minutes.
    """
    done = threading.Event()

    def watch() -> None:
        while not done.wait(_POLL_S):
            if has_died():
                exit_at_once(GONE)

    if has_died() or _died_before_import():
        exit_at_once(GONE)
    threading.Thread(target=watch, name="dtrainer-launcher", daemon=True).start()
    try:
        yield
    finally:
        done.set()


@contextlib.contextmanager
def limiting_time_to_connect(timeout_s: float) -> Iterator[None]:
    """End the process if the `with` block, which makes process groups, takes too long. No watchdog runs yet."""
    message = (
        f"all ranks have started, but could not connect to each other within {timeout_s:g} s. Check the network, and "
        "NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME. NCCL_DEBUG=INFO shows how far NCCL got."
    )
    timer = threading.Timer(min(timeout_s + _BACKEND_HEAD_START_S, threading.TIMEOUT_MAX), exit_at_once, [message])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def allow_more_open_files() -> None:
    """Raise the soft limit of this process and of its torchrun, whose store has up to four sockets for each rank."""
    for pid in (0, _parent_pid) if _under_torchrun() else (0,):
        # Only Linux has this call, and a sandbox may forbid it.
        with contextlib.suppress(OSError, AttributeError):
            soft, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
            resource.prlimit(pid, resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def exit_at_once(message: str | None, status: int = 1, rank: int | None = None) -> NoReturn:
    """Print a message and end the process, from any thread. No exception can reach a thread in a collective."""
    label = os.environ.get("RANK", 0) if rank is None else rank
    with contextlib.suppress(OSError):
        os.write(2, f"\n[rank {label}] dtrainer: {redact_message(str(message))}\n".encode(errors="replace"))
    os._exit(status)


def _died_before_import() -> bool:
    """Return whether torchrun died before `_parent_pid` was read, which `has_died` cannot tell.

    torchrun starts each rank as the leader of a new session, so while it runs it is among that leader's ancestors.
    If the system does not show them, as in a container that has only this rank, torchrun counts as running.
    """
    with contextlib.suppress(psutil.Error, OSError):
        leader = psutil.Process(os.getsid(0))
        # Other launchers set one of these variables too.
        if leader.environ().keys() >= {"TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"} and leader.parent():
            return not any(map(_may_be_torchrun, leader.parents()))
    return False


def _may_be_torchrun(process: psutil.Process) -> bool:
    """Return whether the process has loaded torch or, if its memory map cannot be read, whether it is Python."""
    try:
        return b"libtorch" in Path(f"/proc/{process.pid}/maps").read_bytes()
    except PermissionError:
        return any("python" in program for program in process.cmdline()[:1])


class LocalRanks:
    """The ranks on this machine. NCCL does not notice when one dies, but the process table shows it."""

    def __init__(self) -> None:
        self._processes: dict[int, psutil.Process] = {}
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(_parent_pid).children() if _under_torchrun() else ():
                # As a container's first process, torchrun also has the dead children of earlier ranks.
                with contextlib.suppress(psutil.Error):
                    if rank := process.environ().get("RANK"):
                        self._processes[int(rank)] = process

    def dead(self) -> list[int]:
        return [rank for rank, process in self._processes.items() if _state(process) == psutil.STATUS_ZOMBIE]

    def continue_stopped(self) -> None:
        """Send SIGCONT to stopped ranks and loader workers, so that they can exit. torchrun would wait 30 s."""
        for process in (*self._processes.values(), *psutil.Process().children()):
            if _state(process) == psutil.STATUS_STOPPED:
                with contextlib.suppress(psutil.Error):
                    process.resume()


def _state(process: psutil.Process) -> str:
    try:
        return process.status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_ZOMBIE
