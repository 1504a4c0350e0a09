"""`precision="fp8"` on the CPU, where torchao emulates it. The oracle is a plain loop with torchao's own layers."""

import copy
import sys
from unittest import mock

import pytest
import torch
from block_model import Stack, loader, whole_weights
from torch import nn
from toys import checkpoint, column, fit_until, trainer
from wide_model import Wide, wide_loader

import dtrainer as dt
from dtrainer.cli import estimate
from dtrainer.parallel import compiled_blocks, float8


def with_torchao_layers(model):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    recipe = Float8LinearConfig(emulate=True)
    convert_to_float8_training(model, config=recipe, module_filter_fn=lambda layer, name: name.endswith(".up"))
    for block in model.blocks:  # torchao follows autocast only on a GPU.
        block.up.register_forward_pre_hook(lambda layer, inputs: inputs[0].bfloat16())
        block.up.register_forward_hook(lambda layer, inputs, output: output.clone())
    return model


def plain_loop(model, batches, batches_per_step=1):
    optimizer = model.configure_optimizers()
    for number, batch in enumerate(batches, 1):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model.training_step(batch)
        (loss / batches_per_step).backward()
        if number % batches_per_step == 0:
            optimizer.step()
            optimizer.zero_grad()
    return whole_weights(model)


def fitted(folder, model, batches=None, **settings):
    settings = {"max_epochs": 1, "precision": "fp8", **settings}
    trainer(folder, **settings).fit(model, batches or wide_loader())
    return whole_weights(model)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_the_weights_are_those_of_torchaos_layers_and_the_model_stays_ordinary(tmp_path, checkpoints):
    model = Wide()
    weights = fitted(tmp_path, model, parallel=dt.DDP(activation_checkpointing=checkpoints))
    assert torch.equal(weights, plain_loop(with_torchao_layers(Wide()), wide_loader()))
    assert not torch.equal(weights, plain_loop(Wide(), wide_loader()))

    ordinary = Wide()
    ordinary.load_state_dict(checkpoint(tmp_path)["model"])
    x, _ = next(iter(wide_loader()))
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(model(x), ordinary(x))


def test_a_number_of_rows_that_is_no_multiple_of_16_uses_the_plain_layer(tmp_path):
    assert torch.equal(fitted(tmp_path, Wide(), wide_loader(24)), plain_loop(Wide(), wide_loader(24)))


def test_validation_computes_in_float8(tmp_path):
    (batch,) = wide_loader(batches=1)
    trainer(tmp_path, precision="fp8").validate(Wide(), wide_loader(batches=1))
    with torch.autocast("cpu", torch.bfloat16):
        expected = with_torchao_layers(Wide()).training_step(batch).item()
        assert expected != Wide().training_step(batch).item()
    assert column(tmp_path, "val", "val_loss") == [expected]


def test_fsdp_with_deferred_weights_resumes_to_the_weights_of_one_process(tmp_path, two_ranks):
    settings = {"max_epochs": 1, "global_batch_size": 32, "precision": "fp8", "master_weights": True}

    def run():
        with dt.defer_init():
            first = Wide()
            second = Wide()
        fit_until(1, tmp_path / "fsdp", first, wide_loader(), parallel=dt.FSDP(), **settings)
        return fitted(tmp_path / "fsdp", second, parallel=dt.FSDP(), **settings)

    expected = fitted(tmp_path / "one", Wide(), **settings)
    in_bf16 = fitted(tmp_path / "bf16", Wide(), **{**settings, "precision": "bf16"})
    assert (expected - in_bf16).abs().max() > 1e-4
    for weights in two_ranks.run(run):
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-7)


def test_compiled_blocks_compute_in_float8_only_while_the_call_asks_for_it(tmp_path, monkeypatch):
    compile_function = torch.compile
    options = {"backend": "aot_eager", "fullgraph": True}
    monkeypatch.setattr(torch, "compile", lambda function: compile_function(function, **options))
    compiled_blocks._compiled.cache_clear()
    try:
        for number, precision in enumerate(["bf16", "fp8", "bf16"]):
            eager = fitted(tmp_path / f"eager{number}", Wide(), precision=precision)
            compiled = fitted(tmp_path / f"compiled{number}", Wide(), precision=precision, compile="blocks")
            assert torch.equal(compiled, eager)
    finally:
        compiled_blocks._compiled.cache_clear()


def test_estimate_runs_a_step(tmp_path):
    class WithData(dt.DataModule):
        def train_dataloader(self):
            return wide_loader()

    text = estimate.run(trainer(tmp_path, max_epochs=1, precision="fp8"), Wide(), WithData(), 1, is_for_gpu=True)
    assert "Precision fp8" in text
    assert "a step failed" not in text


def shapes_in_float8(folder, net):
    """Train a language model for a step, and return the (inputs, outputs) of the float8 products."""
    from dtrainer.recipes.transformers_model import TransformersModel

    ids = torch.arange(32).view(2, 16)
    with mock.patch.object(float8, "_multiply", wraps=float8._multiply) as multiply:
        trainer(folder, max_steps=1, precision="fp8").fit(TransformersModel(net), [{"input_ids": ids, "labels": ids}])
    return [tuple(call.args[2].shape) for call in multiply.call_args_list]


def test_frozen_base_layers_count_and_loras_own_matrices_do_not(tmp_path):
    import peft
    import transformers
    from tiny_transformers import SIZES

    config = transformers.LlamaConfig(**{**SIZES, "hidden_size": 32, "intermediate_size": 1024, "vocab_size": 1024})
    net = peft.get_peft_model(transformers.LlamaForCausalLM(config), peft.LoraConfig(r=16, target_modules="all-linear"))
    assert shapes_in_float8(tmp_path, net) == [(32, 1024)] * 4


def test_the_transposed_layers_of_gpt2_count(tmp_path):
    import transformers

    config = transformers.GPT2Config(vocab_size=32, n_embd=16, n_inner=1024, n_layer=1, n_head=2)
    assert shapes_in_float8(tmp_path, transformers.GPT2LMHeadModel(config)) == [(16, 1024)]


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("layer", [nn.Linear(16, 1008), nn.Linear(24, 1024), nn.Linear(16, 1032), Doubling(16, 1024)])
def test_a_model_without_such_a_layer_is_refused(tmp_path, layer):
    model = Stack(torch.float32)
    model.blocks[0].extra = copy.deepcopy(layer)
    with pytest.raises(ValueError, match="no block of the model has a linear layer with at least 1,024 outputs"):
        fitted(tmp_path, model, loader())


def test_a_missing_torchao_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao", None)
    with pytest.raises(ValueError, match=r"pip install '\.\[torchao\]'"):
        fitted(tmp_path, Wide())
