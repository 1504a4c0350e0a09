"""`dtrainer generate`: one answer, or a chat in the terminal."""

from __future__ import annotations

import json
import math
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from dtrainer.checkpoint import export as exporting
from dtrainer.cli import weights
from dtrainer.cli.console import printable, say, show
from dtrainer.errors import UsageError
from dtrainer.storage import Location

_FILES_OF_SAVED_MODELS = ("adapter_config.json", "generation_config.json", "tokenizer_config.json")


def run(
    source: Location,
    which: str | None,
    prompt: str | None,
    system: str | None,
    tools: Path | None,
    max_new_tokens: int,
    temperature: float,
) -> None:
    if max_new_tokens < 1:
        raise UsageError(f"--max-new-tokens is {max_new_tokens}; expected 1 or more.")
    if not 0 <= temperature < math.inf:
        raise UsageError(f"--temperature is {temperature}; expected 0 or more.")
    schemas = tools and _read_tools(tools)
    model = _load(source, which)
    if schemas:
        model.set_tools(schemas)
    if system is not None:
        model.set_system_prompt(system)

    def answer(text: str) -> None:
        model.answer(text, _write, max_new_tokens, temperature)
        show("")

    if prompt is not None:
        answer(prompt)
        return
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401  # With it, `input` has line editing.
        say(f"Type {'a message' if model.is_chat else 'a text to continue'}. Ctrl-D ends.")
    with suppress(EOFError):
        while True:
            if text := input("> " if is_terminal else "").strip():
                answer(text)


def _read_tools(path: Path) -> Any:
    try:
        tools = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read --tools {path}; expected a JSON file with a list of tools. {error}") from None
    if not isinstance(tools, list):
        raise UsageError(f"--tools {path} has no list; expected what a record has under 'tools'.")
    return tools


def _load(source: Location, which: str | None) -> Any:
    from dtrainer.recipes.answering import Answering

    if isinstance(source, Path) and not which and any((source / name).exists() for name in _FILES_OF_SAVED_MODELS):
        return Answering.from_folder(source)
    checkpoint = weights.read(source, which, prefers_best=True, only=exporting.STATES)
    if checkpoint.reader:
        checkpoint.reader.close()
    if not (state := weights.find_recipe_state(checkpoint)):
        raise UsageError(f"{source} is no run of a recipe for Hugging Face models, so generate cannot build its model.")
    say(f"Using {checkpoint.location}, of step {checkpoint.step}.")
    return Answering.from_checkpoint(checkpoint.location, state)


def _write(text: str) -> None:
    """A model's text must not send commands to the terminal."""
    show("\t".join(map(printable, text.split("\t"))) if sys.stdout.isatty() else text, end="")
