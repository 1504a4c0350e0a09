"""Turns the pieces of documents into tokens, on all cores."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtrainer.recipes.hf.documents import Piece

BATCH_CHARACTERS = 2**16 * min(max(os.cpu_count() or 1, 8), 64)
"""Enough for a few long pieces on each core."""


class DocumentEncoder:
    """A literal "<|endoftext|>" in a document is tokenized as ordinary text.

    Attributes:
        start: The tokens before each document: those that the tokenizer adds there.
        end: Likewise after it, and the end-of-text token.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._dtype = np.uint16 if max(tokenizer.get_vocab().values()) < 2**16 else np.uint32
        self.start, self.end = _added_around_text(tokenizer)
        if tokenizer.eos_token_id not in (None, *self.end[-1:]):
            self.end.append(tokenizer.eos_token_id)
        if tokenizer.is_fast:
            self._backend = copy.deepcopy(tokenizer.backend_tokenizer)
            self._backend.no_padding()
            self._backend.no_truncation()
            self._backend.encode_special_tokens = True

    def encode_batches(self, pieces: Iterable[Piece]) -> Iterator[tuple[list[Piece], list[NDArray[Any]]]]:
        """Yield batches of pieces, with each piece's tokens. A batch is read while the one before it is tokenized."""
        waiting: list[tuple[list[Piece], Future[list[NDArray[Any]]]]] = []
        with ThreadPoolExecutor(2) as threads:
            for batch in _batches(pieces):
                waiting.append((batch, threads.submit(self.encode, batch)))
                if len(waiting) == 2:
                    earlier, tokens = waiting.pop(0)
                    yield earlier, tokens.result()
            for last, tokens in waiting:
                yield last, tokens.result()

    def encode(self, pieces: list[Piece]) -> list[NDArray[Any]]:
        encoded = []
        for piece, ids in zip(pieces, self._ids([piece.context + piece.text for piece in pieces]), strict=True):
            if piece.context:
                ids = self._without_context(piece, ids)
            encoded.append(np.array(self.start * piece.is_first + ids + self.end * piece.is_last, self._dtype))
        return encoded

    def _without_context(self, piece: Piece, ids: list[int]) -> list[int]:
        """Some tokenizers put a space before every text. With the context before it, the piece gets none."""
        (context_ids,) = self._ids([piece.context])
        if ids[: len(context_ids)] == context_ids:
            return ids[len(context_ids) :]
        return self._ids([piece.text])[0]  # A token spans the cut.

    def _ids(self, texts: list[str]) -> list[list[int]]:
        if self.tokenizer.is_fast:
            return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        return self.tokenizer(texts, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]


def _added_around_text(tokenizer: Any) -> tuple[list[int], list[int]]:
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids = encoded["input_ids"]
    of_text = [index for index, is_added in enumerate(encoded["special_tokens_mask"]) if not is_added]
    if not of_text:  # The vocabulary has no token for that letter.
        return [each for each in ids if each != tokenizer.eos_token_id], []
    return ids[: of_text[0]], ids[of_text[-1] + 1 :]


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch = []
    characters = 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text) + 1  # A run of blank documents fills a batch too.
        if characters >= BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch
