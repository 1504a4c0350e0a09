"""Calling `training_step` and the other step methods of the user's module."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import nn

from dtrainer.config import TrainerConfig
from dtrainer.data.micro_batch import MicroBatch
from dtrainer.errors import UsageTypeError
from dtrainer.graphs.step_graphs import StepGraphs
from dtrainer.hosting import hooks_of
from dtrainer.module import Module

EVALUATION_METHODS = {"val": "validation_step", "test": "test_step", "predict": "predict_step"}
_NEEDED_BY = {
    "training_step": "fit",
    "configure_optimizers": "fit",
    "validation_step": "validation",
    "test_step": "test",
    "predict_step": "predict",
}


def require_method(model: nn.Module, name: str) -> Any:
    """Return one of the methods that a user defines on their module, or raise an error that says it is missing."""
    method = getattr(model, name, None)
    if not callable(method):
        arguments = "self, batch" if name.endswith("_step") else "self"
        raise UsageTypeError(
            f"{type(model).__name__} has no {name}, which {_NEEDED_BY[name]} needs. Define {name}({arguments})."
        )
    return method


class StepMethod:
    """Calls a step method with the arguments that it takes, under autocast and compiled if the settings ask for it.

    An adapter's method may also take `_micro_batch`. That is None for a filler, and while lazy modules are initialised.
    """

    def __init__(self, model: Module, name: str, config: TrainerConfig, device: torch.device) -> None:
        method = self._users_method = require_method(model, name)
        self._hooks = hooks_of(model)
        offered = ["batch_idx", "dataloader_idx"] + (["optimizer_idx"] if name == "training_step" else [])
        signature = inspect.signature(method)
        self.keywords = [keyword for keyword in (*offered, "_micro_batch") if keyword in signature.parameters]
        """The arguments that the method takes after the batch."""
        try:
            signature.bind(None, **dict.fromkeys(self.keywords))
        except TypeError:
            raise UsageTypeError(
                f"{name} takes ({', '.join(signature.parameters)}); expected the batch, and then "
                f"any of {', '.join(offered)} under those names."
            ) from None
        self.uses_cuda_graphs = config.compile in ("reduce-overhead", "max-autotune")
        """Each call then overwrites the outputs and the gradients of the previous one."""
        if config.compiler:
            method = config.compiler(method)
        elif config.compile and config.compile != "blocks":
            method = torch.compile(method, mode=None if config.compile is True else config.compile)
        self._method, self._device_type = method, device.type
        self._dtype = None if hooks_of(model).applies_autocast else config.autocast_dtype

    def __call__(
        self,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
        optimizer_idx: int = 0,
        micro_batch: MicroBatch | None = None,
        graphs: StepGraphs | None = None,
    ) -> Any:
        others = dataloader_idx, optimizer_idx, micro_batch
        if graphs is None:
            return self._call(batch, batch_idx, *others)
        if self._hooks.adapted_module() is None or graphs.refusal:
            return graphs(
                self._users_method,
                lambda *given: self._call(given[0], given[1], *others),
                batch,
                batch_idx,
                dataloader_idx,
            )
        self._hooks.graphs = graphs  # The adapter's hooks around the step stay in Python.
        try:
            return self._call(batch, batch_idx, *others)
        finally:
            self._hooks.graphs = None

    def _call(
        self, batch: Any, batch_idx: int, dataloader_idx: int, optimizer_idx: int, micro_batch: MicroBatch | None
    ) -> Any:
        keywords = {}
        if self.keywords:
            offered = {
                "batch_idx": batch_idx,
                "dataloader_idx": dataloader_idx,
                "optimizer_idx": optimizer_idx,
                "_micro_batch": micro_batch,
            }
            keywords = {name: offered[name] for name in self.keywords}
        if self._dtype is None:
            return self._method(batch, **keywords)
        with torch.autocast(self._device_type, self._dtype):
            return self._method(batch, **keywords)
