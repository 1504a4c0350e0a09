"""Tokenizes a source into a folder of shards, or finishes doing so."""

from __future__ import annotations

import collections
import copy
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from dtrainer.errors import UsageError
from dtrainer.recipes import folders
from dtrainer.recipes.hf import cache, token_shards
from dtrainer.recipes.hf.corpus_split import Candidates
from dtrainer.recipes.hf.document_encoder import DocumentEncoder
from dtrainer.recipes.hf.documents import BLANK, Piece


class ShardWriter:
    """Writes any number of sources with one tokenizer.

    Args:
        read_pieces: Yields the pieces of a file's documents.
        encoder: Tokenizes them.
    """

    def __init__(self, read_pieces: Callable[[Path], Iterator[Piece]], encoder: DocumentEncoder) -> None:
        self._read_pieces = read_pieces
        self._encoder = encoder
        self._new_index = token_shards.new_index(encoder.tokenizer) | {"has_candidates": True}

    def write(self, paths: list[Path], folder: Path, label: str) -> None:
        with cache.writing_to(folder):
            if (folder / token_shards.INDEX).exists():
                index = token_shards.read_index(folder)
            else:
                index = copy.deepcopy(self._new_index)
            if not index["is_complete"]:  # Another machine may have done it meanwhile.
                self._continue(paths, folder, index, label)

    def _continue(self, paths: list[Path], folder: Path, index: dict[str, Any], label: str) -> None:
        written = total = sum(index["shards"])
        candidates = Candidates(folder, index)
        progress = _Progress(label, [folders.stat(path).st_size for path in paths], index["bytes_done"])
        positions: collections.deque[dict[str, int]] = collections.deque()
        pending: list[NDArray[Any]] = []
        for pieces, encoded in self._encoder.encode_batches(self._pieces_after(paths, index, positions)):
            for piece, tokens in zip(pieces, encoded, strict=True):
                position = positions.popleft()
                candidates.add(piece.text, total, len(tokens))
                total += len(tokens)
            pending.append(np.concatenate(encoded))
            index["blank"] += pieces.count(BLANK)
            progress.advance(position["files_done"], pieces, total)
            if total - written >= token_shards.SHARD_TOKENS:
                candidates.save()
                index.update(position, bytes_done=progress.bytes_done)
                token_shards.add_shard(folder, index, np.concatenate(pending))
                pending = []
                written = total
        progress.close()
        if not total:
            raise UsageError(f"{label} contains no text; expected at least one document that is not blank or null.")
        candidates.save()
        token_shards.add_shard(folder, index, np.concatenate(pending) if pending else None, is_complete=True)

    def _pieces_after(
        self, paths: list[Path], index: dict[str, Any], positions: collections.deque[dict[str, int]]
    ) -> Iterator[Piece]:
        """Yield the pieces that are in no shard yet. For each, append to `positions` how far the text is then read."""
        skipped = index["pieces_done"]
        for file_index in range(index["files_done"], len(paths)):
            for number, piece in itertools.islice(enumerate(self._read_pieces(paths[file_index]), 1), skipped, None):
                positions.append({"files_done": file_index, "pieces_done": number})
                yield piece
            skipped = 0


class _Progress:
    """A bar over the files' bytes. Inside a file it counts the text's, which is only an estimate."""

    def __init__(self, label: str, sizes: list[int], bytes_done: int) -> None:
        self.bytes_done = bytes_done
        self._ends = [0, *itertools.accumulate(sizes)]
        options: dict[str, Any] = {"unit": "B", "unit_scale": True, "mininterval": 1.0}
        self._bar = tqdm(desc=f"Tokenizing {label}", total=sum(sizes), initial=bytes_done, **options)

    def advance(self, file_index: int, pieces: list[Piece], total_tokens: int) -> None:
        start, end = self._ends[file_index : file_index + 2]
        size = sum(len(piece.text.encode()) for piece in pieces)
        self.bytes_done = min(max(self.bytes_done + size, start), end)
        self._bar.set_postfix_str(f"{tqdm.format_sizeof(total_tokens)} tokens", refresh=False)
        self._bar.update(self.bytes_done - self._bar.n)

    def close(self) -> None:
        self._bar.update(self._ends[-1] - self._bar.n)
        self._bar.close()
