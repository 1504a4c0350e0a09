"""To compare on a real model: DTRAINER_TEST_LM=distilbert/distilgpt2 pytest -s -k hugging_face_trainer"""

import json
import math
import os
import random

import pytest
import tokenizers
import torch
import transformers
from torch.utils.data import DataLoader
from toys import At, interrupt

import dtrainer as dt
from dtrainer.recipes.causal_lm import CausalLM, TextData
from dtrainer.recipes.hf.text_data import pad

NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
END = "<|endoftext|>"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """The folder of a GPT-2 with tied weights and dropout, whose tokens are bytes."""
    folder = tmp_path_factory.mktemp("tiny")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate([*alphabet, END])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[], model_max_length=64).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": 257, "n_positions": 64, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=256, eos_token_id=256)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return str(folder)


def write_corpus(folder, documents):
    draw, words = random.Random(0), ["the", "rain", "falls", "on", "a", "quiet", "town", "and", "stops"]
    texts = [" ".join(draw.choices(words, k=draw.randint(1, 12))) for _ in range(documents)]
    (folder / "corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(folder / "corpus.jsonl")


def trainer_in(folder, **options):
    return dt.Trainer(folder, device="cpu", progress=False, **options)


def rows(folder):
    found = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [{name: value for name, value in row.items() if name != "time" and name[:4] != "sys/"} for row in found]


def test_losses_match_the_hugging_face_trainer(tmp_path, tiny):
    name = os.environ.get("DTRAINER_TEST_LM", tiny)
    lr = 1e-2 if name == tiny else 5e-5
    data = TextData(name, write_corpus(tmp_path, 80), val_share=0, max_length=32)
    data.setup()
    loader = DataLoader(data.train_set, batch_size=2, collate_fn=pad)
    model = CausalLM(name, lr, warmup_steps=3, weight_decay=0.1, config=NO_DROPOUT)
    assert len({model.batch_weight(batch) for batch in loader}) > 10
    trainer_in(
        tmp_path / "ours", max_steps=20, accumulate_grad_batches=2, gradient_clip_norm=1.0, log_every="1 step"
    ).fit(model, loader)
    del model

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    data.tokenizer.pad_token = data.tokenizer.eos_token
    theirs = InOrder(
        transformers.AutoModelForCausalLM.from_pretrained(name, **NO_DROPOUT),
        transformers.TrainingArguments(
            tmp_path / "theirs",
            max_steps=20,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            max_grad_norm=1.0,
            learning_rate=lr,
            warmup_steps=3,
            weight_decay=0.1,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            use_cpu=True,
            disable_tqdm=True,
        ),
        transformers.DataCollatorForSeq2Seq(data.tokenizer),
        # The first label is never predicted, but for GPT-2 that Trainer would count it in the mean's divisor.
        [{"input_ids": ids.tolist(), "labels": [-100, *ids[1:].tolist()]} for ids in data.train_set],
    )
    theirs.train()

    expected = [entry["loss"] for entry in theirs.state.log_history if "loss" in entry]
    losses = [row["train_loss"] for row in rows(tmp_path / "ours")]
    largest = max(abs(ours - other) for ours, other in zip(losses, expected, strict=True))
    print(f"losses from {losses[0]:.4f} to {losses[-1]:.4f}; the largest difference is {largest:.2g}")
    assert len(losses) == 20 and losses[-1] < losses[0] - 0.5
    assert largest < 1e-4


def fit(folder, name, corpus, interrupt_at=None, **settings):
    model = CausalLM(name, lr=1e-2, warmup_steps=2).double()
    trainer = trainer_in(
        folder,
        max_epochs=2,
        global_batch_size=8,
        log_every="3 steps",
        checkpoint_every="1 step",
        callbacks=[At(interrupt_at, interrupt)],
        **settings,
    )
    trainer.fit(model, datamodule=TextData(name, corpus, val_share=0.2, max_length=24, batch_size=4))
    return model.net.state_dict()


def fit_in_two_launches(folder, name, corpus):
    with pytest.raises(InterruptedError):
        fit(folder, name, corpus, interrupt_at=3)
    assert not (folder / "pretrained").exists()
    return fit(folder, name, corpus)


@pytest.mark.slow
def test_two_ranks_and_a_resume_give_the_same_numbers(tmp_path, tiny, two_ranks):
    inputs = tiny, write_corpus(tmp_path, 21)
    alone = fit(tmp_path / "alone", *inputs)
    torch.testing.assert_close(fit_in_two_launches(tmp_path / "alone-resumed", *inputs), alone, rtol=0, atol=0)
    assert rows(tmp_path / "alone-resumed") == rows(tmp_path / "alone")

    pair = two_ranks.run(fit, tmp_path / "pair", *inputs, timeout_s=240)[1]
    torch.testing.assert_close(pair, alone, rtol=0, atol=1e-6)
    assert rows(tmp_path / "pair") == [pytest.approx(row) for row in rows(tmp_path / "alone")]
    resumed = two_ranks.run(fit_in_two_launches, tmp_path / "pair-resumed", *inputs)[1]
    torch.testing.assert_close(resumed, pair, rtol=0, atol=0)
    assert rows(tmp_path / "pair-resumed") == rows(tmp_path / "pair")

    exported = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "pair-resumed/pretrained", dtype=torch.float64
    )
    torch.testing.assert_close(exported.state_dict(), pair, rtol=0, atol=0)
    assert exported.lm_head.weight is exported.transformer.wte.weight
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "pair-resumed/pretrained").eos_token_id == 256


@pytest.mark.slow
def test_a_sharded_run_exports_the_model_of_one_process(tmp_path, tiny, two_ranks):
    inputs = tiny, write_corpus(tmp_path, 21)
    two_ranks.run(lambda: len(fit(tmp_path / "sharded", *inputs, parallel=dt.FSDP(activation_checkpointing=True))))
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "sharded/pretrained", dtype=torch.float64)
    torch.testing.assert_close(exported.state_dict(), fit(tmp_path / "alone", *inputs), rtol=0, atol=1e-6)
    assert exported.lm_head.weight is exported.transformer.wte.weight
    assert rows(tmp_path / "sharded") == [pytest.approx(row) for row in rows(tmp_path / "alone")]
    names, expected = (
        {path.name for path in (tmp_path / run / "pretrained").iterdir()} for run in ("sharded", "alone")
    )
    assert names == expected | {"model.safetensors.index.json"}


@pytest.mark.slow
def test_a_sharded_model_is_saved_only_from_a_checkpoint_that_is_named(tmp_path, tiny, pools):
    def save():
        data = TextData(tiny, write_corpus(tmp_path, 21), max_length=24)
        trainer_in(tmp_path, parallel=dt.FSDP()).validate(model := CausalLM(tiny), datamodule=data)
        with pytest.raises(ValueError, match="must come from a checkpoint"):
            model.save_pretrained(tmp_path / "saved")

    pools[1].run(save)


def test_perplexity_is_that_of_all_tokens(tmp_path, tiny):
    corpus = write_corpus(tmp_path, 7)
    model, data = CausalLM(tiny), TextData(tiny, corpus, val=corpus, max_length=32, batch_size=3)
    with torch.no_grad():
        model.net.lm_head.weight *= 30
    metrics = trainer_in(tmp_path / "run").validate(model, datamodule=data)

    model.eval()
    losses = [
        torch.nn.functional.cross_entropy(model.net(ids[None].long()).logits[0, :-1], ids[1:].long(), reduction="none")
        for ids in data.val_set
    ]
    assert metrics["val_perplexity"] == pytest.approx(math.exp(torch.cat(losses).mean().item()), rel=1e-5)


def test_each_token_of_a_text_is_predicted_once_and_special_tokens_stay_text(tmp_path, tiny):
    text = f"Grüße {END}\r\n\r\n  and more\n"
    (tmp_path / "BOOK.TXT").write_bytes(text.encode("utf-8-sig"))
    data = TextData(tiny, str(tmp_path / "BOOK.TXT"), val_share=0, max_length=8)
    data.setup()
    tokens = torch.cat([data.train_set[0][:1], *(ids[1:] for ids in data.train_set)]).tolist()
    assert data.tokenizer.decode(tokens) == text.replace("\r", "") + END
    assert tokens.count(data.tokenizer.eos_token_id) == 1
    assert max(map(len, data.train_set)) == 8 and data.val_dataloader() is None


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "Line 3 of .*a.jsonl, which begins .* is not JSON"),
        ("a.jsonl", b'{"body": "a"}', r"Line 1 .* has the keys \['body'\]; expected 'text'"),
        ("a.jsonl", b'{"text": null}', "contains no text"),
        ("a.jsonl", b'{"text": 5}', "has 5 under 'text'; expected a string"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "unpaired surrogate"),
        ("a.json", b'[["a"]]', "is a list; expected an object"),
        ("a.txt", "é".encode("utf-16"), "is not UTF-8"),
        ("a.txt", b" \n", "contains no text"),
        ("a.txt", b"short", "leaves none to train on"),
        ("a.txt", None, "Cannot read .*a.txt: No such file"),
        ("a.xlsx", b"text\na", "unknown extension; expected one of .txt"),
    ],
)
def test_a_bad_file_is_named(tmp_path, tiny, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        TextData(tiny, str(tmp_path / name), max_length=32).setup()


def test_sequences_longer_than_the_model_takes_are_refused(tiny):
    with pytest.raises(ValueError, match="max_length is 512; expected from 2 to 64"):
        TextData(tiny, "a.txt", max_length=512)


def test_saving_deletes_only_a_folder_that_is_as_the_recipe_wrote_it(tmp_path, tiny):
    run, data = tmp_path / "run", TextData(tiny, write_corpus(tmp_path, 4), val_share=0, max_length=32)

    def fit_to(step):
        trainer_in(run, max_steps=step).fit(CausalLM(tiny), datamodule=data)

    for name in ("pretrained", "pretrained.partial"):
        (run / name).mkdir(parents=True)
        (run / name / "config.json").write_text("mine")
    with pytest.warns(UserWarning, match=r"renamed to pretrained\.old-1"):
        fit_to(1)
    fit_to(2)
    assert not (run / "pretrained.old-2").exists()
    (run / "pretrained/config.json").write_text("edited")
    with pytest.warns(UserWarning, match=r"renamed to pretrained\.old-2"):
        fit_to(3)

    kept = {path.parent.name: path.read_text() for path in run.glob("pretrained.*/config.json")}
    assert kept == {"pretrained.partial": "mine", "pretrained.old-1": "mine", "pretrained.old-2": "edited"}
    assert transformers.AutoModelForCausalLM.from_pretrained(run / "pretrained").config.n_embd == 16


def test_a_url_is_refused(tiny):
    with pytest.raises(ValueError, match="is a URL"):
        TextData(tiny, "s3://bucket/a.jsonl", max_length=32).setup()
