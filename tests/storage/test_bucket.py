"""A run in a bucket, over HTTP. The oracle is the same run in a local folder."""

import contextlib
import json
import os
import random
import re
import signal
import sys
import time
import uuid
import warnings
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from bucket_run import copy_to, downloaded, fit
from fake_slurm import run_until_time_limit
from jobs import Net, after, hook, loader, outcome, send, wait_for
from s3_server import KEY, SECRET
from safetensors.torch import load
from toys import At, interrupt

import dtrainer as dt
from dtrainer.errors import FolderInUseError, FolderTakenError, SaveError, StoreError
from dtrainer.launch import main
from dtrainer.recipes.hf.saving import write_folder
from dtrainer.storage import Url, open_storage
from dtrainer.storage.s3 import local_files, transfers
from dtrainer.storage.s3.bucket import Bucket

pytestmark = pytest.mark.filterwarnings("ignore:The store of")
INDEX = ".dtrainer-index.json"


def as_on_a_disk(store, tmp_path, **settings):
    fit(local := tmp_path / uuid.uuid4().hex, **settings)
    copy = downloaded(store, tmp_path)
    assert outcome(copy) == outcome(local)
    assert sorted(os.listdir(copy / "checkpoints")) == sorted(os.listdir(local / "checkpoints"))


def assert_no_remains(store):
    objects = store.objects(store.folder)
    index = json.loads(objects[INDEX])
    listed = {piece[0] for pieces in index["files"].values() for piece in pieces}
    assert {key for key in objects if ".dt-" in key} == {key for key in listed if ".dt-" in key}
    assert index["owner"] is None and store.unfinished_uploads(store.folder) == []


def on_new_machine():
    local_files.local_files_of.cache_clear()


def test_a_run_resumes_on_a_new_machine_and_every_reader_takes_its_url(store, tmp_path, capsys):
    with pytest.raises(InterruptedError):
        fit(store.url, At(7, interrupt))
    on_new_machine()
    trainer = fit(Path(store.url))
    as_on_a_disk(store, tmp_path)
    assert_no_remains(store)

    weights = trainer.model.state_dict()
    last = trainer.find_checkpoint("last")
    assert last == f"{store.url}/checkpoints/step-00000012.pt"
    for path in (store.url, f"{store.url}/checkpoints/", f"{store.url}/checkpoints/last.pt", last):
        torch.testing.assert_close(dt.load_weights(path), weights, rtol=0, atol=0)
    branch = fit(tmp_path / "branch", resume=last, max_epochs=4)
    assert branch.step == 16 and trainer.validate(Net(), loader(), checkpoint="best") == trainer.validate(
        Net(), loader(), checkpoint=f"{store.url}/checkpoints/best.pt"
    )
    assert len(outcome(downloaded(store, tmp_path))["jsonl"]) == 11

    capsys.readouterr()
    assert [main([command, store.url]) for command in ("inspect", "export", "report", "report")] == [0] * 4
    assert re.search(
        f"12 of 12, finished.*{store.url}/model.safetensors\n{store.url}/report.html", capsys.readouterr().out, re.S
    )
    objects = store.objects(store.folder)
    torch.testing.assert_close(load(objects["model.safetensors"]), dt.load_weights(trainer.find_checkpoint("best")))
    assert b"val_loss" in objects["report.html"]
    assert not any(secret.encode() in data for data in objects.values() for secret in (KEY, SECRET, "127.0.0.1"))


def test_the_command_line_takes_the_runs_config_and_uploads_predictions(store, tmp_path, monkeypatch):
    (tmp_path / "bucket_models.py").write_text(
        "import dtrainer as dt, jobs\n"
        "class Net(jobs.Net):\n    def __init__(self): super().__init__()\n"
        "    def predict_step(self, batch): return len(batch[0])\n"
        "class Data(dt.DataModule):\n    train_dataloader = predict_dataloader = lambda self: jobs.loader()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    options = f"--model bucket_models.Net --data bucket_models.Data --trainer.max_steps 2 --trainer.run_dir {store.url}"
    assert main(options.split()) == 0
    config = ["--config", f"{store.url}/config.yaml"]
    assert main([*config, "--trainer.max_steps", "3"]) == main(["predict", *config]) == main(["predict", *config]) == 0
    assert store.get(f"{store.folder}/predictions.jsonl").count(b'"output": 4') == 16
    assert dt.Trainer(store.url).find_checkpoint().endswith("step-00000003.pt")

    store.put(f"{store.folder}/mine.jsonl", b"mine")
    names = ("mine.jsonl", "metrics.jsonl", "other/metrics.jsonl")
    assert [main(["predict", *config, "--output", f"{store.url}/{name}"]) for name in names] == [2, 2, 0]
    assert store.get(f"{store.folder}/mine.jsonl") == b"mine" and store.get(f"{store.folder}/other/metrics.jsonl")

    own_config = b"model: bucket_models.Net\ndata: bucket_models.Data\ntrainer: {max_steps: 5}\n"
    store.put(f"{store.folder}/config.yaml", own_config)
    on_new_machine()
    assert main(config) == 0 and dt.Trainer(store.url).find_checkpoint().endswith("step-00000005.pt")
    assert store.get(f"{store.folder}/config.old.yaml") == own_config and not store.get(f"{store.folder}/config.yaml")


def test_local_files_are_uploaded_and_a_restart_sets_them_aside(store, tmp_path):
    def write(trainer):
        (trainer.local_dir / "pretrained").mkdir(exist_ok=True)
        (trainer.local_dir / "pretrained/.dtrainer-sha256").write_text(str(trainer.step))

    def run(**settings):
        on_new_machine()
        sample = hook("on_validation_start", lambda trainer: trainer.model.log_text("sample", "hi"))
        fit(
            store.url,
            hook("on_fit_end", write),
            sample,
            dt.Profiler(2, 1),
            loggers=[dt.loggers.TensorBoardLogger()],
            **settings,
        )

    run()
    first = outcome(downloaded(store, tmp_path))
    run(resume="restart", max_epochs=1)
    objects, copy = store.objects(store.folder), downloaded(store, tmp_path)
    assert outcome(copy / "earlier/1") == first and len(outcome(copy)["jsonl"]) == 3
    for folder, step in (("earlier/1/", b"12"), ("", b"4")):
        assert objects[f"{folder}pretrained/.dtrainer-sha256"] == step
        assert objects[f"{folder}media/val-sample/step-00000004.txt"] == b"hi"
        assert json.loads(objects[f"{folder}profile-step-00000002.json"])["traceEvents"]
        assert [b"val_loss" in data for key, data in objects.items() if key.startswith(f"{folder}tensorboard/")] == [
            True
        ]
    assert dt.load_weights(f"{store.url}/earlier/1")["net.0.bias"].tolist() == first["weights"]["net.0.bias"]


def test_a_copy_of_a_local_folder_resumes(store, tmp_path):
    with pytest.raises(InterruptedError):
        fit(tmp_path / "run", At(7, interrupt))
    copy_to(store, tmp_path / "run")
    assert dt.load_weights(store.url).keys() == Net().state_dict().keys()
    fit(store.url)
    as_on_a_disk(store, tmp_path)
    assert store.get(f"{store.folder}/metrics.jsonl") is None


def test_a_restart_of_a_copied_folder_leaves_nothing_of_it_under_the_new_runs_names(store, tmp_path, monkeypatch):
    (tmp_path / "copied_models.py").write_text(
        "import dtrainer as dt, jobs\n"
        "class Net(jobs.Net):\n    def __init__(self): super().__init__()\n"
        "class Data(dt.DataModule):\n    train_dataloader = lambda self: jobs.loader()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    options, old = ["--model", "copied_models.Net", "--data", "copied_models.Data"], tmp_path / "old"
    assert main([*options, "--trainer.max_steps=9", f"--trainer.run_dir={old}"]) == 0
    copy_to(store, old)
    assert main([*options, "--trainer.max_steps=2", f"--trainer.run_dir={store.url}", "--trainer.resume=restart"]) == 0

    assert b"max_steps: 2\n" in open_storage(store.url).read_bytes("config.yaml")
    assert not open_storage(store.url).exists("checkpoints/step-00000009.pt")
    store.put(f"{store.folder}/config.yaml", b"mine")
    earlier = downloaded(store, tmp_path) / "earlier/1"
    for name in ("config.yaml", "metrics.jsonl", "checkpoints/step-00000009.pt"):
        assert (earlier / name).read_bytes() == (old / name).read_bytes()
    assert_no_remains(store)


def test_only_a_file_that_was_appended_to_waits_until_it_has_grown_further(store):
    def write_and_upload(text, ending):
        (folder / "appended").write_text("a" * 1000 + ending)
        (folder / "rewritten.partial").write_text(text * 1000 + ending)
        (folder / ".unfinished.0123abcd.partial").touch()
        files.upload(Bucket(Url(store.url), lambda: None), is_last=False)

    files = local_files.local_files_of(Url(store.url))
    folder = files.folder
    write_and_upload("a", "")
    write_and_upload("b", "!")
    assert store.objects(store.folder) == {"appended": b"a" * 1000, "rewritten.partial": b"b" * 1000 + b"!"}
    write_and_upload("b", "!" * 50)
    assert len(store.objects(store.folder)["appended"]) == 1050


def test_a_launch_replaces_its_model_folder_and_keeps_all_other_files(store, capsys):
    def launch(weights_name, **settings):
        def write_files(trainer):
            write_folder(trainer.local_dir / "pretrained", lambda path: (path / weights_name).touch())
            (trainer.local_dir / "checkpoints").mkdir()
            for name in ("log.txt", "model.safetensors", "checkpoints/extra.pt", "metrics.csv", "\udcff"):
                (trainer.local_dir / name).write_text(str(trainer.step))

        on_new_machine()
        return fit(store.url, hook("on_fit_end", write_files), **settings)

    launch("old.bin", max_epochs=1)
    store.put(f"{store.folder}/pretrained/mine.txt", b"mine")
    with pytest.warns(UserWarning, match="Renamed .* this launch did not write it"):
        trainer = launch("new.bin", max_epochs=2)
    objects = store.objects(store.folder)
    assert {key for key in objects if key.startswith("pretrained")} == {
        *("pretrained/.dtrainer-sha256", "pretrained/new.bin", "pretrained.old-1/mine.txt")
    }
    assert [objects[key] for key in ("log.old-1.txt", "log.txt", "checkpoints/extra.pt")] == [b"4", b"8", b"8"]
    assert main(["export", store.url]) == 2 and "dtrainer export did not write it" in capsys.readouterr().err

    files = local_files.local_files_of(Url(store.url))
    assert files.changed() == ["metrics.csv", "\udcff"]
    (trainer.local_dir / "\udcff").unlink()
    files._remove(os.getpid())
    assert f"{trainer.local_dir} is kept" in capsys.readouterr().err and (trainer.local_dir / "metrics.csv").exists()


def test_a_store_that_takes_etags_only_without_quotes_works(store, tmp_path):
    store.fault = lambda request: "unquoted"
    for epochs in (1, 3):
        fit(store.url, max_epochs=epochs)
        for text in (b"old", b"new"):
            open_storage(store.url).write_bytes("report.html", text)
        fit(tmp_path / "local", max_epochs=epochs)
    assert store.get(f"{store.folder}/report.html") == b"new"
    assert outcome(downloaded(store, tmp_path)) == outcome(tmp_path / "local")


@pytest.mark.parametrize("size", [3, 9 * 2**20], ids=["whole", "in parts"])
def test_such_a_store_can_rename_the_users_object(store, size):
    store.put(f"{store.folder}/report.html", b"x" * size)
    store.fault = lambda request: "unquoted"
    with pytest.warns(UserWarning, match="Renamed"):
        open_storage(store.url).write_bytes("report.html", b"new")
    assert store.objects(store.folder) == {"report.html": b"new", "report.old-1.html": b"x" * size}


def test_a_store_that_has_begun_to_refuse_every_etag_is_an_error(store, impatient):
    fit(store.url, max_epochs=1)
    store.fault = lambda request: "412"
    with pytest.raises(ValueError, match="refuses If-Match"):
        fit(store.url)


def test_a_run_inside_anothers_folder_is_left_alone(store):
    inner = fit(f"{store.url}/checkpoints", max_epochs=1)
    fit(f"{store.url}/checkpoints/a", max_epochs=1)
    before = store.objects(store.folder)
    fit(store.url, max_epochs=1)
    assert store.objects(store.folder).items() >= before.items()
    assert dt.load_weights(inner.find_checkpoint()).keys() == Net().state_dict().keys()


def test_deleting_a_checkpoint_goes_back_and_deleting_the_index_loses_nothing(store, tmp_path):
    fit(store.url)
    (key,) = [key for key in store.objects(store.folder) if "step-00000012" in key]
    store.delete(f"{store.folder}/{key}")
    with pytest.warns(UserWarning, match="step-00000012.pt have been deleted"):
        fit(store.url)
    assert outcome(downloaded(store, tmp_path)) == outcome(fit(tmp_path / "local").local_dir)

    store.delete(f"{store.folder}/{INDEX}")
    before = store.objects(store.folder)
    with pytest.raises(ValueError, match="has checkpoints, but not their index"):
        fit(store.url)
    assert store.objects(store.folder) == before
    (key,) = [key for key in before if "step-00000012" in key]
    assert fit(tmp_path / "new", resume=f"{store.url}/{key}", max_epochs=4).step == 16


def test_the_claim_is_renewed_during_a_long_last_upload(store):
    def write(trainer):
        for name in "abc":
            (trainer.local_dir / f"{name}.bin").touch()

    store.stall_s, store.fault = 0.6, lambda request: "stall" if request.key.endswith(".bin") else None
    fit(store.url, hook("on_fit_end", write), max_epochs=1)
    keys = [request.key.rpartition("/")[2] for request in store.requests if request.method == "PUT"]
    assert INDEX in keys[keys.index("a.bin") : keys.index("c.bin")]


def test_slurm_requeues_after_a_save_to_the_bucket(store, tmp_path):
    job = f"import jobs; jobs.train(run_dir='{store.url}')"
    root, path = Path(__file__).parents[2], f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    variables = os.environ | {"PATH": path, "PYTHONPATH": f"{root}:{root}/tests/support"}
    ended = run_until_time_limit(tmp_path, store.url, f'python -c "{job}"', variables)
    assert ended.returncode == 0 and "requeue 1" in ended.stdout


def test_under_fsdp_each_rank_uploads_its_own_shards(store, tmp_path, pools):
    environment, url = store.environment, store.url

    def run(run_dir, *callbacks, **settings):
        with mock.patch.dict(os.environ, environment), contextlib.suppress(InterruptedError):
            trainer = fit(run_dir, *callbacks, parallel=dt.FSDP(wrap=["Linear"]), **settings)
            return trainer.validate(trainer.model, loader(), checkpoint="best")

    expected = pools[2].run(lambda: run(tmp_path / "local", load_best_model_at_end=True))
    pools[2].run(lambda: run(url, At(7, interrupt)))
    assert pools[2].run(lambda: run(url, load_best_model_at_end=True)) == expected
    torch.testing.assert_close(dt.load_weights(url), dt.load_weights(tmp_path / "local"), rtol=0, atol=0)
    assert sum("step-00000012/shard-" in key for key in store.objects(store.folder)) == 2
    assert_no_remains(store)
    assert fit(url, max_epochs=4).step == 16


def test_large_files_go_in_parts_and_faults_change_nothing(store, tmp_path, monkeypatch):
    def model():
        net = Net()
        net.register_buffer("ballast", torch.arange(3_000_000.0))
        return net

    draw = random.Random(0)
    monkeypatch.setattr(transfers, "PART_BYTES", 5 * 2**20)
    store.fault = lambda request: draw.choice(["503", "drop", "drop-answer"]) if draw.random() < 0.1 else None
    with pytest.raises(InterruptedError):
        fit(store.url, At(7, interrupt), model=model())
    fit(store.url, model=model())
    assert max(request.size for request in store.requests if request.method == "PUT") == 5 * 2**20
    assert dt.load_weights(store.url)["ballast"].equal(model().ballast)
    store.fault = lambda request: None
    fit(tmp_path / "local")
    assert (downloaded(store, tmp_path) / "metrics.csv").read_text().count("\n") == 10
    assert dt.load_weights(store.url)["net.0.bias"].equal(dt.load_weights(tmp_path / "local")["net.0.bias"])


def test_a_damaged_checkpoint_is_passed_over(store, tmp_path):
    with pytest.raises(InterruptedError):
        fit(store.url, At(10, interrupt))
    ((key, data),) = [each for each in store.objects(store.folder).items() if "step-00000008" in each[0]]
    store.put(f"{store.folder}/{key}", data[:500] + bytes([data[500] ^ 1]) + data[501:])
    with pytest.warns(UserWarning, match="is damaged.*Trying the checkpoint before it"):
        fit(store.url)
    fit(tmp_path / "local")
    assert outcome(downloaded(store, tmp_path)) == outcome(tmp_path / "local")


def test_rows_can_be_read_live_and_their_uploads_grow_in_proportion(store):
    def uploaded_bytes(name, rows):
        storage, store.requests = open_storage(f"{store.url}/{name}"), []
        with storage.lease.visit():
            storage.write_bytes("metrics.jsonl", b"")
            for number in range(rows):
                storage.append("metrics.jsonl", b"%999d\n" % number)
                storage.commit()
            live = open_storage(storage.address).read_bytes("metrics.jsonl")
        assert list(map(int, live.split())) == list(range(rows))
        return sum(request.size for request in store.requests)

    assert uploaded_bytes("long", 128) < 4.5 * uploaded_bytes("short", 32) < 4.5 * 32 * 4000


def test_a_live_run_refuses_a_second_and_shows_its_rows(store, tmp_path, capsys):
    def visit(trainer):
        wait_for(lambda: open_storage(store.url).size("metrics.csv"))
        with pytest.raises(FolderInUseError, match=f"in use by a live run .process {os.getpid()} on"):
            fit(store.url)
        dt.Trainer(store.url, device="cpu", progress=False).validate(Net(), loader())
        assert "No row is added" in capsys.readouterr().err
        assert main(["download", store.url, str(tmp_path / "live")]) == 0

    fit(store.url, At(4, visit))
    assert json.loads((tmp_path / "live/metrics.jsonl").read_text())["step"] == 3
    as_on_a_disk(store, tmp_path)


def test_a_frozen_job_that_wakes_after_a_takeover_harms_nothing(store, jobs, tmp_path):
    def old_job(url=store.url, environment=store.environment):
        os.environ.update(environment)
        write = hook("on_exception", lambda trainer, error: (trainer.local_dir / "note.txt").write_text("old"))
        fit(url, write, after(8, send(signal.SIGSTOP)), keep_checkpoints=1, checkpoint_every="1 step")

    job = jobs.fork(old_job, None)
    (process,) = job.processes
    wait_for(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
    fit(store.url, hook("on_fit_end", lambda trainer: (trainer.local_dir / "note.txt").write_text("new")))
    before = store.objects(store.folder)
    os.kill(process.pid, signal.SIGCONT)
    assert "now belongs to another job" in job.ends_with(1).output
    assert store.objects(store.folder).items() >= before.items()
    on_new_machine()
    fit(store.url)
    assert store.objects(store.folder).keys() == before.keys()
    fit(tmp_path / "local")
    assert outcome(downloaded(store, tmp_path)) == outcome(tmp_path / "local")


def test_a_job_that_is_frozen_between_its_check_and_its_upload_replaces_no_file(store, monkeypatch):
    monkeypatch.setenv("DTRAINER_LEASE", "300 s")  # The whole takeover happens within one request of the old job.
    old, new = open_storage(store.url), open_storage(store.url)
    (old.local_dir / "a.txt").write_text("old")

    def take_over_first(request):
        if request.method == "PUT" and request.key.endswith("a.txt"):
            store.delete(f"{store.folder}/{INDEX}")
            store.fault = lambda request: None
            store.put(f"{store.folder}/a.txt", b"newer")
            with new.lease.visit():
                pass

    with pytest.raises(FolderTakenError), old.lease.visit():
        store.fault = take_over_first
        old.lease.upload_local_files()
    assert store.objects(store.folder)["a.txt"] == b"newer"


def test_sigterm_saves_and_a_kill_leaves_nothing_behind(store, jobs, tmp_path):
    def job(number, url=store.url, environment=store.environment):
        return lambda: (os.environ.update(environment), fit(url, after(number[0], send(number[1]), on=1)))

    stopped = jobs.fork(job((5, signal.SIGTERM))).ends_with(143, 143)
    step = int(re.search(r"saved step (\d+) in s3://", stopped.output)[1])
    assert dt.Trainer(store.url).find_checkpoint().endswith(f"{step:08d}.pt")
    store.put(f"{store.folder}/checkpoints/step-00000099.pt.dt-0123456789abcdef", b"half")
    store.put(f"{store.folder}/checkpoints/mine.pt", b"mine")
    jobs.fork(job((10, signal.SIGKILL))).wait()
    jobs.fork(job((None, 0))).succeeds()
    assert outcome(downloaded(store, tmp_path)) == jobs.uninterrupted()
    assert_no_remains(store)
    assert store.objects(store.folder)["checkpoints/mine.pt"] == b"mine"


@pytest.mark.parametrize("fault", ["503", "stall"])
def test_training_continues_while_the_store_is_down(store, tmp_path, monkeypatch, fault):
    def begin(trainer):
        store.fault = lambda request: fault
        wait_for(lambda: any("Training continues" in str(each.message) for each in caught))
        store.requests.clear()

    def end(trainer):
        assert not any("step-" in request.key for request in store.requests)
        store.fault = lambda request: None

    monkeypatch.setenv("DTRAINER_LEASE", "1.5 s")
    store.stall_s = 1
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(store.url, At(2, begin), At(11, end))
    assert any("A checkpoint could not be saved in s3://" in str(each.message) for each in caught)
    fit(tmp_path / "local")
    assert outcome(downloaded(store, tmp_path)) == outcome(tmp_path / "local")


def test_after_a_request_has_timed_out_each_gets_one_try_until_the_store_answers(store, monkeypatch):
    def count_tries(fault):
        store.fault = lambda request: fault
        # The client's tries are counted, since a busy server may see a request after the client has given it up.
        with mock.patch.object(bucket, "_try", wraps=bucket._try) as one_try, contextlib.suppress(StoreError):
            bucket.head("a")
        return one_try.call_count

    monkeypatch.setenv("DTRAINER_LEASE", "1.5 s")
    bucket, store.stall_s = Bucket(Url(store.url), lambda: None), 5
    assert [count_tries("stall"), count_tries("stall")] == [5, 1]
    wait_for(lambda: count_tries(None) and not bucket._is_silent.is_set())
    assert count_tries("drop") == 5


@pytest.mark.parametrize("size", [1, 2])
def test_a_failed_last_save_is_left_on_the_local_disk(store, tmp_path, pools, size):
    store.fault = lambda request: "503" if "step-00000012" in request.key else None
    environment, url = {**store.environment, "DTRAINER_LEASE": "1.5 s"}, store.url

    def run():
        parallel = dt.FSDP(wrap=["Linear"]) if size > 1 else dt.DDP()
        fit(tmp_path / "local", parallel=parallel)
        with (
            mock.patch.dict(os.environ, environment),
            mock.patch("dtrainer.storage.s3.bucket._TIMEOUT", 20),
            pytest.raises(SaveError, match="answered 503") as caught,
        ):
            fit(url, parallel=parallel)
        return re.search(r"on the local disk, as (\S+)\. ", str(caught.value))[1]

    (path,) = set(pools[size].run(run))
    torch.testing.assert_close(dt.load_weights(path), dt.load_weights(tmp_path / "local"), rtol=0, atol=0)
    assert dt.Trainer(url).find_checkpoint().removesuffix(".pt").endswith("step-00000008")


@pytest.mark.parametrize("deleted", ["", INDEX], ids=["everything", "the index"])
def test_a_deleted_folder_is_made_again(store, tmp_path, deleted):
    def delete(trainer):
        wait_for(lambda: open_storage(store.url).exists("checkpoints/last.pt"))
        for key in [deleted] if deleted else store.objects(store.folder):
            store.delete(f"{store.folder}/{key}")
        time.sleep(1)

    with pytest.warns(UserWarning, match="was deleted or moved, so it is made again"):
        fit(store.url, At(6, delete), keep_checkpoints=9)
    assert any("step-00000004" in key for key in store.objects(store.folder)) == bool(deleted)
    fit(tmp_path / "local")
    assert outcome(downloaded(store, tmp_path)) == outcome(tmp_path / "local")


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        ("bucket", "The bucket absent does not exist. Create it"),
        ("key", "answered 403 InvalidAccessKeyId. Check the credentials"),
        ("no key", r"NoCredentialsError.. Check the settings of boto3"),
        ("503", "answered 503 SlowDown. Check the store"),
        ("drop", "did not answer .*Check the endpoint"),
        ("unconditional", "ignores If-Match"),
        ("412", "refuses If-Match, although nobody else"),
    ],
)
def test_a_store_that_cannot_work_is_an_error_before_the_first_step(
    store, impatient, monkeypatch, problem, message, capsys
):
    url = "s3://absent/run" if problem == "bucket" else store.url
    if problem == "key":
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "wrong-key")
    if problem == "no key":
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    store.fault = lambda request: problem
    with pytest.raises(ValueError, match=message) as caught:
        fit(url, hook("on_fit_start", lambda trainer: pytest.fail("It began.")))
    if problem not in ("unconditional", "412"):
        assert main(["inspect", url]) == 2 and re.search(message, capsys.readouterr().err)
        with pytest.raises(StoreError):
            dt.load_weights(url)
    assert not re.search("-key|127.0.0.1", str(caught.value))


@pytest.mark.parametrize(
    "url", ["s3://me:secret@bucket/a", "s3://bucket/a?key=secret", "s3://", "s3://bucket/../secret"]
)
def test_a_wrong_url_is_not_repeated(url):
    with pytest.raises(ValueError, match="must be a bucket's name and a path") as caught:
        dt.Trainer(url)
    assert "secret" not in str(caught.value)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(ValueError, match=r"pip install '.\[s3\]'"):
        dt.Trainer("s3://bucket/a")
