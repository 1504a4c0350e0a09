"""The folders in which tokens are kept from one launch to the next."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import filelock
import huggingface_hub

from dtrainer.errors import UsageError

_VERSION = 1
"""Raise it when the same inputs give other tokens or other files."""


def folder_for(cache_dir: Path | str | None, kind: str, files: list[Path], tokenizer: Any, *settings: Any) -> Path:
    """Return the folder for these inputs. A file is known by its path, size and time, since reading it takes long."""
    if not tokenizer.is_fast:
        raise UsageError(f"{tokenizer.name_or_path} has a tokenizer in Python; expected one with a tokenizer.json.")
    try:
        stats = [(str(file.resolve()), (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files]
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from None
    # Each call of the tokenizer leaves its own padding and truncation in the description.
    rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    inputs = json.dumps([_VERSION, stats, rules, tokenizer.special_tokens_map, settings], sort_keys=True, default=str)
    root = Path(cache_dir).expanduser() if cache_dir else Path(huggingface_hub.constants.HF_ASSETS_CACHE) / "dtrainer"
    return root / f"{kind}-{hashlib.sha256(inputs.encode()).hexdigest()[:20]}"


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Wait until no other machine or job writes to the folder, and keep them out during the `with` block."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / ".lock"):
            yield
    except OSError as error:
        raise UsageError(f"Cannot write the tokens to {folder}: {error}. Make room, or set cache_dir.") from None


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that gets this name once it is whole and on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
