"""Samples at validation, `dtrainer generate` and `predict_with_generate`, against transformers' own `generate`."""

import io
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from tiny_transformers import CHAT_ML, END, SIZES, byte_tokenizer, sentences, write_jsonl
from toys import rows, trainer
from tuned_chats import EXPERTS, PAIRS, chats, load, save_model, tune

import dtrainer as dt
from dtrainer.errors import UsageError
from dtrainer.launch import main
from dtrainer.recipes.causal_lm import CausalLM, TextData
from dtrainer.recipes.transformers_model import TransformersModel

TOKENIZER = byte_tokenizer()


def continuation(net, text, tokens):
    ids = torch.tensor([TOKENIZER.encode(text)])
    output = net.eval().generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, eos_token_id=256)
    return TOKENIZER.decode(output[0, ids.shape[1] :]).removesuffix(END)


def prompt_of(*texts):
    messages = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    return TOKENIZER.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def sample(run, number):
    return max((run / f"media/val-sample-{number}").iterdir()).read_bytes().decode()


@pytest.mark.parametrize("parallel", [dt.DDP, dt.FSDP])
@pytest.mark.parametrize("given", [3, ["Hello", "A longer prompt"]], ids=["from val", "given"])
def test_each_validation_logs_samples_and_changes_no_row(llama, tmp_path, two_ranks, parallel, given):
    def run():
        for name, samples in (("run", given), ("without", 0)):
            settings = {"parallel": parallel(), "max_epochs": 2}
            tune(
                tmp_path,
                llama,
                name,
                settings=settings,
                samples=samples,
                sample_tokens=6,
                lora_rank=2,
                lora_dropout=0.5,
            )

    chats(tmp_path, llama)
    two_ranks.run(run)
    net = load(tmp_path / "run/pretrained")
    for number, text in enumerate([prompt for prompt, _ in PAIRS[:3]] if given == 3 else given, 1):
        assert sample(tmp_path / "run", number) == f"{prompt_of(text)}«{continuation(net, prompt_of(text), 6)}»"
    assert len(list((tmp_path / "run/media").glob("*/*.txt"))) == 2 * number
    assert rows(tmp_path / "run") == rows(tmp_path / "without") and not (tmp_path / "without/media").exists()


def test_a_prompt_that_is_too_long_ends_no_run(llama, tmp_path):
    with pytest.warns(UserWarning, match="No samples are logged.*takes 256"):
        assert tune(tmp_path, llama, samples=["a" * 300]) > 0


def test_a_model_that_balances_its_experts_has_samples(tmp_path):
    name = save_model(tmp_path / "base", "qwen3_moe", **EXPERTS)
    tune(tmp_path, name, config={"output_router_logits": True}, sample_tokens=4)
    assert sample(tmp_path / "run", 1).endswith("»")


def test_generate_follows_the_options_of_transformers(tmp_path):
    def new_ids(**options):
        return [row[row >= 0].tolist() for row in model.generate(["Hi", "Hello"], **options).batch["labels"]]

    model = CausalLM(save_model(tmp_path))
    whole = new_ids(max_new_tokens=40, eos_token_id=None)
    assert list(map(len, whole)) == [40, 40]
    for options in (
        {"max_length": len(TOKENIZER.encode(prompt_of("Hello"))) + 3},
        {"generation_config": transformers.GenerationConfig(max_new_tokens=3)},
        {"max_new_tokens": 3, "return_dict_in_generate": True},
    ):
        assert new_ids(**options) == [ids[:3] for ids in whole]

    # The first answer ends early, and the padding after it is no part of it.
    stop = next(token for token in whole[0] if TOKENIZER.decode(token).isascii() and token not in whole[1])
    expected = [whole[0][: whole[0].index(stop) + 1], whole[1]]
    assert new_ids(max_new_tokens=40, stop_strings=TOKENIZER.decode(stop)) == expected
    assert new_ids(generation_config=transformers.GenerationConfig(max_new_tokens=40, eos_token_id=stop)) == expected


def generate(capsys, *arguments):
    capsys.readouterr()
    assert main(["generate", *map(str, arguments), "--max-new-tokens=8"]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}], ids=["all", "lora"])
def test_generate_answers_from_the_best_weights_and_remembers_a_chat(llama, tmp_path, capsys, monkeypatch, options):
    worst = dt.KeepBest("sys/duration_s", mode="max")
    worst.get_checkpoint_ranking = lambda: ([2], 1)
    settings = {"max_epochs": 4, "callbacks": [worst], "checkpoint_every": "1 step"}
    tune(tmp_path, llama, settings=settings, samples=0, **options)
    net = load(tmp_path / "run/pretrained")
    first = continuation(net, prompt_of("Hi"), 8)
    for source in ("run", "run/pretrained", "run/checkpoints/best.pt"):
        assert generate(capsys, tmp_path / source, "--prompt", "Hi") == first + "\n"
    assert generate(capsys, tmp_path / "run", "--prompt", "Hi", "--checkpoint=last") != first + "\n"
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n\nMore\n"))
    assert generate(capsys, tmp_path / "run") == f"{first}\n{continuation(net, prompt_of('Hi', first, 'More'), 8)}\n"


def test_generate_prompts_as_the_run_was_trained(tmp_path, capsys):
    name = save_model(tmp_path / "base", tokenizer=byte_tokenizer("{{ opening }}" + CHAT_ML))
    data = chats(tmp_path, name, chat_template_kwargs={"opening": "Once"})
    trainer(tmp_path / "chat", max_steps=1).fit(CausalLM(name, samples=0), datamodule=data)
    expected = continuation(load(tmp_path / "chat/pretrained"), "Once" + prompt_of("Hi"), 8)
    assert generate(capsys, tmp_path / "chat", "--prompt", "Hi") == expected + "\n"

    text = write_jsonl(tmp_path / "text.jsonl", [{"text": "The rain in Spain stays mainly in the plain."}])
    trainer(tmp_path / "text", max_steps=1).fit(CausalLM(name, sample_tokens=8), datamodule=TextData(name, text, text))
    expected = continuation(load(tmp_path / "text/pretrained"), "The rain in Spai", 8)
    assert sample(tmp_path / "text", 1) == f"The rain in Spai«{expected}»"
    assert generate(capsys, tmp_path / "text", "--prompt", "The rain in Spai") == expected + "\n"
    assert main(["generate", str(tmp_path / "text"), "--system", "Be brief."]) == 2
    assert "continues plain text" in capsys.readouterr().err


def test_generate_shows_the_model_its_tools(tmp_path, capsys):
    name = save_model(tmp_path / "base", tokenizer=byte_tokenizer("{{ tools | tojson if tools }}" + CHAT_ML))
    tools = '[{"type": "function", "function": {"name": "weather"}}]'
    (tmp_path / "tools.json").write_text(tools, "utf-8-sig")
    expected = continuation(load(name), tools + prompt_of("Hi"), 8)
    assert expected != continuation(load(name), prompt_of("Hi"), 8)
    assert generate(capsys, name, "--prompt", "Hi", f"--tools={tmp_path}/tools.json") == expected + "\n"
    assert main(["generate", name, "--tools", "missing.json"]) == 2


@pytest.mark.parametrize("name", ["run", "run/pretrained"])
def test_an_unfinished_run_is_no_model_to_start_from(tmp_path, name):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/launches.jsonl").touch()
    with pytest.raises(ValueError, match=r"is not a saved model.*dtrainer export"):
        CausalLM(str(tmp_path / name))


def translator():
    torch.manual_seed(0)
    sizes = {"vocab_size": 258, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    tokens = {"decoder_start_token_id": 256, "pad_token_id": 256, "eos_token_id": 256}
    net = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, **tokens, initializer_factor=5.0))
    return net, [{**TOKENIZER(text), "labels": TOKENIZER.encode(text[::2])} for text in sentences(7)]


def chatter():
    torch.manual_seed(0)
    net = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, initializer_range=0.2, eos_token_id=256))
    prompts = [TOKENIZER.encode(text) for text in sentences(7)]
    return net, [{"input_ids": [*ids, 7, 8], "labels": [*[-100] * len(ids), 7, 8]} for ids in prompts]


@pytest.mark.parametrize("parallel", [dt.DDP, dt.FSDP])
@pytest.mark.parametrize("build", [translator, chatter])
def test_compute_metrics_gets_each_samples_generated_ids_once(tmp_path, pools, build, parallel):
    def run():
        seen = []
        net, samples = build()
        model = TransformersModel(
            net,
            TOKENIZER,
            lr=0.0,
            compute_metrics=lambda prediction: seen.append(prediction.predictions) or {"count": len(prediction[1])},
            predict_with_generate=True,
            generation_options={"max_new_tokens": 9, "eos_token_id": stop_ids},
        )
        loader = model.dataloader(samples, 2, transformers.DataCollatorForSeq2Seq(TOKENIZER))
        run = trainer(tmp_path / "run", max_steps=1, parallel=parallel())
        run.fit(model, loader, loader)
        return run.metrics["val_count"], run.test(model, loader)["test_count"], [each.tolist() for each in seen[-2:]]

    stop_ids = [256, *range(0, 256, 5)]
    net, samples = build()
    expected = []
    for each in samples:
        ids = torch.tensor([each["input_ids"][: -2 if build is chatter else None]])
        output = net.eval().generate(ids, max_new_tokens=9, eos_token_id=stop_ids)[0]
        expected.append(output[ids.shape[1] if build is chatter else 0 :])
    assert len(set(map(len, expected))) > 1
    expected = torch.nn.utils.rnn.pad_sequence(expected, batch_first=True, padding_value=256).tolist()
    assert pools[3].run(run) == [(7, 7, [expected, expected])] * 3


def test_predict_returns_ids_and_no_default_cuts_them_short(tmp_path):
    net, samples = chatter()
    model = TransformersModel(net, predict_with_generate=True)
    net.generation_config.eos_token_id = None
    prompt = {"input_ids": samples[0]["input_ids"]}
    (ids,) = trainer(tmp_path).predict(model, model.dataloader([prompt]))
    assert ids.shape == (1, 255 - len(prompt["input_ids"]))
    with pytest.raises(UsageError, match="needs a prompt"):
        trainer(tmp_path).predict(model, model.dataloader([{**prompt, "labels": prompt["input_ids"]}]))
    with pytest.raises(UsageError, match="cannot generate"):
        TransformersModel(transformers.BertModel(transformers.BertConfig(**SIZES)), predict_with_generate=True)


def test_the_manuals_translation_script(tmp_path, monkeypatch, offline_datasets, capsys):
    translator()[0].save_pretrained(tmp_path / "t5")
    TOKENIZER.save_pretrained(tmp_path / "t5")
    for split in ("train", "val"):
        write_jsonl(tmp_path / f"{split}.jsonl", [{"en": text, "de": text[::-1]} for text in sentences(3)])
    page = (Path(__file__).parents[2] / "docs/hugging-face.md").read_text("utf-8")
    script = re.findall(r"```py\n(.*?)```", page, re.DOTALL)[1].replace("google-t5/t5-small", "t5")
    monkeypatch.chdir(tmp_path)
    exec(script.replace('"num_beams": 2', '"num_beams": 2, "max_length": 9'), {})
    assert np.isfinite(rows(tmp_path / "runs/translate", "val")[0]["val_bleu"])
    assert main(["generate", "runs/translate", "--prompt=a"]) == 2
    assert "has a T5ForConditionalGeneration; expected a causal language model" in capsys.readouterr().err
