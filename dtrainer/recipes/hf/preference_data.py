"""Pairs of a chosen and a rejected answer, tokenized once and memory-mapped."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from dtrainer.recipes.hf.chat.batches import Row, as_row, collate_conversations
from dtrainer.recipes.hf.chat.encoder import EncodedRecord
from dtrainer.recipes.hf.chat.tokenizing import PairTokenizing
from dtrainer.recipes.hf.chat.tokens import Tokens
from dtrainer.recipes.hf.chat_data import ChatData
from dtrainer.recipes.hf.packing import pack
from dtrainer.recipes.hf.tokenized_data import most_tokens_in_a_batch


class Answer(NamedTuple):
    """One side of a pair, with its prompt."""

    key: int
    """A hash of its tokens and of which have a loss. Checkpoints store it."""
    rows: list[Row]


class Pairs(Dataset[list[Answer]]):
    """An item is a group of pairs: the first pair's chosen answer and its rejected one, and then those of the next.

    Args:
        tokens: A source of pairs.
        indices: The sequences of the pairs to use.
        packed_length: The number of tokens in a group. By default each pair is a group.
        limit: Use only the first so many groups.
    """

    def __init__(self, tokens: Tokens, indices: np.ndarray, packed_length: int | None, limit: int | None) -> None:
        self._tokens = tokens
        edges = np.append(np.flatnonzero(tokens.begins), len(tokens))
        is_used = np.isin(edges[:-1], indices)
        self._spans = np.stack([edges[:-1], edges[1:]], 1)[is_used]
        """For each answer, its first sequence and the one after its last."""
        self._answer_lengths = np.diff(tokens.offsets[self._spans])[:, 0]
        lengths = self._answer_lengths.reshape(-1, 2).sum(1)
        groups = pack(lengths.tolist(), packed_length) if packed_length else np.arange(len(lengths))[:, None]
        self._groups = groups[:limit]
        self._hashes = tokens.hashes[self._spans[:, 0]]
        """A resume inside an epoch compares a dataset's arrays, to notice other data."""

    def __len__(self) -> int:
        return len(self._groups)

    def __getitem__(self, index: int) -> list[Answer]:
        return [self.answer(number) for number in self._answers_in(self._groups[index])]

    def answer(self, number: int) -> Answer:
        spans = map(self._tokens.span, range(*self._spans[number]))
        return Answer(self.key(number), [as_row(self._tokens.tokens[at], self._tokens.has_loss[at]) for at in spans])

    def key(self, number: int) -> int:
        span = slice(*self._tokens.offsets[self._spans[number]])
        contents = self._tokens.tokens[span].astype("<i4").tobytes() + self._tokens.has_loss[span].tobytes()
        return int.from_bytes(hashlib.sha256(contents).digest()[:8], "little", signed=True)

    def answer_lengths(self) -> dict[int, int]:
        """Return the number of tokens of each answer, by its number."""
        return {each: int(self._answer_lengths[each]) for group in self._groups for each in self._answers_in(group)}

    def lengths(self) -> np.ndarray:
        return np.array([self._answer_lengths[self._answers_in(group)].sum() for group in self._groups])

    def _answers_in(self, group: Any) -> list[int]:
        return [2 * int(pair) + side for pair in group for side in (0, 1)]


def collate_pairs(groups: Sequence[Sequence[Answer]]) -> dict[str, Tensor]:
    answers = [answer for group in groups for answer in group]
    return collate_conversations([answer.rows for answer in answers]) | {
        "keys": torch.tensor([answer.key for answer in answers]),
        "samples": torch.tensor(len(groups)),
    }


class PreferenceData(ChatData):
    """Records with `chosen` and `rejected`, as strings or messages, with or without `prompt`.

    The options are those of `ChatData`. `batch_size` counts pairs or, with `packing`, groups of whole pairs that have
    up to `packed_length` tokens.
    """

    _first_shown = "The first pair's chosen side"
    _tokenizing_class = PairTokenizing
    _collate = staticmethod(collate_pairs)  # type: ignore[assignment]

    def packing_in_use(self) -> None:
        """Each conversation has a row of its own, so packing works with every model."""

    def most_tokens(self, is_padded: bool) -> int:
        if not is_padded:
            return most_tokens_in_a_batch(self.train_set.lengths(), self.batch_size, is_padded=False)
        lengths = self.train_set.answer_lengths()
        return max(lengths.values()) * self.batch_size * -(-len(lengths) // len(self.train_set))

    def _name_of_part(self, number: int, record: EncodedRecord) -> str:
        return ", chosen" if number <= record.starts[1] else ", rejected"

    def _sequences(self, tokens: Tokens, indices: np.ndarray) -> Pairs:
        # A trial must not wait for the reference of pairs that it never sees.
        trial_batches = int(self.trainer.fast_dev_run) * self.trainer.world.data.size if self.trainer else 0
        packed_length = self.packed_length if self.packing else None
        return Pairs(tokens, indices, packed_length, limit=trial_batches * self.batch_size or None)
