"""Joins a conversation's turns into as few passages as possible. A passage becomes one sequence.

A turn joins the passage of the turn before it if its prompt begins with that turn's prompt and answer.

Rendering each turn's whole prompt would take quadratic time. So in a long conversation, neighbouring turns are compared
with only the opening messages and a few recent ones. The result must then equal the whole rendering of the passage's
last turn. If it does not, all turns are rendered whole.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from dtrainer.recipes.hf.chat.conversation import Message, Untrainable
from dtrainer.recipes.hf.chat.template import MARK, left_out
from dtrainer.recipes.hf.chat.turns import Turn, Turns

_RECENT_ANSWERS = 8


@dataclass
class Passage:
    turns: list[Turn]
    """After the first turn, each prompt is only the text that follows the answer before it."""
    last: int
    """The index of the message that is its last answer."""

    def text(self) -> str:
        return "".join(turn.prompt + turn.answer for turn in self.turns)


def find_passages(turns: Turns, messages: Sequence[Message]) -> list[Passage]:
    messages = turns.dialect.with_ids(messages)
    written = [turns.dialect.write(message) for message in messages]
    answers = [index for index, message in enumerate(messages) if message.is_trained]
    opening = next(index for index, message in enumerate(messages) if message.role == "assistant")
    is_greeting = answers[0] == opening and all(message.role != "user" for message in messages[:opening])
    if is_greeting and not turns.template.try_render(written[:opening], as_prompt=True):
        answers = answers[1:]  # The template has no prompt for a greeting, so no model generates one.
    if not answers:
        raise Untrainable("has no answer to a question")

    @functools.lru_cache(maxsize=4)
    def turn(index: int, start: int) -> Turn:
        """Leave out the messages between the opening and `start`."""
        earlier = written[: min(opening, start)] + written[start:index]
        return turns.find(earlier, messages[index], index + 1)

    def join(shortens: bool) -> list[Passage] | None:
        passages = [Passage([turn(answers[0], 0)], answers[0])]
        for number, (previous, index) in enumerate(itertools.pairwise(answers)):
            block = number // _RECENT_ANSWERS if shortens else 0
            start = answers[block * _RECENT_ANSWERS] if block else 0
            before = turn(previous, start)
            now = turn(index, start)
            if now.prompt.startswith(shared := before.prompt + before.answer):
                passages[-1].turns.append(now._replace(prompt=now.prompt[len(shared) :]))
                passages[-1].last = index
            else:
                passages.append(Passage([turn(index, 0)], index))
        joined = [each for each in passages if shortens and len(each.turns) > 1]
        is_right = all(each.text() == "".join(turn(each.last, 0)[:2]) for each in joined)
        return passages if is_right else None

    if len(answers) > _RECENT_ANSWERS + 1:
        with contextlib.suppress(Untrainable):  # The template may refuse only the shortened conversation.
            if passages := join(shortens=True):
                return passages
    passages = join(shortens=False)
    assert passages is not None
    return passages


def check_shows_every_message(turns: Turns, messages: Sequence[Message], passages: list[Passage]) -> None:
    """A template passes over a role that it does not know. The model would learn answers without their reason."""
    marked = turns.dialect.write_all(
        [_marked(message, f"{MARK}{index}{MARK}") for index, message in enumerate(messages)]
    )
    unseen = {index for index in range(passages[-1].last) if not messages[index].is_trained}
    for passage in reversed(passages):
        prompt = turns.template.render(marked[: passage.last], as_prompt=True)
        unseen -= set(map(int, re.findall(f"{MARK}([0-9]+){MARK}", prompt)))
        if not unseen:
            return
    index = min(unseen)
    raise left_out(f"message {index + 1}, whose role is {messages[index].role}")


def _marked(message: Message, mark: str) -> Message:
    calls = tuple(dataclasses.replace(call, name=call.name + mark) for call in message.calls)
    content = message.content if calls else message.content + mark
    return dataclasses.replace(message, content=content, calls=calls, result=None)
