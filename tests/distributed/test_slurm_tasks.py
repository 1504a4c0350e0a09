"""Several tasks of srun must not each train alone."""

import pytest

import dtrainer as dt


@pytest.fixture
def make_trainer(tmp_path, monkeypatch):
    def make(variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        return dt.Trainer(tmp_path)

    return make


@pytest.mark.parametrize("variables", [{"NTASKS": 2, "PROCID": 1}, {"NTASKS": 2, "PROCID": 0, "STEP_NUM_TASKS": 2}])
def test_one_of_several_tasks_is_refused(make_trainer, variables):
    with pytest.raises(ValueError, match=r"task \d of 2.*without torchrun"):
        make_trainer(variables)


RUN_ONCE = {
    "batch script": {"NTASKS": 2, "PROCID": 0},
    "salloc": {"NTASKS": 2},
    "srun -n 1": {"NTASKS": 2, "PROCID": 0, "STEP_NUM_TASKS": 1},
    "srun --pty": {"NTASKS": 2, "PROCID": 0, "STEP_NUM_TASKS": 2, "PTY_PORT": 1},
    "separate runs": {"NTASKS": 1, "PROCID": 1, "STEP_NUM_TASKS": 2},
}


@pytest.mark.parametrize("variables", RUN_ONCE.values(), ids=RUN_ONCE)
def test_a_script_that_runs_once_trains_alone(make_trainer, variables):
    assert make_trainer(variables).world.size == 1


def test_the_ranks_of_a_job_may_be_tasks(two_ranks, tmp_path):
    def size():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SLURM_NTASKS", "2")
            patch.setenv("SLURM_PROCID", "1")
            return dt.Trainer(tmp_path).world.size

    assert two_ranks.run(size) == [2, 2]
