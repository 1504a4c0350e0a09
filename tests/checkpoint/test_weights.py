"""`load_weights`, `export_weights` and the command line's tools read both formats without a process group."""

import json
import os
import pkgutil
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from block_model import Stack, fit, loader, whole
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader
from toys import Net, Points, contents, trainer

import dtrainer as dt
from dtrainer.checkpoint import export
from dtrainer.checkpoint.sharded import shard_file
from dtrainer.launch import main

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1/run"


class Tied(Stack):
    def add_members(self):
        self.blocks[0].down.weight = self.blocks[0].twin = torch.nn.Parameter(torch.randn(5, 3))
        self.register_buffer("counts", torch.arange(3))


@pytest.fixture(scope="module")
def trained(pools, tmp_path_factory):
    """A run of format 2, with the state and the averages that its ranks had at the end."""

    def train():
        callbacks = [ema := dt.EMA(0.5), dt.KeepBest("val_loss")]
        model = fit(run_dir, Tied, loader(), loader(), callbacks=callbacks, max_steps=2)
        states = model.state_dict(), ema.state_dict()["averages"]
        return [{name: whole(tensor) for name, tensor in state.items()} for state in states]

    run_dir = tmp_path_factory.mktemp("run")
    return run_dir, *pools[2].run(train)[0]


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr(export, "MAX_FILE_BYTES", 3000)


def read_export(index):
    weight_map = json.loads(index.read_text())["weight_map"]
    return {name: load_file(index.with_name(file))[name] for name, file in weight_map.items()}


def assert_equal(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("path", ["", "checkpoints", "checkpoints/last.pt", "checkpoints/step-00000002"])
def test_load_weights_gives_whole_tensors_and_keeps_ties(trained, path):
    run_dir, state, _ = trained
    weights = dt.load_weights(run_dir / path)
    assert_equal(weights, state)
    assert weights["blocks.0.twin"] is weights["blocks.0.down.weight"]


def test_load_weights_of_format_1_is_what_torch_loads():
    assert_equal(dt.load_weights(FORMAT_1, ema=False), torch.load(FORMAT_1 / "checkpoints/last.pt")["model"])


def test_one_file_of_a_checkpoint_is_refused(trained):
    with pytest.raises(ValueError, match="Give the path of its folder"):
        dt.load_weights(*trained[0].glob("checkpoints/last.pt/state-*"))


def test_an_export_is_divided_into_files_that_are_read_one_at_a_time(trained, tmp_path, small_files):
    def fill(reader, reads):
        files_written.append(sum(path.suffix == ".partial" for path in tmp_path.iterdir()))
        original(reader, reads)

    (run_dir, state, _), files_written, original = trained, [], shard_file.ShardReader.fill
    with mock.patch.object(shard_file.ShardReader, "fill", fill):
        index = dt.export_weights(run_dir, tmp_path / "model.safetensors")
    assert_equal(read_export(index), state)
    files = sorted(tmp_path.glob("*.safetensors"))
    assert [path.name for path in files] == [f"model-{number:05d}-of-00003.safetensors" for number in (1, 2, 3)]
    assert all(path.stat().st_size <= 3000 for path in files) and len(set(files_written)) == 3
    assert json.loads(index.read_text())["metadata"]["total_size"] == sum(each.nbytes for each in state.values())


def test_an_export_can_rename_and_take_the_averages(trained, tmp_path):
    run_dir, state, averages = trained
    names = {"blocks.0.down.weight": "down", "blocks.0.twin": "twin", "counts": "counts"}
    output = dt.export_weights(run_dir, tmp_path / "a.safetensors", names=names, ema=True)
    expected = {"down": averages["blocks.0.twin"], "twin": averages["blocks.0.twin"], "counts": state["counts"]}
    assert_equal(load_file(output), expected)
    assert_equal(read_export(tmp_path / "a.safetensors.index.json"), expected)


@pytest.mark.parametrize(
    ("names", "message"),
    [({"absent": "a"}, "no weights named absent"), ({"counts": "a", "head.bias": "a"}, "the same")],
)
def test_wrong_names_are_refused(trained, tmp_path, names, message):
    with pytest.raises(ValueError, match=message):
        dt.export_weights(trained[0], tmp_path / "a.safetensors", names=names)


def test_an_export_removes_the_files_of_an_earlier_one_and_no_others(trained, tmp_path, small_files):
    output, users = tmp_path / "model.safetensors", "model-00001-of-00009.safetensors"
    save_file({"weight": torch.ones(1)}, tmp_path / users, {"format": "pt"})
    dt.export_weights(FORMAT_1, output)
    dt.export_weights(trained[0], output)
    assert not output.exists()
    dt.export_weights(FORMAT_1, output)
    assert sorted(os.listdir(tmp_path)) == [users, "model.safetensors"]


@pytest.mark.parametrize("name", ["a.safetensors", "a.safetensors.index.json", "a-00002-of-00003.safetensors"])
def test_an_export_replaces_none_of_the_users_files(trained, tmp_path, small_files, name):
    (tmp_path / name).write_text('{"metadata": {"total_size": 1}, "weight_map": {}}')
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="did not write it"):
        dt.export_weights(trained[0], tmp_path / "a.safetensors")
    assert contents(tmp_path) == before


def test_a_failed_export_leaves_the_earlier_one(trained, tmp_path, small_files):
    def fail_at_the_last_file(tensors, path, metadata):
        if "00003-of" in path.name:
            raise OSError("No space left on device")
        save_file(tensors, path, metadata)

    dt.export_weights(trained[0], tmp_path / "a.safetensors")
    before = contents(tmp_path)
    with mock.patch("safetensors.torch.save_file", fail_at_the_last_file), pytest.raises(ValueError, match="No space"):
        dt.export_weights(trained[0], tmp_path / "a.safetensors", ema=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("operation", ["os.fsync", "pathlib.Path.replace"])
def test_an_interrupted_export_never_leaves_an_index_to_a_mix(trained, tmp_path, small_files, operation):
    original, calls = pkgutil.resolve_name(operation), []

    def interrupt_the_second(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return original(*arguments)

    index = dt.export_weights(trained[0], tmp_path / "a.safetensors")
    before = contents(tmp_path)
    with mock.patch(operation, interrupt_the_second), pytest.raises(KeyboardInterrupt):
        dt.export_weights(trained[0], tmp_path / "a.safetensors", ema=True)
    assert contents(tmp_path) == before if operation == "os.fsync" else not index.exists()


def test_an_export_removes_what_a_killed_one_left(trained, tmp_path):
    ours, other = (tmp_path / f".{name}-00001-of-00002.safetensors.0123abcd.partial" for name in "ab")
    ours.touch(), other.touch()
    dt.export_weights(trained[0], tmp_path / "a.safetensors")
    assert (ours.exists(), other.exists()) == (False, True)


def test_one_file_of_a_checkpoint_is_not_called_damaged(trained):
    for path in (trained[0] / "checkpoints/step-00000002").iterdir():
        with pytest.raises(ValueError, match="Give the path of its folder"):
            dt.load_weights(path)


def test_the_tools_read_a_folder(trained, tmp_path, monkeypatch, capsys):
    shutil.copytree(trained[0], tmp_path / "run", symlinks=True)
    monkeypatch.chdir(tmp_path)
    with mock.patch.object(shard_file.ShardReader, "fill", side_effect=AssertionError):
        assert main(["inspect", "run/checkpoints/best.pt", "--tensors"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    for expected in ("verified, format 4", "Step 2 of 2", "Data ranks 2", "24 tensors, 1 tied", "twin float64 [5, 3]"):
        assert expected in text

    assert main(["export", "run"]) == main(["export", "run/checkpoints/step-00000002"]) == 0
    outputs = capsys.readouterr().out.split()
    assert outputs == ["run/model.safetensors", "run/checkpoints/step-00000002.safetensors"]
    assert_equal(load_file(outputs[1]), trained[1])

    Path("run/checkpoints/best.pt").unlink()
    assert main(["report", "run"]) == 0
    assert re.search(r"step 2\b", Path("run/report.html").read_text(encoding="utf-8"))


def test_the_averages_of_a_layer_in_torchs_checkpoint_wrapper_are_handed_out(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = Net()
    model.net[3] = checkpoint_wrapper(model.net[3])
    trainer(tmp_path, max_steps=3, callbacks=[dt.EMA(0.5)]).fit(model, DataLoader(Points(8), 2))
    torch.testing.assert_close(dt.load_weights(tmp_path), model.state_dict())
    assert not torch.equal(dt.load_weights(tmp_path, ema=False)["net.3.weight"], model.net[3].weight)
