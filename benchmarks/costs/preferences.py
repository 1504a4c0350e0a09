"""Trains a chat model with DPO, with dtrainer's recipe or TRL's DPOTrainer, on the same pairs. It downloads the model.

The time runs from the loaded model to the last step. It includes tokenizing, the reference pass and any compiling.
"""

from __future__ import annotations

import itertools
import json
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

import dtrainer as dt
from benchmarks import memory
from benchmarks.costs.chat import MODEL
from benchmarks.speed.language_workloads import make_chats

CASES = {"All weights": {"lora_rank": None, "lr": 1e-6}, "LoRA": {"lora_rank": 16, "lr": 2e-5}}
IS_ON_GPU = torch.cuda.is_available()
STEPS, BATCH_SIZE, CHARACTERS = (180, 8, 4000) if IS_ON_GPU else (20, 4, 700)
TEMPLATE = (
    "{% for m in messages %}{{ '\n' if not loop.first }}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{{ '\n<|im_start|>assistant\n' if add_generation_prompt }}"
)
"""No line break follows the last answer, since TRL would give that a loss."""


def pairs() -> list[dict]:
    chats = make_chats(CHARACTERS)
    return [
        {"prompt": chat["prompt"], "chosen": chat["completion"], "rejected": other["completion"]}
        for chat, other in itertools.pairwise(chats[: STEPS * BATCH_SIZE + 1])
    ]


def with_dtrainer(folder: Path, lora_rank: int | None, lr: float) -> tuple[list[float], float]:
    from dtrainer.recipes.preferences import DPO, PreferenceData

    class Clock(dt.Callback):
        def on_step_end(self, trainer: dt.Trainer) -> None:
            self.last_step = time.perf_counter()

    (folder / "pairs.json").write_text(json.dumps(pairs()))
    (folder / "chat.jinja").write_text(TEMPLATE)
    options = {"shuffle": False, "cache_dir": folder, "chat_template": str(folder / "chat.jinja")}
    data = PreferenceData(MODEL, str(folder / "pairs.json"), None, 0, batch_size=BATCH_SIZE, **options)
    model = DPO(MODEL, lr=lr, warmup_steps=2, lora_rank=lora_rank)
    settings = {"gradient_clip_norm": 1.0, "log_every": "1 step", "checkpoint_every": None}
    start = time.perf_counter()
    dt.Trainer(folder / "run", max_epochs=1, callbacks=[clock := Clock()], **settings).fit(model, datamodule=data)
    rows = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    return [row["train_loss"] for row in rows], clock.last_step - start


def with_trl(folder: Path, lora_rank: int | None, lr: float) -> tuple[list[float], float]:
    import datasets
    import peft
    import trl

    class InOrder(trl.DPOTrainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = TEMPLATE
    dtype = torch.bfloat16 if IS_ON_GPU and lora_rank else torch.float32
    net = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    if lora_rank:
        lora = peft.LoraConfig(
            task_type="CAUSAL_LM", r=lora_rank, lora_alpha=2 * lora_rank, target_modules="all-linear"
        )
        net = peft.get_peft_model(net, lora)
    settings = trl.DPOConfig(
        str(folder),
        num_train_epochs=1,
        per_device_train_batch_size=BATCH_SIZE,
        max_length=None,
        learning_rate=lr,
        warmup_steps=2,
        precompute_ref_log_probs=True,
        gradient_checkpointing=False,
        bf16=IS_ON_GPU,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=not IS_ON_GPU,
    )
    start = time.perf_counter()
    trainer = InOrder(net, args=settings, train_dataset=datasets.Dataset.from_list(pairs()), processing_class=tokenizer)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], time.perf_counter() - start


def main(results: str, name: str, case: str) -> None:
    dt.seed_everything(0)  # For the adapters' first weights.
    with tempfile.TemporaryDirectory() as folder:
        losses, seconds = {"dtrainer": with_dtrainer, "TRL": with_trl}[name](Path(folder), **CASES[case])
    peak_mib = torch.cuda.max_memory_allocated() / memory.MIB if IS_ON_GPU else memory.peak_mib()
    Path(results).write_text(json.dumps({"losses": losses, "speed": STEPS * BATCH_SIZE / seconds, "mib": peak_mib}))


if __name__ == "__main__":
    main(*sys.argv[1:])
