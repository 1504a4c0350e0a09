"""Logs what a language model writes, at each validation."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import dtrainer as dt
from dtrainer.errors import UsageError
from dtrainer.recipes.hf import IGNORE_INDEX, flat_batches, loading, nets
from dtrainer.recipes.hf.tokenized_data import TokenizedData

_TOKENS_OF_A_TEXT = 16
"""So many of a document's first tokens are its prompt."""
_BATCHES_TO_SEARCH = 16


class LogSamples(dt.Callback):
    """Logs the texts `sample-1`, `sample-2` and so on, each with a prompt and the likeliest tokens after it.

    Args:
        samples: The prompts, or how many to take from the start of the validation data.
        tokens: The most tokens in an answer.
    """

    def __init__(self, samples: int | list[str], tokens: int) -> None:
        if not isinstance(samples, int | list | tuple):
            raise UsageError(f"samples is {samples!r}; expected a number, or a list of prompts.")
        loading.check_at_least(0, samples=samples if isinstance(samples, int) else None)
        loading.check_at_least(1, sample_tokens=tokens)
        self._samples = samples
        self._tokens = tokens

    def on_validation_end(self, trainer: Any) -> None:
        model = trainer.model
        takes_part = trainer.world.is_main or nets.is_sharded(model)
        if not (self._samples and takes_part) or model.tokenizer is None:
            return
        try:
            texts = self._write(model, trainer.datamodule or model.own_datamodule)
        except Exception as error:  # Not every model that trains can generate, and that must not end the run.
            warnings.warn(f"No samples are logged, because of {type(error).__name__}: {error!s:.200}", stacklevel=2)
            return
        for number, text in enumerate(texts if trainer.world.is_main else (), 1):
            model.log_text(f"sample-{number}", text)

    def _write(self, model: Any, data: Any) -> list[str]:
        if isinstance(self._samples, int):
            prompts = list(itertools.islice(_prompts_of(data), self._samples))
        else:
            prompts = [model.prompting.encode_prompt(each) for each in self._samples]
        if not prompts:
            return []
        answers = model.generate_from_ids(prompts, max_new_tokens=self._tokens, do_sample=False)
        return [f"{model.tokenizer.decode(ids)}«{text}»" for ids, text in zip(prompts, answers.texts, strict=True)]


def _prompts_of(data: Any) -> Iterator[list[int]]:
    """Yield the different prompts of the first validation loader. They do not depend on its batch size."""
    loader = data.val_dataloader() if isinstance(data, TokenizedData) else None
    loader = next(iter(loader.values())) if isinstance(loader, Mapping) else loader
    seen = []
    for batch in itertools.islice(loader or (), _BATCHES_TO_SEARCH):
        has_loss = flat_batches.next_tokens(batch) != IGNORE_INDEX
        for ids, predicts in zip(batch["input_ids"].tolist(), has_loss.tolist(), strict=True):
            is_text = data.template_arguments() is None
            prompt = ids[: min(_TOKENS_OF_A_TEXT, (sum(predicts) + 1) // 2) if is_text else predicts.index(True) + 1]
            if prompt not in seen:
                seen.append(prompt)
                yield prompt
