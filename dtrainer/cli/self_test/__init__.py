"""`dtrainer doctor --self-test`: checks that the trainer gives right results on the user's devices and file system.

To add a check, write a function as `check.py` describes, and add it to `CHECKS`.
"""

from __future__ import annotations

from dtrainer.cli import doctor
from dtrainer.cli.self_test import bucket_checks, device_checks, file_checks, training_checks
from dtrainer.cli.self_test.check import Check, Context
from dtrainer.cli.self_test.runner import run_in_order
from dtrainer.cli.self_test.temporary_folder import temporary_folder
from dtrainer.errors import RankError, listing
from dtrainer.storage import Location, Url

CHECKS: list[Check] = [
    device_checks.check_devices,
    file_checks.check_files,
    file_checks.check_links,
    file_checks.check_locks,
    training_checks.check_training,
    training_checks.check_same_weights,
    training_checks.check_resume,
    training_checks.check_fp32,
    training_checks.check_bf16,
    training_checks.check_fp16,
    training_checks.check_cuda_graphs,
    training_checks.check_deterministic,
    training_checks.check_fsdp,
    training_checks.check_tensor_parallel,
]
BUCKET_CHECKS: list[Check] = [
    bucket_checks.check_conditions,
    bucket_checks.check_large_files,
    training_checks.check_training,
    training_checks.check_resume,
    training_checks.check_fsdp,
]


def run(folder: Location, device: str, timeout: str) -> None:
    """Run `CHECKS`, and print a line for each on rank 0. Every rank must call this.

    Args:
        folder: Where runs will be written. With a URL, this runs `BUCKET_CHECKS` instead.
        device: As the trainer's argument.
        timeout: How long a rank may make no progress.

    Raises:
        RankError: A check has failed. The command line then exits with status 1.
    """
    world = doctor.join_job(device, timeout)
    if isinstance(folder, Url):
        with bucket_checks.temporary_prefix(folder, world) as prefix:
            results = run_in_order(BUCKET_CHECKS, Context(world, prefix, device, timeout))
    else:
        with temporary_folder(folder, world) as temporary:
            results = run_in_order(CHECKS, Context(world, temporary, device, timeout))
    # An error inside `watch` keeps the process from waiting, as it exits, for collectives that some rank never began.
    with world.watch():
        # torchrun ends all ranks as soon as one exits with an error, so all wait until rank 0 has finished.
        world.barrier()
        if failed := [result.name for result in results if result.status == "FAILED"]:
            raise RankError(f"The self-test failed: {listing(failed)}. Rank 0 has printed the reasons.")
    if world.is_main:
        print("The self-test passed.", flush=True)
