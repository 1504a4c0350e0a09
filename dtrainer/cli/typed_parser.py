"""Makes jsonargparse read every value through `values.read`.

This is the only file that uses private names of jsonargparse, and tests/cli/test_values.py fails if they change. The
public `set_loader` is not enough, because a loader never sees the annotation. If it left `0` as text, a stored config
would give "0" to a `str | int`. If it read numbers, `1.10` would reach a `str` as 1.1.
"""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import jsonargparse
import yaml
from jsonargparse._typehints import ActionTypeHint, NestedArg

from dtrainer.cli import configs, values
from dtrainer.cli.values import Annotation, Flag
from dtrainer.redaction import is_placeholder

MODE = "dtrainer"
"""The `parser_mode` of a `TypedParser`."""


def _load(text: str, path: Any = "") -> Any:
    """jsonargparse passes `path` only with a config file, whose values all pass through `TypedParser` afterwards."""
    return configs.load_as_typed(text) if path else configs.load(str(text))


jsonargparse.set_loader(MODE, _load, exceptions=(yaml.YAMLError,))
jsonargparse.set_dumper(MODE, configs.dump)


class TypedParser(jsonargparse.ArgumentParser):
    """A parser that reads each value as its annotated type. jsonargparse makes another for each class's arguments."""

    def add_class_arguments(self, *arguments: Any, **options: Any) -> list[str]:
        added = super().add_class_arguments(*arguments, **options)
        self._replace_actions()
        return added

    def add_function_arguments(self, *arguments: Any, **options: Any) -> list[str]:
        added = super().add_function_arguments(*arguments, **options)
        self._replace_actions()
        return added

    def _replace_actions(self) -> None:
        for action in self._actions:
            if type(action) is ActionTypeHint:
                action.__class__ = _TypedAction

    def parse_object(self, settings: Any, *arguments: Any, **options: Any) -> jsonargparse.Namespace:
        for name in self.groups or ():  # The fields of a dataclass form a group, which has no annotation.
            if isinstance(settings.get(name), Flag):
                settings[name] = _read_group(settings[name])
        return super().parse_object(settings, *arguments, **options)


class Parameter(NamedTuple):
    annotation: Annotation
    default: Any


def parameters_of(chosen: Any) -> dict[str, Parameter]:
    """Return the options of a class or a function, including those that it passes on to a base class."""
    parser = jsonargparse.ArgumentParser(add_help=False)
    add_arguments = parser.add_class_arguments if isinstance(chosen, type) else parser.add_function_arguments
    add_arguments(chosen, as_group=False, fail_untyped=False)
    typed = (action for action in parser._actions if isinstance(action, ActionTypeHint))
    return {action.dest: Parameter(Annotation(action._typehint), action.default) for action in typed}


class _Text(str):
    """Text that must stay as it is. jsonargparse reads a `str` as YAML each time it checks it, but not a subclass."""


class _TypedAction(ActionTypeHint):
    """The action of an argument that has an annotation."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        parser, config, text, flag = arguments
        return super().__call__(parser, config, Flag(text), flag)

    def _check_type_(self, value: Any, **options: Any) -> Any:
        if is_placeholder(value):
            return value  # It fits every type, since a later option must replace it.
        try:
            return self._read_and_check(value, **options)
        except TypeError:
            if _has_hidden_item(value):
                return value  # A later option must replace that item, and the value is checked then.
            raise

    def _read_and_check(self, value: Any, **options: Any) -> Any:
        annotation = Annotation(self._typehint)
        if options.get("append"):
            annotation = annotation.or_item()
        try:
            value = _read_part(value, annotation) if isinstance(value, NestedArg) else _read(value, annotation)
        except ValueError as error:
            raise TypeError(f'Parser key "{self.dest}":\n  {error}') from None
        return None if value is None and annotation.takes_text else _plain(super()._check_type_(value, **options))


def _has_hidden_item(value: Any) -> bool:
    """Return whether a dict or a list has a placeholder at any depth. A class's own parser checks its arguments."""
    if type(value) is dict and "class_path" not in value:
        return any(map(_has_hidden_item, value.values()))
    return any(map(_has_hidden_item, value)) if type(value) is list else is_placeholder(value)


def _read(value: Any, annotation: Annotation) -> Any:
    value = values.read(value, annotation)
    return _Text(value) if isinstance(value, str) and values.is_text(value, annotation) else value


def _read_group(flag: Flag) -> Any:
    """Read a flag such as --model.options '{name: 1.10}', so that each field is then read by its own annotation."""
    with contextlib.suppress(yaml.YAMLError):
        if isinstance(fields := configs.load_as_typed(flag), dict):
            return fields
    return str(flag)


def _read_part(part: NestedArg, annotation: Annotation) -> NestedArg:
    """Read a flag such as --model.lr, which sets one argument of a class or one entry of a dict."""
    name, dot, _ = part.key.partition(".")
    if entries := annotation.key_and_value():
        return NestedArg(part.key, _read(part.val, Annotation(Any) if dot else entries[1]))
    if name in ("class_path", "init_args", "dict_kwargs") or (part.val == "null" and not dot):
        return NestedArg(part.key, str(part.val))
    return part  # The class's own parser reads the `Flag`.


def _plain(value: Any) -> Any:
    """Turn `_Text` back into `str`, which is all that a checkpoint can hold."""
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    if type(value) is list:
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, _Text) else value
