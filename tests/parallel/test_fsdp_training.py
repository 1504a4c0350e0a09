"""FSDP gives the weights of a plain PyTorch loop."""

import functools
import math

import pytest
import torch
import torchmetrics
from block_model import Block, Stack, assert_all_close, fit, fitted_weights, loader, plain_weights, whole, whole_weights
from tiny_run import both_precisions
from torch import nn
from toys import At, rows, trainer

import dtrainer as dt
from dtrainer.parallel import compiled_blocks


def check(ranks, run_dir, make_model, oracle=None, **settings):
    by_rank = ranks.run(lambda: fitted_weights(run_dir, make_model, **settings))
    assert_all_close(by_rank, plain_weights(make_model(), **(oracle or {})))


@both_precisions
def test_accumulation_short_steps_and_clipping(ranks, tmp_path, dtype):
    check(ranks, tmp_path, lambda: Stack(dtype), {"clip": 0.5}, gradient_clip_norm=0.5)


def test_each_rank_keeps_only_its_rows_and_callbacks_see_them(two_ranks, tmp_path):
    def local_shapes():
        seen = []

        def look(trainer):
            state = trainer.optimizers[0].state
            parameters = [trainer.model.first.weight, trainer.model.blocks[1].up.weight, trainer.model.head.weight]
            seen.extend((len(each.to_local()), len(state[each]["exp_avg"].to_local())) for each in parameters)

        fit(tmp_path, callbacks=[At(2, look)])
        return seen

    assert two_ranks.run(local_shapes) == [[(3, 3), (2, 2), (1, 1)], [(2, 2), (1, 1), (0, 0)]]


@pytest.mark.parametrize(
    "options",
    [
        {"reshard_after_forward": False},
        {"cpu_offload": True},
        {"activation_checkpointing": True},
        {"wrap": [Block, "Linear"], "activation_checkpointing": ["Block"]},
        {"wrap": []},
        {"replicas": 2},
    ],
    ids=lambda options: "-".join(options),
)
def test_options_do_not_change_the_weights(two_ranks, tmp_path, options):
    check(two_ranks, tmp_path, Stack, {"clip": 0.5}, gradient_clip_norm=0.5, parallel=dt.FSDP(**options))


def test_one_process_runs_the_same_script(tmp_path):
    model = fit(tmp_path, parallel=dt.FSDP(wrap=[Block], replicas=2, cpu_offload=True, activation_checkpointing=True))
    assert type(model.head.weight) is nn.Parameter
    assert_all_close([whole_weights(model)], plain_weights(Stack()))


def test_all_ranks_start_from_rank_0s_weights(two_ranks, tmp_path):
    def make_model():
        model = Stack()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        return model

    check(two_ranks, tmp_path, make_model)


class Tied(Stack):
    """Ties inside a block, between two blocks, and between a block and the rest. One block runs twice."""

    def add_members(self):
        self.blocks[0].down.bias = self.blocks[0].norm.bias
        self.blocks[1].up.weight = self.blocks[0].up.weight
        self.blocks[2].down.bias = self.first.bias
        self.blocks.append(self.blocks[1])


class Frozen(Stack):
    def add_members(self):
        self.first.requires_grad_(False)
        self.blocks[0].requires_grad_(False)
        self.blocks[2].up.requires_grad_(False)


class Scalars(Stack):
    options = ()

    def add_members(self):
        self.scale, self.blocks[1].unused = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.tensor(2.0))

    def features(self, x):
        return super().features(x) * self.scale

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.02, **dict.fromkeys(self.options, True))


class Experts(Block):
    """The batch chooses the layer, so the ranks use different parameters of equal size. One is never used."""

    def __init__(self, dropout):
        super().__init__(dropout)
        self.experts = nn.ModuleList(nn.Linear(5, 5) for _ in range(4))

    def forward(self, x):
        return super().forward(self.experts[int(x[0, 0].abs() * 100) % 3](x))


class CallsItselfTwice(Stack):
    def add_members(self):
        self.before = nn.Linear(4, 4)

    def loss(self, batch, step, batch_idx):
        x = self.before(batch[0])
        return (self(x) - batch[1]).square().mean() + self(2 * x).square().mean()


class SkipsABlock(Stack):
    """All ranks skip the same block in a step."""

    def loss(self, batch, step, batch_idx):
        x = self.first(batch[0])
        for index, block in enumerate(self.blocks):
            x = x if index == step % 4 else block(x)
        return (self.head(x) - batch[1]).square().mean()


class ChangesOutputsInPlace(Stack):
    def add_members(self):
        self.blocks = nn.ModuleList(nn.Linear(5, 5) for _ in range(2))

    def features(self, x):
        for block in self.blocks:
            x = block(x[None]).tanh_()[0]
        return x


class CheckpointsItself(Stack):
    def features(self, x):
        for block, is_reentrant in zip(self.blocks, (True, False, True), strict=True):
            x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=is_reentrant)
        return x


class GradientHooks(Stack):
    def add_members(self):
        self.first.weight.register_hook(torch.zeros_like)

    def configure_optimizers(self):
        self.blocks[0].up.weight.register_hook(torch.neg)
        return super().configure_optimizers()


class UnfreezesInItsStep(Frozen):
    def loss(self, batch, step, batch_idx):
        if step in (1, 4):
            self.first.requires_grad_(step == 1)
            self.blocks[0].requires_grad_(step == 1)
        return super().loss(batch, step, batch_idx)


class NoneAfterForward(Stack):
    def loss(self, batch, step, batch_idx):
        loss = super().loss(batch, step, batch_idx)
        return None if batch_idx % 3 == 1 or step == 3 else loss


class NoneAtOnce(Stack):
    def loss(self, batch, step, batch_idx):
        return None if batch_idx in (0, 4) or step == 4 else super().loss(batch, step, batch_idx)


class EmptiesItsBatch(Stack):
    def training_step(self, batch, batch_idx):
        y = batch.pop()
        return self.loss([batch.pop(), y], 0, batch_idx)

    def batch_weight(self, batch):
        return len(batch[0])


@pytest.mark.parametrize(
    "model_class",
    [
        Tied,
        Frozen,
        Scalars,
        type("ScalarsForeach", (Scalars,), {"options": ["foreach"]}),
        type("ScalarsFused", (Scalars,), {"options": ["fused"]}),
        type("WithExperts", (Stack,), {"block_class": Experts}),
        CallsItselfTwice,
        SkipsABlock,
        ChangesOutputsInPlace,
        CheckpointsItself,
        GradientHooks,
        UnfreezesInItsStep,
        NoneAfterForward,
        NoneAtOnce,
        EmptiesItsBatch,
    ],
    ids=lambda model_class: model_class.__name__,
)
def test_unusual_models(pools, tmp_path, model_class):
    size = 3 if model_class in (Tied, NoneAtOnce) else 2
    check(pools[size], tmp_path, model_class, {"clip": 0.5}, gradient_clip_norm=0.5)


def test_ranks_that_never_have_a_batch(pools, tmp_path):
    check(pools[3], tmp_path, Stack, {"batches_per_step": 1}, global_batch_size=2)


def test_batch_weights_and_a_nan_loss_of_weight_zero(ranks, tmp_path):
    def weigh(batch):
        return int((batch[1] > 0).sum())

    class Masked(Stack):
        batch_weight = staticmethod(weigh)

        def loss(self, batch, step, batch_idx):
            return ((self(batch[0]) - batch[1]).square() * (batch[1] > 0)).sum() / weigh(batch)

    assert 0 in map(weigh, loader())
    check(ranks, tmp_path, Masked, {"weigh": weigh})


def test_a_stream_that_every_rank_reads(pools, tmp_path):
    def train():
        stream = dt.Stream(list(loader()), sharded=False)
        return fitted_weights(tmp_path, Stack, stream, global_batch_size=None, accumulate_grad_batches=2)

    assert_all_close(pools[2].run(train), plain_weights(Stack(), batches_per_step=4))


def test_a_sharded_stream_whose_shards_differ_in_length(two_ranks, tmp_path):
    def train():
        batches, rank = list(loader()), torch.distributed.get_rank()
        stream = dt.Stream([batches[:1], batches[1:]][rank], sharded=True)
        return fitted_weights(tmp_path, Stack, stream, max_steps=2, global_batch_size=None, accumulate_grad_batches=3)

    assert_all_close(two_ranks.run(train), plain_weights(Stack(), steps=2, batches_per_step=4))


def test_a_placeholder_loss_for_a_batch_of_weight_0_gets_a_filler(two_ranks, tmp_path):
    empty = list(loader())[3][0]

    class Placeholder(Stack):
        def batch_weight(self, batch):
            return 0 if torch.equal(batch[0], empty) else len(batch[0])

        def loss(self, batch, step, batch_idx):
            return torch.zeros((), requires_grad=True) if batch_idx == 3 else super().loss(batch, step, batch_idx)

    expected = fitted_weights(tmp_path / "one", Placeholder, parallel=dt.DDP())
    assert_all_close(two_ranks.run(lambda: fitted_weights(tmp_path / "two", Placeholder)), expected)


def test_a_filler_leaves_no_trace_in_metrics_or_buffers(two_ranks, tmp_path):
    class Counting(Stack):
        def add_members(self):
            self.total, self.batch_norm = torchmetrics.SumMetric(), nn.BatchNorm1d(1)

        def training_step(self, batch, batch_idx):
            self.total.update(len(batch[0]))
            self.batch_norm(batch[0].reshape(-1, 1))
            self.log("total", self.total)
            self.log("samples", len(batch[0]), reduce="sum")
            return super().training_step(batch, batch_idx)

    def train():
        model = fit(tmp_path, Counting, max_steps=3, parallel=dt.FSDP(broadcast_buffers=False))
        return int(model.batch_norm.num_batches_tracked)

    assert two_ranks.run(train) == [5, 2]
    assert [(row["total"], row["samples"]) for row in rows(tmp_path)] == [(13, 13)]


def test_a_callback_unfreezes_a_block(two_ranks, tmp_path):
    def unfreeze(model, step=2):
        model.blocks[0].requires_grad_(step >= 2)

    callbacks = [At(2, lambda trainer: unfreeze(trainer.model))]
    check(two_ranks, tmp_path, Frozen, {"before_step": unfreeze}, callbacks=callbacks)


def test_alternating_optimizers(two_ranks, tmp_path):
    class Alternating(Stack):
        def training_step(self, batch, optimizer_idx):
            return self.loss(batch, 0, 0) * (optimizer_idx + 1)

        def configure_optimizers(self):
            own = set(self.blocks[1].parameters())
            others = [parameter for parameter in self.parameters() if parameter not in own]
            return [torch.optim.Adam(self.blocks[1].parameters(), 0.02), torch.optim.SGD(others, 0.02, momentum=0.9)]

    by_rank = two_ranks.run(lambda: fitted_weights(tmp_path / "fsdp", Alternating))
    assert_all_close(by_rank, fitted_weights(tmp_path / "one", Alternating, parallel=dt.DDP()))


def test_a_step_method_that_gathers_from_all_ranks(two_ranks, tmp_path):
    class Contrastive(Stack):
        needs_all_ranks = True

        def training_step(self, batch):
            return self.trainer.world.all_gather(self(batch[0])).var()

    def train(name, parallel):
        with pytest.warns(UserWarning) if not torch.distributed.get_rank() else torch.enable_grad():
            return fitted_weights(tmp_path / name, Contrastive, global_batch_size=4, parallel=parallel)

    assert_all_close(two_ranks.run(train, "fsdp", dt.FSDP()), two_ranks.run(train, "ddp", dt.DDP())[0])


# Precision and non-finite values


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_gives_the_gradients_of_one_process(two_ranks, tmp_path, precision):
    def first_gradient(name):
        gradients = []

        class Look(dt.Callback):
            def on_before_update(self, trainer):
                gradients.append(torch.cat([whole(each.grad).flatten() for each in trainer.model.parameters()]))

        fit(tmp_path / name, lambda: Stack(torch.float32), precision=precision, callbacks=[Look()])
        return len(gradients), gradients[0]

    updates, expected = first_gradient("one")
    assert (updates < 7) == (precision == "fp16")  # The scale starts too large.
    for actual in two_ranks.run(first_gradient, "fsdp"):
        torch.testing.assert_close(actual, (updates, expected), rtol=1e-5, atol=1e-7)


def test_an_overflow_in_one_shard_lowers_every_ranks_scale(two_ranks, tmp_path):
    class Overflows(Stack):
        def loss(self, batch, step, batch_idx):
            # Only rank 0 has a row of the head's bias.
            return 1e-3 * super().loss(batch, step, batch_idx) + (step == 1) * 1e36 * self.head.bias.sum()

    def scales():
        seen = []

        class Look(dt.Callback):
            def on_before_update(self, trainer):
                seen.append(trainer.step)

        model = fit(tmp_path, lambda: Overflows(torch.float32), precision="fp16", callbacks=[Look()])
        return seen, whole_weights(model)

    def sgd(self):
        return torch.optim.SGD(self.parameters(), 10.0)

    Overflows.configure_optimizers = sgd
    by_rank = two_ranks.run(scales)
    tmp_path = tmp_path / "one"
    expected = scales()
    assert expected[0] == [0, 2, 3, 4, 5, 6]
    torch.testing.assert_close(by_rank, [expected] * 2, rtol=0, atol=1e-4)


def test_autocast_keeps_no_copy_of_the_blocks_weights(two_ranks, tmp_path):
    import gc

    class Looking(Stack):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            casts = [each for each in gc.get_objects() if type(each) is torch.Tensor and each.dtype == torch.bfloat16]
            self.kept = {tuple(each.shape) for each in casts}
            return loss

    kept = two_ranks.run(lambda: fit(tmp_path, lambda: Looking(torch.float32), precision="bf16", max_steps=1).kept)
    assert (2, 3) in kept[0]  # An activation.
    assert not kept[0] & {(3, 5), (5, 3)}


class NanAtStep2(Stack):
    def loss(self, batch, step, batch_idx):
        return super().loss(batch, step, batch_idx) * (math.nan if (step, batch_idx) == (1, 4) else 1)


def test_a_nan_loss_on_one_rank_is_an_error_on_all(two_ranks, tmp_path):
    def train():
        with pytest.raises(FloatingPointError, match="loss is non-finite at step 2"):
            fit(tmp_path, NanAtStep2)

    two_ranks.run(train)


def test_a_nan_loss_on_one_rank_is_skipped_on_all(two_ranks, tmp_path):
    class Skips(Stack):
        def loss(self, batch, step, batch_idx):
            return None if step == 1 else super().loss(batch, step, batch_idx)

    by_rank = two_ranks.run(lambda: fitted_weights(tmp_path, NanAtStep2, on_nonfinite="skip"))
    assert_all_close(by_rank, plain_weights(Skips()))


def test_a_nan_in_one_shard_is_not_saved(two_ranks, tmp_path):
    def spoil(trainer):
        if trainer.world.rank == 1:
            trainer.model.first.weight.detach().to_local().fill_(math.nan)

    def train():
        with pytest.raises(FloatingPointError, match=r"first\.weight are non-finite after step 7"):
            fit(tmp_path, callbacks=[At(7, spoil)])

    two_ranks.run(train)


# Compiling, and activation checkpointing


@pytest.mark.slow
def test_compile(two_ranks, tmp_path):
    def train():
        graphs = []

        def backend(graph, inputs):
            graphs.append(graph)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "compile", functools.partial(_compile, torch.compile, backend))
            patch.setattr(compiled_blocks, "_compiled", functools.cache(compiled_blocks._compiled.__wrapped__))
            actual = fitted_weights(tmp_path, compile=True, parallel=dt.FSDP(activation_checkpointing=True))
        torch.compiler.reset()
        assert any("tanh" in each.print_readable(False) for each in graphs), "No block was compiled."
        return actual

    assert_all_close(two_ranks.run(train), plain_weights(Stack()))


def _compile(compile, backend, function, mode=None):
    return compile(function, backend=backend)


class WithBuffers(Block):
    def __init__(self, dropout):
        super().__init__(dropout)
        self.up, self.batch_norm = nn.utils.parametrizations.spectral_norm(self.up), nn.BatchNorm1d(1)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(self.batch_norm(x[:, None])[:, 0])


@pytest.mark.parametrize("parallel", [dt.DDP, dt.FSDP])
def test_activation_checkpointing_runs_blocks_twice_and_changes_nothing(two_ranks, tmp_path, parallel):
    model_class = type("Model", (Stack,), {"block_class": WithBuffers})

    def train(checkpoints):
        options = parallel(activation_checkpointing=checkpoints)
        model = fit(tmp_path / str(checkpoints), lambda: model_class(dropout=0.3), parallel=options)
        assert "forward" not in vars(model.blocks[0])
        return model.blocks[0].calls, {name: whole(value) for name, value in model.state_dict().items()}

    (calls, expected), (checkpointed_calls, actual) = two_ranks.run(train, False)[0], two_ranks.run(train, True)[0]
    assert checkpointed_calls == 2 * calls
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-12)


# Costs


def test_a_step_adds_one_sync_point_and_one_all_reduce_to_fsdps_collectives(two_ranks, tmp_path):
    def counts():
        from dtrainer import _compat

        seen = []

        class Count(dt.Callback):
            def on_step_end(self, trainer):
                groups = trainer.world._groups
                seen.append([_compat.collectives_started(groups.default), groups.control.collectives_started])

        settings = {"parallel": dt.FSDP(), "max_steps": 6, "gradient_clip_norm": 1.0, "precision": "fp16"}
        batches = list(loader())[:2] * 10
        trainer(tmp_path, callbacks=[Count()], **settings).fit(Stack(torch.float32), batches)
        return [after - before for before, after in zip(seen[3], seen[4], strict=True)]

    all_gathers, reduce_scatters = 2 * 3 + 1, 3 + 1
    assert two_ranks.run(counts) == [[all_gathers + reduce_scatters + 1, 1]] * 2
