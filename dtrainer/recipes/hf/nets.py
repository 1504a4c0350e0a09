"""Questions about a model of transformers, or a peft model around one."""

from __future__ import annotations

from typing import Any

import transformers
from torch import nn


def is_adapter(net: Any) -> bool:
    return hasattr(net, "get_base_model")


def base_of(net: Any) -> Any:
    """Return the model of transformers. peft puts LoRA's layers into that one, so it runs with them."""
    return net.get_base_model() if is_adapter(net) else net


def learns_prompt(net: Any) -> bool:
    return is_adapter(net) and net.active_peft_config.is_prompt_learning


def is_sharded(module: nn.Module) -> bool:
    return any(hasattr(parameter, "to_local") for parameter in module.parameters())


def has_layerdrop(config: Any) -> bool:
    """Return whether the model, or a part of it, skips layers at random while it trains."""
    return any(
        has_layerdrop(value) if isinstance(value, transformers.PreTrainedConfig) else "layerdrop" in name and value
        for name, value in vars(config).items()
    )
