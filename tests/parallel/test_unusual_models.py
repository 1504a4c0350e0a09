"""Complex and sparse tensors, buffers that change their size, and activation checkpointing."""

import math
import os

import pytest
import torch
from tiny_run import TwoLayers, assert_plain, both_precisions, fitted_weights, loader, plain_weights
from torch import nn
from torch.ao.quantization import FakeQuantize, PerChannelMinMaxObserver
from torch.utils.checkpoint import checkpoint
from toys import At, fit_until, trainer, weights

import dtrainer as dt

# Complex parameters


class Rotating(TwoLayers):
    def add_first_members(self):
        self.phase = nn.Parameter(torch.randn(4, dtype=self.dtype.to_complex()))

    def features(self, x):
        return (super().features(x) * self.phase).exp().real


@both_precisions
def test_a_complex_first_parameter_is_clipped_saved_and_resumed(ranks, tmp_path, dtype):
    actual = ranks.run(lambda: fitted_weights(tmp_path, lambda: Rotating(dtype), stop_at=4, gradient_clip_norm=0.5))
    assert_plain(actual, plain_weights(Rotating(dtype), clip=0.5))


def test_a_complex_gradient_is_unscaled_under_fp16(ranks, tmp_path):
    class Complex(TwoLayers):
        def add_first_members(self):
            self.point = nn.Parameter(torch.tensor([1 + 2j, -3j]))

        def loss(self, batch, step, batch_idx):
            return (self.point.conj() * batch[0].mean().float() - 1j).abs().sum() + weights_sum(self)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def weights_sum(model):
        return sum(parameter.sum() for layer in (model.body, model.head) for parameter in layer.parameters())

    actual = ranks.run(lambda: fitted_weights(tmp_path, lambda: Complex(torch.float32), precision="fp16"))
    assert_plain(actual, plain_weights(Complex(torch.float32)))


def test_a_complex_parameter_is_averaged(tmp_path):
    ema, model = dt.EMA(0.5), Rotating()
    first = model.phase.detach().clone()
    fitted_weights(tmp_path, lambda: model, max_steps=1, callbacks=[ema])
    (last,) = tmp_path.rglob("last.pt")
    trained = dt.load_weights(last, ema=False)["phase"]
    torch.testing.assert_close(ema.state_dict()["averages"]["phase"], (first + trained) / 2)


def test_a_complex_weight_that_is_not_finite_is_not_saved(tmp_path):
    spoil = At(9, lambda trainer: trainer.model.phase.data.imag.fill_(math.inf))
    with pytest.raises(FloatingPointError, match="phase are non-finite after step 9"):
        fitted_weights(tmp_path, Rotating, callbacks=[spoil])


def test_a_complex_loss_is_refused(tmp_path):
    class Unreal(Rotating):
        def loss(self, batch, step, batch_idx):
            return self.phase.sum()

    with pytest.raises(TypeError, match=r"complex loss.*loss\.abs\(\)"):
        fitted_weights(tmp_path, Unreal)


# Sparse gradients


class Lookup(TwoLayers):
    """Only two batches of an epoch's first step use the table."""

    def add_first_members(self):
        self.table = nn.Embedding(7, 1, sparse=True, dtype=self.dtype)

    def loss(self, batch, step, batch_idx):
        loss = super().loss(batch, step, batch_idx)
        return loss + self.table(torch.tensor([batch_idx, 2])).square().mean() if batch_idx in (0, 1) else loss

    def configure_optimizers(self):
        dense = [*self.body.parameters(), *self.head.parameters()]
        return [torch.optim.AdamW(dense, 0.02), torch.optim.SparseAdam(self.table.parameters(), 0.02)]


@both_precisions
def test_a_sparse_embedding_that_some_steps_do_not_use(ranks, tmp_path, dtype):
    settings = {"stop_at": 4, "parallel": dt.DDP(find_unused_parameters=True)}
    actual = ranks.run(lambda: fitted_weights(tmp_path, lambda: Lookup(dtype), **settings))
    assert_plain(actual, plain_weights(Lookup(dtype)))


def test_a_sparse_embedding_that_is_frozen_and_unfrozen(ranks, tmp_path):
    class Freezing(Lookup):
        def loss(self, batch, step, batch_idx):
            self.table.requires_grad_(step not in (1, 3, 4))
            return TwoLayers.loss(self, batch, step, batch_idx) + self.table(torch.tensor([batch_idx])).square().sum()

    assert_plain(ranks.run(fitted_weights, tmp_path, Freezing), plain_weights(Freezing()))


def test_an_empty_sparse_gradient_keeps_a_rank_without_a_batch_equal(ranks, tmp_path):
    class Padded(Lookup):
        def loss(self, batch, step, batch_idx):
            self.table.padding_idx = 6  # The epoch's last batch, which one rank has alone, is only padding.
            return TwoLayers.loss(self, batch, step, batch_idx) + self.table(torch.tensor([batch_idx])).square().sum()

    assert_plain(ranks.run(fitted_weights, tmp_path, Padded), plain_weights(Padded()))


# Buffers


class Quantized(TwoLayers):
    def __init__(self):
        super().__init__(torch.float32)
        self.quantize = FakeQuantize(
            PerChannelMinMaxObserver, -128, 127, dtype=torch.qint8, qscheme=torch.per_channel_affine
        )

    def features(self, x):
        return nn.functional.linear(x, self.quantize(self.body.weight), self.body.bias).tanh()


@pytest.mark.parametrize("batches_per_step", [3, 1])
def test_buffers_that_get_their_size_from_a_batch_or_a_checkpoint(ranks, tmp_path, batches_per_step):
    def fit():
        actual = fitted_weights(tmp_path, Quantized, stop_at=4, global_batch_size=2 * batches_per_step)
        trainer(tmp_path).validate(model := Quantized(), loader(), checkpoint="last")
        assert model.quantize.scale.shape == (4,)
        return actual

    assert_plain(ranks.run(fit), plain_weights(Quantized(), batches_per_step=batches_per_step))


def test_buffers_that_get_their_size_in_a_later_step_that_some_ranks_have_no_batch_for(ranks, tmp_path):
    class Later(Quantized):
        def loss(self, batch, step, batch_idx):
            self.quantize.enable_observer(step >= 2)
            self.quantize.disable_fake_quant()  # Its rounding would magnify the ranks' rounding errors.
            return super().loss(batch, step, batch_idx)

    assert_plain(ranks.run(lambda: fitted_weights(tmp_path, Later)), plain_weights(Later()))


def test_another_models_checkpoint_is_refused(tmp_path):
    def with_norm(width):
        model = Quantized()
        model.norm = nn.BatchNorm1d(width, affine=False)
        return model

    fitted_weights(tmp_path, lambda: with_norm(2), max_steps=1)
    with pytest.raises(ValueError, match=r"(?s)another model than this Quantized.*norm\.running_mean"):
        fitted_weights(tmp_path, lambda: with_norm(3))
    model = Quantized()
    with pytest.raises(ValueError, match=r"another model.*the model has no norm\.running_mean"):
        fitted_weights(tmp_path, lambda: model)
    assert torch.equal(weights(model), weights(Quantized()))


class Caching(TwoLayers):
    """The cache grows with the batch's index. `count` is persistent, so DDP has a buffer to broadcast."""

    def __init__(self, dtype, first_cache):
        super().__init__(dtype)
        self.register_buffer("count", torch.zeros(()))
        if first_cache != "missing":
            self.register_buffer("cache", None if first_cache == "none" else torch.ones(1), persistent=False)

    def loss(self, batch, step, batch_idx):
        if getattr(self, "cache", None) is None or len(self.cache) <= batch_idx:
            self.register_buffer("cache", torch.arange(1.0, batch_idx + 2), persistent=False)
        return super().loss(batch, step, batch_idx) * self.cache[batch_idx]


@pytest.mark.parametrize(
    ("dtype", "first_cache"), [(torch.float64, "short"), (torch.float32, "none"), (torch.float64, "missing")], ids=str
)
def test_a_cache_whose_length_differs_between_the_ranks(ranks, tmp_path, dtype, first_cache):
    def fit():
        model = Caching(dtype, first_cache)
        fitted_weights(tmp_path, lambda: model, max_steps=4, validates=True)
        return fitted_weights(tmp_path, lambda: model)

    assert_plain(ranks.run(fit), plain_weights(Caching(dtype, first_cache)))


@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize(
    "parallel", [dt.DDP(broadcast_buffers=False), dt.DDP(), dt.FSDP(wrap=[nn.Linear])], ids=["own", "ddp", "fsdp"]
)
def test_a_sparse_buffer_starts_as_rank_zeros(two_ranks, tmp_path, parallel, persistent):
    class Graph(TwoLayers):
        def __init__(self, rank):
            super().__init__()
            edges = torch.ones(4, 4, dtype=self.dtype).triu(rank)
            self.register_buffer("edges", edges.to_sparse(), persistent=persistent)

        def features(self, x):
            return torch.sparse.mm(self.edges, super().features(x).T).T

    def fit():
        settings = {"max_steps": 9, "global_batch_size": 6, "parallel": parallel}
        fit_until(4, tmp_path, Graph(torch.distributed.get_rank()), loader(), loader(), **settings)
        trainer(tmp_path, **settings).fit(Graph(torch.distributed.get_rank()), loader(), loader())

    two_ranks.run(fit)
    plain_weights(expected := Graph(0))
    torch.testing.assert_close(dict(dt.load_weights(tmp_path)), dict(expected.state_dict()))


def test_a_random_non_persistent_buffer_starts_as_rank_zeros(two_ranks, tmp_path):
    def fit():
        model = TwoLayers()
        model.register_buffer("projection", torch.full((3,), 5.0 + int(os.environ["RANK"])), persistent=False)
        fitted_weights(tmp_path, lambda: model, max_steps=1)
        return model.projection.tolist()

    assert two_ranks.run(fit) == [[5.0] * 3] * 2


def test_a_skipped_step_restores_buffers_that_were_resized_or_replaced(tmp_path):
    class Spoiled(Quantized):
        def add_first_members(self):
            self.register_buffer("total", torch.zeros(()))

        def loss(self, batch, step, batch_idx):
            factor = math.nan if step == 0 else 1.0
            self.total = self.total + factor
            return super().loss(batch, step, batch_idx) * factor

    model = Spoiled()
    fitted_weights(tmp_path, lambda: model, max_steps=3, on_nonfinite="skip")
    assert (model.total.item(), model.quantize.scale.shape) == (4, (4,))


# Activation checkpointing


class Recomputing(TwoLayers):
    def __init__(self, dtype=torch.float64, uses=2, has_unused=False):
        super().__init__(dtype)
        self.uses = uses
        self.unused = nn.Linear(1, 1, dtype=dtype) if has_unused else None

    def features(self, x):
        x = x.clone().requires_grad_()
        for _ in range(self.uses):
            x = checkpoint(super().features, x, use_reentrant=True)
        return x


@pytest.mark.parametrize(
    ("dtype", "has_unused", "resumes_at_the_short_step"),
    [(torch.float64, False, False), (torch.float32, True, False), (torch.float64, True, True)],
    ids=str,
)
def test_a_block_used_twice_under_static_graph(ranks, tmp_path, dtype, has_unused, resumes_at_the_short_step):
    def make():
        return Recomputing(dtype, has_unused=has_unused)

    stop_at = 6 // ranks.size if resumes_at_the_short_step else None
    settings = {"stop_at": stop_at, "global_batch_size": 2 * ranks.size, "parallel": dt.DDP(static_graph=True)}
    actual = ranks.run(lambda: fitted_weights(tmp_path, make, **settings))
    assert_plain(actual, plain_weights(make(), batches_per_step=ranks.size))


@pytest.mark.parametrize(("uses", "find_unused"), [(1, True), (2, False)])
def test_reentrant_checkpointing_that_ddp_cannot_reduce_is_an_error_with_the_fix(ranks, tmp_path, uses, find_unused):
    def fit():
        parallel = dt.DDP(find_unused_parameters=find_unused)
        return fitted_weights(tmp_path, lambda: Recomputing(uses=uses), parallel=parallel)

    def fail():
        with pytest.raises(ValueError, match="use_reentrant=False"):
            fit()

    if ranks.size == 1:
        assert_plain(ranks.run(fit), plain_weights(Recomputing(uses=uses)))
    else:
        ranks.run(fail)


def test_a_backward_pass_that_calls_autograd_grad_is_not_taken_for_reentrant_checkpointing(two_ranks, tmp_path):
    class Adjoint(torch.autograd.Function):
        """Recomputes a layer and returns its parameters' gradients, as an ODE solver or a reversible block does."""

        @staticmethod
        def forward(ctx, x, weight, bias):
            ctx.x, ctx.parameters = x, (weight, bias)
            return nn.functional.linear(x, weight, bias)

        @staticmethod
        def backward(ctx, gradient):
            with torch.enable_grad():
                output = nn.functional.linear(ctx.x, *ctx.parameters)
            return None, *torch.autograd.grad(output, ctx.parameters, gradient)

    class Model(TwoLayers):
        def features(self, x):
            return Adjoint.apply(x, self.body.weight, self.body.bias).tanh()

    assert_plain(two_ranks.run(fitted_weights, tmp_path, Model), plain_weights(TwoLayers()))
