"""Real gloo ranks that are started once and then run any number of functions."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import socket
import time
import traceback

import cloudpickle

QUIET_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def fork_server():
    """Starts processes that already have the slow imports. Lightning is left out, since importing it reads the rank."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "dtrainer", "torchmetrics", "cloudpickle", "pytest"])
    return context


class Ranks:
    """`ranks.run(function)` calls it on every rank and returns the results. A hang is a failure.

    `gpus` is None, "cuda" or "simulated".
    """

    def __init__(self, size, gpus=None):
        self.size, self.gpus = size, gpus
        self._processes, self._pipes = [], []

    def run(self, function, *arguments, timeout_s=120):
        if not self._processes:
            self._start()
        deadline = time.monotonic() + timeout_s
        try:
            for pipe in self._pipes:
                pipe.send_bytes(cloudpickle.dumps((function, arguments)))
            results, waiting = {}, list(self._pipes)
            while waiting:
                ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
                assert ready, f"ranks {[self._pipes.index(pipe) for pipe in waiting]} hung"
                for pipe in ready:
                    waiting.remove(pipe)
                    succeeded, results[pipe] = cloudpickle.loads(pipe.recv_bytes())
                    assert succeeded, f"rank {self._pipes.index(pipe)} failed:\n{results[pipe]}"
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in self._pipes]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        import torch

        # Which GPUs a process sees must be settled before it imports torch.
        context = multiprocessing.get_context("spawn") if torch.cuda.is_available() else fork_server()
        port = free_port()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, rank, self.size, port, self.gpus))
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)


def _serve(pipe, rank, size, port, gpus):
    os.setsid()
    os.environ.update(QUIET_ENVIRONMENT, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    if gpus != "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if gpus == "simulated":
        import simulated_gpu

        simulated_gpu.install()
    multiprocessing.set_start_method("fork", force=True)
    with contextlib.suppress(EOFError):
        while True:
            message = pipe.recv_bytes()
            try:
                function, arguments = cloudpickle.loads(message)
                reply = cloudpickle.dumps((True, function(*arguments)))
            except BaseException:
                reply = cloudpickle.dumps((False, traceback.format_exc()))
            pipe.send_bytes(reply)
