"""Runs one of this package's probes in new processes."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import pty
import struct
import subprocess
import sys
import tempfile
import termios
from pathlib import Path
from typing import Any


def launch(module: str, *arguments: object, ranks: int = 0, device_type: str = "cpu") -> Any:
    """Run a module, under torchrun if `ranks` is given, and return the results that it wrote as JSON.

    Its output goes to a pseudo-terminal, so that the trainer draws its progress bars as it would for a user.
    """
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    if device_type == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "results.json"
        python = [sys.executable, *torchrun] if ranks else [sys.executable]
        command = [*python, "-m", f"benchmarks.costs.{module}", results, *arguments]
        screen, terminal = pty.openpty()
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 40, 100, 0, 0))
        process = subprocess.Popen(list(map(str, command)), stdout=terminal, stderr=terminal, env=environment)
        os.close(terminal)
        output = b""
        with contextlib.suppress(OSError):
            while data := os.read(screen, 2**16):
                output = (output + data)[-8000:]
        os.close(screen)
        if process.wait():
            sys.exit(f"{module} failed:\n{output.decode(errors='replace')}")
        return json.loads(results.read_text())
