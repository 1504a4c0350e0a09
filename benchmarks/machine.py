"""What a measurement ran on."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path

import torch

PACKAGES = ("torch", "lightning", "transformers", "trl", "liger-kernel", "flash-attn", "unsloth")


def cores() -> int:
    return len(os.sched_getaffinity(0))


def describe(device: torch.device) -> dict[str, str]:
    """Return the hardware, the revision, and the version of each of `PACKAGES` that is installed."""
    description = {"device": _device_name(device), "cores": str(cores()), "revision": _revision()}
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            description[package] = metadata.version(package)
    return description


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()


def _revision() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    try:
        return subprocess.check_output(command, cwd=Path(__file__).parent, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
