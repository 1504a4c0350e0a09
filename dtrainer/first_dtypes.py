"""The half-precision dtype that a parameter had before it became a float32 master. See `parallel/master_weights.py`.

Its layer keeps that, since later calls of a trainer need it too, and since FSDP replaces the parameters.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

_ATTRIBUTE = "_dtrainer_first_dtypes"


def remember(layer: nn.Module, name: str, dtype: torch.dtype) -> None:
    vars(layer)[_ATTRIBUTE] = {**vars(layer).get(_ATTRIBUTE, {}), name: dtype}


def find(model: nn.Module) -> dict[Tensor, torch.dtype]:
    """Return the first dtype of each parameter that has been converted."""
    return {
        parameter: first[name]
        for layer in model.modules()
        if (first := vars(layer).get(_ATTRIBUTE))
        for name, parameter in layer.named_parameters(recurse=False)
        if name in first and parameter.dtype == torch.float32
    }
