"""Half-precision working weights with float32 masters, against a plain loop that keeps two models."""

import copy

import pytest
import torch
import transformers
from block_model import Block, Stack, fit, loader, whole, whole_weights
from tiny_transformers import SIZES
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, TensorDataset
from toys import At, checkpoint, column, trainer

import dtrainer as dt

PARALLEL = {"ddp": dt.DDP(), "fsdp": dt.FSDP()}
each_strategy = pytest.mark.parametrize("parallel", PARALLEL.values(), ids=PARALLEL)


class Asks(Stack):
    """A float32 module that asks for master weights. SGD keeps a difference in rounding as small as it is."""

    prefers_master_weights = True

    def __init__(self, dtype=torch.float32):
        super().__init__(dtype)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02, momentum=0.5)


class Arrives(Asks):
    prefers_master_weights = False

    def __init__(self):
        super().__init__(torch.bfloat16)


class NormedBlock(Block):
    def __init__(self, dropout):
        super().__init__(dropout)
        self.norm = nn.BatchNorm1d(5).eval()  # In training mode, its statistics would follow one rank's batches.


class Normed(Asks):
    block_class = NormedBlock

    def add_members(self):
        self.scale = nn.Parameter(torch.tensor(0.7))

    def features(self, x):
        return super().features(x) * self.scale


def two_models_loop(model, autocast, steps=7):
    """The oracle: a bf16 copy runs the passes, and the float32 model adds up its gradients and is updated."""
    masters = copy.deepcopy(model).float()
    optimizer, batches = masters.configure_optimizers(), list(loader())
    for step in range(steps):
        working = copy.deepcopy(masters)
        for layer in working.modules():
            for weight in () if isinstance(layer, nn.BatchNorm1d) else layer.parameters(recurse=False):
                weight.data = weight.data.bfloat16() if weight.ndim else weight.data
        group = batches[step % 3 * 3 :][:3]
        for master in masters.parameters():
            master.grad = torch.zeros_like(master)
        for batch in group:
            working.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                loss = working.loss(batch, step, 0)
            loss.backward(torch.tensor(len(batch[0]) * len(group) / sum(len(each[0]) for each in group)))
            for master, weight in zip(masters.parameters(), working.parameters(), strict=True):
                master.grad += weight.grad.float() / len(group)
        optimizer.step()
    return whole_weights(masters)


@pytest.mark.filterwarnings("ignore:These submodules")
@each_strategy
@pytest.mark.parametrize(("make_model", "precision"), [(Asks, "bf16"), (Normed, "bf16"), (Arrives, "auto")])
def test_one_process_ddp_and_fsdp_give_the_plain_loops_masters(ranks, tmp_path, parallel, make_model, precision):
    def weights():
        return whole_weights(fit(tmp_path, make_model, parallel=parallel, precision=precision))

    expected = two_models_loop(make_model(), autocast=precision == "bf16")
    for actual in ranks.run(weights):
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)


def test_the_oracle_tells_master_weights_from_autocast(tmp_path):
    autocast = whole_weights(fit(tmp_path, Asks, parallel=dt.DDP(), precision="bf16", master_weights=False))
    assert (autocast - two_models_loop(Asks(), autocast=True)).abs().max() > 1e-4


class Watched(Asks):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def loss(self, batch, step, batch_idx):
        self.seen.add(("training", self.head.weight.dtype))
        return super().loss(batch, step, batch_idx)

    def validation_step(self, batch):
        self.seen.add(("validation", self.head.weight.dtype))
        super().validation_step(batch)


class Watch(dt.Callback):
    def on_before_update(self, trainer):
        weight = trainer.model.head.weight
        trainer.model.seen.add(("callback", weight.dtype, weight.grad.dtype))


@each_strategy
def test_only_the_step_methods_see_half_precision(two_ranks, tmp_path, parallel):
    def run():
        callbacks = [Watch(), dt.EMA(0.5)]
        model = fit(tmp_path, Watched, loader(), loader(), parallel=parallel, precision="bf16", callbacks=callbacks)
        averages = callbacks[1].state_dict()["averages"].values()
        return model.seen, {each.dtype for each in (*model.parameters(), *averages)}, model(torch.ones(2, 4)).shape

    seen = {("training", torch.bfloat16), ("validation", torch.bfloat16), ("callback", torch.float32, torch.float32)}
    assert two_ranks.run(run) == [(seen, {torch.float32}, (2, 1))] * 2
    assert {each.dtype for each in dt.load_weights(tmp_path).values()} == {torch.float32}


class Pretrained(dt.Module):
    """What `from_pretrained` gives for most models, with a usual rate for fine-tuning."""

    def __init__(self, dtype=torch.bfloat16):
        super().__init__()
        torch.manual_seed(0)
        config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=True)
        self.net = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)

    def training_step(self, batch):
        return self.net(input_ids=batch, labels=batch).loss

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-5)


def tokens():
    return DataLoader(torch.randint(258, (32, 12), generator=torch.Generator().manual_seed(0)), 4)


@pytest.mark.parametrize(
    ("dtype", "master_weights", "low", "high"),
    [(torch.bfloat16, "auto", 0.99, 1), (torch.float16, "auto", 0.99, 1), (torch.bfloat16, False, 0, 0.3)],
)
def test_the_weights_of_a_half_precision_model_move(tmp_path, dtype, master_weights, low, high):
    run = trainer(tmp_path, max_steps=10, master_weights=master_weights)
    run.fit(model := Pretrained(dtype), tokens())
    moved = whole_weights(model).float() != whole_weights(Pretrained(dtype)).float()
    assert low <= moved.float().mean() <= high
    assert model.net.dtype == (torch.float32 if master_weights else dtype)
    assert run.active_settings["precision"] == ("fp16" if dtype == torch.float16 else "fp32")


@each_strategy
def test_a_checkpoint_scores_what_the_run_logged_and_the_model_can_then_be_trained(two_ranks, tmp_path, parallel):
    def run():
        settings = {"max_steps": 4, "parallel": parallel}
        trainer(tmp_path / "a", **settings).fit(trained := Pretrained(), tokens(), tokens())
        again = trainer(tmp_path / "b", **settings).validate(trained, tokens())
        fresh = Pretrained()
        loaded = trainer(tmp_path / "b", **settings).validate(
            fresh, tokens(), checkpoint=tmp_path / "a/checkpoints/last.pt"
        )
        assert fresh.net.dtype == torch.bfloat16, "an evaluation needs no masters"

        trainer(tmp_path / "c", **settings).validate(evaluated_first := Pretrained(), tokens())
        trainer(tmp_path / "d", **settings).fit(evaluated_first, tokens())
        assert torch.equal(whole_weights(evaluated_first), whole_weights(trained))
        return again["val_loss"], loaded["val_loss"]

    scores = two_ranks.run(run)[0]
    assert list(scores) == column(tmp_path / "a", "val", "val_loss")[-1:] * 2


class PartlyFrozen(Arrives):
    def __init__(self):
        super().__init__()
        self.blocks[1].requires_grad_(False)


class UnfreezesItself(PartlyFrozen):
    def loss(self, batch, step, batch_idx):
        self.blocks[1].requires_grad_(step >= 2)
        self.blocks[2].requires_grad_(step % 2 == 0)
        return super().loss(batch, step, batch_idx)


def unfreeze():
    return At(2, lambda trainer: trainer.model.requires_grad_(True))


@pytest.mark.parametrize(
    ("make_model", "settings"),
    [
        (Asks, {"precision": "bf16"}),
        (PartlyFrozen, {}),
        (PartlyFrozen, {"parallel": dt.DDP()}),
        (UnfreezesItself, {"parallel": dt.DDP()}),
        (UnfreezesItself, {"parallel": dt.DDP(), "deterministic": True}),
    ],
)
def test_a_resume_changes_no_bit_also_after_unfreezing(two_ranks, tmp_path, make_model, settings):
    def run():
        uninterrupted = fit(tmp_path / "a", make_model, callbacks=[unfreeze()], **settings)
        fit(tmp_path / "b", make_model, stop_at=4, callbacks=[unfreeze()], **settings)
        resumed = fit(tmp_path / "b", make_model, callbacks=[unfreeze()], **settings)
        assert torch.equal(whole_weights(resumed), whole_weights(uninterrupted))
        for block in resumed.blocks:  # Each has had updates that bf16 cannot hold.
            weight = whole(block.up.weight)
            assert weight.dtype == torch.float32 and not torch.equal(weight, weight.bfloat16().float())

    two_ranks.run(run)


@each_strategy
def test_a_float32_block_that_is_unfrozen_later_trains(two_ranks, tmp_path, parallel):
    def make_model():
        (model := Asks()).blocks[1].requires_grad_(False)
        return model

    def run():
        model = fit(tmp_path, make_model, parallel=parallel, precision="bf16", callbacks=[unfreeze()])
        return torch.equal(whole_weights(model.blocks[1]), whole_weights(Asks().blocks[1]))

    assert two_ranks.run(run) == [False, False]


@each_strategy
def test_a_target_keeps_its_value_and_batchnorm_its_statistics(two_ranks, tmp_path, parallel):
    class Offset(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.linear = nn.BatchNorm1d(1), nn.Linear(1, 1)

        def forward(self, target):
            return self.linear(self.norm(target)), target

    class Regression(dt.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([Offset()])

        def training_step(self, batch):
            output, target = self.blocks[0](batch[0])
            self.log("target", target.max(), reduce="max")
            return output.square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def run():
        data = DataLoader(TensorDataset(torch.tensor([[1001.0], [1000.0]] * 2)), 2)
        settings = {"max_steps": 1, "precision": "bf16", "master_weights": True, "parallel": parallel}
        trainer(tmp_path, **settings).fit(model := Regression(), data)
        return model.blocks[0].norm.running_mean.item()

    assert two_ranks.run(run) == pytest.approx([100.05] * 2)
    assert column(tmp_path, "train", "target") == [1001]


@each_strategy
def test_a_deferred_model_with_checkpointed_blocks_gets_the_same_masters(two_ranks, tmp_path, parallel):
    def deferred():
        with dt.defer_init():
            model = Pretrained()
            model.wide = nn.Linear(512, 512, dtype=torch.bfloat16).requires_grad_(False)
            model.large = nn.Parameter(torch.ones(512, 512, dtype=torch.bfloat16))
        return model

    def run():
        options = {"find_unused_parameters": True} if isinstance(parallel, dt.DDP) else {}
        checkpointing = type(parallel)(activation_checkpointing=True, **options)
        trainer(tmp_path / "a", max_steps=2, parallel=parallel).fit(plain := Pretrained(), tokens())
        trainer(tmp_path / "b", max_steps=2, parallel=checkpointing).fit(other := deferred(), tokens())
        assert (other.large.dtype, other.wide.weight.dtype) == (torch.float32, torch.bfloat16)
        assert whole(other.large).sum() == 512 * 512
        return torch.equal(whole_weights(plain.net), whole_weights(other.net))

    assert two_ranks.run(run) == [True, True]


def test_each_gradient_reaches_its_master_before_the_earlier_layers_run(tmp_path):
    order, model = [], Asks()

    def note_backward(module, arguments, output):
        output.register_hook(lambda gradient: order.append("the first layer's backward pass"))

    model.first.register_forward_hook(note_backward)
    model.head.weight.register_post_accumulate_grad_hook(lambda weight: order.append("the head's gradient"))
    trainer(tmp_path, max_steps=1, precision="bf16").fit(model, loader())
    assert order == ["the head's gradient", "the first layer's backward pass"]


def test_a_sparse_embedding_and_an_lstm(tmp_path):
    class Sequence(dt.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.lstm = nn.Embedding(258, 4, sparse=True), nn.LSTM(4, 4, batch_first=True)

        def training_step(self, batch):
            return self.lstm(self.embedding(batch))[0].float().square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    model = Sequence().bfloat16()
    before = [each.detach().float() for each in model.parameters()]
    trainer(tmp_path, max_steps=3).fit(model, tokens())
    assert not any(map(torch.equal, before, checkpoint(tmp_path)["model"].values()))


def new_weight(model):
    model.head.weight = nn.Parameter(torch.ones(1, 5, dtype=torch.bfloat16))


def new_layer(model):
    torch.manual_seed(1)
    model.head = nn.Linear(5, 1).bfloat16()


def pruned(model):
    prune.l1_unstructured(model.head, "weight", 2)


@pytest.mark.parametrize("change", [new_weight, new_layer, pruned])
def test_a_change_in_configure_optimizers_trains_like_one_before_fit(tmp_path, change):
    class Changing(Arrives):
        def configure_optimizers(self):
            change(self)
            return super().configure_optimizers()

    change(before := Arrives())
    trainer(tmp_path / "before", max_steps=4).fit(before, loader())
    trainer(tmp_path / "during", max_steps=4).fit(during := Changing(), loader())
    assert torch.equal(whole_weights(during), whole_weights(before))


def test_a_callback_may_prune(tmp_path):
    model = Arrives()
    trainer(tmp_path, max_steps=4, callbacks=[At(2, lambda *_: pruned(model))]).fit(model, loader())
    assert "weight" not in dict(model.head.named_parameters())
    assert model.head.weight_orig.grad.count_nonzero() == 3


def test_a_weight_that_loading_replaces_is_resumed(tmp_path):
    class Replacing(nn.Linear):
        def _load_from_state_dict(self, state, prefix, *arguments):
            self.weight = nn.Parameter(torch.empty_like(state[prefix + "weight"]))
            super()._load_from_state_dict(state, prefix, *arguments)

    class Model(Arrives):
        def add_members(self):
            self.head = Replacing(5, 1)

    fit(tmp_path / "stopped", Model, stop_at=3, parallel=dt.DDP())
    resumed, straight = (fit(tmp_path / name, Model, parallel=dt.DDP()) for name in ("stopped", "straight"))
    assert torch.equal(whole_weights(resumed), whole_weights(straight))


@each_strategy
def test_a_master_that_is_frozen_before_it_trains_counts_as_the_weight_that_was_built(two_ranks, tmp_path, parallel):
    class FreezesLate(Arrives):
        save_frozen_weights = False

        def configure_optimizers(self):
            self.blocks.requires_grad_(False)
            return super().configure_optimizers()

    def run():
        trained = fit(tmp_path, FreezesLate, parallel=parallel)
        scores = trainer(tmp_path, parallel=parallel).validate(trained, loader())
        assert trainer(tmp_path, parallel=parallel).validate(FreezesLate(), loader(), checkpoint="last") == scores

    two_ranks.run(run)
    with pytest.warns(UserWarning, match="leaves out"):
        assert "blocks.0" not in str(dt.load_weights(tmp_path).keys())
    assert dt.load_weights(tmp_path, base=FreezesLate()).keys() == FreezesLate().state_dict().keys()


def test_evaluating_a_models_own_weights_leaves_their_dtypes(tmp_path):
    trainer(tmp_path).validate(model := Normed(torch.bfloat16), loader())
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}


def test_a_second_run_of_an_fp16_model_keeps_the_loss_scale(tmp_path):
    model = Asks(torch.float16)
    for name in ("first", "second"):
        (run := trainer(tmp_path / name, max_steps=1)).fit(model, loader())
        assert run.active_settings["precision"] == "fp16"


def test_an_evaluation_may_take_gradients_and_copy_a_layer(tmp_path):
    class Adapts(Arrives):
        def validation_step(self, batch):
            with torch.enable_grad():
                (gradient,) = torch.autograd.grad(self.loss(batch, 0, 0), self.head.weight)
            self.log("val_loss", gradient.sum() + copy.deepcopy(self.head).weight.sum())

    expected = trainer(tmp_path / "plain", master_weights=False).validate(Adapts(), loader())
    model = Adapts()
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0.0)
    trainer(tmp_path / "run", max_steps=1).fit(model, loader(), loader())
    assert column(tmp_path / "run", "val", "val_loss") == [expected["val_loss"]]


@pytest.mark.parametrize("spectral_norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_a_spectral_norm_stays_float32(two_ranks, tmp_path, spectral_norm):
    class Model(Asks):
        def add_members(self):
            spectral_norm(self.first)

    def run():
        return [whole_weights(fit(tmp_path / k, Model, parallel=v, precision="bf16")) for k, v in PARALLEL.items()]

    for ddp, fsdp in two_ranks.run(run):
        torch.testing.assert_close(fsdp, ddp)


def vit():
    config = transformers.ViTConfig(**ENCODER, image_size=8, patch_size=4)
    batch = {"pixel_values": torch.randn(2, 3, 8, 8), "labels": torch.tensor([0, 1])}
    return transformers.ViTForImageClassification(config), batch


def deberta():
    config, ids = transformers.DebertaV2Config(**ENCODER, vocab_size=32, legacy=False), torch.randint(32, (2, 8))
    return transformers.DebertaV2ForMaskedLM(config), {"input_ids": ids, "labels": ids}


ENCODER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.mark.parametrize("make", [vit, deberta])
def test_a_model_that_reads_its_embeddings_from_outside_trains_under_fsdp(two_ranks, tmp_path, make):
    def train(name):
        torch.manual_seed(0)
        net, batch = make()

        class Model(dt.Module):
            def __init__(self):
                super().__init__()
                self.net = net.bfloat16()

            def training_step(self, batch):
                return self.net(**batch).loss

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        trainer(tmp_path / name, max_steps=2, parallel=PARALLEL[name]).fit(model := Model(), [batch] * 4)
        return whole_weights(model)

    for ddp, fsdp in two_ranks.run(lambda: [train("ddp"), train("fsdp")]):
        torch.testing.assert_close(fsdp, ddp)


def clamp_through_data(model, step):
    model.head.weight.data.clamp_(max=0.0)


def clamp_later(model, step):
    with torch.no_grad():
        model.head.weight.clamp_(max=0.0 if step == 2 else 9.0)


def assign_requires_grad(model, step):
    model.head.weight.requires_grad = False


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (clamp_through_data, "changed head.weight in place"),
        (clamp_later, "changed head.weight in place"),
        (assign_requires_grad, r"Call requires_grad_\(\) on it"),
    ],
)
def test_a_change_that_the_master_would_miss_is_an_error(tmp_path, change, message):
    class Changing(Arrives):
        def loss(self, batch, step, batch_idx):
            change(self, step)
            return super().loss(batch, step, batch_idx)

    with pytest.raises(ValueError, match=message):
        trainer(tmp_path, max_steps=4).fit(model := Changing(), loader())
    assert all(isinstance(each, nn.Parameter) for each in model.parameters())


def test_a_sharded_model_refuses_another_precision(two_ranks, tmp_path):
    def run():
        model = fit(tmp_path, Asks, precision="bf16")
        with pytest.raises(ValueError, match="another value of precision or master_weights"):
            trainer(tmp_path, parallel=dt.FSDP(), precision="fp32").validate(model, loader())

    two_ranks.run(run)
