"""Reads documents, and cuts long ones into pieces, since a tokenizer needs up to 150 bytes for each character."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from dtrainer.errors import UsageError
from dtrainer.recipes.hf import files
from dtrainer.recipes.hf.records import Record, check_unicode, read_records, show

MAX_CHARACTERS = 100_000_000
"""The limit on a record. A text file may have any size."""
PIECE_CHARACTERS = 2**14
"""A piece has at most twice as many. Only the last one of a document may have fewer."""
_CONTEXT_CHARACTERS = 32
_CUTS = (re.compile(r"(?<=[^\W\d_])(?= [^\W\d_])"), re.compile(r"(?<=\w)(?=[^\w'])"))
"""Where tokenizers end a token: before the space between two words or, in text without spaces, at a word's end."""
_FEW_NULLS = 10
_MAX_NULL_SHARE = 0.05


class Piece(NamedTuple):
    """A document, or a part of one."""

    text: str
    is_first: bool = True
    is_last: bool = True
    context: str = ""
    """The end of the piece before it."""


BLANK = Piece("", is_first=False, is_last=False)
"""Stands for a document that is null or has only white space. It has no tokens."""


def read_pieces(path: Path, field: str) -> Iterator[Piece]:
    """Yield the pieces of a file's documents.

    Args:
        path: A text file, which is one document, or a file of records, each of which has one.
        field: The key of the text in a record.
    """
    if files.is_text(path):
        yield from _cut(_blocks_of_file(path))
        return
    count = 0
    null_places = []
    for record in read_records(path, MAX_CHARACTERS, keep_nulls=True):
        count += 1
        if field in record.fields and record.fields[field] is None:
            null_places.append(record.place)
            yield BLANK
        else:
            text = text_of(record, field)
            yield from _cut(text[start : start + PIECE_CHARACTERS] for start in range(0, len(text), PIECE_CHARACTERS))
    if len(null_places) > max(_FEW_NULLS, _MAX_NULL_SHARE * count):
        raise UsageError(
            f"{null_places[0]} has null under {field!r}, like {len(null_places):,} of the file's {count:,} records. "
            "Remove those, or set field to the text's key."
        )


def text_of(record: Record, field: str) -> str:
    fields, place = record
    if field not in fields:
        raise UsageError(
            f"{place} has the keys {list(fields)}; expected {field!r}. Remove the record, or set field to the text's "
            "key."
        )
    text = fields[field]
    if not isinstance(text, str):
        raise UsageError(f"{place} has {show(text)} under {field!r}; expected a string. Fix or remove it.")
    return check_unicode(text, place)


def _blocks_of_file(path: Path) -> Iterator[str]:
    with files.open_text(path) as file:
        while block := file.read(PIECE_CHARACTERS):
            yield block


def _cut(blocks: Iterable[str]) -> Iterator[Piece]:
    """Yield the pieces of the document that consists of these blocks."""
    text = context = ""
    for block in blocks:
        text += block
        if len(text) > 2 * PIECE_CHARACTERS:
            end = _end_of_piece(text)
            yield Piece(text[:end], is_first=not context, is_last=False, context=context)
            context = text[:end][-_CONTEXT_CHARACTERS:]
            text = text[end:]
    if context or text.strip():
        yield Piece(text, is_first=not context, context=context)
    else:
        yield BLANK


def _end_of_piece(text: str) -> int:
    for pattern in _CUTS:
        if match := pattern.search(text, PIECE_CHARACTERS, 2 * PIECE_CHARACTERS):
            return match.start()
    return 2 * PIECE_CHARACTERS
