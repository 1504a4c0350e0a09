"""Jobs for tests to signal or kill: real processes in a folder of their own, and a small run for them to train.

`Jobs.fork` starts ranks from a process that has torch loaded, which costs a tenth of a fresh launch.
`Jobs.torchrun` and `Jobs.python` are for tests in which the launcher or the interpreter's exit matters.
"""

import contextlib
import csv
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import cloudpickle
import psutil
import torch
import torch._dynamo  # An optimizer would import it inside fit, which takes longer than the tests' timeouts.
import torch.distributed as dist
from rank_pool import QUIET_ENVIRONMENT, fork_server, free_port
from torch import nn
from torch.utils.data import DataLoader

import dtrainer as dt

PATIENCE_S = 120


class Points(torch.utils.data.Dataset):
    def __init__(self, length, on_load=None):
        self.length, self.on_load = length, on_load

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.on_load:
            self.on_load()
        x = torch.arange(4.0).add(index).sin()
        return x + 0.1 * torch.randn(4), x.sum(0, keepdim=True)


class Net(dt.Module):
    def __init__(self, in_step=None, in_validation=None):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.2), nn.Tanh(), nn.Linear(16, 1))
        self.in_step, self.in_validation = in_step, in_validation

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        if self.in_step:
            self.in_step(self.trainer, loss)
        return loss

    def validation_step(self, batch):
        if self.in_validation and not self.trainer.sanity_checking:
            self.in_validation(self.trainer)
        self.log("val_loss", nn.functional.mse_loss(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        return optimizer, dt.Schedule(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), every="step")


def loader(on_load=None, **options):
    return DataLoader(Points(64, on_load), 4, shuffle=True, **options)


def train(*callbacks, model=None, data=None, run_dir="run", **settings):
    """Three epochs of four steps, each step of four batches, with a validation and a save after each epoch."""
    settings = {"max_epochs": 3, "global_batch_size": 16, "log_every": "3 steps", **settings}
    trainer = dt.Trainer(run_dir, callbacks=callbacks, device="cpu", **settings)
    trainer.fit(model or Net(), data or loader(), DataLoader(Points(32), 4))
    return trainer


def rank():
    return int(os.environ.get("RANK", 0))


def when(step, action, on=None):
    """A function of the trainer that calls `action` if `step` steps are finished, on rank `on` or on all."""
    return lambda trainer, *_: action() if trainer.step == step and on in (None, rank()) else None


def hook(name, function):
    callback = dt.Callback()
    setattr(callback, name, function)
    return callback


def after(step, action, on=None):
    return hook("on_step_end", when(step, action, on))


def send(number):
    return lambda: os.kill(os.getpid(), number)


def hold(step, until=lambda trainer: trainer.world.signal_seen):
    """Make the file `held` once step 4 is saved and `step` is finished, and wait for the test to act."""

    def wait(trainer):
        if trainer.step == step:
            wait_for(lambda: rank() or max(saved_steps(Path(trainer.run_dir)), default=0) >= 4)
            trainer.world.barrier()
            Path("held").touch()
            with trainer.world.heartbeat.no_timeout("held by the test"):
                wait_for(lambda: until(trainer))

    return hook("on_step_end", wait)


def once_saved(step, action):
    def act():
        wait_for(lambda: step in saved_steps(Path("run")))
        action()

    return act


def wait_for(condition):
    deadline_s = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline_s, "hung"
        time.sleep(0.02)


def saved_steps(run_dir):
    return sorted(int(path.stem.removeprefix("step-")) for path in run_dir.glob("checkpoints/step-*.pt"))


def checkpoint(run_dir, name="last.pt"):
    return torch.load(run_dir / "checkpoints" / name, weights_only=True)


def outcome(run_dir):
    """The last weights and the rows of both files, less what depends on the machine."""

    def lasting(row):
        return {name: value for name, value in row.items() if name != "time" and not name.startswith("sys/")}

    return {
        "weights": {name: weight.tolist() for name, weight in checkpoint(run_dir)["model"].items()},
        "jsonl": [lasting(json.loads(line)) for line in (run_dir / "metrics.jsonl").read_text().splitlines()],
        "csv": [lasting(row) for row in csv.DictReader((run_dir / "metrics.csv").read_text().splitlines())],
    }


class Job:
    """Forked ranks, or one program. Each process has a session and an output file of its own."""

    def __init__(self, processes, outputs, store=None):
        self.processes, self._outputs, self._store = processes, outputs, store

    @property
    def outputs(self):
        return [path.read_text() if path.exists() else "" for path in self._outputs]

    @property
    def output(self):
        return "\n".join(self.outputs)

    @property
    def statuses(self):
        return [each.poll() if isinstance(each, subprocess.Popen) else each.exitcode for each in self.processes]

    def wait(self, ranks=None):
        self._wait_for(lambda: all(self.statuses[index] is not None for index in ranks or range(len(self.processes))))
        return self

    def ends_with(self, *statuses):
        assert self.wait().statuses == list(statuses), f"{self.statuses}\n{self.output}"
        return self

    def succeeds(self):
        return self.ends_with(*[0] * len(self.processes))

    def reaches(self, path):
        self._wait_for(lambda: path.exists() or None not in self.statuses)
        assert path.exists(), self.output
        return self

    def _wait_for(self, condition):
        try:
            wait_for(condition)
        except AssertionError:
            raise AssertionError(f"The job hung, with the statuses {self.statuses}:\n{self.output}") from None


class Jobs:
    """Starts jobs in `folder`. A process that still runs there at the end is a failure."""

    _uninterrupted = {}  # noqa: RUF012

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self.folder, self.run_dir = folder, folder / "run"
        self._outside = folder.parent

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.alive():
            with contextlib.suppress(psutil.Error):
                process.kill()

    def alive(self):
        """The processes of these jobs, known by their working folder, which nothing else enters."""
        return [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(self.folder)]

    def leave_no_process(self):
        wait_for(lambda: not self.alive())

    def fork(self, function, size=2, own_store=False):
        """Ranks of a job, or with `size=None` a plain process. The store is here, as it is in torchrun."""
        context = fork_server()
        store = None if own_store else dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port if store else free_port(), "WORLD_SIZE": size}
        shared["TORCHELASTIC_USE_AGENT_STORE"] = not own_store
        environments = [{**shared, "RANK": index, "LOCAL_RANK": index} for index in range(size)] if size else [{}]
        outputs = [self._new_file("txt") for _ in environments]
        processes = [
            context.Process(target=_run_forked, args=(cloudpickle.dumps(function), self.folder, environment, output))
            for environment, output in zip(environments, outputs, strict=True)
        ]
        for process in processes:
            process.start()
        return Job(processes, outputs, store)

    def python(self, function, *options, prefix=(), environment=None, **streams):
        payload, output = self._new_file("pickle"), self._new_file("txt")
        payload.write_bytes(cloudpickle.dumps(function))
        # The function refers to its test module by name, so the new process must search where this one does.
        search_path = {"PYTHONPATH": os.pathsep.join(sys.path)}
        with output.open("w") as file:
            process = subprocess.Popen(
                [*prefix, sys.executable, *map(str, options), __file__, payload],
                cwd=self.folder,
                env={**os.environ, **QUIET_ENVIRONMENT, **search_path, **(environment or {})},
                start_new_session=True,
                **{"stdout": file, "stderr": file, **streams},
            )
        return Job([process], [output])

    def torchrun(self, function, *options, **keywords):
        options = options or ("--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port())
        return self.python(function, "-m", "torch.distributed.run", *options, **keywords)

    def uninterrupted(self, size=2):
        """The outcome of `train()` when nothing goes wrong."""
        if size not in self._uninterrupted:
            with Jobs(self._outside / f"uninterrupted-{size}") as jobs:
                jobs.fork(train, size).succeeds()
                self._uninterrupted[size] = outcome(jobs.run_dir)
        return self._uninterrupted[size]

    def resume_exactly(self, from_step, size=2):
        self.leave_no_process()
        job = self.fork(train, size).succeeds()
        assert f"step-{from_step:08d}.pt: step {from_step}," in job.output
        assert outcome(self.run_dir) == self.uninterrupted(size)
        return job

    def _new_file(self, suffix):
        return self._outside / f"{uuid.uuid4().hex}.{suffix}"


def _run_forked(payload, folder, environment, output):
    os.setsid()
    os.chdir(folder)
    os.environ.update(QUIET_ENVIRONMENT, **{name: str(value) for name, value in environment.items()})
    with output.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    multiprocessing.set_start_method("fork", force=True)
    _run(payload)


def _run(payload):
    # A shell's background job, as a test run may be, starts with these ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    cloudpickle.loads(payload)()


if __name__ == "__main__":
    _run(Path(sys.argv[1]).read_bytes())
