"""Data parallelism in which every rank has the complete model."""

from dtrainer.parallel.ddp.strategy import DDP

__all__ = ["DDP"]
