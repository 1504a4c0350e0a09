"""Reads and writes YAML configs.

Reading refuses what YAML would silently misread, such as a repeated key, and files that would take too much time or
memory to load.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jsonargparse
import yaml

from dtrainer.errors import StoreError, UsageError
from dtrainer.redaction import remember
from dtrainer.storage import Location, open_file

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 20_000
MAX_NAMES = 1000
_SYNTAX_HINTS = {
    "\n\t": "Indent with spaces, not tabs.",
    "\xa0": "The file has no-break spaces, perhaps copied from a web page. Replace them with plain spaces.",
    "```": "Remove the lines of backticks.",
}
"""Common causes of a syntax error. A hint is added to the message if the file contains its key."""
_TAG = "tag:yaml.org,2002:"
_BASE_8_OR_60 = re.compile(r"[-+]?(0[\d_]+|[\d_]+(:[\d.]+)+)")
"""Numbers such as 0100 and 1:30, which YAML reads as 64 and 90."""
_TOO_MANY_DOTS = re.compile(rf"\w+(\.\w+){{{MAX_DEPTH},}}")
"""A dotted name as a value, such as a class path. Python imports its parts recursively."""
_TOO_DEEP = f"the settings are nested deeper than {MAX_DEPTH} levels, which is the limit. A dot in a name is a level"
_TOO_MANY_VALUES = f"with its aliases expanded, the config has over {MAX_VALUES:,} values, which is the limit"


class LimitError(yaml.MarkedYAMLError):
    """The YAML is nested too deeply, or has too many values."""


class Unquoted(str):
    """Text that YAML would read as a number or a bool, such as 1.10 or off. Its argument's type decides what it is."""

    def value(self) -> Any:
        """Return the number or the bool."""
        return jsonargparse.get_loader("yaml")(str(self))

    def check_is_decimal(self) -> None:
        if _BASE_8_OR_60.fullmatch(self):
            raise ValueError(f"YAML would read {self} in base 8 or 60. Write a plain number, or quote it")


class _Loader(yaml.SafeLoader):
    """Keeps the spelling of numbers and bools, as `Unquoted`."""


class _Dumper(yaml.SafeDumper):
    """Writes `Unquoted` text without quotes, and quotes a string such as "1e-3" that would be read as a number."""

    def represent_unquoted(self, text: Unquoted) -> yaml.Node:
        return self.represent_scalar(self.resolve(yaml.ScalarNode, text, (True, False)), str(text))


for _class in (_Loader, _Dumper):
    _class.add_implicit_resolver(f"{_TAG}float", re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+$"), "-+.0123456789")
for _name in ("int", "float", "bool"):
    _Loader.add_constructor(_TAG + _name, lambda loader, node: Unquoted(node.value))
for _name in ("timestamp", "value"):  # 2025-01-31 and = are always text.
    _Loader.add_constructor(_TAG + _name, lambda loader, node: node.value)
_Dumper.add_representer(Unquoted, _Dumper.represent_unquoted)


class ConfigFile(NamedTuple):
    text: str
    """The settings, as YAML for jsonargparse to parse."""
    is_empty: bool
    blank_keys: set[str]
    """The last part of each key that has nothing after its colon."""


def read(path: Location) -> ConfigFile:
    """Read and check a config file.

    Raises:
        UsageError: The file is unreadable or invalid. The message names the line where that is known.
    """
    text = _read_text(path)
    try:
        settings = load_as_typed(text)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(part for part in (error.context, error.problem) if part)
        hints = "".join(f" {hint}" for cause, hint in _SYNTAX_HINTS.items() if cause in text)
        raise UsageError(f"{path}{line}: {problem}.{hints}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{path} is not YAML: {str(error).splitlines()[0]}. Save it as UTF-8 text.") from None
    if settings is not None and not isinstance(settings, dict):
        raise UsageError(
            f"{path} contains no settings; expected the keys model, data and trainer. --print_config shows an example."
        )
    # A section with nothing under it, as when its lines are commented out, changes nothing.
    settings = {key: value for key, value in (settings or {}).items() if value is not None}
    if not isinstance(settings.get("trainer", {}), dict):
        raise UsageError(f"{path}: trainer contains no settings; expected indented lines such as max_steps: 100.")
    _check_names(path, settings)
    if "config" in settings:
        raise UsageError(f"{path} has the key config, but one config cannot include another. Pass --config twice.")
    remember(settings)
    return ConfigFile(dump(settings), not settings, set(_blank_keys(yaml.compose(text, yaml.SafeLoader))))


def _blank_keys(node: yaml.Node | None) -> Iterator[str]:
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _blank_keys(item)
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            if value.tag == f"{_TAG}null" and not value.value:
                yield key.value.rpartition(".")[2]
            yield from _blank_keys(value)


def _check_names(path: Location, settings: dict[Any, Any]) -> None:
    names = list(_option_names(settings))
    if None in names:
        raise UsageError(f"{path} has null as a key; expected the name of a setting.")
    # jsonargparse takes a time that grows with the square of this number to find that a name is unknown.
    if sum(name.count(".") + 1 for name in names) > MAX_NAMES:
        raise UsageError(f"{path} names over {MAX_NAMES:,} settings, which is the limit.")


def _option_names(settings: dict[Any, Any], are_arguments: bool = False) -> Iterator[Any]:
    """Yield the keys at all levels, except those within an argument of a class, which may be a user's dict."""
    for name, value in settings.items():
        yield name
        is_group = name == "init_args" or not (are_arguments or str(name).startswith(("model.", "data.")))
        if isinstance(value, dict) and is_group:
            yield from _option_names(value, are_arguments=name in ("model", "data", "init_args"))


def dump(settings: dict[str, Any]) -> str:
    """Return the settings as YAML that `load` reads back unchanged."""
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _read_text(path: Location) -> str:
    try:
        storage, name = open_file(path)
        with storage.read(name) as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise UsageError(f"{path} is larger than 1 MiB, the limit for a config. Check the path.")
        return content.decode("utf-8-sig")
    except OSError as error:
        advice = error.advice if isinstance(error, StoreError) else "Check the path"
        raise UsageError(f"Cannot read the config {path}: {error.strerror}. {advice}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}, is not UTF-8 text. Save the file as UTF-8.") from None


def load(text: str) -> Any:
    """Check YAML text and parse it with jsonargparse's safe loader, which unlike PyYAML's reads 1e-3 as a number."""
    _check(text)
    return jsonargparse.get_loader("yaml")(text)


def load_as_typed(text: str) -> Any:
    """Check YAML text and parse it, with each number and bool as `Unquoted` text."""
    _check(text)
    return yaml.load(text, _Loader)


def check_flags(arguments: Sequence[str]) -> None:
    """Apply the limit on nesting to the dotted names of the flags."""
    for argument in arguments:
        name, _, _ = argument.partition("=")
        if name.startswith("--") and " " not in name and name.count(".") >= MAX_DEPTH:
            raise UsageError(f"{name[:60]}...: {_TOO_DEEP}.")


def _check(text: str) -> None:
    _check_size_and_tags(text)
    _check_nodes(yaml.compose(text, yaml.SafeLoader))


def _check_size_and_tags(text: str) -> None:
    """Refuse tags, deep nesting and too many values.

    This reads the parser's flat stream of events, so that it neither recurses nor expands an alias. A few lines of
    aliases to aliases can stand for billions of values.
    """
    num_values = 0
    anchor_sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []  # The anchor of each, and `num_values` at its start.
    event: Any
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, num_values))
            anchor_sizes[event.anchor] = MAX_VALUES  # An alias inside its own anchor would expand for ever.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, num_values_before = open_collections.pop()
            anchor_sizes[anchor] = num_values - num_values_before
        num_values += anchor_sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_collections) > MAX_DEPTH:
            raise _error_at(event, _TOO_DEEP, LimitError)
        if num_values > MAX_VALUES:
            raise _error_at(event, _TOO_MANY_VALUES, LimitError)
        if getattr(event, "tag", None):
            raise _error_at(event, f"the tag {event.tag} is not allowed. Name a class with class_path and init_args")


def _check_nodes(node: yaml.Node | None, depth: int = 0) -> None:
    """Refuse bad or repeated keys, and nesting that is too deep once aliases and dotted keys are expanded."""
    if depth > MAX_DEPTH or (isinstance(node, yaml.ScalarNode) and _TOO_MANY_DOTS.fullmatch(node.value)):
        raise _error_at(node, _TOO_DEEP, LimitError)
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_nodes(item, depth + 1)
    elif isinstance(node, yaml.MappingNode):
        seen = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _error_at(key, "a key is not the name of a setting")
            # YAML loaders silently keep the last of two equal keys, so a second "trainer:" would discard the first.
            if key.value in seen:
                raise _error_at(key, f"the key {key.value} is given twice. Remove one of them")
            seen.add(key.value)
            _check_nodes(value, depth + 1 + key.value.count("."))


def _error_at(event_or_node: Any, problem: str, kind: type[yaml.MarkedYAMLError] = yaml.MarkedYAMLError) -> Exception:
    return kind(problem=problem, problem_mark=event_or_node.start_mark)
