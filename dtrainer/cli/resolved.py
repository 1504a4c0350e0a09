"""Serializes the resolved settings without secrets: as YAML that repeats the run, and as a flat dict for loggers."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentParser, Namespace

from dtrainer.cli import configs, secret_settings

_HEADER = "# As long as this file is in its run folder, that folder is used as run_dir, even after a move.\n"


def as_yaml(parser: ArgumentParser, config: Namespace) -> str:
    """Return what --print_config prints."""
    return configs.dump(secret_settings.hide_for_config(as_dict(parser, config)))


def for_run_folder(parser: ArgumentParser, config: Namespace) -> str:
    """Return the text of the run folder's config.yaml."""
    return _HEADER + as_yaml(parser, _map_values(config, _absolute_if_path))


def flat(parser: ArgumentParser, config: Namespace) -> dict[str, Any]:
    """Return the classes and their arguments under dotted names, such as {"model": "models.Net", "model.lr": 0.1}.

    The trainer's other arguments are left out, because the trainer adds them itself.
    """
    settings = secret_settings.hide(as_dict(parser, config))
    values = {**_flatten("model", settings["model"]), **_flatten("data", settings["data"])}
    values |= _flatten("trainer.parallel", settings["trainer"]["parallel"])
    for index, callback in enumerate(settings["trainer"]["callbacks"]):
        values |= _flatten(f"trainer.callbacks.{index}", callback)
    return values


def as_dict(parser: ArgumentParser, config: Namespace) -> dict[str, Any]:
    """Return the settings as plain values, with their secrets."""
    # Nulls are kept, because a setting that is left out would be read back as its default.
    config = _map_values(config, _sorted_if_set)
    settings = yaml.safe_load(parser.dump(config, format="yaml", skip_unset=False, skip_validation=True))
    sections = {section: settings.get(section) for section in ("model", "data", "trainer")}
    return sections if config.defer_init is None else {"defer_init": config.defer_init, **sections}


def _flatten(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {name: value}
    values: dict[str, Any] = {}
    for key, item in value.items():
        is_jsonargparse_key = key in ("class_path", "init_args", "dict_kwargs")
        values |= _flatten(name if is_jsonargparse_key else f"{name}.{key}", item)
    return values


def _map_values(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return a copy of a config, with `change` applied to each value in it."""
    if isinstance(value, Namespace):
        return Namespace(**{key: _map_values(item, change) for key, item in vars(value).items()})
    if type(value) is dict:
        return {key: _map_values(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_values(item, change) for item in value)
    return change(value)


def _absolute_if_path(value: Any) -> Any:
    """Make a `Path` absolute, so that the config works from any directory. A path typed as `str` stays as it is."""
    return value.expanduser().absolute() if isinstance(value, Path) else value


def _sorted_if_set(value: Any) -> Any:
    """The order of a set of strings differs between processes, which would look like a changed setting."""
    return sorted(value, key=repr) if isinstance(value, set | frozenset) else value
