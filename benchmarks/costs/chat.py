"""Fine-tunes a chat model with dtrainer's recipe or with TRL's SFTTrainer, on the same data and with the same options.

It writes the loss of each step. It downloads the model.
"""

from __future__ import annotations

import json
import random
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import dtrainer as dt

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = {"All weights": {"lora_rank": None, "lr": 5e-5}, "LoRA": {"lora_rank": 8, "lr": 5e-4}}
CONVERSATIONS, BATCH_SIZE, MAX_LENGTH = 40, 2, 512
_ENDING = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
_MARKED_ENDING = (
    "{{ '<|im_start|>' + message['role'] + '\n' }}{% if message['role'] == 'assistant' %}{% generation %}"
    "{{ message['content'] + '<|im_end|>' }}{% endgeneration %}{% else %}{{ message['content'] + '<|im_end|>' }}"
    "{% endif %}{{ '\n' }}"
)
"""The same text, with the markers that TRL needs around each answer and the token that ends it."""


def conversations() -> list[dict]:
    """Questions and answers of one or two turns, cut from Python's help topics."""
    draw, words = random.Random(0), " ".join(topics[name] for name in sorted(topics)).split()

    def message(role: str, most_words: int) -> dict:
        start = draw.randrange(len(words) - most_words)
        return {"role": role, "content": " ".join(words[start : start + draw.randint(5, most_words)])}

    def turns() -> list[dict]:
        return [each for _ in range(draw.randint(1, 2)) for each in (message("user", 30), message("assistant", 80))]

    return [{"messages": turns()} for _ in range(CONVERSATIONS)]


def with_dtrainer(folder: Path, lora_rank: int | None, lr: float) -> list[float]:
    from dtrainer.recipes.causal_lm import CausalLM, ChatData

    (folder / "chat.json").write_text(json.dumps(conversations()))
    sizes = {"max_length": MAX_LENGTH, "batch_size": BATCH_SIZE}
    data = ChatData(MODEL, str(folder / "chat.json"), None, 0, **sizes, shuffle=False, cache_dir=folder)
    model = CausalLM(MODEL, lr=lr, warmup_steps=2, lora_rank=lora_rank)
    settings = {"gradient_clip_norm": 1.0, "log_every": "1 step", "checkpoint_every": None, "device": "cpu"}
    dt.Trainer(folder / "run", max_epochs=1, **settings).fit(model, datamodule=data)
    return [json.loads(line)["train_loss"] for line in (folder / "run/metrics.jsonl").read_text().splitlines()]


def with_trl(folder: Path, lora_rank: int | None, lr: float) -> list[float]:
    import datasets
    import peft
    import trl

    class InOrder(trl.SFTTrainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    assert _ENDING in tokenizer.chat_template
    tokenizer.chat_template = tokenizer.chat_template.replace(_ENDING, _MARKED_ENDING)
    net = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if lora_rank:
        lora = peft.LoraConfig(
            task_type="CAUSAL_LM", r=lora_rank, lora_alpha=2 * lora_rank, target_modules="all-linear"
        )
        net = peft.get_peft_model(net, lora)
    settings = trl.SFTConfig(
        str(folder),
        num_train_epochs=1,
        per_device_train_batch_size=BATCH_SIZE,
        max_length=MAX_LENGTH,
        learning_rate=lr,
        warmup_steps=2,
        assistant_only_loss=True,
        gradient_checkpointing=False,
        bf16=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
    )
    trainer = InOrder(
        net, settings, train_dataset=datasets.Dataset.from_list(conversations()), processing_class=tokenizer
    )
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main(results: str, name: str, case: str) -> None:
    dt.seed_everything(0)  # For the adapters' first weights.
    with tempfile.TemporaryDirectory() as folder:
        losses = {"dtrainer": with_dtrainer, "TRL": with_trl}[name](Path(folder), **CASES[case])
    Path(results).write_text(json.dumps(losses))


if __name__ == "__main__":
    main(*sys.argv[1:])
