"""Choosing FSDP or DDP, and `defer_init`, on the command line."""

import json
import sys
from pathlib import Path

import pytest
import yaml

from dtrainer.launch import main

PROJECT = """
import json
from pathlib import Path

import torch
from torch import nn

import dtrainer as dt
from dtrainer.deferred import is_deferred


class Block(nn.Linear):
    pass


class Net(dt.Module):
    def __init__(self):
        super().__init__()
        self.block = Block(128, 128)
        self.was_deferred = is_deferred(self.block.weight)

    def training_step(self, batch):
        parallel = self.trainer.parallel
        seen = {"deferred": self.was_deferred, "class": type(parallel).__name__, **vars(parallel)}
        Path(__file__).with_name(f"seen-{self.trainer.world.rank}.json").write_text(json.dumps(seen))
        return self.block(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


class Fails(Net):
    def __init__(self):
        raise RuntimeError("in the constructor")


class Rows(dt.DataModule):
    def train_dataloader(self):
        return [torch.ones(1, 128)] * 4
"""
FIT = ["--model", "project.Net", "--data", "project.Rows", "--trainer.run_dir", "run", "--trainer.max_steps", "1"]
FSDP = ["--trainer.parallel", "FSDP", "--trainer.parallel.wrap", "[Block]", "--trainer.parallel.replicas", "2"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("project.py").write_text(PROJECT)
    yield
    sys.modules.pop("project", None)


def fit(*arguments):
    assert main(arguments) == 0
    seen = json.loads(Path("seen-0.json").read_text())
    Path("seen-0.json").unlink()
    return seen


def test_fsdp_from_flags_from_the_printed_config_and_from_the_run_folder(capsys):
    flags = [*FIT, *FSDP, "--trainer.parallel.activation_checkpointing", "true", "--defer_init", "true"]
    assert main([*flags, "--print_config"]) == 0
    Path("printed.yaml").write_text(capsys.readouterr().out)
    seen = fit(*flags)
    expected = {"class": "FSDP", "wrap": ["Block"], "replicas": 2, "activation_checkpointing": True, "deferred": True}
    assert seen.items() >= expected.items()
    assert fit("--config", "printed.yaml", "--trainer.run_dir", "other") == seen
    assert fit("--config", "run/config.yaml", "--trainer.max_steps", "2") == seen


def test_fsdp_from_a_short_config():
    options = {"wrap": ["Block"], "activation_checkpointing": ["Block"]}
    config = {"trainer": {"parallel": {"class_path": "dtrainer.FSDP", "init_args": options}}}
    Path("short.yaml").write_text(yaml.safe_dump(config))
    seen = fit(*FIT, "--config", "short.yaml", "--trainer.parallel.reshard_after_forward", "false")
    assert seen.items() >= {**options, "class": "FSDP", "reshard_after_forward": False, "deferred": False}.items()


def test_a_flag_switches_a_run_from_ddp_to_fsdp():
    assert fit(*FIT, "--trainer.parallel.find_unused_parameters", "true")["class"] == "DDP"
    assert fit("--config", "run/config.yaml", "--trainer.max_steps", "2", *FSDP)["class"] == "FSDP"


def test_ddp_is_the_default():
    seen = fit(*FIT, "--trainer.parallel.activation_checkpointing", "[Block]")
    assert seen.items() >= {"class": "DDP", "activation_checkpointing": ["Block"], "deferred": False}.items()
    assert "defer_init" not in Path("run/config.yaml").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--trainer.parallel.replicas", "2"], "Option 'replicas' is not accepted"),
        (["--trainer.parallel", "dtrainer.EMA"], "dtrainer.EMA"),
        ([*FSDP, "--trainer.parallel.replicas", "0"], "Cannot build the trainer: replicas is 0"),
        ([*FSDP, "--trainer.parallel.wrapp", "[Block]"], "Did you mean wrap?"),
        ([*FSDP, "--trainer.parallel.replicas", "two"], "Expected a whole number. Got: two"),
    ],
)
def test_mistakes(capsys, arguments, message):
    assert main([*FIT, *arguments]) == 2
    error = capsys.readouterr().err
    assert message in error and "subclass of DDP" not in error and "subclass of FSDP" not in error


@pytest.mark.parametrize(("name", "option"), [([], "find_unused_parameters"), (["FSDP"], "replicas")])
def test_help(capsys, name, option):
    with pytest.raises(SystemExit):
        main(["--trainer.parallel.help", *name])
    assert f"--trainer.parallel.{option}" in capsys.readouterr().out


def test_an_error_under_defer_init_names_the_flag(capsys):
    with pytest.raises(RuntimeError, match="in the constructor"):
        main([*FIT, "--model", "project.Fails", "--defer_init", "true"])
    assert "--defer_init false" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected"), [(FSDP, True), ([*FSDP, "--defer_init", "false"], False), ([], False)]
)
def test_with_a_process_group_only_fsdp_defers(two_ranks, tmp_path, arguments, expected):
    def run():
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(tmp_path)
            patch.setattr(sys, "path", list(sys.path))
            try:
                return main([*FIT, *arguments])
            finally:
                sys.modules.pop("project", None)

    assert two_ranks.run(run) == [0, 0]
    assert [json.loads(Path(f"seen-{rank}.json").read_text())["deferred"] for rank in (0, 1)] == [expected] * 2
