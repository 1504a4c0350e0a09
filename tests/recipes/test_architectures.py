"""Other people's architectures, against transformers and peft. `scripts/architectures` tries all the others."""

import re
import sys
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers
from tiny_transformers import SIZES, byte_tokenizer
from toys import column, trainer
from tuned_chats import EXPERTS, chats, load, save_model, score, tune

import dtrainer as dt
from dtrainer.launch import main
from dtrainer.recipes.causal_lm import CausalLM
from dtrainer.recipes.pretraining import LanguageModel
from dtrainer.recipes.transformers_model import TransformersModel

sys.path.append(str(Path(__file__).parents[2] / "scripts/lib"))
from architectures import tiny
from architectures.checks import MODES, Family

PACKABLE = """llama mistral mixtral qwen2 qwen2_moe qwen3 qwen3_moe gemma gemma2 gemma3 gemma3_text gemma4_text phi phi3
    gpt2 gpt_neox gpt_oss opt falcon deepseek_v3 glm4_moe llama4_text granite olmo2 smollm3 cohere2""".split()  # noqa: SIM905
PADDED = {"gemma2", "gpt_oss", "falcon", "llama4_text", "opt"}
NOT_PACKABLE = ["bamba", "bloom", "lfm2", "qwen3_5_text"]


@pytest.mark.parametrize("name", [*PACKABLE, *NOT_PACKABLE])
def test_a_family_trains_whole_with_lora_and_packed(tmp_path, name):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a later release of transformers")
    family = Family(name, tmp_path)
    whole, lora, packed = map(family.check, MODES)
    assert whole is None and lora is None
    assert packed is None if name in PACKABLE else "Turn packing off" in packed
    assert family.is_flat == (name in PACKABLE and name not in PADDED)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("roberta", {}, "other positions than it has alone"),
        ("llama4_text", {"attention_chunk_size": 64}, "within chunks of 64 tokens"),
        ("bert", {"is_decoder": False}, "see the tokens after it"),
    ],
)
def test_a_model_whose_attention_does_not_fit_is_refused_in_validate_too(llama, tmp_path, name, changes, message):
    tiny.save(name, tmp_path / "base")
    model = CausalLM(str(tmp_path / "base"), config=changes, tokenizer=llama)
    with pytest.raises(ValueError, match=message):
        trainer(tmp_path / "run").validate(model, datamodule=chats(tmp_path, llama, packing=True))


def test_the_checks_do_not_rest_on_reserved_tokens_that_are_all_alike(llama, tmp_path):
    tiny.save("bloom", tmp_path / "base")
    model = CausalLM(str(tmp_path / "base"), tokenizer=llama)
    with torch.no_grad():
        model.net.get_input_embeddings().weight[:16] = 0
    with pytest.raises(ValueError, match="lets one conversation affect the next"):
        trainer(tmp_path / "run").validate(model, datamodule=chats(tmp_path, llama, packing=True))


@pytest.mark.parametrize(("name", "limit"), [("gpt2", 256), ("mpt", 256), ("roberta", 255), ("mamba", None)])
def test_the_model_knows_its_longest_sequence(tmp_path, name, limit):
    tiny.save(name, tmp_path)
    model = CausalLM(str(tmp_path))
    assert model.max_positions == limit and model.tokenizer is None
    if limit:
        model(input_ids=torch.ones(1, limit, dtype=torch.int64))
        with pytest.raises((IndexError, RuntimeError)):
            model(input_ids=torch.ones(1, limit + 1, dtype=torch.int64))


@pytest.mark.parametrize(("changes", "is_balanced"), [({}, True), ({"output_router_logits": False}, False)])
def test_pre_training_balances_the_experts_unless_told_not_to(tmp_path, changes, is_balanced):
    model = LanguageModel(save_model(tmp_path / "base", "mixtral", router_aux_loss_coef=0.5), changes)
    batch = dict.fromkeys(("input_ids", "labels"), torch.arange(12).view(2, 6))
    expected = model.net(**batch, output_router_logits=is_balanced).loss.item()
    run = trainer(tmp_path / "run", max_steps=1)
    run.fit(model, [batch], [batch])
    assert run.metrics["train_loss"] == pytest.approx(expected)
    saved = load(tmp_path / "run/pretrained")
    assert not saved.config.output_router_logits
    assert run.metrics["val_perplexity"] == pytest.approx(saved(**batch).loss.exp().item(), rel=1e-5)


@pytest.mark.slow
def test_the_load_balancing_loss_is_the_mean_of_the_ranks(tmp_path, two_ranks):
    base = save_model(tmp_path / "base", "qwen3_moe", **EXPERTS, output_router_logits=True, router_aux_loss_coef=0.5)
    batches = [dict.fromkeys(("input_ids", "labels"), torch.arange(start, start + 6)[None]) for start in (3, 40)]
    two_ranks.run(lambda: trainer(tmp_path / "run", max_steps=1).fit(CausalLM(base), batches))
    expected = sum(load(base)(**batch).loss.item() for batch in batches) / 2
    assert column(tmp_path / "run", "train", "train_loss") == [pytest.approx(expected)]


def adapted(folder):
    """Return the names, inside the second block, of the modules that a saved adapter changes."""
    weights = safetensors.torch.load_file(folder / "adapter_model.safetensors")
    return {found[1] for name in weights if (found := re.search(r"\.layers\.1\.(.*)\.lora_B", name))}


@pytest.mark.parametrize(("kind", "changes"), [("qwen3_moe", EXPERTS), ("gpt_oss", {"num_local_experts": 4})])
@pytest.mark.parametrize("targets", [None, ["q_proj", "gate_proj", "up_proj", "down_proj"]])
def test_lora_reaches_the_experts_and_not_the_router(tmp_path, kind, changes, targets):
    base = save_model(tmp_path / "base", kind, **changes)
    val_loss = tune(tmp_path, base, lora_rank=2, lora_targets=targets, lora_dropout=0.1)
    attention = {f"self_attn.{letter}_proj" for letter in ("q" if targets else "qkvo")}
    assert adapted(tmp_path / "run/pretrained") == attention | {"mlp.experts", "mlp.experts.base_layer"}
    assert score(peft.PeftModel.from_pretrained(load(base), tmp_path / "run/pretrained"), base) == pytest.approx(
        val_loss
    )


@pytest.mark.parametrize("options", [["--data.packing", "true"], ["--model.lora_rank", "2"]])
def test_the_checks_of_the_model_let_an_estimate_pass(tmp_path, capsys, options):
    base = save_model(tmp_path / "base", hidden_size=64)
    chats(tmp_path, base)
    model = ["--model", "dtrainer.recipes.causal_lm.CausalLM", "--model.name", base]
    data = ["--data", "dtrainer.recipes.causal_lm.ChatData", "--data.tokenizer", base, "--data.max_length", "200"]
    files = ["--data.train", str(tmp_path / "chat.jsonl"), "--data.cache_dir", str(tmp_path / "cache")]
    assert main(["estimate", *model, *data, *files, "--trainer.max_epochs", "1", *options]) == 0
    assert "activations" in capsys.readouterr().out


def test_a_mistyped_lora_target_is_named(llama, tmp_path):
    with pytest.raises(ValueError, match=r"lora_targets has 'vproj'.* v_proj"):
        tune(tmp_path, llama, lora_rank=2, lora_targets=["q_proj", "vproj"])


@pytest.mark.slow
@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.long
def test_lora_on_experts_trains_alike_under_fsdp(tmp_path, two_ranks, recomputes):
    base = save_model(tmp_path / "base", "qwen3_moe", **EXPERTS)
    settings = {"max_epochs": 3, "global_batch_size": 4}
    alone = tune(tmp_path, base, "alone", lora_rank=2, settings=settings)
    settings["parallel"] = dt.FSDP(activation_checkpointing=recomputes)
    assert (
        two_ranks.run(lambda: tune(tmp_path, base, lora_rank=2, settings=settings)) == [pytest.approx(alone, 1e-4)] * 2
    )
    assert score(peft.PeftModel.from_pretrained(load(base), tmp_path / "run/pretrained"), base) == pytest.approx(
        alone, 1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(("parallel", "rank"), [(dt.DDP, None), (dt.DDP, 2), (dt.FSDP, None)])
def test_text_alone_trains_a_model_with_a_vision_tower(llama, tmp_path, two_ranks, parallel, rank):
    tiny.save("gemma3", base := tmp_path / "base")
    chats(tmp_path, llama)
    settings = {"max_epochs": 2, "parallel": parallel()}
    val_loss, _ = two_ranks.run(lambda: tune(tmp_path, base, tokenizer=llama, lora_rank=rank, settings=settings))
    assert score(load(tmp_path / "run/pretrained"), llama) == pytest.approx(val_loss, 1e-5)
    if rank:
        assert not any("vision" in name for name in peft.load_peft_weights(str(tmp_path / "run/pretrained")))


@pytest.mark.parametrize(("kind", "rank"), [("llama", None), ("gpt2", None), ("qwen3_moe", None), ("gemma3", 2)])
def test_a_model_that_uses_all_of_its_weights_is_spared_the_search_for_unused_ones(tmp_path, kind, rank):
    tiny.save(kind, tmp_path)
    assert not CausalLM(str(tmp_path), lora_rank=rank).may_skip_parameters


@pytest.mark.slow
def test_layerdrop_trains_on_two_ranks_as_on_one(tmp_path, two_ranks):
    def fit(run):
        torch.manual_seed(0)
        config = transformers.OPTConfig(**SIZES, ffn_dim=8, layerdrop=0.5)
        batches = [dict.fromkeys(("input_ids", "labels"), torch.arange(n, n + 6)[None]) for n in range(3, 15)]
        model = TransformersModel(transformers.OPTForCausalLM(config), byte_tokenizer(), lr=1e-2)
        trainer(tmp_path / run, max_epochs=1, **settings[run]).fit(model, batches)

    settings = {"alone": {"accumulate_grad_batches": 2, "log_every": "1 step"}, "pair": {"log_every": "1 step"}}
    fit("alone")
    two_ranks.run(fit, "pair")
    alone, pair = (column(tmp_path / run, "train", "train_loss") for run in settings)
    assert len(pair) == 6 and pair == pytest.approx(alone, abs=1e-4)
