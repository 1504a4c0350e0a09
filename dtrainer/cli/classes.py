"""Finds the classes that a config names, and checks their arguments in ways that the parser does not."""

from __future__ import annotations

import ast
import inspect
import pkgutil
import textwrap
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from dtrainer.cli import typed_parser
from dtrainer.errors import UsageError


class NamedClass(NamedTuple):
    """A class in a config. `name` is its setting, such as "model", and `arguments` is the config's own dict."""

    name: str
    class_path: str
    arguments: dict[str, Any]


def find(settings: Any, name: str = "") -> Iterator[NamedClass]:
    """Yield the classes at all levels of the settings."""
    if isinstance(settings, list):
        for index, item in enumerate(settings):
            yield from find(item, f"{name}.{index}")
    elif isinstance(settings, dict):
        if is_class(settings):
            yield NamedClass(name, settings["class_path"], settings.get("init_args") or {})
        for key, item in settings.items():
            yield from find(item, name if key == "init_args" else f"{name}.{key}".removeprefix("."))


def is_class(value: Any) -> bool:
    return isinstance(value, dict) and _resolve(value.get("class_path")) is not None


def parameters(class_path: str) -> dict[str, typed_parser.Parameter]:
    return typed_parser.parameters_of(pkgutil.resolve_name(class_path))


def locate(arguments: dict[str, Any], name: str) -> tuple[dict[str, Any], str]:
    """Return the dict that has a parameter's value, and its key there. A dataclass's field has a dotted name."""
    *groups, key = name.split(".")
    for group in groups:
        arguments = arguments.get(group) or {}
    return arguments, key


def ignored_arguments(class_path: str) -> set[str]:
    """Return the names in `save_hyperparameters(ignore=...)` of the class and its bases.

    They are read from the source, since --print_config builds no class, and Lightning does not keep them.
    """
    names = set()
    for base in getattr(_resolve(class_path), "__mro__", ()):
        init = vars(base).get("__init__")
        if not inspect.isfunction(init) or "save_hyperparameters" not in inspect.unwrap(init).__code__.co_names:
            continue
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(init)))
        except (OSError, SyntaxError):
            continue
        for call in ast.walk(tree):
            if isinstance(call, ast.Call) and getattr(call.func, "attr", None) == "save_hyperparameters":
                ignored = (node for each in call.keywords if each.arg == "ignore" for node in ast.walk(each.value))
                names |= {str(node.value) for node in ignored if isinstance(node, ast.Constant)}
    return names


def refuse_blanks(settings: dict[str, Any], blank_keys: Collection[str]) -> None:
    """Refuse a line such as `lr:` in a config, unless the argument's annotation or default allows None."""
    if not blank_keys:
        return
    for named in find(settings):
        for name, parameter in parameters(named.class_path).items():
            holder, key = locate(named.arguments, name)
            is_blank = key in blank_keys and key in holder and holder[key] is None
            takes_none = parameter.default is None or parameter.annotation.has(type(None))
            if is_blank and not takes_none:
                raise UsageError(
                    f"{named.name}.{name} has no value in the config. Give it one, remove its line to use the "
                    "default, or write null if you mean None."
                )


def _resolve(class_path: Any) -> Any:
    """Return None if this is no class or function. A user's own dict may have the key class_path too."""
    try:
        found = pkgutil.resolve_name(class_path) if isinstance(class_path, str) else None
    except (ValueError, ImportError, AttributeError):
        return None
    return found if callable(found) else None
