"""`dtrainer.lightning.Trainer` on several ranks. The oracle is Lightning in one process, with the same global batch."""

import os
import pickle
import time
from unittest import mock

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks as C
from lightning_modules import Full, Gan, Plain, assert_same_weights, loader, make, variant
from torch.distributed import all_reduce
from torch.utils.data import DataLoader, IterableDataset

import dtrainer as dt
from dtrainer.distributed.sync import Synchronizer
from dtrainer.lightning import Trainer, adapt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def batches_of(size, samples, seed):
    return DataLoader(loader(samples, seed).dataset, size)


class Shrinking(L.Callback):
    """It changes weights and runs a collective, so every rank must call it for every step."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        trainer.strategy.barrier()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        assert outputs["loss"].ndim == 0 and len(batch[0])
        module.scale.data *= 1 - 0.01 * batch_idx


def with_own_step(self, epoch, batch_idx, optimizer, closure):
    optimizer.step(closure)


def with_plain_backward(self, batch):
    self.optimizers().zero_grad()
    (loss := Plain.training_step(self, batch)).backward()
    self.optimizers().step()
    return loss


def with_gathered_loss(self, batch):
    logits = self.all_gather(self(batch[0]), sync_grads=True).reshape(-1, 3)
    return torch.nn.functional.cross_entropy(logits @ logits.T, torch.arange(len(logits)))


MODULES = {
    "a plain backward": lambda: variant(automatic_optimization=False, training_step=with_plain_backward),
    "a gathered loss": lambda: variant(training_step=with_gathered_loss),
    "automatic": Full,
    "manual": Gan,
    "optimizer_step": lambda: variant(Full, optimizer_step=with_own_step),
    "a closure": lambda: variant(configure_optimizers=lambda self: torch.optim.LBFGS(self.parameters(), 0.1, 2)),
}


def train(kind, name, batch_size, samples, **options):
    trainer, module = make(kind, callbacks=[Shrinking()], **options), MODULES[name]()
    trainer.fit(module, batches_of(batch_size, samples, 0), batches_of(4, 9, 1))
    metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
    return module.state_dict(), metrics, trainer.global_step


@pytest.mark.parametrize(("size", "samples"), [(2, 19), (3, 17)])
@pytest.mark.parametrize("name", MODULES)
def test_uneven_ranks_give_the_numbers_of_one_process(pools, name, size, samples):
    expected = train(L.Trainer, name, 4 * size, samples)
    for found in pools[size].run(train, Trainer, name, 4, samples):
        assert_same_weights(found[0], expected[0], atol=1e-8)
        assert found[1:] == (pytest.approx(expected[1], abs=1e-6), expected[2])


@pytest.mark.parametrize("name", ["automatic", "optimizer_step"])
def test_a_short_step_with_accumulation(two_ranks, name):
    def fit(kind, batch_size, **options):
        make(kind, **options).fit(module := MODULES[name](), batches_of(batch_size, 26, 0), loader(4, 1))
        return module.state_dict()

    for found in two_ranks.run(lambda: fit(Trainer, 4, accumulate_grad_batches=2)):
        assert_same_weights(found, fit(L.Trainer, 16))


def test_fsdp_trains_saves_resumes_and_tests(two_ranks, tmp_path):
    def make_module():
        return variant(Full, on_before_optimizer_step=lambda self, optimizer: None, test_step=Full.validation_step)

    def fit(kind, batch_size, folder, ckpt_path=None, **options):
        saving = C.ModelCheckpoint(tmp_path / folder, "{epoch}", save_top_k=-1)
        trainer = make(kind, callbacks=[saving], gradient_clip_val=0.3, **options)
        trainer.fit(make_module(), batches_of(batch_size, 19, 0), loader(9, 1), ckpt_path=ckpt_path)
        (result,) = trainer.test(dataloaders=loader(9, 2), ckpt_path=tmp_path / "theirs/epoch=1.ckpt", verbose=False)
        return torch.load(saving.best_model_path)["state_dict"], result

    expected = fit(L.Trainer, 8, "theirs")
    strategy = dt.FSDP(wrap=[torch.nn.Linear])
    for folder, ckpt_path in (("ours", None), ("resumed", tmp_path / "ours/epoch=0.ckpt")):
        for weights, result in two_ranks.run(lambda: fit(Trainer, 4, folder, ckpt_path, strategy=strategy)):  # noqa: B023
            assert_same_weights(weights, expected[0])
            assert result == pytest.approx(expected[1], abs=1e-6)

    def refused():
        with pytest.raises(ValueError, match="FSDP does not work with manual optimization"):
            make(Trainer, strategy=strategy).fit(Gan(), loader(8, 0))

    two_ranks.run(refused)


class OwnPart(IterableDataset):
    """Rank 0 has five batches, and rank 1 has two."""

    def __iter__(self):
        rank = torch.distributed.get_rank()
        return (batch for index, batch in enumerate(loader(28, 0)) if (index in (1, 3)) == rank)


def test_an_iterable_is_each_ranks_own_part_and_may_be_shorter(two_ranks):
    def fit():
        trainer = make(Trainer, callbacks=[Shrinking()], max_epochs=1)
        trainer.fit(module := Plain(), DataLoader(OwnPart(), batch_size=None))
        return module.state_dict()

    x, y = loader(28, 0).dataset.tensors
    steps = [(x[start:stop], y[start:stop]) for start, stop in ((0, 8), (8, 16), (16, 20), (20, 24), (24, 28))]
    make(L.Trainer, callbacks=[Shrinking()], max_epochs=1).fit(expected := Plain(), DataLoader(steps, batch_size=None))
    for found in two_ranks.run(fit):
        assert_same_weights(found, expected.state_dict())


def test_combined_loaders_are_split_between_the_ranks(two_ranks):
    def fit(kind, size):
        module = variant(training_step=lambda self, batch: sum(Plain.training_step(self, each) for each in batch))
        make(kind).fit(module, [batches_of(size, 32, 0), batches_of(size, 16, 1)])
        return module.state_dict()

    assert_same_weights(two_ranks.run(fit, Trainer, 4)[1], fit(L.Trainer, 8))


def test_outputs_are_gathered_without_padding_and_each_rank_predicts_its_part(two_ranks):
    class Collecting(Plain):
        def on_validation_start(self):
            self.outputs = []

        def validation_step(self, batch):
            self.outputs.append(batch[0])

        def on_validation_epoch_end(self):
            self.log("rows", float(len(self.all_gather(torch.cat(self.outputs)).flatten(0, 1))))

        def predict_step(self, batch, batch_idx):
            return batch_idx, len(batch[0])

    def run():
        trainer = make(Trainer, devices=2)
        return trainer.validate(Collecting(), loader(9, 0), verbose=False), trainer.predict(Collecting(), loader(9, 0))

    assert two_ranks.run(run) == [([{"rows": 9}], [(0, 4), (1, 1)]), ([{"rows": 9}], [(0, 4)])]


@pytest.mark.parametrize("samples", [9, 14])
def test_all_gather_leaves_out_a_filler(pools, samples):
    class Gathering(Plain):
        needs_all_ranks = True

        def validation_step(self, batch):
            self.rows.append(self.all_gather(batch[0]).flatten(0, 1))
            self.sizes += self.all_gather(len(batch[0])).tolist()
            assert self.trainer.strategy.broadcast(self.global_rank, src=1) == 1

    def run():
        module = Gathering()
        module.rows, module.sizes = [], []
        make(Trainer).validate(module, loader(samples, 0), verbose=False)
        return torch.cat(module.rows).tolist(), sum(module.sizes)

    size = 2 if samples == 9 else 3
    assert pools[size].run(run) == [(loader(samples, 0).dataset.tensors[0].tolist(), samples)] * size


def read_rank(trainer):
    return trainer.callback_metrics["rank"].item()


@pytest.mark.parametrize("reading", [{0, 1}, {0}], ids=["both read", "one reads"])
def test_a_step_and_its_hooks_read_the_value_of_all_ranks_at_once(two_ranks, reading):
    class Reading(Plain):
        def training_step(self, batch, batch_idx):
            self.log("rank", 10.0 * batch_idx + self.global_rank, sync_dist=True)
            self.read()
            return super().training_step(batch)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.log("rank", -1.0 - self.global_rank, sync_dist=True)
            self.read()

        def read(self):
            if self.global_rank in reading:
                self.seen += (read_rank(self.trainer),)

    def run():
        (module := Reading()).seen = ()
        make(Trainer, max_epochs=1, accumulate_grad_batches=2).fit(module, loader(20, 0))
        return module.seen

    expected = (0.5, -1.5, 10.5, -1.5, 20, -1)  # Only rank 0 has a third batch.
    assert two_ranks.run(run) == [expected * (rank in reading) for rank in (0, 1)]


def test_a_step_that_reads_a_synced_value_in_a_hidden_way_is_refused(two_ranks):
    def training_step(self, batch):
        self.log("rank", float(self.global_rank), sync_dist=True)
        self.readers[0](self.trainer)

    def run():
        with pytest.raises(ValueError, match="sync_dist have not been reduced"):
            make(Trainer).fit(variant(training_step=training_step, readers=[read_rank]), loader(8, 0))

    two_ranks.run(run)


def test_sync_dist_costs_no_collective_if_no_step_reads_the_value(two_ranks):
    def run(samples):
        module = Full()
        with mock.patch.object(Synchronizer, "point", autospec=True, side_effect=Synchronizer.point) as point:
            make(Trainer, max_epochs=1, num_sanity_val_steps=0).fit(module, loader(samples, 0), loader(8, 1))
        return sum("sync_dist" in call.args[1] for call in point.call_args_list)

    assert two_ranks.run(run, 240) == two_ranks.run(run, 8)


def test_hooks_read_the_value_of_all_ranks_with_sync_dist(two_ranks):
    class Reading(Plain):
        def training_step(self, batch):
            self.log("step", float(self.global_rank), sync_dist=True)
            return super().training_step(batch)

        def on_train_batch_end(self, *_):
            self.seen = [self.trainer.callback_metrics["step"].item()]

        def on_validation_epoch_end(self):
            self.log("end", 2.0 + self.global_rank, sync_dist=True)
            if not self.trainer.sanity_checking:
                self.seen.append(self.trainer.callback_metrics["end"].item())
            if self.global_rank:
                self.log("of one rank", 7.0, sync_dist=True)

    def run():
        (trainer := make(Trainer, max_epochs=1)).fit(module := Reading(), loader(8, 0), loader(8, 1))
        return *module.seen, trainer.callback_metrics["of one rank"].item()

    assert two_ranks.run(run) == [(0.5, 2.5, 7)] * 2


@pytest.mark.parametrize("then", ["compute", "barrier", "all_gather", "direct"])
def test_a_collective_may_follow_a_log_with_sync_dist_that_only_some_ranks_make(two_ranks, then):
    class Guarded(Plain):
        outputs = ()

        def validation_step(self, batch):
            self.outputs = [3.0]

        def on_validation_epoch_end(self):
            if self.outputs:
                self.log("mean", sum(self.outputs), sync_dist=True)
            (ranks := torchmetrics.SumMetric()).update(1.0)
            collectives = {
                "compute": ranks.compute,
                "barrier": lambda: self.trainer.strategy.barrier() or 2,
                "all_gather": lambda: self.all_gather(torch.ones(())).sum(),
                "direct": lambda: all_reduce(count := torch.ones(())) or count,
            }
            self.log("ranks", collectives[then]())

    def run():
        return make(Trainer, timeout="30 s").validate(Guarded(), loader(4, 0), verbose=False)

    assert two_ranks.run(run) == [[{"mean": 3, "ranks": 2}]] * 2


@pytest.mark.parametrize(
    ("reading", "logging", "expected"), [({0, 1}, {0, 1}, 0.5), ({0}, {0, 1}, 0.5), ({0, 1}, {1}, 1), ({0}, {1}, 1)]
)
def test_each_batchs_hook_reads_a_synced_value_whichever_ranks_log_and_read(two_ranks, reading, logging, expected):
    def training_step(self, batch):
        if self.global_rank in logging:
            self.log("rank", float(self.global_rank), sync_dist=True)
        return Plain.training_step(self, batch)

    def run():
        seen = []
        read = C.LambdaCallback(on_train_batch_end=lambda trainer, *_: seen.append(trainer.callback_metrics["rank"]))
        callbacks = [read] if int(os.environ["RANK"]) in reading else []
        trainer = make(Trainer, callbacks=callbacks, max_epochs=1)
        trainer.fit(variant(training_step=training_step), loader(32, 0))
        return list(map(float, seen))

    assert two_ranks.run(run) == [[expected] * 4 * (rank in reading) for rank in (0, 1)]


@pytest.mark.parametrize("runs_model", [False, True])
def test_fsdp_may_go_on_after_a_log_with_sync_dist_that_only_one_rank_makes(two_ranks, tmp_path, runs_model):
    def log_and_save(self):
        if self.global_rank:
            self.log("of one rank", 7.0, sync_dist=True)
        if runs_model:
            self(torch.ones(1, 4, dtype=torch.float64))
        self.trainer.save_checkpoint(tmp_path / "a.ckpt")

    def run():
        trainer = make(Trainer, strategy=dt.FSDP(wrap=[torch.nn.Linear]), max_epochs=1, timeout="30 s")
        trainer.fit(variant(on_validation_epoch_end=log_and_save), loader(8, 0), loader(8, 1))
        return trainer.callback_metrics["of one rank"].item()

    assert two_ranks.run(run) == [7, 7] and torch.load(tmp_path / "a.ckpt")["global_step"] == 1


def test_a_stop_after_a_slow_step_takes_no_further_step(two_ranks):
    def stop_at_3(self, *_):
        time.sleep(0.3)  # Sync points are a quarter of a second apart, so one follows each step.
        self.trainer.should_stop = self.global_step == 3

    def run():
        (trainer := make(Trainer)).fit(variant(on_train_batch_end=stop_at_3), loader(96, 0))
        return trainer.global_step

    assert two_ranks.run(run) == [3, 3]


def test_a_metric_can_be_pickled_during_a_validation(two_ranks):
    def run():
        module = variant(Full, on_validation_batch_end=lambda self, *_: copies.append(pickle.dumps(self.train_acc)))
        make(Trainer).validate(module, loader(8, 0), verbose=False)
        return [pickle.loads(each).dist_sync_fn for each in copies]

    copies = []
    assert two_ranks.run(run) == [[None]] * 2


def test_compute_in_an_uneven_validation_step_is_an_error_with_the_way_out(jobs):
    class Computing(Full):
        def validation_step(self, batch, batch_idx):
            self.train_acc.update(self(batch[0]), batch[1])
            self.log("so_far", self.train_acc.compute())

    def run():
        module = Computing()
        module.needs_all_ranks = True
        make(Trainer).validate(module, loader(12, 0))
        make(Trainer).validate(Computing(), loader(12, 0))

    output = jobs.fork(run, 2).ends_with(1, 1).output
    assert "so_far" in output and "compute() of a torchmetrics object" in output and "needs_all_ranks = True" in output


def test_a_direct_collective_in_an_uneven_validation_step_is_an_error_at_once(two_ranks):
    def run():
        module = variant(validation_step=lambda self, batch: all_reduce(batch[0].sum()))
        make(Trainer).validate(module, loader(16, 0))
        with pytest.raises(ValueError, match=r"a call of torch\.distributed on rank 0"):
            make(Trainer, timeout="30 s").validate(module, loader(12, 0))

    two_ranks.run(run)


def test_one_rank_can_stop_the_run_and_the_count_of_devices_must_fit(two_ranks):
    def run():
        with pytest.raises(ValueError, match="devices is 1, but the job has 2 ranks"):
            make(Trainer, devices=1)
        module = variant(on_train_epoch_end=lambda self: setattr(self.trainer, "should_stop", self.global_rank == 1))
        trainer = make(Trainer, min_epochs=2, max_epochs=9)
        trainer.fit(module, loader(16, 0))
        return trainer.current_epoch

    assert two_ranks.run(run) == [2, 2]


@pytest.mark.parametrize("weights_only", [False, True])
def test_weights_that_differ_between_the_ranks_are_not_saved(two_ranks, tmp_path, weights_only):
    def change(self, batch, batch_idx):
        next(self.parameters()).data += self.global_rank

    def run():
        saving = C.ModelCheckpoint(tmp_path, every_n_train_steps=1, save_weights_only=weights_only)
        trainer = make(Trainer, max_steps=3, callbacks=[saving])
        with pytest.raises(ValueError, match="differ between the ranks at step 1"):
            trainer.fit(variant(on_train_batch_start=change), loader(32, 0))

    two_ranks.run(run)
    assert not list(tmp_path.glob("*.ckpt"))


def test_under_fsdp_one_rank_may_skip_a_batch_while_a_hook_reads_the_metrics(two_ranks):
    class Skipping(Plain):
        def training_step(self, batch, batch_idx):
            if (batch_idx, self.global_rank) == (1, 1):
                return None
            self.log("rank", float(self.global_rank), sync_dist=True)
            return super().training_step(batch)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.seen += (read_rank(self.trainer),)

    def reading_step(self, batch):
        self.log("rank", 0.0, sync_dist=True)
        read_rank(self.trainer)

    def run():
        (module := Skipping()).seen = ()
        options = {"strategy": dt.FSDP(wrap=[torch.nn.Linear]), "max_epochs": 1, "timeout": "30 s"}
        make(Trainer, accumulate_grad_batches=2, **options).fit(module, loader(24, 0))
        with pytest.raises(ValueError, match="Under FSDP, that value is reduced only after the step"):
            make(Trainer, **options).fit(variant(training_step=reading_step), loader(8, 0))
        return module.seen[::2]

    assert two_ranks.run(run) == [(0.5, 0.5)] * 2


def test_a_loss_that_finds_its_own_rows_trains_through_a_short_step(two_ranks, tmp_path):
    class Contrastive(Plain):
        def training_step(self, batch):
            own = self(batch[0])
            everyones = self.all_gather(own, sync_grads=True).flatten(0, 1)
            self.sizes += (len(everyones),)
            return torch.nn.functional.cross_entropy(own @ everyones.T, torch.arange(4) + 4 * self.global_rank)

        def on_train_batch_end(self, *_):
            pass

    def run():
        hosted, adapted = Contrastive(), Contrastive()
        hosted.sizes = adapted.sizes = ()
        make(Trainer, max_epochs=1).fit(hosted, loader(12, 0))
        dt.Trainer(tmp_path, max_epochs=1, progress=False).fit(adapt(adapted), loader(12, 0))
        return hosted.sizes, adapted.sizes

    assert two_ranks.run(run) == [((8, 8), (8,))] * 2


class Tally:
    """Counts as users do. `steps` and `decay` steer the training, so they must stay equal on all ranks."""

    def start_tally(self):
        self.samples, self.steps, self.decay = 0, 0, 1.0
        self.totals = {"x": torch.zeros((), dtype=torch.float64), "positive": 0}
        self.rows, self.sizes = [], []

    def add_to_tally(self, batch):
        self.samples += len(batch[0])
        self.totals["x"] += batch[0].sum()
        self.totals["positive"] += int((batch[0][:, 0] > 0).sum())
        self.rows += batch[0][:, 0].tolist()
        self.sizes.append(len(batch[0]))
        self.steps += 1
        self.decay *= 0.9


class TallyingModule(Plain, Tally):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.add_to_tally(batch)
        self.scale.data *= 1 - 0.01 * self.decay * self.steps


class TallyingCallback(L.Callback, Tally):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.add_to_tally(batch)


@pytest.mark.parametrize(("size", "samples", "is_adapted"), [(2, 20, False), (3, 17, False), (2, 17, True)])
def test_a_repeated_batch_leaves_the_counters_of_one_process(pools, tmp_path, size, samples, is_adapted):
    def fit(kind, batch_size):
        owners = [TallyingModule()] if is_adapted else [TallyingModule(), TallyingCallback()]
        for owner in owners:
            owner.start_tally()
        data = batches_of(batch_size, samples, 0)
        if is_adapted and kind is Trainer:
            dt.Trainer(tmp_path, max_epochs=3, progress=False).fit(adapt(owners[0]), data)
        else:
            make(kind, callbacks=owners[1:]).fit(owners[0], data)
        sums = [
            [each.samples, sum(each.sizes), len(each.rows), sum(each.rows), *each.totals.values()] for each in owners
        ]
        return owners[0].state_dict(), [each.steps for each in owners], torch.tensor(sums, dtype=torch.float64)

    weights, steps, sums = fit(L.Trainer, 4 * size)
    by_rank = pools[size].run(fit, Trainer, 4)
    for found in by_rank:
        assert_same_weights(found[0], weights)
        assert found[1] == steps
    torch.testing.assert_close(sum(found[2] for found in by_rank), sums)


def test_a_sum_over_a_count_of_batches_is_still_a_mean_after_repeats(two_ranks):
    class Averaging(L.Callback):
        def __init__(self):
            self.total, self.batches = 0.0, 0

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.total += 5.0 + trainer.global_rank
            self.batches += 1

    def run():
        with mock.patch("dtrainer.lightning.hooks.finds_own_rows", return_value=False) as scan:
            make(Trainer, callbacks=[mean := Averaging()]).fit(Plain(), DataLoader(OwnPart(), batch_size=None))
        return mean.total / mean.batches, scan.call_count

    assert two_ranks.run(run) == [(5, 0), (6, 1)]


@pytest.mark.parametrize("needs_all_ranks", [False, True])
def test_a_validations_step_values_are_those_of_all_ranks(two_ranks, needs_all_ranks):
    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log("mean", batch[0].mean(), on_step=True, on_epoch=True)
        self.log("most", batch[0].max(), on_step=True, on_epoch=False, reduce_fx="max")

    def logged(kind, size):
        rows = []
        logger = L.pytorch.loggers.logger.DummyLogger()
        logger.log_metrics = lambda metrics, step: rows.append({**metrics, "step": step})
        module = variant(validation_step=validation_step, needs_all_ranks=needs_all_ranks)
        make(kind, logger=logger).validate(module, [batches_of(size, 19, 0), batches_of(size, 6, 1)], verbose=False)
        return rows

    expected = logged(L.Trainer, 8)
    assert len(expected) == 5
    assert two_ranks.run(logged, Trainer, 4)[0] == [pytest.approx(row, abs=1e-6) for row in expected]
