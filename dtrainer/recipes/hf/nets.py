"""Questions about a model of transformers, or a peft model around one."""

from __future__ import annotations

from typing import Any

import transformers
from torch import Tensor, nn

from dtrainer import _compat, shards
from dtrainer.recipes.hf import vocabulary

_POSITION_LIMITS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def is_adapter(net: Any) -> bool:
    return hasattr(net, "get_base_model")


def base_of(net: Any) -> Any:
    """Return the model of transformers. peft puts LoRA's layers into that one, so it runs with them."""
    return net.get_base_model() if is_adapter(net) else net


def learns_prompt(net: Any) -> bool:
    return is_adapter(net) and net.active_peft_config.is_prompt_learning


def is_sharded(module: nn.Module) -> bool:
    return any(hasattr(parameter, "to_local") for parameter in module.parameters())


def has_no_values(module: nn.Module) -> bool:
    """Return whether `dtrainer estimate` is running it."""
    return _compat.is_fake(shards.local(next(module.parameters())))


def max_positions(net: Any) -> int | None:
    config = net.config.get_text_config()
    limits = (getattr(config, name, None) for name in _POSITION_LIMITS)
    limit = next((each for each in limits if each and each > 0), None)
    if limit and vocabulary.positions_follow_padding(net):
        return limit - config.pad_token_id - 1
    return limit


def has_layerdrop(config: Any) -> bool:
    """Return whether the model, or a part of it, skips layers at random while it trains."""
    return any(
        has_layerdrop(value) if isinstance(value, transformers.PreTrainedConfig) else "layerdrop" in name and value
        for name, value in vars(config).items()
    )


def is_stack_of_experts(name: str, weight: Tensor) -> bool:
    """Return whether the parameter holds one matrix for each expert."""
    return weight.ndim == 3 and ".experts." in name


def share_in_use(name: str, weight: Tensor, config: Any) -> float:
    """Return the share of the parameter that one token passes through. It is below 1 for a stack of experts."""
    used_experts = getattr(config, "num_experts_per_tok", None)
    return used_experts / len(weight) if isinstance(used_experts, int) and is_stack_of_experts(name, weight) else 1


def checkpoint_activations(net: Any) -> None:
    # Newer releases of transformers have renamed this method.
    enable = getattr(net, "activation_checkpointing_enable", None) or net.gradient_checkpointing_enable
    enable({"use_reentrant": False})
