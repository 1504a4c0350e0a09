"""Parses the options of fit, validate, test, predict, estimate, tune and preview.

jsonargparse makes an option of each `__init__` argument of the model, the data module and the trainer.
"""

from __future__ import annotations

import abc
import itertools
import os
import pkgutil
import sys
import tempfile
import traceback
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

import jsonargparse
from jsonargparse import Namespace

import dtrainer as dt
import dtrainer.loggers  # jsonargparse finds a class by its bare name, such as WandbLogger, only once it is imported.
from dtrainer.cli import classes, configs, default_recipe, messages, resolved, secret_settings, typed_parser
from dtrainer.errors import Mistake, UsageError, listing
from dtrainer.finders import lr
from dtrainer.storage import Location, Url, open_storage, parse_location
from dtrainer.storage.names import CONFIG, LAUNCHES

COMMANDS = {
    "fit": "Train, or resume training. This is the default command.",
    "validate": "Run validation_step, and print its metrics as JSON.",
    "test": "Run test_step, and print its metrics as JSON.",
    "predict": "Run predict_step, and write its outputs as lines of JSON.",
    "estimate": "Print the memory that fit needs on each rank, without a GPU.",
    "tune": "Suggest a batch size and a learning rate.",
    "preview": "Print chat records as the model will see them.",
}
_SHORT_USAGE = "%(prog)s [--config FILE] [--model CLASS] [--data CLASS] [options]"
_DEFAULTS = {"trainer.parallel": {"class_path": "dtrainer.DDP"}}


def is_lightning(cls: type, name: str) -> bool:
    """Return whether `cls` derives from `Lightning<name>`. It compares names, as importing Lightning takes seconds."""
    return any(base.__name__ == f"Lightning{name}" for base in cls.__mro__)


class _OptionType(abc.ABC):
    """The type of --model or --data. It accepts subclasses of the dtrainer or Lightning class of the same name."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return issubclass(other, getattr(dt, cls.__name__)) or is_lightning(other, cls.__name__)

    @abc.abstractmethod
    def _abstract(self) -> None:
        """Keeps jsonargparse from instantiating this type when the user gives options but no class."""


class Module(_OptionType):
    """A dt.Module or a LightningModule."""


class DataModule(_OptionType):
    """A dt.DataModule or a LightningDataModule."""


class Parallel(abc.ABC):
    """A dt.DDP or a dt.FSDP. With their union as the type, each error message would be about both classes."""

    @classmethod
    def __subclasses__(cls) -> list[Any]:
        """`issubclass` looks here, and so does jsonargparse for a bare name such as FSDP."""
        return [dt.DDP, dt.FSDP]

    @abc.abstractmethod
    def _abstract(self) -> None:
        """Keeps jsonargparse from offering this type itself."""


class _Parser(typed_parser.TypedParser):
    """Reads config files through `configs`, and raises `UsageError` where jsonargparse would print and exit."""

    config_files: dict[Location, configs.ConfigFile]
    """The config files read so far. The arguments are parsed twice, but a pipe can be read only once."""
    config_urls: dict[Location, Url]
    """By the path of the empty file that stands in for each."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:
            # This is a nested parser that jsonargparse made for one class. Its error returns here in the outer one.
            super().error(message, ex)
        import_error = _error_during_import(ex)
        if isinstance(import_error, Mistake):
            raise import_error from None
        if import_error:
            name = type(import_error).__name__
            raise ImportError(f"Importing a class failed with the {name} above.") from import_error
        flags = [flag for action in self._actions for flag in action.option_strings if not flag.endswith("+")]
        raise UsageError(messages.explain(message, flags)) from None

    def parse_path(self, path: Any, **options: Any) -> Namespace:
        path = parse_location(path)
        path = self.config_urls.get(path, path)
        if path not in self.config_files:
            self.config_files[path] = configs.read(path)
        try:
            config = self.parse_string(self.config_files[path].text, path, **options)
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None
        for name, value in vars(config).items():
            if isinstance(value, configs.Unquoted):  # A switch such as dry_run has no annotation to be read by.
                config[name] = value.value()
        # The config.yaml in a run folder refers to that folder, even if the folder has been moved.
        if path.name == CONFIG and open_storage(path.parent).exists(LAUNCHES):
            config["trainer.run_dir"] = str(path.parent)
        return config


class _PreviewParser(_Parser):
    """Skips the final validation, because it parses the arguments only to learn which classes they name."""

    def validate(self, *arguments: Any, **options: Any) -> None:
        pass


def _error_during_import(error: BaseException | None) -> BaseException | None:
    """Find the exception, if any, that a module raised while being imported. jsonargparse would hide its traceback."""
    while error:
        if any(frame.f_code.co_name == "<module>" for frame, _ in traceback.walk_tb(error.__traceback__)):
            return error
        error = error.__cause__ or error.__context__
    return None


class Options:
    """Parses one command's arguments and config files into its settings.

    The defaults and the help depend on which model is chosen, so the arguments are parsed twice: once on
    construction to find the classes, and again in `resolve`.

    Attributes:
        preview: The result of the first parse, which is not validated.
        is_recipe: Whether the model is the built-in GPT.
        parser: The parser for the second parse, with the defaults that suit the model.
    """

    def __init__(self, command: str, arguments: Sequence[str]) -> None:
        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())
        configs.check_flags(arguments)
        self.command = command
        self._config_urls: dict[Location, Url] = {}
        self._stand_ins = ExitStack()
        self._arguments = [self._without_config_url(*pair) for pair in itertools.pairwise(["", *arguments])]
        weakref.finalize(self, self._stand_ins.close)
        self._config_files: dict[Location, configs.ConfigFile] = {}
        # The recipe's classes are starting values here. If they were the parser's defaults, jsonargparse would pass
        # their arguments on to any class that the user names instead.
        recipe = Namespace({key: Namespace(class_path=path) for key, path in default_recipe.CLASSES.items()})
        self.preview = self._make_parser(_PreviewParser, {}).parse_args(self._arguments, recipe)
        self.is_recipe = default_recipe.is_chosen(self.preview)
        defaults = default_recipe.defaults(self.preview) if self.is_recipe else {}
        self.parser = self._make_parser(_Parser, defaults)

    def _without_config_url(self, previous: str, argument: str) -> str:
        """jsonargparse accepts only a config that exists on the disk, so an empty file stands in for a URL."""
        flag, value = ("", argument) if previous == "--config" else ("--config=", argument.partition("=")[2])
        if not argument.startswith(flag) or not isinstance(url := parse_location(value), Url):
            return argument
        path = self._stand_ins.enter_context(tempfile.NamedTemporaryFile()).name  # noqa: SIM115
        self._config_urls[parse_location(path)] = url
        return flag + path

    def resolve(self) -> Namespace:
        """Return the validated settings, with all defaults filled in."""
        config = self.parser.parse_args(self._arguments)
        if config.model is None:
            raise UsageError("model is null. Name a class, or leave it out to train the built-in recipe.")
        if self.is_recipe:
            default_recipe.add_callbacks(config)
            config = self.parser.parse_object(config)
            self._refuse_empty_configs()
        settings = resolved.as_dict(self.parser, config)
        secret_settings.remember_all(settings)
        blank_keys = {key for file in self._config_files.values() for key in file.blank_keys}
        classes.refuse_blanks(settings, blank_keys)
        if not config.print_config:
            secret_settings.ask_for_missing(settings)
        return config

    def _refuse_empty_configs(self) -> None:
        """Whoever passes a config expects something from it, and would get the built-in GPT with its defaults."""
        if self._config_files and all(file.is_empty for file in self._config_files.values()):
            raise UsageError(
                f"The config {listing(self._config_files)} is empty; expected the keys model, data and trainer. "
                "--print_config shows an example. To train the built-in GPT, leave --config out."
            )

    def help(self) -> str:
        """Return the text of --help. Unlike jsonargparse's own, it includes the options of the chosen classes."""
        texts = [self.parser.format_help()]
        for section in ("model", "data"):
            path = self.preview.get(f"{section}.class_path")
            # With a model of the user's and no --data, the preview still names the recipe's data class.
            is_unused_default = not self.is_recipe and path == default_recipe.CLASSES[section]
            if path and not is_unused_default:
                texts.append(_class_help(section, path))
        return "\n".join(texts)

    def _make_parser(self, parser_class: type[_Parser], defaults: dict[str, Any]) -> _Parser:
        parser = parser_class(
            prog=f"dtrainer {self.command}",
            usage=_SHORT_USAGE,
            description=COMMANDS[self.command],
            parser_mode=typed_parser.MODE,
            allow_abbrev=False,
            add_help=False,
            print_config=None,
        )
        parser.config_files, parser.config_urls = self._config_files, self._config_urls
        add = parser.add_argument
        add("-h", "--help", action="store_true", help="Show this help, with the options of the chosen model and data.")
        add("--config", action="config", help="A YAML file of settings. Later files and options override it.")
        add("--print_config", action="store_true", help="Print all settings as YAML, and stop.")
        add("--dry_run", action="store_true", help="Check the settings, build the classes, print the device, and stop.")
        add(
            "--defer_init",
            type=bool | None,
            help="Build the model without memory, as dt.defer_init does. By default only with FSDP under torchrun.",
        )
        if self.command == "estimate":
            add("--ranks", type=int, default=1, help="The number of ranks of the job, over all machines.")
            add("--memory_gib", type=float | None, help="Each GPU's memory. Finds the simplest layout that fits.")
        if self.command == "tune":
            add("--only", choices=["batch_size", "lr"], help="Find only this.")
            add("--memory_gib", type=float | None, help="Each rank's memory. By default that of its device.")
            add("--lr_steps", type=int, default=lr.STEPS, help="How many learning rates to try.")
            add("--plot", type=str | None, help="Draw the loss against the learning rate into this file, as lr.png.")
        if self.command == "preview":
            add("--records", type=int, default=5, help="How many records to print.")
        if self.command not in ("fit", "estimate", "tune", "preview"):
            add(
                "--checkpoint",
                type=str | None,
                help='"best", "last", a path, or "none" to load no weights. By default "last" if there is a run_dir.',
            )
        if self.command == "predict":
            add("--output", type=str | None, help="The file to write. By default predictions.jsonl in the run folder.")
        add("--model", type=Module, metavar="CLASS", help="A class such as models.Net. --model.NAME sets an argument.")
        add(
            "--data",
            type=DataModule,
            metavar="CLASS",
            help="A class such as data.Digits. --data.NAME sets an argument.",
        )
        add(
            "--trainer.parallel",
            type=Parallel,
            metavar="CLASS",
            help="DDP gives each rank the whole model, and FSDP shards it over the ranks.",
        )
        parser.add_class_arguments(dt.Trainer, "trainer", skip={"parallel"}, fail_untyped=False)
        for action in parser._actions:
            if action.dest in ("model", "data"):
                # Accept arguments without type annotations, as most Lightning code has none.
                action.sub_add_kwargs = {"fail_untyped": False}  # type: ignore[attr-defined]
            if action.dest == "trainer.parallel.help":
                action.const = "DDP"
        parser.set_defaults({**_DEFAULTS, **defaults})
        return parser


def _class_help(section: str, class_path: str) -> str:
    """Return the help for the arguments of one class, or of a function that builds it."""
    parser = jsonargparse.ArgumentParser(usage="", add_help=False)
    chosen = pkgutil.resolve_name(class_path)
    add_arguments = parser.add_class_arguments if isinstance(chosen, type) else parser.add_function_arguments
    add_arguments(chosen, section, as_group=False, fail_untyped=False)
    _, _, options = parser.format_help().partition("options:")
    return f"options of --{section} {class_path}:{options}"
