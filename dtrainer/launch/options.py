"""The options of fit, validate, test and predict: the arguments of the model, the data and the trainer."""

from __future__ import annotations

import abc
import contextlib
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import jsonargparse
import yaml
from jsonargparse import Namespace
from torch import nn

import dtrainer as dt
import dtrainer.loggers
from dtrainer.errors import UsageError
from dtrainer.launch import configs, default_recipe
from dtrainer.launch.console import is_first_rank, say

COMMANDS = {
    "fit": "Train, or go on training. This is the default command.",
    "validate": "Run validation_step, and print its metrics as JSON.",
    "test": "Run test_step, and print its metrics as JSON.",
    "predict": "Run predict_step, and write each batch's output as a line of JSON.",
}
TOOLS = {
    "report": "Write report.html, with the curves of one run or several.",
    "inspect": "Describe a checkpoint.",
    "export": "Write a checkpoint's weights as a safetensors file.",
    "doctor": "Check this machine and, under torchrun, the links between the ranks.",
}
SECTIONS = ("model", "data", "trainer")

jsonargparse.set_loader("dtrainer", configs.load, exceptions=(yaml.YAMLError,))


class OtherDataModule(abc.ABC):  # noqa: B024
    """Stands for LightningDataModule, which is not imported."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return is_lightning(other)


def is_lightning(kind: type) -> bool:
    return any(base.__name__ in ("LightningModule", "LightningDataModule") for base in kind.__mro__)


class Parser(jsonargparse.ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:
            super().error(message, ex)
        raise UsageError(f"{message}\nSee {self.prog} --help.") from None

    def parse_path(self, path: Any, **options: Any) -> Namespace:  # type: ignore[override]
        path = Path(path).expanduser()
        if path not in self.files:
            self.files[path] = _read_config(path)
        return self.parse_string(self.files[path], path, **options)

    files: dict[Path, str]


def parse(command: str, arguments: Sequence[str]) -> tuple[Parser, Namespace]:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    files: dict[Path, str] = {}
    asks_for_config = [argument for argument in arguments if argument == "--print_config"]
    arguments = [argument for argument in arguments if argument != "--print_config"]
    with contextlib.redirect_stdout(sys.stdout if is_first_rank() else io.StringIO()):
        # The defaults depend on the model, which only a first reading can tell.
        first = _make_parser(command, files, default_recipe.CLASSES).parse_args(arguments)
        is_recipe = default_recipe.is_chosen(first)
        parser = _make_parser(command, files, default_recipe.defaults(first) if is_recipe else {})
        config = parser.parse_args(arguments)
        if is_recipe:
            default_recipe.add_callbacks(config)
            config = parser.parse_object(config)
        config.print_config = bool(asks_for_config)
    return parser, config


def _make_parser(command: str, files: dict[Path, str], defaults: dict[str, Any]) -> Parser:
    parser = Parser(
        prog=f"dtrainer {command}",
        description=COMMANDS[command],
        parser_mode="dtrainer",
        allow_abbrev=False,
        print_config=None,
    )
    parser.files = files
    parser.add_argument("--config", action="config", help="A YAML file of settings. Later files and options win.")
    parser.add_argument("--dry_run", action="store_true", help="Check the settings, build the classes, and stop.")
    if command != "fit":
        parser.add_argument("--checkpoint", type=str)
    if command == "predict":
        parser.add_argument("--output", type=str)
    parser.add_subclass_arguments(nn.Module, "model", fail_untyped=False)
    parser.add_subclass_arguments((dt.DataModule, OtherDataModule), "data", fail_untyped=False)
    parser.add_class_arguments(dt.Trainer, "trainer", fail_untyped=False)
    parser.set_defaults(defaults)
    return parser


def _read_config(path: Path) -> str:
    settings = configs.check_file(path, configs.read_text(path))
    return yaml.safe_dump(settings)
