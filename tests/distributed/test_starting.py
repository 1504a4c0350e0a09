"""Jobs that start their own ranks, and jobs whose ranks are the tasks of srun."""

import os
import signal
import subprocess
import sys
from unittest import mock

import pytest
import torch
from jobs import after, hold, outcome, train
from rank_pool import QUIET_ENVIRONMENT, free_port

import dtrainer as dt
from dtrainer.distributed import own_ranks, slurm


def test_plain_python_starts_the_ranks_and_a_signal_saves(jobs):
    stop_launcher = after(5, lambda: os.kill(os.getppid(), signal.SIGTERM), on=0)
    job = jobs.python(lambda: train(stop_launcher, hold(5), devices=2)).wait()
    assert job.statuses == [143] and "Stopped by SIGTERM, and saved step" in job.output
    assert "Traceback" not in job.output
    jobs.leave_no_process()
    jobs.fork(train).succeeds()
    assert outcome(jobs.run_dir) == jobs.uninterrupted()


PROJECT = """
import lightning as L, torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringDataModule, BoringModel
from dtrainer.lightning import Trainer

cli = LightningCLI(BoringModel, BoringDataModule, trainer_class=Trainer, seed_everything_default=0)
torch.save((cli.trainer.global_step, cli.model.state_dict()), f"{cli.trainer.global_rank}.pt")
"""


def test_a_lightning_cli_project_runs_on_two_devices(jobs):
    (jobs.folder / "main.py").write_text(PROJECT)
    (jobs.folder / "run.yaml").write_text("trainer: {devices: 2, accelerator: cpu, max_epochs: 1}")
    command = [sys.executable, "main.py", "fit", "--config", "run.yaml", "--trainer.callbacks+=LearningRateMonitor"]
    options = {"env": os.environ | QUIET_ENVIRONMENT, "capture_output": True, "text": True, "start_new_session": True}
    done = subprocess.run(command, cwd=jobs.folder, timeout=240, **options)
    assert done.returncode == 0, done.stderr
    first, second = (torch.load(jobs.folder / f"{rank}.pt") for rank in range(2))
    assert first[0] == 32  # Half of the 64 batches.
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert [path.parent.name for path in jobs.folder.glob("lightning_logs/*/config.yaml")] == ["version_0"]


MOVES_AWAY = """
import os, sys
os.chdir("work")
sys.path.insert(0, "/")
import dtrainer as dt

dt.Trainer(device="cpu", devices=2)
open(os.environ["RANK"], "w").close()
"""


@pytest.mark.slow
def test_a_module_may_change_its_directory_before_it_imports_dtrainer(jobs):
    (jobs.folder / "work").mkdir()
    (jobs.folder / "project.py").write_text(MOVES_AWAY)
    options = {"env": os.environ | QUIET_ENVIRONMENT, "capture_output": True, "text": True, "start_new_session": True}
    done = subprocess.run([sys.executable, "-m", "project"], cwd=jobs.folder, timeout=240, **options)
    assert done.returncode == 0, done.stderr
    assert sorted(os.listdir(jobs.folder / "work")) == ["0", "1"]


def test_tasks_of_srun_train_as_one_job(jobs):
    shared = {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "MASTER_PORT": str(free_port())}

    def task(index):
        def run():
            os.environ.update(shared, SLURM_PROCID=str(index), SLURM_LOCALID=str(index))
            train()

        return jobs.fork(run, size=None)

    for job in [task(0), task(1)]:
        job.succeeds()
    assert outcome(jobs.run_dir) == jobs.uninterrupted()


def variables_after(**given):
    with mock.patch.dict(os.environ, {f"SLURM_{name}": str(value) for name, value in given.items()}):
        before = dict(os.environ)
        slurm.set_rank_variables()
        return {name: value for name, value in os.environ.items() if name not in before}


def test_a_task_on_another_machine_finds_the_first():
    step = {"STEP_NUM_TASKS": 7, "STEP_TASKS_PER_NODE": "2(x3),1", "STEP_NODELIST": "rack[2-3]-gpu[07-08],login"}
    assert variables_after(NTASKS=7, PROCID=6, NODEID=3, LOCALID=0, JOB_ID=1, STEP_ID=2, **step) == {
        "MASTER_ADDR": "rack2-gpu07",
        "MASTER_PORT": "10103",
        "RANK": "6",
        "WORLD_SIZE": "7",
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "GROUP_RANK": "3",
    }


RUN_ONCE = {
    "batch script": {"NTASKS": 2, "PROCID": 0},
    "salloc": {"NTASKS": 2},
    "srun -n 1": {"NTASKS": 2, "PROCID": 0, "STEP_NUM_TASKS": 1},
    "srun --pty": {"NTASKS": 2, "PROCID": 0, "STEP_NUM_TASKS": 2, "PTY_PORT": 1},
    "separate runs": {"NTASKS": 1, "PROCID": 1, "STEP_NUM_TASKS": 2},
}


@pytest.mark.parametrize("variables", RUN_ONCE.values(), ids=RUN_ONCE)
def test_a_script_that_runs_once_trains_alone(variables):
    assert variables_after(**variables) == {}


def test_ranks_that_exist_are_used_or_the_difference_is_named(two_ranks, tmp_path):
    def sizes():
        with mock.patch.dict(os.environ, SLURM_NTASKS="2", SLURM_PROCID="1"):
            for devices, message in [(1, "but the job has 2 ranks on this"), (4, "devices is 4, but the job has 2")]:
                with pytest.raises(ValueError, match=message):
                    dt.Trainer(tmp_path, device="cpu", devices=devices)
            return [dt.Trainer(tmp_path, device="cpu", devices=each).world.size for each in (None, "auto", 2)]

    assert two_ranks.run(sizes) == [[2, 2, 2]] * 2


@pytest.fixture
def four_gpus(monkeypatch):
    """Returns the list of the starts, which are only recorded."""
    starts = []
    monkeypatch.setattr("dtrainer.devices.has_gpu", lambda: True)
    monkeypatch.setattr("dtrainer.devices.count_gpus", lambda: 4)
    monkeypatch.setattr(own_ranks, "_become_torchrun", lambda *counts: starts.append(counts))
    monkeypatch.setattr(own_ranks, "_obstacle", lambda: None)
    return starts


@pytest.mark.parametrize(("devices", "starts"), [("auto", [(4, 1)]), ([1, 3], [(2, 1)]), (1, []), (None, [])])
def test_the_number_of_ranks_follows_devices(four_gpus, devices, starts):
    own_ranks.start_if_needed(devices, "auto")
    assert four_gpus == starts


def test_a_notebook_takes_one_gpu_and_unused_ones_are_named(four_gpus, monkeypatch):
    alone = mock.Mock(has_group=False, device=torch.device("cuda"))
    assert (
        'Only 1 of this machine\'s 4 GPUs is used. To use all, pass devices="auto"'
        in own_ranks.describe_unused_gpus(None, alone)
    )
    assert own_ranks.describe_unused_gpus(1, alone) is None
    with pytest.raises(ValueError, match="devices is 5, but PyTorch sees 4 GPUs"):
        own_ranks.start_if_needed(5, "auto")
    monkeypatch.setattr(own_ranks, "_obstacle", lambda: "this is a notebook")
    own_ranks.start_if_needed("auto", "auto")
    assert four_gpus == []
