"""The folders in which tokens are kept from one launch to the next."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import filelock
import huggingface_hub

from dtrainer.errors import UsageError
from dtrainer.recipes import folders
from dtrainer.recipes.hf.files import naming_errors

_VERSION = 4
"""Raise it when the same inputs give other tokens or other files."""
_CLOCK_TICK_S = 2.0
"""On the coarsest file systems, two writes within this time may leave a file with the same timestamps."""
_RULES: weakref.WeakKeyDictionary[Any, tuple[str, str]] = weakref.WeakKeyDictionary()


def root(cache_dir: Path | str | None) -> Path:
    if cache_dir:
        return Path(cache_dir).expanduser()
    return Path(huggingface_hub.constants.HF_ASSETS_CACHE) / "dtrainer"


def folder_for(cache_dir: Path | str | None, kind: str, files: list[Path], tokenizer: Any, *settings: Any) -> Path:
    """Return the folder for these inputs. Its name has a hash of the files' contents.

    Reading the files takes long, so the folder gets a marker with their inodes and timestamps. While those stay the
    same, the marker finds the folder. They include the ctime, which every write changes and no program can set back.
    """
    paths = [str(file.resolve()) for file in files]
    formats = [file.suffixes for file in files]
    inputs = [_VERSION, paths, formats, _hash_of_rules(rules_of(tokenizer)), tokenizer.special_tokens_map, settings]
    prefix = f"{kind}-{short_hash(inputs)}"

    stats = [folders.stat(file) for file in files]
    marker = f".files-{short_hash([(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in stats])}"
    for found in root(cache_dir).glob(f"{prefix}-*/{marker}"):
        return found.parent

    is_settled = all(abs(time.time() - each.st_ctime) > _CLOCK_TICK_S for each in stats)
    folder = root(cache_dir) / f"{prefix}-{short_hash([_hash_of_file(file) for file in files])}"
    if is_settled:
        with suppress(OSError):  # A cache that is read-only can still be used.
            folder.mkdir(parents=True, exist_ok=True)
            (folder / marker).touch()
    return folder


def short_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


_hash_of_rules = functools.lru_cache(maxsize=1)(short_hash)


def _hash_of_file(path: Path) -> str:
    digest = hashlib.sha256()
    with naming_errors(path), path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def backend_of(tokenizer: Any) -> Any:
    if not tokenizer.is_fast:
        raise UsageError(f"{tokenizer.name_or_path} has a tokenizer in Python; expected one with a tokenizer.json.")
    return tokenizer.backend_tokenizer


def rules_of(tokenizer: Any) -> str:
    """Return the tokenizer's vocabulary and rules as JSON. That is slow, so it is kept until the tokenizer changes."""
    backend = backend_of(tokenizer)
    added_tokens = sorted(backend.get_added_tokens_decoder().items())
    changeable = repr([added_tokens, backend.normalizer, backend.pre_tokenizer, backend.post_processor])
    if tokenizer not in _RULES or _RULES[tokenizer][0] != changeable:
        # Each call of the tokenizer leaves its own padding and truncation in the description.
        rules = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
        _RULES[tokenizer] = (changeable, json.dumps(rules, sort_keys=True))
    return _RULES[tokenizer][1]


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
