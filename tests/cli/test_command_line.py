"""The command line, called in this process."""

import contextlib
import json
import os
import shutil
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import yaml

from dtrainer.launch import main

PROJECT = """
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import dtrainer as dt


class Net(dt.Module):
    def __init__(self, scale: float = 1.0, lr: float = 0.1, note: str = ""):
        super().__init__()
        self.scale, self.lr, self.weight = scale, lr, nn.Parameter(torch.rand(()))

    def training_step(self, batch):
        return -self.weight * self.scale

    def validation_step(self, batch):
        self.log_dict({"val_loss": self.weight, "scale": self.scale, "data": batch.mean()})

    def test_step(self, batch):
        self.log("weight", self.weight)

    def predict_step(self, batch):
        lines = len(Path("out.jsonl").read_text().splitlines()) if Path("out.jsonl").exists() else 0
        return {"scaled": batch * self.scale, "nan": torch.tensor(torch.nan), "lines_so_far": lines}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class Numbers(dt.DataModule):
    def __init__(self, path: Path | None = None):
        self.values = torch.tensor([float(path.read_text())]) if path else torch.rand(1)

    def train_dataloader(self):
        return DataLoader(self.values.repeat(4))

    val_dataloader = test_dataloader = train_dataloader

    def predict_dataloader(self):
        return DataLoader(torch.arange(79.0), 2)


class Untyped(Net):
    def __init__(self, scale, lr=0.1):
        super().__init__(scale, lr)


class Picky(Net):
    def __init__(self):
        raise ValueError("not like that")


class Buggy(Net):
    def __init__(self):
        super().__init__()
        self.no_such_attribute


class FailsLater(Net):
    def training_step(self, batch):
        raise ValueError("a bug of the user's")
"""
OWN = ["--model", "project.Net", "--data", "project.Numbers"]
FIT = [*OWN, "--trainer.run_dir", "run", "--trainer.max_steps", "4"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("project.py").write_text(PROJECT)
    yield
    sys.modules.pop("project", None)


@pytest.fixture
def succeeds(capsys):
    def run(*arguments):
        status, captured = main(arguments), capsys.readouterr()
        assert status == 0, captured.err
        return captured.out

    return run


@pytest.fixture
def refuses(capsys):
    def run(*arguments, status=2):
        assert main(arguments) == status
        error = capsys.readouterr().err
        assert error.count("dtrainer: error:") == 1 and "Traceback" not in error
        return error

    return run


def first_draws(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.rand((), generator=generator).item() for _ in range(2)]


def test_a_run_is_evaluated_from_its_config_after_it_has_moved(succeeds, monkeypatch):
    Path("value.txt").write_text("7")
    keep_best = ["--trainer.callbacks+=KeepBest", "--trainer.callbacks.monitor", "val_loss"]
    succeeds(*FIT, *keep_best, "--model.scale", "3", "--data.path", "value.txt", "--trainer.validate_every", "1step")
    Path("elsewhere").mkdir()
    shutil.move("run", "moved")
    monkeypatch.chdir("elsewhere")

    start = first_draws(0)[0]
    best = json.loads(succeeds("validate", "--config", "../moved/config.yaml", "--checkpoint", "best"))
    assert best == pytest.approx({"val_loss": start + 0.3, "scale": 3, "data": 7})
    assert json.loads(succeeds("test", "--config", "../moved/config.yaml")) == pytest.approx({"weight": start + 1.2})
    untrained = json.loads(succeeds("test", "--config", "../moved/config.yaml", "--checkpoint", "none"))
    assert untrained == pytest.approx({"weight": start})
    assert not list(Path().iterdir())


def test_the_saved_config_has_the_chosen_folder_the_seed_and_each_null(succeeds):
    succeeds(*OWN, "--trainer.max_steps", "1", "--trainer.validate_every", "null", "--model.note", "1e-3")
    (run_dir,) = Path("runs").iterdir()
    shutil.copy(run_dir / "config.yaml", "copy.yaml")
    settings = yaml.safe_load(succeeds("--config", "copy.yaml", "--print_config"))
    assert settings == yaml.safe_load(Path("copy.yaml").read_text())
    assert [settings["trainer"][key] for key in ("run_dir", "seed", "validate_every")] == [str(run_dir), 0, None]
    assert settings["model"]["init_args"]["note"] == "1e-3"
    flat = json.loads((run_dir / "launches.jsonl").read_text())["config"]
    assert (flat["model"], flat["model.lr"], flat["data"]) == ("project.Net", 0.1, "project.Numbers")


def test_classes_are_built_with_the_seed_of_the_run_even_if_a_resume_leaves_it_out(succeeds):
    succeeds(*FIT, "--trainer.seed", "5")
    succeeds(*FIT, "--trainer.max_steps", "8")
    rows = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    weight, data = first_draws(5)
    seen = [value for row in rows if row["phase"] == "val" for value in (row["val_loss"], row["data"])]
    assert seen == pytest.approx([weight + 0.4, data, weight + 0.8, data])
    assert yaml.safe_load(Path("run/config.yaml").read_text())["trainer"]["seed"] == 5


def test_a_refused_launch_leaves_the_saved_config_alone(succeeds, refuses):
    succeeds(*FIT)
    before = Path("run/config.yaml").read_text()
    refuses(*FIT, "--model.scale", "2", "--trainer.resume", "never")
    assert Path("run/config.yaml").read_text() == before


def test_predict_writes_strict_json_as_it_goes(succeeds):
    succeeds("predict", *OWN, "--model.scale", "2", "--output", "out.jsonl")
    lines = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert [line["batch_idx"] for line in lines] == list(range(40))
    assert [value for line in lines for value in line["output"]["scaled"]] == list(range(0, 158, 2))
    assert lines[0]["output"]["nan"] is None
    assert lines[-1]["output"]["lines_so_far"] > 0


def test_predict_replaces_only_its_own_output(succeeds, refuses):
    Path("data.jsonl").write_text('{"text": "labelled by hand"}\n')
    assert "did not write it" in refuses("predict", *OWN, "--output", "data.jsonl")
    assert Path("data.jsonl").read_text() == '{"text": "labelled by hand"}\n'

    Path("empty.jsonl").touch()
    for scale in (2, 3):
        succeeds("predict", *OWN, "--model.scale", str(scale), "--output", "empty.jsonl")
        lines = Path("empty.jsonl").read_text().splitlines()
        assert len(lines) == 40 and json.loads(lines[0])["output"]["scaled"] == [0, scale]
    succeeds("predict", *OWN, "--output", "/dev/null")


@pytest.mark.parametrize(
    "arguments",
    ["--config", "--data.path", "predict --output", "inspect", "export run -o", "report", "doctor"],
)
def test_a_url_is_not_taken_for_a_path(refuses, arguments):
    assert "is a URL" in refuses(*arguments.split(), "gs://bucket/a.safetensors")
    assert not Path("s3:").exists()


def test_a_dry_run_writes_nothing(succeeds):
    assert "settings are valid" in succeeds(*FIT, "--dry_run")
    assert not Path("run").exists()


def test_flags_and_yaml_set_loggers_callbacks_and_ddp_alike(succeeds):
    Path("run.yaml").write_text("""
        trainer:
          parallel: {find_unused_parameters: true}
          loggers: [TensorBoardLogger]
          callbacks:
            - class_path: dtrainer.EarlyStopping
              init_args: {monitor: val_loss, patience: 1}
    """)
    flags = """--trainer.parallel.find_unused_parameters true --trainer.loggers+=dtrainer.loggers.TensorBoardLogger
        --trainer.callbacks+=EarlyStopping --trainer.callbacks.monitor val_loss --trainer.callbacks.patience 1"""
    printed = succeeds(*FIT, "--config", "run.yaml", "--print_config")
    assert printed == succeeds(*FIT, *flags.split(), "--print_config")
    assert yaml.safe_load(printed)["trainer"]["parallel"]["init_args"]["find_unused_parameters"] is True

    succeeds(*FIT, "--config", "run.yaml", "--trainer.max_steps", "100")
    assert torch.load("run/checkpoints/last.pt")["step"] == 8
    assert list(Path("run/tensorboard").glob("events.*"))


@pytest.mark.filterwarnings("error")
def test_the_recipes_defaults_reach_no_other_class(succeeds):
    settings = yaml.safe_load(succeeds(*OWN, "--print_config"))
    assert settings["model"]["init_args"]["lr"] == 0.1
    assert (settings["trainer"]["gradient_clip_norm"], settings["trainer"]["callbacks"]) == (None, [])


def test_help_lists_the_commands_and_the_options_of_the_chosen_classes(succeeds):
    text = succeeds("--help")
    assert "doctor" in text and "export" in text and len(text.splitlines()) <= 24
    text = succeeds("fit", "--help")
    for word in ("--model.layers", "--data.path", "--trainer.max_steps", "--print_config"):
        assert word in text
    text = succeeds("predict", "--model", "project.Untyped", "--help")
    assert "--model.scale" in text and "--output" in text and "--data.path" not in text


def test_a_lightning_module_is_adapted_and_brings_its_own_data(succeeds):
    pytest.importorskip("lightning")
    source = """
        import lightning, torch

        class Data(lightning.LightningDataModule):
            def __init__(self, size=1):
                super().__init__()
                self.size = size

            def train_dataloader(self):
                return torch.utils.data.DataLoader(torch.ones(self.size, 1))

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = torch.nn.Linear(1, 1)

            def training_step(self, batch, batch_idx):
                return self.net(batch).mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

            def train_dataloader(self):
                return torch.utils.data.DataLoader(torch.ones(3, 1))
    """
    Path("project.py").write_text(textwrap.dedent(source))
    fit = ["--model", "project.Model", "--trainer.max_epochs", "1"]
    succeeds(*fit, "--trainer.run_dir", "own")
    succeeds(*fit, "--trainer.run_dir", "given", "--data", "project.Data", "--data.size", "5")
    assert [torch.load(f"{run}/checkpoints/last.pt")["step"] for run in ("own", "given")] == [3, 5]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("train", "'train' is not a command"),
        ("--trainer.max_step 3", "Did you mean --trainer.max_steps?"),
        ("--model.llr 3", "Did you mean lr?"),
        ("--model.lr fast", "lr: Expected a number. Got: fast."),
        ("--trainer.max_steps many", "trainer.max_steps: Expected a whole number. Got: many."),
        ("--trainer.log_every 5 steps", "in quotes"),
        ("--trainer.log_every 5parsecs", "log_every is '5parsecs'"),
        ("--model nowhere.Net", "No module named 'nowhere'"),
        ("--model torch.nn.Identity", "subclass of Module"),
        ("--model project.Net --trainer.max_steps 1", "--data"),
        ("--model project.Net --data project.Numbers", "--trainer.max_steps"),
        ("--model project.Untyped", "--model.scale"),
        ("--model project.Picky", "Cannot build the model: not like that"),
        ("--data.path missing.txt", "missing.txt: No such file"),
        ("--config missing.yaml", "missing.yaml"),
        ("validate --checkpoint best", "--config RUN_DIR/config.yaml"),
        ("validate --trainer.run_dir typo", "has no checkpoint"),
    ],
)
def test_a_mistake_is_named_without_a_traceback(refuses, arguments, expected):
    assert expected in refuses(*arguments.split())


def test_a_non_finite_loss_is_named_without_a_traceback(refuses):
    assert "step 1" in refuses(*FIT, "--model.scale", ".inf", status=1)


def test_a_bug_in_the_users_code_is_raised():
    with pytest.raises(AttributeError, match="no_such_attribute"):
        main([*FIT, "--model", "project.Buggy"])
    with pytest.raises(ValueError, match="a bug of the user's"):
        main([*FIT, "--model", "project.FailsLater"])
    Path("broken.py").write_text("int('a')")
    with pytest.raises(ImportError) as caught:
        main(["--model", "broken.Net"])
    assert isinstance(caught.value.__cause__, ValueError)


def test_a_config_as_windows_saves_it_and_people_type_it(succeeds):
    text = """\ufeff# Expérience
model:
  class_path: project.Net
  init_args: {lr: 1e-3, note: café}
data: project.Numbers
trainer:
  run_dir: été
  max_steps: 1
  log_every: 500steps
  validate_every: 2 Epochs
"""
    Path("run.yaml").write_bytes(text.replace("\n", "\r\n").encode())
    succeeds("--config", "run.yaml")
    flat = json.loads(Path("été/launches.jsonl").read_text())["config"]
    keys = ("model.lr", "model.note", "trainer.log_every", "trainer.validate_every")
    assert [flat[key] for key in keys] == [0.001, "café", "500 steps", "2 epochs"]


@pytest.mark.parametrize("text", ["", "# nothing\n", "model:\ntrainer:\n  # max_steps: 3\n"])
def test_an_empty_config_changes_nothing_and_does_not_choose_the_built_in_model(succeeds, refuses, text):
    Path("run.yaml").write_text(text)
    assert "max_steps: 4" in succeeds(*FIT, "--config", "run.yaml", "--print_config")
    assert "run.yaml is empty" in refuses("--config", "run.yaml", "--dry_run")


@pytest.mark.parametrize("name", ["Net", "Untyped"])
def test_an_argument_without_a_value_is_refused(refuses, name):
    Path("run.yaml").write_text(f"model:\n  class_path: project.{name}\n  init_args:\n    scale: 1\n    lr:")
    assert "model.lr has no value" in refuses(*FIT[2:], "--config", "run.yaml")


def test_null_is_accepted_and_so_is_a_blank_for_an_optional_argument(succeeds):
    model = "{class_path: project.Untyped, init_args: {scale: 1, lr: null}}"
    Path("run.yaml").write_text(f"model: {model}\ndata:\n  init_args:\n    path:\ntrainer:\n  max_epochs:")
    succeeds(*FIT[2:], "--config", "run.yaml", "--dry_run")


@pytest.mark.parametrize(
    "setting", ["trainer.run_dir: $SCRATCH/runs", "trainer.run_dir: a/${SCRATCH}", "data.init_args.path: $SCRATCH/a"]
)
def test_a_variable_in_a_path_is_refused(refuses, setting):
    Path("run.yaml").write_text(setting)
    assert "has the variable $" in refuses(*FIT, "--config", "run.yaml")
    assert not list(Path().rglob("*SCRATCH*"))


def test_an_existing_run_folder_may_have_a_dollar_in_its_name(succeeds):
    Path("$a/run").mkdir(parents=True)
    succeeds(*FIT, "--trainer.run_dir", "$a/run")
    succeeds("predict", "--config", "$a/run/config.yaml")


@pytest.mark.parametrize("arguments", [["--help"], ["--print_config"], ["inspect", "--help"]])
def test_the_reader_of_the_output_may_have_gone(monkeypatch, arguments):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:  # Closing it flushes, as Python does at its exit.
        patch.setattr(sys, "stdout", pipe)
        with contextlib.suppress(SystemExit):
            assert main(arguments) == 0


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
BAD_CONFIGS = {
    "key": (b"trainer:\n  max_step: 3", "Did you mean trainer.max_steps?"),
    "type": (b"trainer:\n  max_steps: [3]", "run.yaml: trainer.max_steps: Expected a whole number"),
    "unit": (b"trainer:\n  log_every: 3", "with its unit"),
    "section": (b"trainer: 3", "trainer contains no settings"),
    "list": (b"- 3", "contains no settings"),
    "tab": (b"trainer:\n\tmax_steps: 3", "Indent with spaces"),
    "no-break space": ("trainer:\n  seed:\xa01\n  max_steps: 3".encode(), "no-break spaces"),
    "twice": (b"trainer: {max_steps: 3}\ntrainer: {seed: 1}", "line 2: the key trainer is given twice"),
    "octal": (b"trainer: {max_steps: 0100}", "0100 in base 8"),
    "latin-1": (b"#\n# caf\xe9", "line 2, is not UTF-8"),
    "tag": (b"model: !!python/object/apply:os.mkdir [made]", "is not allowed"),
    "include": (b"config: run.yaml", "cannot include"),
    "size": (b"#" * (2**20 + 1), "larger than 1 MiB"),
    "depth": (b"model: " + b"[" * 100_000, "deeper than 32"),
    "aliases": (ALIAS_BOMB.encode(), "over 20,000 values"),
    "cycle": (b"model: &a [*a]", "over 20,000 values"),
}


@pytest.mark.parametrize(("content", "expected"), BAD_CONFIGS.values(), ids=BAD_CONFIGS)
def test_a_bad_config_is_refused(refuses, content, expected):
    Path("run.yaml").write_bytes(content)
    assert expected in refuses("--config", "run.yaml")
    assert not Path("made").exists()
