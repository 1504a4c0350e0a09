"""Chat fine-tuning, in whole and with LoRA, against a plain loop over one conversation at a time."""

import copy
import json
import warnings

import peft
import pytest
import torch
import transformers
from tiny_transformers import END, SIZES, byte_tokenizer, save_llama, sentences, write_jsonl
from toys import At, checkpoint, column, interrupt, rows, trainer

import dtrainer as dt
from dtrainer.launch import main
from dtrainer.recipes import head_loss
from dtrainer.recipes.causal_lm import CausalLM, ChatData
from dtrainer.recipes.head_loss import HeadShape
from dtrainer.recipes.hf import tracing

PAIRS = list(zip(sentences(16), sentences(16, seed=1), strict=True))


def chat_data(name, tmp_path, **options):
    if not (path := tmp_path / "chat.jsonl").exists():
        write_jsonl(path, [{"prompt": prompt, "completion": answer} for prompt, answer in PAIRS])
    defaults = {"val_share": 0, "batch_size": 2, "max_length": 200, "cache_dir": tmp_path / "cache"}
    return ChatData(name, str(path), **defaults | options)


@pytest.mark.parametrize("is_in_template", [False, True])
def test_a_special_token_that_the_model_lacks_gets_a_row_only_if_the_chats_have_it(tmp_path, is_in_template):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name := save_llama(tmp_path / "base"))
    tokenizer.add_tokens("<image>", special_tokens=True)  # As Gemma 3's text-only models have one.
    tokenizer.chat_template = "{{ '<' + 'image>' }}" * is_in_template + tokenizer.chat_template
    tokenizer.save_pretrained(name)
    trainer(tmp_path / "run", max_steps=1).fit(model := CausalLM(name), datamodule=chat_data(name, tmp_path))
    assert len(model.net.get_input_embeddings().weight) == 258 + is_in_template


def plain_loss(net, tokenizer, pairs):
    losses = []
    for prompt, answer in pairs:
        before = tokenizer.encode(f"<|im_start|>user\n{prompt}{END}\n<|im_start|>assistant\n")
        ids = torch.tensor(before + tokenizer.encode(answer + END))
        logits = net(input_ids=ids[None]).logits[0, len(before) - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[len(before) :], reduction="none"))
    return torch.cat(losses).mean()


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}, {"lora_rank": 2, "gradient_checkpointing": True}])
@pytest.mark.parametrize("packing", [False, True])
def test_losses_are_those_of_a_plain_loop(llama, tmp_path, monkeypatch, options, packing):
    monkeypatch.setattr(head_loss, "_MIN_CHUNK_TOKENS", 50)
    model = CausalLM(llama, lr=1e-2, schedule="constant", **options)
    net, expected = copy.deepcopy(model.net), []
    optimizer = torch.optim.AdamW(net.parameters(), 1e-2, weight_decay=0)
    for _ in range(4):
        optimizer.zero_grad()
        (value := plain_loss(net, model.tokenizer, PAIRS)).backward()
        optimizer.step()
        expected.append(value.item())

    data = chat_data(llama, tmp_path, packing=packing)
    trainer(tmp_path / "run", max_epochs=4, accumulate_grad_batches=8).fit(model, datamodule=data)
    assert column(tmp_path / "run", "train", "train_loss") == pytest.approx(expected, abs=1e-5)
    assert len(data.train_set) == (5 if packing else 16) and expected[-1] < expected[0] - 0.1


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}, {"lora_rank": 2, "base_dtype": "bf16"}])
def test_in_bf16_an_untied_model_trains_alike_with_ddp_and_fsdp(two_ranks, tmp_path, options):
    byte_tokenizer().save_pretrained(name := str(tmp_path / "untied"))
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=False, initializer_range=0.2)
    transformers.LlamaForCausalLM(config).save_pretrained(name)
    chat_data(name, tmp_path)

    def fit(folder, parallel):
        torch.manual_seed(0)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(head_loss, "_MIN_CHUNK_TOKENS", 16)  # So that the ranks have different numbers of chunks.
            settings = {"max_steps": 4, "log_every": "1 step", "global_batch_size": 3, "precision": "bf16"}
            data = chat_data(name, tmp_path, batch_size=1, packing=True, max_length=100)
            trainer(tmp_path / folder, parallel=parallel, **settings).fit(
                model := CausalLM(name, lr=1e-2, **options), datamodule=data
            )
        return hasattr(model.net.get_output_embeddings(), "unshard")

    assert two_ranks.run(lambda: [fit("ddp", dt.DDP()), fit("fsdp", dt.FSDP())]) == [[False, True]] * 2
    fsdp, ddp = (column(tmp_path / folder, "train", "train_loss") for folder in ("fsdp", "ddp"))
    assert len(ddp) == 4 and fsdp == pytest.approx(ddp, rel=1e-5)
    torch.testing.assert_close(*(checkpoint_weights(tmp_path / folder) for folder in ("fsdp", "ddp")))


def checkpoint_weights(run_dir):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* which are frozen")
        return dict(dt.load_weights(run_dir))


@pytest.mark.parametrize(
    ("kind", "changes", "head"),
    [
        ("llama", {}, HeadShape()),
        ("gpt2", {}, HeadShape()),
        ("gemma2", {"head_dim": 8, "final_logit_softcapping": 2.0}, HeadShape(cap=2.0)),
        ("granite", {"logits_scaling": 4.0}, HeadShape(scale=0.25)),
        ("mixtral", {"output_router_logits": True, "num_local_experts": 2}, HeadShape()),
    ],
)
def test_the_loss_is_the_models_own_whatever_it_does_to_its_logits(llama, tmp_path, kind, changes, head):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **changes, initializer_range=0.5, pad_token_id=None)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    model, data = CausalLM(str(tmp_path / "model"), tokenizer=llama).eval(), chat_data(llama, tmp_path)
    data.prepare_data(), data.setup()
    batch = next(iter(data.train_dataloader()))
    assert tracing.trace(model.net).head == head
    mask = torch.arange(batch["input_ids"].shape[1]) < batch["lengths"][:, None]
    expected = model.net(input_ids=batch["input_ids"], attention_mask=mask, labels=batch["labels"]).loss
    torch.testing.assert_close(model.training_step(batch), expected)


def test_packing_is_refused_for_a_model_that_mixes_the_conversations(llama, tmp_path):
    config = transformers.BloomConfig(vocab_size=258, hidden_size=16, n_layer=1, n_head=2, initializer_range=0.2)
    transformers.BloomForCausalLM(config).save_pretrained(tmp_path / "bloom")
    model = CausalLM(str(tmp_path / "bloom"), tokenizer=llama)
    with pytest.raises(ValueError, match="lets one conversation affect the next"):
        trainer(tmp_path / "run", max_steps=1).fit(model, datamodule=chat_data(llama, tmp_path, packing=True))


def fit_lora(name, tmp_path, run, interrupt_at=None, base_dtype="fp32", **settings):
    dt.seed_everything(0)
    model = CausalLM(name, lr=1e-2, lora_rank=2, lora_dropout=0.1, base_dtype=base_dtype, gradient_checkpointing=True)
    data = chat_data(name, tmp_path, packing=True, batch_size=1, val_share=0.2)
    settings |= {"max_epochs": 3, "global_batch_size": 2, "log_every": "1 step", "checkpoint_every": "1 step"}
    trainer(tmp_path / run, callbacks=[At(interrupt_at, interrupt)], **settings).fit(model, datamodule=data)
    return model


def open_adapter(name, folder):
    return peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(name), folder)


def score(net):
    return plain_loss(net.eval(), byte_tokenizer(), PAIRS).item()


@pytest.mark.slow
@pytest.mark.parametrize("parallel", [dt.DDP, dt.FSDP])
def test_a_resumed_run_on_two_ranks_saves_the_adapter_of_one_process(llama, tmp_path, two_ranks, parallel):
    def fit_in_two_launches():
        with pytest.raises(InterruptedError):
            fit_lora(llama, tmp_path, "pair", interrupt_at=4, parallel=parallel())
        fit_lora(llama, tmp_path, "pair", parallel=parallel())

    alone = fit_lora(llama, tmp_path, "alone")
    two_ranks.run(fit_in_two_launches, timeout_s=240)
    assert rows(tmp_path / "pair") == [pytest.approx(row, abs=1e-4) for row in rows(tmp_path / "alone")]
    adapter = open_adapter(llama, tmp_path / "pair/pretrained")
    torch.testing.assert_close(adapter.state_dict(), alone.net.state_dict(), rtol=0, atol=1e-4)
    main(["export", str(tmp_path / "pair"), "--merge"])
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "pair/merged")
    assert score(merged) == pytest.approx(score(alone.net), abs=1e-4)


def test_export_writes_the_adapter_or_the_merged_model_of_any_checkpoint(tmp_path, capsys):
    name = save_llama(tmp_path / "base")
    model = fit_lora(name, tmp_path, "run", keep_checkpoints=9)
    assert all("lora_" in weight for weight in checkpoint(tmp_path / "run")["model"])
    earlier = tmp_path / "run/checkpoints/step-00000002.pt"
    last = score(model.net)
    model.load_state_dict(dt.load_weights(earlier, base=model))
    assert score(model.net) > last + 0.01

    main(["export", str(tmp_path / "run")])
    assert score(open_adapter(name, tmp_path / "run/adapter")) == pytest.approx(last)
    for _ in range(2):
        main(["export", str(earlier), "-o", str(tmp_path / "out/early")])
    assert score(open_adapter(name, tmp_path / "out/early")) == pytest.approx(score(model.net))
    main(["export", str(earlier), "--merge", "-o", str(tmp_path / "merged")])
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert score(merged) == pytest.approx(score(model.net), abs=1e-5)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template

    (tmp_path / "merged/notes.txt").write_text("mine")
    save_llama(tmp_path / "base", seed=1)
    for output, message in (("merged", "files that an export did not write"), ("other", "has other values")):
        assert main(["export", str(earlier), "--merge", "-o", str(tmp_path / output)]) == 2
        assert message in capsys.readouterr().err
    with pytest.raises(ValueError, match="has other values"):
        fit_lora(name, tmp_path, "branch", resume=earlier)


@pytest.mark.parametrize(("target", "dtype"), [("lm_head", "fp32"), ("embed_tokens", "fp32"), ("v_proj", "bf16")])
def test_a_merge_keeps_an_adapter_of_a_tied_layer_or_of_a_bf16_base(llama, tmp_path, target, dtype):
    model = CausalLM(llama, lr=1e-2, lora_rank=2, lora_targets=[target], base_dtype=dtype)
    trainer(tmp_path / "run", max_epochs=2).fit(model, datamodule=chat_data(llama, tmp_path))
    main(["export", str(tmp_path / "run"), "--merge"])
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/merged")
    assert score(merged) == pytest.approx(score(model.net.float()), abs=1e-5)


def test_a_decoder_that_does_not_shift_its_labels_still_predicts_the_next_token(llama, tmp_path):
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
    transformers.BartForCausalLM(transformers.BartConfig(vocab_size=258, **sizes)).save_pretrained(tmp_path / "bart")
    model, ids = CausalLM(str(tmp_path / "bart"), tokenizer=llama).eval(), torch.arange(3, 9)[None]
    expected = torch.nn.functional.cross_entropy(model(input_ids=ids).logits[0, :-1], ids[0, 1:])
    torch.testing.assert_close(model.training_step({"input_ids": ids, "labels": ids}), expected)


@pytest.mark.slow
def test_a_head_that_fsdp_shards_by_itself_is_called_equally_often(llama, tmp_path, two_ranks):
    def fit(run, **settings):
        before, head_loss._MIN_CHUNK_TOKENS = head_loss._MIN_CHUNK_TOKENS, 1
        try:
            model = CausalLM(llama, config={"tie_word_embeddings": False})
            torch.nn.init.eye_(model.net.lm_head.weight)
            run = trainer(tmp_path / run, max_steps=2, global_batch_size=4, **settings)
            run.fit(model, datamodule=chat_data(llama, tmp_path))
        finally:
            head_loss._MIN_CHUNK_TOKENS = before
        return run.metrics["train_loss"]

    expected = pytest.approx(fit("alone"), abs=1e-5)
    assert two_ranks.run(lambda: fit("pair", parallel=dt.FSDP(wrap=["Linear"])), timeout_s=240) == [expected] * 2


def test_a_base_in_bf16_trains_adapters_in_float32(llama, tmp_path):
    model = fit_lora(llama, tmp_path, "half", base_dtype="bf16")
    assert {(p.requires_grad, p.dtype) for p in model.parameters()} == {(False, torch.bfloat16), (True, torch.float32)}
    fit_lora(llama, tmp_path, "full")
    losses, expected = (column(tmp_path / run, "val", "val_loss") for run in ("half", "full"))
    assert losses == pytest.approx(expected, abs=0.05) and losses != expected
    main(["export", str(tmp_path / "half"), "--merge"])
    assert json.loads((tmp_path / "half/merged/config.json").read_text())["dtype"] == "float32"


@pytest.mark.parametrize("options", [{"base_dtype": "bf16"}, {"lora_alpha": 16}])
def test_options_of_lora_are_refused_without_it(llama, options):
    with pytest.raises(ValueError, match=r"needs? lora_rank"):
        CausalLM(llama, **options)


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_the_saved_model_has_the_averages_that_scored_best(llama, tmp_path, lora_rank):
    data = chat_data(llama, tmp_path, val=str(tmp_path / "chat.jsonl"))
    first = dt.KeepBest("val_loss", mode="max")
    run = trainer(tmp_path / "run", max_epochs=2, callbacks=[dt.EMA(0.5), first])
    run.fit(CausalLM(llama, lr=1e-2, lora_rank=lora_rank), datamodule=data)
    assert first.best_score > run.metrics["val_loss"] + 1e-3
    if lora_rank:
        main(["export", str(tmp_path / "run")])
        nets = [open_adapter(llama, tmp_path / "run" / name) for name in ("pretrained", "adapter")]
    else:
        nets = [transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/pretrained")]
    assert [score(net) for net in nets] == pytest.approx([first.best_score] * len(nets), abs=1e-4)
