"""Runs launch/slurm.sh with shell commands in the place of SLURM's."""

import os
import subprocess
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "launch/slurm.sh"


def run_until_time_limit(folder, run_dir, job, variables):
    """`job` is the shell command in srun's place. The time runs out when it ends, and scontrol prints its arguments."""
    commands = {"srun": f"{job}; kill -USR1 $PPID; sleep 0.2; exit 1", "scancel": "", "scontrol": 'echo "$@"'}
    for name, command in commands.items():
        (folder / name).write_text(f"#!/bin/sh\n{command}\n")
        (folder / name).chmod(0o755)
    path = f"{folder}{os.pathsep}{variables['PATH']}"
    variables = {**variables, "PATH": path, "SLURM_JOB_ID": "1", "SLURM_JOB_NUM_NODES": "2"}
    return subprocess.run([SCRIPT, run_dir], env=variables, text=True, capture_output=True, timeout=200)
