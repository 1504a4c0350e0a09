"""Takes the secrets out of a config that is saved or printed, and asks for them when that config is used."""

from __future__ import annotations

import copy
from pathlib import PurePath
from typing import Any

from dtrainer.cli import classes
from dtrainer.errors import UsageError, listing
from dtrainer.redaction import REDACTED, find_placeholders, redact, remember


def remember_all(settings: dict[str, Any]) -> None:
    """Keep these settings' secrets out of later messages, and out of the recorded command line."""
    remember(settings)
    for named in classes.find(settings):
        for name in classes.ignored_arguments(named.class_path):
            value = named.arguments.get(name)
            if not classes.is_class(value):
                remember(str(value) if type(value) in (int, float) else value, name, is_ignored=True)


def hide(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a copy with a placeholder for each secret, and for each argument that a class ignores."""
    settings = copy.deepcopy(settings)
    for named in classes.find(settings):
        for name in classes.ignored_arguments(named.class_path) & named.arguments.keys():
            named.arguments[name] = _hide_ignored(named.arguments[name])
    return redact(settings)


def hide_for_config(settings: dict[str, Any]) -> dict[str, Any]:
    """Like `hide`, but leave out a secret that is its argument's default, since nobody needs to give that again."""
    hidden = hide(settings)
    given = {named.name: named.arguments for named in classes.find(settings)}
    for named in classes.find(hidden):
        if not any(find_placeholders(named.arguments, named.name)):
            continue
        for name, parameter in classes.parameters(named.class_path).items():
            holder, key = classes.locate(named.arguments, name)
            given_holder, _ = classes.locate(given.get(named.name, {}), name)
            if any(find_placeholders(holder.get(key), name)) and _is_default(given_holder.get(key), parameter.default):
                del holder[key]
    return hidden


def ask_for_missing(settings: dict[str, Any]) -> None:
    """Raise an error if a placeholder from a saved config has not been overridden."""
    if names := list(dict.fromkeys(find_placeholders(settings))):
        raise UsageError(
            f"The config has {REDACTED} for {listing(names)}, since no secret or ignored argument is saved. "
            "Give the real value after the config, as an option or in a second --config file."
        )


def _hide_ignored(value: Any) -> Any:
    """A class is kept. It is ignored for being no plain value, and the config could not build the model without it."""
    if value is None or isinstance(value, bool) or value in ("", []) or any(classes.find(value)):
        return value
    if isinstance(value, dict):
        return {key: _hide_ignored(item) for key, item in value.items()}
    return REDACTED


def _is_default(value: Any, default: Any) -> bool:
    if isinstance(default, PurePath):
        return str(value) == str(default)
    return bool(value == (list(default) if isinstance(default, tuple) else default))
