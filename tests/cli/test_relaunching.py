"""What the command line says and keeps when it is started again in a run folder."""

import sys
from pathlib import Path

import pytest
import torch
from toys import contents

from dtrainer.calls import folder_record
from dtrainer.launch import main

PROJECT = """
from pathlib import Path

import torch

import dtrainer as dt


class Net(dt.Module):
    def __init__(self, scale: float = 1.0, lr: float = 0.1):
        super().__init__()
        self.scale, self.lr, self.weight = scale, lr, torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        return self.weight * self.scale

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class Ones(dt.DataModule):
    def __init__(self, path: Path = Path("a.txt")):
        pass

    def train_dataloader(self):
        return [torch.ones(1)] * 9
"""
CHANGED = ["--model.scale", "2", "--data.path", "b.txt"]


@pytest.fixture
def fit(tmp_path, monkeypatch, capfd):
    """Launches the run, which has finished at step 2, with more arguments. Returns what was printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("relaunched.py").write_text(PROJECT)

    def fit(*arguments, max_steps=4, status=0):
        monkeypatch.setattr(folder_record, "_models_finished_here", {})  # As in a new process.
        classes = ["--model", "relaunched.Net", "--data", "relaunched.Ones"]
        assert main([*classes, "--trainer.run_dir", "run", *arguments, "--trainer.max_steps", str(max_steps)]) == status
        return capfd.readouterr().err

    fit(max_steps=2)
    yield fit
    del sys.modules["relaunched"]


@pytest.mark.parametrize("recorded_in", ["the checkpoint", "launches.jsonl"])
def test_changed_model_and_data_arguments_are_printed(fit, recorded_in):
    if recorded_in == "the checkpoint":
        Path("run/launches.jsonl").unlink()
    else:
        saved = torch.load(path := "run/checkpoints/step-00000002.pt")
        saved["settings"] = dict(
            item for item in saved["settings"].items() if not item[0].startswith(("model", "data"))
        )
        torch.save(saved, path)
    said = fit(*CHANGED)
    assert "--model.scale changed from 1.0 to 2.0. Using the new value." in said
    assert '--data.path changed from "a.txt" to "b.txt". Using the new value.' in said
    assert "--model" not in fit(*CHANGED, max_steps=6)


def test_a_new_argument_is_printed_only_if_it_is_set_and_a_changed_default_is_called_one(fit):
    project = PROJECT.replace("scale: float = 1.0", "width: int = 3, depth: int = 2, scale: float = 0.5")
    Path("relaunched.py").write_text(project)
    del sys.modules["relaunched"]
    assert [line for line in fit("--model.depth", "4").splitlines() if "--model" in line] == [
        "The default of --model.scale changed from 1.0 to 0.5. Using the new value.",
        "--model.depth changed from nothing to 4. Using the new value.",
    ]


def test_the_folders_own_config_changes_nothing(fit):
    assert "--data" not in fit("--config", "run/config.yaml")
    assert "--data" not in fit(max_steps=6)
    assert not Path("run/config.old.yaml").exists()


def test_a_finished_run_refuses_what_has_changed(fit):
    assert "other settings" not in fit(max_steps=2)
    said = fit(*CHANGED, "--model.lr", "0.5", "--trainer.gradient_clip_norm", "1", max_steps=2, status=2)
    assert "nothing would be trained" in said and "Using the new value" not in said
    for change in (
        "--model.scale changed from 1.0 to 2.0.",
        "'s lr changed from 0.1 to 0.5.",
        "norm changed from None",
    ):
        assert change in said


def test_a_config_that_the_user_has_edited_is_kept(fit):
    edited = Path("run/config.yaml").read_text() + "# My note\n"
    Path("run/config.yaml").write_text(edited)
    assert "Renamed run/config.yaml to config.old.yaml" in fit("--config", "run/config.yaml")
    assert Path("run/config.old.yaml").read_text() == edited


def test_a_restart_records_auto_and_a_trial_changes_nothing(fit):
    assert "Moved the earlier run to run/earlier/1" in fit("--trainer.resume", "restart", "--trainer.seed", "3")
    config = Path("run/config.yaml").read_text()
    assert (
        "resume: auto" in config
        and "seed: 3" in config
        and "max_steps: 2" in Path("run/earlier/1/config.yaml").read_text()
    )
    before = contents("run")
    for count, steps in (("true", "1 step "), ("3", "3 steps")):
        assert steps in fit("--trainer.fast_dev_run", count, max_steps="null")
    assert contents("run") == before
