"""Reads a record of preferences as two conversations, in which only the answers that differ have a loss."""

from __future__ import annotations

import dataclasses
import os
import re
from typing import Any

from dtrainer.recipes.hf.chat import layouts
from dtrainer.recipes.hf.chat.conversation import Conversation, Message, Untrainable
from dtrainer.recipes.hf.chat.messages import parse_if_text
from dtrainer.recipes.hf.records import Record, show

_SIDES = ("chosen", "rejected")
_OPENAI_SIDES = ("preferred_output", "non_preferred_output")
_SPEAKER = re.compile(r"(?:^\s*|\r?\n\r?\n)(Human|Assistant): ?")
"""Begins each turn of a transcript, as in the dataset HH-RLHF."""


def read_pair(record: Record) -> tuple[Conversation, Conversation]:
    """Return the chosen conversation and the rejected one. It raises what `read_conversation` does."""
    fields = _from_openai(layouts.read_fields(record))
    if not all(key in fields for key in _SIDES):
        raise Untrainable(f"has the keys {list(record.fields)}; expected 'chosen' and 'rejected'")
    values = [_parse(fields[key], key) for key in _SIDES]
    are_strings = all(isinstance(value, str) for value in values)
    sides = [_read(value, key, "assistant", record.place) for key, value in zip(_SIDES, values, strict=True)]
    prompt = _read_prompt(fields, record.place, lacks_question=sides[0][0].role == "assistant")
    is_text = are_strings and not prompt
    sides = _split_texts(*values) if is_text else [_after_prompt(prompt, each) for each in sides]
    sides = _train_where_they_differ(*sides)
    may_reason = any(message.is_trained and message.reasoning for each in sides for message in each)
    chosen, rejected = (
        dataclasses.replace(
            layouts.complete(fields, each, record.place, are_strings), is_text=is_text, may_reason=may_reason
        )
        for each in sides
    )
    return chosen, rejected


def _from_openai(fields: dict[str, Any]) -> dict[str, Any]:
    """In OpenAI's layout, "input" is an object with the messages and the tools."""
    if "chosen" in fields or not all(key in fields for key in _OPENAI_SIDES):
        return fields
    fields = dict(fields)
    given = parse_if_text(fields.pop("input", None), "under 'input'")
    if not (isinstance(given, dict) and given.get("messages")):
        raise Untrainable(f"has {show(given)} under 'input'; expected an object with 'messages'")
    sides = {ours: fields[theirs] for ours, theirs in zip(_SIDES, _OPENAI_SIDES, strict=True)}
    return fields | sides | {"prompt": given["messages"], "tools": given.get("tools") or fields.get("tools")}


def _parse(value: Any, key: str) -> Any:
    """Return a list of messages, or else text."""
    if isinstance(value, dict):
        return [value]
    if isinstance(value, str) and layouts.LIST_AS_TEXT.match(value):
        return parse_if_text(value, f"under {key!r}")
    if isinstance(value, str) and (first := _SPEAKER.match(value)) and first[1] == "Human":
        parts = _SPEAKER.split(value)[1:]
        turns = [{"role": role, "content": text} for role, text in zip(parts[::2], parts[1::2], strict=True)]
        return turns[:-1] if key not in _SIDES and not turns[-1]["content"].strip() else turns
    return value


def _read(value: Any, key: str, role_of_text: str, place: str) -> list[Message]:
    items = [{"role": role_of_text, "content": value}] if isinstance(value, str) else value
    if not (messages := layouts.read_list(items, key, place, may_train=key in _SIDES)):
        raise Untrainable(f"has no message under {key!r}")
    return messages


def _read_prompt(fields: dict[str, Any], place: str, lacks_question: bool) -> list[Message]:
    """Beside whole conversations, a key such as "messages" is only a copy of the chosen one."""
    key = next((key for key in ("prompt", "question") if fields.get(key)), None)
    value = _parse(fields[key], key) if key else layouts.read_instruction(fields)
    prompt = _read(value, key or "instruction", "user", place) if value else []
    for key in filter(fields.get, layouts.LISTS_OF_MESSAGES if lacks_question else ()):
        messages = _read(parse_if_text(fields[key], f"under {key!r}"), key, "user", place)
        if messages[-1].role != "assistant" or not prompt:
            return _after_prompt(prompt, messages)
    return [*layouts.read_history(fields, place), *prompt]


def _after_prompt(prompt: list[Message], messages: list[Message]) -> list[Message]:
    """Many datasets repeat the prompt in each conversation."""

    before_answer = messages[:-1] if messages[-1].role == "assistant" else messages

    def is_repeated(part: Message) -> bool:
        return any(part.role == each.role and part.content.strip() in each.content for each in before_answer)

    if all(map(is_repeated, prompt)):
        return messages
    if messages[0].role != "assistant" and prompt[-1].role not in ("system", "developer"):
        raise Untrainable("has a prompt that is not the one in its messages")
    return [*prompt, *messages]


def _split_texts(chosen: str, rejected: str) -> list[list[Message]]:
    """The prompt is the whole words with which both begin."""
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
    words = shared.rsplit(None, 1) if shared == shared.rstrip() else [shared.rstrip(), ""]
    prompt = words[0] if len(words) == 2 else ""
    if not prompt.strip():
        raise Untrainable("has no 'prompt', and its two texts do not begin with the same words")
    return [
        [Message("user", prompt), Message("assistant", text.removeprefix(prompt), is_trained=True)]
        for text in (chosen, rejected)
    ]


def _train_where_they_differ(chosen: list[Message], rejected: list[Message]) -> list[list[Message]]:
    shared = []
    for one, other in zip(chosen, rejected, strict=False):
        untrained = dataclasses.replace(one, is_trained=False)
        if untrained != dataclasses.replace(other, is_trained=False):
            break
        shared.append(untrained)
    rests = [each[len(shared) :] for each in (chosen, rejected)]
    if not all(rests):
        raise Untrainable("has no answer in 'chosen' that differs from the one in 'rejected'")
    if any(rest[0].role != "assistant" for rest in rests):
        raise Untrainable("has different prompts in 'chosen' and 'rejected'")
    if not shared:
        raise Untrainable("has no prompt")
    if shared[-1].role == "assistant":
        raise Untrainable("has a prompt that ends with an answer")
    return [shared + rest for rest in rests]
