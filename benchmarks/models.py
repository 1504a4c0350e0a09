"""The models that every training loop can run. Each one's `forward` takes a batch and returns its loss."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dtrainer.recipes.gpt import GPT

CLASSES = 10
IGNORED = -100
"""The label of a token that has no loss."""


class TinyMLP(nn.Module):
    """So small that a step is almost all overhead."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, CLASSES))

    def forward(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self.net(batch[0]), batch[1])


class TokenMLP(TinyMLP):
    """Classifies each of a sample's tokens. It returns the loss, and five values to log."""

    def forward(self, batch: list[Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        logits = self.net(batch[0].flatten(0, 1))
        labels = batch[1].flatten()
        loss = F.cross_entropy(logits, labels, ignore_index=IGNORED)
        logits = logits.detach()
        values = {"perplexity": loss.detach().exp(), "accuracy": (logits.argmax(1) == labels).float().mean()}
        return loss, values | {"logit_mean": logits.mean(), "logit_max": logits.max(), "logit_min": logits.min()}


class MLP(nn.Module):
    """Three hidden layers of 512, on 256 features."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential()
        for inputs in (256, 512, 512):
            self.net.extend([nn.Linear(inputs, 512), nn.LayerNorm(512), nn.GELU(), nn.Dropout(0.1)])
        self.net.append(nn.Linear(512, CLASSES))

    def forward(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self.net(batch[0]), batch[1])


class ResNet(nn.Module):
    """transformers' ResNet-18 or ResNet-50, on images of bytes."""

    def __init__(self, depth: int, channels_last: bool) -> None:
        import transformers

        super().__init__()
        shapes = {
            18: {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]},
            50: {"layer_type": "bottleneck", "depths": [3, 4, 6, 3], "hidden_sizes": [256, 512, 1024, 2048]},
        }
        config = transformers.ResNetConfig(num_labels=CLASSES, **shapes[depth])
        self.memory_format = torch.channels_last if channels_last else torch.contiguous_format
        self.net = transformers.ResNetForImageClassification(config).to(memory_format=self.memory_format)

    def forward(self, batch: list[Tensor]) -> Tensor:
        images = batch[0].to(torch.float32, memory_format=self.memory_format) / 255
        return F.cross_entropy(self.net(images).logits, batch[1])


class Bert(nn.Module):
    """transformers' BERT as a classifier. Without arguments it is BERT-base."""

    def __init__(self, **size: int) -> None:
        import transformers

        super().__init__()
        self.net = transformers.BertForSequenceClassification(transformers.BertConfig(num_labels=CLASSES, **size))

    def forward(self, batch: list[Tensor]) -> Tensor:
        tokens, labels = batch
        return F.cross_entropy(self.net(tokens, attention_mask=(tokens != 0).long()).logits, labels)


class LanguageModel(nn.Module):
    """The built-in GPT."""

    def __init__(self, **size: int) -> None:
        super().__init__()
        self.gpt = GPT(**size)

    def forward(self, batch: list[Tensor]) -> Tensor:
        return self.gpt.loss(batch[0])
