"""What the datamodules of the language model recipes have in common."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

import dtrainer as dt
from dtrainer.errors import UsageError
from dtrainer.recipes.hf.loading import load_tokenizer

_BATCHES_TO_DRAW = 10_000


class Packing(NamedTuple):
    """Describes sequences that hold several conversations or documents, which must not attend to each other."""

    option: str
    """The name of the option that turns it on."""
    batch_size: int
    length: int


def most_tokens_in_a_batch(lengths: Any, batch_size: int, is_padded: bool) -> int:
    """The longest sequence is taken to meet the largest of many random batches. All the longest hardly ever meet."""
    longest = int(np.max(lengths))
    if is_padded:
        return longest * min(batch_size, len(lengths))
    others = np.random.default_rng(0).choice(lengths, (_BATCHES_TO_DRAW, min(batch_size, len(lengths)) - 1))
    return longest + int(others.sum(1).max())


class TokenizedData(dt.DataModule):
    """Data that is turned into tokens. The model takes its tokenizer from here, and saves it with the weights.

    Args:
        tokenizer: A name on the Hugging Face Hub, or a folder. By default the model's tokenizer is used.
    """

    def __init__(self, tokenizer: str | None) -> None:
        self.tokenizer_name = tokenizer
        self._tokenizer = None if tokenizer is None else load_tokenizer(tokenizer)

    @property
    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            self._tokenizer = getattr(self._model(), "tokenizer", None)
        if self._tokenizer is None:
            raise UsageError(f"{type(self).__name__} has no tokenizer, and cannot take a model's. Set its tokenizer.")
        return self._tokenizer

    def used_ids(self) -> Collection[int]:
        """After `setup`: return the ids of the added tokens that occur in the data."""
        return [each for each in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id) if each is not None]

    def stop_ids(self) -> Collection[int]:
        """After `setup`: return the ids of the tokens with which the data teaches the model to stop."""
        return [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]

    def template_arguments(self) -> dict[str, Any] | None:
        """After `setup`: return the arguments that a prompt needs for the chat template, or None for plain text."""
        return None

    def packing_in_use(self) -> Packing | None:
        """After `setup`: return how the sequences are packed, if they are."""
        return None

    def most_tokens(self, is_padded: bool) -> int | None:
        """After `setup`: return the number of tokens in the largest training batch, if that is known."""
        return None

    def _model(self) -> Any:
        return None if self.trainer is None else self.trainer.model

    def _say(self, text: str) -> None:
        """Print on rank 0, unless the trainer's progress is turned off."""
        trainer: Any = self.trainer
        if trainer is None or (trainer.world.is_main and trainer.progress):
            print(text, file=sys.stderr)
