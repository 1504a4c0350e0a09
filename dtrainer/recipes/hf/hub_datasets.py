"""Sources that name a dataset, such as "org/name", "org/name:test" or "org/name:subset:train"."""

from __future__ import annotations

import os
import re
from pathlib import Path

from dtrainer.errors import UsageError
from dtrainer.recipes.hf import files

_NAME = re.compile(r"[^:]+(:[\w.-]+){1,2}|[\w-]+(/[\w.-]+)?")


def is_name(source: str) -> bool:
    return bool(_NAME.fullmatch(source)) and files.suffix_of(Path(source)) not in files.SUFFIXES


def download(source: str) -> list[Path]:
    """Return the dataset's arrow files, which are in the cache of `datasets`."""
    import datasets

    name, *choices = source.split(":")
    *subset, split = choices or ["train"]
    try:
        dataset = datasets.load_dataset(os.path.expanduser(name), *subset, split=split)
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise UsageError(f"{source} is no file or folder, and cannot be loaded as a dataset: {error}") from None
    return [Path(each["filename"]) for each in dataset.cache_files]
