"""The loaders of scripts/compare. A sample is three tokens: their features, their targets and a mask."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import dtrainer as dt
from compare.configs import LoaderConfig

TOKENS, FEATURES = 3, 4


def make_tensors(samples: int, dtype: torch.dtype) -> TensorDataset:
    generator = torch.Generator().manual_seed(samples)
    x = torch.randn(samples, TOKENS, FEATURES, dtype=dtype, generator=generator)
    # Many samples have no token that counts, so a small batch often has weight 0.
    lengths = torch.randint(-1, TOKENS + 1, (samples, 1), generator=generator)
    lengths[0] = TOKENS
    return TensorDataset(x, x.sum(-1).sin(), torch.arange(TOKENS) < lengths)


def random_number() -> float:
    """Draws from all three global generators."""
    return torch.rand(()).item() + random.random() + np.random.rand()


class Augmented(Dataset):
    def __init__(self, tensors: TensorDataset) -> None:
        self.tensors, self.epoch = tensors, 0

    def __len__(self) -> int:
        return len(self.tensors)

    def __getitem__(self, index: int) -> tuple:
        x, y, mask = self.tensors[index]
        return x + 0.1 * random_number() + 0.01 * self.epoch, y, mask

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


class ShuffledIndices(Sampler):
    """Shuffles with a global generator, and rotates the order by the epoch."""

    def __init__(self, samples: int) -> None:
        self.samples, self.epoch = samples, 0

    def __len__(self) -> int:
        return self.samples

    def __iter__(self) -> Iterator[int]:
        return ((index + self.epoch) % self.samples for index in random.sample(range(self.samples), self.samples))

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


class UnevenBatches(Sampler):
    """Shuffles with a generator of its own, and makes every third batch one sample smaller."""

    def __init__(self, samples: int, batch_size: int) -> None:
        self.samples, self.batch_size, self.generator = samples, batch_size, torch.Generator().manual_seed(0)

    def __len__(self) -> int:
        return len(range(0, self.samples, self.batch_size))

    def __iter__(self) -> Iterator[list[int]]:
        for number, batch in enumerate(torch.randperm(self.samples, generator=self.generator).split(self.batch_size)):
            yield batch[1:].tolist() if number % 3 == 2 and len(batch) > 1 else batch.tolist()


class SampleStream(IterableDataset):
    def __init__(self, dataset: Dataset, indices: range) -> None:
        self.dataset, self.indices = dataset, indices

    def __iter__(self) -> Iterator[tuple]:
        return (self.dataset[index] for index in self.indices)


class SampleStreamWithLength(SampleStream):
    def __len__(self) -> int:
        return len(self.indices)


def make_loader(config: LoaderConfig, dtype: torch.dtype, rank: int, ranks: int) -> Any:
    tensors = make_tensors(config.samples, dtype)
    augmented = Augmented(tensors)
    options = {"batch_size": config.batch_size, "drop_last": config.drop_last, "num_workers": config.workers}
    match config.kind:
        case "tensors":
            return DataLoader(tensors, shuffle=config.shuffle, **options)
        case "augmented":
            return DataLoader(augmented, shuffle=config.shuffle, **options)
        case "sampler":
            return DataLoader(augmented, sampler=ShuffledIndices(config.samples), **options)
        case "batch sampler":
            batches = UnevenBatches(config.samples, config.batch_size)
            return DataLoader(tensors, batch_sampler=batches, num_workers=config.workers)
        case "distributed sampler":
            sampler = DistributedSampler(tensors, ranks, rank, shuffle=config.shuffle, seed=7)
            return DataLoader(tensors, sampler=sampler, **options)
        case "list":
            return list(DataLoader(tensors, config.batch_size, drop_last=config.drop_last))
        case "stream" | "sharded stream":
            sharded = config.kind == "sharded stream"
            indices = uneven_part(config.samples, rank, ranks) if sharded else range(config.samples)
            stream = (SampleStreamWithLength if config.has_length else SampleStream)(augmented, indices)
            loader = (StatefulDataLoader if config.has_state else DataLoader)(stream, **options)
            return dt.Stream(loader, sharded=sharded)
    raise ValueError(f"Unknown kind of loader: {config.kind!r}")


def uneven_part(samples: int, rank: int, ranks: int) -> range:
    """This rank's indices in a sharded stream. Later ranks have up to three samples fewer."""
    part = range(rank, samples, ranks)
    return part[: len(part) - min(3, rank * len(part) // 6)]
