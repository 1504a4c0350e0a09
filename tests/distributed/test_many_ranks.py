"""The control code's costs grow with the logarithm of the job's size."""

import os
import resource
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from jobs import after, train
from rank_pool import Ranks
from toys import Scalar, csv_rows, numbers, trainer

import dtrainer as dt
from dtrainer.distributed import launcher, roll_call
from dtrainer.distributed.tree import Tree
from dtrainer.errors import RankError

sys.path.insert(0, str(Path(__file__).parents[2]))
from benchmarks.costs import many_ranks


@pytest.mark.parametrize("size", [2, 3, 6, 8, 13])
def test_the_tree_keeps_the_order_of_the_ranks_at_any_size(size):
    wires = {}

    def communicate(rank):
        tree = Tree(many_ranks.Link(rank, size, wires), None)
        tree.broadcast_tensor(tensor := torch.tensor([rank + 7]))
        largest = tree.all_reduce(torch.tensor([rank, -rank]), torch.maximum)
        text = tree.broadcast(tree.reduce(f"{rank} ", str.__add__))
        return tensor.item(), largest.tolist(), text.split(), tree.gather({"rank": rank}), tree.collectives_started

    gathered = [[{"rank": rank} for rank in range(size)]] + [[]] * (size - 1)
    expected = [(7, [size - 1, 0], list(map(str, range(size))), each, 5) for each in gathered]
    assert many_ranks.on_each_rank(size, communicate) == expected


@pytest.mark.parametrize(("size", "depth"), [(1024, 10), pytest.param(4096, 12, marks=pytest.mark.long)])
def test_a_sync_point_takes_twice_the_logarithm_in_hops(size, depth):
    assert many_ranks.sync_point(size) == {
        "hops in a row": 2 * depth,
        "messages": 2 * (size - 1),
        "sockets of the busiest rank": depth,
        "bytes from the busiest rank": depth * 64 * 8,
    }


def test_no_rank_asks_the_store_about_each_other_rank_to_join():
    assert many_ranks.roll_call(1024)["store requests of the busiest rank"] < 200


def test_a_rank_does_not_take_an_earlier_attempts_name_and_the_missing_ranks_are_named():
    store = dist.HashStore()
    (first,) = set(many_ranks.on_each_rank(3, lambda rank: roll_call.agree_on_attempt(store, rank, 3, 60)))
    with pytest.raises(RankError, match="rank 0 did not join"):
        roll_call.agree_on_attempt(store, 1, 3, 0.05)
    with pytest.raises(RankError, match="ranks 1, 2 did not join"):
        roll_call.agree_on_attempt(store, 0, 3, 0.05)
    (last,) = set(many_ranks.on_each_rank(3, lambda rank: roll_call.agree_on_attempt(store, rank, 3, 60)))
    assert first != last


def test_one_waiting_rank_reads_the_statuses_and_another_takes_over_when_it_dies():
    assert many_ranks.readers(1024, 9, dies_after=2) == [[0]] * 3 + [[]] * 3 + [[1]] * 3
    assert many_ranks.readers(4, 2, dies_after=0) == [[0, 1, 2, 3], [1, 2, 3]]


def test_joining_raises_the_limit_of_open_files(jobs):
    def join():
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
        dt.Trainer(device="cpu")
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == min(hard, 2**17)

    jobs.fork(join, size=1).succeeds()


def test_a_backend_that_cannot_connect_ends_the_rank(monkeypatch):
    messages = []
    monkeypatch.setattr(launcher, "_BACKEND_HEAD_START_S", 0)
    monkeypatch.setattr(launcher, "exit_at_once", messages.append)
    with launcher.limiting_time_to_connect(0.2):
        pass
    with launcher.limiting_time_to_connect(0.01):
        time.sleep(0.4)
    assert len(messages) == 1 and "could not connect to each other within 0.01 s" in messages[0]


@pytest.mark.slow
@pytest.mark.long
def test_32_real_ranks_train_with_few_sockets(tmp_path):
    size = 32

    def fit():
        trainer(tmp_path, max_steps=4, log_every="2 steps").fit(model := Scalar(), numbers(4 * size, 1))
        return model.weight.item(), len(psutil.Process(os.getpid()).net_connections())

    ranks = Ranks(size)
    try:
        weights, sockets = zip(*ranks.run(fit), strict=True)
    finally:
        ranks.close()
    trainer(tmp_path / "alone", max_steps=4).fit(alone := Scalar(), numbers(4 * size, size))
    assert weights == pytest.approx([alone.weight.item()] * size)
    assert [int(row["step"]) for row in csv_rows(tmp_path)] == [2, 4]
    # Two full meshes would have 62. Here rank 0 also serves the store, with two connections from each rank.
    assert max(sockets[0] - 2 * size, *sockets[1:]) <= 16


@pytest.mark.long
@pytest.mark.parametrize("fault", ["stalled", "died"])
def test_32_real_ranks_name_the_one_that_failed(jobs, fault):
    def fit():
        train(after(2, lambda: time.sleep(1000) if fault == "stalled" else os._exit(1), on=21), timeout="15 s")

    job = jobs.fork(fit, size=32)
    job.ends_with(*[1] * 32)
    assert f"rank 21 {fault}" in job.outputs[0]
