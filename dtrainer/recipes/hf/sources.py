"""Finds the files of a source. Each file in a folder is read, or is named in a warning or an error."""

from __future__ import annotations

import glob
import os
import re
import warnings
from pathlib import Path

from dtrainer.errors import UsageError
from dtrainer.recipes import folders
from dtrainer.recipes.hf import files, hub_datasets
from dtrainer.recipes.hf.format_1 import sources as format_1

_DESCRIPTION = re.compile(
    r"(?i:readme|licen[cs]e|copying|copyright|notice|authors|citation|changelog|checksums?|(md5|sha\d+)sums?)"
    r"([_-][A-Z][A-Za-z\d-]*)?(?i:\.(txt|md|rst|cff|bib))?|.*\.(md5|sha\d+|crc)"
)
"""The names of files that tell about the data, such as README.md, LICENSE-MIT and shard.jsonl.sha256."""
_BOOKKEEPING = re.compile(r"(dataset_infos?|dataset_dict|state)\.json|cache-.*\.arrow|_SUCCESS|_(common_)?metadata")
"""The names of files that `datasets` and Spark keep beside the data."""
_TEXT_SPLIT = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev|eval)(_?set|_?data)?[\d_.-]*\.(txt|md)")
"""A title may have such a word too, so in a text file's name it means a split only at the end."""


def find_files(source: str, recipe_format: int, without: str | list[str] | None = None) -> list[Path]:
    """Return the files of a source, in a fixed order.

    Args:
        source: A file, a folder, a pattern such as "data/*.jsonl", or a dataset's name.
        recipe_format: The run's version of the rules.
        without: The validation source, or several. Its files are left out, unless it is the same source.
    """
    source = str(source)
    path = folders.local_path(source)
    if recipe_format == 1:
        return format_1.find_files(source)
    found = _data_files(source)
    for val in without if isinstance(without, list) else [without]:
        if val and os.path.realpath(path) != os.path.realpath(folders.local_path(val)):
            held_out = set(map(folders.identity, _data_files(str(val))))
            found = [file for file in found if folders.identity(file) not in held_out]
        if not found:
            raise UsageError(f"All files of {source} are also in {val}, which is validated on. Give it fewer files.")
    if path.is_dir():
        _refuse_several_splits(path, found)
        _refuse_text_beside_records(path, found)
    return found


def _data_files(source: str) -> list[Path]:
    path = folders.local_path(source)
    if path.is_dir():
        return _choose(source, list(folders.files_under(path)))
    if path.exists():
        return [path]
    if re.search(r"[*?[]", source):
        found = _matches(str(path))
        if found and all(_DESCRIPTION.fullmatch(file.name) for file in found):  # As with "**/README.md".
            return found
        return _choose(source, found)
    if hub_datasets.is_name(source):
        return hub_datasets.download(source)
    raise UsageError(f"Cannot read {path}: No such file or directory.")


def _matches(pattern: str) -> list[Path]:
    """Return the files that match, and those in the folders that match. Brackets may also be part of a name."""
    names = glob.glob(pattern.replace("[", "[[]"), recursive=True) or glob.glob(pattern, recursive=True)
    found: set[Path] = set()
    for path in map(Path, names):
        found.update(folders.files_under(path) if path.is_dir() else [path])
    return sorted(found)


def _choose(source: str, found: list[Path]) -> list[Path]:
    """Return the files that hold data. One that has several paths is returned once."""
    chosen: dict[tuple[int, int], Path] = {}
    left_out = []
    for file in found:
        if _BOOKKEEPING.fullmatch(file.name):
            continue
        identity = folders.identity(file)
        if _DESCRIPTION.fullmatch(file.name) or identity in chosen or not folders.stat(file).st_size:
            left_out.append(file)
        else:
            chosen[identity] = file
    if unknown := [file for file in chosen.values() if files.suffix_of(file) not in files.SUFFIXES]:
        raise UsageError(
            f"{source} has files of an unknown format: {folders.join(unknown, 4)}. The known ones are "
            f"{', '.join(files.SUFFIXES)}. Move the others away, or give a pattern such as 'data/*.jsonl'."
        )
    if not chosen:
        raise UsageError(f"{source} has no files with data; expected names that end in {', '.join(files.SUFFIXES)}.")
    if left_out:
        warnings.warn(
            f"Left out of {source}, since they are empty, describe the data or link to another of its files: "
            f"{folders.join(left_out, 4)}.",
            stacklevel=1,
        )
    return list(chosen.values())


def _splits_of(path: Path) -> tuple[str, ...]:
    if files.is_text(path) and not _TEXT_SPLIT.search(path.name.lower()):
        path = path.parent
    return folders.splits_in(path.as_posix())


def _refuse_several_splits(folder: Path, found: list[Path]) -> None:
    """A file of another split than train may only lie beside files of the same split."""
    examples = {_splits_of(file.relative_to(folder)): file.relative_to(folder) for file in reversed(found)}
    if len(examples) > 1 and any(split != "train" for splits in examples for split in splits):
        remedy = folder / "train" if (folder / "train").is_dir() else f"'{folder / 'train*'}'"
        raise UsageError(
            f"{folder} has files of several splits, such as {folders.join(sorted(examples.values()), 4)}. Name those "
            f"of one, as in {remedy}, or give '{folder / '*'}' to read them all."
        )


def _refuse_text_beside_records(folder: Path, found: list[Path]) -> None:
    texts = [file.relative_to(folder) for file in found if files.is_text(file)]
    if 0 < len(texts) < len(found):
        raise UsageError(
            f"{folder} has files of records and also text files, which may only be notes: {folders.join(texts, 4)}. "
            f"Give a pattern for one kind, such as '{folder / '*.jsonl'}', or '{folder / '*'}' to read them all."
        )
