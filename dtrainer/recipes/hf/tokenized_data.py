"""What the datamodules of the language model recipes have in common."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import Any

import dtrainer as dt
from dtrainer.errors import UsageError
from dtrainer.recipes.hf.loading import load_tokenizer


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

    def _model(self) -> Any:
        return None if self.trainer is None else self.trainer.model

    def _say(self, text: str) -> None:
        """Print on rank 0, unless the trainer's progress is turned off."""
        trainer: Any = self.trainer
        if trainer is None or (trainer.world.is_main and trainer.progress):
            print(text, file=sys.stderr)
