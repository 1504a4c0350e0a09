"""Renders messages with a tokenizer's chat template, as `apply_chat_template` does at inference."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import jinja2

from dtrainer.recipes.hf.chat.conversation import Untrainable

MARK = "\ufdd0"
OTHER_MARK = "\ufdd1"
"""Unicode keeps these for a program's own use. They take the place of text, to find where a template puts that."""

REMEDY = "Change the record, or set chat_template to a template that can show it"


class Template:
    """A chat template with its arguments.

    Args:
        tokenizer: It has the template.
        tokens: Matches the tokenizer's added tokens, with which templates frame the messages.
        arguments: For `apply_chat_template`, such as `tools` and `enable_thinking`.
    """

    def __init__(self, tokenizer: Any, tokens: re.Pattern[str], arguments: dict[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.tokens = tokens
        self.arguments = arguments

    def with_arguments(self, **more: Any) -> Template:
        return Template(self.tokenizer, self.tokens, self.arguments | more)

    def render(self, messages: list[dict[str, Any]], as_prompt: bool = False) -> str:
        try:
            # A batch may hold an empty conversation, which is what comes before an assistant's greeting.
            (text,) = self.tokenizer.apply_chat_template(
                [messages], tokenize=False, add_generation_prompt=as_prompt, **self.arguments
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise Untrainable(f"does not fit the chat template: {str(error).rstrip('.')}. {REMEDY}") from None
        return text

    def try_render(self, messages: list[dict[str, Any]], as_prompt: bool = False) -> str:
        """Return "" if the template refuses the messages."""
        try:
            return self.render(messages, as_prompt)
        except Untrainable:
            return ""


def left_out(what: str) -> Untrainable:
    return Untrainable(f"does not fit the chat template: it leaves out {what}. {REMEDY}")


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches the longest of these texts. Without any, it never matches."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
