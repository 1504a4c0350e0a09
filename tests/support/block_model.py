"""A small model with blocks for the tests of FSDP, and a plain loop that trains it alike."""

import torch
from torch import nn
from torch.utils.data import DataLoader
from toys import Points, fit_until, trainer

import dtrainer as dt


class Block(nn.Module):
    """Its 5 and 3 rows do not divide evenly among 2 or 4 ranks."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(5), nn.Linear(5, 3), nn.Linear(3, 5)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.down(self.up(self.norm(x)).tanh()))


class Stack(dt.Module):
    """Subclasses override `add_members`, `features` or `loss`, which the plain loop calls too."""

    block_class = Block

    def __init__(self, dtype=torch.float64, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(4, 5)
        self.blocks = nn.ModuleList(self.block_class(dropout) for _ in range(3))
        self.head = nn.Linear(5, 1)  # One row, so most ranks have an empty shard.
        self.add_members()
        self.dtype = dtype
        self.to(dtype)

    def add_members(self):
        pass

    def features(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, x):
        return self.head(self.features(self.first(x.to(self.dtype))))

    def loss(self, batch, step, batch_idx):
        return nn.functional.mse_loss(self(batch[0]).to(self.dtype), batch[1].to(self.dtype))

    def training_step(self, batch, batch_idx):
        return self.loss(batch, self.trainer.step, batch_idx)

    def validation_step(self, batch):
        self.log("val_loss", Stack.loss(self, batch, 0, 0))

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.02)


def loader(shuffle=False):
    """Seven batches, of which the last is short. At three to a step, an epoch's last step has one."""
    return DataLoader(Points(13), 2, shuffle=shuffle)


def whole(tensor):
    tensor = tensor.detach()
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).cpu()


def whole_weights(model):
    """Every rank must call this."""
    return torch.cat([whole(parameter).flatten() for parameter in model.parameters()])


def plain_weights(model, steps=7, clip=None, batches_per_step=3, weigh=lambda batch: len(batch[0]), before_step=None):
    """The oracle. A batch whose loss is None still counts in its step's weight."""
    optimizer, batches = model.configure_optimizers(), list(enumerate(loader()))
    epoch = [batches[start : start + batches_per_step] for start in range(0, len(batches), batches_per_step)]
    for step in range(steps):
        if before_step:
            before_step(model, step)
        model.zero_grad()
        group = epoch[step % len(epoch)]
        for batch_idx, batch in group:
            if weigh(batch) and (loss := model.loss(batch, step, batch_idx)) is not None:
                (loss * weigh(batch) / sum(weigh(each) for _, each in group)).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return whole_weights(model)


def fit(run_dir, make_model=Stack, *loaders, stop_at=None, **settings):
    """Train with FSDP, and return the model. With `stop_at`, the run is preempted at that step."""
    settings = {"max_steps": 7, "global_batch_size": 6, "parallel": dt.FSDP(), "checkpoint_every": None, **settings}
    model, loaders = make_model(), loaders or [loader()]
    if stop_at:
        return fit_until(stop_at, run_dir, model, *loaders, **settings)
    trainer(run_dir, **settings).fit(model, *loaders)
    return model


def fitted_weights(*arguments, **settings):
    return whole_weights(fit(*arguments, **settings))


def assert_all_close(by_rank, expected):
    tolerance = 1e-10 if expected.dtype == torch.float64 else 2e-5
    for actual in by_rank:
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
