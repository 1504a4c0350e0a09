"""Gives a tokenizer the chat template that the user names."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import Any

import jinja2

from dtrainer.errors import UsageError
from dtrainer.recipes.hf.loading import load_tokenizer


def with_template(tokenizer: Any, choice: str) -> Any:
    """Return a copy of the tokenizer. `choice` is a template's text, a file with one, or a model that has one."""
    tokenizer = copy.deepcopy(tokenizer)
    if "{{" in choice or "{%" in choice:
        tokenizer.chat_template = choice
    elif os.path.isfile(os.path.expanduser(choice)) or choice.endswith((".jinja", ".j2", ".txt")):
        tokenizer.chat_template = _read(Path(choice).expanduser())
    else:
        _take_from(load_tokenizer(choice), tokenizer)
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "?"}], tokenize=False)
    except jinja2.TemplateSyntaxError as error:
        raise UsageError(f"Line {error.lineno} of chat_template is not valid Jinja: {error.message}") from None
    except (jinja2.TemplateError, TypeError):
        pass  # It may need other messages, or arguments. If it fits no record, the error names one.
    return tokenizer


def _read(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"Cannot read the chat template {path}: {error}.") from None
    if path.suffix == ".json" or "messages" not in text:
        raise UsageError(f"{path} is no Jinja template of messages. Name such a file, or a model's folder.")
    return text


def _take_from(other: Any, tokenizer: Any) -> None:
    """The template's tokens come with it."""
    if other.chat_template is None:
        raise UsageError(f"{other.name_or_path} has no chat template. Name an instruction-tuned model.")
    tokenizer.chat_template = other.chat_template
    source = str(other.chat_template)
    known = tokenizer.get_added_vocab()
    added = [token for _, token in sorted(other.added_tokens_decoder.items())]
    tokenizer.add_tokens(
        [each for each in added if each.content.strip() and each.content in source and each.content not in known]
    )


def check_arguments(tokenizer: Any, arguments: dict[str, Any]) -> None:
    """A template passes over an argument that it does not know."""
    for name in arguments:
        if name not in str(tokenizer.chat_template or ""):
            raise UsageError(f"chat_template_kwargs has {name!r}, which the chat template does not use. Correct it.")
