"""The files that describe a run: its id, `config.yaml`, and `launches.jsonl`, with a line for each launch of `fit`."""

from __future__ import annotations

import contextlib
import functools
import json
import platform
import subprocess
import sys
import time
import uuid
import zlib
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from dtrainer.redaction import REDACTED, redact, redact_command, remember
from dtrainer.storage import Storage
from dtrainer.storage.names import CONFIG, LAUNCHES, RUN_ID


class RunRecords:
    """Reads and writes those files on rank 0. It remembers them, so that it can write them again if they get lost."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._contents: dict[str, bytes] = {}

    def run_id(self) -> str:
        """Return the id by which loggers know this run. The first call for a run folder creates it."""
        self._contents[RUN_ID] = self._storage.read_bytes(RUN_ID).strip()
        if not self._contents[RUN_ID]:
            self._write(RUN_ID, uuid.uuid4().hex.encode())
        return self._contents[RUN_ID].decode(errors="replace")

    def has_another_run(self) -> bool:
        """Return whether `fit` has run in the folder under another id than `run_id` returned."""
        return self._has_another_id() and self._storage.exists(LAUNCHES)

    def launches(self) -> list[dict[str, Any]]:
        """Return the recorded launches, without damaged lines."""
        parsed = []
        for line in self._storage.read_bytes(LAUNCHES).splitlines():
            with contextlib.suppress(ValueError):
                parsed.append(json.loads(line))
        return [launch for launch in parsed if isinstance(launch, dict)]

    def add_launch(self, launch: Mapping[str, Any], config_yaml: str | None) -> list[str]:
        """Add a line with these values, the time, the command line, the git commit and the versions. Save the config.

        Returns:
            A notice if a `config.yaml` that no launch wrote was renamed.
        """
        line = {
            **launch,
            "time": time.time(),
            "command": sys.orig_argv,
            "git_commit": _git_commit(),
            "versions": _versions(),
        }
        config = config_yaml and config_yaml.encode()
        if config:
            line["config_crc32"] = zlib.crc32(config)
        hidden = {name for name, value in launch.get("config", {}).items() if value == REDACTED}
        earlier = [_redact_line(each, hidden) for each in self._storage.read_bytes(LAUNCHES).splitlines()]
        lines = [*earlier, json.dumps(redact_launch(line), default=str).encode()]
        self._write(LAUNCHES, b"\n".join(lines) + b"\n")
        return self._write_config(config) if config else []

    def has_written_config(self) -> bool:
        """Return whether the folder has a `config.yaml` that is as some launch wrote it."""
        config = self._storage.read_bytes(CONFIG)
        return bool(config) and zlib.crc32(config) in [launch.get("config_crc32") for launch in self.launches()]

    def write_missing(self) -> None:
        """An evaluation may have given a lost folder a new id. The run's own replaces that."""
        for name, data in self._contents.items():
            if not self._storage.exists(name) or (name == RUN_ID and self._has_another_id()):
                self._storage.write_bytes(name, data)

    def delete_partial_files(self) -> None:
        self._storage.delete_partial_files("", is_ours=lambda name: name in (LAUNCHES, RUN_ID, CONFIG))

    def _has_another_id(self) -> bool:
        return self._storage.read_bytes(RUN_ID).strip() not in (b"", self._contents[RUN_ID])

    def _write_config(self, config: bytes) -> list[str]:
        notices = []
        if self._storage.size(CONFIG) and not self.has_written_config():
            new_name = self._storage.set_aside(CONFIG, ".old.yaml")
            notices.append(f"Renamed {self._storage.location(CONFIG)} to {new_name}, to save this launch's config.")
        self._write(CONFIG, config)
        return notices

    def _write(self, name: str, data: bytes) -> None:
        self._storage.write_bytes(name, data)
        self._contents[name] = data


def redact_launch(launch: Mapping[str, Any]) -> dict[str, Any]:
    """Return a line of `launches.jsonl` without secrets. Earlier releases have recorded them."""
    remember(launch.get("config"))  # The command may have the same secret under another name.
    redacted = dict(launch)
    if "config" in launch:
        redacted["config"] = redact(launch["config"])
    if isinstance(launch.get("command"), list):
        redacted["command"] = redact_command([str(argument) for argument in launch["command"]])
    return redacted


def _redact_line(line: bytes, hidden: set[str]) -> bytes:
    """Redact an earlier launch's line. `hidden` has the settings that are secrets now, such as ignored arguments."""
    try:
        launch = json.loads(line)
        config = launch["config"]
        names = hidden & config.keys()
    except (ValueError, TypeError, KeyError, AttributeError):
        return redact(line.decode(errors="surrogateescape")).encode(errors="surrogateescape")
    for name in names:
        if config[name]:
            remember(str(config[name]), name, is_ignored=True)
            config[name] = REDACTED
    return json.dumps(redact_launch(launch)).encode()


def _git_commit() -> str | None:
    """Return the commit of the working directory, which is the user's project."""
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
