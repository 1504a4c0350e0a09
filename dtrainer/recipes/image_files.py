"""Finds, reads and splits the files of the image recipe."""

from __future__ import annotations

import os
import unicodedata
import warnings
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from dtrainer.errors import UsageError
from dtrainer.recipes import folders, held_out

Classes = dict[str, list[Path]]
"""Each class's image files, by its name."""

_SUFFIXES = (".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_NOTE_SUFFIXES = (".aae", ".csv", ".html", ".json", ".jsonl", ".md", ".tsv", ".txt", ".xml", ".xmp", ".yaml", ".yml")
"""Those of captions, annotations and the like. Any other file might be an image in a format that cannot be read."""
_HASHED_BYTES = 2**15
_MIN_LEVELS = 32


def find_classes(folder: str, without: Collection[tuple[int, int]] = ()) -> Classes:
    """Return the classes and their files, in an order that is the same on every machine.

    Args:
        folder: It has a subfolder for each class.
        without: The identities of files to leave out. A subfolder that has only those is no class.
    """
    root = _root_of(folder)
    entries = folders.visible_in(root)
    notes = [path for path in entries if not path.is_dir()]
    found: Classes = {}
    class_folders = []
    for subfolder in filter(Path.is_dir, entries):
        paths = list(folders.files_under(subfolder, parents=(root.resolve(),)))
        images = [path for path in paths if path.suffix.lower() in _SUFFIXES]
        kept = [path for path in images if not without or folders.identity(path) not in without]
        if images and not kept and _is_split(subfolder):
            continue
        notes += _check_are_notes([path for path in paths if path.suffix.lower() not in _SUFFIXES])
        if images and not kept:
            raise UsageError(f"All images in {subfolder} are also in val or test, which leaves none to train on.")
        class_folders.append(subfolder)
        # macOS writes "é" as "e" and an accent, and other systems as one character.
        found.setdefault(unicodedata.normalize("NFC", subfolder.name), []).extend(kept)
    _refuse_splits(root, class_folders)
    _check_has_images(root, found)
    if notes:
        names = folders.join(sorted(path.relative_to(root) for path in notes), limit=4)
        warnings.warn(f"Skipped files in {root} that are not images in a class's subfolder: {names}.", stacklevel=1)
    return dict(sorted(found.items()))


def find_classes_in_format_1(folder: str) -> Classes:
    """Every subfolder is a class, under its name as it is written, and all files that are no images are skipped."""
    root = _root_of(folder)
    found = {
        subfolder.name: [path for path in folders.files_under(subfolder) if path.suffix.lower() in _SUFFIXES]
        for subfolder in filter(Path.is_dir, folders.visible_in(root))
    }
    _check_has_images(root, found)
    return found


def _root_of(folder: str) -> Path:
    root = folders.local_path(folder)
    if not root.is_dir():
        raise UsageError(f"{root} is not a folder; expected one with a subfolder of images for each class.")
    return root


def _check_are_notes(paths: list[Path]) -> list[Path]:
    if unknown := [path for path in paths if path.suffix.lower() not in _NOTE_SUFFIXES]:
        raise UsageError(
            f"Cannot read {folders.join(unknown, limit=4)}; expected images that end in {', '.join(_SUFFIXES)}. "
            "Convert those files, or move them away."
        )
    return paths


def _check_has_images(root: Path, found: Classes) -> None:
    if not found:
        raise UsageError(f"{root} has no subfolders; expected one for each class, as in {root / 'cat' / '1.jpg'}.")
    if empty := [name for name, paths in found.items() if not paths]:
        raise UsageError(
            f"{root} has no images under {folders.join(empty)}; expected files that end in {', '.join(_SUFFIXES)}. "
            "Add some, or remove the subfolder."
        )


def _is_split(folder: Path) -> bool:
    return bool(folders.splits_in(folder.name))


def _refuse_splits(root: Path, class_folders: list[Path]) -> None:
    """A class may be called "train" or "test_tube". It is a split if most have such names, or if it holds classes."""
    names = {folder.name for folder in class_folders}
    splits = list(filter(_is_split, class_folders))
    kinds = {folders.splits_in(folder.name) for folder in splits}
    are_most = 2 * len(splits) > len(class_folders) and (len(kinds) > 1 or len(class_folders) == 1)
    inner_names = [path.name for split in splits for path in folders.visible_in(split) if path.is_dir()]
    if are_most or names.intersection(inner_names) or len(set(inner_names)) < len(inner_names):
        raise UsageError(
            f"{root} has folders of splits, which are no classes: {folders.join([each.name for each in splits])}. "
            f"Give each by itself, as in train={root / 'train'} and val={root / 'val'}."
        )


def choose_held_out(samples: Sequence[tuple[Path, int]], val_share: float) -> list[bool]:
    """Return for each file and its label whether it is held out. Every class keeps an image to train on."""
    if not val_share:
        return [False] * len(samples)
    with ThreadPoolExecutor(16) as threads:  # They overlap the waits of a network file system.
        parts = [samples[start : start + 256] for start in range(0, len(samples), 256)]
        hashes = np.concatenate(list(threads.map(lambda part: [_hash_of(path) for path, _ in part], parts)))
    labels = np.array([label for _, label in samples])
    largest = np.zeros(labels.max() + 1)
    np.maximum.at(largest, labels, hashes)
    may_go = ~np.isin(hashes, largest)
    is_held_out = np.zeros(len(samples), dtype=bool)
    is_held_out[may_go] = held_out.choose(hashes[may_go], val_share)
    return is_held_out.tolist()


def _hash_of(path: Path) -> float:
    """Hash the file's size and its middle. That tells images apart, and is quick for large ones."""
    try:
        with path.open("rb", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - _HASHED_BYTES, 0) // 2)
            return held_out.hash_of(b"%d:" % size + file.read(_HASHED_BYTES))
    except OSError as error:
        raise UsageError(f"Cannot read the image {path}: {error.strerror}. Replace or remove it.") from None


def read_image(path: Path, keeps_contrast: bool = True) -> Image.Image:
    """Read an image as RGB, the way a viewer shows it: rotated by its EXIF data, and white where it is transparent.

    Args:
        path: The file.
        keeps_contrast: Stretch a 16-bit image that uses little of its range. Recipe format 1 does not.
    """
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode == "F":
            raise ValueError("its pixels are floats, which have no fixed range")
        if image.mode.startswith("I"):
            image = Image.fromarray(_to_8_bits(np.asarray(image), keeps_contrast))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UsageError(f"Cannot read the image {path}: {error}. Replace or remove it.") from None


def _to_8_bits(pixels: np.ndarray, keeps_contrast: bool) -> np.ndarray:
    """Keep the upper 8 of 16 bits. If few grey levels would remain, as with a 12-bit sensor, stretch the range."""
    low = int(pixels.min())
    high = int(pixels.max())
    would_lose_contrast = high - low < 256 * _MIN_LEVELS or low < 0 or high >= 2**16
    if keeps_contrast and would_lose_contrast and high > low:
        return np.rint((pixels - float(low)) * 255 / (high - low)).astype(np.uint8)
    return (pixels // 256).clip(0, 255).astype(np.uint8)
