"""A rank at a breakpoint, in the real pdb. It reads its commands from a pipe that the test writes."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as dist
from jobs import after, outcome, rank, train, wait_for


def debugged(stop, *callbacks):
    def run():
        if rank() == 0:
            os.dup2(os.open("commands", os.O_RDWR), 0)
            sys.stdin = open(0)  # noqa: SIM115
        train(after(5, stop), *callbacks, timeout="2 s")

    return run


def at_prompt(jobs, function, size):
    os.mkfifo(jobs.folder / "commands")
    job = jobs.fork(function, size)
    wait_for(lambda: "(Pdb)" in job.output or None not in job.statuses)
    return job


def type_in(jobs, command):
    (jobs.folder / "commands").write_text(f"{command}\n")


def wait_for_rank_0():
    """Rank 1 waits, and not in a collective."""
    if rank() == 0:
        breakpoint()
        Path("continued").touch()
    wait_for(Path("continued").exists)


@pytest.mark.parametrize("stop", [wait_for_rank_0, lambda: dist.breakpoint()], ids=["breakpoint", "dist.breakpoint"])
def test_a_breakpoint_is_no_stall(jobs, stop):
    job = at_prompt(jobs, debugged(stop), 2)
    time.sleep(7)
    assert job.statuses == [None, None], job.output
    type_in(jobs, "continue")
    job.succeeds()
    assert outcome(jobs.run_dir) == jobs.uninterrupted()


def test_a_stall_after_the_breakpoint_is_still_found(jobs):
    job = at_prompt(jobs, debugged(wait_for_rank_0, after(7, lambda: time.sleep(999), on=0)), 2)
    type_in(jobs, "continue")
    assert "rank 0 stalled" in job.ends_with(1, 1).output


@pytest.mark.parametrize("size", [None, 2])
def test_ctrl_c_at_the_prompt_belongs_to_the_debugger(jobs, size):
    job = at_prompt(jobs, debugged(wait_for_rank_0), size)
    for count in (1, 2):
        time.sleep(1.2)  # Two that come sooner would count as one.
        os.kill(job.processes[0].pid, signal.SIGINT)
        wait_for(lambda count=count: job.output.count("--KeyboardInterrupt--") == count or None not in job.statuses)
    type_in(jobs, "continue")
    job.succeeds()
    assert outcome(jobs.run_dir) == jobs.uninterrupted(size)
