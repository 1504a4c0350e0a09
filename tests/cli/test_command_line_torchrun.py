"""The command line in real launches."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from rank_pool import free_port

pytestmark = pytest.mark.slow

PROJECT = """
import os

import torch

import dtrainer as dt

RANK = os.environ.get("RANK")


class Data(dt.DataModule):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(8, 1))


class PickyOnRank1(dt.Module):
    def __init__(self):
        super().__init__()
        if RANK == "1":
            raise ValueError("no such shard here")


class Buggy(dt.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return self.net(batch).mean() * (1 / (RANK != "1"))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
"""
OWN = ["--data", "project.Data", "--trainer.max_steps", "2", "--trainer.device", "cpu"]


@pytest.fixture
def launch(tmp_path):
    (tmp_path / "project.py").write_text(PROJECT)

    def run(*command):
        with subprocess.Popen(command, cwd=tmp_path, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
            try:
                output = job.communicate(timeout=240)
            finally:
                job.terminate()
        return subprocess.CompletedProcess(command, job.returncode, *output)

    return run


@pytest.fixture
def torchrun(launch):
    rendezvous = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *rendezvous]
    return lambda *arguments: launch(*command, "-m", "dtrainer.launch", *arguments)


@pytest.fixture
def script(tmp_path):
    """scripts/run in a checkout that is set up already, with this interpreter."""
    root = tmp_path / "a checkout"
    for path, body in {"scripts/setup": "", ".venv/bin/python": f'exec "{sys.executable}" "$@"'}.items():
        (root / path).parent.mkdir(parents=True)
        (root / path).write_text(f"#!/bin/sh\n{body}\n")
        (root / path).chmod(0o755)
    return shutil.copy(Path(__file__).parents[2] / "scripts/run", root / "scripts")


def test_a_mistake_of_all_ranks_is_printed_once(torchrun):
    job = torchrun("--trainer.max_step", "3")
    assert job.returncode and job.stderr.count("Did you mean --trainer.max_steps?") == 1
    assert "UsageError" not in job.stderr


def test_a_mistake_of_rank_1_alone_is_printed(torchrun):
    job = torchrun(*OWN, "--model", "project.PickyOnRank1")
    assert job.returncode and job.stderr.count("no such shard here") == 1
    assert "[rank 1] dtrainer: error: Cannot build the model: no such shard here" in job.stderr


def test_a_bug_reaches_torchruns_summary_with_its_traceback(torchrun):
    job = torchrun(*OWN, "--model", "project.Buggy")
    summary = job.stderr.partition("ChildFailedError")[2]
    assert job.returncode and "in training_step" in summary and "ZeroDivisionError" in summary


@pytest.mark.parametrize("arguments", [["--help"], ["--print_config"], ["export", "--help"]], ids=" ".join)
def test_only_rank_0_prints_help_and_config(two_ranks, arguments):
    def printed():
        import contextlib
        import io

        from dtrainer.launch import main

        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
            main(arguments)
        return bool(out.getvalue())

    assert two_ranks.run(printed) == [True, False]


def test_the_script_trains_on_several_ranks_with_the_callers_paths(launch, script, tmp_path):
    job = launch(script, "--data.path", "project.py", "--model.context", "8", "--trainer.max_steps", "2")
    assert job.returncode == 0, job.stderr
    (run_dir,) = (tmp_path / "runs").iterdir()
    assert json.loads((run_dir / "launches.jsonl").read_text())["world_size"] == (torch.cuda.device_count() or 2)
    assert job.stdout.startswith("The ") and job.stderr.count("built-in recipe") == 1


def test_the_script_finds_a_mistake_before_torchrun_starts(launch, script):
    job = launch(script, "--data.path", "missing.txt")
    assert job.returncode == 2
    assert len(job.stderr.splitlines()) == 1 and "missing.txt" in job.stderr


def test_the_installed_command_imports_from_the_working_directory_and_leaves_lightning_alone(launch, tmp_path):
    with (tmp_path / "project.py").open("a") as file:
        file.write("import atexit, sys; atexit.register(lambda: print('lightning' in sys.modules))")
    job = launch(os.path.join(os.path.dirname(sys.executable), "dtrainer"), *OWN, "--model", "project.Buggy")
    assert (job.returncode, job.stdout) == (0, "False\n"), job.stderr
