"""Damage, failed saves, copies and the user's files have the same effects in format 2 as in format 1."""

import contextlib
import errno
import json
import os
import shutil
import signal
import time
import warnings
import zlib
from pathlib import Path
from unittest import mock

import jobs as job_tools
import pytest
import torch
from torch.utils.data import DataLoader
from toys import At, Net, Points, contents, fit_until, trainer

import dtrainer as dt
from dtrainer.checkpoint import retrying_file, shared_reading
from dtrainer.checkpoint.format import DamagedError, ReadError
from dtrainer.checkpoint.formats import SHARDED
from dtrainer.checkpoint.sharded import checked_files
from dtrainer.checkpoint.sharded.manifest import parse_manifest
from dtrainer.errors import FolderTakenError, SaveError
from dtrainer.storage.local import LocalStorage

SETTINGS = {"max_steps": 6, "checkpoint_every": "2 steps", "keep_checkpoints": 2}


def loader():
    return DataLoader(Points(32), 2)


def rank():
    return int(os.environ["RANK"])


def fit(run_dir, *callbacks, parallel=dt.FSDP, **settings):
    """Return the step that the launch started from, and its warnings."""
    started, callback = [], dt.Callback()
    callback.on_fit_start = lambda trainer: started.append(trainer.step)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        settings = SETTINGS | settings
        trainer(run_dir, parallel=parallel(), callbacks=[callback, *callbacks], **settings).fit(
            Net(), loader(), loader()
        )
    return started[0], " ".join(str(each.message) for each in caught if each.category is UserWarning)


def listed(folder):
    return sorted(os.listdir(folder))


def kinds(checkpoint):
    """The files of a checkpoint, without their tokens."""
    return [name.rpartition("-")[0] or name for name in listed(checkpoint)]


WHOLE = ["manifest.json", "shard-00000-of-00002", "shard-00001-of-00002", "state"]


@pytest.fixture(scope="module")
def finished(pools, tmp_path_factory):
    pools[2].run(fit, run_dir := tmp_path_factory.mktemp("finished"))
    return run_dir


@pytest.fixture
def run(finished, tmp_path):
    """A run folder with the checkpoints of steps 4 and 6."""
    return shutil.copytree(finished, tmp_path / "run", symlinks=True)


def assert_same_weights(path, other):
    torch.testing.assert_close(dt.load_weights(path), dt.load_weights(other), rtol=0, atol=1e-12)


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def cut(path):
    path.write_bytes(path.read_bytes()[:-3])


# Damage


@pytest.mark.parametrize("damage", [flip, cut, Path.unlink])
@pytest.mark.parametrize("file", WHOLE)
def test_a_resume_passes_over_a_checkpoint_with_any_damaged_file(two_ranks, finished, run, file, damage):
    damage(*run.glob(f"checkpoints/step-00000006/{file}*"))
    (step, warned), (other_step, _) = two_ranks.run(fit, run)
    assert step == other_step == 4 and "is damaged" in warned
    assert listed(run / "checkpoints") == ["last.pt", "step-00000004", "step-00000006", "step-00000006.damaged"]
    assert_same_weights(run, finished)


def test_if_all_are_damaged_every_rank_says_so_and_nothing_changes(two_ranks, run):
    def refused():
        with pytest.raises(ValueError, match=r"Every checkpoint in .* is damaged"):
            fit(run)

    for path in run.glob("checkpoints/step-*/shard-00001*"):
        flip(path)
    before = contents(run)
    two_ranks.run(refused)
    assert contents(run) == before


def test_an_io_error_on_one_rank_is_raised_on_all_and_is_not_damage(two_ranks, run):
    def refused():
        def read(storage, name):
            if rank() and "shard" in name:
                raise OSError(errno.EIO, "Input/output error")
            return original(storage, name)

        original = LocalStorage.read
        with (
            mock.patch.object(LocalStorage, "read", read),
            mock.patch.object(retrying_file, "RETRY_DELAYS_S", (0,)),
            pytest.raises(ReadError, match=r"shard-00001.* Input/output error.* may be intact"),
        ):
            fit(run)

    before = contents(run)
    two_ranks.run(refused)
    assert contents(run) == before


def test_a_checkpoint_that_cannot_be_reached_is_not_passed_over(run, monkeypatch):
    def stat(path, **options):
        if path.name == newest.name:
            raise OSError(errno.EIO, "Input/output error")
        return original(path, **options)

    newest, original = run / "checkpoints/step-00000006", Path.stat
    monkeypatch.setattr(retrying_file, "RETRY_DELAYS_S", (0,))
    with mock.patch.object(Path, "stat", stat), pytest.raises(ValueError, match="Input/output error"):
        fit(run, parallel=dt.DDP)
    shutil.rmtree(newest)
    newest.symlink_to("/not/mounted")
    with pytest.raises(ValueError, match="step-00000006 is not a complete checkpoint"):
        fit(run, parallel=dt.DDP)


def test_the_ranks_divide_the_verification(two_ranks, run):
    def verified():
        with mock.patch.object(shared_reading, "verify_files", wraps=checked_files.verify_files) as verify:
            trainer(run, parallel=dt.FSDP()).validate(Net(), loader(), checkpoint="last")
        return [record.name.rpartition("-")[0] for record in verify.call_args.args[2]]

    assert two_ranks.run(verified) == [["shard-00000-of-00002", "state"], ["shard-00001-of-00002"]]


def test_any_flipped_bit_of_a_manifest_is_found_or_harmless(finished):
    whole, found = (finished / "checkpoints/last.pt/manifest.json").read_bytes(), 0
    for at, bit in ((at, bit) for at in range(len(whole)) for bit in range(8)):
        try:
            flipped = parse_manifest(whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :], "")
        except DamagedError:
            found += 1
        else:
            assert flipped == parse_manifest(whole, "")
    assert found > 7 * len(whole)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 5}, "has format 5.*Upgrade dtrainer"),
        ({"state": {"name": "../../metrics.jsonl", "size_bytes": 1, "crc32": 1}}, "does not list the files"),
        ({"byteorder": "middle"}, "middle-endian"),
    ],
)
def test_an_intact_manifest_that_cannot_be_used_is_an_error_and_not_damage(run, change, message):
    path = run / "checkpoints/last.pt/manifest.json"
    fields = json.loads(path.read_text()) | change
    del fields["crc32"]
    path.write_text(json.dumps({**fields, "crc32": zlib.crc32(json.dumps(fields, sort_keys=True).encode())}))
    with pytest.raises(ValueError, match=message):
        dt.load_weights(run)


def test_a_checkpoint_that_a_live_run_deletes_during_the_read_is_not_called_damaged(run):
    def delete_and_verify(storage, folder, *arguments):
        if folder.endswith("6"):
            SHARDED.delete(storage, folder)
        verify_files(storage, folder, *arguments)

    verify_files = checked_files.verify_files
    with mock.patch.object(checked_files, "verify_files", delete_and_verify), warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same_weights(run, run / "checkpoints/step-00000004")


# Failed saves


@contextlib.contextmanager
def before_each_write(on_rank, of, action):
    """Call `action` before that rank writes any file whose name contains `of`."""

    def write(storage, name):
        if rank() == on_rank and of in name:
            action()
        return original(storage, name)

    original = LocalStorage.write
    with mock.patch.object(LocalStorage, "write", write):
        yield


def no_space():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(("on_rank", "file"), [(1, "shard"), (0, "state"), (0, "manifest"), (0, ".incomplete")])
def test_a_full_disk_on_one_rank_is_a_warning_and_leaves_nothing(two_ranks, finished, tmp_path, on_rank, file):
    def fit_with_one_failure():
        with before_each_write(on_rank, f"step-00000002/{file}", no_space):
            return fit(tmp_path, keep_checkpoints=9)[1]

    warned, other = two_ranks.run(fit_with_one_failure)
    assert f"No space left on device{' (on rank 1)' * on_rank}. Free some space" in warned and not other
    assert listed(tmp_path / "checkpoints") == ["last.pt", "step-00000004", "step-00000006"]
    assert_same_weights(tmp_path, finished)


def test_a_failed_last_save_is_an_error_on_all_ranks_and_older_checkpoints_stay(two_ranks, run):
    def fail():
        failing = before_each_write(1, "shard", no_space)
        with failing, pytest.raises(SaveError, match=r"of step 8, could not be saved .* \(on rank 1\)"):
            fit(run, max_steps=8)

    before = contents(run / "checkpoints")
    two_ranks.run(fail)
    assert contents(run / "checkpoints") == before


def test_a_run_folder_that_is_deleted_during_a_save_is_made_again(two_ranks, finished, tmp_path):
    def delete_once_rank_0_has_written():
        job_tools.wait_for(lambda: list(run.glob("checkpoints/step-00000004/shard-00000*")))
        shutil.rmtree(run)

    def fit_and_lose():
        with before_each_write(1, "step-00000004/shard", delete_once_rank_0_has_written):
            return fit(run)[1]

    run = tmp_path / "run"
    assert "so it is made again" in two_ranks.run(fit_and_lose)[0]
    assert listed(run / "checkpoints") == ["last.pt", "step-00000006"]
    assert_same_weights(run, finished)


def test_a_checkpoint_that_loses_a_file_during_its_save_is_not_completed(two_ranks, tmp_path):
    def delete_the_state():
        job_tools.wait_for(lambda: list(tmp_path.glob("checkpoints/step-00000002/state*")))
        next(tmp_path.glob("checkpoints/step-00000002/state*")).unlink()

    def fit_and_lose():
        with before_each_write(1, "step-00000002/shard", delete_the_state):
            return fit(tmp_path, keep_checkpoints=9)[1]

    assert "was written and then lost" in two_ranks.run(fit_and_lose)[0]
    assert not (tmp_path / "checkpoints/step-00000002").exists()


def test_no_rank_writes_to_a_folder_that_another_job_has_taken(two_ranks, run):
    def taken():
        with pytest.raises(FolderTakenError):
            fit(run, At(7, lambda _: (run / f".owner-{time.time_ns()}-1-elsewhere").touch()), max_steps=8)

    before = contents(run / "checkpoints")
    two_ranks.run(taken)
    assert contents(run / "checkpoints") == before


@pytest.mark.parametrize(("on_rank", "file"), [(1, "shard"), (0, "manifest")])
def test_a_kill_during_a_save_hangs_no_rank_and_is_cleaned_up_silently(jobs, two_ranks, finished, on_rank, file):
    def script():
        with before_each_write(on_rank, f"step-00000004/{file}", lambda: os.kill(os.getpid(), signal.SIGKILL)):
            fit("run")

    jobs.fork(script).ends_with(*[-9 if each == on_rank else 1 for each in range(2)])
    assert ".incomplete" in listed(jobs.run_dir / "checkpoints/step-00000004")
    assert two_ranks.run(lambda: fit(jobs.run_dir, checkpoint_every=None)) == [(2, "")] * 2
    assert listed(jobs.run_dir / "checkpoints") == ["last.pt", "step-00000002", "step-00000006"]
    assert_same_weights(jobs.run_dir, finished)


def test_the_watchdog_names_the_rank_whose_disk_is_stuck(jobs):
    def script():
        with before_each_write(1, "step-00000004/shard", lambda: time.sleep(1000)):
            fit("run", timeout="4 s")

    output = jobs.fork(script).ends_with(1, 1).outputs[0]
    assert "rank 1 stalled" in output and "was saving a checkpoint" in output


def test_what_a_kill_leaves_of_a_deletion_or_of_a_second_save_is_removed(two_ranks, run):
    older, newest = run / "checkpoints/step-00000004", run / "checkpoints/step-00000006"
    (older / "manifest.json").rename(older / ".incomplete")
    for name in (".incomplete", "state-0123abcd.pt", ".shard-00001-of-00002-0123abcd.bin.0123abcd.partial"):
        (newest / name).touch()
    assert two_ranks.run(lambda: fit(run, max_steps=7)) == [(6, "")] * 2
    assert not older.exists() and kinds(newest) == WHOLE


# Folders that the ranks do not share


def test_ranks_that_do_not_share_the_run_folder_are_named_before_the_first_step(pools, tmp_path):
    def refused():
        with (
            mock.patch.object(shared_reading, "VISIBLE_WITHIN_S", 0.2),
            pytest.raises(ValueError, match=r"ranks 1, 2 cannot see it.* all machines share"),
        ):
            fit(tmp_path / f"on {rank()}", At(1, pytest.fail))

    pools[3].run(refused)


def test_ranks_may_reach_one_run_folder_by_different_paths(two_ranks, run, tmp_path):
    def resume():
        def read(storage, name):
            assert not rank() or storage.local_dir != run
            return original(storage, name)

        original = LocalStorage.read
        with mock.patch.object(LocalStorage, "read", read):
            return fit(tmp_path / "mounted" if rank() else run, max_steps=7)

    (tmp_path / "mounted").symlink_to(run)
    assert two_ranks.run(resume) == [(6, "")] * 2


def test_a_checkpoint_that_one_rank_cannot_see_is_not_called_damaged(two_ranks, run, tmp_path):
    def refused():
        def read(storage, name):
            if rank() and storage.local_dir == run / "checkpoints":
                raise FileNotFoundError
            return original(storage, name)

        original = LocalStorage.read
        with (
            mock.patch.object(shared_reading, "VISIBLE_WITHIN_S", 0.2),
            mock.patch.object(LocalStorage, "read", read),
            pytest.raises(ValueError, match=r"Rank 0 sees the checkpoint .* but rank 1 cannot"),
        ):
            fit(tmp_path / "branch", resume=run / "checkpoints/last.pt")

    two_ranks.run(refused)


def test_without_fsdp_only_rank_0_touches_the_folder(two_ranks, run, tmp_path):
    assert two_ranks.run(lambda: fit(tmp_path / "absent" if rank() else run, parallel=dt.DDP, max_steps=7))[1][0] == 6
    assert not (tmp_path / "absent").exists()


# Which checkpoints stay


def test_the_formats_mix_in_one_folder(two_ranks, run):
    two_ranks.run(lambda: fit(run, parallel=dt.DDP, max_steps=7))
    assert listed(run / "checkpoints") == ["last.pt", "step-00000006", "step-00000007.pt"]
    two_ranks.run(lambda: fit(run, max_steps=9))
    assert listed(run / "checkpoints") == ["last.pt", "step-00000008", "step-00000009"]


@pytest.mark.parametrize(
    ("first", "second", "name"),
    [(dt.FSDP, dt.FSDP, "step-00000003"), (dt.DDP, dt.FSDP, "step-00000003"), (dt.FSDP, dt.DDP, "step-00000003.pt")],
)
def test_a_second_save_of_a_step_replaces_the_first(two_ranks, tmp_path, first, second, name):
    """A run that was stopped at what then becomes its last step saves that step again, as finished."""
    two_ranks.run(lambda: fit_until(3, tmp_path, Net(), loader(), parallel=first(), max_steps=6) and None)
    before = contents(tmp_path / "checkpoints")
    assert two_ranks.run(lambda: fit(tmp_path, parallel=second, max_steps=3)) == [(3, "")] * 2
    assert listed(tmp_path / "checkpoints") == ["last.pt", name]
    assert os.readlink(tmp_path / "checkpoints/last.pt") == name and contents(tmp_path / "checkpoints") != before
    assert name.endswith(".pt") or kinds(tmp_path / "checkpoints" / name) == WHOLE


def test_the_best_checkpoint_stays_and_is_found_without_its_link(two_ranks, tmp_path):
    class Scored(Net):
        def validation_step(self, batch):
            self.log("val_loss", abs(self.trainer.step - 2))

    def fit_and_validate():
        settings = {"max_steps": 6, "validate_every": "2 steps", "keep_checkpoints": 1, "parallel": dt.FSDP()}
        fitted = trainer(tmp_path, callbacks=[dt.KeepBest("val_loss")], **settings)
        fitted.fit(Scored(), loader(), loader())
        if not rank():
            assert os.readlink(tmp_path / "checkpoints/best.pt") == "step-00000002"
            (tmp_path / "checkpoints/best.pt").unlink()
        return fitted.validate(Scored(), loader(), checkpoint="best")["val_loss"]

    assert two_ranks.run(fit_and_validate) == [0, 0]
    assert listed(tmp_path / "checkpoints") == ["last.pt", "step-00000002", "step-00000006"]
    assert_same_weights(tmp_path / "checkpoints/best.pt", tmp_path / "checkpoints/step-00000002")


def test_the_users_files_stay(two_ranks, run):
    (run / "checkpoints/step-00000004/notes.txt").write_text("inside a checkpoint")
    (run / "checkpoints/step-00000008").write_text("in the place of one")
    (run / "checkpoints/step-00000099").mkdir()
    (run / "checkpoints/step-00000099/notes.txt").write_text("in a folder like one")
    step, warned = two_ranks.run(lambda: fit(run, max_steps=8))[0]
    assert step == 6 and "to checkpoints/step-00000008.old" in warned
    assert listed(run / "checkpoints/step-00000004") == listed(run / "checkpoints/step-00000099") == ["notes.txt"]
    assert (run / "checkpoints/step-00000008.old").read_text() == "in the place of one"


def test_a_copy_that_turned_the_link_into_a_folder_resumes_and_gets_the_link_back(two_ranks, finished, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    assert two_ranks.run(lambda: fit(run, max_steps=7)) == [(6, "")] * 2
    assert os.readlink(run / "checkpoints/last.pt") == "step-00000007"


def test_a_copied_link_that_has_other_contents_stays(two_ranks, finished, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    (run / "checkpoints/last.pt/notes.txt").touch()
    before = contents(run / "checkpoints/last.pt")
    assert "is not a link that dtrainer made" in two_ranks.run(lambda: fit(run, max_steps=7))[0][1]
    assert contents(run / "checkpoints/last.pt") == before


def test_a_copy_of_only_the_link_can_be_loaded_and_fit_says_how_to_resume(finished, tmp_path):
    shutil.copytree(finished / "checkpoints/last.pt", tmp_path / "checkpoints/last.pt")
    assert_same_weights(tmp_path, finished)
    with pytest.raises(ValueError, match=r"mv \S+/last\.pt \S+/step-00000006\n"):
        fit(tmp_path, parallel=dt.DDP)


def test_a_zip_that_turned_the_link_into_an_empty_folder(two_ranks, run, tmp_path):
    shutil.unpack_archive(shutil.make_archive(tmp_path / "run", "zip", run), copied := tmp_path / "copied")
    assert listed(copied / "checkpoints/last.pt") == []
    torch.testing.assert_close(dt.load_weights(copied / "checkpoints/last.pt"), dt.load_weights(run), rtol=0, atol=0)
    assert two_ranks.run(lambda: fit(copied, max_steps=8))[0] == (6, "")
    assert os.readlink(copied / "checkpoints/last.pt") == "step-00000008"


def test_a_users_folder_with_a_steps_name_and_a_manifest_is_no_checkpoint(tmp_path):
    (folder := tmp_path / "checkpoints/step-00000004").mkdir(parents=True)
    (folder / "manifest.json").write_text('{"files": ["adapter.bin"]}')
    assert fit(tmp_path, parallel=dt.DDP) == (0, "")
    assert listed(folder) == ["manifest.json"]
