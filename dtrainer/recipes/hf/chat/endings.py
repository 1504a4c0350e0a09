"""Finds the token with which the assistant stops.

Most templates write it after each answer. With some, the model stops by writing the token that begins the next role's
turn. If there is neither, it is the tokenizer's end-of-text token. A tool call may have a token of its own.
"""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from dtrainer.recipes.hf.chat.conversation import Message, Untrainable
from dtrainer.recipes.hf.chat.dialect import CALL, QUESTION, Dialect
from dtrainer.recipes.hf.chat.template import MARK, OTHER_MARK, Template


@dataclass(frozen=True)
class Ending:
    stop: str
    """The text of the token."""
    trailer: str = ""
    """What the template writes after the token when the answer is the last message."""
    missing: str | None = None
    """If the template does not write the token: the text to add, which ends with it."""


@dataclass(frozen=True)
class Endings:
    of_text: Ending
    of_calls: Ending

    def finish(self, answer: str, has_calls: bool) -> tuple[str, str]:
        """Take all that follows the prompt in the template's text. Return the generated part, and its stop token."""
        for ending in (self.of_text, self.of_calls):
            kept = answer.removesuffix(ending.trailer).rstrip()
            if ending.missing is None and kept.endswith(ending.stop):
                return kept, ending.stop
        ending = self.of_calls if has_calls else self.of_text
        return answer.removesuffix(ending.trailer) + (ending.missing or ending.stop), ending.stop


def find_endings(template: Template, dialect: Dialect) -> Endings:
    of_text = _ending_of_text(template, dialect)
    return Endings(of_text, _ending_of_calls(template, dialect, of_text))


def _ending_of_text(template: Template, dialect: Dialect) -> Ending:
    def after_mark(*messages: Message, as_prompt: bool = False) -> str:
        return template.render(dialect.write_all(messages), as_prompt).partition(MARK)[2].partition(OTHER_MARK)[0]

    answer = Message("assistant", MARK)
    at_the_end = after_mark(QUESTION, answer)
    before_question = after_mark(QUESTION, answer, Message("user", OTHER_MARK))
    after_question = after_mark(Message("user", MARK), as_prompt=True)

    own = at_the_end
    if after_question and at_the_end.endswith(after_question):
        # The template adds the generation prompt unasked. Only its first token belongs to the turn before it.
        tokens = list(template.tokens.finditer(after_question))
        own = at_the_end.removesuffix(after_question) + (after_question[: tokens[0].end()] if len(tokens) > 1 else "")
    shared = len(os.path.commonprefix([own, before_question]))  # noqa: RUF071
    tokens = list(template.tokens.finditer(own))
    # A token that ends only the whole conversation counts if there is no other.
    if last := _last([token for token in tokens if token.end() <= shared] or tokens):
        return Ending(last[0], trailer=at_the_end[last.end() :])
    if following := template.tokens.search(before_question, shared):
        return Ending(following[0], trailer=at_the_end[shared:], missing=before_question[shared : following.end()])
    if not (end_of_text := template.tokenizer.eos_token):
        raise Untrainable("has an answer that no token would stop. Give the tokenizer an eos_token")
    return Ending(end_of_text, trailer=at_the_end[len(own.rstrip()) :], missing=end_of_text)


def _ending_of_calls(template: Template, dialect: Dialect, of_text: Ending) -> Ending:
    def render(number_of_calls: int, *more: Message) -> str:
        message = Message("assistant", calls=(CALL,) * number_of_calls)
        return template.try_render(dialect.write_all([QUESTION, message, *more]))

    text = render(1)
    kept = text.removesuffix(of_text.trailer).rstrip()
    last = _last(list(template.tokens.finditer(kept)))
    # A token that closes each call cannot be the one that stops, or there could never be two calls.
    if last and last.end() == len(kept) and render(2).count(last[0]) <= text.count(last[0]):
        return Ending(last[0], trailer=text[len(kept) :])
    with_result = render(1, Message("tool", MARK)).partition(MARK)[0]
    if (
        of_text.missing
        and with_result.startswith(kept)
        and (following := template.tokens.search(with_result, len(kept)))
    ):
        return Ending(following[0], trailer=text[len(kept) :], missing=with_result[len(kept) : following.end()])
    return of_text


def _last(tokens: list[re.Match[str]]) -> re.Match[str] | None:
    return tokens[-1] if tokens else None
