"""Makes the tasks of `srun python train.py` the ranks of one job, and requeues a job."""

from __future__ import annotations

import os
import re
import subprocess

_FIRST_PORT, _PORTS = 10_000, 20_000
"""Below the ports that Linux gives to outgoing connections."""


def set_rank_variables() -> None:
    """If srun has started several copies of this process, set the variables that torchrun would have set.

    A batch script has SLURM_NTASKS too, but it runs once, as task 0 and outside any of srun's steps. So does the shell
    of `srun --pty`, except that it is in a step.
    """
    given = os.environ
    task = int(given.get("SLURM_PROCID") or 0)
    step_tasks = int(given.get("SLURM_STEP_NUM_TASKS") or 1)
    tasks = int(given.get("SLURM_NTASKS") or 1)
    is_one_of_several = tasks > 1 and (task > 0 or (step_tasks > 1 and "SLURM_PTY_PORT" not in given))
    if "RANK" in given or not is_one_of_several:
        return
    size = step_tasks if step_tasks > 1 else tasks
    node = int(given.get("SLURM_NODEID") or 0)
    by_node = _expand_counts(given.get("SLURM_STEP_TASKS_PER_NODE") or str(size))
    job, step = (int(given.get(name) or 0) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    given.setdefault("MASTER_ADDR", _first_host(given["SLURM_STEP_NODELIST"]) if len(by_node) > 1 else "127.0.0.1")
    given.setdefault("MASTER_PORT", str(_FIRST_PORT + (101 * job + step) % _PORTS))
    given.update(
        RANK=str(task),
        WORLD_SIZE=str(size),
        LOCAL_RANK=given.get("SLURM_LOCALID", str(task)),
        LOCAL_WORLD_SIZE=str(by_node[node]),
        GROUP_RANK=str(node),
    )


def _expand_counts(text: str) -> list[int]:
    """Turn "2(x3),1" into [2, 2, 2, 1]."""
    parts = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, repeats in parts for _ in range(int(repeats or 1))]


def _first_host(hosts: str) -> str:
    """Turn "rack[2-3]-gpu[07-09,12],login" into "rack2-gpu07"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def requeue() -> str:
    """Ask SLURM to run this job again, and return a notice. It then ends the job's processes."""
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        return f"Job {job} could not be requeued: {str(getattr(error, 'stderr', None) or error).strip()}"
    return f"Requeued job {job}."
