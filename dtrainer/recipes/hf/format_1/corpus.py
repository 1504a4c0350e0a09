"""The folder, the tokens and the order of a `Corpus`."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dtrainer.recipes import folders
from dtrainer.recipes.hf import cache, files
from dtrainer.recipes.hf.document_encoder import DocumentEncoder
from dtrainer.recipes.hf.documents import Piece
from dtrainer.recipes.hf.format_1.text import read_documents

_PERIOD = 10_000


def folder_for(cache_dir: Path | str | None, paths: list[Path], tokenizer: Any, field: str) -> Path:
    """Return the folder that has the run's shards. A file is known by its path, size and mtime."""
    stats = [(str(path.resolve()), (stat := folders.stat(path)).st_size, stat.st_mtime_ns) for path in paths]
    special_tokens = json.dumps(tokenizer.special_tokens_map, sort_keys=True, default=str)
    inputs = f"[1, {json.dumps(stats)}, {cache.rules_of(tokenizer)}, {special_tokens}, {json.dumps([field])}]"
    return cache.root(cache_dir) / f"text-{hashlib.sha256(inputs.encode()).hexdigest()[:20]}"


def encoder_for(tokenizer: Any) -> DocumentEncoder:
    """A document gets no other special tokens than the start token and the end-of-text token."""
    encoder = DocumentEncoder(tokenizer)
    encoder.start = [tokenizer.bos_token_id] if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id] else []
    encoder.end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    return encoder


def read_pieces(path: Path, field: str) -> Iterator[Piece]:
    """A record is one piece. A text file is cut before the white space that ends a line."""
    if not files.is_text(path):
        yield from map(Piece, read_documents(path, field))
        return
    with files.open_text(path) as file:
        text = ""
        is_first = True
        while more := file.read(2**14) + file.readline(2**22):
            if piece := text.rstrip():
                yield Piece(piece, is_first, is_last=False)
                is_first = False
            text = text[len(piece) :] + more
        if text.strip() or not is_first:
            yield Piece(text, is_first)


class Turns:
    """The sources take turns in a pattern that repeats, so a weight is rounded to a multiple of 0.0001."""

    def __init__(self, weights: Sequence[float]) -> None:
        self._counts = [max(1, round(_PERIOD * weight / sum(weights))) if weight else 0 for weight in weights]
        turns = [
            ((turn + 0.5) / count, source, turn) for source, count in enumerate(self._counts) for turn in range(count)
        ]
        self._pattern = [(source, turn) for _, source, turn in sorted(turns)]

    def __call__(self, index: int) -> tuple[int, int]:
        periods, position = divmod(index, len(self._pattern))
        source, turn = self._pattern[position]
        return source, periods * self._counts[source] + turn
