"""A module with its own plan gets one process's weights and rows under tensor parallelism, or a clear error."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from block_model import Stack, assert_all_close, fit, fitted_weights, loader, plain_weights, whole_weights
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from toys import assert_same_rows, trainer

import dtrainer as dt
from dtrainer.distributed import mesh


class Attention(nn.Module):
    """It attends from each sample's features to the same features in reverse."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.heads = 4
        self.query, self.key = nn.Linear(5, 12), nn.Linear(5, 12)
        self.norm, self.out = nn.LayerNorm(3), nn.Linear(12, 5)
        self.inner_dropout, self.dropout = nn.Dropout(0.0), nn.Dropout(dropout)

    def split_heads(self, x):
        return x.unflatten(-1, (-1, 3)).transpose(1, 2)

    def attend(self, query, key):
        return F.scaled_dot_product_attention(self.norm(query), key, key)

    def forward(self, x):
        pair = torch.stack([x, x.flip(1)], 1)
        attended = self.attend(self.split_heads(self.query(pair)), self.split_heads(self.key(pair)))
        return x + self.dropout(self.out(self.inner_dropout(attended.transpose(1, 2).flatten(2))).mean(1))


class Split(Stack):
    block_class = Attention

    def add_members(self):
        self.scale = nn.Parameter(torch.tensor(1.1))
        self.error = torchmetrics.MeanSquaredError().set_dtype(torch.float64)

    def features(self, x):
        return super().features(x) * self.scale

    def training_step(self, batch, batch_idx):
        self.log("samples", len(batch[0]), reduce="sum")
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch):
        super().validation_step(batch)
        self.error.update(self(batch[0]), batch[1])
        self.log("val_error", self.error)
        self.log("val_samples", len(batch[0]), reduce="sum")

    def tensor_parallel_plan(self):
        plan = {"blocks.*.query": ColwiseParallel(), "blocks.*.key": "colwise", "blocks.*.out": RowwiseParallel()}
        uneven = {"first": "colwise_gather_output"} if self.trainer.world.tensor.size == 2 else {}
        return plan | uneven | {"blocks.*.norm": "replicated_with_grad_allreduce"}


TWO = dt.FSDP(tensor_parallel=2)


def fit_with_everything(run_dir, parallel, stop_at=None):
    settings = {"gradient_clip_norm": 0.5, "log_every": "2 steps", "validate_every": "3 steps", "stop_at": stop_at}
    callbacks = [dt.EMA(0.8)]
    model = fit(
        run_dir, lambda: Split(dropout=0.2), loader(True), loader(), parallel=parallel, callbacks=callbacks, **settings
    )
    return None if stop_at else whole_weights(model)


def test_it_gives_the_weights_of_a_plain_loop(two_ranks, tmp_path):
    found = two_ranks.run(lambda: fitted_weights(tmp_path, Split, parallel=TWO, gradient_clip_norm=0.5))
    assert_all_close(found, plain_weights(Split(), clip=0.5))


@pytest.mark.parametrize("options", [{}, {"replicas": 2, "activation_checkpointing": True}, {"tensor_parallel": 4}])
def test_weights_and_rows_are_those_of_one_process(four_ranks, tmp_path, options):
    found = four_ranks.run(fit_with_everything, tmp_path / "split", dt.FSDP(**{"tensor_parallel": 2} | options))
    assert_all_close(found, fit_with_everything(tmp_path / "one", dt.DDP()))
    assert_same_rows(tmp_path / "split", tmp_path / "one")


def test_a_run_resumes_on_any_other_layout(pools, four_ranks, tmp_path):
    run_dir = tmp_path / "moved"
    fit_with_everything(run_dir, dt.DDP(), stop_at=1)
    launches = [(four_ranks, TWO), (pools[3], dt.FSDP()), (pools[2], TWO), (four_ranks, TWO), (pools[2], dt.DDP())]
    for step, (ranks, parallel) in enumerate(launches, 2):
        ranks.run(fit_with_everything, run_dir, parallel, step)
    expected = fit_with_everything(tmp_path / "one", dt.DDP())
    assert_all_close(four_ranks.run(fit_with_everything, run_dir, dt.FSDP(tensor_parallel=4)), expected)
    assert_same_rows(run_dir, tmp_path / "one")
    torch.testing.assert_close(dt.load_weights(run_dir), dt.load_weights(tmp_path / "one"), rtol=0, atol=1e-10)


def test_a_stored_run_of_format_4_resumes(tmp_path):
    """A 2 x 2 mesh has written it up to step 4. Never rewrite it: add a migration."""
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format-4", tmp_path / "stored", symlinks=True)
    found, expected = (fit_with_everything(tmp_path / name, dt.DDP()) for name in ("stored", "one"))
    assert_all_close([found], expected)
    assert_same_rows(tmp_path / "stored", tmp_path / "one")
    assert json.loads((tmp_path / "stored/launches.jsonl").read_text().splitlines()[-1])["step"] == 4


def test_predictions_and_gathers_have_each_batch_once(four_ranks, tmp_path):
    class Gathers(Split):
        needs_all_ranks = True

        def validation_step(self, batch):
            self.log("gathered", len(self.trainer.world.all_gather(batch[0])), reduce="max")

    def run():
        split = trainer(tmp_path, parallel=TWO)
        outputs = split.predict(Split(), loader())
        gathered = split.validate(Gathers(), loader())["gathered"]
        return outputs, gathered, split.world.gather(split.world.data.rank)

    outputs, *counts = four_ranks.run(run)[0]
    assert counts == [4, [0, 1]]
    torch.testing.assert_close(outputs, [Split()(x).detach() for x, _ in loader()], rtol=0, atol=1e-10)


def test_frozen_weights_that_are_left_out_have_one_fingerprint_in_any_layout(four_ranks, tmp_path):
    class Frozen(Split):
        save_frozen_weights = False

        def add_members(self):
            super().add_members()
            self.blocks.requires_grad_(False)

    four_ranks.run(lambda: fit(tmp_path, Frozen, parallel=TWO, stop_at=2) and None)
    assert_all_close([fitted_weights(tmp_path, Frozen)], plain_weights(Frozen()))


@pytest.mark.parametrize("settings", [{"master_weights": True}, {"master_weights": False}])
def test_bf16_stays_close_to_one_process(two_ranks, tmp_path, settings):
    def run(name, parallel):
        return fitted_weights(
            tmp_path / name, lambda: Split(torch.float32), parallel=parallel, precision="bf16", max_steps=2, **settings
        )

    first, second = two_ranks.run(run, "split", TWO)
    assert torch.equal(first, second)
    assert (first - run("one", dt.DDP())).abs().median() < 2e-4


@pytest.mark.parametrize("compile", [False, "blocks"])
def test_each_rank_has_its_own_dropout_masks_also_when_it_recomputes_them(two_ranks, tmp_path, compile):
    class Noisy(Split):
        def add_members(self):
            super().add_members()
            self.blocks = self.blocks[:1]
            self.blocks[0].inner_dropout.p = 0.5
            self.blocks[0].out.register_forward_pre_hook(lambda _, inputs: masks.append(inputs[0].detach() == 0))

    def run(name, recomputes):
        parallel = dt.FSDP(tensor_parallel=2, activation_checkpointing=recomputes)
        with eager_compiler():
            weights = fitted_weights(tmp_path / name, Noisy, parallel=parallel, max_steps=1, compile=compile)
        return weights, masks[-1]

    masks = []
    (weights, first), (_, second) = two_ranks.run(run, "kept", False)
    assert 0 < first.sum() < first.numel() and not torch.equal(first, second)
    assert_all_close([each for each, _ in two_ranks.run(run, "recomputed", True)], weights)


def test_context_ranks_share_their_random_numbers_again_after_dropout_in_a_split_layer():
    def draw(rank):
        torch.manual_seed(0)
        context = mesh.Split("context", rank, 2, torch.device("cpu"))
        tensor = mesh.Split("tensor", 0, 2, torch.device("cpu"))
        with context.own_random_numbers(), tensor.own_random_numbers():
            inside = torch.rand(()).item()
        return inside, torch.rand(()).item()

    insides, afterwards = zip(draw(0), draw(1), strict=True)
    assert len(set(insides)) == 2 and len(set(afterwards)) == 1


@contextlib.contextmanager
def eager_compiler():
    with torch.compiler.set_stance(force_backend="aot_eager"):
        yield


def variant(plan=None, **methods):
    def tensor_parallel_plan(self):
        return {name: style for name, style in (Split.tensor_parallel_plan(self) | (plan or {})).items() if style}

    block_class = type("Block", (Attention,), methods)
    return type("Variant", (Split,), {"block_class": block_class, "tensor_parallel_plan": tensor_parallel_plan})


def test_a_split_layer_s_output_may_be_changed_in_place(two_ranks, tmp_path):
    def forward(self, x):
        return self.out(self.norm(self.query(x).relu_().unflatten(-1, (-1, 3))).flatten(1) + self.key(x)).add_(x)

    model = variant(forward=forward)
    expected = fitted_weights(tmp_path / "one", model, parallel=dt.DDP(), max_steps=1)
    assert_all_close(
        two_ranks.run(lambda: fitted_weights(tmp_path / "split", model, parallel=TWO, max_steps=1)), expected
    )


def by_all_heads(self, x):
    return x.unflatten(-1, (self.heads - 2, -1)).transpose(1, 2)


def without_norm(self, query, key):
    return F.scaled_dot_product_attention(query, key, key)


def with_noise(self, query, key):
    return F.dropout(Attention.attend(self, query, key), 0.1, self.training)


def with_dora():
    from peft import LoraConfig, inject_adapter_in_model

    return inject_adapter_in_model(LoraConfig(r=2, target_modules=["out"], use_dora=True), Split())


MISTAKES = {
    "cannot split blocks.0.out, which has DoRA": (with_dora, {}),
    "Stack has no plan": (Stack, {}),
    "names blocks.*.up, but the model has no such": (variant({"blocks.*.up": "colwise"}), {}),
    "none of the 1 features of head": (variant({"head": "colwise_gather_output"}), {}),
    "the style sequence; expected one of colwise": (variant({"head": "sequence"}), {}),
    "cannot split blocks.0.norm, which is a LayerNorm": (variant({"blocks.*.norm": "colwise"}), {}),
    "different gradients for blocks.2.norm": (variant({"blocks.*.norm": None}), {}),
    "blocks.0.out gets another input": (variant(split_heads=by_all_heads, attend=without_norm), {}),
    "compiled block draws random numbers": (variant(attend=with_noise), {"compile": "blocks"}),
    "Split does not split its tokens": (Split, {"parallel": dt.FSDP(context_parallel=2)}),
    "tensor_parallel is 4, which does not divide the number of ranks, 2": (
        Split,
        {"parallel": dt.FSDP(tensor_parallel=4)},
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_an_error(two_ranks, tmp_path, message):
    def run(model, settings):
        with eager_compiler(), pytest.raises(ValueError) as error:
            fit(tmp_path, model, **{"parallel": TWO} | settings)
        return str(error.value)

    assert all(message in each for each in two_ranks.run(run, *MISTAKES[message]))


def test_a_wrong_plan_is_an_error_also_after_the_first_one_was_caught(two_ranks, tmp_path):
    class Tries(variant(split_heads=by_all_heads, attend=without_norm)):
        def on_fit_start(self):
            with contextlib.suppress(ValueError), torch.no_grad():
                self(torch.rand(2, 4))

    def run():
        with pytest.raises(ValueError, match="gets another input"):
            fit(tmp_path, Tries, parallel=TWO)

    two_ranks.run(run)


def test_a_size_that_does_not_divide_the_heads_is_refused_with_those_that_do(pools, tmp_path):
    def run():
        with pytest.raises(ValueError, match=r"is 3, which does not divide the 4 heads of blocks.0.query.*: 2, 4\."):
            fit(tmp_path, Split, parallel=dt.FSDP(tensor_parallel=3))

    pools[3].run(run)


def test_a_stream_must_be_split_by_the_data_rank(four_ranks, tmp_path):
    def run(name, find_place):
        split = trainer(tmp_path / name, parallel=TWO, max_steps=3)
        place = find_place(split.world)
        split.fit(model := Split(), dt.Stream(iter(list(loader())[place.rank :: place.size]), sharded=True))
        return whole_weights(model)

    def run_wrongly():
        with pytest.raises(ValueError, match="have loaded different ones"):
            run("process", lambda world: world)

    assert_all_close(four_ranks.run(run, "data", lambda world: world.data), plain_weights(Split(), 3, None, 2))
    four_ranks.run(run_wrongly)
