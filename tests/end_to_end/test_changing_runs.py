"""Runs whose data, hooks or settings change as they go still resume exactly and ignore the intervals."""

import itertools
import os
import random
import signal

import numpy as np
import pytest
import torch
import torchmetrics
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, MultiStepLR, OneCycleLR, SequentialLR
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler
from toys import (
    Flow,
    Net,
    Points,
    Scalar,
    Scored,
    checkpoint,
    column,
    fit_until,
    numbers,
    rows,
    samples_seen,
    trainer,
    weights,
)

import dtrainer as dt


class Resampled(Dataset):
    """Each epoch is longer than the last, and drawn again."""

    values = (0.0,)

    def set_epoch(self, epoch):
        self.values = np.random.rand(4 + 2 * epoch).tolist()

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return [self.values[index]]


class ShuffledInSetEpoch(Sampler):
    def set_epoch(self, epoch):
        self.order = random.sample(range(6), 6)

    def __iter__(self):
        return iter(self.order)


class ShuffledStream(IterableDataset):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return ([float(n)] for n in random.Random(self.epoch).sample(range(6), 6))


class Mixing(DataLoader):
    def __iter__(self):
        return ([batch[0] * torch.rand(())] for batch in super().__iter__())


class Counting:
    """Goes on from where the last epoch left it."""

    next = 0

    def __iter__(self):
        while True:
            self.next += 1
            yield [torch.tensor([float(self.next)])]

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def restarting():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Flow(range(50)), None)


PERSISTENT = {"num_workers": 1, "persistent_workers": True}
SOURCES = {
    "resampled": lambda: DataLoader(Resampled(), shuffle=True),
    "resampled in workers": lambda: DataLoader(Resampled(), shuffle=True, **PERSISTENT),
    "sampler": lambda: numbers(6, 1, sampler=ShuffledInSetEpoch()),
    "stream in workers": lambda: dt.Stream(DataLoader(ShuffledStream(), **PERSISTENT), sharded=False),
    "mixing": lambda: Mixing(numbers(6, 1).dataset, num_workers=1),
    "counting": lambda: dt.Stream(Counting(), sharded=False),
    "restarting": lambda: dt.Stream(restarting(), sharded=False),
    "generator": lambda: dt.Stream(([torch.tensor([n + random.random()])] for n in itertools.count()), sharded=False),
}


class Jolt(dt.Callback):
    def on_epoch_start(self, trainer):
        trainer.model.weight.data += torch.rand(())


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.slow
def test_data_that_changes_between_epochs(two_ranks, tmp_path, kind):
    settings = {"max_epochs": 3, "limit_train_batches": 6, "callbacks": [Jolt()]}

    def fit(name, **changes):
        trainer(tmp_path / name, **settings | changes).fit(model := Scalar(), SOURCES[kind](), numbers(3, 1))
        return model

    def compare():
        expected = fit("uninterrupted")
        assert fit("unvalidated", validate_every=None).weight == expected.weight
        for step in (3, 4, 5):
            before = fit_until(step, tmp_path / str(step), Scalar(), SOURCES[kind](), numbers(3, 1), **settings)
            after = fit(str(step))
            assert (before.seen + after.seen, after.weight) == (expected.seen, expected.weight), step
        return expected.seen, expected.weight.item()

    seen, final = zip(*two_ranks.run(compare), strict=True)
    assert len(samples_seen(seen)) == (16 if "resampled" in kind else 18) and final[0] == final[1]


class OwnHalf(Sampler):
    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def __iter__(self):
        return iter(torch.randperm(20, generator=self.generator)[int(os.environ["RANK"]) :: 2].tolist())


@pytest.mark.parametrize(
    ("stream", "is_whole"),
    [
        (lambda: dt.Stream(numbers(20, 2, sampler=OwnHalf(0)), sharded=True), True),
        (lambda: dt.Stream(numbers(20, 2, sampler=OwnHalf(int(os.environ["RANK"]))), sharded=True), False),
        (lambda: dt.Stream(numbers(20, 2, sampler=DistributedSampler(range(20))), sharded=False), True),
    ],
    ids=["a shared shuffle", "a shuffle for each rank", "a DistributedSampler"],
)
def test_a_stream_keeps_what_its_sampler_means(two_ranks, tmp_path, stream, is_whole):
    def fit():
        trainer(tmp_path, max_epochs=1).fit(model := Scalar(), stream())
        return model.seen

    assert (sorted(samples_seen(two_ranks.run(fit))) == list(range(20))) == is_whole


def test_indices_reach_the_dataset_as_a_dataloader_would_pass_them(two_ranks, tmp_path):
    class Key:
        pass

    class Strict(Dataset):
        def __getitem__(self, index):
            assert type(index) in (list, Key)
            return [torch.ones(len(index)) if type(index) is list else torch.ones(())]

    def fit():
        whole_batches = DataLoader(Strict(), None, sampler=BatchSampler(numbers(8, 1).sampler, 2, False))
        by_object = DataLoader(Strict(), 2, sampler=[Key() for _ in range(8)])
        return trainer(tmp_path).validate(Scalar(), [whole_batches, by_object, list(numbers(3, 1))])

    assert two_ranks.run(fit) == [{"val_loss/0": 1.0, "val_loss/1": 1.0, "val_loss/2": 1.0}] * 2


@pytest.mark.parametrize("adds_group", [False, True])
def test_unfreezing_by_stages_survives_a_resume(two_ranks, tmp_path, adds_group):
    class Staged(Net):
        def configure_optimizers(self):
            self.net[0].requires_grad_(False)
            return torch.optim.AdamW((self.net[-1] if adds_group else self).parameters(), 0.05)

    class Unfreeze(dt.Callback):
        def on_epoch_start(self, trainer):
            if trainer.epoch == 2:
                part = trainer.model.net[0].requires_grad_(True)
                if adds_group:
                    trainer.optimizers[0].add_param_group({"params": part.parameters(), "lr": 0.01})

    def compare():
        loader, settings = DataLoader(Points(12), 2), {"max_epochs": 3, "callbacks": [Unfreeze()]}
        trainer(tmp_path / "uninterrupted", **settings).fit(uninterrupted := Staged(), loader)
        fit_until(4, tmp_path / "resumed", Staged(), loader, **settings)
        trainer(tmp_path / "resumed", **settings).fit(resumed := Staged(), loader)
        assert torch.equal(weights(resumed), weights(uninterrupted))
        assert not torch.equal(weights(resumed.net[0]), weights(Net().net[0]))

    two_ranks.run(compare)


class EpochMean(dt.Callback):
    def on_epoch_end(self, trainer):
        trainer.model.log("epoch_mean", trainer.model.mean)


class Gathering(Scalar):
    def __init__(self):
        super().__init__()
        self.mean = torchmetrics.MeanMetric()

    def training_step(self, batch):
        self.mean.update(batch[0])
        return self.weight * 1


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_metric_over_an_epoch_survives_a_resume(pools, tmp_path, size):
    settings = {"max_epochs": 1, "callbacks": [EpochMean()]}
    pools[2].run(lambda: fit_until(3, tmp_path, Gathering(), numbers(10, 1), **settings) and None)
    pools[size].run(lambda: trainer(tmp_path, **settings).fit(Gathering(), numbers(10, 1)))
    assert rows(tmp_path)[-1] == {"step": 5, "epoch": 1, "phase": "train", "epoch_mean": 4.5}


def test_a_signal_as_an_epoch_starts_loses_no_row(tmp_path):
    class Preempt(EpochMean):
        def on_epoch_start(self, trainer):
            if trainer.epoch == 2:
                signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit):
        trainer(tmp_path, max_epochs=3, callbacks=[Preempt()]).fit(Gathering(), numbers(2, 1))
    trainer(tmp_path, max_epochs=3, callbacks=[EpochMean()]).fit(Gathering(), numbers(2, 1))
    assert [row["epoch"] for row in rows(tmp_path) if "epoch_mean" in row] == [1, 2, 3]


def test_what_a_callback_logs_after_a_validation_belongs_to_its_step(tmp_path):
    class Distance(dt.Callback):
        def on_validation_end(self, trainer):
            trainer.model.log("distance", abs(trainer.step - 2))

    run = trainer(tmp_path, max_epochs=3, callbacks=[Distance(), dt.KeepBest("distance", "min", strict=False)])
    run.fit(model := Scalar(), numbers(1, 1), numbers(1, 1))
    assert checkpoint(tmp_path, "best.pt")["step"] == 2
    assert run.validate(model, numbers(1, 1)) == {"val_loss": 0.0, "distance": 1.0}


def test_the_best_checkpoint_outlives_its_callback(tmp_path):
    loaders = numbers(1, 1), numbers(1, 1)
    trainer(tmp_path, max_epochs=3, callbacks=[dt.KeepBest("val_loss")]).fit(Scored(range(9)), *loaders)
    for epochs in (5, 7):
        trainer(tmp_path, max_epochs=epochs).fit(Scored(range(9)), *loaders)
    assert checkpoint(tmp_path, "best.pt")["step"] == 1


def warm_up_and_decay(optimizer, steps):
    parts = [LinearLR(optimizer, 0.1, total_iters=steps), CosineAnnealingLR(optimizer, 20)]
    return [dt.Schedule(SequentialLR(optimizer, parts, [steps]), every="step")]


@pytest.mark.parametrize(
    "schedules",
    [
        lambda optimizer, steps: [dt.Schedule(MultiStepLR(optimizer, [steps]), every="step")],
        lambda optimizer, steps: [dt.Schedule(OneCycleLR(optimizer, 1.0, 10, pct_start=steps / 10), every="step")],
        warm_up_and_decay,
        lambda optimizer, steps: [
            dt.Schedule(LinearLR(optimizer, 0.1, total_iters=steps), every="step"),
            dt.Schedule(CosineAnnealingLR(optimizer, 5, eta_min=0.1), every="epoch"),
        ],
    ],
    ids=["milestones", "one cycle", "sequential", "by steps and by epochs"],
)
def test_a_changed_schedule_is_used_and_the_optimizers_own_state_stays(tmp_path, schedules):
    class CountingSGD(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["updates"] += 1
            return super().step()

    class Scheduled(Scalar):
        def configure_optimizers(self):
            optimizer = CountingSGD([{"params": self.parameters(), "updates": 0}], 1.0, momentum=0.9)
            return optimizer, *schedules(optimizer, self.lr)

    settings = {"max_steps": 9, "log_every": "1 step"}
    trainer(tmp_path / "new", **settings).fit(Scheduled(4), numbers(2, 1))
    fit_until(5, tmp_path / "changed", Scheduled(8), numbers(2, 1), **settings)
    (run := trainer(tmp_path / "changed", **settings)).fit(Scheduled(4), numbers(2, 1))
    assert column(tmp_path / "changed", "train", "lr")[5:] == column(tmp_path / "new", "train", "lr")[5:]
    assert run.optimizers[0].param_groups[0]["updates"] == 9


def test_an_interval_in_time_counts_over_launches(tmp_path):
    settings = {"max_steps": 9, "validate_every": "1 h", "max_time": "0.000001 s"}
    trainer(tmp_path, **settings).fit(Scalar(), numbers(9, 1), numbers(1, 1))
    saved = checkpoint(tmp_path)
    saved["clock"]["elapsed_s"] += 3600
    torch.save(saved, (tmp_path / "checkpoints/last.pt").resolve())
    for _ in range(2):
        trainer(tmp_path, **settings).fit(Scalar(), numbers(9, 1), numbers(1, 1))
    assert column(tmp_path, "val", "step") == [2]


def test_a_step_may_log_train_loss_itself(tmp_path):
    class Own(Scalar):
        def training_step(self, batch):
            self.log("train_loss", batch[0].mean())
            return self.weight / batch[0].mean()

    trainer(tmp_path, max_epochs=1, on_nonfinite="skip").fit(Own(), numbers(3, 1))
    assert column(tmp_path, "train", "train_loss") == [1.5]


def test_a_buffer_that_is_a_cache_may_differ_between_the_ranks(two_ranks, tmp_path):
    class Caching(Scalar):
        def training_step(self, batch):
            self.cache = torch.zeros(int(batch[0]) + 1)
            return self.weight * 1

    def fit():
        (model := Caching()).register_buffer("cache", torch.zeros(1), persistent=False)
        trainer(tmp_path, max_epochs=1, parallel=dt.DDP(broadcast_buffers=False)).fit(
            model, numbers(4, 1), numbers(2, 1)
        )
        trainer(tmp_path).validate(model, numbers(2, 1))
        return len(model.cache)

    assert two_ranks.run(fit) == [3, 4]


def test_the_sanity_check_sets_no_record_of_a_metric(tmp_path):
    class Recording(Scalar):
        def validation_step(self, batch):
            self.record.update(batch[0])
            self.log("mean", self.record)

    (model := Recording()).record = torchmetrics.MinMaxMetric(torchmetrics.MeanMetric())
    trainer(tmp_path, max_epochs=1).fit(model, numbers(1, 1), numbers(10, 1))
    assert column(tmp_path, "val", "mean_min") == [4.5]
