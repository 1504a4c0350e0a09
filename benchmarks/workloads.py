"""The workloads that every training loop can run: a model with its data, its optimizer and its sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer
from torch.utils.data import Dataset

from benchmarks.models import CLASSES, IGNORED, MLP, Bert, LanguageModel, ResNet, TinyMLP, TokenMLP

DISTINCT_SAMPLES = 512
_ADAMW = partial(AdamW, lr=1e-4, fused=True)


@dataclass(frozen=True)
class Workload:
    make_model: Callable[[], nn.Module]
    make_columns: Callable[[int], list[Tensor]]
    """Makes that many random samples, as one tensor for each part of a sample."""
    batch_size: int
    make_optimizer: Callable[[Iterable[Tensor]], Optimizer] = _ADAMW
    clip_norm: float | None = 1.0
    has_schedule: bool = True
    accumulation: int = 1
    """Only the loops of `costs/tokens.py` accumulate."""
    log_every_steps: int = 50
    tokens_per_sample: int | None = None
    """If this is set, the speed is given in tokens and not in samples."""

    def make_dataset(self, samples: int) -> Samples:
        return Samples(self.make_columns(DISTINCT_SAMPLES), samples)


class Samples(Dataset):
    """Repeats the rows of some tensors, behind an ordinary `__getitem__` for which no trainer has a shortcut."""

    def __init__(self, columns: list[Tensor], length: int) -> None:
        self.columns = columns
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        return tuple([column[index % DISTINCT_SAMPLES] for column in self.columns])


def _labels(count: int) -> Tensor:
    return torch.randint(CLASSES, (count,))


def _points(count: int, features: int) -> list[Tensor]:
    return [torch.randn(count, features), _labels(count)]


def _images(count: int, pixels: int) -> list[Tensor]:
    return [torch.randint(256, (count, 3, pixels, pixels), dtype=torch.uint8), _labels(count)]


def _sentences(count: int) -> list[Tensor]:
    return [torch.randint(30_000, (count, 128)), _labels(count)]


def _text(count: int, context: int, vocab_size: int) -> list[Tensor]:
    return [torch.randint(vocab_size, (count, context + 1))]


def _labelled_tokens(count: int) -> list[Tensor]:
    """Samples of four tokens, of which a quarter have no loss."""
    labels = torch.randint(CLASSES, (count, 4)).masked_fill(torch.rand(count, 4) < 0.25, IGNORED)
    return [torch.randn(count, 4, 64), labels]


def _resnet(depth: int, pixels: int, batch_size: int, channels_last: bool) -> Workload:
    optimizer = partial(SGD, lr=0.01, momentum=0.9, fused=True)
    return Workload(partial(ResNet, depth, channels_last), partial(_images, pixels=pixels), batch_size, optimizer)


def _gpt(batch_size: int, context: int, vocab_size: int, **size: int) -> Workload:
    model = partial(LanguageModel, context=context, vocab_size=vocab_size, **size)
    return Workload(
        model, partial(_text, context=context, vocab_size=vocab_size), batch_size, tokens_per_sample=context
    )


_MLP = Workload(MLP, partial(_points, features=256), batch_size=256)
_SMALL_BERT = partial(Bert, num_hidden_layers=2, num_attention_heads=2, hidden_size=128, intermediate_size=512)
EVERYDAY = {
    "cuda": {
        "mlp": _MLP,
        "resnet18": _resnet(18, pixels=32, batch_size=128, channels_last=True),
        "resnet50": _resnet(50, pixels=224, batch_size=128, channels_last=True),
        "bert": Workload(Bert, _sentences, batch_size=32),
        "gpt2": _gpt(batch_size=8, context=1024, vocab_size=50_304, layers=12, heads=12, width=768),
    },
    "cpu": {
        "mlp": _MLP,
        "resnet18": _resnet(18, pixels=32, batch_size=8, channels_last=False),
        "resnet50": _resnet(50, pixels=64, batch_size=2, channels_last=False),
        "bert": Workload(_SMALL_BERT, _sentences, batch_size=8),
        "gpt2": _gpt(batch_size=4, context=128, vocab_size=4096, layers=2, heads=2, width=128),
    },
}
"""The everyday models of the main set, at their size for each kind of device."""

TINY = Workload(TinyMLP, partial(_points, features=64), 32, partial(SGD, lr=0.01), clip_norm=None, has_schedule=False)
TOKENS = replace(TINY, make_model=TokenMLP, make_columns=_labelled_tokens, batch_size=8, accumulation=4)
BUILT_IN_GPT = replace(_gpt(batch_size=16, context=64, vocab_size=256), has_schedule=False, log_every_steps=10)
