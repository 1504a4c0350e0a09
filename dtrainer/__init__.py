"""A distributed trainer for PyTorch."""

from dtrainer.callbacks.base import Callback
from dtrainer.callbacks.ema import EMA
from dtrainer.callbacks.monitors import EarlyStopping, KeepBest
from dtrainer.callbacks.profiler import Profiler
from dtrainer.checkpoint.export import export_weights
from dtrainer.checkpoint.weights import load_callback_states, load_weights
from dtrainer.data.streams import Stream
from dtrainer.deferred import defer_init
from dtrainer.loggers.base import Logger
from dtrainer.module import DataModule, Module, Schedule
from dtrainer.parallel import DDP, FSDP
from dtrainer.seeding import seed_everything
from dtrainer.trainer import Trainer

__all__ = [
    "DDP",
    "EMA",
    "FSDP",
    "Callback",
    "DataModule",
    "EarlyStopping",
    "KeepBest",
    "Logger",
    "Module",
    "Profiler",
    "Schedule",
    "Stream",
    "Trainer",
    "defer_init",
    "export_weights",
    "load_callback_states",
    "load_weights",
    "seed_everything",
]
