"""Signals end a job with an agreed stop and a save, and leave no process."""

import multiprocessing.util
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from jobs import (
    Net,
    after,
    checkpoint,
    hold,
    hook,
    loader,
    outcome,
    rank,
    saved_steps,
    send,
    train,
    wait_for,
    when,
)

import dtrainer as dt
from dtrainer.distributed import signals


def stopped_step(jobs, job, name="SIGTERM"):
    """The step of the one checkpoint that a signal after step 4 added. The row at step 6 is a sync point."""
    assert saved_steps(jobs.run_dir) in ([4, 5], [4, 6]), job.output
    step = checkpoint(jobs.run_dir)["step"]
    assert f"Stopped by {name}, and saved step {step}" in job.output
    return step


@pytest.mark.parametrize(
    ("name", "target", "size"),
    [("SIGTERM", 0, 2), ("SIGTERM", 1, 2), ("SIGHUP", 1, 2), ("SIGUSR1", 0, 2), ("SIGTERM", 0, None)],
)
def test_a_signal_to_one_rank_stops_all_at_one_step(jobs, name, target, size):
    number = signal.Signals[name]
    note_step = hook("on_exception", lambda trainer, _: Path(f"step-{rank()}").write_text(str(trainer.step)))
    job = jobs.fork(lambda: train(after(5, send(number), on=target), note_step), size)
    job.ends_with(*[128 + number] * (size or 1))
    step = stopped_step(jobs, job, name)
    assert [path.read_text() for path in jobs.folder.glob("step-*")] == [str(step)] * (size or 1)
    jobs.resume_exactly(step, size)


def test_sigint_saves_and_raises_keyboard_interrupt_on_every_rank(jobs):
    def script():
        with pytest.raises(KeyboardInterrupt):
            # One Ctrl-C may arrive twice.
            train(after(5, send(signal.SIGINT), on=1), after(5, send(signal.SIGINT), on=1))
        assert saved_steps(Path("run"))[-1] > 4, "no rank leaves before the save is on disk"

    stopped_step(jobs, jobs.fork(script, 3).succeeds(), "SIGINT")


def test_a_signal_in_a_backward_pass_with_accumulation_saves_at_the_end_of_a_step(jobs):
    def in_step(trainer, loss):
        if trainer.step == 4 and rank() == 1:
            loss.register_hook(lambda _: send(signal.SIGTERM)())

    job = jobs.fork(lambda: train(model=Net(in_step))).ends_with(143, 143)
    step = stopped_step(jobs, job)
    assert checkpoint(jobs.run_dir)["clock"]["batches"] == 4 * (step - 4)
    jobs.resume_exactly(step)


def test_a_signal_cuts_a_validation_short_on_all_ranks_and_the_resume_begins_with_it(jobs):
    def in_validation(trainer):
        if trainer.step == 8:
            with open(f"batches-{rank()}", "a") as file:
                file.write(".")
            if rank() == 1:
                send(signal.SIGTERM)()
            wait_for(lambda: trainer.world.signal_seen)

    jobs.fork(lambda: train(model=Net(in_validation=in_validation))).ends_with(143, 143)
    assert all(path.read_text() == "." for path in jobs.folder.glob("batches-*"))
    assert [row["step"] for row in outcome(jobs.run_dir)["jsonl"] if row["phase"] == "val"] == [4]
    jobs.resume_exactly(8)


@pytest.mark.parametrize("size", [None, 2])
def test_a_later_second_sigint_leaves_at_once(jobs, size):
    # On two ranks, rank 0 waits inside a collective, where Python runs no handler.
    stuck = after(6, lambda: time.sleep(1000), on=(size or 1) - 1)
    job = jobs.fork(lambda: train(hold(5, until=lambda _: True), stuck), size).reaches(jobs.folder / "held")

    def interrupt():
        for process, status in zip(job.processes, job.statuses, strict=True):
            if status is None:
                os.kill(process.pid, signal.SIGINT)
        time.sleep(1.5)
        return None not in job.statuses

    time.sleep(0.5)
    wait_for(interrupt)
    assert 0 not in job.statuses
    assert "KeyboardInterrupt" in job.output or "interrupted again" in job.output
    assert saved_steps(jobs.run_dir) == [4]


def test_a_second_ctrl_c_through_torchrun_leaves_at_once(jobs):
    def note_and_stick():
        Path(f"interrupted-{rank()}").touch()
        time.sleep(1000)

    job = jobs.torchrun(lambda: train(hold(5), after(5, note_and_stick))).reaches(jobs.folder / "held")
    job.processes[0].send_signal(signal.SIGINT)
    job.reaches(jobs.folder / "interrupted-0").reaches(jobs.folder / "interrupted-1")
    time.sleep(2)
    job.processes[0].send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in job.wait().output
    assert "forcefully" not in job.output and saved_steps(jobs.run_dir) == [4]


def test_a_signal_to_every_process_spares_the_workers_until_the_save(jobs):
    def as_slurm_does():
        for process in (*psutil.Process().children(), psutil.Process()):
            process.terminate()
        time.sleep(0.5)

    job = jobs.fork(lambda: train(after(5, as_slurm_does), data=loader(num_workers=2))).ends_with(143, 143)
    jobs.resume_exactly(stopped_step(jobs, job))


def test_a_signal_while_forked_workers_start(jobs):
    def script():
        def arm():
            multiprocessing.util.register_after_fork(Net, lambda _: os.killpg(0, signal.SIGTERM))

        train(after(4, arm, on=1), data=loader(num_workers=2))

    job = jobs.fork(script).ends_with(143, 143)
    jobs.resume_exactly(checkpoint(jobs.run_dir)["step"])
    assert "Stopped by SIGTERM" in job.output


def test_a_signal_while_a_spawned_worker_starts(jobs):
    def signal_the_group():
        wait_for(lambda: any("spawn_main" in " ".join(child.cmdline()) for child in psutil.Process().children()))
        os.killpg(0, signal.SIGTERM)

    def script():
        threading.Thread(target=signal_the_group, daemon=True).start()
        train(data=loader(num_workers=1, multiprocessing_context="spawn"))

    assert "Stopped by SIGTERM" in jobs.python(script).ends_with(143).output


def test_sigterm_to_torchrun_with_two_workers_saves_and_leaves_no_process(jobs):
    job = jobs.torchrun(lambda: train(hold(5), data=loader(num_workers=2))).reaches(jobs.folder / "held")
    assert len(jobs.alive()) == 1 + 2 + 2 + 4, "torchrun, the ranks, their guards and their workers"
    job.processes[0].terminate()
    jobs.resume_exactly(stopped_step(jobs, job.wait()))


def test_ranks_whose_torchrun_was_killed_save_and_end_themselves(jobs):
    job = jobs.torchrun(lambda: train(hold(5), data=loader(num_workers=1))).reaches(jobs.folder / "held")
    job.processes[0].kill()
    jobs.leave_no_process()
    jobs.resume_exactly(stopped_step(jobs, job.wait()))


def test_sharded_ranks_save_without_the_store_of_their_killed_torchrun(jobs):
    def wait_for_signal(trainer):
        if trainer.step == 5:
            Path("held").touch()
            wait_for(lambda: trainer.world.signal_seen)
            trainer.world.barrier()

    job = jobs.torchrun(lambda: train(hook("on_step_end", wait_for_signal), parallel=dt.FSDP()))
    job.reaches(jobs.folder / "held").processes[0].kill()
    jobs.leave_no_process()
    assert "Stopped by SIGTERM, and saved step 5" in job.wait().output
    assert dt.load_weights(jobs.run_dir / "checkpoints/step-00000005")


def test_a_closed_stderr_does_not_keep_a_run_from_its_save(jobs):
    job = jobs.python(lambda: train(hold(5)), stderr=subprocess.PIPE).reaches(jobs.folder / "held")
    job.processes[0].stderr.close()
    job.processes[0].send_signal(signal.SIGHUP)
    job.wait()
    jobs.resume_exactly(5, size=None)
    job.ends_with(129)


def test_the_sigterm_that_follows_the_exit_of_another_rank_lets_the_loggers_close(jobs):
    class Signalled(dt.Logger):
        def log_row(self, row):
            pass

        def close(self):
            send(signal.SIGTERM)()
            Path("closed").touch()

    jobs.fork(lambda: train(after(5, send(signal.SIGTERM), on=1), loggers=[Signalled()])).ends_with(143, 143)
    assert (jobs.folder / "closed").exists()


def test_handlers_are_given_back_and_nohup_is_respected(jobs):
    def script():
        def state():
            descriptor = signal.set_wakeup_fd(-1)
            signal.set_wakeup_fd(descriptor)
            numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
            return descriptor, list(map(signal.getsignal, numbers)), signal.pthread_sigmask(signal.SIG_BLOCK, [])

        own = []
        signal.signal(signal.SIGTERM, lambda *_: own.append("called"))
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        write_end = os.pipe()[1]
        os.set_blocking(write_end, False)
        signal.set_wakeup_fd(write_end)
        before = state()
        with pytest.raises(SystemExit):
            train(after(1, send(signal.SIGTERM)))
        assert state() == before
        with pytest.raises(ZeroDivisionError):
            train(model=Net(when(3, lambda: 1 / 0)))
        assert state() == before
        assert train(after(5, send(signal.SIGHUP)), data=loader(num_workers=1)).finished
        assert state() == before
        assert not own

    jobs.fork(script, size=None).succeeds()


def test_the_interrupt_after_a_save_prints_no_traceback_but_any_other_does(monkeypatch):
    printed = []
    monkeypatch.setattr(sys, "excepthook", lambda kind, error, traceback: printed.append(error))
    with pytest.raises(KeyboardInterrupt) as stopped:
        signals.raise_exit(signal.SIGINT)
    other = KeyboardInterrupt()
    for error in (stopped.value, other):
        sys.excepthook(KeyboardInterrupt, error, None)
    assert printed == [other]
