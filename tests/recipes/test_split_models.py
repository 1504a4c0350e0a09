"""The language model recipes under tensor and context parallelism, against one process."""

import contextlib
from unittest import mock

import pytest
import torch
from block_model import assert_all_close, whole_weights
from safetensors.torch import load_file
from tiny_transformers import sentences, write_jsonl
from toys import At, assert_same_rows, interrupt, trainer
from tuned_chats import EXPERTS, PAIRS, chats, save_model

import dtrainer as dt
from dtrainer.recipes import head_loss
from dtrainer.recipes.causal_lm import CausalLM
from dtrainer.recipes.gpt import GPT
from dtrainer.recipes.preferences import DPO, PreferenceData

HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4, "vocab_size": 259}
TENSOR, CONTEXT = {"tensor_parallel": 2}, {"context_parallel": 2}


def tune(tmp_path, run, layout, options=None, kind=CausalLM, stop_at=None, packing=False, **settings):
    torch.manual_seed(0)
    name = str(tmp_path / "base")
    model = kind(name, **{"lr": 1e-3, "sample_tokens": 2, "samples": 0} | (options or {})).double()
    model.net.config._experts_implementation = "eager"  # The default one takes no float64.
    data = chats(tmp_path, name, packing=packing)
    if kind is DPO:
        data = PreferenceData(
            name, *[str(tmp_path / "pairs.jsonl")] * 2, batch_size=2, cache_dir=tmp_path / run / "cache"
        )
    settings = {"max_steps": 2, "log_every": "1 step", "checkpoint_every": "1 step", "gradient_clip_norm": 1} | settings
    parallel = dt.DDP() if layout is None else dt.FSDP(**layout)
    callbacks = [dt.EMA(0.5), At(stop_at, interrupt)]
    with contextlib.suppress(InterruptedError):
        trainer(
            tmp_path / run,
            parallel=parallel,
            callbacks=callbacks,
            global_batch_size=4,
            num_sanity_val_steps=0,
            **settings,
        ).fit(model, datamodule=data)
    return whole_weights(model)


def assert_same_as_one_process(ranks, tmp_path, layout, options=None, **more):
    expected = tune(tmp_path, "one", None, options, **more)
    assert_all_close(ranks.run(lambda: tune(tmp_path, "split", layout, options, **more)), expected)
    assert_same_rows(tmp_path / "split", tmp_path / "one")


CASES = {
    "tied, with a window": (
        4,
        "qwen3",
        {"tie_word_embeddings": True, "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
        TENSOR | CONTEXT,
        {"samples": 1},
    ),
    "more context ranks than key heads": (4, "llama", {}, {"context_parallel": 4}, {}),
    "LoRA, replicas and checkpointing": (
        4,
        "qwen2",
        {},
        TENSOR | {"replicas": 2, "activation_checkpointing": True},
        {"lora_rank": 3},
    ),
    "experts and data ranks": (
        4,
        "qwen3_moe",
        EXPERTS | {"output_router_logits": True},
        CONTEXT | {"activation_checkpointing": True},
        {},
    ),
    "QLoRA": (2, "llama", {}, CONTEXT, {"lora_rank": 2, "base_dtype": "nf4"}),
    "fused layers and Muon": (2, "phi3", {"pad_token_id": 0}, TENSOR, {"optimizer": "muon"}),
    "a scaled embedding and capped logits": (2, "gemma3_text", {"final_logit_softcapping": 3.0}, TENSOR, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_weights_and_rows_are_those_of_one_process(pools, tmp_path, case):
    ranks, kind, config, layout, options = CASES[case]
    save_model(tmp_path / "base", kind, **HEADS | config)
    assert_same_as_one_process(pools[ranks], tmp_path, layout, options)


def test_preferences(four_ranks, tmp_path):
    save_model(tmp_path / "base", **HEADS)
    pairs = zip(PAIRS, sentences(4, seed=2), strict=True)
    write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": p, "chosen": a, "rejected": b} for (p, a), b in pairs])
    assert_same_as_one_process(four_ranks, tmp_path, TENSOR | CONTEXT, kind=DPO)


@pytest.mark.long
def test_compiled_blocks(four_ranks, tmp_path):
    def run():
        with (
            torch.compiler.set_stance(force_backend="aot_eager"),
            mock.patch.object(head_loss, "_MIN_CHUNK_TOKENS", 999),
        ):
            return tune(tmp_path, "split", TENSOR | CONTEXT, compile="blocks", max_steps=1, limit_val_batches=0)

    save_model(tmp_path / "base", **HEADS | {"num_hidden_layers": 1})
    expected = tune(tmp_path, "one", None, max_steps=1, limit_val_batches=0)
    assert_all_close(four_ranks.run(run), expected)


def test_a_lora_run_moves_between_layouts_and_exports(pools, tmp_path):
    save_model(tmp_path / "base", **HEADS)
    lora = {"lora_rank": 2}
    expected = tune(tmp_path, "one", None, lora, max_steps=4)
    pools[2].run(lambda: tune(tmp_path, "moved", TENSOR, lora, stop_at=2, max_steps=4))
    tune(tmp_path, "moved", None, lora, stop_at=3, max_steps=4)
    assert_all_close(pools[4].run(lambda: tune(tmp_path, "moved", TENSOR | CONTEXT, lora, max_steps=4)), expected)
    assert_same_rows(tmp_path / "moved", tmp_path / "one")
    saved = [load_file(tmp_path / run / "pretrained/adapter_model.safetensors") for run in ("moved", "one")]
    torch.testing.assert_close(*saved, rtol=0, atol=1e-10)


def test_no_rank_has_all_logits_or_all_tokens(four_ranks, tmp_path):
    def run():
        shapes, run_chunk = [], head_loss._run_chunk
        with mock.patch.object(
            head_loss, "_run_chunk", lambda *a, **k: shapes.append(a[0].shape) or run_chunk(*a, **k)
        ):
            tune(tmp_path, "run", TENSOR | CONTEXT, max_steps=1, limit_val_batches=0)
        return shapes[-1]

    chats(tmp_path, save_model(tmp_path / "base", **HEADS))
    shapes = four_ranks.run(run)
    assert [columns for _, columns in shapes] == [130, 129, 130, 129]
    assert shapes[0][0] + shapes[2][0] == sum(len(answer) + 1 for _, answer in PAIRS[2:])


def test_the_built_in_gpt(two_ranks, tmp_path):
    def run(name, parallel):
        torch.manual_seed(0)
        model = GPT(width=8, heads=1, context=4, vocab_size=301, dropout=0.1).double()
        trainer(tmp_path / name, max_steps=2, parallel=parallel).fit(model, list(torch.randint(301, (2, 3, 5))))
        return whole_weights(model)

    assert_all_close(two_ranks.run(run, "split", dt.FSDP(**TENSOR)), run("one", dt.DDP()))


REFUSED = {
    "tensor_parallel is 3, which does not divide the 4 heads of .*q_proj. .*: 2\\.": (
        "llama",
        {},
        {"tensor_parallel": 3},
    ),
    "context_parallel is 3, which does not divide the 4 heads of the model. These sizes do: 1, 2, 4": (
        "llama",
        {},
        {"context_parallel": 3},
    ),
    "because its rotary embedding": (
        "llama",
        {
            "num_attention_heads": 6,
            "hidden_size": 24,
            "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4},
        },
        {"context_parallel": 3},
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_split_is_refused(pools, tmp_path, message):
    def run():
        with pytest.raises(ValueError, match=message):
            tune(tmp_path, "run", layout)

    kind, config, layout = REFUSED[message]
    chats(tmp_path, save_model(tmp_path / "base", kind, **HEADS | config))
    pools[3].run(run)
