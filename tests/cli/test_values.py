"""Each value of a flag or a config is read as the type of its argument."""

import enum
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pytest
import torch

import dtrainer as dt
from dtrainer.cli import configs, resolved
from dtrainer.cli.options import Options
from dtrainer.errors import UsageError
from dtrainer.launch import main


class Mode(enum.Enum):
    on = 1
    off = 2


@dataclass
class Source:
    folder: str = ""
    size: int = 0


class Net(dt.Module):
    def __init__(
        self,
        text: str = "",
        optional: str | None = "default",
        path: Path | None = None,
        paths: list[str] | None = None,
        by_name: dict[str, str] | None = None,
        count: int = 0,
        counts: tuple[int, ...] = (),
        rate: float = 0.0,
        padding: str | int = 0,
        switch: bool = True,
        mode: Mode = Mode.on,
        choice: Literal["on", "off", 16] = "on",
        anything: Any = None,
        names: set[str] | None = None,
        source: Source = Source(),  # noqa: B008
    ):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        return self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Data(dt.DataModule):
    def train_dataloader(self):
        return [torch.ones(1)]


CLASSES = ["--model", f"{__name__}.Net", "--data", f"{__name__}.Data"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def parse(*arguments):
    """Return the model's and the trainer's arguments, after checking that a saved config gives the same."""

    def arguments_in(config):
        loggers = [logger.init_args.log_dir for logger in config.trainer.loggers]
        not_compared = {"callbacks": None, "checkpoint_every": None}  # YAML turns the default's tuple into a list.
        return config.model.init_args.as_dict() | config.trainer.as_dict() | not_compared | {"loggers": loggers}

    options = Options("fit", [*CLASSES, *arguments])
    config = options.resolve()
    Path("saved.yaml").write_text(resolved.as_yaml(options.parser, config))
    assert repr(arguments_in(Options("fit", ["--config", "saved.yaml"]).resolve())) == repr(arguments_in(config))
    return arguments_in(config)


def as_flags(model, trainer):
    sections = {"model": model, "trainer": trainer}
    return [f"--{section}.{name}={text}" for section, texts in sections.items() for name, text in texts.items()]


def as_config(model, trainer):
    model_lines = "".join(f"    {name}: {text}\n" for name, text in model.items())
    trainer_lines = "".join(f"  {name}: {text}\n" for name, text in trainer.items())
    Path("run.yaml").write_text(f"model:\n  init_args:\n{model_lines}trainer:\n{trainer_lines}")
    return ["--config", "run.yaml"]


both_forms = pytest.mark.parametrize("form", [as_flags, as_config])


def assert_stays_as_typed(form, written, text):
    found = parse(*form(dict.fromkeys(["text", "optional", "path"], written), {"run_dir": written, "resume": written}))
    assert [found[name] for name in ("text", "optional", "run_dir", "resume")] == [text] * 4
    assert type(found["text"]) is type(found["run_dir"]) is str
    assert found["path"] == Path(text)


@both_forms
@pytest.mark.parametrize("text", ["1.10", "off", "007", "2025-01-31"])
def test_a_path_stays_as_typed(form, text):
    assert_stays_as_typed(form, text, text)


@pytest.mark.parametrize("text", ["[a]", "#1"])
def test_a_path_that_looks_like_yaml_needs_quotes_only_in_a_config(text):
    assert_stays_as_typed(as_flags, text, text)
    assert_stays_as_typed(as_config, f'"{text}"', text)


def test_a_quoted_null_is_text():
    assert_stays_as_typed(as_config, '"null"', "null")


@both_forms
def test_null_is_no_value(form):
    found = parse(*form({"optional": "null", "path": "null"}, {"run_dir": "null"}))
    assert found["optional"] is found["path"] is found["run_dir"] is None


@both_forms
def test_the_annotation_decides_inside_lists_dicts_and_dataclasses_too(form):
    cases = {
        "paths": ("[1.10, off, 1e-3, 12:30]", ["1.10", "off", "1e-3", "12:30"]),
        "by_name": ("{1.10: no}", {"1.10": "no"}),
        "count": ("2.5e3", 2500),
        "counts": ("[1e3, 2]", (1000, 2)),
        "rate": ("1e5", 100000.0),
        "switch": ("off", False),
        "mode": ("off", Mode.off),
        "choice": ("off", "off"),
        "anything": ("{1: [1.10, off, 1e5]}", {1: [1.1, False, 100000.0]}),
        "source": ("{folder: 1.10, size: 1e3}", {"folder": "1.10", "size": 1000}),
    }
    trainer = {"max_steps": "1e5", "limit_train_batches": "1.0", "limit_val_batches": "1", "compile": "on"}
    found = parse(*form({name: text for name, (text, _) in cases.items()}, trainer))
    assert {name: repr(found[name]) for name in cases} == {name: repr(value) for name, (_, value) in cases.items()}
    assert repr([found[name] for name in trainer]) == "[100000, 1.0, 1, True]"


def test_a_number_in_a_config_stays_a_number_where_text_is_allowed_too():
    found = parse(*as_config({"padding": "1", "choice": "16"}, {}))
    assert (found["padding"], found["choice"]) == (1, 16)


def test_a_switch_in_a_config_is_true_or_false():
    Path("run.yaml").write_text("dry_run: off\nprint_config: true")
    config = Options("fit", [*CLASSES, "--config", "run.yaml"]).resolve()
    assert config.dry_run is False
    assert config.print_config is True


def test_an_argument_of_a_logger_stays_as_typed():
    Path("run.yaml").write_text("trainer:\n  loggers: [{class_path: TensorBoardLogger, init_args: {log_dir: 1.10}}]")
    found = parse("--config", "run.yaml", "--trainer.loggers+=TensorBoardLogger", "--trainer.loggers.log_dir", "[a]")
    assert found["loggers"] == ["1.10", "[a]"]


def test_a_run_trains_into_the_folder_that_was_typed():
    assert main([*CLASSES, *as_config({"text": "off"}, {"run_dir": "1.10", "max_steps": "2e0"})]) == 0
    assert torch.load("1.10/checkpoints/last.pt")["step"] == 2
    Path("copy.yaml").write_text(Path("1.10/config.yaml").read_text())
    found = parse("--config", "copy.yaml")
    assert (found["run_dir"], found["text"]) == ("1.10", "off")


@both_forms
@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ({"count": "1.5e0"}, "Expected a whole number"),
        ({"count": "1e999"}, "Expected a whole number"),
        ({"path": "s3://bucket/a"}, "is a URL"),
        ({"source": "5"}, "source: Unable to load"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(form, model, expected):
    with pytest.raises(UsageError, match=expected):
        parse(*form(model, {}))


def test_a_list_is_not_a_path():
    with pytest.raises(UsageError, match=r"trainer.run_dir: Expected text.*put it in quotes"):
        parse(*as_config({"count": 1}, {"run_dir": "[a]"}))


DOTTED = ".".join("a" * 3000)
MANY_KEYS = ", ".join(f"a{n}: 1" for n in range(configs.MAX_NAMES + 1))


@pytest.mark.parametrize(
    ("config", "flag", "expected"),
    [
        (f"? {DOTTED}\n: 1", "--dry_run", "deeper than 32"),
        (f"model:\n  init_args:\n    ? {DOTTED}\n    : 1", "--dry_run", "deeper than 32"),
        ("", f"--model.{DOTTED}=1", "deeper than 32"),
        ("", f"--model.anything={{? {DOTTED} : 1}}", "deeper than 32"),
        ("", "--model.anything=" + "[" * 3000, "deeper than 32"),
        (f"trainer: {{{MANY_KEYS}}}", "--dry_run", "over 1,000 settings"),
        (f"model: {{init_args: {{{MANY_KEYS}}}}}", "--dry_run", "over 1,000 settings"),
        (f"model: {DOTTED}", "--dry_run", "deeper than 32"),
    ],
    ids=["key", "inner key", "flag", "key in a flag", "list in a flag", "many keys", "many arguments", "class path"],
)
def test_input_past_a_limit_is_refused(config, flag, expected):
    Path("run.yaml").write_text(config)
    with pytest.raises(UsageError, match=expected):
        parse("--config", "run.yaml", flag)


def test_the_keys_of_a_users_dict_do_not_count_as_settings(monkeypatch):
    monkeypatch.setattr(configs, "MAX_NAMES", 5)
    options = Options("fit", [*CLASSES, *as_config({"anything": "{a: 1, b: 2, c: 3, d: 4}"}, {})])
    assert options.resolve().model.init_args.anything == {"a": 1, "b": 2, "c": 3, "d": 4}


def test_a_set_is_saved_in_one_order():
    options = Options("fit", [*CLASSES, "--model.names=[h, g, f, e, d, c, b, a]"])
    assert resolved.flat(options.parser, options.resolve())["model.names"] == list("abcdefgh")
