"""The tokenized conversations of one source, as they are kept in the cache."""

from __future__ import annotations

import array
import dataclasses
import json
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dtrainer.errors import UsageError
from dtrainer.recipes.hf import cache
from dtrainer.recipes.hf.chat.encoder import EncodedRecord

_SUMMARY = "summary.json"
"""The last file to be written."""
_ARRAYS = {"tokens": "i", "has_loss": "b", "offsets": "q", "hashes": "d", "begins": "b"}
_MAX_SHARE_LEFT_OUT = 0.05
_ENOUGH_TO_GIVE_UP = 1000
"""With this many records left out, and fewer kept, the rest of the source is not read."""


@dataclass
class Summary:
    records: int = 0
    truncated: int = 0
    split: int = 0
    """Records that became several sequences."""
    left_out: int = 0
    first_reason: str = ""
    switches: dict[str, int] = field(default_factory=dict)
    """For how many records each argument of the template was set, to turn reasoning on."""
    stop_ids: list[int] = field(default_factory=list)
    added_ids: list[int] = field(default_factory=list)
    """The tokenizer's added tokens that occur."""
    checksums: dict[str, int] = field(default_factory=dict)


@dataclass
class Outcome:
    """What came of one record. Without `encoded`, it is left out for the `reason`."""

    encoded: EncodedRecord | None
    reason: str = ""
    is_truncated: bool = False


class Tokens:
    """`tokens` and `has_loss` hold all sequences in a row. `hashes` has that of each sequence's record.

    `begins` says whether a sequence is the first of a conversation.
    """

    def __init__(self, folder: Path) -> None:
        self.summary = Summary(**json.loads((folder / _SUMMARY).read_text()))
        self.tokens, self.has_loss, self.offsets, self.hashes, self.begins = (
            np.load(folder / f"{name}.npy", mmap_mode="r") for name in _ARRAYS
        )

    def __len__(self) -> int:
        return len(self.hashes)

    def span(self, index: int) -> slice:
        return slice(*self.offsets[index : index + 2])


def is_intact(folder: Path) -> bool:
    """Read all of a folder's tokens, and return whether they are as `write` left them."""
    try:
        tokens = Tokens(folder)
    except (OSError, ValueError, TypeError, EOFError):
        return False
    return tokens.summary.checksums == {name: zlib.crc32(getattr(tokens, name)) for name in _ARRAYS}


def write(
    outcomes: Iterable[Outcome], folder: Path, source: str, added_ids: Iterable[int], limits_left_out: bool
) -> None:
    arrays: dict[str, array.array[Any]] = {name: array.array(code) for name, code in _ARRAYS.items()}
    arrays["offsets"].append(0)
    summary = Summary()
    for outcome in outcomes:
        _count(outcome, summary)
        if limits_left_out and summary.left_out >= max(_ENOUGH_TO_GIVE_UP, summary.records / 2):
            break
        if outcome.encoded is None:
            continue
        for index, sequence in enumerate(outcome.encoded.sequences):
            arrays["begins"].append(index in outcome.encoded.starts)
            arrays["tokens"].extend(sequence.ids)
            arrays["has_loss"].extend(sequence.has_loss)
            arrays["offsets"].append(len(arrays["tokens"]))
            arrays["hashes"].append(outcome.encoded.hash)
    if not summary.records:
        raise UsageError(f"{source} contains no records; expected at least one conversation.")
    if not arrays["tokens"] or (limits_left_out and summary.left_out > _MAX_SHARE_LEFT_OUT * summary.records):
        raise UsageError(
            f"{summary.first_reason} Of {summary.records:,} records in {source}, {summary.left_out:,} cannot be "
            f"trained on, and at most {_MAX_SHARE_LEFT_OUT:.0%} may be left out."
        )
    occurs = np.zeros(np.max(arrays["tokens"]) + 1, dtype=bool)
    occurs[np.asarray(arrays["tokens"])] = True
    summary.added_ids = sorted(each for each in added_ids if each < len(occurs) and occurs[each])
    for name, values in arrays.items():
        with cache.replacing(folder / f"{name}.npy") as file:
            np.save(file, np.asarray(values))
        summary.checksums[name] = zlib.crc32(values)
    with cache.replacing(folder / _SUMMARY) as file:
        file.write(json.dumps(dataclasses.asdict(summary)).encode())


def _count(outcome: Outcome, summary: Summary) -> None:
    summary.records += 1
    encoded = outcome.encoded
    if encoded is None:
        summary.left_out += 1
        summary.first_reason = summary.first_reason or outcome.reason
        return
    summary.truncated += outcome.is_truncated
    summary.split += len(encoded.sequences) > len(encoded.starts)
    summary.stop_ids = sorted(encoded.stop_ids.union(summary.stop_ids))
    if encoded.switch:
        summary.switches[encoded.switch] = summary.switches.get(encoded.switch, 0) + 1
