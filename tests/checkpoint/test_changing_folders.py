"""A run keeps saving when its folder is deleted or moved, or is on a file system that lacks something."""

import errno
import fcntl
import os
import shutil

import pytest
from jobs import saved_steps, wait_for
from small_disk import SmallDisk, fill_disk
from toys import At, Scored, checkpoint, column, csv_rows, numbers, rows, trainer

import dtrainer as dt
from dtrainer.calls import run_folder
from dtrainer.checkpoint import checkpointer, retrying_file
from dtrainer.errors import SaveError
from dtrainer.storage.local import LocalStorage

SCORES = [3.0, 1.0, 2.0, 4.0, 2.5, 6.0]


def fit(run_dir, *callbacks, **settings):
    settings = {"max_steps": 6, "validate_every": "1 step", "log_every": "1 step", **settings}
    settings.setdefault("checkpoint_every", "1 step")
    run = trainer(run_dir, callbacks=[dt.KeepBest("val_loss"), *callbacks], **settings)
    run.fit(Scored(SCORES), numbers(20, 1), numbers(1, 1))
    return run


def in_step_4(action):
    def act(trainer):
        if trainer.world.is_main:
            wait_for(lambda: saved_steps(trainer.local_dir) == [2, 3])
            action(trainer.local_dir)

    return At(4, act)


def fail(number):
    def failing(*_, **__):
        raise OSError(number, os.strerror(number))

    return failing


def test_a_relative_run_dir_stays_the_same_folder_after_chdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    run = fit("run", At(1, lambda _: os.chdir(elsewhere)))
    assert run.validate(run.model, numbers(1, 1), checkpoint="best") == {"val_loss": 1.0}
    assert (checkpoint(tmp_path / "run")["step"], os.listdir(elsewhere)) == (6, [])


def test_a_run_dir_outside_the_working_directory_stays_when_that_is_deleted(tmp_path, monkeypatch):
    (code := tmp_path / "code").mkdir()
    monkeypatch.chdir(code)
    fit("../run", At(1, lambda _: code.rmdir()))
    assert checkpoint(tmp_path / "run")["step"] == 6 and not code.exists()


def test_a_passing_error_in_listing_the_checkpoints_is_tried_again(tmp_path, monkeypatch):
    fit(tmp_path, max_steps=3)
    failures, list_folder = [errno.EIO] * 2, LocalStorage.list

    def list_later(storage, folder):
        return fail(failures.pop())() if folder and failures else list_folder(storage, folder)

    monkeypatch.setattr(retrying_file, "RETRY_DELAYS_S", (0.0, 0.0))
    monkeypatch.setattr(LocalStorage, "list", list_later)
    assert len(fit(tmp_path).model.seen) == 3 and not failures


EDITS = {
    "deleted": shutil.rmtree,
    "moved": lambda folder: folder.rename(folder.with_name("moved")),
    "emptied": lambda folder: [shutil.rmtree(path) if path.is_dir() else path.unlink() for path in folder.iterdir()],
    "parent deleted": lambda folder: shutil.rmtree(folder.parent),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_lost_folder_is_made_again_with_whole_metrics_files(ranks, tmp_path, edit):
    folder = tmp_path / "runs/a"
    ranks.run(lambda: fit(folder, in_step_4(EDITS[edit])) and None)
    assert [column(folder, phase, "step") for phase in ("train", "val")] == [[1, 2, 3, 4, 5, 6]] * 2
    assert len(csv_rows(folder)) == 12 and (folder / "launches.jsonl").exists()
    assert checkpoint(folder)["step"] == 6
    assert checkpoint(folder, "best.pt")["step"] == 5  # The best of those that were not lost.
    if edit == "moved":
        assert checkpoint(tmp_path / "runs/moved", "best.pt")["step"] == 2


@pytest.mark.parametrize("name", ["metrics.jsonl", "metrics.csv", "checkpoints", ".run_id", ".lock"])
def test_a_lost_part_of_the_folder_is_made_again(tmp_path, name):
    def remove(folder):
        (shutil.rmtree if name == "checkpoints" else os.unlink)(folder / name)

    fit(tmp_path, in_step_4(remove))
    assert len(rows(tmp_path)) == len(csv_rows(tmp_path)) == 12
    assert checkpoint(tmp_path)["step"] == 6 and (tmp_path / "checkpoints/best.pt").exists()


def test_a_lost_folder_is_made_again_even_if_no_save_is_due(tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "MISSING_WAIT_S", 0.0)
    folder = tmp_path / "run"
    delete, check = At(2, lambda _: shutil.rmtree(folder)), At(5, lambda _: wait_for(lambda: saved_steps(folder)))
    run = trainer(folder, max_steps=6, log_every="1 step", checkpoint_every=None, callbacks=[delete, check])
    with pytest.warns(UserWarning, match="was deleted or moved, so it is made again"):
        run.fit(Scored(SCORES), numbers(20, 1))
    assert saved_steps(folder)[0] < 6


@pytest.mark.parametrize("number", [errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_file_system_without_links_and_locks(tmp_path, monkeypatch, number):
    monkeypatch.setattr(os, "symlink", fail(number))
    monkeypatch.setattr(fcntl, "lockf", fail(errno.ENOLCK if number == errno.EPERM else number))
    with pytest.warns(UserWarning, match="cannot have symbolic links"):
        fit(tmp_path, max_steps=3)
        run = fit(tmp_path)
    assert len(run.model.seen) == 3 and not any(path.is_symlink() for path in tmp_path.rglob("*"))
    scores = [run.validate(run.model, numbers(1, 1), checkpoint=which)["val_loss"] for which in ("best", "last")]
    assert scores == [1.0, 6.0]


@pytest.mark.parametrize(
    ("number", "advice"),
    [
        (errno.ENOSPC, "Free some space"),
        (errno.EROFS, "Make the folder writable"),
        (errno.EIO, "Check the file system"),
    ],
)
def test_the_advice_fits_the_error(tmp_path, monkeypatch, number, advice):
    breaks = At(6, lambda _: monkeypatch.setattr(LocalStorage, "write", fail(number)))
    with pytest.raises(SaveError, match=f"{os.strerror(number)}. No older one was deleted. {advice}"):
        fit(tmp_path, breaks)


def test_the_retry_delay_doubles_and_starts_again_after_a_success(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpointer, "_FIRST_RETRY_S", 100.0)
    write = LocalStorage.write

    def write_some(storage, name):
        return fail(errno.EIO)() if name.endswith(("1.pt", "2.pt", "4.pt")) else write(storage, name)

    monkeypatch.setattr(LocalStorage, "write", write_some)
    with pytest.warns(UserWarning) as caught:
        fit(tmp_path)
    delays = [str(each.message).split()[-2] for each in caught if "could not be saved" in str(each.message)]
    assert delays == ["100", "200", "100"]


def evaluate_best(run_dir):
    run, model = trainer(run_dir), Scored(SCORES)
    scores = run.validate(model, numbers(1, 1), checkpoint="best") | run.test(model, numbers(3, 3), checkpoint="best")
    assert scores == {"val_loss": 1.0, "test_loss": 1.0}
    assert run.predict(model, numbers(2, 2), checkpoint="best")[0].tolist() == [0, 2]


def test_the_best_checkpoint_of_a_live_run_can_be_evaluated(tmp_path, capfd):
    fit(tmp_path, in_step_4(evaluate_best))
    assert capfd.readouterr().err.count("or sent to loggers, because a live run is using it") == 2
    assert len(rows(tmp_path)) == 12 and checkpoint(tmp_path)["step"] == 6


@pytest.mark.parametrize("edit", ["moved", "without its lock"])
def test_an_evaluation_never_stops_a_live_run(tmp_path, edit):
    def edit_and_evaluate(folder):
        path = shutil.copy(folder / "checkpoints/step-00000003.pt", tmp_path)
        EDITS["moved"](folder) if edit == "moved" else (folder / ".lock").unlink()
        trainer(folder).validate(Scored(SCORES), numbers(1, 1), checkpoint=path)

    fit(tmp_path / "run", in_step_4(edit_and_evaluate))
    assert column(tmp_path / "run", "val", "step") == [1, 2, 3, 4, 5, 6] and checkpoint(tmp_path / "run")["step"] == 6
    (launch,) = (tmp_path / "run/launches.jsonl").read_text().splitlines()
    assert (tmp_path / "run/.run_id").read_text() in launch


def test_a_run_can_resume_during_an_evaluation(tmp_path):
    class Resuming(dt.Callback):
        def on_validation_start(self, trainer):
            fit(tmp_path)

    fit(tmp_path, max_steps=3)
    trainer(tmp_path, callbacks=[Resuming()]).validate(Scored(SCORES), numbers(1, 1), checkpoint="best")
    assert column(tmp_path, "val", "step") == [1, 2, 3, 4, 5, 6, 2]


def test_an_evaluation_names_the_token_of_a_job_that_may_be_dead(tmp_path, capfd):
    fit(tmp_path)
    (token := tmp_path / f".owner-{2**62}-7-elsewhere").touch()
    evaluate_best(tmp_path)
    assert f"process 7 on elsewhere may be using it. If that has ended, delete {token}." in capfd.readouterr().err
    token.unlink()
    evaluate_best(tmp_path)
    assert len(rows(tmp_path)) == 14


@pytest.mark.parametrize("how", ["read-only", "full"])
def test_the_best_checkpoint_in_a_folder_that_cannot_be_written_can_be_evaluated(tmp_path, capfd, how):
    with SmallDisk(tmp_path / "run") as disk:
        fit(disk.path)
        # A row would still fit into the rest of the file's last block.
        lines, block_bytes = (disk.path / "metrics.jsonl").read_bytes(), os.statvfs(disk.path).f_bsize
        (disk.path / "metrics.jsonl").write_bytes(b" " * (-len(lines) % block_bytes) + lines)
        fill_disk(disk.path) if how == "full" else disk.make_read_only()
        before = rows(disk.path)
        evaluate_best(disk.path)
        assert capfd.readouterr().err.count("No row is added to") == 2
        assert rows(disk.path) == before


def test_rows_with_ever_new_names_do_not_rewrite_the_csv_each_time(tmp_path, monkeypatch):
    # With this clock a rewrite takes a second, and a step a tenth of that.
    now_s, rewrites, write_text = [0.0], [], LocalStorage.write_text

    def slowly(storage, name):
        now_s[0] += 1.0
        rewrites.append(name)
        return write_text(storage, name)

    class Naming(Scored):
        def training_step(self, batch):
            now_s[0] += 0.1
            self.log(f"name{self.trainer.step}", 1.0)
            return self.weight * 1

    monkeypatch.setattr(LocalStorage, "write_text", slowly)
    monkeypatch.setattr("dtrainer.metrics.csv_file.time", type("Clock", (), {"monotonic": lambda: now_s[0]}))
    trainer(tmp_path, max_steps=60, log_every="1 step").fit(Naming([]), numbers(60, 1))
    assert len(rewrites) < 5
    assert [row[f"name{step}"] for step, row in enumerate(csv_rows(tmp_path))] == ["1.0"] * 60
