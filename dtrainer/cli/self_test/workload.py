"""The small model that the self-test trains, with the trainer and with a plain PyTorch loop.

The optimizer is SGD and nothing is clipped, since Adam or clipping would hide a gradient of the wrong size. The data is
between -1 and 1, which keeps the gradients below 1, so that fp16's first loss scale skips no update.
"""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader, TensorDataset

from dtrainer import devices, shards
from dtrainer.cli.self_test.check import Context
from dtrainer.distributed import World
from dtrainer.module import Module, Schedule
from dtrainer.trainer import Trainer

_INPUTS, _HIDDEN, _OUTPUTS = 16, 32, 8
_BATCH_SIZE, _BATCHES_PER_RANK = 8, 2
_EPOCHS, _STEPS_PER_EPOCH = 3, 3
STEPS = _EPOCHS * _STEPS_PER_EPOCH


def make_network(seed: int, dropout: float = 0.0) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return nn.Sequential(nn.Linear(_INPUTS, _HIDDEN), nn.Tanh(), nn.Dropout(dropout), nn.Linear(_HIDDEN, _OUTPUTS))


def flat_weights(network: nn.Module) -> Tensor:
    """Return the weights of an unsharded network as one float64 vector on the CPU."""
    return _flatten(network.parameters())


def gather_flat_weights(network: nn.Module, world: World) -> Tensor:
    """Like `flat_weights` on rank 0, for a network that may be sharded. Every rank must call this.

    `DTensor.full_tensor` would crash the process if the ranks share a GPU: gloo's coalesced all-gather reads a CUDA
    tensor as if it were on the CPU.
    """
    weights = []
    for parameter in network.parameters():
        weight = parameter.detach()
        if shards.is_distributed(weight):
            parts = world.gather_to_main((shards.own_box(weight), shards.local(weight).cpu()))
            weight = torch.zeros(weight.shape, dtype=weight.dtype)
            for box, part in parts:
                box.of(weight).copy_(part)
        weights.append(weight)
    return _flatten(weights)


def _flatten(weights: Iterable[Tensor]) -> Tensor:
    return torch.cat([weight.detach().cpu().double().flatten() for weight in weights])


def _make_samples(ranks: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return an epoch's inputs and targets. Its last step has a full batch and a short one, so some ranks get none."""
    count = (_STEPS_PER_EPOCH - 1) * _samples_per_step(ranks) + _BATCH_SIZE + 3
    inputs = torch.rand(count, _INPUTS, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 2 - 1
    targets = (inputs[:, :_OUTPUTS] + inputs[:, -_OUTPUTS:]) / 2
    return inputs.to(dtype), targets.to(dtype)


def _samples_per_step(ranks: int) -> int:
    return ranks * _BATCHES_PER_RANK * _BATCH_SIZE


def _make_optimizer(network: nn.Module) -> tuple[torch.optim.SGD, ExponentialLR]:
    optimizer = torch.optim.SGD(network.parameters(), lr=0.3, momentum=0.8)
    return optimizer, ExponentialLR(optimizer, 0.9)


class Model(Module):
    """Each rank starts with different weights, so a trainer that does not copy rank 0's gets a wrong result."""

    def __init__(self, seed: int, dtype: torch.dtype, dropout: float = 0.0) -> None:
        super().__init__()
        self.network, self.dtype = make_network(seed, dropout).to(dtype), dtype
        self.output_dtypes: set[torch.dtype] = set()
        """The types in which the training steps have computed."""

    def training_step(self, batch: list[Tensor]) -> Tensor:
        outputs = self.network(batch[0])
        self.output_dtypes.add(outputs.dtype)
        return mse_loss(outputs.to(self.dtype), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", mse_loss(self.network(batch[0]).to(self.dtype), batch[1]))

    def tensor_parallel_plan(self) -> dict[str, str]:
        return {"network.0": "colwise", "network.3": "rowwise"}

    def configure_optimizers(self) -> list[Any]:
        optimizer, scheduler = _make_optimizer(self.network)
        return [optimizer, Schedule(scheduler, every="step")]


def train_on_all_ranks(context: Context, name: str, model: Model, shuffle: bool = False, **settings: Any) -> float:
    """Train the model in the run folder `name`, or resume there, and return its last validation loss."""
    trainer = Trainer(
        context.folder / name,
        max_epochs=_EPOCHS,
        global_batch_size=_samples_per_step(context.world.size),
        log_every="1 step",
        checkpoint_every=None,
        seed=0,
        device="cuda" if devices.is_gpu(context.world.device) else "cpu",
        timeout=context.timeout,
        progress=False,
        **settings,
    )
    dataset = TensorDataset(*_make_samples(context.world.size, model.dtype))
    # This hides the trainer's notices and warnings. The watchdog writes to the file descriptor, and is still seen.
    with contextlib.redirect_stderr(io.StringIO()):
        trainer.fit(model, DataLoader(dataset, _BATCH_SIZE, shuffle), DataLoader(dataset, _BATCH_SIZE))
    return trainer.metrics["val_loss"]


def train_with_plain_loop(ranks: int, device: torch.device) -> tuple[Tensor, float]:
    """Return the weights and the validation loss that this many ranks should reach, computed in float64.

    A step's samples are one batch here, so the number of operations does not grow with the number of ranks.
    """
    network = make_network(seed=0).to(device, torch.float64)
    inputs, targets = (tensor.to(device) for tensor in _make_samples(ranks, torch.float64))
    optimizer, scheduler = _make_optimizer(network)
    step_size = _samples_per_step(ranks)
    for _ in range(_EPOCHS):
        for step_inputs, step_targets in zip(inputs.split(step_size), targets.split(step_size), strict=True):
            optimizer.zero_grad()
            mse_loss(network(step_inputs), step_targets).backward()
            optimizer.step()
            scheduler.step()
    return flat_weights(network), mse_loss(network(inputs), targets).item()


def accumulate_with_plain_loop(ranks: int, device: torch.device, heartbeat: Callable[[], None]) -> Tensor:
    """Return the float32 weights that one device reaches if it runs all ranks' batches one after another."""
    network = make_network(seed=0).to(device)
    batches = list(DataLoader(TensorDataset(*_make_samples(ranks, torch.float32)), _BATCH_SIZE))
    optimizer, scheduler = _make_optimizer(network)
    per_step = ranks * _BATCHES_PER_RANK
    for _ in range(_EPOCHS):
        for step in (batches[start : start + per_step] for start in range(0, len(batches), per_step)):
            optimizer.zero_grad()
            samples = sum(len(inputs) for inputs, _ in step)
            for inputs, targets in step:
                heartbeat()
                (mse_loss(network(inputs.to(device)), targets.to(device)) * (len(inputs) / samples)).backward()
            optimizer.step()
            scheduler.step()
    return flat_weights(network)
