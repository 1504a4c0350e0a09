"""Stop signals, such as SIGTERM.

The handler only records the signal. At the next sync point all ranks learn of it, and they save and exit at the same
step. A rank that exited at once would leave the others blocked in a collective.
"""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NoReturn

from dtrainer.distributed import debugger

_STOPPED = "fit was stopped by Ctrl-C."
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
_SAME_INTERRUPT_S = 1.0
"""One Ctrl-C may arrive twice within this time: from the terminal, and through the launcher."""
_WORKER_GRACE_S = 600
"""How long a loader worker lives on after a stop signal. No job scheduler waits longer for a save."""


class Signals:
    """Records the stop signals that this process receives inside `with signals.catch()`."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.interrupted_twice = False
        """Ctrl-C was pressed again, which asks for an exit without a save."""
        self._first_interrupt_s: float | None = None
        self.catching = False

    @contextlib.contextmanager
    def catch(self) -> Iterator[None]:
        """Install the handlers, and restore the previous ones afterwards. Only the main thread can do that.

        A nested block adds nothing.
        """
        global _undo
        if self.catching or threading.current_thread() is not threading.main_thread():
            yield
            return
        with contextlib.ExitStack() as _undo:
            _drain()
            # No Python handler runs while a rank waits in a collective. The signal's number is still written
            # to this pipe, where the watchdog finds it with `poll`.
            previous_fd = signal.set_wakeup_fd(_pipe(os.getpid())[1], warn_on_full_buffer=False)
            _undo.callback(signal.set_wakeup_fd, previous_fd)
            _undo.callback(setattr, self, "catching", False)
            self.catching = True
            for number in STOP_SIGNALS:
                previous = signal.getsignal(number)
                is_under_nohup = number == signal.SIGHUP and previous == signal.SIG_IGN
                if not is_under_nohup:
                    _undo.callback(signal.signal, number, signal.SIG_DFL if previous is None else previous)
                    signal.signal(number, self._handle)
            yield

    def poll(self) -> None:
        """Record the signals that have arrived. Any thread may call this."""
        for number in _drain() if self.catching else b"":
            if _is_for_debugger(number):
                continue
            if number in STOP_SIGNALS:
                self.received = self.received or number
            # torchrun passes a second Ctrl-C on as SIGTERM.
            if number == signal.SIGINT or (number == signal.SIGTERM and self._first_interrupt_s):
                self._first_interrupt_s = self._first_interrupt_s or time.monotonic()
                self.interrupted_twice = time.monotonic() - self._first_interrupt_s > _SAME_INTERRUPT_S

    def _handle(self, number: int, frame: Any) -> None:
        self.poll()
        # pdb puts back the handler that it once replaced, even if the trainer's call has ended since.
        if _is_for_debugger(number) or (number == signal.SIGINT and not self.catching):
            raise KeyboardInterrupt
        self.received = self.received or number
        if self.interrupted_twice:
            raise KeyboardInterrupt


def _is_for_debugger(number: int) -> bool:
    return number == signal.SIGINT and (
        debugger.has_taken_ctrl_c() or debugger.has_stopped(threading.main_thread().ident)
    )


@functools.cache
def _pipe(pid: int) -> tuple[int, int]:
    """Return this process's pipe for signal numbers. It is never closed, since another thread may be reading it."""
    read_end, write_end = os.pipe()
    os.set_blocking(read_end, False)
    os.set_blocking(write_end, False)
    return read_end, write_end


def _drain() -> bytes:
    try:
        return os.read(_pipe(os.getpid())[0], 2**16)
    except BlockingIOError:
        return b""


def raise_exit(number: int) -> NoReturn:
    """Raise the exception that gives the process the usual exit status of this signal."""
    if number != signal.SIGINT:
        raise SystemExit(128 + number)
    # If nothing catches the exception, a traceback from every rank would bury the line that says how to resume.
    sys.excepthook = functools.partial(_print_unless_stopped, sys.excepthook)
    raise KeyboardInterrupt(_STOPPED)


def _print_unless_stopped(hook: Any, kind: type[BaseException], error: BaseException, traceback: Any) -> None:
    if not (kind is KeyboardInterrupt and error.args == (_STOPPED,)):
        hook(kind, error, traceback)


@contextlib.contextmanager
def blocked() -> Iterator[None]:
    """Block the stop signals. Processes started in the `with` block inherit that, until they call `shield_worker`."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def shield_worker() -> None:
    """In a loader worker: survive a stop signal, so that the rank can finish its step and save."""
    # torchrun signals the rank's process group, so the worker and any programs that it runs leave that group.
    os.setpgid(0, 0)
    # SLURM signals every process. The worker only delays its exit, since ignoring the signal could hang the job.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: signal.alarm(_WORKER_GRACE_S))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


# A forked child inherits the handlers and the pipe. It must not ignore its own signals or report them to its parent.
_undo = contextlib.ExitStack()
os.register_at_fork(after_in_child=lambda: _undo.close())
