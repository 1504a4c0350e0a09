"""Classifies images with a small convolutional net: scikit-learn's digits, or a folder of your own.

dtrainer --model dtrainer.recipes.images.ImageClassifier --data dtrainer.recipes.images.Digits \\
    --trainer.max_epochs 10 --trainer.run_dir runs/images
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics.classification import MulticlassAccuracy

import dtrainer as dt
from dtrainer import recipe_format
from dtrainer.errors import UsageError
from dtrainer.recipes import folders

_INSTALL = "Install dtrainer's images extra: in its source folder, run pip install '.[images]'."

try:
    from PIL import Image, ImageOps
except ModuleNotFoundError:
    raise UsageError(f"This recipe needs Pillow. {_INSTALL}") from None

from dtrainer.recipes import image_files  # noqa: E402
from dtrainer.recipes.image_files import Classes, read_image  # noqa: E402

Batch = tuple[Tensor, Tensor]
"""Images and their labels."""
Sample = tuple[Path | Image.Image, int]
"""An image or its file, and its label."""


class ImageClassifier(dt.Module):
    """Four convolutions with BatchNorm, for RGB images of any size, trained with AdamW and a one-cycle schedule.

    Args:
        num_classes: The number of classes in the data.
        width: The number of channels in the first layer. Later layers have two and four times as many.
        lr: The peak learning rate.
        weight_decay: AdamW's weight decay.
    """

    preferred_precision = "bf16"
    prefers_channels_last = True
    prefers_cuda_graphs = True

    def __init__(self, num_classes: int = 10, width: int = 16, lr: float = 1e-2, weight_decay: float = 1e-2) -> None:
        super().__init__()
        if num_classes < 2:
            raise UsageError(f"num_classes is {num_classes}; expected 2 or more.")
        self.num_classes = num_classes
        self.lr = lr
        self.weight_decay = weight_decay
        self.net = nn.Sequential(
            _convolution(3, width, stride=1),
            _convolution(width, 2 * width, stride=2),
            _convolution(2 * width, 2 * width, stride=1),
            _convolution(2 * width, 4 * width, stride=2),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(4 * width, num_classes),
        )
        # One metric object serves all phases, because the trainer keeps its training and validation states apart.
        # `validate_args` would synchronize with the GPU at each step.
        self.accuracy = MulticlassAccuracy(num_classes, average="micro", validate_args=False)
        self._class_names = ClassNames()
        self.own_callbacks = [self._class_names]

    def on_data_ready(self) -> None:
        data = self.trainer.datamodule
        self._class_names.names = data.classes if isinstance(data, ImageFolder) else []

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)

    def batch_weight(self, batch: Batch) -> int:
        """Return the number of images. The labels are checked here, where the batch is still on the CPU."""
        _, labels = batch
        highest_label = int(labels.max())
        if highest_label >= self.num_classes:
            raise UsageError(
                f"The data has at least {highest_label + 1} classes, and num_classes is {self.num_classes}. "
                "Set num_classes to the number of class folders."
            )
        return len(labels)

    def training_step(self, batch: Batch) -> Tensor:
        return self._loss_and_log_accuracy(batch, "train")

    def validation_step(self, batch: Batch) -> None:
        self.log("val_loss", self._loss_and_log_accuracy(batch, "val"))

    def test_step(self, batch: Batch) -> None:
        self.log("test_loss", self._loss_and_log_accuracy(batch, "test"))

    def _loss_and_log_accuracy(self, batch: Batch, phase: str) -> Tensor:
        images, labels = batch
        logits = self(images)
        self.accuracy.update(logits, labels)
        self.log(f"{phase}_acc", self.accuracy)
        return F.cross_entropy(logits, labels)

    def configure_optimizers(self) -> list[Any]:
        optimizer = torch.optim.AdamW(self.parameters(), self.lr, weight_decay=self.weight_decay)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, self.trainer.total_steps)
        return [optimizer, dt.Schedule(scheduler, every="step")]


class ClassNames(dt.Callback):
    """Saves the names of the classes in each checkpoint, and refuses data in which a label means another class."""

    load_for_evaluation = True

    def __init__(self) -> None:
        self.names: list[str] = []
        """Those of this launch's `ImageFolder`. With any other data, those of the checkpoint."""

    def state_dict(self) -> dict[str, Any]:
        return {"names": self.names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = state["names"]
        if self.names and self.names[: len(saved)] != saved:
            differing = sorted(set(saved).symmetric_difference(self.names))
            raise UsageError(
                f"The run was trained on the classes {folders.join(saved, limit=20)}, and the class folders now differ "
                f"by {folders.join(differing)}, so the labels would change. Restore the folders, or start a new run."
            )
        self.names = self.names or saved


def _convolution(channels_in: int, channels_out: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(channels_in, channels_out, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(channels_out), nn.ReLU())


class _ImageData(dt.DataModule):
    """Builds the loaders. A subclass's `setup` fills `samples` for "train", "val" and "test"."""

    samples: dict[str, list[Sample]]
    _keeps_contrast = True

    def __init__(self, size: int, batch_size: int, num_workers: int, flip: bool) -> None:
        if size < 8:
            raise UsageError(f"size is {size}; expected 8 pixels or more.")
        self.size = size
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.flip = flip

    def train_dataloader(self) -> Any:
        return self._loader("train")

    def val_dataloader(self) -> Any:
        return self._loader("val")

    def test_dataloader(self) -> Any:
        return self._loader("test")

    def _loader(self, phase: str) -> DataLoader[tuple[Tensor, int]] | None:
        if not self.samples[phase]:
            return None
        return DataLoader(
            _Images(self.samples[phase], self.size, phase == "train", self.flip, self._keeps_contrast),
            self.batch_size,
            shuffle=phase == "train",
            num_workers=self.num_workers,
            persistent_workers=self.num_workers > 0,
            pin_memory=torch.cuda.is_available(),
        )


class Digits(_ImageData):
    """The 1,797 handwritten digits that come with scikit-learn: 70% to train, 10% to validate and 20% to test.

    They are the test set of UCI's "Optical Recognition of Handwritten Digits", created by E. Alpaydin (1998).

    Args:
        batch_size: The number of images in one rank's batch.
        num_workers: The number of DataLoader workers for each rank.
    """

    def __init__(self, batch_size: int = 32, num_workers: int = 2) -> None:
        super().__init__(size=16, batch_size=batch_size, num_workers=num_workers, flip=False)

    def setup(self) -> None:
        try:
            from sklearn.datasets import load_digits
        except ModuleNotFoundError:
            raise UsageError(f"The digits come with scikit-learn. {_INSTALL}") from None
        digits = load_digits()
        images = [Image.fromarray((pixels * 255 / 16).astype(np.uint8)).convert("RGB") for pixels in digits.images]
        rest, test = _hold_out(list(zip(images, digits.target.tolist(), strict=True)), 0.2)
        train, val = _hold_out(rest, 0.125)  # 10% of all the images.
        self.samples = {"train": train, "val": val, "test": test}


class ImageFolder(_ImageData):
    """Images in a folder that has one subfolder for each class.

    After `setup`, `classes` is the sorted list of the subfolders' names, and a label is an index into it.

    Args:
        train: The folder to train on.
        val: A folder with the same layout to validate on. By default a part of train is held out.
        test: A folder with the same layout to test on.
        val_share: The fraction of the images to hold out if there is no val. 0 turns validation off.
        size: Each image is scaled and cropped to a square of this many pixels.
        flip: Whether to mirror half of the training images. Turn it off if left and right matter, as in text.
        batch_size: The number of images in one rank's batch.
        num_workers: The number of DataLoader workers for each rank.
    """

    def __init__(
        self,
        train: str,
        val: str | None = None,
        test: str | None = None,
        val_share: float = 0.1,
        size: int = 64,
        flip: bool = True,
        batch_size: int = 32,
        num_workers: int = 2,
    ) -> None:
        super().__init__(size, batch_size, num_workers, flip)
        if not 0 <= val_share < 1:
            raise UsageError(f"val_share is {val_share}; expected a fraction of at least 0 and below 1, such as 0.1.")
        self.train = train
        self.val = val
        self.test = test
        self.val_share = val_share

    def setup(self) -> None:
        is_format_1 = recipe_format.of(self) == 1
        self._keeps_contrast = not is_format_1
        find = image_files.find_classes_in_format_1 if is_format_1 else image_files.find_classes
        val = find(self.val) if self.val else {}
        test = find(self.test) if self.test else {}
        if is_format_1:
            train = find(self.train)
        else:
            train = image_files.find_classes(self.train, self._ids(self.val, val) | self._ids(self.test, test))
        self.classes = list(train)
        self.samples = {"train": self._label(train), "val": self._label(val), "test": self._label(test)}
        val_share = 0 if self.val else self.val_share
        split = _hold_out if is_format_1 else _hold_out_by_hash
        self.samples["train"], held_out = split(self.samples["train"], val_share)
        self.samples["val"] += held_out

    def _ids(self, folder: str | None, found: Classes) -> set[tuple[int, int]]:
        """Return the files of val or test, to keep them out of train. If train is the same folder, that is meant."""
        if not folder or folders.local_path(folder).resolve() == folders.local_path(self.train).resolve():
            return set()
        return {folders.identity(path) for paths in found.values() for path in paths}

    def _label(self, found: Classes) -> list[Sample]:
        """Pair each file with the label that its class has in the training folder."""
        labels = {name: label for label, name in enumerate(self.classes)}
        if unknown := [name for name in found if name not in labels]:
            raise UsageError(
                f"{self.train} has no class named {folders.join(unknown)}, but val or test does. Its classes are "
                f"{folders.join(self.classes)}. Give the subfolders the same names."
            )
        return [(path, labels[name]) for name, paths in found.items() for path in paths]


class _Images(Dataset[tuple[Tensor, int]]):
    """Loads, crops and optionally augments each image, and returns it as a tensor with values from 0 to 1."""

    def __init__(self, samples: Sequence[Sample], size: int, augment: bool, flip: bool, keeps_contrast: bool) -> None:
        self.samples = samples
        self.size = size
        self.augment = augment
        self.flip = flip
        self.keeps_contrast = keeps_contrast

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        source, label = self.samples[index]
        image = read_image(source, self.keeps_contrast) if isinstance(source, Path) else source
        image = ImageOps.fit(image, (self.size, self.size), Image.Resampling.BILINEAR)
        if self.augment:
            # The trainer seeds `random` for each batch, so the augmentation is the same with any number of workers,
            # and after a resume.
            x, y = (round(random.uniform(-0.06, 0.06) * self.size) for _ in range(2))
            image = image.rotate(random.uniform(-10, 10), Image.Resampling.BILINEAR, translate=(x, y))
            if self.flip and random.random() < 0.5:
                image = ImageOps.mirror(image)
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255, label


def _hold_out_by_hash(samples: Sequence[Any], fraction: float) -> tuple[list[Sample], list[Sample]]:
    """Return the remaining samples and the held-out ones. Adding or renaming files moves no other to validation."""
    is_held_out = image_files.choose_held_out(samples, fraction)
    remaining = [sample for sample, is_out in zip(samples, is_held_out, strict=True) if not is_out]
    return remaining, list(itertools.compress(samples, is_held_out))


def _hold_out(samples: Sequence[Sample], fraction: float) -> tuple[list[Sample], list[Sample]]:
    """Hold out a fraction of each class, and return the remaining samples and the held-out ones.

    The split ignores the run's seed, so that runs with different seeds are evaluated on the same images. It suits
    only data that never changes, as the digits. Recipe format 1 uses it for a folder too.
    """
    by_class: dict[int, list[Sample]] = {}
    for sample in random.Random(0).sample(samples, len(samples)):
        _, label = sample
        by_class.setdefault(label, []).append(sample)
    remaining, held_out = [], []
    for members in by_class.values():
        count = round(fraction * len(members))
        if fraction > 0:
            count = max(count, 1)
        count = min(count, len(members) - 1)  # Every class keeps an image to train on.
        held_out += members[:count]
        remaining += members[count:]
    return remaining, held_out
