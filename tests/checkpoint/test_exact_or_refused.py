"""A resume gives what an unbroken run gives, or an error that names the cause."""

import os
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, TensorDataset
from toys import Scalar, contents, fit_until, numbers, trainer

import dtrainer as dt
from dtrainer.data.contents import changed_tables, digests_of_tables
from dtrainer.train.changes import may_affect_weights

# Optimizers


class Named(dt.Module):
    """Its weights have one shape, and gradients of different sizes. `order` stands for the order of a set."""

    def __init__(self, order="abc", frozen=""):
        super().__init__()
        self.order = order
        self.weights = nn.ParameterDict({name: nn.Parameter(torch.ones(4), name not in frozen) for name in "abcd"})

    def training_step(self, batch):
        return sum((self.weights[name] * ord(name) % 7 - batch.mean()).square().sum() for name in "abcd")

    def configure_optimizers(self):
        return torch.optim.AdamW([self.weights[name] for name in self.order], 0.1)


def saved_weights(run_dir):
    return torch.cat([value for _, value in sorted(dt.load_weights(run_dir).items())])


def ramp():
    return DataLoader(torch.arange(16.0), 2)


@pytest.mark.parametrize("parallel", [dt.DDP(), dt.FSDP()], ids=["ddp", "fsdp"])
def test_optimizer_state_follows_the_parameters_names(two_ranks, tmp_path, parallel):
    settings = {"max_steps": 6, "parallel": parallel, "gradient_clip_norm": 1.0}

    def run():
        rank = int(os.environ["RANK"])
        trainer(tmp_path / "unbroken", **settings).fit(Named("abcd"), ramp())
        fit_until(3, tmp_path / "resumed", Named(["abcd", "dcba"][rank]), ramp(), **settings)
        trainer(tmp_path / "resumed", **settings).fit(Named(["cadb", "bdac"][rank]), ramp())

    two_ranks.run(run)
    assert torch.equal(saved_weights(tmp_path / "resumed"), saved_weights(tmp_path / "unbroken"))


def test_an_optimizer_of_other_parameters_is_refused(tmp_path):
    trainer(tmp_path, max_steps=2).fit(Named("ab", frozen="cd"), ramp())
    with pytest.raises(ValueError, match=r"AdamW has weights\.b in the checkpoint, but not here"):
        trainer(tmp_path, max_steps=4).fit(Named("ac", frozen="bd"), ramp())


@pytest.mark.parametrize("parallel", [dt.DDP(), dt.FSDP(wrap=[nn.Linear])], ids=["DDP", "FSDP"])
def test_a_models_own_generator_goes_on_where_it_stopped(two_ranks, tmp_path, parallel):
    class Drawing(Tally):
        def __init__(self, seed):
            super().__init__()
            self.layer = nn.Linear(1, 1)
            self.layer.generator = torch.Generator().manual_seed(seed)

        def training_step(self, batch):
            self.seen.append(noise := torch.rand((), generator=self.layer.generator).item())
            return self.layer(torch.full((1,), noise)).sum() + self.weight

    def drawn(steps):
        run = trainer(tmp_path, max_steps=steps, parallel=parallel)
        run.fit(model := Drawing(run.world.rank), DataLoader(range(16), 2))
        return model.seen

    for rank, launches in enumerate(two_ranks.run(lambda: drawn(2) + drawn(5))):
        generator = torch.Generator().manual_seed(rank)
        assert launches == [torch.rand((), generator=generator).item() for _ in range(5)]


# Samplers


class ShufflesInPlace:
    def __init__(self):
        self.indices = list(range(12))

    def __len__(self):
        return 12

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


class CountsItsPasses(ShufflesInPlace):
    passes = 0

    def __iter__(self):
        self.passes += 1
        yield from random.Random(self.passes).sample(self.indices, 12)


class ShufflesInSetEpoch(ShufflesInPlace):
    def set_epoch(self, epoch):
        random.Random(epoch).shuffle(self.indices)

    def __iter__(self):
        return iter(self.indices)


class Tally(dt.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = nn.Parameter(torch.zeros(())), []

    def training_step(self, batch):
        self.seen += batch.tolist()
        return (self.weight - batch.float()).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("sampler", [ShufflesInPlace, CountsItsPasses, ShufflesInSetEpoch])
@pytest.mark.parametrize("limit", [None, 2])
def test_a_sampler_whose_order_depends_on_earlier_epochs_resumes_exactly(tmp_path, sampler, limit):
    def seen(folder, steps):
        run = trainer(tmp_path / folder, max_steps=steps, limit_train_batches=limit)
        run.fit(model := Tally(), DataLoader(range(12), 4, sampler=sampler()))
        return model.seen

    assert [index for steps in (4, 6, 7, 11) for index in seen("resumed", steps)] == seen("unbroken", 11)


class ShufflesItself(Dataset):
    def __init__(self):
        self.values = list(range(12))

    def set_epoch(self, epoch):
        random.shuffle(self.values)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.values[index]


class Lazy(Tally):
    def __init__(self):
        super().__init__()
        self.head = nn.LazyLinear(1)

    def training_step(self, batch):
        return super().training_step(batch) + self.head(batch.float()[:, None]).mean()


def in_place():
    return DataLoader(range(12), 4, sampler=ShufflesInPlace())


@pytest.mark.parametrize(("model_class", "make"), [(Tally, lambda: DataLoader(ShufflesItself(), 4)), (Lazy, in_place)])
def test_a_datasets_set_epoch_and_a_lazy_modules_first_batch_are_repeated_too(tmp_path, model_class, make):
    def last_batch(folder, steps):
        trainer(tmp_path / folder, max_steps=steps).fit(model := model_class(), make())
        return model.seen[-4:]

    assert [last_batch("resumed", steps) for steps in (2, 6, 7, 8)][-1] == last_batch("unbroken", 8)


def test_a_second_fit_with_the_same_loader_repeats_no_epoch(tmp_path):
    model, loader = Tally(), in_place()
    for epochs in (2, 3):
        trainer(tmp_path / "twice", max_epochs=epochs).fit(model, loader)
    trainer(tmp_path / "once", max_epochs=3).fit(unbroken := Tally(), in_place())
    assert model.seen == unbroken.seen


def seen_with_filled_sampler(run_dir, steps, hook):
    def fill(self, trainer):
        sampler.indices = list(range(12))

    sampler = CountsItsPasses()
    sampler.indices = None
    run = trainer(run_dir, max_steps=steps, callbacks=[type("Fill", (dt.Callback,), {hook: fill})()])
    run.fit(model := Tally(), DataLoader(range(12), 4, sampler=sampler))
    return model.seen


def test_a_sampler_that_a_callback_fills_resumes_exactly(tmp_path):
    resumed = [seen_with_filled_sampler(tmp_path / "resumed", steps, "on_fit_start") for steps in (6, 7, 11)]
    assert [index for seen in resumed for index in seen] == seen_with_filled_sampler(tmp_path, 11, "on_fit_start")


def test_a_sampler_whose_earlier_epochs_cannot_be_repeated_is_refused(tmp_path):
    seen_with_filled_sampler(tmp_path, 6, "on_epoch_start")
    with pytest.raises(ValueError, match=r"raised TypeError.* epoch 1 again.*data_version"):
        seen_with_filled_sampler(tmp_path, 9, "on_epoch_start")


def test_a_sampler_that_gives_another_order_is_refused(tmp_path):
    trainer(tmp_path, max_steps=1).fit(Tally(), DataLoader(range(12), 4, sampler=list(range(12))))
    other = DataLoader(range(12), 4, sampler=list(range(12))[::-1])
    with pytest.raises(ValueError, match=r"does not repeat the order.*data_version"):
        trainer(tmp_path, max_steps=3).fit(Tally(), other)
    trainer(tmp_path, max_steps=2, data_version="reversed").fit(model := Tally(), other)
    assert model.seen == [11, 10, 9, 8]


# The data's contents


class Records(Dataset):
    def __init__(self, values):
        self.records = [{"path": f"/data/{value}.png", "label": value} for value in values]

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return self.records[index]["label"]


class Lines(IterableDataset):
    def __init__(self, values):
        self.read = lambda: values

    def __iter__(self):
        return iter(self.read())


LOADERS = {
    "list": lambda values: DataLoader(values, 4, shuffle=True),
    "floats": lambda values: DataLoader(torch.tensor(values) / 7, 4),
    "array": lambda values: DataLoader(np.array(values), 4),
    "records": lambda values: DataLoader(Records(values), 4),
    "subset": lambda values: DataLoader(Subset(range(99), values), 4),
    "concatenated": lambda values: DataLoader(ConcatDataset([Records(values[:3]), Records(values[3:])]), 4),
    "batches": lambda values: list(torch.tensor(values).split(4)),
    "stream": lambda values: dt.Stream(DataLoader(Lines(values), 4), sharded=False),
    "generator": lambda values: dt.Stream(iter(torch.tensor(values).split(4)), sharded=False),
}


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_other_data_inside_an_epoch_is_refused_on_all_ranks(two_ranks, tmp_path, make):
    values = list(range(32))

    def run():
        trainer(tmp_path, max_steps=1).fit(Tally(), make(values))
        trainer(tmp_path, max_steps=2).fit(Tally(), make(values))
        with pytest.raises(ValueError, match=r"stopped inside epoch 1.*changed.*data_version"):
            trainer(tmp_path, max_steps=3).fit(Tally(), make(values[::-1]))
        (afresh := trainer(tmp_path, max_steps=3, data_version="sorted anew")).fit(Tally(), make(values[::-1]))
        return afresh.step

    assert two_ranks.run(run) == [3, 3]


def test_a_refusal_of_other_tables_changes_nothing(tmp_path):
    trainer(tmp_path, max_steps=1).fit(Tally(), DataLoader(Records(range(8)), 4))
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"dataset\.records"):
        trainer(tmp_path, max_steps=2).fit(Tally(), DataLoader(Records(range(1, 9)), 4))
    assert contents(tmp_path) == before


def test_at_an_epochs_end_other_and_added_data_are_accepted(tmp_path):
    trainer(tmp_path, max_epochs=1).fit(Tally(), DataLoader(Records(range(8)), 4))
    trainer(tmp_path, max_epochs=2).fit(model := Tally(), DataLoader(Records(range(3, 15)), 4))
    assert model.seen == list(range(3, 15))


def test_a_dataset_that_fills_a_cache_resumes_in_the_same_process_and_in_a_new_one(tmp_path):
    class Caching(Records):
        def __init__(self):
            super().__init__(range(32))
            self.cache = [None] * 32

        def __getitem__(self, index):
            self.cache[index] = index
            return index

    seen, used = [], Caching()
    for steps, dataset in ((1, used), (2, used), (3, Caching()), (4, Caching())):
        trainer(tmp_path, max_steps=steps).fit(model := Tally(), DataLoader(dataset, 4))
        seen += model.seen
    assert seen == list(range(16))


def test_a_stream_of_unseeded_random_numbers_resumes(tmp_path):
    class Noise(IterableDataset):
        def __iter__(self):
            return iter(np.random.default_rng().random, None)

    for steps in (2, 4):
        trainer(tmp_path, max_steps=steps).fit(model := Tally(), DataLoader(Noise(), 4))
        assert len(model.seen) == 8


def test_a_stream_with_its_own_random_augmentation_resumes(tmp_path):
    class Augmented(IterableDataset):
        def __iter__(self):
            return (value + np.random.default_rng().random() / 2 for value in range(12))

    trainer(tmp_path, max_steps=4).fit(Tally(), DataLoader(Augmented(), 4))
    trainer(tmp_path, max_steps=6).fit(model := Tally(), DataLoader(Augmented(), 4))
    assert list(map(int, model.seen)) == list(range(4, 12))


def test_a_stream_that_differs_after_its_first_batch_is_refused(tmp_path):
    trainer(tmp_path, max_steps=2).fit(Tally(), DataLoader(Lines(range(32)), 4))
    with pytest.raises(ValueError, match="the batches of train_dataloader have changed"):
        trainer(tmp_path, max_steps=3).fit(Tally(), DataLoader(Lines([0, 1, 2, 3, *range(31, 3, -1)]), 4))


def test_a_stream_that_shuffles_in_place_is_refused_in_a_later_epoch(tmp_path):
    class Shuffling(IterableDataset):
        def __init__(self):
            self.values = list(range(12))

        def __iter__(self):
            random.shuffle(self.values)
            return iter(self.values)

    trainer(tmp_path, max_steps=4).fit(Tally(), DataLoader(Shuffling(), 4))
    with pytest.raises(ValueError, match="the batches of train_dataloader have changed"):
        trainer(tmp_path, max_steps=6).fit(Tally(), DataLoader(Shuffling(), 4))


def test_a_digest_ignores_rounding_and_the_folder_and_reads_little():
    def differences(first, second):
        return changed_tables(digests_of_tables(first), digests_of_tables(second))

    images = torch.rand(500, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    assert differences(TensorDataset(images), TensorDataset(images * (1 + 1e-6))) == []
    assert differences(TensorDataset(images), TensorDataset(images.flip(0))) == ["dataset.tensors.0"]
    assert differences(["/scratch/1/a.png"], ["/scratch/2/a.png"]) == []
    assert differences(np.array(["/scratch/1/a.png"]), np.array(["/scratch/22/a.png"])) == []
    assert differences(np.array(["/scratch/1/a.png"]), np.array(["/scratch/1/b.png"])) == ["dataset"]
    huge = torch.ones(1, 3).expand(10**12, 3)
    assert differences(huge, torch.zeros(1, 3).expand(10**12, 3)) == ["dataset"]


def test_a_digest_reads_arrow_and_pandas_tables():
    datasets, pandas = pytest.importorskip("datasets"), pytest.importorskip("pandas")
    columns = {"text": [f"text {number}" for number in range(200)], "score": np.linspace(0, 1, 200)}
    arrow, frame = datasets.Dataset.from_dict(columns), pandas.DataFrame(columns)
    for table, other in ((arrow.shuffle(0), arrow.shuffle(1)), (frame, frame[::-1])):
        assert not changed_tables(digests_of_tables(table), digests_of_tables(table))
        assert changed_tables(digests_of_tables(table), digests_of_tables(other))


# The loss


def test_a_loss_over_all_ranks_keeps_its_number_of_samples(two_ranks, tmp_path):
    class Contrastive(Scalar):
        needs_all_ranks = True

    def fit(steps, batch_size):
        (run := trainer(tmp_path, max_steps=steps, global_batch_size=8)).fit(Contrastive(), numbers(64, batch_size))
        return run.step

    two_ranks.run(lambda: fit(2, 4))
    with pytest.raises(ValueError, match="had 2 ranks and now has 1"):
        fit(4, 4)
    with pytest.raises(ValueError, match="had 2 ranks and now has 1"):
        fit(4, 2)
    assert fit(4, 8) == 4


# A finished run


def model_with_default(default_lr, **given):
    class Model(Tally):
        def __init__(self, lr=default_lr, num_workers=0):
            super().__init__()
            self.save_hyperparameters()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.hparams.lr)

    return Model(**given)


def relaunch(tmp_path, monkeypatch, first, second):
    def fit(model=None, data=(16, 4), **settings):
        monkeypatch.setattr("dtrainer.calls.folder_record._models_finished_here", {})
        model = model or model_with_default(0.1)
        trainer(tmp_path, **{"max_steps": 3, **settings}).fit(model, DataLoader(range(data[0]), data[1]))
        return model

    fit(**first)
    return fit(**second)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"model": model_with_default(0.1, lr=0.2)}, "model.lr changed from 0.1 to 0.2"),
        ({"model": model_with_default(0.1, lr=0.2)}, {}, "model.lr changed from 0.2 to 0.1"),
        ({}, {"gradient_clip_norm": 1.0}, "gradient_clip_norm changed"),
        ({}, {"seed": 5}, "seed changed"),
        ({}, {"max_steps": 2}, "max_steps changed from 3 to 2"),
        ({}, {"data_version": "new"}, "data_version changed"),
        ({}, {"data": (16, 2)}, "The batch size changed"),
        ({}, {"data": (20, 4)}, "The length of the dataset changed"),
    ],
)
def test_a_finished_run_refuses_a_setting_that_would_give_other_weights(tmp_path, monkeypatch, first, second, message):
    with pytest.raises(ValueError, match=f"(?s)nothing would be trained with these new settings.*{message}"):
        relaunch(tmp_path, monkeypatch, first, second)


@pytest.mark.parametrize(
    "second",
    [
        {"model": model_with_default(0.2)},
        {"model": model_with_default(0.1, num_workers=4)},
        {"log_every": "1 step", "keep_checkpoints": 5, "max_epochs": 9},
    ],
)
def test_a_finished_run_accepts_a_new_default_and_settings_of_other_purposes(tmp_path, monkeypatch, capfd, second):
    model = relaunch(tmp_path, monkeypatch, {}, second)
    assert not model.seen and model.weight == dt.load_weights(tmp_path)["weight"] != 0
    assert "other settings" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("argument", "counts"),
    [
        ("model.log_std_init", True),
        ("data.train_on_prompt", True),
        ("model.lora_rank", True),
        ("hparams.job_id", False),
    ],
)
def test_an_arguments_purpose_is_read_from_its_name(argument, counts):
    assert may_affect_weights(argument) == counts
