"""Starts and watches one torchrun job for scripts/chaos."""

import contextlib
import itertools
import os
import random
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

JOB = Path(__file__).resolve().with_name("job.py")
PATIENCE_S = 120
PAUSE_S = 0.05
# These are below the ephemeral range, where another job could be given the port before torchrun has bound it.
PORTS = itertools.count(random.randrange(20_000, 28_000))


class Failure(Exception):
    """A job did not behave as it should after a fault."""


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failure(otherwise)


def wait_for(condition: Callable[[], object], what: str) -> None:
    deadline_s = time.monotonic() + PATIENCE_S
    while not condition():
        expect(time.monotonic() < deadline_s, f"hang: waited {PATIENCE_S} s for {what}")
        time.sleep(0.02)


def free_port() -> int:
    while True:
        with socket.socket() as listener, contextlib.suppress(OSError):
            listener.bind(("127.0.0.1", port := next(PORTS)))
            return port


def uses_fsdp() -> bool:
    """`--fsdp` sets this variable, which the job reads too."""
    return bool(os.environ.get("CHAOS_FSDP"))


def count_ranks() -> int:
    """`--mesh` sets this variable."""
    return 4 if os.environ.get("CHAOS_MESH") else 2


def complete_checkpoints(run_dir: Path) -> list[Path]:
    while True:
        with contextlib.suppress(FileNotFoundError):  # The job may delete a folder while it is being searched.
            manifests = run_dir.glob("checkpoints/step-????????/manifest.json")
            return sorted([*run_dir.glob("checkpoints/step-*.pt"), *(manifest.parent for manifest in manifests)])


class Launch:
    """One torchrun process. A thread reads its output to track the ranks' process ids and the current step."""

    def __init__(
        self,
        folder: Path,
        steps: int,
        pause_s: float = 0,
        fault: str = "",
        restarts: int = 0,
        run_dir: Path | str | None = None,
        environment: dict[str, str] | None = None,
    ) -> None:
        self.folder, self.run_dir, self.steps = folder, run_dir or folder / "run", steps
        self.output, self.is_paused = "", False
        self.ranks: dict[int, int] = {}
        self.start = self.step = -1
        options = f"--nproc-per-node {count_ranks()} --master-addr 127.0.0.1 --master-port {free_port()}"
        options += f" --max-restarts {restarts}"
        arguments = [self.run_dir, str(steps), str(pause_s)]
        environment = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CHAOS_FAULT": fault, **(environment or {})}
        launcher = ["-m", "torch.distributed.run", *options.split()]
        if os.environ.get("CHAOS_OWN_RANKS"):  # The process becomes torchrun.
            launcher = []
            environment["PET_MAX_RESTARTS"] = str(restarts)
        self.torchrun = subprocess.Popen(
            [sys.executable, *launcher, JOB, *arguments],
            cwd=folder,
            env={**os.environ, **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self) -> "Launch":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        with (self.folder / "output.txt").open("a") as file:
            file.write(f"=== launch\n{self.output}")

    def _read(self) -> None:
        for line in self.torchrun.stdout:
            match line.split():
                case ["chaos", "rank", rank, pid]:
                    self.ranks[int(rank)] = int(pid)
                case ["chaos", "start", step]:
                    self.start = self.step = int(step)
                case ["chaos", "step", step]:
                    self.step = int(step)
                case ["chaos", "paused"]:
                    self.is_paused = True
                case [_, *_]:
                    self.output += line

    def processes(self) -> list[psutil.Process]:
        """Return all processes of this launch, which are found by their working directory."""
        return [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(self.folder)]

    def has_ended(self) -> bool:
        return self.torchrun.poll() is not None

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        wait_for(lambda: condition() or self.has_ended(), what)
        expect(not self.has_ended(), f"the job ended before {what}")

    def wait_for_end(self) -> None:
        wait_for(self.has_ended, "torchrun to end")
        wait_for(lambda: not self._reader.is_alive() and not self.processes(), "the last process to end")

    def finish(self) -> None:
        while not self.has_ended():
            wait_for(lambda step=self.step: self.step != step or self.has_ended(), "a step")
        self.wait_for_end()
        expect(self.torchrun.returncode == 0, "a launch with no fault failed")

    def checkpoints(self) -> list[Path]:
        return complete_checkpoints(self.run_dir)

    def result(self) -> Path:
        """Return a local folder with the finished run."""
        return self.run_dir

    def saved_step(self) -> int:
        return max((int(path.stem.removeprefix("step-")) for path in self.checkpoints()), default=0)

    def expect_text(self, pattern: str) -> None:
        expect(re.search(pattern, self.output), f"the output lacks {pattern!r}")
