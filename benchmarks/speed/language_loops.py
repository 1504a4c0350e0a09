"""The trainers of language models that are compared. Each imports its own packages, since Unsloth must come first."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

import dtrainer as dt
from benchmarks.loops import hugging_face_settings
from benchmarks.speed.language_workloads import Inputs, LanguageWorkload

STEPS = 1000
"""More than are ever timed, and enough for dtrainer to compile by default."""


@dataclass
class LanguageTrial:
    """What a trainer is given. It is tuned for bf16 on a GPU, and for float32 on the CPU."""

    work: LanguageWorkload
    inputs: Inputs
    device: torch.device
    folder: Path
    chat_lengths: list[list[int]] = field(default_factory=list)
    """For each batch that has been collated, the number of tokens in each of its chats."""

    @property
    def is_on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def can_use(self, gpu_package: str) -> bool:
        return self.is_on_gpu and find_spec(gpu_package) is not None

    def batch_size(self, packing: bool) -> int:
        return self.work.batch_size if packing else 2 * self.work.batch_size

    def counting(self, collate: Callable[[list], Any]) -> Callable[[list], Any]:
        """Return `collate`, with a record of the tokens that it gets before it pads them."""

        def count_and_collate(rows: list) -> Any:
            self.chat_lengths.append([length for row in rows for length in lengths_in(row)])
            return collate(rows)

        return count_and_collate

    def lengths(self, steps: range) -> list[int]:
        """Return the length of each chat or sequence that these steps trained on. The first step is number 0."""
        if self.work.is_pretraining:
            return [self.work.length] * (len(steps) * self.work.accumulation * self.work.batch_size)
        return [length for step in steps for length in self.chat_lengths[step]]


def lengths_in(row: dict[str, Any]) -> list[int]:
    """Return the lengths of the chats in one row of a dataset, which TRL or dtrainer may have packed."""
    if "seq_lengths" in row:
        return list(row["seq_lengths"])
    if "position_ids" not in row:
        return [len(row["input_ids"])]
    starts = (row["position_ids"] == 0).nonzero().flatten().tolist()
    return [end - start for start, end in itertools.pairwise([*starts, len(row["input_ids"])])]


def recipe(trial: LanguageTrial, packing: bool = False, **settings: Any) -> None:
    """dtrainer's recipe. It gets no option that concerns speed or memory, except for these."""
    settings |= {"device": trial.device.type, "gradient_clip_norm": 1.0, "max_steps": STEPS}
    model, data = _pretraining_recipe(trial) if trial.work.is_pretraining else _chat_recipe(trial, packing)
    trainer = dt.Trainer(trial.folder / "run", accumulate_grad_batches=trial.work.accumulation, **settings)
    trainer.fit(model, datamodule=data)


def _pretraining_recipe(trial: LanguageTrial) -> tuple[dt.Module, dt.DataModule]:
    from dtrainer.recipes.pretraining import Corpus, LanguageModel

    with trial.device:
        model = LanguageModel(trial.inputs.model)
    data = Corpus(
        trial.inputs.model,
        str(trial.inputs.text),
        sequence_length=trial.work.length,
        batch_size=trial.work.batch_size,
        val_sequences=0,
        cache_dir=trial.folder,
    )
    return model, data


def _chat_recipe(trial: LanguageTrial, packing: bool) -> tuple[dt.Module, dt.DataModule]:
    from dtrainer.recipes.causal_lm import CausalLM, ChatData

    class CountedChats(ChatData):
        def train_dataloader(self) -> DataLoader:
            loader = super().train_dataloader()
            loader.collate_fn = trial.counting(loader.collate_fn)
            return loader

    data = CountedChats(
        trial.inputs.model,
        str(trial.inputs.chats),
        val_share=0,
        max_length=trial.work.length,
        batch_size=trial.batch_size(packing),
        packing=packing,
        cache_dir=trial.folder,
    )
    data.packed_length = trial.work.length
    return CausalLM(trial.inputs.model, lora_rank=trial.work.lora_rank), data


def _attention(trial: LanguageTrial) -> str:
    return "flash_attention_2" if trial.can_use("flash_attn") else "sdpa"


def trl_defaults(trial: LanguageTrial) -> None:
    """TRL with no option that concerns speed or memory, except that the CPU stays in float32."""
    settings = {"use_cpu": not trial.is_on_gpu, "bf16": trial.is_on_gpu, "report_to": "none"}
    _fit_with_trl(trial, trial.inputs.model, trial.work.lora_config(), packing=False, **settings)


def trl(trial: LanguageTrial, packing: bool = True) -> None:
    """TRL without activation checkpointing, and with Liger and FlashAttention if they are installed."""
    has_half_base = trial.work.lora_rank and trial.is_on_gpu
    _fit_with_trl(
        trial,
        trial.inputs.model,
        trial.work.lora_config(),
        packing=packing,
        gradient_checkpointing=False,
        use_liger_kernel=trial.can_use("liger_kernel"),
        padding_free=trial.can_use("flash_attn"),
        model_init_kwargs={
            "dtype": "bfloat16" if has_half_base else "float32",
            "attn_implementation": _attention(trial),
        },
        **hugging_face_settings(trial.is_on_gpu),
    )


def unsloth(trial: LanguageTrial) -> None:
    from unsloth import FastLanguageModel

    net, _ = FastLanguageModel.from_pretrained(
        trial.inputs.model,
        max_seq_length=trial.work.length * trial.work.batch_size,  # Room for a whole batch in one row.
        dtype=torch.bfloat16,
        load_in_4bit=False,
        use_gradient_checkpointing=False,
    )
    rank = trial.work.lora_rank
    net = FastLanguageModel.get_peft_model(net, r=rank, lora_alpha=2 * rank, use_gradient_checkpointing=False)
    settings = hugging_face_settings(trial.is_on_gpu)
    _fit_with_trl(trial, net, None, packing=True, gradient_checkpointing=False, **settings)


def _fit_with_trl(trial: LanguageTrial, model: Any, lora_config: Any, packing: bool, **settings: Any) -> None:
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    arguments = SFTConfig(
        str(trial.folder),
        per_device_train_batch_size=trial.batch_size(packing),
        gradient_accumulation_steps=1,
        max_length=trial.work.length,
        packing=packing,
        **settings,
    )
    chats = [json.loads(line) for line in trial.inputs.chats.read_text().splitlines()]
    trainer = SFTTrainer(
        model,
        arguments,
        train_dataset=Dataset.from_list(chats),
        processing_class=AutoTokenizer.from_pretrained(trial.inputs.model),
        peft_config=lora_config,
    )
    trainer.data_collator = trial.counting(trainer.data_collator)
    trainer.train()


def hugging_face(trial: LanguageTrial, compile: bool = False) -> None:
    """Pre-training with the Hugging Face Trainer: compiled, or else with Liger if it is installed."""
    import transformers

    work = trial.work
    config = transformers.AutoConfig.from_pretrained(trial.inputs.model, use_cache=False)
    with trial.device:
        net = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation=_attention(trial)
        )
    arguments = transformers.TrainingArguments(
        str(trial.folder),
        max_steps=STEPS,
        per_device_train_batch_size=work.batch_size,
        gradient_accumulation_steps=work.accumulation,
        use_liger_kernel=trial.can_use("liger_kernel") and not compile,
        torch_compile=compile,
        **hugging_face_settings(trial.is_on_gpu),
    )
    sequences = torch.randint(config.vocab_size, (64 * work.batch_size * work.accumulation, work.length))
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in sequences]
    transformers.Trainer(net, arguments, train_dataset=rows).train()
