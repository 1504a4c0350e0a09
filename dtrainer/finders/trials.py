"""What the finders need from a trainer."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from dtrainer.callbacks.base import Callback
from dtrainer.calls.attributes import LoaderSize
from dtrainer.distributed import World
from dtrainer.finders.job import Job
from dtrainer.seeding import fork_rng


class Measurement(NamedTuple):
    peak_bytes: float
    """It is infinite if the memory ran out."""
    loader: LoaderSize | None


class Trials(Protocol):
    """Each method uses up the job, which must be a copy. None writes a file, or calls the trainer's loggers."""

    @property
    def world(self) -> World: ...

    def train(self, job: Job, steps: int, callback: Callback) -> None:
        """Train with the trainer's settings, and without its schedulers. Give the callback a row for each step."""

    def try_memory(self, job: Job, steps: int) -> LoaderSize | None:
        """Run so many steps in the way that needs the most memory, and as many batches of validation."""

    def estimate(self, job: Job) -> Measurement | None:
        """Like `try_memory`, on fake tensors. The process must be alone."""

    def global_batch_size(self, batch_size: int) -> int:
        """Return the number of samples in the trainer's step, if the loader has this batch size."""

    def say(self, text: str) -> None:
        """Show a line of progress."""


@contextmanager
def leaving_no_trace(world: World) -> Iterator[None]:
    """The real run gives the same warnings, and must get the same random numbers as without a trial."""
    with fork_rng(world.device), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
