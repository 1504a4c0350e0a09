"""What may be recorded of a LightningModule's or a datamodule's `hparams`.

Lightning's `load_from_checkpoint` builds a model from that record, and dtrainer has no part in it. So the record has
every value that is no secret, and no placeholder.
"""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

from dtrainer.hyperparameters import as_mapping
from dtrainer.redaction import REDACTED, named_items, redact

_LEFT_OUT: Any = object()


def without_secrets(hparams: Any) -> Any:
    """Return `hparams` or, if they have secrets, a copy of the same type without those.

    A secret is left out of a dict or a namespace, is None in a dataclass or a list, and is cut out of a longer text.
    """
    return _without_secrets(hparams, "", ())


def _without_secrets(value: Any, name: str, holders: tuple[int, ...]) -> Any:
    """Return the same object if it has no secret. `holders` are the ids of the values that contain this one."""
    if id(value) in holders:
        return value
    holders = (*holders, id(value))
    if type(value).__module__.startswith("omegaconf"):
        plain = sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=True)
        kept = _without_secrets(plain, name, holders)
        if kept is plain:
            return value
        return kept if kept is _LEFT_OUT else type(value)(kept)
    if (items := as_mapping(value)) is not None:
        given = list(items.items())
        pairs = [
            (_cut(key) if isinstance(key, str) else key, _without_secrets(item, f"{name}.{key}", holders))
            for key, item in given
        ]
        is_same = all(new[0] is old[0] and new[1] is old[1] for new, old in zip(pairs, given, strict=True))
        return value if is_same else _with_items(value, dict(pairs))
    if type(value) in (list, tuple):
        kept = [_without_secrets(item, item_name, holders) for item_name, item in named_items(value, name)]
        if all(new is old for new, old in zip(kept, value, strict=True)):
            return value
        if all(item is _LEFT_OUT for item in kept):
            return _LEFT_OUT
        return type(value)(None if item is _LEFT_OUT else item for item in kept)
    if redact(value, name) is REDACTED:
        return _LEFT_OUT
    return _cut(value) if isinstance(value, str) else value


def _cut(text: str) -> str:
    """Return "https://me@host" for "https://me:X@host"."""
    if (redacted := redact(text)) is text:
        return text
    return redacted.replace(f":{REDACTED}@", "@").replace(f"{REDACTED}@", "").replace(REDACTED, "")


def _with_items(original: Any, items: dict[Any, Any]) -> Any:
    """Return a copy of a mapping, a namespace or a dataclass that has these items."""
    kept = {key: item for key, item in items.items() if item is not _LEFT_OUT}
    if dataclasses.is_dataclass(original):
        result = copy.copy(original)
        for key in items:
            object.__setattr__(result, key, kept.get(key))  # It may be frozen.
        return result
    if isinstance(original, Mapping) and not isinstance(original, dict):
        mapping_class: Any = type(original)
        return mapping_class(kept)
    duplicate = copy.copy(original)
    contents = duplicate if isinstance(duplicate, dict) else vars(duplicate)
    contents.clear()
    contents.update(kept)
    return duplicate
