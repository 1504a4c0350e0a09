"""The process groups that a trainer makes or finds."""

import os

import pytest
import torch
import torch.distributed as dist
from jobs import outcome, rank, train

import dtrainer as dt
from dtrainer import _compat, devices
from dtrainer.distributed import World, world


def test_a_restarted_job_does_not_see_the_nccl_error_of_the_attempt_before(jobs):
    def script():
        # This is the store that NCCL uses for the key: torchrun's, without a prefix.
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        store.set(_compat.NCCL_ERROR_KEY, "0000")
        dt.Trainer("run", device="cpu")
        assert not store.check([_compat.NCCL_ERROR_KEY])

    jobs.fork(script).succeeds()


def make_gpu_world():
    """Make a world for a GPU that no tensor goes to, and return whether its ranks were allowed to share one."""
    may_share = []

    def choose_device(device, has_group, gpus):
        may_share.append(has_group)
        return torch.device("cuda")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "GPU_BACKEND", "gloo")
        patch.setattr(world, "choose_device", choose_device)
        World("cuda", 60)
    return may_share[0]


def test_a_gpu_trainer_after_a_cpu_trainer_gets_the_gpus_backend_and_breaks_no_group(jobs):
    def script():
        earlier = dt.Trainer("unused", device="cpu")
        users_group = dist.new_group()
        assert dist.get_backend() == "gloo"
        assert make_gpu_world() is False
        assert dist.get_backend() == "cpu:gloo,cuda:gloo"

        default, total = dist.group.WORLD, torch.ones(1)
        dist.all_reduce(total, group=users_group)
        dist.all_reduce(total, group=dist.new_group())
        assert total == 4 and earlier.world.gather(rank()) == [0, 1]
        make_gpu_world()
        train()
        assert dist.group.WORLD is default
        dist.destroy_process_group()

        dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank(), world_size=2)
        dt.Trainer("unused", device="cpu")
        assert make_gpu_world() is True
        assert dist.get_backend() == "gloo", "a group that the user made is left as it is"

    jobs.fork(script).succeeds()
    assert outcome(jobs.run_dir) == jobs.uninterrupted()
