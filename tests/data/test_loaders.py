"""Every kind of loader gives one order, however many ranks share it and wherever it is resumed."""

import collections
import dataclasses
import itertools
import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    RandomSampler,
    Sampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    get_worker_info,
)
from toys import Scalar, fit_until, numbers, samples_seen, trainer

from dtrainer.batches import count_samples, move

VALUES = torch.arange(23, dtype=torch.float64)
DATA = TensorDataset(VALUES)


class Buckets(Sampler):
    """Batches of varying size, in an order from its own generator."""

    def __init__(self):
        self.rng = np.random.default_rng()

    def __iter__(self):
        order = self.rng.permutation(23)
        return (order[start:stop] for start, stop in itertools.pairwise([0, 1, 5, 7, 12, 13, 18, 20, 23]))

    def __len__(self):
        return 8


class Endless(Sampler):
    def __iter__(self):
        while True:
            yield random.randrange(23)


class Negating(DataLoader):
    def __iter__(self):
        return ([-batch[0]] for batch in super().__iter__())


def own_part(**options):
    return DistributedSampler(DATA, int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0)), **options)


def stateful():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(DATA, 3, shuffle=True, num_workers=1)


def each_once(values):
    return sorted(map(abs, values)) == list(range(23))


LOADERS = {
    "shuffle": (lambda: DataLoader(DATA, 3, shuffle=True), each_once),
    "drop_last": (lambda: DataLoader(DATA, 3, shuffle=True, drop_last=True), lambda v: len(set(v)) == len(v) == 21),
    "subset": (
        lambda: DataLoader(Subset(Subset(DATA, range(3, 23)), range(-14, 0)), 2, shuffle=True),
        lambda values: sorted(values) == list(range(9, 23)),
    ),
    "weighted": (
        lambda: DataLoader(DATA, 3, sampler=WeightedRandomSampler([n % 2 for n in range(23)], 25)),
        lambda values: len(values) == 25 and all(value % 2 for value in values),
    ),
    "own generator": (
        lambda: DataLoader(DATA, 3, sampler=SubsetRandomSampler(range(23), torch.Generator()), num_workers=1),
        each_once,
    ),
    "buckets": (lambda: DataLoader(DATA, batch_sampler=Buckets()), each_once),
    "endless": (lambda: DataLoader(DATA, 3, sampler=Endless()), lambda values: len(values) == 9 * 3),
    "distributed": (lambda: DataLoader(DATA, 3, sampler=own_part()), each_once),
    "nested distributed": (lambda: DataLoader(DATA, batch_sampler=BatchSampler(own_part(), 3, False)), each_once),
    "subclass": (lambda: Negating(DATA, 3, shuffle=True), lambda values: each_once(values) and max(values) == 0),
    "indexed by batch": (
        lambda: DataLoader(DATA, None, sampler=BatchSampler(RandomSampler(DATA), 3, False)),
        each_once,
    ),
    "batched already": (lambda: DataLoader([[part] for part in VALUES.split(3)], None, shuffle=True), each_once),
    "collate": (
        lambda: DataLoader(range(23), 3, shuffle=True, collate_fn=lambda items: [torch.tensor(items).double()]),
        each_once,
    ),
    "torchdata": (stateful, each_once),
}


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.slow
def test_one_order_on_any_number_of_ranks_and_across_a_resume(pools, tmp_path, kind):
    settings = {"max_epochs": 2, "limit_train_batches": 9}

    def fit(name, accumulate):
        model = Scalar()
        trainer(tmp_path / name, accumulate_grad_batches=accumulate, **settings).fit(model, LOADERS[kind][0]())
        return model.seen, model.weight.item()

    def interrupt():
        return fit_until(1, tmp_path / "resumed", Scalar(), LOADERS[kind][0](), **settings).seen

    alone, weight = fit("alone", 3)
    epochs = [samples_seen([[entry for entry in alone if entry[0] == epoch]]) for epoch in (1, 2)]
    assert all(map(LOADERS[kind][1], epochs)) and epochs[0] != epochs[1]

    before = pools[3].run(interrupt)
    after, weights = zip(*pools[2].run(fit, "resumed", 1), strict=True)
    assert sorted(entry for seen in (*before, *after) for entry in seen) == alone
    assert weights == pytest.approx((weight, weight), abs=1e-10)


def test_a_distributed_sampler_keeps_its_own_order_and_its_settings(two_ranks, tmp_path):
    def fit():
        sampler = own_part(seed=5)
        trainer(tmp_path, max_epochs=2).fit(model := Scalar(), DataLoader(DATA, 3, sampler=sampler))
        assert len(sampler) == 12
        return model.seen

    expected = [torch.randperm(23, generator=torch.Generator().manual_seed(5 + epoch)) for epoch in (0, 1)]
    assert samples_seen(two_ranks.run(fit)) == torch.cat(expected).tolist()


class Watched(Dataset):
    def __init__(self):
        self.loaded, self.epoch, self.offset = [], None, 0

    def __len__(self):
        return 12

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        self.loaded.append(index)
        return [float(self.epoch + self.offset)]


def test_a_rank_loads_only_its_own_unseen_samples(two_ranks, tmp_path):
    def fit():
        first, second = Watched(), Watched()
        fit_until(2, tmp_path, Scalar(), DataLoader(first, 2), max_epochs=1)
        trainer(tmp_path, max_epochs=1).fit(Scalar(), DataLoader(second, 2))
        return first.loaded, second.loaded

    assert two_ranks.run(fit) == [([0, 1, 4, 5], [8, 9]), ([2, 3, 6, 7], [10, 11])]


def test_persistent_workers_get_set_epoch_and_the_users_init(tmp_path):
    def init(worker_id):
        get_worker_info().dataset.offset = 10

    model = Scalar()
    options = {"persistent_workers": True, "worker_init_fn": init, "multiprocessing_context": "fork"}
    loader = DataLoader(Watched(), 6, num_workers=2, **options)
    trainer(tmp_path, max_epochs=3).fit(model, loader)
    assert samples_seen([model.seen]) == [10] * 12 + [11] * 12 + [12] * 12


def test_a_dataset_of_a_trillion_samples_is_never_listed(tmp_path):
    model = Scalar()
    trainer(tmp_path, max_steps=3).fit(model, DataLoader(range(10**12), 4, True, collate_fn=lambda n: [np.array(n)]))
    assert len(set(samples_seen([model.seen]))) == 12


def test_a_sampler_that_cannot_repeat_itself_is_refused(tmp_path):
    class Wilful(Sampler):
        def __iter__(self):
            return iter(random.SystemRandom().sample(range(23), 23))

    fit_until(3, tmp_path, Scalar(), DataLoader(DATA, 3, sampler=Wilful()), max_steps=5, checkpoint_every=None)
    with pytest.raises(ValueError, match="does not repeat the order"):
        trainer(tmp_path, max_steps=5).fit(Scalar(), DataLoader(DATA, 3, sampler=Wilful()))


def test_a_loader_that_ignores_its_sampler_is_refused(tmp_path):
    class Canned(DataLoader):
        def __iter__(self):
            return iter(numbers(4, 2))

    with pytest.raises(ValueError, match=r"Canned does not yield.*dt\.Stream"):
        trainer(tmp_path, max_epochs=1).fit(Scalar(), Canned(DATA, 3))


Pair = collections.namedtuple("Pair", "x names")


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: torch.Tensor
    rest: dict


class Movable:
    def __init__(self, x):
        self.x = x

    def to(self, device):
        return Movable(self.x.to(device))


@pytest.mark.parametrize(
    ("batch", "find"),
    [
        ({"a": [VALUES], "text": "abc", "step": torch.tensor(1)}, lambda batch: batch["a"][0]),
        (Pair(VALUES, ["a", "b"]), lambda batch: batch.x),
        (Frozen(VALUES, {"mask": VALUES}), lambda batch: batch.rest["mask"]),
        (collections.UserDict(x=VALUES), lambda batch: batch["x"]),
        (Movable(VALUES), lambda batch: batch.x),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_batch_is_moved_and_counted_through_its_containers(batch, find):
    moved = move(batch, torch.device("meta"))
    assert type(moved) is type(batch) and find(moved).is_meta and find(batch).is_cpu
    assert count_samples(batch) == 23
