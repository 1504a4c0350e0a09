"""Ends a job that has stalled or lost a rank, with a message that names the rank.

A rank that is blocked in a collective reaches no sync point, so each rank runs two background threads:

- The exchange thread publishes this rank's status in torchrun's store, and reads the other ranks' in its turn. It
  may block, if the network does.
- The monitor thread decides whether the job has failed, and ends the process if so. It never blocks.

The first rank to find a failure publishes its message, and all ranks exit with that message. Neither thread can run
while another holds the GIL, so the guard (`guard.py`) does their work then.
"""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from typing import NoReturn

import torch

from dtrainer import devices
from dtrainer.distributed import launcher
from dtrainer.distributed.group import Groups
from dtrainer.distributed.guard_process import TICK_S
from dtrainer.distributed.heartbeat import Heartbeat
from dtrainer.distributed.signals import Signals
from dtrainer.distributed.stalls import RankStatus, StatusHistory, find_lost, find_stall
from dtrainer.distributed.status_store import ReadingTurn, StatusStore, exchange_period_s
from dtrainer.errors import name_ranks, with_notes
from dtrainer.state import TrainingState

_GRACE_S = 3.0
"""After a failure, how long an idle rank gets to exit by itself."""
_LONG_GRACE_S = 15.0
"""The same for a rank that is still making progress, perhaps with a save."""


class Watchdog:
    """Watches one call of the trainer on one rank, from its construction until `close`."""

    def __init__(
        self,
        groups: Groups,
        heartbeat: Heartbeat,
        signals: Signals,
        state: TrainingState,
        timeout_s: float,
        device: torch.device,
    ) -> None:
        self.peer_signalled = False
        """Some rank has received a stop signal."""
        self._groups, self._heartbeat, self._signals, self._state = groups, heartbeat, signals, state
        self._timeout_s = timeout_s
        self._rank, self._size = groups.control.rank, groups.control.size
        call = next(groups.call_numbers)
        self._store = StatusStore(groups.store, self._size, call)
        self._turn = ReadingTurn(groups.store, self._rank, self._size)
        groups.failed = False
        self._gpu_stream = devices.current_stream(device) if devices.is_gpu(device) else None
        self._gpu_is_busy: bool | None = None
        self._guarding = contextlib.ExitStack()
        guarding = groups.guard.watch(call, timeout_s, devices.is_gpu(device))
        self._shared = heartbeat.for_guard = self._guarding.enter_context(guarding)

        # Times are counted in ticks, so that a job that was suspended as a whole does not look stalled.
        self._now_s = 0.0
        self._idle_s = 0.0
        """The time since the last heartbeat."""
        self._since_exchange_s = 0.0

        self._own_failure: str | None = None
        """What this rank has found."""
        self._job_failure: str | None = None
        """The first failure that any rank published."""
        self._job_failure_read = threading.Event()
        self._store_lost = False
        self._connection_lost = False
        """A collective has raised, and the training thread is waiting in `explain_lost_connection`."""
        self._statuses: list[RankStatus] = []
        self._history = StatusHistory()

        self._closing = threading.Event()
        self._threads = [
            threading.Thread(target=target, name="dtrainer-watchdog", daemon=True)
            for target in (self._run_exchange, self._run_monitor)
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._closing.set()
        self._guarding.close()
        for thread in self._threads:
            thread.join(_GRACE_S)

    def report(self, error: BaseException) -> None:
        """Have this rank's error published, at the latest by `close`."""
        self._groups.failed = True
        self._own_failure = (
            f"rank {self._rank} raised {type(error).__name__} after step {self._state.step}: {with_notes(error)}"
        )

    def explain_lost_connection(self) -> str:
        """After a collective has lost its connection: wait to learn which rank went away, and return a message."""
        self._groups.failed = self._connection_lost = True
        deadline_s = time.monotonic() + 2 * _GRACE_S + self._turn.period_s
        while not (self._job_failure or self._own_failure or self._store_lost) and time.monotonic() < deadline_s:
            time.sleep(TICK_S / 5)
        self._own_failure = self._job_failure or self._own_failure or self._lost_contact()
        return self._own_failure

    # The monitor thread

    def _run_monitor(self) -> None:
        local_ranks, failed_for_s, held_ticks = None, 0.0, self._shared.held_ticks
        while not self._closing.wait(TICK_S):
            self._now_s += TICK_S
            self._since_exchange_s += TICK_S
            # A tick lasts longer if a call held the GIL meanwhile. The guard has counted that time.
            held_before, held_ticks = held_ticks, self._shared.held_ticks
            elapsed_s = max(1, held_ticks - held_before) * TICK_S
            self._idle_s = 0.0 if self._heartbeat.made_progress() else self._idle_s + elapsed_s
            self._check_signals_and_launcher()

            # This reads the process table, which a call that ends within one tick does not need.
            local_ranks = local_ranks or launcher.LocalRanks()
            if self._connection_lost or self._idle_s > _GRACE_S / 2:
                self._own_failure = self._own_failure or self._find_failure(local_ranks)
            # After a lost connection the training thread is free, and raises the error itself.
            if self._connection_lost or not (self._job_failure or self._own_failure):
                continue
            failed_for_s += TICK_S
            if self._idle_s > min(_GRACE_S, self._timeout_s) or failed_for_s > _LONG_GRACE_S:
                self._job_failure_read.wait(1.0)
                local_ranks.continue_stopped()
                self._exit(self._job_failure or self._own_failure)

    def _check_signals_and_launcher(self) -> None:
        self._signals.poll()
        if self._signals.interrupted_twice:
            self._exit("interrupted again, so exiting without a save.", 128 + signal.SIGINT)
        if launcher.has_died():
            # Treated as SIGTERM, so that the rank saves if it can.
            self._signals.received = self._signals.received or signal.SIGTERM
            if self._idle_s > _LONG_GRACE_S or not self._signals.catching:
                self._exit(launcher.GONE)

    def _find_failure(self, local_ranks: launcher.LocalRanks) -> str | None:
        if dead := local_ranks.dead():
            return f"{name_ranks(dead)} died or left the job after step {self._state.step}."
        if self._connection_lost:
            return find_lost(self._statuses)
        if self._idle_s <= self._timeout_s:
            return None
        if self._store_lost or self._since_exchange_s > max(self._timeout_s / 2, _GRACE_S):
            return self._lost_contact()
        return find_stall(self._statuses, self._timeout_s) if self._statuses else None

    def _lost_contact(self) -> str:
        return (
            f"rank {self._rank} lost contact with the other ranks after step {self._state.step}: "
            "rank 0 or its machine is gone or frozen, or the link to it is cut."
        )

    def _exit(self, message: str | None, status: int = 1) -> NoReturn:
        launcher.exit_at_once(message, status, self._rank)

    # The exchange thread

    def _run_exchange(self) -> None:
        try:
            self._exchange()
            while not self._closing.wait(exchange_period_s(self._size)):
                self._exchange()
            self._publish(self._basic_status())
        except RuntimeError:
            self._store_lost = True

    def _exchange(self) -> None:
        # Stacks and the other ranks' statuses are costly, and are needed only once this rank has been idle a while.
        is_waiting = self._connection_lost or self._idle_s > self._timeout_s / 10
        status = self._basic_status()
        status.activity, status.in_call, status.idle_s = self._heartbeat.activity, True, self._idle_s
        status.stack = self._heartbeat.stack() if is_waiting else ""
        status.in_collective = is_waiting and self._heartbeat.is_in_collective()
        status.gpu_is_busy, status.in_debugger = self._check_gpu(), self._heartbeat.is_in_debugger()
        self._publish(status)

        if failure := self._store.failure():
            self._job_failure = failure
            self._job_failure_read.set()
        if self._signals.received:
            self._store.publish_signal()
        self.peer_signalled = self._store.has_signal()
        if not is_waiting or self._job_failure:
            self._statuses = []
        elif self._turn.is_due(self._now_s, is_urgent=self._connection_lost):
            self._statuses = self._read_statuses()
        elif self._turn.is_anothers and not self._connection_lost:
            self._statuses = []
        self._since_exchange_s = 0.0

    def _basic_status(self) -> RankStatus:
        return RankStatus(self._rank, time.time(), self._groups.collectives_started(), self._state.step)

    def _check_gpu(self) -> bool | None:
        """Return whether the GPU has had unfinished work at every check since half of the timeout passed."""
        # Not earlier, because asking the GPU could break the capture of a CUDA graph.
        if self._gpu_stream is None or self._idle_s <= self._timeout_s / 2:
            self._gpu_is_busy = None
        elif self._gpu_is_busy is not False:
            self._gpu_is_busy = True
            # After a fault of the GPU this raises, and its work is never finished.
            with contextlib.suppress(RuntimeError):
                self._gpu_is_busy = not self._gpu_stream.query()
        return self._gpu_is_busy

    def _publish(self, status: RankStatus) -> None:
        self._store.publish(status)
        if self._own_failure:
            self._store.publish_failure(self._own_failure)

    def _read_statuses(self) -> list[RankStatus]:
        statuses = self._store.statuses()
        self._history.update(statuses, self._now_s)
        return statuses
