"""One process that acts as a rank of a large job, for `dtrainer estimate`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from dtrainer import _compat
from dtrainer.distributed.world import World


class SimulatedWorld(World):
    """A world on the CPU that acts as rank 0 of many. Its sync points involve no other rank."""

    is_simulated = True

    def __init__(self, timeout_s: float) -> None:
        super().__init__("cpu", timeout_s)

    @contextmanager
    def fake_group(self, size: int) -> Iterator[None]:
        """During the `with` block, the default process group has this size, and its collectives send nothing."""
        excepthook = sys.excepthook  # torch wraps it, to put the rank before each line of a traceback.
        _compat.init_fake_process_group(size)
        self.size = size
        try:
            yield
        finally:
            dist.destroy_process_group()
            sys.excepthook = excepthook

    def all_gather(self, tensor: Tensor) -> Tensor:
        return torch.cat([tensor] * self.data.size)
