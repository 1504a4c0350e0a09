"""Writes a self-contained HTML page about one run or several.

`runs` reads the run folders, `curves` downsamples each metric, `charts` draws them, and `page` lays out the HTML.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

from dtrainer.storage import Location, Storage, Url, open_storage, parse_location

__all__ = ["write_report"]

_PAGE_NAME = "report.html"
_START_OF_PAGE = re.compile(rb'<!doctype html>\n<html lang="en"><head>.*? - dtrainer report</title>', re.DOTALL)
_CHECKSUM = re.compile(rb"<!-- crc32 (\d+) -->")
"""It follows the page, and shows whether that has been edited."""


def write_report(run_dirs: Sequence[Location]) -> Location:
    """Write `report.html`, with the curves, timings and settings of the given runs.

    Args:
        run_dirs: The run folders to compare. The page is written into the first. The runs may still be training.

    Returns:
        The path of the page, or its URL as a string.

    Raises:
        ValueError: matplotlib is missing, a folder is not a readable run folder, the page cannot be written, or
            `report.html` exists and is not a report of dtrainer's.
    """
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError(
            "The report needs the package matplotlib, which is not installed. "
            "Install dtrainer's report extra: in its source folder, run pip install '.[report]'."
        )
    if isinstance(run_dirs, str | Path) or not run_dirs:
        raise ValueError(f"Got {run_dirs!r}; expected a list of run folders, such as [Path('runs/a')].")

    # Imported late, because matplotlib is optional.
    from dtrainer.report.page import render_page
    from dtrainer.report.runs import read_runs

    page = render_page(read_runs([parse_location(run_dir) for run_dir in run_dirs]))
    storage = open_storage(run_dirs[0])
    _write_page(storage, page)
    return parse_location(storage.location(_PAGE_NAME))


def _write_page(storage: Storage, page: str) -> None:
    """Replace the page atomically.

    `Storage.write` expects one writer for each name, but several processes may write a report at once, such as the
    ranks of a script. So each writes under a name of its own, and then renames the file. A bucket needs no such help.
    """
    own_name = _PAGE_NAME if isinstance(storage.address, Url) else f".report-{os.getpid()}.html"
    try:
        _check_replaceable(storage)
        with storage.write(own_name) as file:
            # A file name or a command line may contain bytes that are not valid UTF-8.
            data = page.encode("utf-8", errors="backslashreplace")
            file.write(data + b"<!-- crc32 %d -->" % zlib.crc32(data))
        if own_name != _PAGE_NAME:
            storage.rename(own_name, _PAGE_NAME)
    except OSError as error:
        with contextlib.suppress(OSError):
            storage.delete(own_name)
        raise ValueError(
            f"Could not write {storage.location(_PAGE_NAME)}: {error.strerror}. "
            "The page goes into the first run folder, so list a writable one first."
        ) from error


def _check_replaceable(storage: Storage) -> None:
    if not storage.exists(_PAGE_NAME):
        return
    with storage.read(_PAGE_NAME) as file:
        data = file.read()
    checksum = _CHECKSUM.search(data)
    is_edited = checksum and zlib.crc32(data[: checksum.start()] + data[checksum.end() :]) != int(checksum[1])
    if is_edited or not _START_OF_PAGE.match(data[:4096]):
        raise ValueError(
            f"{storage.location(_PAGE_NAME)} exists, and dtrainer report did not write it as it is. "
            "Move it, or list another run folder first."
        )
