"""Runs processes that prepare side by side and are timed one at a time, within a deadline.

Imports, building a model and compiling take far longer than the timed steps. So as many jobs run at once as there are
cores, and as fit into the GPU's memory. When one has warmed up, all others are suspended until it has been timed.

A job and this module talk through three files in the job's folder, and the job's standard input:

    the job creates FIRST_STEP, and later READY
    this module suspends the other jobs, and writes a line to the job
    the job times its steps, writes RESULT and exits
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FIRST_STEP, READY, RESULT, LOG = "first-step", "ready", "result.json", "output.log"
POLL_S = 0.02
DRAIN_S = 0.1
"""Time for the kernels that suspended jobs have already queued."""


@dataclass(frozen=True, eq=False)
class Job:
    command: Sequence[str]
    folder: Path
    environment: Mapping[str, str]
    gpu_gib: float = 0


@dataclass(frozen=True)
class Limits:
    jobs: int
    """How many may run at once."""
    gpu_gib: float
    """What those may take together. A job that needs more runs alone."""
    job_s: float
    """For each job, not counting the time for which it is suspended."""
    deadline: float
    """For all jobs, on the clock of `time.monotonic`."""


@dataclass(frozen=True)
class Outcome:
    job: Job
    result: Any = None
    problem: str | None = None
    first_step_s: float | None = None


class _Process:
    """A running job. It leads a process group, so that signals also reach its loader's and its compiler's workers."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.suspended_s = 0.0
        self.first_step_s: float | None = None
        self._start = time.monotonic()
        job.folder.mkdir(parents=True)
        with (job.folder / LOG).open("wb") as log:
            # The group stays in this session. If this process is killed, the kernel then ends a suspended job.
            self.popen = subprocess.Popen(
                job.command,
                cwd=job.folder,
                env=job.environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                preexec_fn=os.setpgrp,
            )

    def active_s(self) -> float:
        return time.monotonic() - self._start - self.suspended_s

    def has_written(self, name: str) -> bool:
        return (self.job.folder / name).exists()

    def note_first_step(self) -> None:
        if self.first_step_s is None and self.has_written(FIRST_STEP):
            self.first_step_s = self.active_s()

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, number)

    def is_over(self, limits: Limits) -> bool:
        return self.popen.poll() is not None or self.active_s() > limits.job_s or time.monotonic() > limits.deadline

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)
        self.popen.wait()
        self.popen.stdin.close()

    def finish(self, limits: Limits) -> Outcome:
        """End the job if it still runs, and return what came of it."""
        status = self.popen.poll()
        self.kill()
        if status == 0 and self.has_written(RESULT):
            result = json.loads((self.job.folder / RESULT).read_text())
            return Outcome(self.job, result, first_step_s=self.first_step_s)
        if status is not None:
            problem = f"failed: {self._last_error() or f'exit status {status}'}"
        elif time.monotonic() > limits.deadline:
            problem = "stopped: the budget was spent"
        else:
            problem = f"stopped: over its limit of {limits.job_s:g} s"
        return Outcome(self.job, problem=problem, first_step_s=self.first_step_s)

    def _last_error(self) -> str | None:
        output = (self.job.folder / LOG).read_text(errors="replace")
        errors = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", output, re.MULTILINE)
        return errors[-1][:200] if errors else None


def run(jobs: Sequence[Job], limits: Limits) -> Iterator[Outcome]:
    """Yield an outcome for each job, in the order in which they end."""
    # The largest start first, and small ones fill the memory that those leave.
    waiting = sorted(jobs, key=lambda job: -job.gpu_gib)
    running: list[_Process] = []
    try:
        while running or (waiting and time.monotonic() < limits.deadline):
            for job in list(waiting):
                if _may_start(job, running, limits):
                    waiting.remove(job)
                    running.append(_Process(job))
            time.sleep(POLL_S)
            for process in list(running):
                is_ready = process.has_written(READY)
                process.note_first_step()
                if is_ready and not process.is_over(limits):
                    _give_turn(process, [other for other in running if other is not process], limits)
                if process.is_over(limits):
                    running.remove(process)
                    yield process.finish(limits)
    finally:
        for process in running:
            process.kill()
    for job in waiting:
        yield Outcome(job, problem="not run: the budget was spent")


def _may_start(job: Job, running: Sequence[_Process], limits: Limits) -> bool:
    if time.monotonic() >= limits.deadline or len(running) >= limits.jobs:
        return False
    taken_gib = sum(process.job.gpu_gib for process in running)
    return not running or taken_gib + job.gpu_gib <= limits.gpu_gib


def _give_turn(process: _Process, others: Sequence[_Process], limits: Limits) -> None:
    """Let a process have the machine to itself until it is over."""
    start = time.monotonic()
    for other in others:
        other.send_signal(signal.SIGSTOP)
    time.sleep(DRAIN_S)
    with contextlib.suppress(BrokenPipeError):
        process.popen.stdin.write(b"\n")
    while not process.is_over(limits):
        time.sleep(POLL_S)
    for other in others:
        other.send_signal(signal.SIGCONT)
        other.suspended_s += time.monotonic() - start
