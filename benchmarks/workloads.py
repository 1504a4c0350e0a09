"""The models and datasets of the benchmarks, and the stopwatch that times every contender in the same way."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

from dtrainer.recipes.gpt import GPT, Blocks

IGNORED = -100
"""The label of a token that has no loss."""


class Stopwatch:
    """Times the steps from the first update after the warm-up to the last. The optimizer calls `tick`."""

    def __init__(self, warmup: int, steps: int, device: torch.device) -> None:
        self.calls = 0
        self._first_step = warmup + 1
        self._last_step = steps
        self._times: list[float] = []
        self._device = device

    def tick(self) -> None:
        self.calls += 1
        if self.calls in (self._first_step, self._last_step):
            if self._device.type == "cuda":
                torch.cuda.synchronize()
            self._times.append(time.perf_counter())

    def step_s(self) -> float:
        if self.calls != self._last_step:
            raise RuntimeError(f"A contender made {self.calls} steps, not {self._last_step}.")
        return (self._times[1] - self._times[0]) / (self._last_step - self._first_step)


class MLP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def forward(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])


class TokenMLP(MLP):
    """Classifies each of a sample's tokens. It returns the loss, and five values to log."""

    def forward(self, batch: list[Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        logits, labels = self.net(batch[0].flatten(0, 1)), batch[1].flatten()
        loss, logits = nn.functional.cross_entropy(logits, labels, ignore_index=IGNORED), logits.detach()
        values = {"perplexity": loss.detach().exp(), "accuracy": (logits.argmax(1) == labels).float().mean()}
        return loss, values | {"logit_mean": logits.mean(), "logit_max": logits.max(), "logit_min": logits.min()}


class LanguageModel(nn.Module):
    def __init__(self, **size: int) -> None:
        super().__init__()
        self.gpt = GPT(**size)

    def forward(self, batch: Tensor) -> Tensor:
        return self.gpt.loss(batch)


class Pairs(Dataset):
    """The same samples as the TensorDataset, behind an ordinary `__getitem__`."""

    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.x, self.y = x, y

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.x[index], self.y[index]


@dataclass(frozen=True)
class Workload:
    """A model, a dataset and the length of a timed run."""

    make_model: Callable[[], nn.Module]
    """The model's forward takes a batch and returns its loss."""
    make_dataset: Callable[[int], Dataset]
    batch_size: int
    epochs: int
    epoch_steps: int
    warmup_steps: int
    is_gpt: bool = False
    """Whether to train with AdamW and gradient clipping, as the GPT recipe does, instead of SGD."""
    bf16: bool = False
    accumulation: int = 1

    @property
    def clip_norm(self) -> float | None:
        return 1.0 if self.is_gpt else None


def _points(samples: int) -> tuple[Tensor, Tensor]:
    return torch.randn(samples, 64), torch.randint(10, (samples,))


def _tokens(samples: int) -> Dataset:
    """Samples of four tokens, of which a quarter have no loss."""
    labels = torch.randint(10, (samples, 4)).masked_fill(torch.rand(samples, 4) < 0.25, IGNORED)
    return Pairs(torch.randn(samples, 4, 64), labels)


def _text(context: int) -> Callable[[int], Dataset]:
    return lambda samples: Blocks(np.random.default_rng(0).integers(256, size=samples * context + 1), context)


def _gpt2() -> nn.Module:
    return LanguageModel(layers=12, heads=12, width=768, context=1024, vocab_size=50257)


WORKLOADS = {
    "tensors": Workload(MLP, lambda samples: TensorDataset(*_points(samples)), 32, 2, 300, 50),
    "dataset": Workload(MLP, lambda samples: Pairs(*_points(samples)), 32, 2, 300, 50),
    "tokens": Workload(TokenMLP, _tokens, 8, 2, 150, 25, accumulation=4),
    "gpt": Workload(LanguageModel, _text(64), 16, 1, 13, 3, is_gpt=True),
    "gpt2": Workload(_gpt2, _text(1024), 16, 1, 120, 20, is_gpt=True, bf16=True),
}
