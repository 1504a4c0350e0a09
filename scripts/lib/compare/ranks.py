"""The processes of scripts/compare: gloo ranks that import one version of dtrainer and then run many launches."""

import contextlib
import gc
import multiprocessing
import multiprocessing.connection
import os
import random
import socket
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from compare.configs import Launch

TIMEOUT_S = 120
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
# These take seconds to import, so one server process imports them and every rank is forked from it.
SLOW_IMPORTS = ["torch", "torch._dynamo", "torchmetrics", "torchdata.stateful_dataloader"]


class RankFailure(Exception):
    """A rank hung or died."""


class Side:
    """One version of dtrainer, with a set of ranks for each size of job. A set starts when it is first used.

    Args:
        name: What messages call this side.
        source: The folder that holds its `dtrainer` package.
        core: The CPU core that all its ranks run on.
    """

    def __init__(self, name: str, source: Path, core: int) -> None:
        self.name, self._source, self._core = name, source, core
        self._jobs: dict[tuple[int, bool], Ranks] = {}

    def run(self, launch: Launch, run_dir: Path) -> list[dict]:
        """Run the launch, and return each rank's result."""
        key = launch.ranks, launch.ranks > 1 or launch.always_joins_group
        if key not in self._jobs:
            self._jobs[key] = Ranks(*key, self._source, self._core)
        try:
            results = self._jobs[key].run(launch, run_dir)
        except RankFailure as failure:
            self._jobs.pop(key).close()
            raise RankFailure(f"with {self.name}, {failure} in {run_dir.name}") from None
        if any(result["raised"] for result in results):
            # An exception may leave the ranks inside different collectives, so the next launch gets new ones.
            self._jobs.pop(key).close()
        return results

    def close(self) -> None:
        while self._jobs:
            self._jobs.popitem()[1].close()


class Ranks:
    """The processes of one job. With `joins_group` they get the environment variables that torchrun would set."""

    def __init__(self, size: int, joins_group: bool, source: Path, core: int) -> None:
        os.environ.update(ENVIRONMENT)
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(SLOW_IMPORTS)
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(size)}
        self._processes, self._pipes = [], []
        for rank in range(size):
            environment = {**job, "RANK": str(rank), "LOCAL_RANK": str(rank)} if joins_group else {}
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(theirs, environment, source, core))
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def run(self, launch: Launch, run_dir: Path) -> list[dict]:
        deadline_s = time.monotonic() + TIMEOUT_S
        waiting, results = {pipe: rank for rank, pipe in enumerate(self._pipes)}, {}
        try:
            for pipe in self._pipes:
                pipe.send((launch, run_dir))
            while waiting:
                ready = multiprocessing.connection.wait(list(waiting), deadline_s - time.monotonic())
                if not ready:
                    raise RankFailure(f"ranks {list(waiting.values())} hung for {TIMEOUT_S} s")
                for pipe in ready:
                    results[pipe] = pipe.recv()
                    del waiting[pipe]
        except (EOFError, ConnectionError):
            raise RankFailure(f"rank {waiting[pipe]} died") from None
        return [results[pipe] for pipe in self._pipes]

    def close(self) -> None:
        """End the ranks and their DataLoader workers."""
        for process in self._processes:
            if process.is_alive():
                with contextlib.suppress(psutil.Error):
                    for worker in psutil.Process(process.pid).children(recursive=True):
                        worker.kill()
                process.kill()
            process.join()


def free_port() -> int:
    """A port below those that the system hands out, so that no connection takes it before rank 0 binds it."""
    while True:
        with socket.socket() as listener, contextlib.suppress(OSError):
            listener.bind(("127.0.0.1", port := random.randrange(20_000, 30_000)))
            return port


def serve(pipe: Connection, environment: dict[str, str], source: Path, core: int) -> None:
    """The main function of a rank. It runs each launch that comes through the pipe, and sends the result back."""
    # The ranks mostly wait for each other, so they share a core. With the batch policy, gloo's threads do not
    # interrupt a thread whose lock they would then spin on.
    os.sched_setaffinity(0, {core})
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    gc.freeze()  # The garbage collector would otherwise copy all the memory that the fork shares.
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # For DataLoader workers.
    sys.path.insert(0, str(source))
    from compare.job import run_launch  # This imports dtrainer, so it must follow the change of the path.

    while True:
        try:
            launch, run_dir = pipe.recv()
        except EOFError:
            return
        with run_dir.with_suffix(".txt").open("a") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        result = run_launch(launch, run_dir)
        check_imports(source)
        pipe.send(result)


def check_imports(source: Path) -> None:
    """Check every module, since an editable install supplies those that it does not find in `source`."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "dtrainer":
            assert Path(module.__file__).is_relative_to(source / "dtrainer"), f"{module} is not from {source}"
