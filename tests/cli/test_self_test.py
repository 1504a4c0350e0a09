"""`doctor --self-test` passes where all is well, and each of its checks fails under a real fault."""

import contextlib
import errno
import fcntl
import io
import os
import re
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from rank_pool import Ranks
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils._python_dispatch import TorchDispatchMode

from dtrainer import devices
from dtrainer.cli import self_test
from dtrainer.cli.self_test import training_checks, workload
from dtrainer.launch import main
from dtrainer.storage.local import LocalStorage

NAMES = ["devices", "files", "links", "locks", "training", "same weights", "resume", "fp32", "bf16", "fp16"]
NAMES += ["cuda graphs", "deterministic", "fsdp", "tensor parallel"]


def only(*names):
    checks = dict(zip(NAMES, self_test.CHECKS, strict=True))
    return mock.patch.object(self_test, "CHECKS", [checks[name] for name in names])


def run(folder, *names, fault=contextlib.nullcontext, device="cpu"):
    """Return the exit status, each check's line by its name, and what went to stderr."""
    out, err = io.StringIO(), io.StringIO()
    with only(*(names or NAMES)), fault(), contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(["doctor", "--self-test", str(folder), "--device", device])
    lines = out.getvalue().removesuffix("The self-test passed.\n").splitlines()
    return status, dict(re.split("  +", line, maxsplit=1) for line in lines), err.getvalue()


def statuses(lines):
    return {name: line.split()[0] for name, line in lines.items()}


def rank():
    return int(os.environ.get("RANK", 0))


def test_it_passes_quietly_and_leaves_the_folder_as_it_was(ranks, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    # Only rank 0's machine has the folder.
    first, *others = ranks.run(lambda: run(tmp_path / "runs/new" if rank() == 0 else "/dev/null/missing"))
    status, lines, errors = first
    expected = dict.fromkeys(NAMES, "ok") | {"cuda graphs": "skipped"} | ({} if others else {"same weights": "skipped"})
    expected["tensor parallel"] = "skipped" if ranks.size % 2 else "ok"
    assert (status, statuses(lines), errors) == (0, expected, "")
    assert others == [(0, {}, "")] * (ranks.size - 1)
    assert os.listdir(tmp_path) == ["mine.txt"]


def test_fsdp_is_skipped_if_a_rank_cannot_see_the_folder(two_ranks, tmp_path):
    def other_machine():
        return mock.patch.object(Path, "is_dir", lambda self: False) if rank() else contextlib.nullcontext()

    status, lines, _ = two_ranks.run(lambda: run(tmp_path, "fsdp", fault=other_machine))[0]
    assert status == 0 and re.match("skipped .* rank 1 cannot see this one", lines["fsdp"])


def test_fsdp_avoids_the_all_gather_that_crashes_gloo_on_a_gpu(two_ranks, tmp_path):
    """gloo's coalesced all-gather, which `DTensor.full_tensor` uses, reads a CUDA tensor as if it were on the CPU."""

    def collectives():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            status, lines, _ = run(tmp_path, "fsdp")
        assert status == 0, lines
        return {event.name for event in profile.events() if event.name.startswith("c10d::")}

    for names in two_ranks.run(collectives):
        assert "c10d::allreduce_" in names
        assert not [name for name in names if "coalesced" in name]


@pytest.mark.gpu
def test_it_passes_on_all_gpus_with_tf32(tmp_path):
    def with_tf32():
        torch.set_float32_matmul_precision("high")
        return run(tmp_path, device="cuda")

    with contextlib.closing(Ranks(torch.cuda.device_count(), gpus="cuda")) as gpu_ranks:
        status, lines, _ = gpu_ranks.run(with_tf32)[0]
    assert status == 0 and "CPU" not in lines["devices"] and statuses(lines)["fp16"] == "ok", lines


# Faults in training


def reducing_with(change_before=lambda gradients: None, change_after=lambda gradients: None):
    """On rank 1, change the first layer's gradients before or after the all-reduce."""
    init = torch.nn.parallel.DistributedDataParallel.__init__

    def hook(_, bucket):
        gradients = [gradient for gradient in bucket.gradients() if gradient.shape == (32, 16) and rank() == 1]
        list(map(change_before, gradients))
        future = allreduce_hook(None, bucket)
        future.wait()
        list(map(change_after, gradients))
        return future

    def init_with_hook(self, *arguments, **options):
        init(self, *arguments, **options)
        self.register_comm_hook(None, hook)

    return mock.patch.object(torch.nn.parallel.DistributedDataParallel, "__init__", init_with_hook)


def slightly_wrong_gradient():
    """As small as one lost gradient among 10,000 ranks."""
    return reducing_with(change_before=lambda gradient: gradient.mul_(1 - 2e-4))


def lost_gradient():
    return reducing_with(change_before=torch.zero_)


def other_sum_on_one_rank():
    return reducing_with(change_after=lambda gradient: gradient.mul_(1 + 1e-5))


def other_kernels_on_one_rank():
    """Rank 1 rounds differently, as another model of GPU would."""

    def loss(outputs, targets):
        return torch.nn.functional.mse_loss(outputs.double(), targets.double()).float()

    return mock.patch.object(workload, "mse_loss", loss) if rank() else contextlib.nullcontext()


def averaged_shards():
    from torch.distributed.fsdp import FSDPModule

    return mock.patch.object(FSDPModule, "set_gradient_divide_factor", lambda self, factor: None)


def unweighted_validation():
    def validation_step(self, batch):
        self.log("val_loss", torch.nn.functional.mse_loss(self.network(batch[0]), batch[1]), weight=1)

    return mock.patch.object(workload.Model, "validation_step", validation_step)


def lost_optimizer_state():
    load = torch.optim.Optimizer.load_state_dict
    return mock.patch.object(torch.optim.SGD, "load_state_dict", lambda self, saved: load(self, saved | {"state": {}}))


def no_checkpoint_found():
    return mock.patch("dtrainer.checkpoint.folder.CheckpointFolder.read_newest", lambda self: None)


def lost_signal():
    return mock.patch.object(signal, "raise_signal", lambda number: None)


def no_autocast_in_the_trainer():
    return mock.patch.dict("dtrainer.config.AUTOCAST_DTYPES", bf16=None)


def overflowing_loss_scale():
    scaler = torch.amp.GradScaler
    return mock.patch.object(torch.amp, "GradScaler", lambda device: scaler(device, init_scale=2.0**40))


@pytest.mark.parametrize(
    ("fault", "names", "expected"),
    [
        (slightly_wrong_gradient, ["training"], "The weights differ from a plain loop's"),
        (unweighted_validation, ["training"], "The validation loss differs"),
        (lost_gradient, ["fp32", "bf16", "fp16"], "The weights differ from a plain loop's"),
        (other_sum_on_one_rank, ["same weights"], "differ between the ranks"),
        (lost_optimizer_state, ["resume"], "differ from an uninterrupted run's"),
        (no_checkpoint_found, ["resume"], "differ from an uninterrupted run's"),
        (other_kernels_on_one_rank, ["deterministic"], "expected the same bits"),
        (averaged_shards, ["fsdp"], "The weights differ from a plain loop's"),
        (no_checkpoint_found, ["fsdp"], "The weights differ from a plain loop's"),
        (lost_signal, ["resume"], "SIGUSR1 did not stop the run"),
        (no_autocast_in_the_trainer, ["bf16"], "computed in torch.float32; expected torch.bfloat16"),
        (overflowing_loss_scale, ["fp16"], "The weights differ from a plain loop's by 1.0e+00"),
    ],
)
def test_a_fault_in_training_fails_on_every_rank(two_ranks, tmp_path, fault, names, expected):
    (status, lines, errors), (other_status, _, _) = two_ranks.run(lambda: run(tmp_path, *names, "devices", fault=fault))
    assert status == other_status == 1 and f"The self-test failed: {', '.join(names)}." in errors
    assert statuses(lines) == dict.fromkeys(names, "FAILED") | {"devices": "ok"}
    assert all(expected in lines[name] for name in names), lines
    assert not os.listdir(tmp_path)


class TF32(TorchDispatchMode):
    """Cuts the factors of float32 matrix products to 10 bits. A GPU that rounds them is more exact."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            arguments = [*arguments[:-2], *map(self.cut, arguments[-2:])]
        return function(*arguments, **(options or {}))

    def cut(self, tensor):
        return (tensor.view(torch.int32) & -(2**13)).view(torch.float32) if tensor.dtype == torch.float32 else tensor


def test_tf32_passes_with_room_to_spare(tmp_path):
    status, lines, _ = run(tmp_path, "training", "fp32", fault=TF32)
    assert status == 0 and 1e-5 < float(re.search(r"by (\S+)", lines["fp32"])[1]) < 3e-3


def test_a_precision_that_one_rank_lacks_is_skipped(two_ranks, tmp_path):
    def old_gpu():
        refusal = RuntimeError("Current CUDA Device does not support bfloat16.")
        return mock.patch.object(torch, "autocast", side_effect=refusal) if rank() else contextlib.nullcontext()

    (status, lines, _), (other_status, _, _) = two_ranks.run(lambda: run(tmp_path, "bf16", fault=old_gpu))
    assert status == other_status == 0
    assert lines == {"bf16": "skipped  the device of rank 1 has no autocast to torch.bfloat16"}


def test_a_gpu_that_cannot_be_used_fails_unless_the_cpu_was_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(devices, "why_gpu_is_unusable", lambda: "The driver is too old.")
    status, lines, _ = run(tmp_path, "devices", device="auto")
    assert status == 1 and lines["devices"].startswith("FAILED   The driver is too old.")
    assert run(tmp_path, "devices", device="cpu")[0] == 0


# Faults of the file system


def refusing(number):
    return mock.Mock(side_effect=OSError(number, os.strerror(number)))


def open_without_append(path, flags, *arguments, real_open=os.open, **options):
    if flags & os.O_APPEND:
        raise OSError(errno.ENOTSUP, "Operation not supported")
    return real_open(path, flags, *arguments, **options)


def link_to_first_target(target, path, symlink=os.symlink):
    symlink("first", path)


@pytest.mark.parametrize(
    ("patch", "name", "expected"),
    [
        ((os, "open", open_without_append), "files", "FAILED   The file system could not append to a file: Operation"),
        (
            (LocalStorage, "append", lambda *_: None),
            "files",
            "FAILED   The file system could not append to a file: the",
        ),
        ((Path, "replace", refusing(errno.ENOSYS)), "files", "FAILED   The file system could not write a file and re"),
        ((os, "fsync", refusing(errno.EIO)), "files", "FAILED   The file system could not write a file"),
        ((LocalStorage, "sync", refusing(errno.EIO)), "files", "FAILED   The file system could not sync a file"),
        ((LocalStorage, "rename", lambda *_: None), "files", "FAILED   The file system could not rename a file"),
        ((Path, "unlink", lambda *_, **__: None), "files", "FAILED   The file system could not delete a file"),
        ((os, "symlink", refusing(errno.EPERM)), "links", "skipped  no symbolic links here"),
        ((os, "symlink", link_to_first_target), "links", "FAILED   The file system could not make a symbolic"),
        ((fcntl, "lockf", refusing(errno.ENOLCK)), "locks", "skipped  no lockf here"),
        ((fcntl, "lockf", lambda *_: None), "locks", "skipped  lockf excludes no other process"),
        ((fcntl, "lockf", refusing(errno.EAGAIN)), "locks", "FAILED   The file system could not lock a file"),
    ],
)
def test_a_fault_of_the_file_system_is_named(tmp_path, patch, name, expected):
    status, lines, _ = run(tmp_path, name, fault=lambda: mock.patch.object(*patch))
    assert lines[name].startswith(expected) and status == ("FAILED" in expected)
    assert not os.listdir(tmp_path)


def test_the_checks_continue_after_an_error_that_all_ranks_share(two_ranks, tmp_path):
    def no_rename():
        return mock.patch.object(Path, "replace", refusing(errno.ENOSYS))

    (status, lines, _), _ = two_ranks.run(lambda: run(tmp_path, "files", "training", "devices", fault=no_rename))
    assert status == 1 and statuses(lines) == {"files": "FAILED", "training": "FAILED", "devices": "ok"}
    assert "Cannot use the run folder" in lines["training"]


def test_a_folder_that_cannot_be_used_is_a_mistake(tmp_path):
    (tmp_path / "file").touch()
    status, _, errors = run(tmp_path / "file/runs")
    assert status == 2 and "is a file" in errors
    status, _, errors = run(tmp_path, fault=lambda: mock.patch.object(os, "mkdir", refusing(errno.EROFS)))
    assert status == 2 and f"cannot create a folder in {tmp_path}: Read-only file system" in errors


# One rank fails alone


def break_down():
    raise RuntimeError("the device broke")


@pytest.mark.parametrize(
    ("where", "action", "expected"),
    [
        ((training_checks, "Model"), break_down, r"fp32 +FAILED +rank 1: RuntimeError: the device broke.*\n.*not run"),
        ((workload.Model, "training_step"), break_down, r"fp32 .*rank 1 raised RuntimeError.*: the device broke"),
        ((workload.Model, "training_step"), lambda: os.kill(os.getpid(), signal.SIGKILL), r"fp32 +FAILED +rank 1 died"),
        ((workload.Model, "training_step"), lambda: time.sleep(1000), r"fp32 .*rank 1 stalled"),
    ],
    ids=["raises-between-calls", "raises-in-a-step", "dies", "hangs"],
)
def test_a_rank_that_fails_alone_ends_the_job(jobs, where, action, expected):
    timeout = "4 s" if "stalled" in expected else "2 min"

    def launch():
        if rank() == 1:
            setattr(*where, lambda *_, **__: action())
        with only("fp32", "files"):
            sys.exit(main(["doctor", "--self-test", "--device", "cpu", "--timeout", timeout]))

    job = jobs.fork(launch).wait()
    assert all(job.statuses) and re.search(expected, job.outputs[0], re.S), job.output
    jobs.leave_no_process()
    assert not os.listdir(jobs.folder)
