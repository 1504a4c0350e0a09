"""Only wrong bytes make a checkpoint damaged. An error of the storage is retried, and then raised on every rank."""

import errno
import io
import os
import shutil
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from jobs import train
from torch.utils.data import DataLoader
from toys import Net, Points, checkpoint, contents, fit_until, trainer, weights

from dtrainer.checkpoint import loader, retrying_file
from dtrainer.checkpoint.folder import read_checkpoint
from dtrainer.checkpoint.format import ReadError
from dtrainer.checkpoint.loader import read_all_tensors
from dtrainer.checkpoint.single_file.torch_reader import TorchReader
from dtrainer.storage.local import LocalStorage

SETTINGS = {"max_steps": 6, "global_batch_size": 8, "checkpoint_every": "2 steps", "log_every": "1 step", "seed": 1}
NEWEST = "checkpoints/step-00000004.pt"
ATTEMPTS = len(retrying_file.RETRY_DELAYS_S) + 1


def data():
    return DataLoader(Points(64), 4, shuffle=True)


def fit(run_dir):
    trainer(run_dir, **SETTINGS).fit(model := Net(), data())
    return weights(model)


@pytest.fixture(scope="module")
def stopped_run(tmp_path_factory):
    fit_until(4, run_dir := tmp_path_factory.mktemp("stopped"), Net(), data(), **SETTINGS)
    return run_dir


@pytest.fixture
def run_dir(stopped_run, tmp_path):
    """A run with the checkpoints of steps 2 and 4."""
    return shutil.copytree(stopped_run, tmp_path / "run", symlinks=True)


@contextmanager
def faulty_disk(before_read):
    """Call `before_read` before each read from a checkpoint. Yield the list of the checkpoints that get opened."""
    opened, open_normally = [], LocalStorage.read

    class FaultyFile(io.FileIO):
        def read(self, size=-1):
            before_read()
            return super().read(size)

    def open_faulty(storage, name):
        if not name.endswith(".pt"):
            return open_normally(storage, name)
        opened.append(FaultyFile(storage.local_dir / name))
        return opened[-1]

    with (
        mock.patch.object(LocalStorage, "read", open_faulty),
        mock.patch.object(retrying_file, "RETRY_DELAYS_S", (0,) * (ATTEMPTS - 1)),
    ):
        yield opened


def failing(first, count):
    """Return a `before_read` that raises EIO `count` times, from the read with the number `first` on."""

    def read():
        if first <= counted.call_count - 1 < first + count:
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    counted = mock.Mock(side_effect=read)
    return counted


@contextmanager
def at_third_piece(action):
    """Call `action` when the checkpoint has been verified, and a part of the model has been overwritten."""
    fill, pieces = TorchReader.fill, []

    def counting(*arguments):
        pieces.append(None)
        if len(pieces) == 3:
            action()
        fill(*arguments)

    with mock.patch.object(TorchReader, "fill", counting), mock.patch.object(loader, "MESSAGE_BYTES", 64):
        yield


def test_an_io_error_at_any_read_is_retried_and_never_means_damaged(tmp_path):
    path, state = tmp_path / "a.pt", {"dense": torch.arange(8.0), "sparse": torch.eye(2).to_sparse()}
    torch.save({"format": 1, "step": 1, "epoch": 0, "seed": 0, "model": state}, path)

    def read():
        return read_all_tensors(read_checkpoint(path, only=["model"])).states["model"]

    with faulty_disk(reads := failing(0, 0)):
        read()
    assert reads.call_count > 20
    for first in range(reads.call_count):
        with faulty_disk(failing(first, ATTEMPTS - 1)):
            torch.testing.assert_close(read(), state, rtol=0, atol=0)
        with faulty_disk(failing(first, ATTEMPTS)) as opened, pytest.raises(ReadError, match="Input/output error"):
            read()
        assert [file.closed for file in opened] == [True]


def test_a_resume_with_passing_errors_is_exact(run_dir, tmp_path):
    def fail_every_other_read():
        if reads.call_count % 2:
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    with faulty_disk(reads := mock.Mock(side_effect=fail_every_other_read)):
        resumed = fit(run_dir)
    assert reads.call_count > 20 and not list(run_dir.rglob("*.damaged*"))
    assert torch.equal(resumed, fit(tmp_path / "uninterrupted"))


def saved_work(run_dir):
    return contents(run_dir / "checkpoints"), (run_dir / "metrics.jsonl").read_bytes()


@pytest.mark.parametrize("moment", ["from the start", "in the middle of the weights"])
def test_a_lasting_error_is_raised_on_every_rank_and_changes_no_file(two_ranks, run_dir, moment):
    def resume():
        reads = mock.Mock()

        def break_disk():
            reads.side_effect = OSError(errno.EIO, os.strerror(errno.EIO))

        if moment == "from the start":
            break_disk()
        with faulty_disk(reads) as opened, at_third_piece(break_disk), pytest.raises(ReadError) as caught:
            fit(run_dir)
        assert all(file.closed for file in opened)
        return str(caught.value)

    before = saved_work(run_dir)
    for message in two_ranks.run(resume):
        assert f"{NEWEST}: Input/output error" in message
        assert ("a part of the checkpoint's model" in message) == (moment != "from the start")
    assert saved_work(run_dir) == before


def test_any_other_error_in_the_middle_ends_every_rank(jobs):
    def run_out_of_memory():
        raise MemoryError("no room for a piece")

    def resume():
        with at_third_piece(run_out_of_memory):
            train(max_epochs=2)

    jobs.fork(lambda: train(max_epochs=1)).succeeds()
    job = jobs.fork(resume).ends_with(1, 1)
    assert all("no room for a piece" in output for output in job.outputs)


def flip_a_bit(path, tensor):
    with path.open("r+b") as file:
        position = file.read().index(tensor.numpy().tobytes())
        file.seek(position)
        file.write(bytes([tensor.numpy().tobytes()[0] ^ 1]))


def test_bytes_that_change_after_they_were_verified_are_an_error(run_dir):
    last_weight = checkpoint(run_dir)["model"]["net.3.weight"]
    with (
        faulty_disk(lambda: None),  # This reads without a buffer, which would still have the old bytes.
        at_third_piece(lambda: flip_a_bit(run_dir / NEWEST, last_weight)),
        pytest.raises(ReadError, match="gave other bytes"),
    ):
        fit(run_dir)
    assert (run_dir / NEWEST).exists()


def test_damage_at_the_end_of_a_file_is_found_before_a_weight_is_overwritten(two_ranks, run_dir):
    flip_a_bit(run_dir / NEWEST, checkpoint(run_dir)["optimizers"][0]["state"][2]["exp_avg_sq"])
    older = checkpoint(run_dir, "step-00000002.pt")["model"]

    def validate():
        model = Net()
        with pytest.raises(ValueError, match="is damaged"):
            trainer(run_dir).validate(model, data(), checkpoint=run_dir / NEWEST)
        assert torch.equal(weights(model), weights(Net()))
        trainer(run_dir).validate(model, data(), checkpoint="last")
        torch.testing.assert_close(model.state_dict(), older, rtol=0, atol=0)

    two_ranks.run(validate)


def test_rank_0_alone_opens_the_file_once_and_survives_its_deletion(two_ranks, run_dir):
    newest = checkpoint(run_dir)["model"]

    def validate():
        with faulty_disk(lambda: None) as opened, at_third_piece((run_dir / NEWEST).unlink):
            trainer(run_dir).validate(model := Net(), data(), checkpoint=run_dir / NEWEST)
        torch.testing.assert_close(model.state_dict(), newest, rtol=0, atol=0)
        return [file.closed for file in opened]

    assert two_ranks.run(validate) == [[True], []]
    assert not (run_dir / NEWEST).exists()


def test_the_file_is_closed_before_training_begins(run_dir):
    """An open file would keep its disk space after the run has deleted it."""

    class Checks(Net):
        def training_step(self, batch):
            assert opened and all(file.closed for file in opened)
            return super().training_step(batch)

    with faulty_disk(lambda: None) as opened:
        (resumed := trainer(run_dir, **SETTINGS)).fit(Checks(), data())
    assert resumed.step == 6
