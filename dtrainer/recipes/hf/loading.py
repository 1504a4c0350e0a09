"""Loads models and tokenizers, and checks the recipes' arguments."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection
from typing import Any

import torch
import transformers

from dtrainer.errors import UsageError


def from_pretrained(auto_class: Any, name: str, **options: Any) -> Any:
    try:
        return auto_class.from_pretrained(os.path.expanduser(name), **options)
    except OSError as error:
        raise UsageError(f"Cannot load {name!r}; expected a model's name on the Hub, or a folder. {error}") from None


def load_tokenizer(name: str) -> Any:
    return from_pretrained(transformers.AutoTokenizer, name)


def check_max_length(max_length: int, tokenizer: Any) -> None:
    limit, name = tokenizer.model_max_length, tokenizer.name_or_path
    if not 2 <= max_length <= limit:
        raise UsageError(f"max_length is {max_length}; expected from 2 to {limit}, the limit of {name}.")


def check_vocabulary(net: Any, tokenizer: Any, get_used_ids: Callable[[], Collection[int | None]]) -> None:
    """Raise an error if the model has no embedding for a token that it may get.

    A special token counts only if the data uses it, since a text-only model may come with a tokenizer that has one for
    images. `get_used_ids` may read all the data, so it is called only if the tokenizer is larger than the model.
    """
    rows, ids = net.get_input_embeddings().weight.shape[0], set(tokenizer.get_vocab().values())
    if max(ids) < rows:
        return
    special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    needed = max(ids - special.difference(get_used_ids())) + 1
    if rows < needed:
        raise UsageError(
            f"The model's vocab_size is {rows}, and the tokenizer needs {needed}. Use the model's own tokenizer or, "
            "for a new model, set vocab_size in config."
        )


def check_val_share(val_share: float) -> None:
    if not 0 <= val_share < 1:
        raise UsageError(f"val_share is {val_share}; expected a fraction of at least 0 and below 1, such as 0.05.")


def check_at_least(minimum: float, **values: float | None) -> None:
    """Raise an error that names the first of `values` that is too small or not finite. None is allowed."""
    for name, value in values.items():
        if value is not None and not minimum <= value < math.inf:
            raise UsageError(f"{name} is {value!r}; expected a number of {minimum} or more.")


def load_causal_lm(name: str, dtype: torch.dtype, config: dict[str, Any]) -> Any:
    try:
        return from_pretrained(transformers.AutoModelForCausalLM, name, dtype=dtype, **config)
    except TypeError as error:
        if unknown := [key for key in config if f"unexpected keyword argument {key!r}" in str(error)]:
            raise UsageError(f"config has {unknown[0]!r}, which is no setting of {name}. Correct it.") from None
        raise


def new_causal_lm(name: str, dtype: torch.dtype, changes: dict[str, Any]) -> Any:
    """Return a model with random weights, and the configuration of `name` with these changes."""
    changes = dict(changes)
    options = {key: changes.pop(key) for key in ("attn_implementation", "trust_remote_code") if key in changes}
    config, unused = from_pretrained(transformers.AutoConfig, name, return_unused_kwargs=True, **options, **changes)
    if unknown := [key for key in changes if key in unused]:
        raise UsageError(f"config has {unknown[0]!r}, which is no setting of {type(config).__name__}. Correct it.")
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **options)
