"""Reads a record as a conversation. A key that changes the record's meaning is used, or is an error."""

from __future__ import annotations

import re
from typing import Any

from dtrainer.errors import UsageError
from dtrainer.recipes.hf.chat.conversation import Conversation, Message, Untrainable
from dtrainer.recipes.hf.chat.messages import REASONING_KEYS, parse_if_text, read_message, read_messages
from dtrainer.recipes.hf.chat.tools import read_tools, without_foreign_nulls
from dtrainer.recipes.hf.records import Record, show

LISTS_OF_MESSAGES = ("messages", "conversations", "conversation")
_SYSTEM_KEYS = ("system", "system_prompt")
_INPUT_KEYS = ("input", "context")
_TEXT_KEYS = (*_SYSTEM_KEYS, *_INPUT_KEYS, *REASONING_KEYS, "instruction", "completion")
"""Their text must be in the conversation. Many datasets repeat it beside the messages."""
_ANSWER_KEYS = ("completion", "output", "response")
LIST_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")
_MEDIA_KEYS = ("image", "images", "audio", "audios", "video", "videos")
_VERDICT_KEYS = ("label", "kto_tag")


def read_conversation(record: Record) -> Conversation:
    """Raises `Untrainable` for a record to leave out, and `UsageError` for a key that cannot be honoured."""
    fields = read_fields(record)
    is_plain_pair = False
    if key := next((key for key in LISTS_OF_MESSAGES if fields.get(key)), None):
        messages = read_list(parse_if_text(fields[key], f"under {key!r}"), key, record.place, may_train=True)
    elif "prompt" in fields and "completion" in fields:
        if all(isinstance(fields[key], str) and LIST_AS_TEXT.match(fields[key]) for key in ("prompt", "completion")):
            fields |= {key: parse_if_text(fields[key], f"under {key!r}") for key in ("prompt", "completion")}
        messages = _read_pair(fields, fields["prompt"], "completion", record.place)
        is_plain_pair = isinstance(fields["prompt"], str) and isinstance(fields["completion"], str)
    elif "instruction" in fields and ("output" in fields or "response" in fields):
        answer_key = "output" if "output" in fields else "response"
        messages = _read_pair(fields, read_instruction(fields), answer_key, record.place)
    elif "rejected" in fields or "non_preferred_output" in fields:
        raise Untrainable("is a pair of preferences; expected a conversation. To train on pairs, use PreferenceData")
    else:
        given = [key for key in record.fields if key in fields]
        raise Untrainable(
            f"has the keys {given}; expected 'messages', or 'conversations', or 'prompt' and 'completion', or "
            "'instruction' and 'output'"
        )
    return complete(fields, messages, record.place, is_plain_pair)


def read_fields(record: Record) -> dict[str, Any]:
    fields = {key: value for key, value in record.fields.items() if value is not None}
    fields = {key.lower(): value for key, value in fields.items()} | fields  # A spreadsheet may have "Input".
    if fields.get("reasoning") in ("on", "off"):  # It only says whether the answers have any.
        del fields["reasoning"]
    _refuse_other_meanings(fields, record.place)
    return fields


def complete(fields: dict[str, Any], messages: list[Message], place: str, is_plain_pair: bool) -> Conversation:
    """Add what the record has besides its messages."""
    messages = _with_system_prompt(fields, messages, place)
    if not any(message.is_trained for message in messages):
        raise Untrainable("has no message of the assistant to learn from")
    _refuse_unused_text(fields, messages, place)
    tools = read_tools(fields)
    messages = [without_foreign_nulls(message, tools) for message in messages]
    return Conversation(messages, tools or None, _read_options(fields), is_plain_pair)


def read_list(value: Any, key: str, place: str, may_train: bool) -> list[Message]:
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise Untrainable(f"has {show(value)} under {key!r}; expected a list of messages")
    return read_messages(value, place, key, may_train)


def read_instruction(fields: dict[str, Any]) -> str:
    parts = {key: fields.get(key, "") for key in ("instruction", *_INPUT_KEYS)}
    for key, part in parts.items():
        if not isinstance(part, str | int | float):
            raise Untrainable(f"has {show(part)} under {key!r}; expected text")
    return "\n\n".join(str(part) for part in parts.values() if str(part).strip())


def _read_pair(fields: dict[str, Any], prompt: Any, answer_key: str, place: str) -> list[Message]:
    """The prompt has no loss, even where the assistant speaks in it."""
    answer = fields[answer_key]
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if isinstance(answer, str):
        answer = [{"role": "assistant", "content": answer, **{key: fields.get(key) for key in REASONING_KEYS}}]
    return [
        *read_history(fields, place),
        *read_list(prompt, "prompt", place, may_train=False),
        *read_list(answer, answer_key, place, may_train=True),
    ]


def read_history(fields: dict[str, Any], place: str) -> list[Message]:
    """Alpaca's earlier turns are pairs of a question and an answer."""
    history = parse_if_text(fields.get("history") or [], "under 'history'")
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        history = [
            {"role": role, "content": text}
            for pair in history
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
    return read_list(history, "history", place, may_train=True)


def _with_system_prompt(fields: dict[str, Any], messages: list[Message], place: str) -> list[Message]:
    key = next((key for key in _SYSTEM_KEYS if fields.get(key)), None)
    if key is None or any(message.role in ("system", "developer") for message in messages):
        return messages
    return [read_message({"role": "system", "content": fields[key]}, place, repr(key), may_train=False), *messages]


def _read_options(fields: dict[str, Any]) -> dict[str, Any]:
    options = parse_if_text(fields.get("chat_template_kwargs") or {}, "under 'chat_template_kwargs'")
    if not isinstance(options, dict):
        raise Untrainable(f"has {show(options)} under 'chat_template_kwargs'; expected an object")
    if fields.get("documents"):
        return {**options, "documents": parse_if_text(fields["documents"], "under 'documents'")}
    return options


def _refuse_other_meanings(fields: dict[str, Any], place: str) -> None:
    for key in _VERDICT_KEYS:
        if str(fields.get(key)).lower() in ("false", "0"):
            raise UsageError(
                f"{place} has {show(fields[key])} under {key!r}, which marks a bad answer, and ChatData would teach "
                "it. Remove such records or, if the key means something else, rename it."
            )
    if str(fields.get("weight", 1)) not in ("1", "1.0", ""):
        raise UsageError(
            f"{place} has {show(fields['weight'])} under 'weight', and ChatData weighs all records alike. Remove the "
            "key, or the record."
        )
    for key in _MEDIA_KEYS:
        if fields.get(key):
            raise UsageError(f"{place} has {key!r}, and ChatData reads only text. Remove the key, or the record.")
    if fields.get("history") and any(fields.get(key) for key in LISTS_OF_MESSAGES):
        raise UsageError(f"{place} has 'history' beside its list of messages. Put those turns into the list.")


def _refuse_unused_text(fields: dict[str, Any], messages: list[Message], place: str) -> None:
    # After a last question, a key such as "response" is the answer to it.
    lacks_answer = messages[-1].role != "assistant"
    for key in (*_TEXT_KEYS, *_ANSWER_KEYS) if lacks_answer else _TEXT_KEYS:
        value = fields.get(key)
        items = value if isinstance(value, list) else [value]
        texts = [item.get("content") if isinstance(item, dict) else item for item in items]
        # The answer's own text was taken apart into its reasoning and its content.
        parts = [
            part.strip()
            for text in texts
            if isinstance(text, str)
            for part in text.strip().removeprefix("<think>").split("</think>", 1)
        ]
        if not all(any(part in each.content or part in each.reasoning for each in messages) for part in parts):
            raise UsageError(
                f"{place} has text under {key!r} that is in none of its messages, so the model would not see it. Put "
                "it into a message, or remove the key."
            )
