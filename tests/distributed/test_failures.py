"""Ranks that raise, die or stall end the job with a message that names them. Slow ones that work do not."""

import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from jobs import Net, after, hook, loader, once_saved, outcome, rank, saved_steps, send, train, wait_for, when

import dtrainer as dt
from dtrainer.checkpoint.single_file import torch_file
from dtrainer.distributed import launcher
from dtrainer.distributed.stalls import RankStatus, StatusHistory, find_stall
from dtrainer.errors import RankError

TIMEOUT = "3 s"
LONGER_S = 6


def fail():
    raise OSError("the data is gone")


def stuck_here():
    time.sleep(1000)


def slowly():
    time.sleep(LONGER_S / 12)


@pytest.mark.parametrize("culprit", [0, 2])
def test_a_rank_that_raises_ends_the_others_with_its_error(jobs, culprit):
    job = jobs.fork(lambda: train(model=Net(when(5, fail, on=culprit))), 3).ends_with(1, 1, 1)
    assert f"rank {culprit} raised OSError after step 5: the data is gone" in job.outputs[1]
    assert "in fail" in job.outputs[culprit]
    assert saved_steps(jobs.run_dir) == [4], "a write that has begun is finished"


def test_a_rank_that_catches_its_error_alone_does_not_leave_the_others_waiting(jobs):
    def script():
        with pytest.raises(OSError):
            train(after(5, fail, on=1))
        wait_for(Path("done").exists)

    job = jobs.fork(script).wait([0])
    (jobs.folder / "done").touch()
    job.ends_with(1, 0)
    assert "rank 1 raised OSError after step 5" in job.outputs[0]


def test_a_rank_in_work_without_a_limit_does_not_outlast_the_error_of_another(jobs):
    class Data(dt.DataModule):
        def prepare_data(self):
            fail() if rank() else stuck_here()

    def script():
        os.environ["LOCAL_RANK"] = "0"  # as on two machines
        dt.Trainer("run", max_steps=1).fit(Net(), datamodule=Data())

    assert "rank 1 raised OSError" in jobs.fork(script).ends_with(1, 1).outputs[0]


def test_a_stuck_rank_whose_torchrun_has_gone_ends_itself(jobs):
    def as_torchrun():
        os.environ["TORCHELASTIC_RUN_ID"] = "none"
        if not os.fork():
            train(after(2, Path("stuck").touch), after(2, stuck_here))
        wait_for(Path("stuck").exists)

    job = jobs.fork(as_torchrun, size=1).succeeds()
    jobs.leave_no_process()
    assert "torchrun has gone, so this rank ends too" in job.output


@pytest.mark.parametrize(("culprit", "own_store"), [(0, False), (1, False), (0, True)])
def test_a_rank_that_dies_is_named_and_takes_its_workers_along(jobs, culprit, own_store):
    kill = after(6, once_saved(4, send(signal.SIGKILL)), on=culprit)
    job = jobs.fork(lambda: train(kill, data=loader(num_workers=1)), own_store=own_store).wait()
    assert (job.statuses[culprit], job.statuses[1 - culprit]) == (-9, 1)
    assert ("rank 0 or its machine is gone" if own_store else f"rank {culprit} died") in job.output
    jobs.resume_exactly(4)


def test_a_worker_that_has_not_yet_started_ends_with_its_rank(jobs):
    def script():
        def kill_the_rank():
            parent = os.getppid()
            os.kill(parent, signal.SIGKILL)
            wait_for(lambda: os.getppid() != parent)

        os.register_at_fork(after_in_child=kill_the_rank)
        train(data=loader(num_workers=1))

    jobs.fork(script, size=None).ends_with(-9)
    jobs.leave_no_process()


def test_a_worker_that_is_stopped_as_it_starts_is_a_stall_and_is_not_left_behind(jobs):
    def script():
        os.register_at_fork(after_in_child=send(signal.SIGSTOP))
        train(data=loader(num_workers=1), timeout=TIMEOUT)

    assert "was loading a training batch" in jobs.fork(script, size=1).ends_with(1).output
    jobs.leave_no_process()


def test_a_worker_that_dies_ends_the_job(jobs):
    def kill_the_worker():
        if rank() == 1:
            send(signal.SIGKILL)()

    job = jobs.fork(lambda: train(data=loader(kill_the_worker, num_workers=1))).ends_with(1, 1)
    assert "rank 1 raised RuntimeError after step 0: DataLoader worker" in job.outputs[0]


def test_an_error_that_all_ranks_catch_leaves_them_fit_for_another_run(jobs):
    def script():
        for callbacks, model in (([after(5, fail)], Net()), ([], Net(when(6, fail)))):
            with pytest.raises(OSError):
                train(*callbacks, model=model)
        # Long enough for the watchdog to act on an old alarm.
        train(after(9, lambda: time.sleep(4), on=0))

    jobs.fork(script).succeeds()
    assert outcome(jobs.run_dir) == jobs.uninterrupted()


@pytest.mark.parametrize("backend", [None, "gloo"])
def test_a_group_that_the_caller_made_is_used_watched_and_left_alone(jobs, backend):
    def script():
        number = int(os.environ.pop("RANK"))
        dist.init_process_group(backend, init_method=f"file://{Path.cwd()}/store", rank=number, world_size=2)
        group = dist.group.WORLD
        train()
        total = torch.ones(1)
        dist.all_reduce(total)
        assert dist.group.WORLD is group and total == 2
        train(after(2, stuck_here if number else list), run_dir="second", timeout=TIMEOUT)

    job = jobs.fork(script).ends_with(1, 1)
    assert "rank 1 stalled" in job.outputs[0]
    assert outcome(jobs.run_dir) == jobs.uninterrupted()


def stall(place, culprit):
    stop_here = when(2, stuck_here, on=culprit)
    if place == "in training_step":
        train(model=Net(stop_here), timeout=TIMEOUT)
    elif place == "loading a training batch":
        trainers = []
        note = hook("on_fit_start", trainers.append)
        train(note, data=loader(lambda: stop_here(trainers[0])), timeout=TIMEOUT)
    else:
        train(hook("on_step_end", stop_here), timeout=TIMEOUT)


@pytest.mark.parametrize(
    ("place", "culprit"),
    [("in training_step", 0), ("loading a training batch", 2), ("in a callback's on_step_end", 1)],
)
def test_the_watchdog_names_the_stalled_rank_with_its_step_and_stack(jobs, place, culprit):
    job = jobs.fork(lambda: stall(place, culprit), 3).ends_with(1, 1, 1)
    for output in job.outputs:
        assert f"rank {culprit} stalled" in output
        assert f"Rank {culprit} had finished step 2 and was {place}" in output
        assert "in stuck_here" in output


def test_the_watchdog_names_all_ranks_when_all_stall(jobs):
    job = jobs.fork(lambda: stall("in training_step", None)).ends_with(1, 1)
    assert all("ranks 0, 1 stalled" in output and output.count("in stuck_here") == 2 for output in job.outputs)


@pytest.mark.parametrize("culprit", [0, 1])
def test_the_watchdog_names_a_rank_that_is_stopped_inside_a_collective(jobs, culprit):
    def meet_while_one_is_stopped():
        # The culprit begins the collective and is stopped, so it has begun as many as the other.
        if rank() == culprit:
            dist.all_reduce(torch.ones(2**22), async_op=True)
            time.sleep(1)
            send(signal.SIGSTOP)()
        wait_for(lambda: psutil.Process(int(Path(f"pid-{culprit}").read_text())).status() == psutil.STATUS_STOPPED)
        dist.all_reduce(torch.ones(2**22))

    def script():
        Path(f"pid-{rank()}").write_text(str(os.getpid()))
        train(after(2, meet_while_one_is_stopped), timeout="6 s")

    job = jobs.fork(script).wait([1 - culprit])
    job.processes[culprit].kill()
    assert f"rank {culprit} stalled" in job.outputs[1 - culprit]
    assert "It does not answer" in job.outputs[1 - culprit]


def test_a_stopped_rank_is_named_though_its_silence_was_noticed_late():
    waiting, stopped = RankStatus(0, idle_s=601, collectives=7), RankStatus(1, silent_s=540, collectives=7)
    assert find_stall([waiting, stopped], 600).startswith("rank 1 stalled")


def test_time_spent_waiting_for_a_rank_at_work_does_not_count_afterwards():
    history = StatusHistory()
    for now_s, collectives, verdict in ((900, 6, None), (901, 7, None), (1502, 7, "rank 0 stalled")):
        statuses = [RankStatus(0, now_s, 7, idle_s=now_s), RankStatus(1, now_s, collectives)]
        history.update(statuses, now_s)
        found = find_stall(statuses, 600)
        assert (found and found[:14]) == verdict


@pytest.mark.parametrize(
    ("behind", "ahead", "named"),
    [
        ({"gpu_is_busy": False}, {"gpu_is_busy": True}, "rank 0 stalled"),
        ({"gpu_is_busy": True}, {"gpu_is_busy": False, "in_collective": True}, "rank 0 stalled"),
        ({"gpu_is_busy": True}, {"gpu_is_busy": True}, "ranks 0, 1 stalled"),
        ({"gpu_is_busy": True, "holds_gil": True}, {"gpu_is_busy": False}, "rank 1 stalled"),
        ({"gpu_is_busy": True, "holds_gil": True}, {"gpu_is_busy": False, "in_collective": True}, "rank 0 stalled"),
    ],
)
def test_the_state_of_the_gpus_corrects_the_count_of_collectives(behind, ahead, named):
    statuses = [RankStatus(0, collectives=6, idle_s=601, **behind), RankStatus(1, collectives=7, idle_s=601, **ahead)]
    StatusHistory().update(statuses, 0)
    assert find_stall(statuses, 600).startswith(named)


def test_a_dead_child_of_torchrun_that_is_no_rank_does_not_hide_the_ranks(jobs):
    def as_torchrun():
        os.environ["TORCHELASTIC_RUN_ID"], launcher._parent_pid = "none", os.getpid()
        old_guard = subprocess.Popen(["true"])
        wait_for(lambda: psutil.Process(old_guard.pid).status() == psutil.STATUS_ZOMBIE)
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={**os.environ, "RANK": "1"}) as other_rank:
            wait_for(psutil.Process(other_rank.pid).environ)
            ranks = launcher.LocalRanks()
        assert ranks.dead() == [1]

    jobs.fork(as_torchrun, size=None).succeeds()


def test_a_rank_that_stays_in_the_script_is_named(jobs):
    def script():
        trainer = dt.Trainer("run", timeout=TIMEOUT)
        wait_for(lambda: rank() == 1)
        trainer.world.barrier()

    job = jobs.fork(script).wait([1])
    job.processes[0].kill()
    assert "Rank 0 had finished step 0 and was in the script, outside the trainer's calls" in job.outputs[1]


def compile_with(work):
    def backend(graph, _):
        work()
        return graph

    return lambda: torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))


def test_a_compile_that_makes_no_progress_is_a_stall(jobs):
    job = jobs.fork(lambda: train(after(2, compile_with(stuck_here), on=1), timeout="8 s")).ends_with(1, 1)
    assert "rank 1 stalled" in job.outputs[0]


def long_validation():
    class Uneven(Net):
        def validation_step(self, batch):
            slowly()
            self.log("slept", 1.0)

    batches = dt.Stream([torch.zeros(1)] * (12 if rank() else 1), sharded=True)
    dt.Trainer("run", max_steps=1, num_sanity_val_steps=0, timeout=TIMEOUT).fit(Uneven(), loader(), batches)


def slow_save():
    write, delays = torch_file._ChunkWriter.write, [slowly] * 12

    def slow_write(*arguments):
        (delays.pop() if delays else list)()
        return write(*arguments)

    torch_file._ChunkWriter.write = slow_write
    train(max_steps=1, timeout=TIMEOUT)
    assert rank() or not delays


def long_prepare_data():
    class Data(dt.DataModule):
        def prepare_data(self):
            time.sleep(LONGER_S)

        def train_dataloader(self):
            return loader()

    dt.Trainer("run", max_steps=1, timeout=TIMEOUT).fit(Net(), datamodule=Data())


def long_read_forward():
    class Batches:
        delay_s = 0

        def __iter__(self):
            time.sleep(self.delay_s)
            yield from loader()

    batches = Batches()
    for steps in (2, 3):
        trainer = dt.Trainer("run", max_steps=steps, checkpoint_every="9 steps", timeout=TIMEOUT)
        trainer.fit(Net(), dt.Stream(batches, sharded=True))
        batches.delay_s = LONGER_S * rank()
    assert trainer.step == 3


def long_compile():
    def work():
        for _ in range(LONGER_S * 10):
            end_s = time.thread_time() + 0.03
            while time.thread_time() < end_s:
                pass
            time.sleep(0.07)

    train(after(1, compile_with(work), on=1), max_steps=2, timeout="4 s")


@pytest.mark.parametrize("script", [long_validation, slow_save, long_prepare_data, long_read_forward, long_compile])
def test_long_work_that_makes_progress_is_no_stall(jobs, script):
    jobs.fork(script).succeeds()


def test_a_bad_setting_or_a_wrong_use_is_refused_on_all_ranks_before_any_training(jobs):
    def script():
        with pytest.raises(ValueError, match="max_epochs is -1; expected"):
            train(max_epochs=-1)
        with pytest.raises(TypeError, match=r"expected an instance of dt\.Module"):
            train(model=torch.nn.Linear(1, 1))
        with pytest.raises(ValueError, match="Cannot open the checkpoint nowhere"):
            train(resume="nowhere.pt")

    jobs.fork(script).succeeds()
    assert not jobs.run_dir.exists()


def test_the_sigterm_that_follows_a_death_keeps_no_rank_from_naming_it_and_cleaning_up(jobs):
    class Signalled(dt.Logger):
        def log_row(self, row):
            pass

        def close(self):
            send(signal.SIGTERM)()

    def script():
        as_torchrun = hook("on_exception", lambda *_: send(signal.SIGTERM)())
        with pytest.raises(RankError, match="rank 1 died"):
            train(after(2, send(signal.SIGKILL), on=1), as_torchrun, loggers=[Signalled()])

    jobs.fork(script).ends_with(0, -9)
