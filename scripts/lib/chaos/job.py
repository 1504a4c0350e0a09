"""The job that scripts/chaos injects faults into. Arguments: run_dir, the number of steps, and a delay after each."""

import os
import resource
import signal
import socket
import sys
import time

import torch
import torch._dynamo  # Otherwise the optimizer imports it inside fit, which can exceed the short timeout.
from torch import nn
from torch.utils.data import DataLoader, Dataset

import dtrainer as dt

HAS_MESH = bool(os.environ.get("CHAOS_MESH"))


class Points(Dataset):
    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        x = torch.arange(4.0).add(index).sin()
        return x + 0.1 * torch.randn(4), x.sum(0, keepdim=True)


class Net(dt.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.2), nn.Tanh(), nn.Linear(16, 1))
        # Makes a checkpoint larger than the metrics files, so that a file size limit affects the checkpoint first.
        # Under FSDP, each shard has that size.
        shards = 4 if HAS_MESH else 2 if os.environ.get("CHAOS_FSDP") else 1
        self.ballast = nn.Linear(2**9, 2**8 * shards, bias=False).requires_grad_(False)

    def tensor_parallel_plan(self) -> dict[str, str]:
        return {"net.0": "colwise", "net.3": "rowwise", "ballast": "colwise"}

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self) -> list:
        optimizer = torch.optim.AdamW(self.net.parameters(), 0.01)
        return [optimizer, dt.Schedule(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999), every="step")]


class Report(dt.Callback):
    """Prints each rank's process id and the current step, for scripts/chaos to read. Waits if that says so."""

    def on_fit_start(self, trainer: dt.Trainer) -> None:
        os.write(1, f"\nchaos rank {trainer.world.rank} {os.getpid()}\n".encode())
        if trainer.world.is_main:
            os.write(1, f"\nchaos start {trainer.step}\n".encode())

    def on_step_end(self, trainer: dt.Trainer) -> None:
        if trainer.world.is_main:
            os.write(1, f"\nchaos step {trainer.step}\n".encode())
        time.sleep(float(sys.argv[3]))
        if trainer.world.is_main and os.path.exists("pause"):
            os.write(1, b"\nchaos paused\n")
            with trainer.world.heartbeat.no_timeout("paused by scripts/chaos"):
                while os.path.exists("pause"):
                    time.sleep(0.02)


if os.environ.get("CHAOS_FAULT") == "kill-in-write":
    # Python ignores SIGXFSZ. With the default action, a write past the file size limit kills the process.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)

if os.environ.get("CHAOS_FSDP"):
    import torch.distributed.fsdp  # Like torch._dynamo above.

if sys.argv[1].startswith("s3://"):
    import boto3  # noqa: F401  Like torch._dynamo above.

    from dtrainer.storage.s3 import transfers

    transfers.PART_BYTES = 2**18
    # As on a new machine, the job cannot see that the folder's last owner is dead, and must wait for its lease.
    socket.gethostname = lambda: f"machine-{os.getppid()}"

dt.seed_everything(0)
dt.Trainer(
    sys.argv[1],
    max_steps=int(sys.argv[2]),
    global_batch_size=12,
    log_every="3 steps",
    validate_every="7 steps",
    checkpoint_every="5 steps",
    timeout="10 s",
    device="cpu",
    devices=4 if HAS_MESH else 2,
    parallel=dt.FSDP(tensor_parallel=2 if HAS_MESH else 1) if os.environ.get("CHAOS_FSDP") else dt.DDP(),
    callbacks=[Report(), dt.KeepBest("val_loss")],
).fit(Net(), DataLoader(Points(270), 4, shuffle=True, num_workers=1), DataLoader(Points(20), 4))
