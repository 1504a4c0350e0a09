"""Calling a step method: with the arguments that it takes, under autocast, and compiled if asked."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import nn

from dtrainer.errors import UsageTypeError
from dtrainer.settings import Settings

_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def require_method(model: nn.Module, name: str, arguments: str, why: str) -> Any:
    method = getattr(model, name, None)
    if not callable(method):
        raise UsageTypeError(f"{type(model).__name__} has no {name}, which {why} needs. Define {name}({arguments}).")
    return method


class StepMethod:
    def __init__(self, model: nn.Module, name: str, why: str, settings: Settings, device: torch.device) -> None:
        method = require_method(model, name, "self, batch", why)
        offered = ["batch_idx", "dataloader_idx"] + ["optimizer_idx"] * (name == "training_step")
        signature = inspect.signature(method)
        self.extras = [extra for extra in offered if extra in signature.parameters]
        try:
            signature.bind(None, **dict.fromkeys(self.extras))
        except TypeError:
            raise UsageTypeError(
                f"{name} takes ({', '.join(signature.parameters)}); expected the batch, and then "
                f"any of {', '.join(offered)} under those names."
            ) from None
        self.reuses_outputs = settings.compile in ("reduce-overhead", "max-autotune")
        """CUDA graphs write each call's results, its gradients too, over those of the last."""
        if settings.compile:
            method = torch.compile(method, mode=None if settings.compile is True else settings.compile)
        self._method, self._dtype, self._device_type = method, _DTYPES[settings.precision], device.type

    def __call__(self, batch: Any, batch_idx: int, dataloader_idx: int = 0, optimizer_idx: int = 0) -> Any:
        extras = {}
        if self.extras:
            offered = {"batch_idx": batch_idx, "dataloader_idx": dataloader_idx, "optimizer_idx": optimizer_idx}
            extras = {name: offered[name] for name in self.extras}
        if self._dtype is None:
            return self._method(batch, **extras)
        with torch.autocast(self._device_type, self._dtype):
            return self._method(batch, **extras)
