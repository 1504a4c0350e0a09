"""Flat batches and the one-pass loss, against the model's own loss on each conversation alone."""

import copy
import dataclasses
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from masked_attention import masked_varlen_attention
from toys import column, trainer
from tuned_chats import EXPERTS, chats, load, save_model, score, tune

import dtrainer as dt
from dtrainer.parallel import compiled_blocks
from dtrainer.recipes import head_loss
from dtrainer.recipes.causal_lm import CausalLM
from dtrainer.recipes.head_loss import HeadLoss, HeadShape
from dtrainer.recipes.hf import fast_path, flat_attention, flat_batches, memory
from dtrainer.recipes.hf.chat_data import collate
from dtrainer.recipes.hf.flops import Flops
from dtrainer.recipes.hf.loss import LossPath
from dtrainer.recipes.throughput import peak_tflops


def batch_of(*rows):
    """Each row is a list of the lengths of the conversations that are packed into it."""
    generator, sequences = torch.Generator().manual_seed(0), []
    for lengths in rows:
        positions = torch.cat([torch.arange(length) for length in lengths])
        ids = torch.randint(256, positions.shape, generator=generator)
        sequences.append({"input_ids": ids, "labels": ids.where(positions > 1, -100), "position_ids": positions})
    return collate(sequences)


def loss_of_each_alone(net, batch, rows):
    losses = []
    for ids, lengths in zip(batch["input_ids"], rows, strict=True):
        for each in ids[: sum(lengths)].split(lengths):
            losses.append(F.cross_entropy(net(input_ids=each[None]).logits[0, 1:-1], each[2:], reduction="none"))
    return torch.cat(losses).mean()


@pytest.mark.parametrize("uses_kernel", [False, True])
@pytest.mark.parametrize("rows", [[[9], [3], [14]], [[5, 11, 3], [8, 4]], [[3] * 64, [7] * 3]])
def test_a_flat_batch_gives_the_gradient_of_each_conversation_alone(tmp_path, monkeypatch, rows, uses_kernel):
    monkeypatch.setattr(flat_attention.varlen, "varlen_attn", masked_varlen_attention)
    monkeypatch.setattr(torch, "get_autocast_dtype", lambda device: torch.float32)
    net = load(save_model(tmp_path, "mistral", sliding_window=6))
    net.gradient_checkpointing_enable({"use_reentrant": False})
    batch = batch_of(*rows)
    path = LossPath(head=HeadShape(), attention=flat_attention.FlatAttention(net))

    flat = flat_batches.flatten(batch, uses_kernel)
    if uses_kernel:
        ends, longest = flat["conversations"].values()
        assert ends.dtype == torch.int32 and ends[-1] == flat["input_ids"].numel() and ends.diff().max() <= longest
    loss = path(net.train(), flat).loss
    found = torch.autograd.grad(loss, list(net.parameters()))
    assert net.config._attn_implementation == "sdpa"
    expected_loss = loss_of_each_alone(net.eval(), batch, rows)
    torch.testing.assert_close(loss, expected_loss)
    torch.testing.assert_close(found, torch.autograd.grad(expected_loss, list(net.parameters())))


@pytest.mark.parametrize("order", [1, -1])
def test_one_backward_pass_recomputes_a_flat_batch_and_a_plain_one(tmp_path, order):
    net = load(save_model(tmp_path, "mistral", sliding_window=6))
    net.gradient_checkpointing_enable({"use_reentrant": False})
    path = LossPath(head=HeadShape(), attention=flat_attention.FlatAttention(net))
    batches = [[[9], [14]], [[11]]][::order]  # One conversation has no padding, and is not flattened.
    found = sum(path(net.train(), path.prepare(batch_of(*rows))).loss for rows in batches)
    expected = sum(loss_of_each_alone(net, batch_of(*rows), rows) for rows in batches)
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(net.parameters())) for loss in (found, expected)))


def test_the_kernels_batches_have_few_shapes_and_little_filling():
    shapes = set()
    for count in range(4100, 8192, 97):
        flat = flat_batches.flatten(batch_of([count // 8] * 7, [count - count // 8 * 7]), for_kernel=True)
        shapes.add((flat["input_ids"].shape, flat["conversations"]["cu_seq_lens_q"].shape))
        assert count <= flat["input_ids"].numel() <= 1.25 * count
    assert len(shapes) == 4


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("shape", [HeadShape(), HeadShape(input_scale=0.5, scale=3.0, cap=2.0)])
def test_the_one_pass_loss_has_autograds_gradient_however_tokens_are_weighted(shape, is_trained):
    torch.manual_seed(0)
    head = torch.nn.Linear(8, 30).double().requires_grad_(is_trained)
    hidden = torch.randn(600, 8, dtype=torch.float64, requires_grad=True)
    targets, weights = torch.randint(30, (600,)).where(torch.rand(600) > 0.2, -100), torch.rand(600)
    logits = shape.scale * head(shape.input_scale * hidden)
    logits = shape.cap * (logits / shape.cap).tanh() if shape.cap else logits
    expected = F.cross_entropy(logits, targets, reduction="none")

    total, hits = HeadLoss(head, shape).total(hidden, targets)
    weighted = (HeadLoss(head, shape).by_token(hidden, targets)[0] * weights).sum()
    assert hits == (logits.argmax(1) == targets).sum()
    inputs = [hidden, *(head.parameters() if is_trained else ())]
    for found, wanted in [(0.3 * total, 0.3 * expected.sum()), (weighted, (expected * weights).sum())]:
        torch.testing.assert_close(found, wanted)
        gradients = torch.autograd.grad(wanted, inputs, retain_graph=True)
        torch.testing.assert_close(torch.autograd.grad(found, inputs), gradients)


def ignore_window(attend):
    return lambda *arguments: attend(*arguments[:-1], None)


def spoil_gradient(attend):
    return lambda query, key, value, *rest: attend(query, key, value.detach(), *rest)


def fail(attend):
    def run(*arguments):
        raise RuntimeError("no kernel image")

    return run


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(ignore_window, "loss would differ"), (spoil_gradient, "gradient would differ"), (fail, "no kernel image")],
)
def test_a_faulty_fast_path_is_noticed_and_the_run_is_still_right(tmp_path, monkeypatch, capsys, fault, reason):
    monkeypatch.setattr(flat_attention, "_attend_to_each", fault(flat_attention._attend_to_each))
    name = save_model(tmp_path / "base", "mistral", sliding_window=30)
    run = trainer(tmp_path / "run", max_steps=1, log_every="1 step")
    run.fit(CausalLM(name), datamodule=chats(tmp_path, name, batch_size=4))
    assert reason in capsys.readouterr().err
    assert column(tmp_path / "run", "train", "train_loss") == pytest.approx([score(load(name), name)], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("is_sharded", [False, True])
def test_all_ranks_go_on_when_the_fast_path_fails_inside_a_block(two_ranks, tmp_path, is_sharded):
    def run(folder, **settings):
        with mock.patch.object(flat_attention, "_attend_to_each", side_effect=RuntimeError("no kernel image")):
            return tune(tmp_path, name, folder, settings={"max_epochs": 3, "global_batch_size": 4, **settings})

    name = save_model(tmp_path / "base", num_hidden_layers=3)
    expected = run("alone")
    found = two_ranks.run(lambda: run("two", parallel=dt.FSDP() if is_sharded else dt.DDP()))
    assert found == pytest.approx([expected] * 2, rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "changes", "is_flat"), [("mistral", {}, True), ("phimoe", {"num_local_experts": 2}, False)]
)
def test_a_window_that_only_the_mask_has_is_noticed_under_fsdp_in_bf16(two_ranks, tmp_path, kind, changes, is_flat):
    def run():
        model = CausalLM(name, samples=0)
        settings = {"max_steps": 1, "limit_val_batches": 0, "precision": "bf16", "parallel": dt.FSDP()}
        trainer(tmp_path / "run", **settings).fit(model, datamodule=chats(tmp_path, name))
        return model._path.attention is not None

    name = save_model(tmp_path / "base", kind, sliding_window=8, initializer_range=0.02, hidden_size=64, **changes)
    chats(tmp_path, name)
    assert two_ranks.run(run) == [is_flat] * 2


def test_only_the_recipes_own_steps_get_flat_batches(llama, tmp_path):
    class OwnStep(CausalLM):
        def training_step(self, batch):
            shapes.append(batch["labels"].shape)
            return super().training_step(batch)

    shapes = []
    for model in CausalLM(llama), OwnStep(llama):
        model.net.get_input_embeddings().register_forward_hook(lambda _, inputs, __: shapes.append(inputs[0].shape))
        run = trainer(tmp_path / type(model).__name__, max_steps=1, limit_val_batches=0)
        run.fit(model, datamodule=(data := chats(tmp_path, llama, batch_size=4)))
        batch = next(iter(data.train_dataloader()))
        tokens = int(batch["lengths"].sum())
        assert shapes[-1] == (batch["input_ids"].shape if isinstance(model, OwnStep) else (1, tokens))
        assert run.metrics["sys/tokens_per_s"] == pytest.approx(tokens / 4 * run.metrics["sys/samples_per_s"])


def test_the_token_accuracy_is_that_of_the_models_logits(llama, tmp_path):
    run = trainer(tmp_path / "run", max_steps=20)
    run.fit(model := CausalLM(llama, lr=3e-2), datamodule=(data := chats(tmp_path, llama, batch_size=4)))
    batch = next(iter(data.val_dataloader()))
    labels = batch["labels"][:, 1:]
    hits = model.net(input_ids=batch["input_ids"]).logits[:, :-1].argmax(2) == labels
    assert 0.05 < run.metrics["val_token_accuracy"] == pytest.approx(float(hits.sum() / (labels >= 0).sum()))


@pytest.mark.slow
def test_a_steady_step_compiles_nothing(tmp_path, monkeypatch):
    def backend(graph, inputs):
        compiled_at.append(run.step)
        return graph

    compiled_at, compile = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile(function, backend=backend))
    monkeypatch.setattr(torch, "get_autocast_dtype", lambda device: torch.float32)
    monkeypatch.setattr(flat_attention.varlen, "varlen_attn", masked_varlen_attention)
    for module in (compiled_blocks._compiled, head_loss._compiled_run_chunk):
        module.cache_clear()
    find = fast_path._find_fastest
    monkeypatch.setattr(
        fast_path,
        "_find_fastest",
        lambda model, own, wanted, flat: find(model, own, dataclasses.replace(wanted, uses_kernel=True), flat),
    )
    name = save_model(tmp_path / "base", max_position_embeddings=2048)
    pairs = [("q", "a" * (length * 97 % 900 + 1)) for length in range(8)]
    run = trainer(tmp_path / "run", max_epochs=3, compile="blocks", limit_val_batches=0)
    try:
        model = CausalLM(name, lora_rank=2)
        run.fit(model, datamodule=chats(tmp_path, name, pairs, max_length=1000, shuffle=True))
    finally:
        for module in (compiled_blocks._compiled, head_loss._compiled_run_chunk):
            module.cache_clear()
    assert model._path.uses_kernel and run.step == 12
    assert len(set(compiled_at)) == 2  # For the first size of a batch, and then once for all sizes.
    assert max(compiled_at) < 8


@pytest.mark.parametrize(
    ("kind", "changes"), [("llama", {}), ("gemma3_text", {"head_dim": 32}), ("qwen3_moe", EXPERTS)]
)
def test_the_activations_estimate_is_near_what_autograd_saves(tmp_path, kind, changes):
    def saved_bytes(length):
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = net.base_model(input_ids=torch.arange(length)[None], use_cache=False)
        assert output.last_hidden_state.requires_grad
        return sum(sizes.values())

    net = load(save_model(tmp_path, kind, hidden_size=64, intermediate_size=256, **changes)).bfloat16().train()
    for_a_token = (saved_bytes(200) - saved_bytes(100)) / 100
    assert memory.activation_bytes(net, value_bytes=2, is_compiled=False) == pytest.approx(for_a_token, rel=0.4)


def test_a_frozen_weight_and_a_window_cost_fewer_flops(tmp_path):
    net = load(save_model(tmp_path, "mistral", sliding_window=None))
    lengths, with_loss, config = torch.tensor([100]), torch.tensor(100), net.config
    attention = 12 * config.num_hidden_layers * config.hidden_size * 100
    full = float(Flops(net).of_batch(lengths, with_loss))
    frozen = float(Flops(copy.deepcopy(net).requires_grad_(False)).of_batch(lengths, with_loss))
    assert frozen - 100 * attention == pytest.approx((full - 100 * attention) * 2 / 3)
    config.sliding_window = 10
    assert float(Flops(net).of_batch(lengths, with_loss)) == pytest.approx(full - 90 * attention)


@pytest.mark.parametrize(
    ("name", "peak"),
    [("NVIDIA H20", 148), ("NVIDIA H200", 989), ("NVIDIA GB200", 2500), ("AMD Instinct MI325X", 1307), ("T4", None)],
)
def test_a_gpus_peak_is_found_by_its_whole_name(monkeypatch, name, peak):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert peak_tflops(torch.device("cuda"), "bf16") == peak
