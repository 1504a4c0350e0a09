"""Tunes tiny models on a few chats, and scores a model on those chats without dtrainer."""

import torch
import transformers
from tiny_transformers import END, SIZES, byte_tokenizer, sentences, write_jsonl
from toys import trainer

from dtrainer.recipes.causal_lm import CausalLM, ChatData

PAIRS = list(zip(sentences(4), sentences(4, seed=1), strict=True))
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}


def save_model(folder, kind="llama", tokenizer=None, **changes):
    """Write a tiny model of this type with a tokenizer, and return its folder."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, "initializer_range": 0.2, **changes})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return str(folder)


def chats(tmp_path, tokenizer, pairs=PAIRS, **options):
    """Return the pairs as both training and validation data. Call it once before several ranks do."""
    if not (path := tmp_path / "chat.jsonl").exists():
        write_jsonl(path, [{"prompt": prompt, "completion": answer} for prompt, answer in pairs])
    defaults = {"batch_size": 2, "max_length": 200, "shuffle": False, "cache_dir": tmp_path / "cache"}
    return ChatData(str(tokenizer), str(path), str(path), **defaults | options)


def tune(tmp_path, name, run="run", tokenizer=None, settings=None, **options):
    """Fit a `CausalLM`, and return the last `val_loss`."""
    torch.manual_seed(0)
    model = CausalLM(str(name), **{"lr": 1e-2, "schedule": "constant", **options})
    run = trainer(tmp_path / run, **{"max_epochs": 1, "num_sanity_val_steps": 0, **(settings or {})})
    run.fit(model, datamodule=chats(tmp_path, tokenizer or name))
    return run.metrics["val_loss"]


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@torch.no_grad()
def score(net, folder):
    """Return the mean cross-entropy of the answers, with the tokenizer and the template in `folder`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    losses = []
    for prompt, answer in PAIRS:
        question = [{"role": "user", "content": prompt}]
        text = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
        before = tokenizer.encode(text)
        ids = torch.tensor(before + tokenizer.encode(answer + END))
        logits = net.eval()(input_ids=ids[None]).logits[0, len(before) - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[len(before) :], reduction="none"))
    return torch.cat(losses).mean().item()
