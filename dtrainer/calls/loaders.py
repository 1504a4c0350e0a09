"""Opens the loaders of `fit`."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from dtrainer.calls.call import Call
from dtrainer.data.loaders import is_iterator, loaders_by_suffix, open_sources
from dtrainer.data.source import BatchSource
from dtrainer.errors import UsageError, UsageTypeError
from dtrainer.seeding import fork_rng
from dtrainer.train.data import TrainingData


class Loaders:
    """Takes the arguments of `fit`. One that is None comes from a datamodule. The call's end closes the loaders."""

    def __init__(self, call: Call, train_loader: Any, val_loaders: Any) -> None:
        self._call = call
        self._train_loader = train_loader
        self._val_loaders = val_loaders
        self._train_cleanup = ExitStack()
        self._val_cleanup = ExitStack()

    def open(self) -> tuple[TrainingData, dict[str, BatchSource]]:
        """Set up the datamodules. Return the training data, and the validation loaders by their metrics' suffix."""
        call = self._call
        train_loader, val_loaders = call.set_up_data(
            train_dataloader=self._train_loader, val_dataloader=self._val_loaders
        )
        call.cleanup.enter_context(self._train_cleanup)
        call.cleanup.enter_context(self._val_cleanup)
        source = self.open_train(train_loader)
        call.note_loader(source)
        val_sources = self.open_val(val_loaders) if call.config.validate_every else {}
        needs_all_ranks = call.strategy.training_needs_all_ranks
        min_batches = call.attributes.min_batches_per_step
        data = TrainingData(source, call.model, needs_all_ranks, call.config, call.state, call.world, min_batches)
        return data, val_sources

    def open_only_validation(self) -> dict[str, BatchSource]:
        (val_loaders,) = self._call.set_up_data(val_dataloader=self._val_loaders)
        self._call.cleanup.enter_context(self._val_cleanup)
        return self.open_val(val_loaders)

    def open_train(self, loader: Any) -> BatchSource:
        """This closes any earlier one, and so does `open_val`."""
        self._train_cleanup.close()
        if loader is None:
            raise UsageError("fit has no training data. Pass train_dataloader, or a datamodule that has that method.")
        return open_sources("train_dataloader", {"": loader}, self._call.world, self._train_cleanup)[""]

    def open_val(self, val_loaders: Any) -> dict[str, BatchSource]:
        self._val_cleanup.close()
        call = self._call
        loaders = loaders_by_suffix(val_loaders) if call.config.limit_val_batches != 0 else {}
        with fork_rng(call.world.device):
            has_iterator = any(is_iterator(each, may_move_on=bool(call.host)) for each in loaders.values())
        if has_iterator:
            raise UsageTypeError(
                "A validation loader is an iterator, which can be read only once. Pass a list, a DataLoader, "
                "or an object whose __iter__ starts from the same first batch each time."
            )
        call.attributes.num_sanity_val_batches = [0] * len(loaders)
        return call.open_sources("val", loaders, self._val_cleanup)
