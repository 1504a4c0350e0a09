"""Loads models and tokenizers, and checks the recipes' arguments."""

from __future__ import annotations

import math
import os
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers

from dtrainer.errors import UsageError

_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model", "tekken.json")
_SECRETS = ("token", "use_auth_token", "proxies")


def from_pretrained(auto_class: Any, name: str, **options: Any) -> Any:
    try:
        return auto_class.from_pretrained(os.path.expanduser(name), **options)
    except OSError as error:
        raise UsageError(f"Cannot load {name!r}; expected a model's name on the Hub, or a folder. {error}") from None


def load_tokenizer(name: str) -> Any:
    return from_pretrained(transformers.AutoTokenizer, name)


def find_tokenizer(name: str) -> Any:
    """Return the tokenizer that comes with a model, or None if it comes without one."""
    path = Path(name).expanduser()
    if path.exists() and not any(file for pattern in _TOKENIZER_FILES for file in path.glob(pattern)):
        return None
    try:
        tokenizer = load_tokenizer(name)
    except (ValueError, TypeError, ImportError) as error:  # A repository on the Hub may have only weights.
        warnings.warn(f"{name} has no tokenizer that transformers can load: {error}", stacklevel=2)
        return None
    # Without files, transformers builds a tokenizer that has little besides its special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None


def absolute_if_folder(name: str) -> str:
    """An adapter and a checkpoint record their base, and may be opened from another directory."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.isdir(path) else name


def refuse_run_folder(name: str) -> None:
    """Raise an error if `name` is a run folder, or a `pretrained` folder that its run has not written yet.

    transformers' own error would be about names on the Hub.
    """
    path = Path(name).expanduser()
    run = path.parent if path.name == "pretrained" else path
    is_model = any(path.glob("*config.json"))
    if not is_model and (run / "launches.jsonl").exists():
        raise UsageError(
            f"{name} is not a saved model. When the run in {run} has finished, its model is in {run / 'pretrained'}. "
            f"To use it before then, run dtrainer export {run}, and pass the exported folder as the name."
        )


def without_secrets(config: dict[str, Any]) -> dict[str, Any]:
    """Return the changes that a checkpoint may store. `from_pretrained` also takes the Hub's token among them."""
    return {name: value for name, value in config.items() if name not in _SECRETS}


def check_max_length(max_length: int, tokenizer: Any) -> None:
    limit, name = tokenizer.model_max_length, tokenizer.name_or_path
    if not 2 <= max_length <= limit:
        raise UsageError(f"max_length is {max_length}; expected from 2 to {limit}, the limit of {name}.")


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
        # With kernels from the Hub, a run's numbers would depend on what a machine can download.
        options = {"use_kernels": False, **config}
        return from_pretrained(transformers.AutoModelForCausalLM, name, dtype=dtype, **options)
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
