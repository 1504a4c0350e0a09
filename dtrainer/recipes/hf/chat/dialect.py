"""The form in which a template wants its messages.

Templates differ in it, and most pass over what they do not understand. So each form is tried on a short conversation,
and the first is taken in which the template shows everything.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from dtrainer.recipes.hf.chat.conversation import Message, ToolCall
from dtrainer.recipes.hf.chat.messages import REASONING_KEYS
from dtrainer.recipes.hf.chat.template import MARK, OTHER_MARK, Template

QUESTION = Message("user", "?")
CALL = ToolCall("probe", {"key": "value"})
TOOL = {
    "type": "function",
    "function": {
        "name": CALL.name,
        "description": "",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": ""}}},
    },
}
_REASONING_SWITCHES = ("enable_thinking", "thinking")
_TAGGED_RESULT = re.compile("<tool_response>(.*)</tool_response>", re.DOTALL)
_ID_LENGTH = 9
"""The templates that demand ids for calls take only this length."""


@dataclass(frozen=True)
class Dialect:
    content_as_parts: bool = False
    arguments_as_text: bool = False
    needs_ids: bool = False
    results_as_values: bool = False
    """The template writes a tool's result as JSON, so it would put JSON text into quotes."""
    tags_results: bool = False
    """The template writes the tags that a result in Hermes's layout already has."""
    knows_developer: bool = True
    reasoning_key: str | None = None
    """The message's key for the reasoning. Without one, the reasoning begins the content."""
    reasoning_frame: tuple[str, str] = ("<think>\n", "\n</think>\n\n")
    """What goes before and after reasoning that the template does not place itself."""

    def write_all(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        return [self.write(message) for message in self.with_ids(messages)]

    def write(self, message: Message) -> dict[str, Any]:
        is_unknown = message.role == "developer" and not self.knows_developer
        written: dict[str, Any] = {**message.other, "role": "system" if is_unknown else message.role}
        content = message.content
        if message.role == "tool" and self.tags_results and (tagged := _TAGGED_RESULT.fullmatch(content.strip())):
            content = tagged[1].strip()
        if not self.reasoning_key:
            content = self.frame_reasoning(message) + content
        elif message.reasoning:
            written[self.reasoning_key] = message.reasoning
        written["content"] = [{"type": "text", "text": content}] if self.content_as_parts else content
        if message.result is not None and self.results_as_values:
            written["content"] = message.result
        if message.calls:
            written["tool_calls"] = [self._write_call(call) for call in message.calls]
        return written

    def frame_reasoning(self, message: Message) -> str:
        if message.tagged_reasoning and not self.reasoning_key:
            return message.tagged_reasoning
        before, after = self.reasoning_frame
        return before + message.reasoning + after if message.reasoning else ""

    def with_ids(self, messages: Sequence[Message]) -> Sequence[Message]:
        """If the template needs it, give each call an id, and each result the id and the name of its call."""
        if not self.needs_ids:
            return messages
        changed = []
        waiting: deque[ToolCall] = deque()
        for index, message in enumerate(messages):
            if message.calls:
                waiting = deque(
                    dataclasses.replace(call, id=_short_id(call.id or f"{index}.{number}"))
                    for number, call in enumerate(message.calls)
                )
                message = dataclasses.replace(message, calls=tuple(waiting))
            elif message.role == "tool" and waiting:
                call = waiting.popleft()
                call_id = _short_id(message.other.get("tool_call_id") or call.id)
                other = {"name": call.name, **message.other, "tool_call_id": call_id}
                message = dataclasses.replace(message, other=other)
            changed.append(message)
        return changed

    def _write_call(self, call: ToolCall) -> dict[str, Any]:
        arguments = json.dumps(call.arguments, ensure_ascii=False) if self.arguments_as_text else call.arguments
        written = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
        return written if call.id is None else {**written, "id": call.id}


def _short_id(given: Any) -> str:
    given = str(given)
    return given if len(given) == _ID_LENGTH else hashlib.sha256(given.encode()).hexdigest()[:_ID_LENGTH]


def find_dialect(template: Template) -> Dialect:
    def render(dialect: Dialect, *messages: Message) -> str:
        return template.try_render(dialect.write_all(messages))

    def shows_text(dialect: Dialect) -> bool:
        return MARK in render(dialect, Message("user", MARK), Message("assistant", "!"))

    def shows_developer(dialect: Dialect) -> bool:
        return MARK in render(dialect, Message("developer", MARK), QUESTION)

    def shows_calls(dialect: Dialect) -> bool:
        text = render(dialect, QUESTION, Message("assistant", calls=(ToolCall(MARK, CALL.arguments),)), result)
        return MARK in text and OTHER_MARK in text and repr(CALL.arguments) not in text

    def render_result(dialect: Dialect, result: Message) -> str:
        return render(dialect, QUESTION, Message("assistant", calls=(CALL,)), result)

    def shows_json(dialect: Dialect) -> bool:
        as_text = json.dumps([OTHER_MARK], ensure_ascii=False)
        return as_text in render_result(dialect, Message("tool", as_text, result=[OTHER_MARK]))

    result = Message("tool", OTHER_MARK)
    dialect = _first(Dialect(), shows_text, [{"content_as_parts": True}])
    dialect = _first(dialect, shows_developer, [{"knows_developer": False}])
    forms_of_calls = [{"arguments_as_text": True}, {"needs_ids": True}, {"arguments_as_text": True, "needs_ids": True}]
    dialect = _first(dialect, shows_calls, forms_of_calls)
    dialect = _first(dialect, shows_json, [{"results_as_values": True}])
    tags_results = render_result(dialect, result).partition(OTHER_MARK)[0].rstrip().endswith("<tool_response>")
    return _with_form_of_reasoning(dataclasses.replace(dialect, tags_results=tags_results), template)


def _first(dialect: Dialect, works: Callable[[Dialect], bool], changes: Iterable[dict[str, Any]]) -> Dialect:
    """Return the dialect itself if it works, or if none of the changes does."""
    tried = (dataclasses.replace(dialect, **change) for change in ({}, *changes))
    return next(filter(works, tried), dialect)


def _with_form_of_reasoning(dialect: Dialect, template: Template) -> Dialect:
    prompt = template.try_render(dialect.write_all([QUESTION]), as_prompt=True)
    for key in REASONING_KEYS:
        with_key = dataclasses.replace(dialect, reasoning_key=key)
        answer, call, bare_call = (
            template.try_render(with_key.write_all([QUESTION, message])).removeprefix(prompt)
            for message in (
                Message("assistant", "!", reasoning=MARK),
                Message("assistant", reasoning=MARK, calls=(CALL,)),
                Message("assistant", calls=(CALL,)),
            )
        )
        if MARK in call and call.endswith(bare_call):
            # Some templates show reasoning only before a call. That tells how to frame it before any other answer.
            before, _, after = call.removesuffix(bare_call).partition(MARK)
            return dataclasses.replace(with_key, reasoning_frame=(before, after)) if MARK not in answer else with_key
        if MARK in answer or MARK in call:
            return with_key
    return dialect


def find_reasoning_switch(template: Template, dialect: Dialect) -> dict[str, bool]:
    """Return the argument that turns the template's reasoning on, if it is off and the user has not decided."""
    if any(name in template.arguments for name in _REASONING_SWITCHES):
        return {}
    question = dialect.write_all([QUESTION])
    as_it_is = template.try_render(question, as_prompt=True)
    for name in _REASONING_SWITCHES:
        if template.with_arguments(**{name: True}).try_render(question, as_prompt=True) not in ("", as_it_is):
            return {name: True}
    return {}
