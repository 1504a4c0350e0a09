"""With `deterministic=True`, weights and rows have the same bits on any number of ranks."""

import contextlib
import time
import warnings

import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from toys import At, fit_until, rows, trainer

import dtrainer as dt
from dtrainer.errors import NonFiniteError, UsageError

SETTINGS = {
    "deterministic": True,
    "max_epochs": 2,
    "global_batch_size": 20,
    "gradient_clip_norm": 0.5,
    "log_every": "4 steps",
    "validate_every": "5 steps",
}


def points(count):
    x = torch.randn(count, 16, generator=torch.Generator().manual_seed(count))
    return TensorDataset(x, x.sum(1, keepdim=True).sin())


def loaders():
    """An epoch has five steps of five batches, and one of a single short batch."""
    return DataLoader(points(103), 4, shuffle=True), DataLoader(points(27), 4)


class MLP(dt.Module):
    def __init__(self, width=32, dropout=0.2):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.dropout, self.last = nn.Linear(16, width), nn.Dropout(dropout), nn.Linear(width, 1)

    def features(self, x):
        return self.dropout(self.first(x).relu())

    def loss(self, batch):
        return nn.functional.mse_loss(self.last(self.features(batch[0])).float(), batch[1])

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("third", loss.item() / 3, weight=self.batch_weight(batch))
        self.log("total", loss.item() / 7, reduce="sum")
        self.log("weighted", loss, weight=batch[1].abs().sum() / 3)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch).item() / 3)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return optimizer, dt.Schedule(plateau, monitor="val_loss", strict=False)


class LogsInHooks(dt.Callback):
    def on_step_end(self, trainer):
        trainer.model.log("from_hook", 0.1 * trainer.step)


def bits(model):
    """Unlike `torch.equal`, bytes tell 0.0 from -0.0."""
    return {
        name: each.detach().cpu().flatten().view(torch.uint8).numpy().tobytes()
        for name, each in model.named_parameters()
    }


def fit(run_dir, make_model=MLP, make_loaders=loaders, callbacks=(), **settings):
    model = make_model()
    trainer(run_dir, callbacks=[LogsInHooks(), *callbacks], **SETTINGS | settings).fit(model, *make_loaders())
    return bits(model)


def assert_same_on_any_ranks(pools, tmp_path, *arguments, **options):
    expected = fit(tmp_path / "1", *arguments, **options)
    for size in (2, 3):
        assert pools[size].run(lambda size=size: fit(tmp_path / str(size), *arguments, **options)) == [expected] * size
        assert rows(tmp_path / str(size)) == rows(tmp_path / "1")
    return expected


def fit_long(run_dir, deterministic, steps):
    settings = {"max_epochs": None, "max_steps": steps, "log_every": "50 steps", "checkpoint_every": None}
    data = DataLoader(points(960), 8, shuffle=True)
    return fit(run_dir, make_loaders=lambda: [data], deterministic=deterministic, global_batch_size=24, **settings)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("steps", [150, pytest.param(3000, marks=pytest.mark.long)])
def test_float32_steps_are_equal_only_with_the_option(pools, tmp_path, deterministic, steps):
    expected = fit_long(tmp_path / "1", deterministic, steps)
    for size in (2, 3):
        actual = pools[size].run(fit_long, tmp_path / str(size), deterministic, steps, timeout_s=400)[0]
        assert (actual == expected) == deterministic
        assert (rows(tmp_path / str(size)) == rows(tmp_path / "1")) == deterministic


def test_the_bits_are_those_of_a_plain_loop_that_accumulates(ranks, tmp_path):
    batches = list(DataLoader(points(103), 4))
    model = MLP(dropout=0.0)
    optimizer, _ = model.configure_optimizers()
    for start in range(0, len(batches), 5):
        optimizer.zero_grad()
        step = batches[start : start + 5]
        for batch in step:
            (model.loss(batch) * (len(batch[0]) / sum(len(each[0]) for each in step))).backward()
        optimizer.step()

    def train():
        data = [DataLoader(points(103), 4)]
        return fit(tmp_path, lambda: MLP(dropout=0.0), lambda: data, max_epochs=1, gradient_clip_norm=None)

    assert ranks.run(train)[-1] == bits(model)


class FractionalWeights(MLP):
    def batch_weight(self, batch):
        return batch[1].double().abs().sum().item() / 3 * 10 ** (3 * batch[0][0, 0].item())


class Experts(MLP):
    """Each batch uses one of three layers, and none uses the fourth. Some batches have no loss."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))

    def features(self, x):
        return self.experts[x[0, :3].argmax()](super().features(x))

    def training_step(self, batch, batch_idx):
        return None if batch_idx % 7 == 3 or batch_idx in range(10, 15) else super().training_step(batch)


class TrainsWhatItsBatchNames(Experts):
    def training_step(self, batch):
        for index, expert in enumerate(self.experts):
            expert.requires_grad_(bool(batch[0][0, index] > 0))
        return self.loss(batch)


class UnfreezesInAShortStep(MLP):
    def __init__(self):
        super().__init__()
        self.first.requires_grad_(False)

    def training_step(self, batch, batch_idx):
        if batch_idx == 25:
            self.first.requires_grad_(True)
        return self.loss(batch)


class FreezesWithoutALoss(MLP):
    def training_step(self, batch, batch_idx):
        if batch_idx == 25:
            self.first.requires_grad_(False)
            return None
        return self.loss(batch)


class ManyKindsOfParameters(MLP):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 2, padding="same").to(memory_format=torch.channels_last)
        self.scale, self.empty = nn.Parameter(torch.ones((), dtype=torch.float64)), nn.Parameter(torch.ones(0))
        self.phase = nn.Parameter(torch.ones(32, dtype=torch.complex64))
        self.half_layer = nn.Linear(32, 32).bfloat16()

    def features(self, x):
        x = super().features(self.conv(x.view(-1, 4, 2, 2)).flatten(1))
        x = self.half_layer(x.bfloat16()).float() * self.scale.float() + self.empty.sum()
        return (x * self.phase.conj() * (1 + 1j)).real


class Sparse(MLP):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(16, 32, sparse=True)

    def features(self, x):
        return super().features(x) + self.table(x.argmax(1)) * (x[:, :1] > 0)  # Some rows get a gradient of zeros.

    def configure_optimizers(self):
        dense = [*self.first.parameters(), *self.last.parameters()]
        return torch.optim.AdamW(dense, 0.01), torch.optim.SparseAdam(self.table.parameters(), 0.01)


class Alternating(MLP):
    def training_step(self, batch, optimizer_idx):
        return self.loss(batch) * (1 + optimizer_idx)

    def configure_optimizers(self):
        return [torch.optim.AdamW(layer.parameters(), 0.01) for layer in (self.first, self.last)]


class Reentrant(MLP):
    def features(self, x):
        return checkpoint(super().features, x.requires_grad_(), use_reentrant=True)


class SometimesNaN(MLP):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (torch.nan if batch_idx == 7 else 1)


class Samples(IterableDataset):
    def __iter__(self):
        return iter(points(103))


CASES = {
    "float32": {},
    "bf16": {"precision": "bf16"},
    "fp16": {"precision": "fp16"},
    "fewer batches than ranks": {"global_batch_size": 8},
    "many buckets": {"make_model": lambda: MLP(width=300), "parallel": dt.DDP(bucket_cap_mb=0.003)},
    "fractional weights": {"make_model": FractionalWeights},
    "unused parameters": {"make_model": Experts, "parallel": dt.DDP(bucket_cap_mb=0.003)},
    "requires_grad by batch": {"make_model": TrainsWhatItsBatchNames},
    "unfreezing in a short step": {"make_model": UnfreezesInAShortStep},
    "freezing without a loss": {"make_model": FreezesWithoutALoss},
    "freezing in a callback": {"callbacks": [At(3, lambda trainer: trainer.model.last.requires_grad_(False))]},
    "many kinds of parameters": {"make_model": ManyKindsOfParameters},
    "sparse gradients": {"make_model": Sparse},
    "alternating optimizers": {"make_model": Alternating},
    "reentrant checkpointing": {"make_model": Reentrant},
    "skipped steps": {"make_model": SometimesNaN, "on_nonfinite": "skip"},
    "a stream": {"make_loaders": lambda: [dt.Stream(DataLoader(Samples(), 4), sharded=False)]},
    "stop after a step": {"callbacks": [At(9, lambda trainer: trainer.stop())]},
}


@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("case", CASES)
def test_weights_and_rows_are_equal_on_1_2_and_3_ranks(pools, tmp_path, case):
    options = CASES[case]
    trained = assert_same_on_any_ranks(pools, tmp_path, **options)
    assert trained != bits(options.get("make_model", MLP)())


class RecordsGradients(dt.Callback):
    def __init__(self):
        self.by_step = {}

    def on_before_update(self, trainer):
        gradients = {name: each.grad for name, each in trainer.model.named_parameters() if each.grad is not None}
        for name, gradient in gradients.items():
            rows = gradient.coalesce().indices() if gradient.is_sparse else None
            self.by_step[trainer.step, name] = gradient.to_dense().clone(), rows
        for optimizer in trainer.optimizers:  # So that rounding is not amplified.
            optimizer.param_groups[0]["lr"] = 0.0


@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("case", CASES)
def test_the_gradients_are_those_of_the_default_mode(tmp_path, case):
    def gradients(deterministic):
        callbacks = [*CASES[case].get("callbacks", ()), recorder := RecordsGradients()]
        fit(tmp_path / str(deterministic), **CASES[case] | {"callbacks": callbacks, "deterministic": deterministic})
        return recorder.by_step

    torch.testing.assert_close(actual := gradients(True), gradients(False))
    assert len({step for step, _ in actual}) > 5


def test_a_hook_that_is_added_later_gets_its_gradient(tmp_path):
    def add_hook(trainer):
        trainer.model.last.bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.shape))

    seen = []
    fit(tmp_path, callbacks=[At(1, add_hook)], max_steps=2)
    assert seen == [(1,)] * 5


def test_a_parameter_that_no_rank_uses_is_not_decayed(two_ranks, tmp_path):
    trained, untrained = two_ranks.run(fit, tmp_path, Experts)[0], bits(Experts())
    assert {name for name in trained if trained[name] == untrained[name]} == {"experts.3.weight", "experts.3.bias"}


@pytest.mark.parametrize("make_model", [FractionalWeights, UnfreezesInAShortStep])
def test_resumes_on_other_numbers_of_ranks_change_no_bit(pools, tmp_path, make_model):
    def interrupt(step):
        fit_until(step, tmp_path / "resumed", make_model(), *loaders(), callbacks=[LogsInHooks()], **SETTINGS)

    expected = fit(tmp_path / "whole", make_model)
    for size, step in ((3, 1), (2, 2), (3, 3), (1, 7), (3, 9)):
        pools[size].run(interrupt, step)
    assert pools[2].run(fit, tmp_path / "resumed", make_model) == [expected] * 2
    assert rows(tmp_path / "resumed") == rows(tmp_path / "whole")


@pytest.mark.parametrize("before", [False, True])
def test_the_option_can_change_at_a_resume_inside_a_row(two_ranks, tmp_path, capsys, before):
    settings = SETTINGS | {"deterministic": before}
    two_ranks.run(lambda: fit_until(2, tmp_path / "a", MLP(), *loaders(), callbacks=[LogsInHooks()], **settings))
    fit(tmp_path / "a", deterministic=not before, max_steps=4)
    assert f"deterministic changed from {before} to {not before}" in capsys.readouterr().err
    fit(tmp_path / "b", max_steps=4)
    assert rows(tmp_path / "a") == [pytest.approx(row, abs=1e-4) for row in rows(tmp_path / "b")]


def test_a_resume_with_other_threads_gets_a_notice(tmp_path, capsys):
    fit(tmp_path, max_steps=1)
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(3)
        fit(tmp_path, max_steps=2)
    assert "3 threads. That may change the rounding." in capsys.readouterr().err


def test_logged_sums_are_not_rounded(ranks, tmp_path):
    class Logs(MLP):
        def validation_step(self, batch, batch_idx):
            self.log("sum", [1e100, 1.0, -1e100, -3.0, 5e-324, 2.0, 0.0][batch_idx], reduce="sum")
            self.log("infinite", -torch.inf if batch_idx == 1 else 1.0)
            self.log("nan", {1: torch.inf, 2: -torch.inf}.get(batch_idx, 1.0))
            self.log("huge", 1e308, reduce="sum")
            self.log("lowest", -batch_idx, reduce="min")

    for metrics in ranks.run(lambda: trainer(tmp_path, deterministic=True).validate(Logs(), loaders()[1])):
        logged = [str(metrics[name]) for name in ("sum", "infinite", "nan", "huge", "lowest")]
        assert logged == ["5e-324", "-inf", "nan", "inf", "-6.0"]


def test_a_nan_on_one_rank_is_an_error_on_all(two_ranks, tmp_path):
    def train():
        with pytest.raises(NonFiniteError, match="loss is non-finite at step 2"):
            fit(tmp_path, SometimesNaN)

    two_ranks.run(train)


def test_deterministic_algorithms_are_on_during_the_call_only(tmp_path, monkeypatch):
    def flags(_=None):
        return torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    seen = []
    fit(tmp_path, callbacks=[At(1, lambda _: seen.append(flags()))], max_steps=1)
    assert seen == [(True, False)] and flags() == (False, True)


def test_the_exchange_begins_during_the_backward_pass(two_ranks, tmp_path):
    def train():
        exchange, started, before_first_layer = torch.distributed.all_to_all_single, [], []

        def make_model():
            model = MLP(width=300)
            model.last = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 1))
            model.first.weight.register_hook(lambda _: before_first_layer.append(len(started)))
            return model

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                torch.distributed, "all_to_all_single", lambda *a, **k: started.append(1) or exchange(*a, **k)
            )
            fit(tmp_path, make_model, parallel=dt.DDP(bucket_cap_mb=0.1), max_steps=1, global_batch_size=8)
        return before_first_layer, len(started)

    assert two_ranks.run(train) == [([3], 4)] * 2


class WithBatchNorm(MLP):
    def __init__(self):
        super().__init__()
        self.dropout = nn.BatchNorm1d(32)


def with_member(member):
    def make_model():
        model = MLP()
        model.member = member
        return model

    return make_model


class NeedsAllRanks(MLP):
    needs_all_ranks = True


def with_frozen_batch_norm():
    (model := WithBatchNorm()).dropout.eval().requires_grad_(False)
    return model


def warnings_of_fit(tmp_path, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(tmp_path, **options)
    return [str(each.message) for each in caught if "deterministic=True" in str(each.message)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"make_model": WithBatchNorm}, "buffers dropout.running_mean, dropout.running_var"),
        ({"make_model": with_member(torchmetrics.MeanSquaredError())}, "results of member may depend"),
        (
            {"make_model": with_frozen_batch_norm, "callbacks": [At(2, lambda run: run.model.train())]},
            "buffers dropout",
        ),
        ({"callbacks": [At(2, lambda run: run.model.log("count", 1, reduce="sum"))]}, "the metric 'count'"),
        ({"callbacks": [At(2, lambda run: run.model.log("mean", 1, weight=4))]}, "the metric 'mean'"),
        ({"make_model": with_member(nn.Embedding(2, 2, max_norm=1))}, "weights of member may depend"),
        ({"make_model": NeedsAllRanks}, "With needs_all_ranks"),
        ({"make_loaders": lambda: [dt.Stream(DataLoader(Samples(), 4), sharded=True)]}, "is a sharded stream"),
    ],
)
def test_what_breaks_the_guarantee_gets_one_warning(tmp_path, options, expected):
    (message,) = warnings_of_fit(tmp_path, **options)
    assert expected in message


def test_compile_gets_one_warning_for_all_calls(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda method, mode: method)
    run = trainer(tmp_path, **SETTINGS, compile=True)
    with pytest.warns(UserWarning, match="compile chooses its kernels") as caught:
        run.fit(model := MLP(), *loaders())
        run.validate(model, loaders()[1])
    assert len(caught) == 1


def test_differences_between_the_ranks_get_one_warning(two_ranks, tmp_path):
    def with_other_threads():
        with contextlib.ExitStack() as undo:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1 + torch.distributed.get_rank())
            return warnings_of_fit(tmp_path / "threads", max_steps=1)

    (message,), others = two_ranks.run(lambda: warnings_of_fit(tmp_path, make_model=TrainsWhatItsBatchNames))
    assert "differ in requires_grad of experts" in message and not others
    (message,), others = two_ranks.run(with_other_threads)
    assert "1 thread; torch" in message and not others


def test_a_lightning_modules_batch_hooks_get_one_warning(two_ranks, tmp_path):
    def train():
        import lightning

        from dtrainer.lightning import adapt

        class WithHook(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.mlp = MLP()

            def training_step(self, batch):
                return self.mlp.loss(batch)

            def on_train_batch_end(self, outputs, batch, batch_idx):
                pass

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        options = {"make_loaders": lambda: loaders()[:1], "global_batch_size": 24, "max_steps": 1}
        return warnings_of_fit(tmp_path, make_model=lambda: adapt(WithHook()), **options)

    (message,) = two_ranks.run(train)[0]
    assert "on_train_batch_end run on each rank" in message


def test_counts_and_fixed_buffers_get_no_warning(tmp_path):
    class Frozen(WithBatchNorm):
        def __init__(self):
            super().__init__()
            self.dropout.eval().requires_grad_(False)
            self.accuracy, self.largest = torchmetrics.Accuracy("binary"), torchmetrics.MaxMetric()
            self.register_buffer("unset", torch.tensor(torch.nan))

    assert warnings_of_fit(tmp_path, make_model=Frozen) == []


def test_all_ranks_get_rank_0s_buffers(two_ranks, tmp_path):
    def train():
        seen = []
        record = At(3, lambda trainer: seen.append(trainer.model.dropout.running_mean.tolist()))
        warnings_of_fit(tmp_path, make_model=WithBatchNorm, callbacks=[record])
        return seen

    first, second = two_ranks.run(train)
    assert first == second and any(first[0])


def test_a_block_in_two_reentrant_checkpoints_is_refused(tmp_path):
    class Twice(Reentrant):
        def features(self, x):
            return super().features(x) + super().features(x)

    with pytest.raises(UsageError, match="use_reentrant=False"):
        fit(tmp_path, Twice, num_sanity_val_steps=0)


def test_fsdp_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"does not work with dt\.FSDP"):
        trainer(tmp_path, deterministic=True, parallel=dt.FSDP())


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_stalled_rank_is_named(jobs, where):
    class Stalls(MLP):
        def features(self, x):
            features = super().features(x)
            if self.trainer.step == 2 and self.trainer.world.rank == 1:
                time.sleep(1000) if where == "forward" else features.register_hook(lambda _: time.sleep(1000))
            return features

    job = jobs.fork(lambda: fit("run", Stalls, timeout="3 s")).wait()
    assert 0 not in job.statuses and "rank 1 stalled" in job.output, job.output
