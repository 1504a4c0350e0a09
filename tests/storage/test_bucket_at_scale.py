"""How many requests a large checkpoint takes, and the answers of real stores that moto never gives."""

import io
import os
import threading
import time
import uuid
import weakref

import pytest
import torch
from block_model import Stack, loader
from s3_server import KEY, SECRET
from torch import nn
from toys import trainer

import dtrainer as dt
from dtrainer.checkpoint.format import DamagedError
from dtrainer.cli import weights as cli_weights
from dtrainer.errors import StoreError
from dtrainer.launch import main
from dtrainer.storage import Url
from dtrainer.storage.s3 import bucket, download, objects, transfers
from dtrainer.storage.s3.bucket import Bucket

WIDTH = 512
BATCHES = [torch.ones(2, WIDTH)] * 8


class Wide(dt.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.net = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)))

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


WEIGHT_BYTES = 4 * 4 * WIDTH * (WIDTH + 1)


def fit(run_dir, steps, environment=(), seed=0, **settings):
    os.environ.update(environment)
    errors = []

    class Errors(dt.Callback):
        def on_exception(self, trainer, error):
            errors.append(error)

    settings = {"checkpoint_every": "2 steps", "keep_checkpoints": 3, "callbacks": [Errors()], **settings}
    trainer(run_dir, max_steps=steps, **settings).fit(Wide(seed), BATCHES)
    assert not errors


@pytest.fixture(params=["one file", "shards"])
def train(request, store, two_ranks):
    if request.param == "one file":
        yield fit
        return
    environment, parallel = store.environment, dt.FSDP(wrap=[nn.Linear])
    yield lambda *args, **kwargs: two_ranks.run(lambda: fit(*args, environment, parallel=parallel, **kwargs))
    two_ranks.run(lambda names: [os.environ.pop(name, None) for name in names], list(store.environment))


def bytes_read(store):
    found, store.requests = sum(each.size for each in store.requests if each.method == "GET"), []
    return found


def test_a_resume_reads_each_byte_once_and_an_export_only_the_weights(store, train, tmp_path):
    train(store.url, 2)
    assert not [each for each in store.requests if each.method == "HEAD" and "shard-" in each.key]
    bytes_read(store)
    train(store.url, 3)
    assert 3 * WEIGHT_BYTES < bytes_read(store) < 3.3 * WEIGHT_BYTES
    dt.export_weights(store.url, tmp_path / "model.safetensors")
    assert len([each for each in store.requests if each.method == "GET" and each.size]) < 15
    assert WEIGHT_BYTES < bytes_read(store) < 1.3 * WEIGHT_BYTES


def damage(store, step, fraction):
    found = store.objects(f"{store.folder}/checkpoints")
    key = max((key for key in found if f"step-{step:08d}" in key), key=lambda key: len(found[key]))
    data = bytearray(found[key])
    data[int(fraction * len(data))] ^= 1
    store.put(f"{store.folder}/checkpoints/{key}", bytes(data))


@pytest.mark.filterwarnings("ignore:.*Trying the checkpoint before it")
@pytest.mark.parametrize("fraction", [0.1, 0.9], ids=["in the weights", "in the optimizer's state"])
def test_damage_that_shows_during_a_resume_leads_to_the_checkpoint_before(store, train, tmp_path, fraction):
    train(store.url, 4)
    damage(store, 4, fraction)
    train(store.url, 6, seed=1)
    train(tmp_path / "unbroken", 6)
    torch.testing.assert_close(dt.load_weights(store.url), dt.load_weights(tmp_path / "unbroken"), rtol=0, atol=0)
    assert any("damaged" in name for name in store.get(f"{store.folder}/.dtrainer-index.json").decode().split('"'))


def test_a_damaged_checkpoint_leaves_the_weights_that_the_one_before_it_lacks(store, tmp_path):
    class Unfreezing(Wide):
        save_frozen_weights = False

        def training_step(self, batch):
            self.net[0].requires_grad_(self.trainer.step >= 2)
            return super().training_step(batch)

    def train(run_dir, steps):
        (model := Unfreezing()).net[0].requires_grad_(False)
        trainer(run_dir, max_steps=steps, checkpoint_every="2 steps").fit(model, BATCHES)
        return model.state_dict()

    train(store.url, 4)
    damage(store, 4, 0.9)
    with pytest.warns(UserWarning, match="Trying the checkpoint before it"):
        torch.testing.assert_close(train(store.url, 6), train(tmp_path, 6), rtol=0, atol=0)


def test_no_reader_gives_damaged_weights(store, train, tmp_path):
    train(store.url, 4)
    newest = dt.Trainer(store.url).find_checkpoint()
    damage(store, 4, 0.1)
    readers = [
        dt.load_weights,
        lambda path: dt.export_weights(path, tmp_path / "model.safetensors"),
        lambda path: trainer(tmp_path).validate(Wide(), BATCHES, checkpoint=path),
    ]
    for read in readers:
        with pytest.raises(DamagedError):
            read(newest)
    assert not list(tmp_path.glob("model*"))
    with pytest.warns(UserWarning, match="Trying the checkpoint before it"):
        weights = dt.load_weights(store.url)
    torch.testing.assert_close(weights, dt.load_weights(newest.replace("00000004", "00000002")), rtol=0, atol=0)


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(transfers, "PART_BYTES", 1000)
    monkeypatch.setattr(download, "_MAX_BLOCK_BYTES", 1000)
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 1)


def folder_of(store):
    return Bucket(Url(store.url), lambda: None)


def test_16_parts_are_under_way_at_once_in_each_direction(store, small_parts):
    data, all_there = os.urandom(32_000), threading.Barrier(16, timeout=60)

    def hold(request):
        if request.size == 1000:
            all_there.wait()

    store.fault, folder = hold, folder_of(store)
    with transfers.uploading(folder, "large") as upload:
        upload.write(data)
    file = download.Download(folder, "large", len(data), lambda: None)
    file.expect([range(16_000)])
    assert io.BufferedReader(file).read(16_000) == data[:16_000] and store.get(f"{store.folder}/large") == data
    assert not all_there.broken and sum(each.size == 1000 for each in store.requests) == 32 + 16


def test_a_download_fetches_no_more_than_16_parts_ahead(store, small_parts):
    store.put(f"{store.folder}/large", data := os.urandom(100_000))
    file = download.Download(folder_of(store), "large", len(data), lambda: None)
    file.expect([range(len(data))])
    assert file.read(10) == data[:10]
    time.sleep(0.3)
    assert len(store.requests) <= 17
    assert file.readall() == data[10:] and len(store.requests) == 100


@pytest.mark.parametrize("answer", ["503", "429"])
@pytest.mark.filterwarnings("ignore:The store of")
def test_a_busy_store_is_tried_for_two_leases_at_uneven_times(store, monkeypatch, answer):
    monkeypatch.setenv("DTRAINER_LEASE", "30 s")
    monkeypatch.setattr(
        bucket, "time", type("Clock", (), {"sleep": (pauses := []).append, "monotonic": time.monotonic})
    )
    store.fault = lambda request: answer if len(pauses) < 10 else None
    folder_of(store).put("key", b"data")
    assert store.get(f"{store.folder}/key") == b"data" and sum(pauses) > 27
    assert len(set(pauses)) == 10


def test_a_run_works_with_one_write_a_second_to_each_key(store):
    last_s = {}

    def limit(request):
        if request.method == "PUT":
            if time.monotonic() - last_s.get(request.key, 0) < 0.1:  # A second, at this lease.
                return "429"
            last_s[request.key] = time.monotonic()
        return None

    store.fault = limit
    trainer(store.url, max_steps=2, checkpoint_every="1 step").fit(Stack(), loader())
    assert dt.Trainer(store.url).find_checkpoint().endswith("step-00000002.pt")
    assert len([each for each in store.requests if each.method == "PUT"]) > len(last_s)


def test_keys_that_have_been_replaced_in_their_file_are_read_again(store, monkeypatch, tmp_path):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file := tmp_path / "credentials"))
    file.write_text(f"[default]\naws_access_key_id = expired\naws_secret_access_key = {SECRET}\n")
    folder = folder_of(store)
    with pytest.raises(StoreError, match="403"):
        folder.put("key", b"data")
    file.write_text(file.read_text().replace("expired", KEY))
    folder.put("key", b"data")
    assert store.get(f"{store.folder}/key") == b"data"


def test_after_a_conflict_a_multipart_upload_starts_anew(store, small_parts):
    conflicts = ["409"]
    store.fault = lambda request: (
        conflicts.pop() if request.method == "POST" and "uploadId" in request.query and conflicts else None
    )
    objects.replace(folder_of(store), "large", "a test", io.BytesIO(data := os.urandom(2500)), len(data))
    assert store.get(f"{store.folder}/large") == data
    assert sum(each.query.startswith("uploads") for each in store.requests) == 2


def test_a_directory_bucket_gets_no_md5(store, small_parts, monkeypatch):
    store.fault = lambda request: "no-md5"
    with pytest.raises(StoreError, match="501"):
        folder_of(store).put("small", b"data")
    monkeypatch.setattr(bucket, "_DIRECTORY_BUCKET_SUFFIX", "bucket")
    for size in (10, 2500):
        with transfers.uploading(folder_of(store), key := uuid.uuid4().hex) as upload:
            upload.write(data := os.urandom(size))
        assert store.get(f"{store.folder}/{key}") == data


@pytest.mark.parametrize(("fault", "status", "text"), [(None, 0, "passed"), ("unconditional", 1, "ignores If-Match")])
def test_the_self_test_says_whether_a_store_can_hold_a_run(
    store, small_parts, capsys, monkeypatch, fault, status, text
):
    monkeypatch.setattr(download, "_MAX_BLOCK_BYTES", 2**23)
    monkeypatch.setattr(transfers, "PART_BYTES", 2**18)
    store.fault = lambda request: fault
    assert main(["doctor", "--self-test", store.url]) == status
    assert text in capsys.readouterr().out and not store.objects(store.folder)


@pytest.mark.filterwarnings("ignore:.*Trying the checkpoint before it")
def test_a_call_that_starts_over_frees_the_first_attempts_optimizer(store):
    made, alive = [], []

    class Remembering(Wide):
        def configure_optimizers(self):
            alive.append([each() is not None for each in made])
            made.append(weakref.ref(optimizer := super().configure_optimizers()))
            return optimizer

    fit(store.url, 4)
    damage(store, 4, 0.9)
    trainer(store.url, max_steps=5).fit(Remembering(), BATCHES)
    assert alive == [[], [False]]


@pytest.mark.filterwarnings("ignore:.*Trying the checkpoint before it")
def test_a_call_that_starts_over_loses_no_batch_of_a_generator(store, tmp_path):
    def train(run_dir, steps):
        batches = (torch.full((2, WIDTH), float(number)) for number in range(8))
        trainer(run_dir, max_steps=steps, checkpoint_every="2 steps", keep_checkpoints=3).fit(Wide(), batches)

    train(store.url, 4)
    damage(store, 4, 0.9)
    train(store.url, 6)
    train(tmp_path, 6)
    torch.testing.assert_close(dt.load_weights(store.url), dt.load_weights(tmp_path), rtol=0, atol=0)


def test_the_export_of_a_recipes_folder_goes_on_to_the_checkpoint_before(store, monkeypatch, tmp_path):
    """A recipe reads the weights itself, from the path of the checkpoint that the command has chosen."""
    monkeypatch.setattr(cli_weights, "_export_folder", lambda checkpoint, *_: dt.load_weights(checkpoint.location))
    fit(store.url, 4)
    expected = dt.load_weights(dt.Trainer(store.url).find_checkpoint().replace("00000004", "00000002"))
    damage(store, 4, 0.1)
    with pytest.warns(UserWarning, match="Trying the checkpoint before it"):
        exported = cli_weights.export(Url(store.url), "last", tmp_path / "model", ema=None, merges=True)
    torch.testing.assert_close(exported, expected, rtol=0, atol=0)
