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
from dtrainer.recipes import throughput
from dtrainer.recipes.head_loss import HeadLoss, HeadShape

BYTE_VALUES = 256


class GPT(dt.Module):
    """A language model with GPT-2's architecture.

    The defaults train quickly on a CPU. GPT-2's smallest size is layers=12, heads=12, width=768,
    context=1024, vocab_size=50257.

    Args:
        layers: The number of transformer blocks.
        heads: The number of attention heads in a block.
        width: The embedding dimension. It must be a multiple of heads.
        context: The maximum sequence length, in tokens.
        vocab_size: The size of the vocabulary. Bytes use the first 256 ids.
        dropout: The dropout probability.
        lr: The peak learning rate. After the warmup it decays along a cosine to a tenth of this.
        warmup_share: The fraction of all steps over which the learning rate rises to its peak.
        weight_decay: AdamW's weight decay. It applies to matrices, and not to biases or norms.
    """

    preferred_precision = "bf16"
    prefers_master_weights = True
    prefers_cuda_graphs = True
    prefers_compile = True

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
        self.context = context
        self.lr = lr
        self.warmup_share = warmup_share
        self.weight_decay = weight_decay

        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(_Block(width, heads, dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab_size, bias=False)
        self.head.weight = self.tokens.weight
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)
        self.own_callbacks = [throughput.Throughput()]
        self._weights_in_products = sum(each.numel() for each in (*self.blocks.parameters(), self.head.weight))

    def forward(self, tokens: Tensor) -> Tensor:
        """Map token ids of shape (batch, length) to next-token logits of shape (batch, length, vocab_size)."""
        return self.head(self._hidden_states(tokens))

    def _hidden_states(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        if length > self.context:
            raise UsageError(f"The data's context is {length}, and the model's is {self.context}. Make them equal.")
        x = self.tokens(tokens) + self.positions.weight[:length]
        return self.norm(self.blocks(x))

    def tensor_parallel_plan(self) -> dict[str, str]:
        """One layer makes the queries, keys and values, so its output is gathered, and each rank runs all heads."""
        return {
            "tokens": "embedding_rowwise",
            "blocks.*.qkv.1": "colwise_gather_output",
            "blocks.*.mix": "rowwise_split_input",
            "blocks.*.mlp.1": "colwise",
            "blocks.*.mlp.3": "rowwise",
            "head": "colwise_gather_output",
        }

    def loss(self, blocks: Tensor) -> Tensor:
        """Return the mean next-token cross-entropy, in nats, for token ids of shape (batch, length + 1)."""
        inputs, targets = blocks[:, :-1], blocks[:, 1:]
        return F.cross_entropy(self(inputs).flatten(0, 1), targets.flatten())

    # All blocks have the same length, so a mean over blocks is a mean over tokens, and no batch_weight is needed.
    def training_step(self, batch: Tensor) -> Tensor:
        loss, accuracy = self._loss_and_accuracy(batch)
        self.log("token_accuracy", accuracy, weight=len(batch))
        length = batch.shape[1] - 1
        flops = 6 * self._weights_in_products + 12 * len(self.blocks) * self.head.in_features * length
        throughput.log_work(self, len(batch), len(batch) * length, len(batch) * length * flops)
        return loss

    def validation_step(self, batch: Tensor) -> None:
        self._evaluate(batch, "val")

    def test_step(self, batch: Tensor) -> None:
        self._evaluate(batch, "test")

    def _evaluate(self, batch: Tensor, phase: str) -> None:
        loss, accuracy = self._loss_and_accuracy(batch)
        self.log(f"{phase}_loss", loss)
        self.log(f"{phase}_token_accuracy", accuracy, weight=len(batch))

    def _loss_and_accuracy(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """The logits of bytes are small. Those of a larger vocabulary are made a chunk at a time."""
        inputs, targets = blocks[:, :-1], blocks[:, 1:].flatten()
        if self.head.out_features == BYTE_VALUES or torch.compiler.is_compiling():
            logits = self(inputs).flatten(0, 1)
            return F.cross_entropy(logits, targets), (logits.argmax(1) == targets).sum() / len(targets)
        compiles = self._trainer is not None and self.trainer.active_settings["compile"] == "blocks"
        head = HeadLoss(self.head, HeadShape(), compiles)
        total, hits = head.total(self._hidden_states(inputs).flatten(0, 1), targets)
        return total / len(targets), hits / len(targets)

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

        def fraction_of_peak(steps_done: int) -> float:
            if steps_done < warmup_steps:
                return (steps_done + 1) / warmup_steps
            progress = (steps_done - warmup_steps) / max(total_steps - warmup_steps, 1)
            return 0.1 + 0.45 * (1 + math.cos(math.pi * progress))

        return optimizer, dt.Schedule(torch.optim.lr_scheduler.LambdaLR(optimizer, fraction_of_peak), every="step")

    @torch.no_grad()
    def generate(self, prompt: str, length: int = 300, temperature: float = 0.7) -> str:
        """Sample a continuation of a text, and return the text with it.

        Args:
            prompt: The text to continue. It may be empty.
            length: The number of bytes to sample.
            temperature: Divides the logits. Lower values give more predictable text.
        """
        # The leading newline gives the model something to continue if the prompt is empty.
        tokens = torch.tensor([list(f"\n{prompt}".encode())], device=self.device)
        for _ in range(length):
            logits = self(tokens[:, -self.context :])[:, -1, :BYTE_VALUES]
            probabilities = F.softmax(logits.float() / temperature, dim=-1)
            tokens = torch.cat([tokens, torch.multinomial(probabilities, 1)], dim=1)
        return bytes(tokens[0, 1:].tolist()).decode(errors="replace")


class _Block(nn.Module):
    """A pre-norm transformer block: causal self-attention and an MLP, each with a residual connection."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)  # The attention's output projection.
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        # Each of the three has the shape (batch, heads, length, width / heads).
        query, key, value = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp(x))


class Text(dt.DataModule):
    """Splits a file into blocks of equal length, with its bytes as the tokens.

    Two parts at the end of the file are held out, one for validation and one for the test.

    Args:
        path: The file to train on, which may be larger than memory. By default the text of Python's help topics.
        context: The sequence length, in bytes.
        batch_size: The number of blocks in one rank's batch.
        held_out_share: The fraction of the blocks in each held-out part.
        max_held_out_blocks: The maximum number of blocks in each held-out part, so that validation stays quick.
        prompts: The texts that predict continues.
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
        self.batch_size = batch_size
        self.prompts = prompts
        tokens = _python_help() if path is None else _map_file(_local_path(path))
        blocks = Blocks(tokens, context)
        if len(blocks) < 3:
            raise UsageError(
                f"{path or 'The text'} is too short: training, validation and the test need a block each, which "
                f"takes {3 * context + 1} bytes. Use a longer file or a shorter context."
            )
        held_out = max(1, min(int(held_out_share * len(blocks)), max_held_out_blocks))
        indices = range(len(blocks))
        self.train = Subset(blocks, indices[: -2 * held_out])
        self.val = Subset(blocks, indices[-2 * held_out : -held_out])
        self.test = Subset(blocks, indices[-held_out:])

    def train_dataloader(self) -> DataLoader[Tensor]:
        return DataLoader(self.train, self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader[Tensor]:
        return DataLoader(self.val, self.batch_size)

    def test_dataloader(self) -> DataLoader[Tensor]:
        return DataLoader(self.test, self.batch_size)

    def predict_dataloader(self) -> DataLoader[str]:
        return DataLoader(list(self.prompts))  # type: ignore[arg-type]


class Blocks(Dataset[Tensor]):
    """Consecutive slices of `context + 1` tokens. They overlap by one token, so that each token is a target once.

    Args:
        tokens: A one-dimensional array of token ids, which may be memory-mapped.
        context: The number of tokens that the model predicts in each block.
    """

    def __init__(self, tokens: np.ndarray, context: int) -> None:
        self.tokens = tokens
        self.context = context

    def __len__(self) -> int:
        return max(len(self.tokens) - 1, 0) // self.context

    def __getitem__(self, index: int) -> Tensor:
        # Indexing a range handles negative indices, and raises IndexError past the end.
        start = range(len(self))[index] * self.context
        return torch.from_numpy(np.array(self.tokens[start : start + self.context + 1], dtype=np.int64))


class PrintSample(dt.Callback):
    """Prints a sample from the model when `fit` ends.

    Args:
        prompt: The text that the model continues.
        length: The number of bytes to sample.
    """

    def __init__(self, prompt: str = "The ", length: int = 300) -> None:
        self.prompt = prompt
        self.length = length

    def on_fit_end(self, trainer: Any) -> None:
        if not (trainer.world.is_main or isinstance(trainer.parallel, dt.FSDP)):  # A sharded model needs all ranks.
            return
        text = trainer.model.eval().generate(self.prompt, self.length)
        if trainer.world.is_main:
            print("\nA sample of what the model writes:", file=sys.stderr)
            print(_replace_control_characters(text))


def _replace_control_characters(text: str) -> str:
    """The model can write any byte, including escape sequences that a terminal would execute."""
    return "".join(c if c in "\n\t" or not unicodedata.category(c).startswith("C") else "\ufffd" for c in text)


def _python_help() -> np.ndarray:
    """Return the bytes of Python's help topics, a text that needs no download."""
    from pydoc_data.topics import topics

    # Repeated paragraphs are dropped, because they would leak training text into the held-out parts.
    paragraphs = dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    return np.frombuffer("\n\n".join(paragraphs).encode(), dtype=np.uint8)


def _local_path(path: Path | str) -> Path:
    if "://" in str(path):
        raise UsageError(f"{str(path).partition(':')[0]}://... is a URL; expected a local file. Download it first.")
    return Path(path).expanduser()


def _map_file(path: Path) -> np.ndarray:
    """Memory-map the file, so that it is read on demand and the ranks of a machine share one copy."""
    try:
        return np.memmap(path, dtype=np.uint8, mode="r")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot read the data file {path}: {reason}. Give the path of a text file.") from None


def _check_range(low: float, high: float, **values: float) -> None:
    """Raise an error that names the first of `values` that is not a finite number from `low` to `high`."""
    for name, value in values.items():
        if not (low <= value <= high and math.isfinite(value)):
            expected = f"of {low} or more" if high == math.inf else f"from {low} to {high:.2g}"
            raise UsageError(f"{name} is {value!r}; expected a number {expected}.")
