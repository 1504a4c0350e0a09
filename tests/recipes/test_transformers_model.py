"""`TransformersModel` against the Hugging Face Trainer."""

import copy
from pathlib import Path

import peft
import pytest
import torch
import transformers
from tiny_transformers import SIZES, byte_tokenizer, sentences, write_jsonl
from toys import column, rows, trainer

import dtrainer as dt
from dtrainer.recipes.transformers_model import TransformersModel

TOKENIZER = byte_tokenizer()
BERT = {**SIZES, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "pad_token_id": 256}
T5 = {"vocab_size": 258, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
TASKS = {
    "classes": (
        lambda: transformers.BertForSequenceClassification(transformers.BertConfig(**BERT)),
        lambda ids: {"label": len(ids) % 2},
        None,
    ),
    "tags": (
        lambda: transformers.BertForTokenClassification(transformers.BertConfig(**BERT)),
        lambda ids: {"labels": [token % 2 for token in ids]},
        transformers.DataCollatorForTokenClassification(TOKENIZER),
    ),
    "spans": (
        lambda: transformers.BertForQuestionAnswering(transformers.BertConfig(**BERT)),
        lambda ids: {"start_positions": 0, "end_positions": len(ids) - 1},
        None,
    ),
    "next token": (
        lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)),
        lambda ids: {"labels": ids},
        transformers.DataCollatorForSeq2Seq(TOKENIZER),
    ),
    "translation": (
        lambda: transformers.T5ForConditionalGeneration(
            transformers.T5Config(**T5, decoder_start_token_id=0, pad_token_id=256)
        ),
        lambda ids: {"labels": ids[::2]},
        transformers.DataCollatorForSeq2Seq(TOKENIZER),
    ),
}


def make(task):
    build, labels_for, collate = TASKS[task]
    torch.manual_seed(0)
    encoded = [(text, TOKENIZER(text)) for text in sentences(22)]
    return build(), [{"text": text, **each, **labels_for(each["input_ids"])} for text, each in encoded], collate


def summarize(prediction):
    """Numbers that depend on the order, the padding and the shapes of everything that it gets."""
    parts = (each if isinstance(each, tuple) else (each,) for each in (prediction.predictions, prediction.label_ids))
    arrays = [array.astype(float).ravel() for part in parts for array in part]
    return {f"sum{n}": float(array @ (torch.arange(len(array)).numpy() % 7)) for n, array in enumerate(arrays)}


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


@pytest.mark.parametrize("task", TASKS)
def test_losses_and_metrics_are_those_of_the_hugging_face_trainer(tmp_path, task):
    net, samples, collate = make(task)
    schedule, accumulation = ("cosine", 2) if task == "next token" else ("linear", 1)
    arguments = transformers.TrainingArguments(
        tmp_path / "theirs",
        num_train_epochs=2,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        gradient_accumulation_steps=accumulation,
        learning_rate=3e-3,
        warmup_steps=0.2,
        weight_decay=0.1,
        lr_scheduler_type=schedule,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        disable_tqdm=True,
    )
    theirs = InOrder(copy.deepcopy(net), arguments, collate, samples, samples, TOKENIZER, compute_metrics=summarize)
    theirs.train()
    expected = [entry["loss"] for entry in theirs.state.log_history if "loss" in entry]

    options = {"lr": 3e-3, "warmup_steps": 0.2, "weight_decay": 0.1, "schedule": schedule}
    model = TransformersModel(net, TOKENIZER, compute_metrics=summarize, **options)
    loader = model.dataloader(samples, 4, collate)
    settings = {"gradient_clip_norm": 1.0, "log_every": "1 step", "accumulate_grad_batches": accumulation}
    ours = trainer(tmp_path / "ours", max_epochs=2, **settings)
    ours.fit(model, loader, loader)
    assert column(tmp_path / "ours", "train", "train_loss") == pytest.approx(expected, abs=1e-5)
    sums = {name.replace("eval", "val"): value for name, value in theirs.evaluate().items() if "sum" in name}
    assert {name: ours.metrics[name] for name in sums} == pytest.approx(sums, rel=1e-4) and len(sums) >= 2
    assert ours.test(model, loader)["test_sum0"] == ours.metrics["val_sum0"]


def fit(folder, with_lora=False, **settings):
    net, samples, _ = make("classes")
    if with_lora:
        net = peft.get_peft_model(net, peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query"]))
    scores = iter([{"score": 1}, {"score": 3}, {"score": 2}])
    model = TransformersModel(
        net.double(), TOKENIZER, lr=1e-2, compute_metrics=lambda each: next(scores) | summarize(each)
    )
    model.save_frozen_weights = not with_lora
    settings |= {"max_epochs": 3, "global_batch_size": 8, "num_sanity_val_steps": 0}
    run = trainer(folder, callbacks=[dt.KeepBest("val_score", mode="max")], **settings)
    run.fit(model, model.dataloader(samples, 4, shuffle=True), model.dataloader(samples, 4))


def assert_second_epoch_was_saved(folder, with_lora):
    net, samples, _ = make("classes")
    if with_lora:
        net = peft.PeftModel.from_pretrained(net.double(), folder / "pretrained")
    else:
        net = type(net).from_pretrained(folder / "pretrained")
    model = TransformersModel(net, transformers.AutoTokenizer.from_pretrained(folder / "pretrained"))
    loss = trainer(folder / "check").validate(model, model.dataloader(samples, 4))["val_loss"]
    assert [loss == pytest.approx(each, abs=1e-7) for each in column(folder, "val", "val_loss")] == [False, True, False]


@pytest.mark.parametrize("with_lora", [False, True])
@pytest.mark.parametrize("settings", [{}, {"load_best_model_at_end": True}])
def test_the_best_weights_are_saved(tmp_path, with_lora, settings):
    fit(tmp_path, with_lora, **settings)
    assert_second_epoch_was_saved(tmp_path, with_lora)


@pytest.mark.slow
@pytest.mark.parametrize(("parallel", "with_lora"), [(dt.DDP, False), (dt.FSDP, False), (dt.FSDP, True)])
def test_two_ranks_give_the_same_rows_and_save_the_best_weights(tmp_path, two_ranks, parallel, with_lora):
    fit(tmp_path / "alone", with_lora)
    two_ranks.run(lambda: fit(tmp_path / "pair", with_lora, parallel=parallel()), timeout_s=240)
    assert rows(tmp_path / "pair") == [pytest.approx(row) for row in rows(tmp_path / "alone")]
    assert_second_epoch_was_saved(tmp_path / "pair", with_lora)


def test_the_best_prompt_is_saved(tmp_path):
    net = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    net = peft.get_peft_model(net, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    model = TransformersModel(net, lr=0.1, schedule="constant")
    data = model.dataloader([dict.fromkeys(("input_ids", "labels"), (1, 2, 3 + n)) for n in range(8)], 4)
    trainer(tmp_path, max_epochs=3, callbacks=[dt.KeepBest("val_loss", mode="max")]).fit(model, data, data)
    name = "net.prompt_encoder.default.embedding.weight"
    best, last = (dt.load_weights(tmp_path / f"checkpoints/{each}.pt")[name] for each in ("best", "last"))
    assert peft.load_peft_weights(str(tmp_path / "pretrained"))["prompt_embeddings"].equal(best)
    assert model.state_dict()[name].equal(last) and not best.equal(last)


def test_the_manuals_script_has_twelve_lines_and_runs(tmp_path, monkeypatch, offline_datasets):
    page = (Path(__file__).parents[2] / "docs/hugging-face.md").read_text("utf-8")
    script = page.split("```py\n")[1].split("```")[0]
    assert len(list(filter(None, script.splitlines()))) <= 12
    monkeypatch.chdir(tmp_path)
    for part in (make("classes")[0], TOKENIZER):
        part.save_pretrained("distilbert/distilbert-base-uncased")  # A folder of that name comes before the Hub.
    for name in ("train", "val"):
        write_jsonl(Path(f"{name}.jsonl"), [{"text": text, "label": len(text) % 2} for text in sentences(20)])
    exec(script, {})
    assert len(column("runs/text", "val", "val_acc")) == 3
    assert transformers.pipeline("text-classification", "runs/text/pretrained", device="cpu")("rain")[0]["score"] >= 0.5


def test_common_mistakes_are_named(tmp_path):
    net, samples, _ = make("classes")
    model = TransformersModel(net, TOKENIZER)
    with pytest.raises(ValueError, match=r"takes none of the columns \['text', 'label'\]"):
        trainer(tmp_path).validate(model, model.dataloader([{"text": "a", "label": 1}]))
    with pytest.raises(
        ValueError, match=r"returned no loss for a batch with input_ids, attention_mask. It needs labels"
    ):
        trainer(tmp_path).validate(model, model.dataloader([{"input_ids": samples[0]["input_ids"], "class": 1}]))
    with pytest.raises(TypeError, match="net is a Linear"):
        TransformersModel(torch.nn.Linear(1, 1))


def smoothed_loss(logits, labels, **_):
    return torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], label_smoothing=0.01)


@pytest.mark.parametrize("change", [None, "own loss", "unshifted labels"])
def test_a_language_model_trains_on_flat_batches_only_if_that_keeps_its_loss(tmp_path, change):
    net, samples, collate = make("next token")
    if change == "own loss":
        net.loss_function = smoothed_loss
    elif change:
        sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
        net = transformers.BartForCausalLM(transformers.BartConfig(vocab_size=258, dropout=0.0, init_std=1.0, **sizes))
    model = TransformersModel(net, TOKENIZER)
    loader = model.dataloader(samples, 4, collate)
    batch = next(iter(loader))
    expected, rows_seen = net(**batch).loss.item(), []
    net.get_input_embeddings().register_forward_hook(lambda _, inputs, __: rows_seen.append(len(inputs[0])))
    run = trainer(tmp_path / "run", max_steps=1)
    run.fit(model, loader)
    assert run.metrics["train_loss"] == pytest.approx(expected, rel=1e-5)
    assert rows_seen[-1] == (4 if change else 1)
    assert run.metrics["sys/tokens_per_sample"] == batch["attention_mask"].sum() / 4
    assert "token_accuracy" in run.metrics
