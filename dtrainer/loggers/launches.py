"""`launches.jsonl`: one line for each launch of `fit` that trained, with what it ran on."""

from __future__ import annotations

import contextlib
import functools
import json
import platform
import subprocess
import sys
import time
import uuid
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from dtrainer.disk import replacing_text

_NAME = "launches.jsonl"


def run_id(run_dir: Path) -> str:
    """The folder's id, which the first call that logs there draws. Outside loggers know the run by it."""
    path = run_dir / ".run_id"
    with contextlib.suppress(OSError):
        return path.read_text(encoding="utf-8").strip()
    fresh = uuid.uuid4().hex
    with contextlib.suppress(OSError), replacing_text(path) as file:
        file.write(fresh)
    return fresh


def record(run_dir: Path, launch: Mapping[str, Any]) -> None:
    line = {
        **launch,
        "time": time.time(),
        "command": sys.orig_argv,
        "git_commit": _git_commit(),
        "versions": _versions(),
    }
    lines = [*_read(run_dir), json.dumps(line, default=str)]
    with replacing_text(run_dir / _NAME) as file:
        file.writelines(line + "\n" for line in lines)


def _read(run_dir: Path) -> list[str]:
    path = run_dir / _NAME
    return path.read_text(encoding="utf-8-sig").splitlines() if path.exists() else []


def _git_commit() -> str | None:
    """Of the working directory, which is the user's project."""
    try:
        git = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return git.stdout.strip()


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("dtrainer", "torch", "torchmetrics", "numpy"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
