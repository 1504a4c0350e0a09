"""Classifies images with a small convolutional net: scikit-learn's digits, or a folder of your own.

dtrainer --model dtrainer.recipes.images.ImageClassifier --data dtrainer.recipes.images.Digits \\
    --trainer.max_epochs 10 --trainer.run_dir runs/images
"""

from __future__ import annotations

import os
import random
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics.classification import MulticlassAccuracy

import dtrainer as dt
from dtrainer.errors import UsageError

_INSTALL = "Install dtrainer's images extra: in its source folder, run pip install '.[images]'."

try:
    from PIL import Image, ImageOps
except ModuleNotFoundError:
    raise UsageError(f"This recipe needs Pillow. {_INSTALL}") from None

Batch = tuple[Tensor, Tensor]
"""Images and their labels."""
Sample = tuple[Path | Image.Image, int]
"""An image or its file, and its label."""

_SUFFIXES = (".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_SYSTEM_NAMES = ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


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


def _convolution(channels_in: int, channels_out: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(channels_in, channels_out, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(channels_out), nn.ReLU())


class _ImageData(dt.DataModule):
    """Builds the loaders. A subclass's `setup` fills `samples` for "train", "val" and "test"."""

    samples: dict[str, list[Sample]]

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
            _Images(self.samples[phase], self.size, augment=phase == "train", flip=self.flip),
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
        val: A folder with the same layout to validate on. By default a part of each class in train is held out.
        test: A folder with the same layout to test on.
        val_share: The fraction of each class to hold out if there is no val. 0 turns validation off.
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
        found = _find_images(self.train)
        self.classes = list(found)
        train, val = _hold_out(self._label(found), 0 if self.val else self.val_share)
        self.samples = {
            "train": train,
            "val": self._label(_find_images(self.val)) if self.val else val,
            "test": self._label(_find_images(self.test)) if self.test else [],
        }

    def _label(self, found: dict[str, list[Path]]) -> list[Sample]:
        """Pair each file with the label that its class has in the training folder."""
        labels = {name: label for label, name in enumerate(self.classes)}
        if unknown := [name for name in found if name not in labels]:
            raise UsageError(
                f"{self.train} has no class named {_join(unknown)}, but val or test does. Its classes are "
                f"{_join(self.classes)}. Give the subfolders the same names."
            )
        return [(path, labels[name]) for name, paths in found.items() for path in paths]


class _Images(Dataset[tuple[Tensor, int]]):
    """Loads, crops and optionally augments each image, and returns it as a tensor with values from 0 to 1."""

    def __init__(self, samples: Sequence[Sample], size: int, augment: bool, flip: bool) -> None:
        self.samples = samples
        self.size = size
        self.augment = augment
        self.flip = flip

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        source, label = self.samples[index]
        image = read_image(source) if isinstance(source, Path) else source
        image = ImageOps.fit(image, (self.size, self.size), Image.Resampling.BILINEAR)
        if self.augment:
            # The trainer seeds `random` for each batch, so the augmentation is the same with any number of workers,
            # and after a resume.
            x, y = (round(random.uniform(-0.06, 0.06) * self.size) for _ in range(2))
            image = image.rotate(random.uniform(-10, 10), Image.Resampling.BILINEAR, translate=(x, y))
            if self.flip and random.random() < 0.5:
                image = ImageOps.mirror(image)
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255, label


def read_image(path: Path) -> Image.Image:
    """Read an image as RGB, the way a viewer shows it: rotated by its EXIF data, and white where it is transparent."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode == "F":
            raise ValueError("its pixels are floats, which have no fixed range")
        if image.mode.startswith("I"):
            # Scale 16-bit pixels to 8 bits. Pillow's `convert` would clip them instead.
            image = Image.fromarray((np.asarray(image) // 256).clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UsageError(f"Cannot read the image {path}: {error}. Replace or remove it.") from None


def _find_images(folder: str) -> dict[str, list[Path]]:
    """Return each class's image files by its name, in an order that is the same on every machine."""
    if "://" in str(folder):
        raise UsageError(f"{folder.partition(':')[0]}://... is a URL; expected a local folder. Download it first.")
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise UsageError(f"{root} is not a folder; expected one with a subfolder of images for each class.")
    found: dict[str, list[Path]] = {name: [] for name in _visible(os.listdir(root)) if (root / name).is_dir()}
    skipped = []
    for path in _files_under(root):
        if path.parent != root and path.suffix.lower() in _SUFFIXES:
            found[path.relative_to(root).parts[0]].append(path)
        else:
            skipped.append(path.relative_to(root))
    if not found:
        raise UsageError(f"{root} has no subfolders; expected one for each class, as in {root / 'cat' / '1.jpg'}.")
    if empty := [name for name, paths in found.items() if not paths]:
        raise UsageError(
            f"{root} has no images under {_join(empty)}; expected files that end in {', '.join(_SUFFIXES)}. "
            "Add some, or remove the subfolder."
        )
    if skipped:
        warnings.warn(
            f"Skipped files in {root} that are not images in a class's subfolder: {_join(skipped, limit=4)}.",
            stacklevel=2,
        )
    return found


def _files_under(folder: Path) -> Iterator[Path]:
    for name in _visible(os.listdir(folder)):
        path = folder / name
        if path.is_dir():
            yield from _files_under(path)
        else:
            yield path


def _visible(names: list[str]) -> list[str]:
    """Sort the names, and drop hidden files and those that operating systems leave behind."""
    return sorted(name for name in names if not name.startswith(".") and name not in _SYSTEM_NAMES)


def _join(items: Sequence[object], limit: int = 8) -> str:
    """Join the first `limit` items for a message, and say how many more there are."""
    text = ", ".join(str(item) for item in items[:limit])
    return f"{text} and {len(items) - limit} more" if len(items) > limit else text


def _hold_out(samples: Sequence[Sample], fraction: float) -> tuple[list[Sample], list[Sample]]:
    """Hold out a fraction of each class, and return the remaining samples and the held-out ones.

    The split ignores the run's seed, so that runs with different seeds are evaluated on the same images.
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
