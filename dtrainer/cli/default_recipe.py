"""The built-in GPT recipe, which trains when there is no --model, and its default settings."""

from __future__ import annotations

from typing import Any

from jsonargparse import Namespace

_MODEL = "dtrainer.recipes.gpt.GPT"
_DATA = "dtrainer.recipes.gpt.Text"
_KEEP_BEST = "dtrainer.KeepBest"
_PRINT_SAMPLE = "dtrainer.recipes.gpt.PrintSample"
_BATCH_SIZE = 16
CLASSES = {"model": _MODEL, "data": _DATA}


def is_chosen(config: Namespace) -> bool:
    """Return whether the model is the built-in GPT, by default or because the user named it."""
    return config.get("model.class_path") == _MODEL


def defaults(config: Namespace) -> dict[str, Any]:
    """Return the parser's defaults for the recipe. Some depend on what the user has set in `config`."""
    data = None
    if config.get("data.class_path") == _DATA:
        data = {"class_path": _DATA, "init_args": {"context": config.model.init_args.context}}
    return {
        "model": {"class_path": _MODEL},
        "data": data,
        "trainer.max_steps": 500 if config.trainer.max_epochs is None else None,
        "trainer.validate_every": "100 steps",
        "trainer.log_every": "10 steps",
        "trainer.gradient_clip_norm": 1.0,
    }


def min_batches_per_step(config: Namespace) -> int:
    """With the default batch size, one rank runs two batches in a step, and so trains as two CPU ranks do."""
    has_default_data = config.get("data.class_path") == _DATA and config.data.init_args.batch_size == _BATCH_SIZE
    return 2 if is_chosen(config) and has_default_data else 1


def add_callbacks(config: Namespace) -> None:
    """Append the recipe's callbacks to the user's, except those of a class that the user already has."""
    trainer = config.trainer
    callbacks = list(trainer.callbacks or ())
    given_classes = {callback["class_path"] for callback in callbacks}
    validates = trainer.validate_every and trainer.limit_val_batches != 0
    if validates and _KEEP_BEST not in given_classes:
        callbacks.append({"class_path": _KEEP_BEST, "init_args": {"monitor": "val_loss"}})
    if _PRINT_SAMPLE not in given_classes:
        callbacks.append({"class_path": _PRINT_SAMPLE})
    trainer.callbacks = callbacks
