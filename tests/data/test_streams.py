"""Loaders that can only be read from front to back."""

import json
import os
import random

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from toys import Flow, Scalar, column, contents, fit_until, numbers, samples_seen, trainer

import dtrainer as dt


def rank():
    return int(os.environ.get("RANK", 0))


def part(*parts, **options):
    return dt.Stream(Flow(parts[rank()], **options), sharded=True)


@pytest.mark.parametrize("stated_length", [None, 1, 9])
def test_parts_of_unequal_length_are_all_used(two_ranks, tmp_path, stated_length):
    def fit():
        model, run = Scalar(lr=1.0), trainer(tmp_path, max_epochs=2, checkpoint_every=None)
        run.fit(model, part([1, 2], [3, 4, 5], stated_length=stated_length))
        return run.step, model.weight.item(), samples_seen([model.seen])

    assert two_ranks.run(fit) == [(6, -20.0, [1, 2] * 2), (6, -20.0, [3, 4, 5] * 2)]


def test_the_longest_shard_sets_total_steps_and_an_empty_part_does_no_harm(two_ranks, tmp_path):
    def fit():
        model, run = Scalar(lr=1.0), trainer(tmp_path, max_epochs=2, accumulate_grad_batches=2)
        run.fit(model, dt.Stream(numbers([0, 5][rank()], 1), sharded=True))
        return run.total_steps, run.step, model.weight.item()

    assert two_ranks.run(fit) == [(6, 6, -14.0)] * 2


def test_an_unmarked_stream_on_two_ranks_is_refused(two_ranks, tmp_path):
    def fit():
        with pytest.raises(ValueError, match=r"sharded=True.*sharded=False"):
            trainer(tmp_path, max_steps=1).fit(Scalar(), DataLoader(Flow([1]), None))

    two_ranks.run(fit)


class Drawn(IterableDataset):
    def __iter__(self):
        return ([n + random.random()] for n in range(23))


def test_an_unsharded_stream_is_dealt_and_resumed_like_any_loader(pools, tmp_path):
    settings = {"max_epochs": 2, "global_batch_size": 6, "checkpoint_every": None}

    def stream():
        return dt.Stream(DataLoader(Drawn(), 2), sharded=False)

    def fit(name):
        trainer(tmp_path / name, **settings).fit(model := Scalar(), stream())
        return model.seen, model.weight.item()

    alone, weight = fit("alone")
    before = pools[2].run(lambda: fit_until(6, tmp_path / "resumed", Scalar(), stream(), **settings).seen)
    after, weights = zip(*pools[3].run(fit, "resumed"), strict=True)
    assert samples_seen([*before, *after]) == samples_seen([alone])
    assert weights == pytest.approx([weight] * 3, abs=1e-10)


def test_a_sharded_streams_randomness_differs_by_rank(two_ranks, tmp_path):
    def fit():
        trainer(tmp_path, max_steps=2).fit(model := Scalar(), dt.Stream(DataLoader(Drawn(), 2), sharded=True))
        return model.seen

    assert len(set(samples_seen(two_ranks.run(fit)))) == 8


def hugging_face(folder):
    import datasets
    from datasets.distributed import split_dataset_by_node

    files = sorted(map(str, folder.glob("*.jsonl")))
    stream = datasets.load_dataset("json", data_files=files, split="train", streaming=True, cache_dir=folder / "cache")
    return split_dataset_by_node(stream, rank(), 2)


def collate(records):
    return [torch.tensor([record["n"] for record in records], dtype=torch.float64)]


def stateful(dataset, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, 2, collate_fn=collate, **options)


REAL_STREAMS = {
    "read forward": lambda folder: DataLoader(hugging_face(folder), 2, collate_fn=collate),
    "stateful": lambda folder: stateful(hugging_face(folder)),
    "with a shuffle buffer": lambda folder: stateful(hugging_face(folder).shuffle(seed=0, buffer_size=4)),
    "stateful with workers": lambda folder: stateful(hugging_face(folder), num_workers=2),
    "stateful and shuffled": lambda _: stateful([{"n": n} for n in [range(9), range(9, 26)][rank()]], shuffle=True),
}


@pytest.mark.parametrize("kind", REAL_STREAMS)
@pytest.mark.slow
def test_real_streams_resume_exactly(two_ranks, tmp_path, kind):
    for index, records in enumerate([range(4), range(4, 12), range(12, 17), range(17, 26)]):
        (tmp_path / f"{index}.jsonl").write_text("".join(json.dumps({"n": n}) + "\n" for n in records))

    def compare():
        os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")
        settings = {"max_epochs": 2, "checkpoint_every": None}

        def fit(name):
            stream = dt.Stream(REAL_STREAMS[kind](tmp_path), sharded=True)
            trainer(tmp_path / name, **settings).fit(model := Scalar(), stream)
            return model

        uninterrupted = fit("uninterrupted")
        for step in (2, 7, 12):  # at the second, rank 0's part is used up
            stream = dt.Stream(REAL_STREAMS[kind](tmp_path), sharded=True)
            before, after = fit_until(step, tmp_path / str(step), Scalar(), stream, **settings), fit(str(step))
            assert (before.seen + after.seen, after.weight.item()) == (
                uninterrupted.seen,
                uninterrupted.weight.item(),
            ), step
        return uninterrupted.seen

    assert sorted(samples_seen(two_ranks.run(compare))) == sorted([*range(26)] * 2)


def test_a_loaders_own_state_spares_the_reading(tmp_path):
    class Resumable:
        def __init__(self):
            self.start, self.next, self.read = 0, 0, []

        def __iter__(self):
            for self.next in range(self.start + 1, 7):  # noqa: B020
                self.read.append(self.next)
                yield [torch.tensor([float(self.next)])]

        def state_dict(self):
            return {"next": self.next}

        def load_state_dict(self, state):
            self.start = state["next"]

    fit_until(4, tmp_path, Scalar(), Resumable(), max_epochs=1)
    trainer(tmp_path, max_epochs=1).fit(model := Scalar(), loader := Resumable())
    assert loader.read == samples_seen([model.seen]) == [5, 6]


class MovesOn:
    """Each epoch has the next three numbers."""

    def __init__(self):
        self.count = 0

    def __iter__(self):
        for _ in range(3 - self.count % 3):
            self.count += 1
            yield [torch.tensor([float(self.count)])]

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class CountsEpochs(MovesOn):
    """It prepares the next epoch after its last batch."""

    epoch = 0

    def __iter__(self):
        while self.count < 3:
            self.count += 1
            yield [torch.tensor([float(3 * self.epoch + self.count)])]
        self.count = 0
        self.epoch += 1


@pytest.mark.parametrize("kind", [MovesOn, CountsEpochs])
@pytest.mark.parametrize("step", [3, 4, 6])
def test_a_loaders_state_carries_over_into_later_epochs(tmp_path, kind, step):
    fit_until(step, tmp_path, Scalar(), kind(), max_epochs=3)
    trainer(tmp_path, max_epochs=3).fit(model := Scalar(), kind())
    assert samples_seen([model.seen]) == list(range(step + 1, 10))


def test_a_sharded_stream_changes_its_ranks_only_between_epochs(pools, tmp_path):
    def interrupt(step):
        fit_until(step, tmp_path, Scalar(), part([1, 2], [3, 4]), max_epochs=2)

    pools[2].run(interrupt, 1)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="number of ranks of a sharded stream has changed from 2 to 1"):
        trainer(tmp_path, max_epochs=2).fit(Scalar(), part([1, 2, 3, 4]))
    assert contents(tmp_path) == before
    pools[2].run(interrupt, 2)
    trainer(tmp_path, max_epochs=2).fit(Scalar(), part([1, 2, 3, 4]))
    assert column(tmp_path, "train", "step") == [2, 4]


def test_what_needs_a_length_is_refused_or_warned_of(tmp_path):
    for settings in ({"validate_every": "0.5 epoch"}, {"limit_train_batches": 0.5}):
        with pytest.raises(ValueError, match="has no length"):
            trainer(tmp_path, max_steps=1, **settings).fit(Scalar(), Flow([1]), numbers(1, 1))
    with pytest.warns(UserWarning, match="validate_every counts only epochs"):
        trainer(tmp_path, max_steps=1).fit(Scalar(), Flow([1]), numbers(1, 1))


def test_steps_that_run_collectives_drop_a_streams_uneven_batches(two_ranks, tmp_path):
    class Together(Scalar):
        needs_all_ranks = True

    def fit():
        loader = numbers([7, 10][rank()], 2)
        trainer(tmp_path, max_epochs=1, accumulate_grad_batches=2).fit(
            model := Together(), dt.Stream(loader, sharded=True)
        )
        return samples_seen([model.seen])

    assert two_ranks.run(fit) == [list(range(6))] * 2
