"""The tokenized documents of one source of `TextData`, as they are kept in the cache."""

from __future__ import annotations

import collections
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dtrainer.errors import UsageError
from dtrainer.recipes.hf import cache, documents, files
from dtrainer.recipes.hf.document_encoder import DocumentEncoder

_FILE = "documents.npz"
_MISSING_OR_DAMAGED = (OSError, EOFError, ValueError, TypeError, RuntimeError, zipfile.BadZipFile)


class TextTokens(NamedTuple):
    tokens: np.ndarray
    """Those of all documents, in a row."""
    lengths: np.ndarray
    are_records: np.ndarray
    """For each document, whether it is a record, and not a whole text file."""
    blank: np.ndarray
    """The number of documents that were left out."""


def load(paths: list[Path], field: str, tokenizer: Any, cache_dir: Path | None) -> TextTokens:
    """Read the tokens from the cache. If they are not there, or are damaged, make them."""
    if not tokenizer.is_fast:  # Nothing describes its rules.
        return _tokenize(paths, field, tokenizer)
    folder = cache.folder_for(cache_dir, "documents", paths, tokenizer, field)
    with suppress(*_MISSING_OR_DAMAGED), np.load(folder / _FILE) as arrays:  # Reading checks each array's checksum.
        return TextTokens(**arrays)
    made = _tokenize(paths, field, tokenizer)
    # The tokens are in memory, so a cache that cannot be written only costs time.
    with suppress(UsageError), cache.writing_to(folder), cache.replacing(folder / _FILE) as file:
        np.savez(file, **made._asdict())
    return made


def _tokenize(paths: list[Path], field: str, tokenizer: Any) -> TextTokens:
    of_pieces: collections.deque[bool] = collections.deque()

    def read_pieces() -> Iterator[documents.Piece]:
        for path in paths:
            is_record = not files.is_text(path)
            for piece in documents.read_pieces(path, field):
                of_pieces.append(is_record)
                yield piece

    parts = [np.empty(0, np.uint16)]
    ends = [0]
    are_records = []
    count = blank = 0
    for pieces, encoded in DocumentEncoder(tokenizer).encode_batches(read_pieces()):
        blank += pieces.count(documents.BLANK)
        parts += encoded
        for piece, tokens in zip(pieces, encoded, strict=True):
            count += len(tokens)
            is_record = of_pieces.popleft()
            if piece.is_last:
                ends.append(count)
                are_records.append(is_record)
    return TextTokens(np.concatenate(parts), np.diff(ends), np.array(are_records), np.array(blank))
