"""A corpus as one long array of tokens, stored in shards.

A folder has the shards `00000.npy`, `00001.npy` and so on, and `tokens.json`, which lists them. That file is replaced
after each shard, and says how far the text has been read, so an interrupted pass continues at its last shard.
"""

from __future__ import annotations

import bisect
import itertools
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from dtrainer.errors import UsageError
from dtrainer.recipes.hf import cache
from dtrainer.recipes.hf.records import TEXT_SUFFIXES, open_text, read_documents, suffix_of

INDEX = "tokens.json"
SHARD_TOKENS = 2**25
"""A shard ends with the first batch of text that brings it to this size."""
_PIECE_CHARACTERS, _BATCH_CHARACTERS = 2**14, 2**22


class TokenShards:
    """Reads a finished folder."""

    def __init__(self, folder: Path) -> None:
        index = _read_index(folder)
        if not index["is_complete"]:
            raise UsageError(f"{folder} is not completely tokenized. Name the text as the source, to finish it.")
        self.folder, self.checksum, self.vocabulary = folder, index["crc32"], index["vocabulary"]
        self._starts = [0, *itertools.accumulate(index["shards"])]

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, count: int) -> NDArray[np.int64]:
        """Return tokens, which may lie in several shards. No shard stays mapped, so no memory or open file adds up."""
        parts = []
        while count:
            number = bisect.bisect_right(self._starts, start) - 1
            offset, path = start - self._starts[number], self.folder / _shard_name(number)
            try:
                shard = np.load(path, mmap_mode="r")
            except (OSError, ValueError, EOFError) as error:
                raise UsageError(f"Cannot read {path} ({error}). Delete its folder, to tokenize again.") from None
            if len(shard) != self._starts[number + 1] - self._starts[number]:
                raise UsageError(f"{path} is not the shard that {INDEX} lists. Delete its folder, to tokenize again.")
            parts.append(np.array(shard[offset : offset + count], dtype=np.int64))
            start, count = start + len(parts[-1]), count - len(parts[-1])
        return np.concatenate(parts)


def vocabulary_checksum(tokenizer: Any) -> int:
    return zlib.crc32(json.dumps(tokenizer.get_vocab(), sort_keys=True).encode())


def is_complete(folder: Path) -> bool:
    return (folder / INDEX).exists() and _read_index(folder)["is_complete"]


def tokenize(files: list[Path], field: str, tokenizer: Any, folder: Path, label: str) -> None:
    """Tokenize the files into `folder`, or finish doing so. The tokenizers library uses all cores for each batch."""
    with cache.writing_to(folder):
        index = _read_index(folder) if (folder / INDEX).exists() else new_index(tokenizer)
        if index["is_complete"]:  # Another machine has done it meanwhile.
            return
        encoder, pending = _Encoder(tokenizer), list[NDArray[Any]]()
        sizes = [file.stat().st_size for file in files]
        progress = _Progress(label, sizes, index["bytes_done"], sum(index["shards"]))
        for batch in _batches(_pieces(files, field, index["files_done"], index["pieces_done"])):
            pending.append(encoder.encode(batch))
            progress.advance(batch, len(pending[-1]))
            if sum(map(len, pending)) >= SHARD_TOKENS:
                position = {"files_done": batch[-1].file_index, "pieces_done": batch[-1].number}
                add_shard(folder, index, np.concatenate(pending), **position, bytes_done=progress.bytes_done)
                pending = []
        if not (pending or index["shards"]):
            raise UsageError(f"{label} contains no text; expected at least one document.")
        add_shard(folder, index, np.concatenate(pending) if pending else None, is_complete=True)
        progress.close()


def new_index(tokenizer: Any) -> dict[str, Any]:
    position = {"files_done": 0, "pieces_done": 0, "bytes_done": 0, "is_complete": False}
    return {"shards": [], "crc32": 0, "vocabulary": vocabulary_checksum(tokenizer), **position}


def add_shard(folder: Path, index: dict[str, Any], tokens: NDArray[Any] | None, **changes: Any) -> None:
    if tokens is not None:
        with cache.replacing(folder / _shard_name(len(index["shards"]))) as file:
            np.save(file, tokens)
        index["shards"].append(len(tokens))
        index["crc32"] = zlib.crc32(tokens.data, index["crc32"])
    index.update(changes)
    with cache.replacing(folder / INDEX) as file:
        file.write(json.dumps(index).encode())


def _shard_name(number: int) -> str:
    return f"{number:05d}.npy"


def _read_index(folder: Path) -> dict[str, Any]:
    try:
        index = json.loads((folder / INDEX).read_bytes())
        keys = ("shards", "crc32", "vocabulary", "files_done", "pieces_done", "is_complete")
        return {key: index[key] for key in keys} | {"bytes_done": index.get("bytes_done", 0)}  # Only the bar needs it.
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UsageError(f"{folder / INDEX} is not the index of a folder of tokens ({error!r}).") from None


class _Piece(NamedTuple):
    """A document, or a part of a text file, which may be too long to tokenize at once."""

    text: str
    is_first: bool
    is_last: bool
    file_index: int
    number: int
    """In its file, counted from 1."""


def _pieces(files: list[Path], field: str, files_done: int, pieces_done: int) -> Iterator[_Piece]:
    for file_index, file in itertools.islice(enumerate(files), files_done, None):
        if suffix_of(file) in TEXT_SUFFIXES:
            parts = _split_text_file(file)
        else:
            parts = ((text, True, True) for text in read_documents(file, field))
        pieces = (_Piece(*part, file_index, number) for number, part in enumerate(parts, 1))
        yield from itertools.islice(pieces, pieces_done if file_index == files_done else 0, None)


def _split_text_file(path: Path) -> Iterator[tuple[str, bool, bool]]:
    """Cut only before the white space that ends a line, where few tokenizers merge characters."""
    with open_text(path) as file:
        text, is_first = "", True
        while more := file.read(_PIECE_CHARACTERS) + file.readline(_BATCH_CHARACTERS):
            if piece := text.rstrip():
                yield piece, is_first, False
                is_first = False
            text = text[len(piece) :] + more
        if text.strip() or not is_first:
            yield text, is_first, True


def _batches(pieces: Iterator[_Piece]) -> Iterator[list[_Piece]]:
    batch, characters = [], 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text)
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


class _Encoder:
    """Gives each document the end-of-text token, and the start token if the tokenizer would add that."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._dtype = np.uint16 if max(tokenizer.get_vocab().values()) < 2**16 else np.uint32
        self._start = [tokenizer.bos_token_id] if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id] else []
        self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def encode(self, pieces: list[_Piece]) -> NDArray[Any]:
        # A literal "<|endoftext|>" in a document is tokenized as ordinary text.
        options = {"add_special_tokens": False, "split_special_tokens": True, "return_attention_mask": False}
        encoded = self._tokenizer([piece.text for piece in pieces], verbose=False, **options)["input_ids"]
        parts = (
            part
            for piece, ids in zip(pieces, encoded, strict=True)
            for part in (self._start * piece.is_first, ids, self._end * piece.is_last)
        )
        return np.fromiter(itertools.chain.from_iterable(parts), self._dtype)


class _Progress:
    """A bar over the files' bytes. Inside a file it counts the text's, which is only an estimate."""

    def __init__(self, label: str, sizes: list[int], bytes_done: int, tokens: int) -> None:
        self._ends, self.bytes_done, self._tokens = [0, *itertools.accumulate(sizes)], bytes_done, tokens
        options: dict[str, Any] = {"unit": "B", "unit_scale": True, "mininterval": 1.0}
        self._bar = tqdm(desc=f"Tokenizing {label}", total=sum(sizes), initial=bytes_done, **options)

    def advance(self, batch: list[_Piece], tokens: int) -> None:
        self._tokens += tokens
        start, end = self._ends[batch[-1].file_index : batch[-1].file_index + 2]
        size = sum(len(piece.text.encode(errors="replace")) for piece in batch)
        self.bytes_done = min(max(self.bytes_done + size, start), end)
        self._bar.set_postfix_str(f"{tqdm.format_sizeof(self._tokens)} tokens", refresh=False)
        self._bar.update(self.bytes_done - self._bar.n)

    def close(self) -> None:
        self._bar.update(self._ends[-1] - self._bar.n)
        self._bar.close()
