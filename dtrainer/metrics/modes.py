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

from dtrainer.errors import UsageError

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


def refuse_wrong_mode(owner: str, name: str, mode: str, higher_is_better: bool | None, may_be_default: bool) -> None:
    """Raise an error if `owner` would take the metric's worst value for its best.

    Args:
        owner: The class of the callback or the scheduler.
        name: The metric that it monitors.
        mode: Its mode.
        higher_is_better: What the logged torchmetrics object says, if there is one.
        may_be_default: Nobody may have chosen the mode. Otherwise it outweighs the metric's name.
    """
    if higher_is_better is None:
        if may_be_default and mode == "min" and mode_of_name(name) == "max":
            raise UsageError(
                f'{owner} monitors {name!r} with mode="min", but by that name, higher is better. Pass mode="max". '
                "If lower is better, log the metric under another name."
            )
    elif mode != (right_mode := "max" if higher_is_better else "min"):
        better = "higher" if higher_is_better else "lower"
        raise UsageError(
            f'{owner} monitors {name!r} with mode="{mode}", but that torchmetrics object says that {better} is '
            f'better. Pass mode="{right_mode}". If you mean it, log a subclass with higher_is_better = None.'
        )
