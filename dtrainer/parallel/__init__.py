"""How a model is spread over the ranks."""

from dtrainer.parallel.ddp import DDP

__all__ = ["DDP"]
