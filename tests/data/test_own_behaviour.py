"""Batches, samplers and loaders with behaviour of their own give what they give in a plain loop."""

import itertools
import math
import os
import queue
import threading

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, Sampler, SubsetRandomSampler, TensorDataset
from toys import Points, Scalar, column, numbers, samples_seen, trainer

import dtrainer as dt
from dtrainer.data.transfer import DeviceTransfer

DATA = TensorDataset(torch.arange(24, dtype=torch.float64))
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-5}


def place():
    return {"num_replicas": int(os.environ.get("WORLD_SIZE", 1)), "rank": int(os.environ.get("RANK", 0))}


class InPlace:
    def __init__(self, x):
        self.x = x

    def to(self, device):
        self.x, self.device = self.x.to(device), torch.device(device)


class InPlaceDict(dict):
    def to(self, device):
        self.update(x=self["x"].to(device), device=torch.device(device))


IN_PLACE = {
    "batch": (InPlace, lambda batch: (batch.x, batch.device)),
    "part": (lambda x: {"part": [InPlace(x)]}, lambda batch: (batch["part"][0].x, batch["part"][0].device)),
    "dict": (lambda x: InPlaceDict(x=x), lambda batch: (batch["x"], batch["device"])),
}


@pytest.mark.parametrize("kind", IN_PLACE)
def test_a_to_that_returns_none_has_moved_its_object(ranks, tmp_path, kind):
    wrap, unwrap = IN_PLACE[kind]

    class Model(Scalar):
        def training_step(self, batch):
            return self.weight * unwrap(batch)[0].mean()

        def validation_step(self, batch):
            self.log("val_loss", unwrap(batch)[0].mean())

        def predict_step(self, batch):
            return wrap(unwrap(batch)[0] * 2)

    def run(size):
        batches, model = [wrap(x) for x in DATA.tensors[0].split(4)], Model(lr=1.0)
        trainer(tmp_path, max_epochs=1, accumulate_grad_batches=6 // size).fit(model, batches, batches)
        model.needs_all_ranks = True  # So that a rank without a batch gets another rank's as a filler.
        outputs = trainer(tmp_path).predict(model, batches[:1]) or []
        return model.weight.item(), [unwrap(output)[0].tolist() for output in outputs]

    assert ranks.run(run, ranks.size)[0] == (pytest.approx(-11.5), [[0, 2, 4, 6]])
    assert column(tmp_path, "val", "val_loss") == [11.5]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", IN_PLACE)
def test_a_to_that_returns_none_moves_its_object_to_a_gpu(kind):
    wrap, unwrap = IN_PLACE[kind]
    x, device = unwrap(DeviceTransfer(gpu := torch.device("cuda", 0)).start(wrap(torch.ones(2)))())
    assert x.device == device == gpu


class FixedLength(DistributedSampler):
    def __init__(self):
        super().__init__(DATA, **place())
        self.batches = [list(range(start, start + 2)) for start in range(0, 22, 2)]
        self.length = len(list(iter(self)))

    def __iter__(self):
        return iter(self.batches[self.rank :: self.num_replicas])

    def __len__(self):
        return self.length


class FilledBuckets(DistributedSampler):
    """Repeats samples until each bucket gives every rank full batches."""

    def __init__(self):
        super().__init__(DATA, **place())
        self.buckets = [[*range(7), *range(5)], [*range(7, 24), 7]]
        self.total_size = sum(map(len, self.buckets))
        self.num_samples = self.total_size // self.num_replicas

    def __iter__(self):
        batches = [bucket[start : start + 2] for bucket in self.buckets for start in range(0, len(bucket), 2)]
        return iter(batches[self.rank :: self.num_replicas])

    def __len__(self):
        return self.num_samples // 2


class Pairs(Sampler):
    def __init__(self):
        self.sampler = DistributedSampler(DATA, shuffle=False, **place())
        self.length = math.ceil(len(self.sampler) / 2)

    def __iter__(self):
        return (pair.tolist() for pair in torch.tensor(list(self.sampler)).split(2))

    def __len__(self):
        return self.length


class FixedIndices(DistributedSampler):
    def __init__(self):
        super().__init__(DATA, shuffle=False, **place())
        self.length = self.num_samples

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(range(self.rank, len(DATA), self.num_replicas))


OWN_LENGTHS = {
    "batch sampler": lambda: DataLoader(DATA, batch_sampler=FixedLength()),
    "filled buckets": lambda: DataLoader(DATA, batch_sampler=FilledBuckets()),
    "wrapper": lambda: DataLoader(DATA, batch_sampler=Pairs()),
    "sampler": lambda: DataLoader(DATA, 5, sampler=FixedIndices()),
}


@pytest.mark.parametrize(
    ("kind", "dtype"), [*((kind, torch.float64) for kind in OWN_LENGTHS), ("batch sampler", torch.float32)], ids=str
)
def test_a_distributed_sampler_that_computes_its_length_in_init_has_that_of_all_ranks(ranks, tmp_path, kind, dtype):
    def one_cycle(parameters, total_steps):
        optimizer = torch.optim.SGD(parameters, 0.1)
        return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=total_steps)

    class OneCycle(Scalar):
        def configure_optimizers(self):
            optimizer, scheduler = one_cycle(self.parameters(), self.trainer.total_steps)
            return optimizer, dt.Schedule(scheduler, every="step")

    def fit(size):
        run = trainer(tmp_path, max_epochs=2, accumulate_grad_batches=6 // size)
        run.fit(model := OneCycle().to(dtype), OWN_LENGTHS[kind]())
        return (run.total_steps, run.step, model.weight.item()), model.seen

    batches = [batch[0].tolist() for batch in OWN_LENGTHS[kind]()]
    steps = [list(itertools.chain(*batches[start : start + 6])) for start in range(0, len(batches), 6)] * 2
    weight = torch.zeros((), dtype=dtype, requires_grad=True)
    optimizer, scheduler = one_cycle([weight], len(steps))
    for samples in steps:
        weight.grad = torch.tensor(samples, dtype=dtype).mean()
        optimizer.step()
        scheduler.step()

    results, seen = zip(*ranks.run(fit, ranks.size), strict=True)
    assert results == ((len(steps), len(steps), pytest.approx(weight.item(), abs=TOLERANCES[dtype])),) * ranks.size
    assert samples_seen(seen) == [value for batch in batches for value in batch] * 2


def test_a_sampler_that_stops_after_one_ranks_part_is_refused_and_an_endless_one_trains(two_ranks, tmp_path):
    class Cut(FixedLength):
        def __iter__(self):
            return itertools.islice(super().__iter__(), getattr(self, "length", 5))

    class Endless(FixedIndices):
        def __iter__(self):
            return itertools.cycle(super().__iter__())

    def fit():
        with pytest.raises(ValueError, match=r"Cut yields only 10 indices of a dataset of 24.*dt\.Stream"):
            trainer(tmp_path / "cut", max_steps=2).fit(Scalar(), DataLoader(DATA, batch_sampler=Cut()))
        (run := trainer(tmp_path / "endless", max_steps=2)).fit(Scalar(), DataLoader(DATA, sampler=Endless()))
        return run.step

    assert two_ranks.run(fit) == [2, 2]


@pytest.mark.parametrize("has_own_length", [True, False])
def test_a_sampler_that_picks_its_ranks_indices_in_init_must_be_a_stream(two_ranks, tmp_path, has_own_length):
    class Strided(DistributedSampler):
        def __init__(self):
            super().__init__(DATA, **place())
            self.own = range(self.rank, len(DATA), self.num_replicas)

        def __len__(self):
            return len(self.own) if has_own_length else super().__len__()

        def __iter__(self):
            return iter(self.own)

    def fit():
        loader = DataLoader(DATA, 4, sampler=Strided())
        with pytest.raises(ValueError, match=r"dt\.Stream"):
            trainer(tmp_path / "refused", max_epochs=1).fit(Scalar(), loader)
        trainer(tmp_path / "stream", max_epochs=1).fit(model := Scalar(), dt.Stream(loader, sharded=True))
        return model.seen

    assert sorted(samples_seen(two_ranks.run(fit))) == list(range(24))
    assert not list(tmp_path.glob("refused/checkpoints/*"))


class ReadsAhead(DataLoader):
    """Its thread loads one batch whenever the step calls `load_one`, and whenever no batch is ready."""

    def __iter__(self):
        batches, ready, self.shared["wanted"] = super().__iter__(), queue.Queue(), queue.Queue()

        def load(wanted):
            while wanted.get():
                ready.put(next(batches, None))
                wanted.task_done()

        threading.Thread(target=load, args=(self.shared["wanted"],), daemon=True).start()
        try:
            while True:
                if ready.empty():
                    self.load_one()
                if (batch := ready.get()) is None:
                    return
                yield batch
        finally:
            self.shared["wanted"].put(False)

    def load_one(self):
        self.shared["wanted"].put(True)
        self.shared["wanted"].join()


class Background(DataLoader):
    """Its thread runs freely, and the first batch is handed out only when 100 are ready."""

    def __iter__(self):
        ready, started = queue.Queue(100), threading.Event()

        def load():
            for batch in itertools.chain(DataLoader.__iter__(self), [None]):
                ready.put(batch)
                if ready.full() or batch is None:
                    started.set()

        threading.Thread(target=load, daemon=True).start()
        started.wait()
        return iter(ready.get, None)


ORDERS = {
    "shuffle": lambda: {"shuffle": True},
    "sampler": lambda: {"sampler": SubsetRandomSampler(range(720))},
    "workers": lambda: {"sampler": SubsetRandomSampler(range(720)), "num_workers": 1},
}


@pytest.mark.parametrize(
    ("size", "order"), [(1, "shuffle"), (2, "shuffle"), (3, "shuffle"), (1, "sampler"), (3, "sampler"), (2, "workers")]
)
def test_a_loader_that_reads_ahead_on_a_thread_leaves_the_steps_random_numbers_alone(pools, tmp_path, size, order):
    ranks = pools[size]

    class Drawing(Scalar):
        def training_step(self, batch, batch_idx):
            if isinstance(self.loader, ReadsAhead):
                self.loader.load_one()
            self.seen.append((batch_idx, batch[0].tolist(), torch.rand(()).item()))
            return self.weight * 1

    def fit(kind):
        model = Drawing()
        model.loader = kind(TensorDataset(torch.arange(720.0)), 2, **ORDERS[order]())
        # The trainer's copy of the loader shares this.
        model.loader.shared = {}
        trainer(tmp_path / kind.__name__, max_epochs=1, accumulate_grad_batches=20).fit(model, model.loader)
        return model.seen

    expected = ranks.run(fit, DataLoader)
    assert ranks.run(fit, ReadsAhead) == expected
    assert ranks.run(fit, Background) == expected


class Restarting:
    def __iter__(self):
        self.batches = iter(numbers(10, 2))
        return self

    def __next__(self):
        return next(self.batches)


class Once:
    def __init__(self, loader):
        self.batches = iter(loader)

    def __iter__(self):
        """A docstring does not start anything anew."""
        return self

    def __next__(self):
        return next(self.batches)


class OnceThroughAttribute(Once):
    def __iter__(self):
        return self.batches


def test_a_loader_with_next_whose_iter_starts_anew_validates(ranks, tmp_path):
    def fit(size):
        stream = dt.Stream(Restarting(), sharded=False)
        trainer(tmp_path, max_epochs=2).fit(Scalar(), numbers(4, 1), stream if size > 1 else Restarting())

    ranks.run(fit, ranks.size)
    assert column(tmp_path, "val", "val_loss") == [4.5, 4.5]


@pytest.mark.parametrize(
    "once", [iter, lambda loader: iter(list(loader)), lambda loader: (b for b in loader), Once, OnceThroughAttribute]
)
def test_a_validation_loader_that_can_be_read_only_once_is_refused(tmp_path, once):
    with pytest.raises(TypeError, match="can be read only once"):
        trainer(tmp_path, max_epochs=1).fit(Scalar(), numbers(4, 1), once(numbers(10, 2)))


@pytest.mark.parametrize("kind", OWN_LENGTHS)
def test_a_sampler_that_computes_its_length_in_init_has_that_of_all_ranks_in_a_stream(two_ranks, tmp_path, kind):
    def fit():
        run = trainer(tmp_path, max_epochs=1)
        run.fit(Scalar(), dt.Stream(OWN_LENGTHS[kind](), sharded=False))
        return run.total_steps, run.step

    steps = -(-len(list(OWN_LENGTHS[kind]())) // 2)
    assert two_ranks.run(fit) == [(steps, steps)] * 2


def contrastive_loss(rows):
    return torch.nn.functional.cross_entropy(rows @ rows.T, torch.arange(len(rows)))


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_a_filler_batchs_rows_are_not_among_those_gathered(ranks, tmp_path, dtype):
    points = Points(9).x.to(dtype)

    class Gathering(Scalar):
        needs_all_ranks = True

        def validation_step(self, batch):
            rows = self.trainer.world.all_gather(batch)
            self.validated += rows.tolist()
            self.log("val_loss", contrastive_loss(rows))

    def validate():
        metrics = (run := trainer(tmp_path)).validate(model := Gathering(), DataLoader(points, 2))
        return model.validated, metrics["val_loss"], len(run.world.all_gather(torch.ones(1)))

    loss = sum(contrastive_loss(rows).item() * len(rows) for rows in points.split(2 * ranks.size)) / 9
    expected = points.tolist(), pytest.approx(loss, abs=TOLERANCES[dtype]), ranks.size
    assert ranks.run(validate) == [expected] * ranks.size


def test_a_step_that_looks_for_its_own_rows_survives_a_filler_batch(tmp_path, two_ranks):
    points = Points(6).x

    class FindsOwnRows(Scalar):
        needs_all_ranks = True

        def validation_step(self, batch):
            targets = torch.arange(len(batch)) + len(batch) * self.trainer.world.rank
            logits = batch @ self.trainer.world.all_gather(batch).T
            self.log("val_loss", torch.nn.functional.cross_entropy(logits, targets))
            self.validated.append(batch)

    def validate():
        metrics = trainer(tmp_path).validate(model := FindsOwnRows(), DataLoader(points, 2))
        return metrics["val_loss"], len(model.validated)

    loss = pytest.approx(sum(contrastive_loss(rows).item() * len(rows) for rows in points.split(4)) / 6)
    assert two_ranks.run(validate) == [(loss, 2), (loss, 1)]


def test_a_filler_that_fails_before_it_stores_gathered_rows_is_an_error(two_ranks, tmp_path):
    class StoresLate(Scalar):
        needs_all_ranks = True

        def validation_step(self, batch):
            rows = self.trainer.world.all_gather(batch[0])
            self.log("val_loss", rows[self.trainer.world.rank])
            self.validated.append(rows)

    def validate():
        with pytest.raises(ValueError, match=r"raised IndexError.* before it had updated validated"):
            trainer(tmp_path).validate(StoresLate(), numbers(3, 1))

    two_ranks.run(validate)


@pytest.mark.parametrize(("gathers", "samples"), [(False, 2), (False, 9), (True, 9)])
def test_a_filler_keeps_what_it_gathers_and_none_of_its_own_results(ranks, tmp_path, gathers, samples):
    class Collecting(Scalar):
        needs_all_ranks = True

        def on_validation_start(self):
            self.own, self.everyones, self.total = [], torch.zeros(0), 0.0

        def validation_step(self, batch):
            self.own.append(batch[0])
            self.total += batch[0].sum().item()
            if gathers:
                self.everyones = torch.cat([self.everyones, self.trainer.world.all_gather(batch[0])])
            self.log("val_loss", 0.0)

    def validate():
        trainer(tmp_path).validate(model := Collecting(), numbers(samples, 2))
        return [each for batch in model.own for each in batch.tolist()], model.total, model.everyones.tolist()

    own, totals, everyones = zip(*ranks.run(validate), strict=True)
    assert sorted(itertools.chain(*own)) == list(range(samples)) and sum(totals) == sum(range(samples))
    assert everyones == (list(range(samples)) * gathers,) * ranks.size


class Storing(Scalar):
    """`store` gets the module, the rank's own rows and, with `gathers`, those of all ranks."""

    needs_all_ranks = True

    def __init__(self, store, gathers):
        super().__init__()
        self.store, self.gathers = store, gathers
        self.number, self.tensor, self.items, self.by_key = 0, torch.zeros(()), [], {}
        self.register_buffer("buffer", torch.zeros(()))

    def validation_step(self, batch):
        self.store(self, batch[0], self.trainer.world.all_gather(batch[0]) if self.gathers else None)
        self.log("val_loss", 0.0)


# Each has a way to store results, and a way to count the samples that were stored.
OWN_RESULTS = {
    "number": (lambda m, own, _: setattr(m, "number", m.number + len(own)), lambda m: m.number),
    "tensor": (lambda m, own, _: m.tensor.add_(len(own)), lambda m: m.tensor.item()),
    "buffer": (lambda m, own, _: m.buffer.add_(len(own)), lambda m: m.buffer.item()),
    "sizes": (lambda m, own, _: m.items.append(len(own)), lambda m: sum(m.items)),
    "rows": (lambda m, own, _: m.items.append(own), lambda m: sum(map(len, m.items))),
    "labels": (lambda m, own, _: m.items.extend((own % 2).tolist()), lambda m: len(m.items)),
    "mixed": (lambda m, own, rows: m.items.append((own, rows)), lambda m: sum(len(own) for own, _ in m.items)),
}


@pytest.mark.parametrize("kind", OWN_RESULTS)
def test_a_fillers_own_results_never_count(two_ranks, tmp_path, kind):
    store, count = OWN_RESULTS[kind]

    def validate(samples, gathers):
        try:
            trainer(tmp_path).validate(model := Storing(store, gathers), numbers(samples, 4))
        except ValueError as error:
            return str(error)
        return count(model)

    for samples in (4, 11, 12):
        assert sum(two_ranks.run(validate, samples, False)) == samples
        results = two_ranks.run(validate, samples, True)
        # Where the values differ between the ranks, they are plainly the rank's own.
        if (samples == 11 and kind != "mixed") or (samples, kind) == (12, "rows"):
            assert sum(results) == samples
        else:
            assert all("cannot tell them from gathered ones" in str(each) for each in results), (samples, results)


@pytest.mark.parametrize("samples", [8, 16, 19])
def test_gathered_results_stay_whole_on_every_rank(pools, tmp_path, samples):
    def store(module, own, rows):
        module.items += (rows > 2).tolist()  # Labels in order, so that the last batch repeats the one before.
        module.by_key.update({int(row): 1 for row in rows} if samples > 8 else {})
        module.validated.append({"rows": rows})

    def validate():
        trainer(tmp_path).validate(model := Storing(store, gathers=True), numbers(samples, 4))
        return model.items, len(model.by_key), torch.cat([each["rows"] for each in model.validated]).tolist()

    expected = [each > 2 for each in range(samples)], samples * (samples > 8), list(range(samples))
    assert pools[3].run(validate) == [expected] * 3
