"""Tokenizes a source's records on all cores."""

from __future__ import annotations

import dataclasses
import datetime
import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from dtrainer.errors import UsageError
from dtrainer.recipes.hf import workers
from dtrainer.recipes.hf.chat.conversation import Untrainable
from dtrainer.recipes.hf.chat.encoder import ChatEncoder, EncodedRecord, TokenSequence, hash_of
from dtrainer.recipes.hf.chat.pairs import read_pair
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
            return self._encode_and_cut(record)
        except Untrainable as reason:
            return Outcome(None, f"{record.place} {reason}.")

    def __getstate__(self) -> dict[str, Any]:
        """Each worker makes its own encoder."""
        return {name: value for name, value in vars(self).items() if name != "_encoder"}

    def _encode_and_cut(self, record: Record) -> Outcome:
        if self.recipe_format == 1:
            return self._cut(EncodedRecord([TokenSequence.of(*self._encoder.encode(record))]))
        return self._cut(self._encoder.encode(record, self.max_length))

    def _cut(self, encoded: EncodedRecord) -> Outcome:
        cut = [
            TokenSequence(ids[: self.max_length], has_loss[: self.max_length]) for ids, has_loss in encoded.sequences
        ]
        kept = [each for each in cut if any(each.has_loss[1:])]  # Nothing predicts the first token.
        if not kept:
            limit = (
                f"its first {self.max_length:,} tokens. Shorten it, or raise max_length" if self.max_length else "it"
            )
            raise Untrainable(f"has no answer in {limit}")
        is_truncated = encoded.lost_messages or cut != encoded.sequences
        return Outcome(dataclasses.replace(encoded, sequences=kept), is_truncated=is_truncated)

    def _outcomes(self, records: list[Record]) -> list[Outcome]:
        return [self.outcome(record) for record in records]

    @functools.cached_property
    def _encoder(self) -> Any:
        if self.recipe_format == 1:
            return format_1.ChatEncoder(self.tokenizer)
        return ChatEncoder(self.tokenizer, self.options, self.date)


class PairTokenizing(Tokenizing):
    """For records of preferences. The chosen conversation's sequences come first."""

    def settings(self) -> list[Any]:
        return [*super().settings(), "pairs"]

    def _encode_and_cut(self, record: Record) -> Outcome:
        if self.recipe_format == 1:
            raise UsageError("A run of an earlier release cannot go on with preferences. Start from its saved model.")
        pair = read_pair(record)
        outcomes = [self._cut(self._encoder.encode_conversation(each, self.max_length)) for each in pair]
        chosen, rejected = (each.encoded for each in outcomes if each.encoded)
        if chosen.sequences == rejected.sequences:
            raise Untrainable("has answers that do not differ within max_length tokens")
        both = EncodedRecord(
            sequences=chosen.sequences + rejected.sequences,
            # All records of one prompt are held out together.
            hash=hash_of(itertools.takewhile(lambda message: not message.is_trained, pair[0].messages)),
            stop_ids=chosen.stop_ids | rejected.stop_ids,
            switch=chosen.switch or rejected.switch,
            starts=(0, len(chosen.sequences)),
        )
        return Outcome(both, is_truncated=any(each.is_truncated for each in outcomes))
