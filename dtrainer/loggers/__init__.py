"""Outside loggers. Importing this package imports none of their libraries."""

from dtrainer.loggers.base import Logger, RunInfo
from dtrainer.loggers.mlflow import MLflowLogger
from dtrainer.loggers.tensorboard import TensorBoardLogger
from dtrainer.loggers.wandb import WandbLogger

__all__ = ["Logger", "MLflowLogger", "RunInfo", "TensorBoardLogger", "WandbLogger"]
