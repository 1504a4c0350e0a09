"""Any state with `DTensor`s comes back from format 4, on any number of ranks, and from format 1 into shards."""

import contextlib
import json
import time
import uuid
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, empty

import dtrainer as dt
from dtrainer.checkpoint import loader
from dtrainer.checkpoint.checkpointer import Checkpointer
from dtrainer.checkpoint.folder import CheckpointFolder, read_checkpoint
from dtrainer.checkpoint.format import ReadError
from dtrainer.checkpoint.loader import CheckpointLoader, read_all_tensors
from dtrainer.checkpoint.sharded import shard_file
from dtrainer.checkpoint.single_file import format as format1
from dtrainer.distributed import World, reports
from dtrainer.errors import RankError
from dtrainer.state import TrainingState
from dtrainer.storage import open_storage

HEADER = {"format": 1, "step": 0, "epoch": 0, "seed": 0}


def values():
    """On 3 ranks, the last has no rows of the first three."""
    return {
        "one row": torch.arange(4.0).view(1, 4),
        "another row": -torch.arange(4.0).view(1, 4),
        "bf16": torch.arange(4, dtype=torch.bfloat16),
        "wide": torch.arange(7 * 30, dtype=torch.float64).view(7, 3, 10),
        "bool": torch.arange(5) % 2 == 0,
        "complex": torch.arange(5) * (1 + 2j),
        "no columns": torch.empty(3, 0),
    }


class Job:
    """One rank's checkpointer for a state with only a model. With `replicated`, each rank is a replica of one shard."""

    def __init__(self, run_dir, replicated=False):
        self.world = World("cpu", 60)
        shape = (self.world.size, 1) if replicated else (self.world.size,)
        self.mesh = DeviceMesh("cpu", torch.arange(self.world.size).view(shape))
        self.placements = [Replicate(), Shard(0)][-len(shape) :]
        self.folder = CheckpointFolder(open_storage(run_dir))

    def make_shard(self, saved):
        return empty(saved.shape, dtype=saved.dtype, device_mesh=self.mesh, placements=self.placements)

    def shard(self, tensor):
        return distribute_tensor(tensor, self.mesh, self.placements, src_data_rank=None)

    def save(self, state):
        rankings = mock.Mock(get_checkpoint_ranking=dict)
        checkpointer = Checkpointer(self.folder, self.world, TrainingState(), 1, rankings, mock.Mock(), self.make_shard)
        with (
            mock.patch.object(format1, "to_file", lambda checkpoint: HEADER | checkpoint.states),
            contextlib.ExitStack() as cleanup,
        ):
            checkpointer.load_for_resume(None, cleanup)
            checkpointer.register_and_restore("model", mock.Mock(state_dict=lambda: state))
            checkpointer.save_and_wait()

    def load(self, which="last", targets=None):
        with contextlib.ExitStack() as cleanup, mock.patch.object(loader, "MESSAGE_BYTES", 96):
            read = lambda: self.folder.read(which, only=["model"])  # noqa: E731
            return CheckpointLoader(self.world, read, cleanup, self.make_shard, self.folder).take("model", targets)


def save_values(run_dir, replicated=False):
    job = Job(run_dir, replicated)
    state = {name: job.shard(tensor) for name, tensor in values().items()}
    job.save({**state, "tied": state["one row"].detach(), "plain": torch.ones(2)})


def assert_has_own_rows(job, state):
    for name, tensor in values().items():
        assert isinstance(state[name], DTensor)
        torch.testing.assert_close(state[name].to_local(), job.shard(tensor).to_local(), rtol=0, atol=0)


@pytest.mark.parametrize(("saved_on", "loaded_on"), [(3, 2), (2, 3), (1, 3), (3, 3)])
def test_each_rank_gets_its_rows_whatever_the_number_of_shards(pools, tmp_path, saved_on, loaded_on):
    def load():
        state = (job := Job(tmp_path)).load()
        assert_has_own_rows(job, state)
        assert state["tied"] is state["one row"] and type(state["plain"]) is torch.Tensor

    pools[saved_on].run(save_values, tmp_path)
    pools[loaded_on].run(load)


def test_one_process_reads_whole_tensors_with_few_open_files(pools, tmp_path, monkeypatch):
    pools[3].run(save_values, tmp_path)
    monkeypatch.setattr(shard_file, "MAX_OPEN_FILES", 2)
    monkeypatch.setattr(shard_file, "_REQUEST_BYTES", 50)
    weights = dt.load_weights(tmp_path)
    assert weights.pop("tied") is weights["one row"]
    torch.testing.assert_close(weights, {**values(), "plain": torch.ones(2)}, rtol=0, atol=0)

    manifest = json.loads((tmp_path / "checkpoints/last.pt/manifest.json").read_text())
    stored_bytes = sum(shard["size_bytes"] - 4 for shard in manifest["shards"])
    assert stored_bytes == sum(tensor.nbytes for tensor in values().values())


def test_only_the_first_replica_writes(two_ranks, tmp_path):
    def save_and_load():
        save_values(tmp_path, replicated=True)
        assert_has_own_rows(job := Job(tmp_path, replicated=True), job.load())

    two_ranks.run(save_and_load)
    assert [path.name[:20] for path in tmp_path.glob("checkpoints/last.pt/shard*")] == ["shard-00000-of-00001"]


@pytest.mark.parametrize("version", [1, 4])
def test_sharded_targets_are_filled_in_place_or_replaced_for_another_dtype(pools, tmp_path, version):
    def load():
        job = Job(tmp_path)
        targets = {name: job.make_shard(tensor) for name, tensor in values().items()}
        targets["bf16"] = job.make_shard(torch.empty(4))
        state = job.load(path, lambda saved: [(saved[name], target) for name, target in targets.items()])
        assert_has_own_rows(job, state)
        assert_has_own_rows(job, targets | {"bf16": state["bf16"]})

    path = tmp_path / "a.pt" if version == 1 else "last"
    torch.save({**HEADER, "model": values()}, path) if version == 1 else pools[2].run(save_values, tmp_path)
    pools[3].run(load)


def test_any_sharded_dtensor_is_saved_without_gathering_it(four_ranks, tmp_path):
    def save():
        job, grid = Job(tmp_path), DeviceMesh("cpu", torch.arange(4).view(2, 2))
        sharded = {
            "columns": distribute_tensor(whole, job.mesh, [Shard(1)]),
            "grid": distribute_tensor(whole, grid, [Shard(2), Shard(0)]),
            "twice": distribute_tensor(whole, grid, [Shard(1), Replicate()]),
        }
        with mock.patch.object(DTensor, "full_tensor", side_effect=AssertionError):
            job.save(sharded)
        by_columns = {name: torch.empty_like(sharded["columns"]) for name in sharded}
        loaded = job.load(targets=lambda saved: [(saved[name], by_columns[name]) for name in saved])
        assert all(torch.equal(each.to_local(), sharded["columns"].to_local()) for each in loaded.values())

    whole = torch.arange(3 * 7 * 5.0).view(3, 7, 5)
    four_ranks.run(save)
    assert all(torch.equal(each, whole) for each in dt.load_weights(tmp_path).values())
    sizes = [path.stat().st_size - 4 for path in tmp_path.glob("checkpoints/last.pt/shard*")]
    assert sum(sizes) == 3 * whole.nbytes


def test_a_dtensor_of_which_each_rank_has_all_comes_back_as_an_ordinary_tensor(two_ranks, tmp_path):
    def save():
        job, whole = Job(tmp_path), torch.arange(6.0).view(2, 3)
        replicated = distribute_tensor(whole, job.mesh, [Replicate()])
        job.save({"replicated": replicated, "partial": DTensor.from_local(whole / 2, job.mesh, [Partial()])})
        return [(type(tensor), tensor.tolist()) for tensor in job.load().values()]

    assert two_ranks.run(save) == [[(torch.Tensor, [[0, 1, 2], [3, 4, 5]])] * 2] * 2


def test_ranks_with_different_sharded_tensors_get_an_error(two_ranks, tmp_path):
    def save():
        job = Job(tmp_path)
        with pytest.raises(ValueError, match=r"disagree on the checkpoint's .*\['of 0'\].* nothing on rank 1"):
            job.save({f"of {job.world.rank}": job.shard(torch.ones(2))})

    two_ranks.run(save)


def test_a_dtensor_inside_another_kind_of_object_is_refused(two_ranks, tmp_path):
    def save():
        job = Job(tmp_path)
        with pytest.raises(ValueError, match=r"\['in a set'\] has a DTensor inside it"):
            job.save({"in a set": {job.shard(torch.ones(2))}})

    two_ranks.run(save)


def test_an_ending_job_waits_for_a_rank_that_makes_progress_and_not_for_a_silent_one(two_ranks):
    def report():
        world, heartbeat = World("cpu", 60), mock.Mock()
        task, waiting = world.broadcast(uuid.uuid4().hex), world.open_reports()
        if not world.is_main:
            for _ in range(25):
                time.sleep(0.1)
                waiting.show_progress(task)
            waiting.send(task, "done")
            return
        waiting.stop_waiting_soon()
        with mock.patch.object(reports, "_PATIENCE_S", 1.5):
            assert waiting.collect(task, [1], heartbeat) == ["done"] and heartbeat.called
        heartbeat.reset_mock()
        # The first report is gone from the store.
        with mock.patch.object(reports, "_PATIENCE_S", 0.2), pytest.raises(RankError, match="rank 1 did not finish"):
            waiting.collect(task, [1], heartbeat)
        assert not heartbeat.called

    two_ranks.run(report)


def test_a_read_error_on_one_rank_is_raised_on_all(two_ranks, tmp_path):
    def load():
        job, failing = (
            Job(tmp_path),
            mock.patch.object(shard_file.ShardReader, "fill", side_effect=ReadError("X.")),
        )
        with (
            failing if job.world.rank else contextlib.nullcontext(),
            pytest.raises(ReadError, match=r"X\. This process"),
        ):
            job.load()

    two_ranks.run(save_values, tmp_path)
    two_ranks.run(load)


def test_bytes_that_change_after_the_verification_are_an_error(two_ranks, tmp_path):
    two_ranks.run(save_values, tmp_path)
    checkpoint = read_checkpoint(tmp_path / "checkpoints/last.pt", only=["model"])
    with next(tmp_path.glob("checkpoints/last.pt/shard-00001*")).open("r+b") as file:
        file.seek(100)
        file.write(b"changed")
    with pytest.raises(ReadError, match="matched its checksum, and then gave other bytes"):
        read_all_tensors(checkpoint)
