"""The public API keeps working.

`fixtures/api.txt` has a line for each public name. A line may gain arguments. Any other change to it breaks programs,
and needs an upgrade step in CHANGELOG.md.
"""

import importlib
import inspect
import operator
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import dtrainer as dt
import dtrainer.lightning
import dtrainer.loggers
from dtrainer.distributed import World

ROOT = Path(__file__).parents[1]
PINNED = (ROOT / "tests/fixtures/api.txt").read_text().splitlines()
POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def parse(line):
    """Return a pinned line's name, and its parameters, which are None for an attribute."""
    name, _, rest = line.partition("(")
    return name, inspect.signature(eval(f"lambda {rest[:-1]}: None")).parameters if rest else None


def resolve(name):
    return getattr(World, name.removeprefix("world.")) if name.startswith("world.") else operator.attrgetter(name)(dt)


def comparable(default):
    """A list and a tuple with the same items are equivalent defaults. The pins write the default DDP as text."""
    if isinstance(default, dt.DDP) and default.options == dt.DDP().options:
        return "DDP()"
    return repr(list(default)) if isinstance(default, list | tuple) else default


def incompatibilities(recorded, function):
    """Yield each reason why a call that was written against the `recorded` parameters could break."""
    current = inspect.signature(function).parameters
    positions = [name for name, each in current.items() if each.kind in POSITIONAL]
    for index, (name, old) in enumerate(recorded.items()):
        new = current.get(name)
        if new is None or new.kind not in (old.kind, inspect.Parameter.POSITIONAL_OR_KEYWORD):
            yield f"{name} is gone"
        elif old.kind in POSITIONAL and positions.index(name) != index:
            yield f"{name} has moved"
        elif old.default is not old.empty and comparable(new.default) != comparable(old.default):
            yield f"{name} has another default"
    for name, new in current.items():
        if name not in recorded and new.default is new.empty and new.kind not in VARIADIC:
            yield f"{name} is new and required"


@pytest.mark.parametrize("line", PINNED, ids=lambda line: line.partition("(")[0])
def test_a_pinned_call_still_binds_with_equivalent_defaults(line):
    name, recorded = parse(line)
    member = resolve(name)
    assert recorded is None or list(incompatibilities(recorded, member)) == []


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a, b=(1,), new=0, *, c=2, other=None: None, []),
        (lambda a, new=0, b=(1,), *, c=2: None, ["b has moved"]),
        (lambda a, *, b=(1,), c=2: None, ["b is gone"]),
        (lambda a, b=(1,), *, c=3, new: None, ["c has another default", "new is new and required"]),
    ],
)
def test_the_check_accepts_additions_and_finds_breaks(function, expected):
    assert list(incompatibilities(parse("f(a, b=[1], *, c=2)")[1], function)) == expected


def public_names():
    yield from dt.__all__
    yield from (f"loggers.{name}" for name in dtrainer.loggers.__all__)
    yield from (f"lightning.{name}" for name in dtrainer.lightning.__all__)
    for owner in ("Trainer", "Module", "DataModule", "Callback", "Logger"):
        yield from (f"{owner}.{name}" for name in vars(resolve(owner)) if not name.startswith("_"))


def test_every_public_name_and_argument_is_pinned_and_documented():
    pinned = {name: set(parameters or ()) for name, parameters in map(parse, PINNED)}
    for name in public_names():
        member = resolve(name)
        assert name in pinned, f"Add {name} to api.txt."
        if callable(member):
            assert set(inspect.signature(member).parameters) == pinned[name], f"Add {name} to api.txt."
        if callable(member) or isinstance(member, property):
            assert member.__doc__, f"{name} has no docstring."


def test_import_paths_of_the_first_release_still_work():
    """Those that its manual named, and the class paths that a config could contain."""
    paths = {
        "launch": "main",
        "launch.report": "write_report",
        "errors": "UsageError UsageTypeError RankError SaveError NonFiniteError Mistake",
        "callbacks.base": "Callback",
        "callbacks.ema": "EMA",
        "callbacks.monitors": "KeepBest EarlyStopping",
        "callbacks.profiler": "Profiler",
        "loggers.base": "Logger",
        "loggers.tensorboard": "TensorBoardLogger",
        "loggers.mlflow": "MLflowLogger",
        "loggers.wandb": "WandbLogger",
        "parallel": "DDP",
        "parallel.ddp": "DDP",
        "recipes.gpt": "GPT Text PrintSample",
    }
    for module, names in paths.items():
        assert set(names.split()) <= vars(importlib.import_module(f"dtrainer.{module}")).keys()


@pytest.mark.slow
def test_import_paths_in_the_manual_and_the_example_configs_work():
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("launch/**/*.yaml")]
    paths = {path for file in files for path in re.findall(r"(?<![\w.-])dtrainer(?:\.[A-Za-z_]\w*)+", file.read_text())}
    assert len(paths) > 10
    for path in paths:
        assert pkgutil.resolve_name(path)


def test_each_argument_stays_readable_unchanged():
    given = {"run_dir": "somewhere", "validate_every": ["2 Epochs"], "max_time": "4 h", "callbacks": [dt.EMA()]}
    trainer = dt.Trainer(**given)
    for name, parameter in inspect.signature(dt.Trainer).parameters.items():
        assert getattr(trainer, name) is given.get(name, parameter.default)


def test_extras_are_imported_only_when_used():
    heavy = {
        "torchmetrics",
        "jsonargparse",
        "lightning",
        "tensorboard",
        "mlflow",
        "wandb",
        "matplotlib",
        "transformers",
    }
    loaded = subprocess.check_output([sys.executable, "-c", "import sys, dtrainer; print(*sys.modules)"], text=True)
    assert "dtrainer.trainer" in loaded.split() and not heavy & set(loaded.split())
