"""What a check is.

A check is a function named `check_<name>` that takes a `Context`, and every rank calls it. It returns a text that says
what it saw, of which rank 0's is printed, or it raises `Failed` or `Skipped`. One rank may raise those alone, but only
after the check's last collective. Any other exception is a failure too.

Work that could hang goes inside a call of a trainer, or else inside `with world.watch():` on every rank.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dtrainer.distributed import World


@dataclass(frozen=True)
class Context:
    """What a check works with."""

    world: World
    folder: Any
    """A temporary `Path` or `Url` inside the user's folder. A path may exist only on rank 0's machine."""
    requested_device: str
    """The value of `--device`. The device that it led to is `world.device`."""
    timeout: str


Check = Callable[[Context], str]


class Failed(Exception):
    """The check saw something wrong. The message says what, and what to try."""


class Skipped(Exception):
    """The device or the file system lacks something that the trainer can do without. The message says what."""
