"""A job that is stopped before its first step ends at once, on all ranks and without a traceback."""

import contextlib
import io
import itertools
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from jobs import rank, wait_for
from rank_pool import free_port
from toys import Scalar, contents, fit_until, samples_seen, trainer

import dtrainer as dt


@pytest.mark.parametrize("when", ["inside an epoch", "finished epochs"])
@pytest.mark.parametrize("target", ["first", "last"])
def test_a_signal_while_a_resumed_stream_reads_forward_ends_all_ranks(ranks, tmp_path, when, target):
    size = ranks.size
    settings = {"max_steps": 6, "limit_train_batches": (8 if when == "inside an epoch" else 2) * size}

    def stream(on_second_batch=lambda: None):
        def batches():
            for number in itertools.count():
                if number == 1:
                    on_second_batch()
                yield [torch.tensor([float(number)])]

        return dt.Stream(batches(), sharded=True)

    def signal_one_rank():
        if rank() == (0 if target == "first" else size - 1):
            os.kill(os.getpid(), signal.SIGTERM)

    def be_signalled():
        with pytest.raises(SystemExit) as stop, contextlib.redirect_stderr(printed := io.StringIO()):
            trainer(tmp_path, **settings).fit(model := Scalar(), stream(signal_one_rank))
        return stop.value.code, model.seen, "Stopped by SIGTERM" in printed.getvalue()

    def resume():
        trainer(tmp_path, **settings).fit(model := Scalar(), stream())
        return samples_seen([model.seen])

    ranks.run(lambda: fit_until(4, tmp_path, Scalar(), stream(), **settings) and None)
    before = contents(tmp_path / "checkpoints")
    assert ranks.run(be_signalled) == [(143, [], index == 0) for index in range(size)]
    assert contents(tmp_path / "checkpoints") == before
    assert ranks.run(resume) == [[4, 5]] * size


def test_a_signal_to_a_rank_that_waits_for_another_to_read_forward_ends_both(two_ranks, tmp_path):
    def fit(resumes):
        run = trainer(tmp_path, max_steps=6)

        class Waiting:
            def __iter__(self):
                for number in itertools.count():
                    if resumes and (rank(), number) == (0, 3):
                        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR1)).start()
                    if resumes and (rank(), number) == (1, 1):
                        wait_for(lambda: run.world.signal_seen)
                    yield [torch.ones(1)]

        if not resumes:
            return fit_until(4, tmp_path, Scalar(), dt.Stream(Waiting(), sharded=True), max_steps=6) and None
        with pytest.raises(SystemExit) as stop:
            run.fit(Scalar(), dt.Stream(Waiting(), sharded=True))
        return stop.value.code, run.step

    two_ranks.run(fit, False)
    assert two_ranks.run(fit, True) == [(128 + signal.SIGUSR1, 4)] * 2


RANK_SCRIPT = """
import os, pathlib, sys, time
parent = os.getppid()
pathlib.Path("started-" + os.environ["RANK"]).touch()
while os.getppid() == parent:
    time.sleep(0.02)
import dtrainer
dtrainer.Trainer("run", device="cpu")
"""


def test_ranks_whose_torchrun_was_killed_before_they_imported_dtrainer_end_themselves(jobs, tmp_path):
    (script := tmp_path / "script.py").write_text(RANK_SCRIPT)
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    with (output := tmp_path / "output.txt").open("w") as file:
        command = [sys.executable, "-m", "torch.distributed.run", *options, script]
        torchrun = subprocess.Popen(command, cwd=jobs.folder, stdout=file, stderr=file, start_new_session=True)
    wait_for(lambda: len(list(jobs.folder.glob("started-*"))) == 2)
    torchrun.kill()
    torchrun.wait()
    jobs.leave_no_process()
    assert output.read_text().count("torchrun has gone") == 2 and "Traceback" not in output.read_text()


def test_a_rank_whose_torchrun_dies_while_it_waits_for_the_others_ends_itself(jobs):
    def as_torchrun():
        os.environ.update(TORCHELASTIC_RUN_ID="none", WORLD_SIZE="2")
        if not os.fork():
            threading.Timer(0.3, Path("joining").touch).start()
            dt.Trainer("run", device="cpu")
        wait_for(Path("joining").exists)

    job = jobs.fork(as_torchrun, size=1).succeeds()
    jobs.leave_no_process()
    assert "torchrun has gone" in job.output
