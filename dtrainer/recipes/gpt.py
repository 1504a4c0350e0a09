"""A byte-level GPT and the text that it trains on. The command line trains it when given no --model."""

from __future__ import annotations

import math
import sys
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Subset

import dtrainer as dt
from dtrainer.errors import UsageError

BYTE_VALUES = 256


class GPT(dt.Module):
    """GPT-2's architecture. Its smallest size is layers=12, heads=12, width=768, context=1024, vocab_size=50257.

    Args:
        layers: Transformer blocks.
        heads: Attention heads in a block.
        width: Features for each token; a multiple of heads.
        context: The most tokens that the model sees at once.
        vocab_size: Kinds of token. Text uses the first 256.
        dropout: The share of activations dropped in training.
        lr: The peak learning rate. It decays along a cosine to a tenth.
        warmup_share: The share of the run over which the rate rises to its peak.
        weight_decay: AdamW's decay, for matrices only.
    """

    def __init__(
        self,
        layers: int = 2,
        heads: int = 4,
        width: int = 128,
        context: int = 64,
        vocab_size: int = BYTE_VALUES,
        dropout: float = 0.0,
        lr: float = 4e-3,
        warmup_share: float = 0.1,
        weight_decay: float = 0.1,
    ) -> None:
        super().__init__()
        _check_range(1, math.inf, layers=layers, heads=heads, width=width, context=context)
        _check_range(BYTE_VALUES, math.inf, vocab_size=vocab_size)
        _check_range(0, math.inf, lr=lr, weight_decay=weight_decay)
        _check_range(0, 1, dropout=dropout, warmup_share=warmup_share)
        if width % heads:
            raise UsageError(f"width is {width}; expected a multiple of heads, which is {heads}.")
        self.context, self.lr, self.warmup_share, self.weight_decay = context, lr, warmup_share, weight_decay
        self.tokens, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(_Block(width, heads, dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab_size, bias=False)
        self.head.weight = self.tokens.weight
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        if length > self.context:
            raise UsageError(f"The data's context is {length}, and the model's is {self.context}. Make them equal.")
        return self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions.weight[:length])))

    def loss(self, blocks: Tensor) -> Tensor:
        """The mean, in nats, over each token of a block but its first."""
        return F.cross_entropy(self(blocks[:, :-1]).flatten(0, 1), blocks[:, 1:].flatten())

    # All blocks have one length, so a mean over blocks is a mean over tokens, and no batch_weight is needed.
    def training_step(self, batch: Tensor) -> Tensor:
        return self.loss(batch)

    def validation_step(self, batch: Tensor) -> None:
        self.log("val_loss", self.loss(batch))

    def test_step(self, batch: Tensor) -> None:
        self.log("test_loss", self.loss(batch))

    def predict_step(self, batch: Sequence[str]) -> list[str]:
        return [self.generate(prompt) for prompt in batch]

    def configure_optimizers(self) -> Any:
        groups = [
            {"params": [p for p in self.parameters() if p.ndim > 1], "weight_decay": self.weight_decay},
            {"params": [p for p in self.parameters() if p.ndim <= 1], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, lr=self.lr, betas=(0.9, 0.95), fused=True)
        total_steps = self.trainer.total_steps
        warmup_steps = round(self.warmup_share * total_steps)

        def share_of_peak(steps_done: int) -> float:
            if steps_done < warmup_steps:
                return (steps_done + 1) / warmup_steps
            progress = (steps_done - warmup_steps) / max(total_steps - warmup_steps, 1)
            return 0.1 + 0.45 * (1 + math.cos(math.pi * progress))

        return optimizer, dt.Schedule(torch.optim.lr_scheduler.LambdaLR(optimizer, share_of_peak), every="step")

    @torch.no_grad()
    def generate(self, prompt: str, length: int = 300, temperature: float = 0.7) -> str:
        """The prompt, and `length` bytes drawn after it."""
        tokens = torch.tensor([list(f"\n{prompt}".encode())], device=self.device)
        for _ in range(length):
            logits = self(tokens[:, -self.context :])[:, -1, :BYTE_VALUES]
            tokens = torch.cat([tokens, torch.multinomial(F.softmax(logits.float() / temperature, -1), 1)], 1)
        return bytes(tokens[0, 1:].tolist()).decode(errors="replace")


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp(x))


class Text(dt.DataModule):
    """A file's bytes, cut into blocks. Its end is held out: one part for validation, and one for the test.

    Args:
        path: A file of any size. By default the text of Python's own help topics.
        context: The bytes that a block predicts.
        batch_size: Blocks in one device's batch.
        held_out_share: The share of the blocks in each held-out part.
        max_held_out_blocks: The most blocks in each, so that validating a large file stays quick.
        prompts: What predict continues.
    """

    def __init__(
        self,
        path: Path | None = None,
        context: int = 64,
        batch_size: int = 16,
        held_out_share: float = 0.05,
        max_held_out_blocks: int = 1024,
        prompts: Sequence[str] = ("The ", "A class "),
    ) -> None:
        _check_range(1, math.inf, context=context, batch_size=batch_size, max_held_out_blocks=max_held_out_blocks)
        _check_range(0, 1 / 3, held_out_share=held_out_share)
        self.batch_size, self.prompts = batch_size, prompts
        blocks = Blocks(_python_help() if path is None else _map_file(Path(path).expanduser()), context)
        if len(blocks) < 3:
            raise UsageError(
                f"{path or 'The text'} is too short: training, validation and the test need a block each, which "
                f"takes {3 * context + 1} bytes. Use a longer file or a shorter context."
            )
        held_out = max(1, min(int(held_out_share * len(blocks)), max_held_out_blocks))
        order = range(len(blocks))
        self.train = Subset(blocks, order[: -2 * held_out])
        self.val = Subset(blocks, order[-2 * held_out : -held_out])
        self.test = Subset(blocks, order[-held_out:])

    def train_dataloader(self) -> DataLoader[Tensor]:
        return DataLoader(self.train, self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader[Tensor]:
        return DataLoader(self.val, self.batch_size)

    def test_dataloader(self) -> DataLoader[Tensor]:
        return DataLoader(self.test, self.batch_size)

    def predict_dataloader(self) -> DataLoader[str]:
        return DataLoader(list(self.prompts))  # type: ignore[arg-type]


class Blocks(Dataset[Tensor]):
    """Runs of `context + 1` tokens. Each starts on the last of the one before, so each token is a target once."""

    def __init__(self, tokens: np.ndarray, context: int) -> None:
        self.tokens, self.context = tokens, context

    def __len__(self) -> int:
        return max(len(self.tokens) - 1, 0) // self.context

    def __getitem__(self, index: int) -> Tensor:
        start = range(len(self))[index] * self.context
        return torch.from_numpy(np.array(self.tokens[start : start + self.context + 1], dtype=np.int64))


class PrintSample(dt.Callback):
    """Prints what the model writes after `prompt`, when `fit` ends."""

    def __init__(self, prompt: str = "The ", length: int = 300) -> None:
        self.prompt, self.length = prompt, length

    def on_fit_end(self, trainer: Any) -> None:
        if trainer.world.is_main:
            text = trainer.model.eval().generate(self.prompt, self.length)
            print("\nA sample of what the model writes:", file=sys.stderr)
            # A model can write any byte, and a terminal would obey an escape sequence.
            print("".join(c if c in "\n\t" or unicodedata.category(c)[0] != "C" else "\ufffd" for c in text))


def _python_help() -> np.ndarray:
    from pydoc_data.topics import topics

    # Topics repeat each other, and a repeat in the held-out part would flatter the validation loss.
    paragraphs = dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    return np.frombuffer("\n\n".join(paragraphs).encode(), dtype=np.uint8)


def _map_file(path: Path) -> np.ndarray:
    """The system reads a mapped file as it is used, and the ranks of a machine share what it has read."""
    try:
        return np.memmap(path, dtype=np.uint8, mode="r")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot read the data file {path}: {reason}. Give the path of a text file.") from None


def _check_range(least: float, most: float, **values: float) -> None:
    for name, value in values.items():
        if not (least <= value <= most and math.isfinite(value)):
            expected = f"{least} or more" if most == math.inf else f"from {least} to {most:.2g}"
            raise UsageError(f"{name} is {value!r}; expected a number {'of ' * (most == math.inf)}{expected}.")
