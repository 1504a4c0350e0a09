"""Kills, damaged files and full disks lose no work, and the run folder has one live run at a time."""

import os
import re
import resource
import signal
import time
import warnings
from pathlib import Path

import psutil
import pytest
import torch
from jobs import (
    Net,
    after,
    checkpoint,
    hold,
    hook,
    loader,
    once_saved,
    outcome,
    saved_steps,
    send,
    train,
    wait_for,
    when,
)
from small_disk import SmallDisk, fill_disk

import dtrainer as dt
from dtrainer.boxes import Box
from dtrainer.checkpoint.format import DamagedError, Read
from dtrainer.checkpoint.single_file import torch_file
from dtrainer.checkpoint.single_file.torch_reader import TorchReader
from dtrainer.errors import SaveError
from dtrainer.storage import open_file


@pytest.fixture
def small_disk(jobs):
    """The run folder is a file system of its own, of 1 MiB."""
    with SmallDisk(jobs.run_dir):
        yield


def free_disk():
    Path("run/filler").unlink()


def free_disk_after_a_failed_save(warning, *_):
    if "could not be saved" in str(warning):
        free_disk()


def steps_of(run_dir, phase):
    return [row["step"] for row in outcome(run_dir)["jsonl"] if row["phase"] == phase]


def test_a_kill_during_a_validation_leaves_one_row_for_each(jobs):
    model = lambda: Net(in_validation=when(4, once_saved(3, send(signal.SIGKILL)), on=0))  # noqa: E731
    jobs.fork(lambda: train(model=model(), checkpoint_every="3 steps")).ends_with(-9, 1)
    jobs.resume_exactly(3)
    assert steps_of(jobs.run_dir, "val") == [4, 8, 12]


def test_rows_after_the_checkpoint_and_torn_lines_are_cut(jobs):
    settings = {"max_steps": 8, "log_every": "1 step"}
    kill = after(7, once_saved(4, send(signal.SIGKILL)))
    jobs.fork(lambda: train(kill, **settings)).ends_with(-9, -9)
    assert steps_of(jobs.run_dir, "train") == [1, 2, 3, 4, 5, 6]
    for name in ("metrics.jsonl", "metrics.csv"):
        os.truncate(jobs.run_dir / name, (jobs.run_dir / name).stat().st_size - 20)
    jobs.fork(lambda: train(**settings)).succeeds()
    assert steps_of(jobs.run_dir, "train") == [1, 2, 3, 4, 5, 6, 7, 8]
    assert [int(row["step"]) for row in outcome(jobs.run_dir)["csv"]] == [1, 2, 3, 4, 4, 5, 6, 7, 8, 8]


def test_a_kill_halfway_through_a_write_leaves_no_broken_checkpoint(jobs):
    def die_at_half_a_checkpoint():
        half = Path("run/checkpoints/step-00000004.pt").stat().st_size // 2
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (half, half))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)

    jobs.fork(lambda: train(after(7, once_saved(4, die_at_half_a_checkpoint), on=0))).ends_with(-signal.SIGXFSZ, 1)
    (partial,) = jobs.run_dir.glob("checkpoints/.*")
    assert partial.stat().st_size > 0 and saved_steps(jobs.run_dir) == [4]
    assert "damaged" not in jobs.resume_exactly(4).output
    assert not list(jobs.run_dir.glob("checkpoints/.*"))


@pytest.mark.slow
def test_any_flipped_byte_or_cut_is_found_or_harmless(tmp_path):
    path, state = tmp_path / "step.pt", {"format": 1, "step": 3, "model": {"weight": torch.arange(1.0, 9.0)}}
    torch_file.save(state, *open_file(path), lambda: None)
    whole, found = path.read_bytes(), 0

    def flipped(at, mask):
        return whole[:at] + bytes([whole[at] ^ mask]) + whole[at + 1 :]

    flips = [flipped(at, mask) for at in range(len(whole)) for mask in (0xFF, 1 << at % 8)]
    for damaged in flips + [whole[:length] for length in range(len(whole))]:
        path.write_bytes(damaged)
        try:
            with TorchReader(*open_file(path), lambda: None) as reader:
                reader.verify()
                loaded, (saved,) = reader.load()
                reader.fill([Read(saved, Box.whole(saved.shape), weight := torch.empty(8))])
        except DamagedError:
            found += 1
        else:
            assert len(damaged) == len(whole)
            assert loaded["model"].pop("weight") is saved and torch.equal(weight, state["model"]["weight"])
            assert loaded == {**state, "model": {}}
    assert found > len(whole)


@pytest.mark.parametrize("damage", ["flip", "cut"])
def test_a_resume_passes_over_a_damaged_checkpoint_and_refuses_if_all_are(jobs, damage):
    def spoil(step):
        path = jobs.run_dir / f"checkpoints/step-{step:08d}.pt"
        content = bytearray(path.read_bytes())
        content[content.index(torch.load(path)["model"]["net.0.weight"].numpy().tobytes())] ^= 1
        path.write_bytes(content if damage == "flip" else content[:-30])

    jobs.fork(train).succeeds()
    spoil(12)
    assert "step-00000012.pt is damaged" in jobs.resume_exactly(8).outputs[0]

    spoil(8)
    spoil(12)
    before = {path: path.read_bytes() for path in jobs.run_dir.rglob("*.*")}
    job = jobs.fork(train).ends_with(1, 1)
    assert all("Every checkpoint in run/checkpoints is damaged" in output for output in job.outputs)
    assert {path: path.read_bytes() for path in jobs.run_dir.rglob("*.*")} == before


def test_on_a_full_disk_training_continues_and_no_row_is_lost(jobs, small_disk):
    def script():
        # So many rows that they need more blocks than the files have.
        settings = {"max_epochs": 20, "log_every": "1 step"}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train(after(5, once_saved(4, fill_disk), on=0), after(60, check_and_free, on=0), **settings)
        print(*(warning.message for warning in caught), sep="\n")
        train(run_dir="roomy", **settings)

    def check_and_free():
        assert saved_steps(Path("run")) == [4] and checkpoint(Path("run"))["step"] == 4
        free_disk()

    output = jobs.fork(script).succeeds().output
    assert "A checkpoint could not be saved in run/checkpoints: [Errno 28] No space left" in output
    assert "Cannot write the metrics files: [Errno 28]" in output
    assert outcome(jobs.run_dir) == outcome(jobs.folder / "roomy")


def test_a_failed_save_is_tried_again(jobs, small_disk):
    def script():
        def pace(trainer):
            time.sleep(0.1)
            if len(saved_steps(Path("run"))) == 2:
                trainer.stop()

        warnings.showwarning = free_disk_after_a_failed_save
        asks = [hook("on_step_end", lambda trainer: trainer.step in (1, 3) and trainer.request_save())]
        asks += [after(2, once_saved(1, fill_disk)), hook("on_step_end", pace)]
        trainer = train(*asks, max_epochs=200, checkpoint_every=None, keep_checkpoints=9)
        assert 3 < saved_steps(Path("run"))[1] < trainer.step < 800

    jobs.fork(script, size=None).succeeds()


def test_a_failed_last_save_is_an_error_and_the_best_and_older_checkpoints_stay(jobs, small_disk):
    class Improving(Net):
        def validation_step(self, batch):
            self.log("val_loss", -self.trainer.step)

    def script(*callbacks):
        train(dt.KeepBest("val_loss"), *callbacks, model=Improving(), keep_checkpoints=1)

    def on_a_full_disk():
        def wait_and_fill():
            wait_for(Path("run/checkpoints/best.pt").exists)
            fill_disk()

        with pytest.raises(SaveError, match=r"of step 12, could not be saved .* No space left"):
            script(after(5, wait_and_fill, on=0))
        with pytest.raises(ValueError, match=r"Cannot use the run folder run: .* No space left.* Free some space"):
            script()

    jobs.fork(on_a_full_disk).succeeds()
    assert [checkpoint(jobs.run_dir, name)["step"] for name in ("best.pt", "last.pt")] == [4, 4]
    (jobs.run_dir / "filler").unlink()
    jobs.fork(script).succeeds()
    assert saved_steps(jobs.run_dir) == [12]
    assert outcome(jobs.run_dir)["weights"] == jobs.uninterrupted()["weights"]


def test_the_best_checkpoint_survives_when_the_save_of_a_better_one_fails(jobs, small_disk):
    class Scored(Net):
        def validation_step(self, batch):
            self.log("val_loss", {4: 2.0, 8: 1.0}.get(self.trainer.step, 3.0))

    def script():
        def fill_until_warned(trainer):
            if trainer.step == 5:
                wait_for(Path("run/checkpoints/best.pt").exists)
                fill_disk()

        warnings.showwarning = free_disk_after_a_failed_save
        train(dt.KeepBest("val_loss"), hook("on_step_end", fill_until_warned), model=Scored(), keep_checkpoints=1)

    jobs.fork(script, size=None).succeeds()
    assert saved_steps(jobs.run_dir) == [4, 12]
    assert checkpoint(jobs.run_dir, "best.pt")["step"] == 4


def test_a_second_live_run_is_refused_and_a_dead_one_holds_no_lock(jobs):
    def script():
        def leave_a_child():
            if not os.fork():
                time.sleep(1000)

        train(after(1, leave_a_child), hold(5), data=loader(num_workers=1))

    first = jobs.fork(script, size=None).reaches(jobs.folder / "held")
    second = jobs.fork(train).ends_with(1, 1)
    assert all(f"in use by a live run (process {first.processes[0].pid} on" in text for text in second.outputs)

    children = psutil.Process(first.processes[0].pid).children()
    first.processes[0].kill()
    wait_for(lambda: len(jobs.alive()) == 1)
    jobs.fork(train, size=None).succeeds()
    assert jobs.alive()[0] in children
    jobs.alive()[0].kill()
    assert outcome(jobs.run_dir) == jobs.uninterrupted(size=None)


def test_validate_and_then_fit_are_one_run_to_loggers(jobs):
    class Noting(dt.Logger):
        def start(self, run):
            print(f"id {run.run_id}", flush=True)

        def log_row(self, row):
            pass

    def script():
        dt.Trainer("run", loggers=[Noting()]).validate(Net(), loader())
        train(loggers=[Noting()])

    ids = re.findall(r"id \w{32}", jobs.fork(script, size=None).succeeds().output)
    assert len(ids) == 2 and ids[0] == ids[1]
