"""A corpus as one long array of tokens, stored in shards. `docs/formats.md` describes the folder.

`tokens.json` lists the shards. It is replaced after each shard, and says how far the text has been read, so an
interrupted pass continues at its last shard. Each block of a shard has a checksum, which is checked at every read.
"""

from __future__ import annotations

import bisect
import itertools
import json
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtrainer.errors import UsageError
from dtrainer.recipes.hf import cache

INDEX = "tokens.json"
SHARD_TOKENS = 2**25
"""A shard ends with the first batch of text that brings it to this size."""
REMEDY = "Copy its folder again, or delete the folder to tokenize again."
_BLOCK_TOKENS = 4096
_CHECKSUM = np.dtype("<u4")


class TokenShards:
    """Reads a finished folder.

    Args:
        folder: The folder.
        cache_dir: Has the checksums of the blocks, if the folder lacks them. See `add_checksums`.
    """

    def __init__(self, folder: Path, cache_dir: Path | str | None = None) -> None:
        self.index = read_index(folder)
        if not self.index["is_complete"]:
            raise UsageError(f"{folder} is not completely tokenized. Name the text as the source, to finish it.")
        self.folder = folder
        self._starts = [0, *itertools.accumulate(self.index["shards"])]
        self._checksums = folder
        if not self._has_checksums():
            name = cache.short_hash([self.index["crc32"], self.index["shards"]])
            self._checksums = cache.root(cache_dir) / f"checksums-{name}"

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, count: int) -> NDArray[np.int64]:
        """Return tokens, which may lie in several shards. No shard stays mapped, so no memory or open file adds up."""
        parts = []
        while count:
            number = bisect.bisect_right(self._starts, start) - 1
            parts.append(self._read_from(number, start - self._starts[number], count))
            start += len(parts[-1])
            count -= len(parts[-1])
        return np.concatenate(parts)

    def _read_from(self, number: int, start: int, count: int) -> NDArray[np.int64]:
        first_block, offset = divmod(start, _BLOCK_TOKENS)
        end_block = (start + count - 1) // _BLOCK_TOKENS + 1
        blocks = np.array(self._map(number)[first_block * _BLOCK_TOKENS : end_block * _BLOCK_TOKENS])
        found = _checksums_of(blocks, number)
        try:
            with (self._checksums / _checksums_name(number)).open("rb") as file:
                file.seek(first_block * _CHECKSUM.itemsize)
                expected = file.read(len(found))
        except OSError as error:
            raise UsageError(f"Cannot read {error.filename}: {error.strerror}. {REMEDY}") from None
        if found != expected:
            raise UsageError(f"{self._path(number)} is damaged: its tokens do not match their checksums. {REMEDY}")
        return blocks[offset : offset + count].astype(np.int64)

    def _path(self, number: int) -> Path:
        return self.folder / _shard_name(number)

    def _map(self, number: int) -> NDArray[Any]:
        path = self._path(number)
        try:
            shard = np.load(path, mmap_mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise UsageError(f"Cannot read {path} ({error}). {REMEDY}") from None
        if shard.shape != (self.index["shards"][number],):
            raise UsageError(f"{path} is not the shard that {INDEX} lists. {REMEDY}")
        return shard

    def _has_checksums(self) -> bool:
        names = set(os.listdir(self._checksums)) if self._checksums.is_dir() else set()
        return all(_checksums_name(number) in names for number in range(len(self.index["shards"])))

    def add_checksums(self) -> None:
        """If the blocks have no checksums, check all tokens against the one in the index, and compute them."""
        if self._has_checksums():
            return
        total = 0
        checksums = []
        zeroed = []
        for number in range(len(self.index["shards"])):
            shard = self._map(number)
            total = zlib.crc32(shard.data, total)
            checksums.append(_checksums_of(shard, number))
            if not shard.any():
                zeroed.append(number)
        if total != self.index["crc32"]:
            suspects = zeroed or range(len(checksums))
            name = self._path(suspects[0]) if zeroed or len(suspects) == 1 else f"A shard in {self.folder}"
            raise UsageError(f"{name} is damaged: the tokens do not match the checksum in {INDEX}. {REMEDY}")
        with cache.writing_to(self._checksums):
            for number, values in enumerate(checksums):
                with cache.replacing(self._checksums / _checksums_name(number)) as file:
                    file.write(values)


def _checksums_of(tokens: NDArray[Any], number: int) -> bytes:
    """Each begins from the shard's number, so that two shards cannot change places."""
    starts = range(0, len(tokens), _BLOCK_TOKENS)
    return np.array([zlib.crc32(tokens[at : at + _BLOCK_TOKENS].data, number) for at in starts], _CHECKSUM).tobytes()


def vocabulary_checksum(tokenizer: Any) -> int:
    return zlib.crc32(json.dumps(tokenizer.get_vocab(), sort_keys=True).encode())


def is_complete(folder: Path) -> bool:
    return (folder / INDEX).exists() and read_index(folder)["is_complete"]


def new_index(tokenizer: Any) -> dict[str, Any]:
    position = {"files_done": 0, "pieces_done": 0, "bytes_done": 0, "is_complete": False}
    return {"shards": [], "crc32": 0, "vocabulary": vocabulary_checksum(tokenizer), "blank": 0, **position}


def add_shard(folder: Path, index: dict[str, Any], tokens: NDArray[Any] | None, **changes: Any) -> None:
    if tokens is not None and len(tokens):
        number = len(index["shards"])
        with cache.replacing(folder / _shard_name(number)) as file:
            np.save(file, tokens)
        with cache.replacing(folder / _checksums_name(number)) as file:
            file.write(_checksums_of(tokens, number))
        index["shards"].append(len(tokens))
        index["crc32"] = zlib.crc32(tokens.data, index["crc32"])
    index.update(changes)
    with cache.replacing(folder / INDEX) as file:
        file.write(json.dumps(index).encode())


def _shard_name(number: int) -> str:
    return f"{number:05d}.npy"


def _checksums_name(number: int) -> str:
    return f"{number:05d}.crc"


def read_index(folder: Path) -> dict[str, Any]:
    try:
        index = json.loads((folder / INDEX).read_bytes())
        required = ("shards", "crc32", "vocabulary", "files_done", "pieces_done", "is_complete")
        return {"bytes_done": 0, "blank": 0} | index | {key: index[key] for key in required}
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UsageError(f"{folder / INDEX} is not the index of a folder of tokens ({error!r}). {REMEDY}") from None
