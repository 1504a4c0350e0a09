"""Where a file or a folder is: a path on this machine, or a URL in a bucket."""

from __future__ import annotations

import os
import posixpath
import re
from pathlib import Path

from dtrainer.errors import UsageError

# One slash is enough, because `Path` turns "s3://bucket" into "s3:/bucket".
_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+):/+", re.IGNORECASE)
_VARIABLE = re.compile(r"\$([A-Za-z_]\w*|\{[^}]+\}|\(\w+\))")
_BUCKET = re.compile(r"[\w.-]+")


class Url(str):
    """A checked URL such as "s3://bucket/runs/gpt", with the members of `Path` that need no storage."""

    __slots__ = ()

    @property
    def bucket(self) -> str:
        return self.split("/")[2]

    @property
    def key(self) -> str:
        """The part after the bucket's name. It is empty for the bucket itself."""
        return "/".join(self.split("/")[3:])

    @property
    def name(self) -> str:
        return posixpath.basename(self)

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.key)[1]

    @property
    def parent(self) -> Url:
        return Url(posixpath.dirname(self)) if self.key else self

    def with_suffix(self, suffix: str) -> Url:
        return Url(self.removesuffix(self.suffix) + suffix)

    def __truediv__(self, name: str) -> Url:
        return Url(f"{self}/{name}") if name else self


Location = Path | Url


def parse_location(path: str | os.PathLike[str]) -> Location:
    """Return a path with `~` expanded, or a URL. No error repeats a URL, since it may have a password."""
    text = os.fspath(path)
    if not (scheme := _SCHEME.match(text)):
        return local_path(path)
    if scheme[1].lower() != "s3":
        raise UsageError(
            f"{scheme[1]}://... is a URL, and dtrainer's only kind is s3://. Use that for any store that is compatible "
            "with S3, or a local or a mounted folder."
        )
    parts = [part for part in text[scheme.end() :].split("/") if part not in ("", ".")]
    if not parts or not _BUCKET.fullmatch(parts[0]) or ".." in parts or "?" in text or "@" in text:
        raise UsageError(
            "An s3:// URL must be a bucket's name and a path, as in s3://bucket/runs/gpt, without .., ? or @. Set keys "
            "and an endpoint in AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."
        )
    return Url("s3://" + "/".join(parts))


def local_path(path: str | os.PathLike[str]) -> Path:
    """Like `parse_location`, for what must be on a file system. A URL raises `UsageError`."""
    if scheme := _SCHEME.match(os.fspath(path)):
        raise UsageError(
            f"{scheme[1]}://... is a URL; expected a path on a file system. Use a local or a mounted folder."
        )
    expanded = Path(path).expanduser()
    for each in (expanded, *expanded.parents):
        if find_variable(each.name) and not os.path.lexists(each):
            raise variable_error(path)
    return expanded


def find_variable(path: str | os.PathLike[str]) -> str | None:
    """Return the first variable in a path that no shell has expanded, such as "$SCRATCH" from a config."""
    match = _VARIABLE.search(os.fspath(path))
    return match[0] if match else None


def variable_error(path: str | os.PathLike[str]) -> UsageError:
    return UsageError(
        f"The path {path} has the variable {find_variable(path)}, and dtrainer expands none. Write the path out, or "
        "pass it as an option, which your shell expands. If that is really its name, create the folder first."
    )
