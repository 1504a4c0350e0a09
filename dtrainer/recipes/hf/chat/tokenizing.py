"""Tokenizes a source's records on all cores."""

from __future__ import annotations

import dataclasses
import datetime
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from dtrainer.recipes.hf import workers
from dtrainer.recipes.hf.chat.conversation import Untrainable
from dtrainer.recipes.hf.chat.encoder import ChatEncoder, EncodedRecord, TokenSequence
from dtrainer.recipes.hf.chat.tokens import Outcome
from dtrainer.recipes.hf.format_1 import chat as format_1
from dtrainer.recipes.hf.records import Record

_RECORDS_IN_A_CHUNK = 128


@dataclass
class Tokenizing:
    """All that decides a record's tokens."""

    tokenizer: Any
    options: dict[str, Any]
    """The template's arguments."""
    date: datetime.date
    max_length: int | None
    recipe_format: int

    def settings(self) -> list[Any]:
        """Return what a cache of the tokens depends on, besides the files and the tokenizer's own rules."""
        template = self.tokenizer.chat_template
        date = self.date if "strftime_now" in str(template) else None
        return [template, self.options, date, self.max_length, self.recipe_format]

    def run(self, records: Iterable[Record]) -> Iterator[Outcome]:
        records = iter(records)
        chunks = iter(lambda: list(itertools.islice(records, _RECORDS_IN_A_CHUNK)), [])
        return itertools.chain.from_iterable(workers.map_in_order(self._outcomes, chunks))

    def outcome(self, record: Record) -> Outcome:
        try:
            encoded = self._encode(record)
        except Untrainable as reason:
            return Outcome(None, f"{record.place} {reason}.")
        cut = [
            TokenSequence(ids[: self.max_length], has_loss[: self.max_length]) for ids, has_loss in encoded.sequences
        ]
        kept = [each for each in cut if any(each.has_loss[1:])]  # Nothing predicts the first token.
        if not kept:
            limit = (
                f"its first {self.max_length:,} tokens. Shorten it, or raise max_length" if self.max_length else "it"
            )
            return Outcome(None, f"{record.place} has no answer in {limit}.")
        is_truncated = encoded.lost_messages or cut != encoded.sequences
        return Outcome(dataclasses.replace(encoded, sequences=kept), is_truncated=is_truncated)

    def __getstate__(self) -> dict[str, Any]:
        """Each worker makes its own encoder."""
        return {name: value for name, value in vars(self).items() if name != "_encode"}

    def _outcomes(self, records: list[Record]) -> list[Outcome]:
        return [self.outcome(record) for record in records]

    @functools.cached_property
    def _encode(self) -> Callable[[Record], EncodedRecord]:
        if self.recipe_format == 1:
            old_encoder = format_1.ChatEncoder(self.tokenizer)
            return lambda record: EncodedRecord([TokenSequence.of(*old_encoder.encode(record))])
        encoder = ChatEncoder(self.tokenizer, self.options, self.date)
        return functools.partial(encoder.encode, max_length=self.max_length)
