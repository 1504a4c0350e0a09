"""A model whose blocks have a layer that is large enough for float8."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dtrainer as dt


class WideBlock(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.up = nn.Linear(16, 1024, bias=bias)
        self.down = nn.Linear(1024, 16)

    def forward(self, x):
        return x + self.down(self.up(x).relu_())


class Wide(dt.Module):
    """Only the blocks' `up` layers count. The head is as large, but in no block."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList([WideBlock(bias=True), WideBlock(bias=False)])
        self.head = nn.Linear(16, 1024)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def after_step(self, step):
        pass

    def outcome(self):
        pass


def wide_loader(batch_size=16, batches=4):
    x = torch.randn(batch_size * batches, 16, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(x, x.argmax(1)), batch_size)
