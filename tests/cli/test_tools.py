import contextlib
import io
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import dtrainer as dt
from dtrainer import devices
from dtrainer.launch import main


class Tied(dt.Module):
    """Each step adds 1 to the weight and so makes the score worse."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)
        self.second.weight = nn.init.zeros_(self.first.weight)
        self.register_buffer("transposed", torch.arange(6).view(2, 3).T)

    def training_step(self, batch):
        return -self.first.weight.sum()

    def validation_step(self, batch):
        self.log("val_loss", self.first.weight.mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


def fit(run_dir, *callbacks):
    trainer = dt.Trainer(run_dir, max_epochs=2, callbacks=callbacks, progress=False)
    trainer.fit(Tied(), [torch.ones(1)], [torch.ones(1)])


@pytest.fixture(autouse=True)
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit("run", dt.KeepBest("val_loss"), dt.EMA(0.5))


@pytest.mark.parametrize(
    ("arguments", "output", "weight"),
    [
        ("run", "run/model.safetensors", 0.5),
        ("run --checkpoint last --no-ema -o new/last.safetensors", "new/last.safetensors", 2),
        ("run/checkpoints/last.pt --ema", "run/checkpoints/last.safetensors", 1.25),
    ],
)
def test_an_export_loads_strictly_with_both_names_of_a_tied_weight(capsys, arguments, output, weight):
    assert main(["export", *arguments.split()]) == 0
    assert capsys.readouterr().out == f"{output}\n"
    tensors = load_file(output)
    Tied().load_state_dict(tensors)
    assert tensors["first.weight"].tolist() == tensors["second.weight"].tolist() == [[weight] * 2] * 2
    assert tensors["transposed"].tolist() == [[0, 3], [1, 4], [2, 5]]


def test_a_run_with_no_best_exports_its_last_and_has_no_averages(capsys):
    fit("plain")
    assert main(["export", "plain"]) == 0
    with safe_open("plain/model.safetensors", "pt") as file:
        assert file.metadata()["step"] == "2"
    assert main(["export", "plain", "--ema"]) == 2
    assert "has no averages" in capsys.readouterr().err


def test_an_export_replaces_only_an_earlier_export(capsys):
    assert main(["export", "run"]) == main(["export", "run", "--checkpoint", "last"]) == 0
    assert load_file("run/model.safetensors")["first.weight"][0, 0] == 1.25

    save_file({"weight": torch.ones(1)}, "pretrained.safetensors", {"format": "pt"})
    save_file({"weight": torch.ones(1)}, "bare.safetensors")
    Path("text.safetensors").write_text("not even weights")
    for path in Path().glob("*.safetensors"):
        before = path.read_bytes()
        assert main(["export", "run", "-o", str(path)]) == 2
        assert "did not write it" in capsys.readouterr().err and path.read_bytes() == before


def test_inspect_describes_a_checkpoint(capsys):
    assert main(["inspect", "run", "--tensors"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    for expected in ("Step 2 of 2, finished", "10 values in 3 tensors, 1 tied", "val_loss 1.25", "int64 [3, 2]"):
        assert expected in text
    assert main(["inspect", "run/checkpoints/best.pt"]) == 0
    assert re.search(r"Step +1 of 2\n", capsys.readouterr().out)


def test_report_writes_into_the_first_folder(capsys):
    fit("other")
    assert main(["report", "other", "run"]) == 0
    assert capsys.readouterr().out == "other/report.html\n"
    assert "val_loss" in Path("other/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("inspect", "required"),
        ("inspect missing.pt", "Cannot open the checkpoint missing.pt"),
        ("inspect .", "has no checkpoint"),
        ("inspect cut.pt", "damaged"),
        ("inspect foreign.pt", "not a dtrainer checkpoint"),
        ("export run -o run/checkpoints/last.pt", "ends in .safetensors"),
        ("export run -o cut.pt/model.safetensors", "Cannot write"),
        ("report missing", "missing"),
        ("doctor --timeout 5", "with its unit"),
    ],
)
def test_a_mistake_is_named(capsys, arguments, expected):
    Path("cut.pt").write_bytes(Path("run/checkpoints/last.pt").read_bytes()[:-100])
    torch.save({"weight": torch.ones(1)}, "foreign.pt")
    assert main(arguments.split()) == 2
    assert expected in capsys.readouterr().err


def test_doctor_warns_of_little_shared_memory_and_disk(capsys, monkeypatch):
    usage = shutil.disk_usage(".")._replace(total=2**26, free=2**26)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert main(["doctor", "runs/not/yet"]) == 0
    text = capsys.readouterr().out
    assert f"torch {torch.__version__}" in text and "--shm-size" in text and "a checkpoint may not fit" in text


@pytest.mark.filterwarnings("error")
def test_doctor_says_once_why_a_gpu_cannot_be_used(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(devices, "why_gpu_is_unusable", lambda: "The driver is too old.")
    assert main(["doctor"]) == 0
    assert "Warning (rank 0): The driver is too old." in capsys.readouterr().out


def test_doctor_tries_the_links_and_names_a_rank_with_other_versions(two_ranks, tmp_path):
    def examine():
        import os
        import platform
        from unittest import mock

        version = "3.0" if os.environ["RANK"] == "1" else platform.python_version()
        with mock.patch("platform.python_version", lambda: version), contextlib.redirect_stdout(io.StringIO()) as out:
            assert main(["doctor", str(tmp_path), "--device", "cpu"]) == 0
        return out.getvalue()

    text, silence = two_ranks.run(examine)
    assert "all 2 ranks reach each other" in text and float(re.search(r"(\S+) GB/s", text)[1]) > 0
    assert "Warning (rank 1): The versions differ" in text and not silence
