"""What reads a run in a bucket without owning it, such as `download` and `export`."""

import os
import re
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
from bucket_run import copy_to, downloaded, fit
from jobs import outcome

import dtrainer as dt
from dtrainer.launch import main
from dtrainer.storage import Url, open_storage, output_at
from dtrainer.storage.s3.bucket import Bucket

pytestmark = pytest.mark.filterwarnings("ignore:The store of")


@pytest.mark.parametrize("uploads", range(4))
def test_a_broken_upload_of_an_output_is_no_mix_of_two(store, impatient, uploads):
    def export(text):
        with output_at(Url(f"{store.url}/merged"), "export") as folder:
            folder.mkdir()
            for name in (".dtrainer-sha256", "index.json", "1.safetensors", "2.safetensors"):
                (folder / name).write_text(text)

    def new_files():
        return {name for name, data in store.objects(f"{store.folder}/merged").items() if data == b"new"}

    export("old")
    store.fault = lambda request: "503" if request.method == "PUT" and len(new_files()) == uploads else None
    with pytest.raises(ValueError, match="Cannot upload") as caught:
        export("new")
    shutil.rmtree(re.search(r"The files are in (\S+)\.", str(caught.value))[1])
    in_order = ["1.safetensors", "2.safetensors", "index.json"]
    assert store.objects(f"{store.folder}/merged") == dict.fromkeys(in_order[:uploads], b"new")


def test_readers_go_back_as_soon_as_a_checkpoint_is_deleted(store, tmp_path, capsys):
    local = fit(tmp_path / "local", keep_checkpoints=2).local_dir
    (local / "checkpoints/step-00000012.pt").unlink()
    fit(store.url, keep_checkpoints=2)
    (key,) = [key for key in store.objects(store.folder) if "step-00000012" in key]
    store.delete(f"{store.folder}/{key}")
    before = store.objects(store.folder)

    for path in ("", "/checkpoints", "/checkpoints/last.pt"):
        torch.testing.assert_close(dt.load_weights(store.url + path), dt.load_weights(f"{local}{path}"), rtol=0, atol=0)
    assert main(["inspect", store.url]) == 0 and "step-00000008.pt" in capsys.readouterr().out
    assert [path.name for path in downloaded(store, tmp_path).glob("checkpoints/step-*")] == ["step-00000008.pt"]
    assert store.objects(store.folder) == before


def test_a_reader_does_not_take_a_live_runs_deletion_for_the_users(store):
    fit(store.url, max_epochs=1, keep_checkpoints=1)
    real_list = Bucket.list

    def train_and_list(*arguments, **options):
        patch.stop()
        fit(store.url, max_epochs=2, keep_checkpoints=1)
        assert not any("step-00000004" in key for key in store.objects(store.folder))
        return real_list(*arguments, **options)

    (patch := mock.patch.object(Bucket, "list", train_and_list)).start()
    assert "step-00000008.pt" in open_storage(store.url).list("checkpoints")


def test_a_download_is_brought_up_to_date_unless_it_has_work_of_its_own(store, tmp_path, capsys):
    command = ["download", store.url, str(tmp_path), "--weights"]
    for epochs in (1, 2):
        fit(store.url, max_epochs=epochs)
        assert main(command) == 0
    assert fit(tmp_path).step == 12
    before = outcome(tmp_path)
    assert main(command) == 2 and "has changes of its own" in capsys.readouterr().err
    assert outcome(tmp_path) == before


def test_a_download_that_is_ahead_of_a_run_that_went_back_is_refused(store, tmp_path, capsys):
    fit(store.url, keep_checkpoints=3)
    command = ["download", store.url, str(tmp_path), "--weights"]
    assert main(command) == 0
    before = outcome(tmp_path)
    (key,) = [key for key in store.objects(store.folder) if "step-00000012" in key]
    store.delete(f"{store.folder}/{key}")
    assert main(command) == 2 and "has the checkpoint of step 12, but" in capsys.readouterr().err
    assert outcome(tmp_path) == before
    (tmp_path / "checkpoints/step-00000012.pt").unlink()
    assert main(command) == 0


@pytest.mark.parametrize("renames", [1, 2, 4])
@pytest.mark.parametrize("is_update", [False, True])
def test_a_download_that_was_killed_can_be_run_again(store, jobs, tmp_path, renames, is_update):
    command = ["download", store.url, str(copy := tmp_path / "copy"), "--weights"]

    def killed_download(environment=store.environment):
        def replace(path, target, real_replace=Path.replace, calls=iter(range(1, 100))):  # noqa: B008
            real_replace(path, target)
            if next(calls) == renames:
                os.kill(os.getpid(), signal.SIGKILL)

        os.environ.update(environment)
        Path.replace = replace
        main(command)

    fit(store.url, max_epochs=1)
    assert not is_update or main(command) == 0
    fit(store.url)
    jobs.fork(killed_download, None).ends_with(-signal.SIGKILL)
    (copy / "checkpoints").mkdir(exist_ok=True)
    (half := copy / "checkpoints/.step-00000012.pt.0123abcd.partial").touch()
    assert main(command) == 0 and not half.exists()
    assert outcome(copy) == outcome(downloaded(store, tmp_path))


def test_a_download_that_was_copied_to_a_bucket_can_be_downloaded(store, tmp_path):
    fit(store.url, max_epochs=1)
    first = downloaded(store, tmp_path)
    store.folder, store.url = f"{store.folder}-copy", f"{store.url}-copy"
    copy_to(store, first)
    assert outcome(downloaded(store, tmp_path)) == outcome(first)


def test_a_download_keeps_checkpoints_that_are_on_another_disk_or_gone_from_the_bucket(store, tmp_path):
    fit(store.url, max_epochs=1)
    copy = downloaded(store, tmp_path)
    (copy / "checkpoints").symlink_to((copy / "checkpoints").rename(tmp_path / "other disk"))
    command, before = ["download", store.url, str(copy), "--weights"], outcome(copy)
    assert main(command) == 0
    for key in store.objects(f"{store.folder}/checkpoints"):
        store.delete(f"{store.folder}/checkpoints/{key}")
    assert main(command) == 0 and outcome(copy) == before


def test_a_download_that_failed_at_once_can_be_run_again(store, tmp_path, impatient):
    fit(store.url, max_epochs=1)
    command = ["download", store.url, str(tmp_path)]
    store.fault = lambda request: "503" if "delimiter" in request.query else None
    assert main(command) == 2
    store.fault = lambda request: None
    assert main(command) == 0 and (tmp_path / "metrics.csv").exists()


def test_the_empty_folders_of_s3s_console_do_not_stop_a_download(store, tmp_path):
    fit(store.url, max_epochs=1)
    expected = outcome(downloaded(store, tmp_path))
    for key in ("", "notes/", "checkpoints/", "checkpoints/mine/", "plots/", "plots/empty/"):
        store.put(f"{store.folder}/{key}", b"")
    store.put(f"{store.folder}/plots/a.txt", b"mine")
    copy = downloaded(store, tmp_path)
    assert outcome(copy) == expected and (copy / "plots/a.txt").read_bytes() == b"mine"
