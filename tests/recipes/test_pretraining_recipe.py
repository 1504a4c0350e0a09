"""Whole pre-training runs."""

import json
import shutil

import pytest
import torch
import transformers
from tiny_transformers import END, SIZES, sentences, write_jsonl
from torch.utils.flop_counter import FlopCounterMode
from toys import At, column, interrupt, rows, trainer

import dtrainer as dt
from dtrainer.recipes.hf import flops
from dtrainer.recipes.pretraining import Corpus, LanguageModel

DOCUMENTS = [*sentences(150), f"a literal {END}"]


def corpus(llama, tmp_path, **options):
    sources = {"web": tmp_path / "web.jsonl", "book": tmp_path / "book.txt"}
    if not sources["web"].exists():
        write_jsonl(sources["web"], [{"text": text} for text in DOCUMENTS])
        sources["book"].write_text("0123456789\n" * 100)
    defaults = {"sources": {name: str(path) for name, path in sources.items()}, "weights": {"web": 2, "book": 1}}
    defaults |= {"tokens": 10 * 6 * 16, "sequence_length": 16, "batch_size": 1, "cache_dir": tmp_path / "cache"}
    return Corpus(llama, **defaults | options)


def fit(llama, tmp_path, run, interrupt_at=None, model_options=None, data_options=None, **settings):
    dt.seed_everything(0)
    options = {"lr": 1e-2, "warmup_steps": 2, "decay_steps": 4, "peak_tflops": 1e-3} | (model_options or {})
    model = LanguageModel(f"{llama}/config.json", {"num_hidden_layers": 1}, **options).double()
    settings = {"global_batch_size": 6, "log_every": "1 step", "checkpoint_every": "1 step", **settings}
    run = trainer(tmp_path / run, keep_checkpoints=99, callbacks=[At(interrupt_at, interrupt)], **settings)
    run.fit(model, datamodule=corpus(llama, tmp_path, **data_options or {}))
    return run


def test_a_run_is_a_plain_loop_over_the_mixture(llama, tmp_path):
    run = fit(llama, tmp_path, "run")
    dt.seed_everything(0)
    net = LanguageModel(llama, {"num_hidden_layers": 1}).net.double()
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in net.parameters()]
    optimizer, losses = torch.optim.AdamW(groups, betas=(0.9, 0.95)), []

    def loss_of(tokens):
        return torch.nn.functional.cross_entropy(net(tokens[:, :-1]).logits.transpose(1, 2), tokens[:, 1:])

    rates = [0, 0.005, *[0.01] * 5, 0.0075, 0.005, 0.0025]
    for step, rate in enumerate(rates):
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.zero_grad()
        (loss := loss_of(torch.stack([run.datamodule.train_set[6 * step + n] for n in range(6)]))).backward()
        optimizer.step()
        losses.append(loss.item())

    assert column(tmp_path / "run", "train", "train_loss") == pytest.approx(losses, abs=1e-5)
    assert column(tmp_path / "run", "train", "tokens") == [96 * step for step in range(1, 11)]
    for name, held_out in run.datamodule.val_sets.items():
        assert run.metrics[f"val_loss/{name}"] == pytest.approx(loss_of(torch.stack(list(held_out))).item(), abs=1e-5)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/pretrained", dtype=torch.float64)
    torch.testing.assert_close(saved.state_dict(), net.state_dict(), rtol=0, atol=1e-5)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run/pretrained").eos_token == END
    speed = run.metrics["sys/tokens_per_s"]
    assert speed == pytest.approx(16 * run.metrics["sys/samples_per_s"])
    assert run.metrics["sys/mfu"] == pytest.approx(speed * flops_per_token(net, 16) / 1e9)


def flops_per_token(net, length):
    return float(flops.Flops(net).of_batch(torch.tensor([length]), torch.tensor(length))) / length


@pytest.mark.parametrize("is_tied", [True, False])
def test_flops_are_those_that_torch_counts(is_tied):
    config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=is_tied, attn_implementation="eager")
    net = transformers.LlamaForCausalLM(config)
    with FlopCounterMode(display=False) as counter:
        net(torch.zeros(1, 64, dtype=torch.int64)).logits.sum().backward()
    assert flops_per_token(net, 64) == pytest.approx(counter.get_total_flops() / 64, rel=0.01)


@pytest.mark.slow
def test_a_run_moves_from_two_sharded_ranks_to_three_whole_ones(llama, tmp_path, pools):
    def first_launch():
        with pytest.raises(InterruptedError):
            fit(llama, tmp_path, "moved", interrupt_at=5, parallel=dt.FSDP())

    fit(llama, tmp_path, "alone")
    pools[2].run(first_launch, timeout_s=240)
    pools[3].run(lambda: fit(llama, tmp_path, "moved").step, timeout_s=240)
    assert rows(tmp_path / "moved") == [pytest.approx(row, abs=1e-4) for row in rows(tmp_path / "alone")]


@pytest.mark.parametrize("step", [4, 6])
def test_a_decay_from_any_checkpoint_is_the_run_that_was_planned_so(llama, tmp_path, step):
    fit(llama, tmp_path, "stable", model_options={"decay_steps": 0}, data_options={"tokens": 96 * 6})
    budget = {"tokens": 96 * (step + 4)}
    fit(llama, tmp_path, "planned", data_options=budget)
    fit(llama, tmp_path, "branch", data_options=budget, resume=tmp_path / f"stable/checkpoints/step-0000000{step}.pt")
    assert rows(tmp_path / "branch") == rows(tmp_path / "planned")[step:]
    assert column(tmp_path / "branch", "train", "lr") == [0.01, 0.0075, 0.005, 0.0025]


def test_a_new_mixture_needs_a_new_data_version_and_a_new_length_is_refused(llama, tmp_path):
    with pytest.raises(InterruptedError):
        fit(llama, tmp_path, "run", interrupt_at=5)
    only_book = {"weights": {"web": 0, "book": 1}}
    with pytest.raises(ValueError, match="give the trainer a new data_version"):
        fit(llama, tmp_path, "run", data_options=only_book)
    with pytest.raises(ValueError, match="sequences of 16, and sequence_length is now 8"):
        fit(llama, tmp_path, "run", data_options={"sequence_length": 8}, data_version=2)
    with pytest.raises(InterruptedError):
        fit(llama, tmp_path, "run", interrupt_at=8, data_options=only_book, data_version=2)
    with pytest.raises(ValueError, match="has data_version='2', and this launch has none"):
        fit(llama, tmp_path, "run")
    with pytest.raises(ValueError, match="With limit_train_batches, the same batches"):
        fit(llama, tmp_path, "limited", limit_train_batches=3)
    run = fit(llama, tmp_path, "run", data_options=only_book, data_version=2)
    assert (run.step, run.metrics["tokens"]) == (10, 960)


def test_a_copy_of_the_shards_is_a_source_without_its_text(llama, tmp_path):
    first = fit(llama, tmp_path, "text", data_options={"sources": str(tmp_path / "web.jsonl"), "weights": None})
    (folder,) = (tmp_path / "cache").iterdir()
    options = {"sources": str(shutil.move(folder, tmp_path / "shards")), "weights": None}
    assert fit(llama, tmp_path, "shards-run", data_options=options).metrics["val_loss"] == first.metrics["val_loss"]

    (tmp_path / "shards/00000.npy").write_bytes((tmp_path / "shards/00000.npy").read_bytes()[:-2])
    with pytest.raises(ValueError, match=r"Cannot read .*00000\.npy"):
        fit(llama, tmp_path, "damaged", data_options=options)
    index = json.loads((tmp_path / "shards/tokens.json").read_text())
    (tmp_path / "shards/tokens.json").write_text(json.dumps(index | {"vocabulary": 1}))
    with pytest.raises(ValueError, match="made with another tokenizer"):
        fit(llama, tmp_path, "other", data_options=options)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({}, {"weights": {"web": 1}}, r"weights has the names \['web'\]"),
        ({}, {"weights": {"web": 1, "book": -1}}, "The weight of book is -1"),
        ({}, {"tokens": None}, "max_epochs cannot end the run"),
        ({}, {"sequence_length": 1000}, "leaves no sequence of 1000"),
        ({}, {"sequence_length": 257}, "the model has 256 positions"),
        ({"vocab_size": 100}, {}, "vocab_size is 100, and the tokenizer needs 258"),
        ({"num_layers": 1}, {}, "'num_layers', which is no setting of LlamaConfig"),
    ],
)
def test_wrong_settings_are_named(llama, tmp_path, config, options, message):
    with pytest.raises(ValueError, match=message):
        model, data = LanguageModel(llama, config), corpus(llama, tmp_path, **options)
        trainer(tmp_path / "run", max_epochs=1).fit(model, datamodule=data)


def test_separate_documents_have_the_loss_of_each_alone(llama, tmp_path):
    model = LanguageModel(llama, pretrained=True)
    data = corpus(llama, tmp_path, separate_documents=True, batch_size=2, sequence_length=32)
    scores = trainer(tmp_path / "run").validate(model, datamodule=data)
    losses = []
    for tokens in data.val_sets["web"]:
        starts = [index + 1 for index, token in enumerate(tokens[:-2]) if token == data.tokenizer.eos_token_id]
        logits = torch.cat([model.net(part[None]).logits[0] for part in tokens[:-1].tensor_split(starts)])
        losses.append(torch.nn.functional.cross_entropy(logits, tokens[1:]).item())
    assert scores["val_loss/web"] == pytest.approx(sum(losses) / len(losses), abs=1e-5)
    data.separate_documents = False
    assert (
        abs(trainer(tmp_path / "run").validate(model, datamodule=data)["val_loss/web"] - scores["val_loss/web"]) > 1e-3
    )
