"""Finds one turn's prompt, and the text that the assistant generates after it.

The prompt is what the template gives at inference. The answer is usually the rest of the template's text for the
conversation through that answer. But that text may lack the reasoning, or show the prompt in another way.
"""

from __future__ import annotations

import dataclasses
import os
import re
from collections import Counter
from typing import Any, NamedTuple

from dtrainer.recipes.hf.chat.conversation import Message, Untrainable
from dtrainer.recipes.hf.chat.dialect import Dialect
from dtrainer.recipes.hf.chat.endings import Endings
from dtrainer.recipes.hf.chat.template import MARK, OTHER_MARK, Template, left_out

_REASONING_TAG = re.compile("</?think>")


class Turn(NamedTuple):
    prompt: str
    answer: str
    stop: str
    """The token that `answer` ends with."""


class Turns:
    def __init__(self, template: Template, dialect: Dialect, endings: Endings) -> None:
        self.template = template
        self.dialect = dialect
        self._endings = endings

    def find(self, earlier: list[dict[str, Any]], message: Message, number: int) -> Turn:
        """`earlier` are the messages before it, in the template's dialect. `number` is for error messages."""
        prompt = self.template.render(earlier, as_prompt=True)
        if message.reasoning and prompt.rstrip().endswith("</think>"):
            raise _reasoning_is_off(number)
        text = self._as_the_template_writes_it(earlier, prompt, message)
        if text is None:
            text = self._with_own_reasoning(earlier, prompt, message, number)
        _check_is_whole(text, message, number)
        return Turn(prompt, *self._endings.finish(text, bool(message.calls)))

    def _as_the_template_writes_it(self, earlier: list[dict[str, Any]], prompt: str, message: Message) -> str | None:
        """Return None unless the template's text continues the prompt, and has the reasoning."""
        if not message.reasoning:
            opening, text = self._compare(earlier, prompt, message)
            stays_open = prompt.rstrip().endswith("<think>") and "</think>" not in text
            if not (opening.strip() or stays_open):
                return text
            if not self.dialect.reasoning_key:
                return None
        # Without reasoning, the mark alone makes the template close the reasoning that its prompt has opened.
        opening, text = self._compare(earlier, prompt, _with_marked_reasoning(message))
        opens_again = prompt.rstrip().endswith("<think>") and text.lstrip().startswith("<think>")
        return text.replace(MARK, "") if MARK in text and not (opening.strip() or opens_again) else None

    def _with_own_reasoning(self, earlier: list[dict[str, Any]], prompt: str, message: Message, number: int) -> str:
        without_reasoning = dataclasses.replace(message, reasoning="", tagged_reasoning="")
        opening, text = self._compare(earlier, prompt, without_reasoning)
        before, after = self.dialect.reasoning_frame
        reasoning = self.dialect.frame_reasoning(message)
        if prompt.rstrip().endswith(before.strip()):  # The prompt has opened the reasoning, so the answer closes it.
            reasoning = (reasoning or before + after).lstrip().removeprefix(before.strip())
            if prompt != prompt.rstrip():
                reasoning = reasoning.removeprefix("\n")
        elif message.reasoning and opening.strip():
            raise _reasoning_is_off(number)
        return reasoning + text.removeprefix(after.strip()) if reasoning else text

    def _compare(self, earlier: list[dict[str, Any]], prompt: str, message: Message) -> tuple[str, str]:
        """Return the rest of the prompt, and of the text through the answer, from where the two differ."""
        written = self.dialect.write(message)
        text = self.template.render([*earlier, written])
        if text.startswith(prompt):
            return "", text[len(prompt) :]
        if earlier:
            # The template may show earlier messages in another way once an answer follows. Only what comes after the
            # last of them is compared.
            marked = [*earlier[:-1], _ending_with(earlier[-1], OTHER_MARK, self.dialect)]
            prompt = self.template.render(marked, as_prompt=True).rpartition(OTHER_MARK)[2]
            text = self.template.render([*marked, written]).rpartition(OTHER_MARK)[2]
        shared = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071
        for token in (*self.template.tokens.finditer(prompt), *_REASONING_TAG.finditer(prompt)):
            if token.start() < shared < token.end():
                shared = token.start()
        return prompt[shared:], text[shared:]


def _reasoning_is_off(number: int) -> Untrainable:
    return Untrainable(
        f"has reasoning in message {number}, and the template's prompt leaves no place for it. Turn reasoning on in "
        "chat_template_kwargs, or remove it from the record"
    )


def _with_marked_reasoning(message: Message) -> Message:
    """The mark follows the text itself, so that a template still strips the space around that."""
    marked = message.reasoning + MARK
    inside, tag, space = message.tagged_reasoning.rpartition("</think>")
    tagged = inside.rstrip() + MARK + inside[len(inside.rstrip()) :] + tag + space if tag else ""
    return dataclasses.replace(message, reasoning=marked, tagged_reasoning=tagged)


def _ending_with(written: dict[str, Any], mark: str, dialect: Dialect) -> dict[str, Any]:
    content = written["content"]
    if dialect.content_as_parts:
        return {**written, "content": [{**content[0], "text": content[0]["text"] + mark}]}
    return {**written, "content": f"{content}{mark}"}


def _check_is_whole(text: str, message: Message, number: int) -> None:
    if message.content not in text and "".join(message.content.split()) not in "".join(text.split()):
        raise left_out(f"{'the text beside the tool calls' if message.calls else 'text'} of message {number}")
    if any(text.count(name) < count for name, count in Counter(call.name for call in message.calls).items()):
        raise left_out(f"tool calls of message {number}")
