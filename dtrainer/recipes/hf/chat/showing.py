"""Shows a sequence as text, with the tokens that have a loss marked."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Any

LEGEND = "The tokens between « and » have a loss."
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def mark_trained(
    tokenizer: Any, ids: Sequence[int], has_loss: Sequence[int], most_characters: int | None = None
) -> str:
    """A part that is longer than `most_characters` loses its middle."""
    parts = []
    for is_trained, pairs in itertools.groupby(zip(ids, has_loss, strict=True), key=lambda pair: pair[1]):
        text = _shorten(tokenizer.decode([token for token, _ in pairs]), most_characters)
        parts.append(f"«{text}»" if is_trained else text)
    # A record's text must not move the terminal's cursor.
    return _CONTROL_CHARACTER.sub(
        lambda found: repr(found[0])[1:-1], _shorten("".join(parts), most_characters and 4 * most_characters)
    )


def _shorten(text: str, most_characters: int | None) -> str:
    if most_characters is None or len(text) <= most_characters:
        return text
    half = most_characters // 2
    return f"{text[:half]} [{len(text) - 2 * half:,} more characters] {text[-half:]}"
