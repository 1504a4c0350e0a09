"""Parameters that are frozen, unfrozen or rewritten during a run."""

from unittest import mock

import pytest
import torch
from tiny_run import TwoLayers, assert_plain, both_precisions, fitted_weights, plain_weights
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from toys import At

import dtrainer as dt
from dtrainer.parallel.digest import digests, find_differing_weights

# Each returns the body's new requires_grad, or None to leave it. In steps 2, 5 and 8 only rank 0 has a batch.
RULES = {
    "unfrozen": lambda step, batch_idx: step >= 1,
    "frozen": lambda step, batch_idx: step < 4,
    "once, on the only rank with a batch": lambda step, batch_idx: {2: False, 5: True}.get(step),
    "every other step": lambda step, batch_idx: step % 2 == 0,
    "within a step": lambda step, batch_idx: batch_idx in (1, 3, 6),
}


def freezing(rule, dtype=torch.float64):
    class Freezing(TwoLayers):
        def loss(self, batch, step, batch_idx):
            if (is_trainable := rule(step, batch_idx)) is not None:
                self.body.requires_grad_(is_trainable)
            return super().loss(batch, step, batch_idx)

    return lambda: Freezing(dtype)


def as_on_a_gpu():
    return mock.patch("dtrainer.devices.is_free_to_read", return_value=False)


@pytest.mark.parametrize("rule", RULES)
def test_requires_grad_changed_in_training_step(ranks, tmp_path, rule):
    make = freezing(RULES[rule])
    actual = ranks.run(lambda: fitted_weights(tmp_path, make, stop_at=4, gradient_clip_norm=0.5))
    assert_plain(actual, plain_weights(make(), clip=0.5))


def test_requires_grad_changed_in_training_step_in_float32(ranks, tmp_path):
    make = freezing(RULES["unfrozen"], torch.float32)
    assert_plain(ranks.run(fitted_weights, tmp_path, make), plain_weights(make()))


@pytest.mark.parametrize("option", ["find_unused_parameters", "static_graph"])
def test_requires_grad_changed_under_ddps_options_in_float32(pools, tmp_path, option):
    make = freezing(RULES["once, on the only rank with a batch"], torch.float32)
    actual = pools[3].run(lambda: fitted_weights(tmp_path, make, parallel=dt.DDP(**{option: True})))
    assert_plain(actual, plain_weights(make()))


@pytest.mark.parametrize("rule", ["unfrozen", "once, on the only rank with a batch"])
def test_requires_grad_changed_on_the_path_for_gpus(two_ranks, tmp_path, rule):
    make = freezing(RULES[rule])

    def fit():
        with as_on_a_gpu():
            return fitted_weights(tmp_path, make)

    assert_plain(two_ranks.run(fit), plain_weights(make()))


def test_on_gpus_a_change_that_another_rank_cannot_notice_is_an_error(two_ranks, tmp_path):
    make = freezing(lambda step, batch_idx: step != 1 or batch_idx != 5)

    def fit():
        with as_on_a_gpu():
            fitted_weights(tmp_path, make)

    with pytest.raises(AssertionError, match=r"requires_grad of body\.weight, body\.bias changed on some ranks"):
        two_ranks.run(fit)


def error_of_fit(run_dir, make_model, **settings):
    with pytest.raises(ValueError, match="differ between the ranks") as caught:
        fitted_weights(run_dir, make_model, **settings)
    return str(caught.value)


@both_precisions
def test_weights_that_the_forward_pass_rewrites_are_an_error_and_are_not_saved(two_ranks, tmp_path, dtype):
    class Renormalizing(TwoLayers):
        def add_first_members(self):
            self.table = nn.Embedding(50, 4, max_norm=0.5, dtype=self.dtype)

        def features(self, x):
            return super().features(x) + self.table((x[:, 0].abs() * 100).long() % 50)

    for message in two_ranks.run(error_of_fit, tmp_path, lambda: Renormalizing(dtype)):
        assert message.startswith("The weights table.weight differ between the ranks at step 3,")
    assert not list(tmp_path.glob("checkpoints/*"))


@pytest.mark.parametrize(("settings", "step"), [({}, 3), ({"validates": True, "validate_every": "2 steps"}, 2)])
def test_one_changed_bit_is_found_at_the_next_save_or_validation(two_ranks, tmp_path, settings, step):
    def nudge(trainer):
        trainer.model.unused.data.view(torch.int64)[7] += trainer.world.rank

    class Idle(TwoLayers):
        def add_first_members(self):
            self.unused = nn.Parameter(torch.ones(1000, dtype=torch.float64), requires_grad=False)

    message, _ = two_ranks.run(lambda: error_of_fit(tmp_path, Idle, callbacks=[At(1, nudge)], **settings))
    assert message.startswith(f"The weights unused differ between the ranks at step {step},")


def test_equal_ranks_are_no_error_even_with_averaged_weights(ranks, tmp_path):
    actual = ranks.run(lambda: fitted_weights(tmp_path, TwoLayers, validates=True, callbacks=[dt.EMA(0.5)]))
    assert all(torch.equal(each, actual[0]) for each in actual)


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.bfloat16, torch.complex128, torch.int8, torch.bool], ids=str
)
def test_a_digest_follows_the_values_and_not_their_layout(dtype):
    tensor = torch.arange(12).reshape(3, 4).to(dtype)
    changed = tensor.clone()
    changed[2, 1] = 0
    same, transposed, other, scalar, empty = digests(
        [tensor, tensor.T.contiguous().T, changed, tensor[0, 1], tensor[:0]]
    )
    assert same == transposed != other and scalar != empty


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_a_digest_notices_the_same_change_to_every_element(dtype):
    ones = torch.ones(2**16, dtype=dtype)
    assert len(set(digests([ones, ones * 0, ones * 2, ones / 2, -ones]))) == 5


class Tagged(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore:.*(beta state|deprecated)")
@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        lambda values: torch.quantize_per_tensor(values, 0.5, 0, torch.qint8),
        lambda values: values.as_subclass(Tagged),
        lambda values: TwoTensor(torch.ones(2, 2), values),
    ],
    ids=["sparse", "csr", "quantized", "subclass", "wrapper"],
)
def test_unusual_parameters_are_compared_too(two_ranks, convert):
    def compare():
        world = dt.Trainer(device="cpu").world
        model = nn.Module()
        model.same = nn.Parameter(convert(torch.eye(2)), requires_grad=False)
        model.other = nn.Parameter(convert(torch.eye(2) * (1 + world.rank)), requires_grad=False)
        with world.watch():
            return find_differing_weights(model, world)

    assert two_ranks.run(compare) == [["other"]] * 2


def test_replicas_whose_shards_differ_are_an_error(two_ranks, tmp_path):
    def nudge(trainer):
        next(trainer.model.body.parameters()).detach().to_local().add_(trainer.world.rank)

    def fit():
        parallel = dt.FSDP(replicas=2, wrap=[nn.Linear])
        return error_of_fit(tmp_path, TwoLayers, callbacks=[At(1, nudge)], parallel=parallel)

    for message in two_ranks.run(fit):
        assert message.startswith("The weights body.weight differ")
