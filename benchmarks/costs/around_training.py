"""Times what a LoRA fine-tune does besides its steps, with dtrainer or with TRL and peft. It downloads the model."""

from __future__ import annotations

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import dtrainer as dt
from benchmarks.costs.chat import MODEL
from benchmarks.speed.language_workloads import make_chats

TO_TOKENIZE = make_chats(2000)
TO_VALIDATE = make_chats(1000)[:32]
SECONDS: dict[str, float] = {}


@contextmanager
def timing(task: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    SECONDS[task] = time.perf_counter() - start


def with_dtrainer(folder: Path) -> None:
    from dtrainer.launch import main
    from dtrainer.recipes.causal_lm import CausalLM, ChatData

    (folder / "train.json").write_text(json.dumps(TO_TOKENIZE))
    (folder / "val.json").write_text(json.dumps(TO_VALIDATE))
    model = CausalLM(MODEL, lora_rank=16)
    data = ChatData(MODEL, str(folder / "train.json"), str(folder / "val.json"), batch_size=1, cache_dir=folder)
    with timing("Tokenizing"):
        data.prepare_data()
    trainer = dt.Trainer(folder / "run", max_steps=1, limit_val_batches=0)
    trainer.fit(model, datamodule=data)
    data.batch_size = 8
    with timing("Validating"):
        dt.Trainer(folder / "run").validate(model, datamodule=data)
    with timing("A merged export"):
        main(["export", str(folder / "run"), "--merge"])


def with_trl(folder: Path) -> None:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    net = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    net = peft.get_peft_model(net, peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    is_on_gpu = torch.cuda.is_available()
    settings = trl.SFTConfig(str(folder), bf16=is_on_gpu, use_cpu=not is_on_gpu, report_to="none")
    with timing("Tokenizing"):
        train, val = map(datasets.Dataset.from_list, (TO_TOKENIZE, TO_VALIDATE))
        trainer = trl.SFTTrainer(net, settings, train_dataset=train, eval_dataset=val, processing_class=tokenizer)
    with timing("Validating"):
        trainer.evaluate()
    trainer.save_model(folder / "adapter")
    with timing("A merged export"):
        loaded = peft.AutoPeftModelForCausalLM.from_pretrained(folder / "adapter", dtype=torch.float32)
        loaded.merge_and_unload().save_pretrained(folder / "merged")
        tokenizer.save_pretrained(folder / "merged")


def main(results: str, name: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        {"dtrainer": with_dtrainer, "TRL": with_trl}[name](Path(folder))
    Path(results).write_text(json.dumps(SECONDS))


if __name__ == "__main__":
    main(*sys.argv[1:])
