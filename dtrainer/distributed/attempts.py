"""Tells whether this job is an earlier one that torchrun or SLURM has restarted."""

from __future__ import annotations

import os
import secrets
from collections.abc import Mapping
from typing import Any

from dtrainer.distributed.world import World


def identify_job(world: World) -> dict[str, Any]:
    """Return JSON values to record, so that the job's next attempt knows this one. Every rank must call this."""
    return {
        "torchrun": world.keep_across_restarts(secrets.token_hex(8)),
        "slurm": os.environ.get("SLURM_JOB_ID"),
        "slurm_restarts": int(os.environ.get("SLURM_RESTART_COUNT") or 0),
    }


def is_next_attempt(job: Mapping[str, Any], last: Mapping[str, Any]) -> bool:
    """Return whether `last` is an earlier attempt of `job`. Both are results of `identify_job`, or `last` is empty."""
    # A command that is typed again inside one allocation has the same SLURM job, and the same count of restarts.
    was_requeued = job["slurm"] and job["slurm"] == last.get("slurm") and job["slurm_restarts"] > last["slurm_restarts"]
    return bool(was_requeued) or job["torchrun"] == last.get("torchrun")
