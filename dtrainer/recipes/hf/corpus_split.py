"""Splits a source's tokens into the sequences to train on and those to validate on.

The pieces of text with the smallest hashes are held out, as in `held_out.py`: those below 0.05, but no more than fill
`val_sequences`, and enough for one sequence. So adding text moves nothing that was trained on into validation. Their
places are noted while the source is tokenized, so that a launch need not read it.
"""

from __future__ import annotations

import bisect
import itertools
import math
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dtrainer.errors import UsageError
from dtrainer.recipes import held_out
from dtrainer.recipes.hf import cache
from dtrainer.recipes.hf.mixture import Sequences
from dtrainer.recipes.hf.token_shards import REMEDY, TokenShards

_VAL_SHARE = 0.05
_MAX_HELD_OUT_SHARE = 0.25
"""If whole pieces would take more than this, the source has too few different ones, and its end is held out."""
_CANDIDATES = "held_out.npz"
_MAX_HASHES = 2**16
_ROW = np.dtype([("hash", "<f8"), ("start", "<i8"), ("count", "<i8")])


class Candidates:
    """The places of the pieces with the smallest hashes, sorted by hash.

    Args:
        folder: The folder of the shards.
        index: Its index. One that recipe format 1 wrote has no candidates.
    """

    def __init__(self, folder: Path, index: dict[str, Any]) -> None:
        self._path = folder / _CANDIDATES
        end = sum(index["shards"])
        rows = self._load() if end and index.get("has_candidates") else np.zeros(0, _ROW)
        self.rows = rows[rows["start"] < end]  # A pass that was interrupted may have noted later pieces.
        self._added: list[tuple[float, int, int]] = []
        self._largest_hash = 1.0

    def _load(self) -> NDArray[Any]:
        try:
            with self._path.open("rb") as file:
                return np.load(file)["rows"]  # Reading checks the checksum that every zip file has.
        except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile) as error:
            raise UsageError(f"Cannot read {self._path} ({error}). {REMEDY}") from None

    def add(self, text: str, start: int, count: int) -> None:
        value = held_out.hash_of(text.encode())
        if count and value <= self._largest_hash:
            self._added.append((value, start, count))

    def save(self) -> None:
        rows = np.concatenate([self.rows, np.array(self._added, _ROW)])
        hashes = np.unique(rows["hash"])
        if len(hashes) >= _MAX_HASHES:
            self._largest_hash = hashes[_MAX_HASHES - 1]
        rows = rows[rows["hash"] <= self._largest_hash]
        self.rows = rows[np.argsort(rows["hash"], kind="stable")]
        self._added = []
        with cache.replacing(self._path) as file:
            np.savez(file, rows=self.rows)


class _Spans:
    """Parts of the shards, read as one array."""

    def __init__(self, shards: TokenShards, spans: Sequence[range]) -> None:
        self._shards = shards
        self._spans = [span for span in spans if span]
        self._starts = [0, *itertools.accumulate(map(len, self._spans))]

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, count: int) -> NDArray[np.int64]:
        parts = []
        while count:
            number = bisect.bisect_right(self._starts, start) - 1
            span = self._spans[number][start - self._starts[number] :][:count]
            parts.append(self._shards.read(span.start, len(span)))
            start += len(span)
            count -= len(span)
        return np.concatenate(parts)


class Split(NamedTuple):
    train: Sequences
    val: Sequences
    checksum: int | None = None
    """That of the places which training skips, unless they are the end."""


def by_hash(sources: Sequence[TokenShards], length: int, val_sequences: int) -> list[Split]:
    """Split each source. Training also skips the copies of held-out pieces, in that source and in the others."""
    chosen = [_choose(shards, length, val_sequences) for shards in sources]
    hashes = np.concatenate([rows["hash"] for rows in chosen])
    splits = []
    for shards, rows in zip(sources, chosen, strict=True):
        if not len(rows):
            splits.append(at_end(shards, length, val_sequences))
            continue
        candidates = Candidates(shards.folder, shards.index).rows
        skipped = np.sort(candidates[np.isin(candidates["hash"], hashes)], order="start")
        starts = [0, *(skipped["start"] + skipped["count"]).tolist()]
        stops = [*skipped["start"].tolist(), len(shards)]
        train = _Spans(shards, list(map(range, starts, stops)))
        val = _Spans(shards, _spans_of(rows))
        splits.append(
            Split(
                train=Sequences(train, length, range(_count(train, length))),
                val=Sequences(val, length, range(min(_count(val, length), val_sequences))),
                checksum=zlib.crc32(skipped.tobytes()),
            )
        )
    return splits


def _choose(shards: TokenShards, length: int, val_sequences: int) -> NDArray[Any]:
    """Return the pieces to validate on, or none if the source cannot be split by pieces."""
    rows = Candidates(shards.folder, shards.index).rows
    distinct = rows[np.unique(rows["hash"], return_index=True)[1]]
    tokens_before = np.cumsum(distinct["count"]) - distinct["count"]
    is_wanted = (tokens_before <= length) | (distinct["hash"] < _VAL_SHARE)
    chosen = distinct[is_wanted & (tokens_before <= val_sequences * length)]
    tokens_with_copies = rows["count"][np.isin(rows["hash"], chosen["hash"])].sum()
    if val_sequences and chosen["count"].sum() > length and tokens_with_copies <= _MAX_HELD_OUT_SHARE * len(shards):
        return chosen
    return np.zeros(0, _ROW)


def at_end(shards: TokenShards, length: int, val_sequences: int) -> Split:
    """Hold out the last sequences. This is also the split of recipe format 1, and of the shards that it wrote."""
    count = _count(shards, length)
    train_count = count - min(val_sequences, math.ceil(_VAL_SHARE * count))
    return Split(Sequences(shards, length, range(train_count)), Sequences(shards, length, range(train_count, count)))


def _spans_of(rows: NDArray[Any]) -> list[range]:
    return [range(start, start + count) for _, start, count in rows.tolist()]


def _count(tokens: TokenShards | _Spans, length: int) -> int:
    return max(len(tokens) - 1, 0) // length
