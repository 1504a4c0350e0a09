"""The data hooks of a LightningDataModule, or of a LightningModule, as a `dt.DataModule`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader

from dtrainer import _compat
from dtrainer.errors import UsageError
from dtrainer.hosting import AdapterHooks
from dtrainer.lightning.proxy import TrainerProxy
from dtrainer.lightning.support import base_class, defines
from dtrainer.module import DataModule
from dtrainer.trainer_view import TrainerView


class AdaptedData(DataModule, AdapterHooks):
    def __init__(self, original: Any) -> None:
        self._original, self.hparams = original, _compat.logged_hparams(original)

    @contextmanager
    def around_call(self, trainer: TrainerView, call: str, datamodule: DataModule | None) -> Iterator[None]:
        original, before = self._original, self._original.trainer
        original.trainer = TrainerProxy(trainer, call, original)
        try:
            yield
            original.teardown(call)
        except BaseException as error:
            original.on_exception(error)
            raise
        finally:
            original.trainer = before

    def prepare_data(self) -> None:
        if self._original.prepare_data_per_node or self._original.trainer.is_global_zero:
            self._original.prepare_data()

    def setup(self) -> None:
        original = self._original
        original.setup(original.trainer._stage)
        if base_class(original, "LightningModule"):
            original.configure_model()
        elif original.trainer.training and original.state_dict():
            raise UsageError(
                f"{type(original).__name__}.state_dict returns state, which dtrainer does not save. Remove it: "
                "the trainer itself resumes at the same place in the data, and seeds setup the same way each time."
            )

    def train_dataloader(self) -> Any:
        return self._loaders("train_dataloader")

    def val_dataloader(self) -> Any:
        return self._loaders("val_dataloader")

    def test_dataloader(self) -> Any:
        return self._loaders("test_dataloader")

    def predict_dataloader(self) -> Any:
        return self._loaders("predict_dataloader")

    def _loaders(self, hook: str) -> Any:
        loaders = getattr(self._original, hook)() if defines(self._original, hook) else None
        if hook != "train_dataloader" and isinstance(loaders, list | tuple):
            # In Lightning an empty list means no loader, and a list of one adds no suffix to the metrics' names.
            if len(loaders) == 1 and isinstance(loaders[0], DataLoader):
                return loaders[0]
            return loaders or None
        return loaders
