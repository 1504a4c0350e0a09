"""DPO, IPO and SimPO against TRL and against their formulas, and what a run keeps of its reference."""

import os
import re
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from tiny_transformers import END, byte_tokenizer, sentences, write_jsonl
from toys import At, column, interrupt, rows, trainer
from tuned_chats import EXPERTS, load, save_model, tune

import dtrainer as dt
from dtrainer.errors import UsageError
from dtrainer.launch import main
from dtrainer.recipes.causal_lm import CausalLM, ChatData
from dtrainer.recipes.hf import reference
from dtrainer.recipes.preferences import DPO, PreferenceData

ENDS_WITH_ANSWER = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def make_pairs(count, seed=0):
    texts = zip(*(sentences(count, 3 * seed + part) for part in range(3)), strict=True)
    return [
        {"prompt": [user(prompt)], "chosen": [assistant(f"Yes, {good}")], "rejected": [assistant(bad)]}
        for prompt, good, bad in texts
    ]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base"), tokenizer=byte_tokenizer(ENDS_WITH_ANSWER))


def files(tmp_path, train=12, val=3):
    write_jsonl(tmp_path / "train.jsonl", make_pairs(train))
    write_jsonl(tmp_path / "val.jsonl", make_pairs(val, seed=1))


def data(tmp_path, val="val.jsonl", **options):
    options = {"batch_size": 2, "shuffle": False, **options}
    return PreferenceData(None, str(tmp_path / "train.jsonl"), str(tmp_path / val), **options)


def fit(tmp_path, name, run="run", settings=None, data_options=None, **options):
    torch.manual_seed(0)
    model = DPO(str(name), **{"lr": 1e-3, "samples": 0, **options})
    run = trainer(tmp_path / run, **{"max_epochs": 1, "log_every": "1 step", **(settings or {})})
    run.fit(model, datamodule=data(tmp_path, **data_options or {}))
    return run.metrics


@torch.no_grad()
def score(net, pairs):
    """Return the answers' log-probabilities and lengths, with a row for each pair."""
    tokenizer, found = byte_tokenizer(ENDS_WITH_ANSWER), []
    for pair in pairs:
        prompt = tokenizer.encode(tokenizer.apply_chat_template(pair["prompt"], None, None, None, True, tokenize=False))
        for side in ("chosen", "rejected"):
            answer = torch.tensor(tokenizer.encode(pair[side][0]["content"] + END))
            logits = net.eval()(torch.cat([torch.tensor(prompt), answer])[None]).logits[0, len(prompt) - 1 : -1]
            found.append([-F.cross_entropy(logits.double(), answer, reduction="sum"), len(answer)])
    return torch.tensor(found).view(-1, 2, 2).unbind(2)


def dpo_loss(policy, before, pairs):
    ratios = score(policy, pairs)[0] - score(before, pairs)[0]
    return float(-F.logsigmoid(0.1 * (ratios[:, 0] - ratios[:, 1])).mean())


@pytest.mark.parametrize(("loss_type", "lora_rank"), [("dpo", None), ("dpo", 4), ("ipo", None)])
def test_20_steps_are_those_of_trl(base, tmp_path, loss_type, lora_rank):
    import datasets
    import peft
    import trl

    class InOrder(trl.DPOTrainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    files(tmp_path, train=40)
    fit(tmp_path, base, settings={"gradient_clip_norm": 1.0}, loss_type=loss_type, lora_rank=lora_rank, beta=0.5)
    torch.manual_seed(0)
    net = load(base)
    if lora_rank:
        net = peft.get_peft_model(net, peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
    settings = {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "use_cpu": True, "bf16": False}
    settings |= {"num_train_epochs": 1, "per_device_train_batch_size": 2, "learning_rate": 1e-3, "beta": 0.5}
    settings = trl.DPOConfig(str(tmp_path / "trl"), loss_type=loss_type.replace("dpo", "sigmoid"), **settings)
    pairs = datasets.Dataset.from_list(make_pairs(40))
    theirs = InOrder(net, args=settings, train_dataset=pairs, processing_class=byte_tokenizer(ENDS_WITH_ANSWER))
    theirs.train()
    names = {"train_loss": "loss", "reward_chosen": "rewards/chosen", "reward_margin": "rewards/margins"}
    for own, other in (names | {"reward_rejected": "rewards/rejected"}).items():
        expected = [row[other] for row in theirs.state.log_history[:20]]
        assert column(tmp_path / "run", "train", own) == pytest.approx(expected, abs=1e-4)
    accuracies = [row["rewards/accuracies"] for row in theirs.state.log_history[1:20]]
    assert column(tmp_path / "run", "train", "reward_accuracy")[1:] == accuracies


def test_simpo_and_the_supervised_term(base, tmp_path):
    files(tmp_path)
    metrics = fit(tmp_path, base, loss_type="simpo", sft_weight=0.3)
    sums, lengths = score(load(tmp_path / "run/pretrained"), make_pairs(3, seed=1))
    chosen, rejected = (sums / lengths).unbind(1)
    expected = (-F.logsigmoid(2 * (chosen - rejected) - 0.5) - 0.3 * chosen).mean()
    assert metrics["val_loss"] == pytest.approx(float(expected), rel=1e-5)
    assert metrics["val_reward_chosen"] == pytest.approx(float(2 * chosen.mean()), rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gpt2", {}),
        ("gemma2", {"head_dim": 8}),
        ("qwen3_moe", EXPERTS),
        ("mamba", {}),
        ("gemma3_text", {"head_dim": 8}),
    ],
)
def test_other_architectures_and_their_dropout(tmp_path, kind, changes):
    name = save_model(tmp_path / "base", kind, byte_tokenizer(ENDS_WITH_ANSWER), **changes)
    files(tmp_path, train=4)
    metrics = fit(tmp_path, name, data_options={"packing": True, "packed_length": 250, "batch_size": 1})
    assert column(tmp_path / "run", "train", "reward_chosen")[0] == pytest.approx(0, abs=1e-4)
    expected = dpo_loss(load(tmp_path / "run/pretrained"), load(name), make_pairs(3, seed=1))
    assert metrics["val_loss"] == pytest.approx(expected, abs=1e-4)


def test_the_reference_includes_an_earlier_adapter(base, tmp_path):
    files(tmp_path)
    tune(tmp_path, base, run="chat", lora_rank=4)
    metrics = fit(tmp_path, tmp_path / "chat/pretrained", lr=1e-2)
    assert main(["export", str(tmp_path / "run"), "--merge"]) == 0
    expected = dpo_loss(load(tmp_path / "run/merged"), load(tmp_path / "chat/pretrained"), make_pairs(3, seed=1))
    assert metrics["val_loss"] == pytest.approx(expected, abs=1e-5) and abs(expected - 0.693) > 0.01


@pytest.mark.parametrize("options", [{}, {"lora_rank": 4}], ids=["all", "lora"])
@pytest.mark.parametrize("parallel", [dt.DDP, dt.FSDP])
def test_the_same_rows_on_two_ranks_and_after_a_resume(base, tmp_path, two_ranks, parallel, options):
    def run(name, **settings):
        return fit(tmp_path, base, name, {"global_batch_size": 4, "parallel": parallel(), **settings}, **options)

    def stop_and_resume():
        run("whole")
        with pytest.raises(InterruptedError):
            run("resumed", callbacks=[At(2, interrupt)], checkpoint_every="1 step")
        with mock.patch.object(reference, "_run", side_effect=AssertionError("The reference is computed again.")):
            run("resumed", callbacks=[At(-1, interrupt)])

    files(tmp_path, train=13)
    fit(tmp_path, base, "one", {"global_batch_size": 4}, **options)
    two_ranks.run(stop_and_resume)
    assert rows(tmp_path / "resumed") == rows(tmp_path / "whole")
    for found, expected in zip(rows(tmp_path / "whole"), rows(tmp_path / "one"), strict=True):
        if found["step"] == 1:  # Its margins are 0, up to rounding.
            del found["reward_accuracy"], expected["reward_accuracy"]
        assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("parallel", [dt.DDP, dt.FSDP])
def test_new_pairs_are_scored_by_the_model_that_the_run_started_from(tmp_path, two_ranks, parallel):
    def validate():
        run = trainer(tmp_path / "run", parallel=parallel())
        return run.validate(DPO(name, samples=0), datamodule=data(tmp_path, "new.jsonl"), checkpoint="last")["val_loss"]

    name = save_model(tmp_path / "base", tokenizer=byte_tokenizer(ENDS_WITH_ANSWER))
    files(tmp_path)
    write_jsonl(tmp_path / "new.jsonl", make_pairs(3, seed=2))
    fit(tmp_path, name)
    expected = dpo_loss(load(tmp_path / "run/pretrained"), load(name), make_pairs(3, seed=2))
    assert two_ranks.run(validate) == pytest.approx([expected] * 2, abs=1e-5)
    load(tmp_path / "run/pretrained").save_pretrained(name)
    with pytest.raises(UsageError, match="no longer gives that one"):
        run = trainer(tmp_path / "run")
        run.validate(DPO(name), datamodule=data(tmp_path, "new.jsonl"), checkpoint="last")


def test_the_reference_is_computed_with_the_half_precision_weights_of_the_steps(base, tmp_path):
    files(tmp_path, train=4)
    fit(tmp_path, base, settings={"precision": "bf16"}, lr=0.0)
    assert column(tmp_path / "run", "train", "reward_margin") == pytest.approx([0, 0], abs=1e-5)


@pytest.mark.parametrize(
    ("options", "precision"), [({"loss_type": "simpo"}, "fp32"), ({}, "bf16")], ids=["simpo", "bf16"]
)
def test_new_pairs_get_the_reference_after_another_loss_or_precision(base, tmp_path, options, precision):
    files(tmp_path, train=4)
    write_jsonl(tmp_path / "new.jsonl", make_pairs(3, seed=2))
    fit(tmp_path, base, settings={"precision": precision}, lr=1e-2, **options)
    run = trainer(tmp_path / "run", precision="fp32")
    metrics = run.validate(DPO(base, samples=0), datamodule=data(tmp_path, "new.jsonl"), checkpoint="last")
    expected = dpo_loss(load(tmp_path / "run/pretrained"), load(base), make_pairs(3, seed=2))
    assert metrics["val_loss"] == pytest.approx(expected, abs=1e-5) and abs(expected - 0.693) > 0.01


def test_a_signal_during_the_reference_pass_loses_none_of_it(base, tmp_path, two_ranks):
    def count_batches(run, signal_at=None, name=base):
        def counted(model, batch):
            calls.append(len(batch["input_ids"]))
            if len(calls) == signal_at and model.trainer.world.is_main:
                os.kill(os.getpid(), signal.SIGTERM)
            return original(model, batch)

        calls, original = [], reference._run
        with mock.patch.object(reference, "_run", counted):
            fit(tmp_path, name, run, {"max_steps": 2})
        return len(calls) - 1  # One is the probe.

    def run():
        whole = count_batches("whole")
        for name in ("stopped", "other"):
            with pytest.raises(SystemExit, match="143"):
                count_batches(name, signal_at=3)
        return whole - count_batches("stopped"), whole - count_batches("other", name=other)

    files(tmp_path, train=30)
    other = save_model(tmp_path / "other-base", tokenizer=byte_tokenizer(ENDS_WITH_ANSWER), initializer_range=0.21)
    assert two_ranks.run(run) == [(4, 0)] * 2
    assert rows(tmp_path / "stopped") == rows(tmp_path / "whole")


def test_a_trial_scores_only_its_own_pairs(base, tmp_path):
    files(tmp_path, train=30)
    with mock.patch.object(reference, "_run", wraps=reference._run) as run:
        fit(tmp_path, base, settings={"fast_dev_run": True})
    assert run.call_count == 3 and not (tmp_path / "run").exists()


def test_the_command_line_previews_estimates_and_trains(base, tmp_path, capsys):
    files(tmp_path)
    config = ["--config", str(Path(__file__).parents[2] / "launch/configs/dpo.yaml"), "--model.name", base]
    config += ["--model.lora_rank=2", f"--data.train={tmp_path}/train.jsonl", f"--trainer.run_dir={tmp_path}/run"]
    assert main(["preview", *config, "--records=1"]) == 0
    assert re.search(r"chosen: .*«Yes, .*rejected: ", capsys.readouterr().out, re.DOTALL)
    assert main(["estimate", *config, "--ranks=2"]) == 0
    assert "\n  peak " in capsys.readouterr().out
    assert main([*config, "--trainer.device=cpu"]) == 0
    assert {"val_reward_accuracy", "val_token_accuracy"} < rows(tmp_path / "run", "val")[-1].keys()


def test_mistakes_are_named(base, tmp_path):
    files(tmp_path)
    with pytest.raises(UsageError, match="beta is 0"):
        DPO(base, beta=0)
    chats = write_jsonl(tmp_path / "chat.jsonl", [{"prompt": text, "completion": "a"} for text in "abc"])
    with pytest.raises(UsageError, match="DPO needs a PreferenceData"):
        trainer(tmp_path / "run", max_steps=1).fit(DPO(base), datamodule=ChatData(train=chats))
    with pytest.raises(UsageError, match="expected 'chosen' and 'rejected'"):
        trainer(tmp_path / "run", max_steps=1).fit(DPO(base), datamodule=PreferenceData(train=chats))
    with pytest.raises(UsageError, match="CausalLM would teach the rejected answers"):
        trainer(tmp_path / "run", max_steps=1).fit(CausalLM(base), datamodule=data(tmp_path))


def test_log_probabilities_of_encoded_chats_are_the_models_own(base):
    pairs = make_pairs(2)
    model = CausalLM(base)
    batch = model.encode([pair["prompt"] + pair[side] for pair in pairs for side in ("chosen", "rejected")])
    sums, lengths = score(load(base), pairs)
    assert batch["label_counts"].tolist() == lengths.flatten().tolist()
    for each in (batch, {name: batch[name] for name in ("input_ids", "labels")}):
        found = model.log_probabilities(each)
        assert found.requires_grad and found.tolist() == pytest.approx(sums.flatten().tolist(), rel=1e-6)


def test_a_conversation_that_the_template_splits_has_one_log_probability(tmp_path):
    template = ENDS_WITH_ANSWER.replace("m.content", "m.content if loop.last or m.role == 'user' else m.content[1:]")
    model = CausalLM(save_model(tmp_path, tokenizer=byte_tokenizer(template)))
    chat = [user("a"), assistant("bc"), user("d"), assistant("efg")]
    batch = model.encode([chat, chat[:2], {"prompt": chat[:3], "completion": chat[3:]}])
    whole, first, second = model.log_probabilities(batch).tolist()
    assert len(batch["input_ids"]) == 4 and whole == pytest.approx(first + second)


@pytest.mark.parametrize("parallel", ["dt.DDP()", "dt.FSDP()"])
def test_the_manuals_on_policy_loop_raises_its_reward(tmp_path, two_ranks, parallel):
    def run():
        os.chdir(tmp_path)
        exec(script, {})

    # Many tokens end an answer, so the lengths vary.
    name = save_model(tmp_path / "base")
    transformers.GenerationConfig(eos_token_id=[256, *range(0, 128, 8)]).save_pretrained(name)
    page = (Path(__file__).parents[2] / "docs/preferences.md").read_text("utf-8")
    (script,) = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    script = script.replace("HuggingFaceTB/SmolLM2-135M-Instruct", name).replace("lr=1e-3", "lr=3e-2")
    script = script.replace("max_epochs=1", f"max_epochs=2, device='cpu', progress=False, parallel={parallel}")
    two_ranks.run(run)
    rewards = column(tmp_path / "runs/brief", "train", "reward")
    assert sum(rewards[-5:]) > 0.7 * sum(rewards[:5])
