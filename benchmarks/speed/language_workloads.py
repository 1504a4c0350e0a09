"""The language model workloads, and the files that they train from. Nothing is downloaded: the weights are random."""

from __future__ import annotations

import json
import random
from dataclasses import dataclass, field, replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

CHATS = 1500
_SHRUNK_TOO = ("moe_intermediate_size", "sliding_window")
START, END, PAD = "<|im_start|>", "<|im_end|>", "<|pad|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Shape:
    """A model's size, under the names of transformers' configs."""

    model_type: str
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    tie_word_embeddings: bool
    more: dict[str, int] = field(default_factory=dict)
    """The settings that only this kind of model has."""

    def shrunk(self) -> Shape:
        """Return an eighth of the width and of the depth, which one CPU thread can train."""
        return replace(
            self,
            hidden_size=self.hidden_size // 8,
            intermediate_size=self.intermediate_size // 8,
            num_hidden_layers=self.num_hidden_layers // 8,
            num_attention_heads=self.num_attention_heads // 4,
            num_key_value_heads=max(1, self.num_key_value_heads // 4),
            head_dim=self.head_dim // 2,
            vocab_size=self.vocab_size // 16,
            more={name: value // 8 if name in _SHRUNK_TOO else value for name, value in self.more.items()},
        )


@dataclass(frozen=True)
class LanguageWorkload:
    shape: Shape
    lora_rank: int | None = None
    is_pretraining: bool = False
    length: int = 1024
    batch_size: int = 4
    """In full sequences. A batch of unpacked chats has twice as many, and so about as many tokens."""
    accumulation: int = 1
    chat_length: int | None = None
    """The chats fill about 40% of this on average, and none exceeds `length`. By default it is `length`."""

    def shrunk(self) -> LanguageWorkload:
        return replace(self, shape=self.shape.shrunk(), length=self.length // 8, batch_size=min(self.batch_size, 2))

    def config(self) -> Any:
        import transformers

        tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        sizes = dict(vars(self.shape))
        sizes |= sizes.pop("more")
        return transformers.AutoConfig.for_model(**sizes, **tokens, max_position_embeddings=32_768)

    def lora_config(self) -> Any:
        """Return peft's settings for what the recipe's `lora_rank` does, or None if all weights are trained."""
        if not self.lora_rank:
            return None
        import peft

        rank = self.lora_rank
        return peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")


QWEN3_06B = Shape("qwen3", 1024, 3072, 28, 16, 8, head_dim=128, vocab_size=151_936, tie_word_embeddings=True)
LLAMA_1B = Shape("llama", 2048, 8192, 16, 32, 8, head_dim=64, vocab_size=128_256, tie_word_embeddings=True)
LLAMA_8B = Shape("llama", 4096, 14_336, 32, 32, 8, head_dim=128, vocab_size=128_256, tie_word_embeddings=False)
GEMMA3_1B = Shape("gemma3_text", 1152, 6912, 26, 4, 1, 256, 262_144, True, {"sliding_window": 512})
_EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
EXPERTS_1B = replace(QWEN3_06B, model_type="qwen3_moe", num_hidden_layers=24, more=_EXPERTS)
SMOLLM2_135M = Shape("llama", 576, 1536, 30, 9, 3, head_dim=64, vocab_size=49_152, tie_word_embeddings=True)
_FULL_SIZE = {
    "qwen-lora": LanguageWorkload(QWEN3_06B, lora_rank=16),
    "qwen-full": LanguageWorkload(QWEN3_06B),
    "llama8b-lora": LanguageWorkload(LLAMA_8B, lora_rank=16),
    "llama1b-pretrain": LanguageWorkload(LLAMA_1B, is_pretraining=True, length=2048, accumulation=4),
    "short-chats": LanguageWorkload(QWEN3_06B, lora_rank=16, chat_length=40),
    "long-chats": LanguageWorkload(QWEN3_06B, lora_rank=16, length=20_000, batch_size=1),
    "experts-full": LanguageWorkload(EXPERTS_1B),
    "gemma-lora": LanguageWorkload(GEMMA3_1B, lora_rank=16),
}
_FOR_ANY_DEVICE = {"smollm-lora": LanguageWorkload(SMOLLM2_135M, lora_rank=16, length=512, chat_length=256)}
LANGUAGE = {
    "cuda": _FULL_SIZE | _FOR_ANY_DEVICE,
    "cpu": {name: work.shrunk() for name, work in _FULL_SIZE.items()} | _FOR_ANY_DEVICE,
}


@dataclass(frozen=True)
class Inputs:
    """Where a workload's files are."""

    folder: Path

    @property
    def model(self) -> str:
        """The config, the tokenizer and, for fine-tuning, the weights."""
        return str(self.folder / "model")

    @property
    def chats(self) -> Path:
        return self.folder / "chats.jsonl"

    @property
    def text(self) -> Path:
        return self.folder / "text.txt"

    def write(self, work: LanguageWorkload, device: torch.device) -> None:
        import transformers

        transformers.logging.disable_progress_bar()
        _byte_tokenizer().save_pretrained(self.model)
        if work.is_pretraining:
            work.config().save_pretrained(self.model)
            self.text.write_text(_prose())
            return
        torch.manual_seed(0)
        with device:
            net = transformers.AutoModelForCausalLM.from_config(work.config(), dtype=torch.bfloat16)
        net.save_pretrained(self.model)
        chats = make_chats(work.length, work.chat_length)[: CHATS * 1024 // work.length]
        self.chats.write_text("".join(json.dumps(chat) + "\n" for chat in chats))


def _byte_tokenizer() -> Any:
    """Each byte is a token. The models keep their real vocabulary's size, which is what a step's cost depends on."""
    import tokenizers
    import transformers

    pieces = [PAD, START, END, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    special = {"pad_token": PAD, "bos_token": START, "eos_token": END}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHAT_TEMPLATE, **special)


def _prose() -> str:
    """Return Python's help topics in ASCII, so that a character is a token."""
    words = " ".join(topics[name] for name in sorted(topics)).split()
    return " ".join(word for word in words if word.isascii())


def make_chats(max_length: int, scale: int | None = None) -> list[dict[str, Any]]:
    """Return questions and answers whose lengths are log-normal. They fill about 40% of `scale`, or of `max_length`."""
    draw = random.Random(0)
    prose = _prose()

    def message(role: str, median_share: float, largest_share: float) -> list[dict[str, str]]:
        length = median_share * (scale or max_length) * draw.lognormvariate(0, 0.7)
        length = 1 + int(min(length, largest_share * max_length))
        start = draw.randrange(len(prose) - length)
        return [{"role": role, "content": prose[start : start + length]}]

    return [
        {"prompt": message("user", 0.09, 0.25), "completion": message("assistant", 0.26, 0.55)} for _ in range(CHATS)
    ]
