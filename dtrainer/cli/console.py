"""Prints each notice and error once, although every rank runs the command line."""

from __future__ import annotations

import fcntl
import json
import os
import sys
from pathlib import Path

from dtrainer.redaction import redact_message


def is_first_rank() -> bool:
    """Return whether this process is rank 0. This works before there is a process group."""
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    """Print a notice to stderr, on rank 0 only."""
    if is_first_rank():
        print(redact_message(text), file=sys.stderr, flush=True)


def show(text: object, end: str = "\n") -> None:
    """Print a result to stdout. Its reader may have seen enough, as in `dtrainer --help | head`."""
    try:
        print(text, end=end, flush=True)
    except BrokenPipeError:
        # Python flushes stdout again when it exits.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


def printable(text: object) -> str:
    """Escape control characters other than newlines, so that text from a file cannot send commands to the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text))


def print_error_once(message: str) -> None:
    """Print an error, unless another rank on this machine has already printed it.

    Leaving this to rank 0 would lose errors: it may not have the same one, and torchrun kills all ranks as soon as
    one exits. There may be no process group yet either. So the ranks list what they have printed in a locked file,
    in the folder that torchrun made for this attempt.
    """
    message = redact_message(message)
    rank = f"[rank {os.environ['RANK']}] " if "RANK" in os.environ else ""
    line = f"{rank}dtrainer: error: {printable(message)}\n"
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if not error_file:
        sys.stderr.write(line)
        return
    printed_errors = Path(error_file).parent.parent / "dtrainer-errors.jsonl"
    try:
        with printed_errors.open("a+", encoding="ascii") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            file.seek(0)
            # A RankError quotes the error of the rank that failed, so one message may contain the other.
            if not any(message in printed or printed in message for printed in map(json.loads, file)):
                print(line, end="", file=sys.stderr, flush=True)
                print(json.dumps(message), file=file, flush=True)
    except OSError:
        sys.stderr.write(line)
