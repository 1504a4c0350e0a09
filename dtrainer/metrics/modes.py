"""Tells from a metric's name whether a lower or a higher value is better.

The name is split into words, and must have a well-known one:

    val_loss, val/MeanSquaredError, dice_loss  ->  "min"
    val_acc, top5_accuracy, val_f1/imagenet    ->  "max"
    val_score, neg_loss, acc_drop              ->  None
"""

from __future__ import annotations

import functools
import re
from typing import Literal

Mode = Literal["min", "max"]

_LOSSES = {"loss", "losses"}
_ERRORS = _LOSSES | {"error", "err"}
"""These outweigh any other word, as in "dice_loss"."""
_LOWER_IS_BETTER = {
    "nll",
    "perplexity",
    "ppl",
    "bpb",
    "bpc",
    "mse",
    "rmse",
    "mae",
    "mape",
    "wer",
    "cer",
    "fid",
    "lpips",
}
_HIGHER_IS_BETTER = {"acc", "accuracy", "f1", "precision", "recall", "auc", "auroc", "auprc", "map", "iou", "miou"}
_HIGHER_IS_BETTER |= {"bleu", "rouge", "psnr", "ssim", "r2", "mcc", "ndcg", "mrr", "reward"}
_CHANGE_THE_MEANING = {"neg", "negative", "minus", "inv", "inverse", "delta", "diff", "gap", "drop", "gain", "ratio"}
_CHANGE_THE_MEANING |= {"improvement", "reduction", "std", "var", "variance", "scale", "weight"}


def mode_of_name(name: str) -> Mode | None:
    """Return the mode of a well-known metric, or None if the name leaves any doubt."""
    # A slash separates a metric from its loader's name, and neither part outweighs the other.
    parts = [_words(part) for part in name.split("/")]
    if any(words & _CHANGE_THE_MEANING for words in parts):
        return None
    modes = {mode for words in parts for mode in _modes_of(words)}
    return modes.pop() if len(modes) == 1 else None


@functools.lru_cache(maxsize=1024)
def is_loss_name(name: str) -> bool:
    """Return whether "loss" is a word of the name, as in "val_loss", "loss/aux" and "MSELoss", but not "gloss_acc"."""
    return not _LOSSES.isdisjoint(_words(name))


def _modes_of(words: set[str]) -> list[Mode]:
    if words & _ERRORS:
        return ["min"]
    modes: list[Mode] = []
    if words & _LOWER_IS_BETTER:
        modes.append("min")
    if words & _HIGHER_IS_BETTER:
        modes.append("max")
    return modes


def _words(text: str) -> set[str]:
    """Return the lowercase words. "BinaryF1Score" has "f1", "mIoU" has "miou", and "acc5" has "acc"."""
    at_capitals = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?=[A-Z][a-z])", " ", text)
    lowercase = f"{text} {at_capitals}".lower()
    return {*re.findall(r"[a-z0-9]+", lowercase), *re.findall(r"[a-z]+", lowercase)}
