"""Reads one message, as transformers, OpenAI or ShareGPT write it."""

from __future__ import annotations

import json
import re
from typing import Any

from dtrainer.errors import UsageError
from dtrainer.recipes.hf.chat.conversation import Message, ToolCall, Untrainable
from dtrainer.recipes.hf.records import show

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(["gpt", "model", "bot", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "tool_response", "ipython"], "tool"),
}
_ROLES_OF_CALLS = ("function_call", "tool_call")
"""The content of such a message is the call, as JSON."""
_SWITCHES_OF_THE_LOSS = ("weight", "train", "training", "loss")
_UNSUPPORTED_KEYS = ("train_detail", "loss_scale", "loss_mask", "mask", "audio", "images")
_READ_KEYS = {"role", "from", "content", "value", "refusal", "tool_calls", "function_call"}
_READ_KEYS |= {*REASONING_KEYS, *_SWITCHES_OF_THE_LOSS}
_TAGGED_REASONING = re.compile(r"\s*(?:<think>)?((?:(?!<think>).)*?)</think>\s*", re.DOTALL)
"""The opening tag is missing in what a model wrote whose prompt already had it."""


def read_message(fields: dict[str, Any], place: str, where: str, may_train: bool) -> Message:
    """`place` names the record, and `where` the message in it, as in "item 2 of 'messages'"."""
    fields = {key: value for key, value in fields.items() if value is not None}
    given_role = fields.get("role", fields.get("from"))
    role_name = str(given_role).strip().lower()
    if role_name not in _ROLES:
        expected = "system, developer, user, assistant, tool"
        raise Untrainable(f"has, as {where}, a message with the role {show(given_role)}; expected one of {expected}")
    for key in _UNSUPPORTED_KEYS:
        if fields.get(key):
            raise UsageError(f"{place} has {key!r} in {where}, which ChatData cannot use. Remove that key.")

    role = _ROLES[role_name]
    content = fields.get("content", fields.get("value", fields.get("refusal")))
    other = {key: value for key, value in fields.items() if key not in _READ_KEYS}
    if role != "assistant":
        return Message(role, _read_text(content, role, where), other=other)

    calls = fields.get("tool_calls") or fields.get("function_call")
    if role_name in _ROLES_OF_CALLS:
        calls = content
        content = None
    text, reasoning, tagged_reasoning = _separate_reasoning(fields, "" if content is None else content, where)
    is_trained = _has_loss(fields, place, where) and may_train
    message = Message(role, text, reasoning, tagged_reasoning, _read_calls(calls, where), is_trained, other)
    if is_trained and not (text.strip() or message.calls):
        raise Untrainable(f"has, as {where}, an empty answer")
    return message


def parse_if_text(value: Any, what: str) -> Any:
    """OpenAI's arguments and a table's cells hold lists and objects as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        raise Untrainable(f"has {show(value)} {what}, which is not JSON") from None


def _has_loss(fields: dict[str, Any], place: str, where: str) -> bool:
    switches = {key: fields[key] for key in _SWITCHES_OF_THE_LOSS if key in fields}
    for key, value in switches.items():
        if value not in (0, 1):
            raise UsageError(f"{place} has, as {where}, a message with the {key} {show(value)}; expected 0 or 1.")
    return all(switches.values())


def _read_text(content: Any, role: str, where: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and content and all(_text_of(part) is not None for part in content):
        return "".join(part["text"] for part in content)
    if role == "tool" and content is not None:
        return json.dumps(content, ensure_ascii=False, default=str)
    raise Untrainable(f"has, as {where}, a message with the content {show(content)}; expected text")


def _text_of(part: Any) -> str | None:
    text = part.get("text") if isinstance(part, dict) else None
    return text if isinstance(text, str) else None


def _separate_reasoning(fields: dict[str, Any], content: Any, where: str) -> tuple[str, str, str]:
    """Return an answer's `content`, `reasoning` and `tagged_reasoning`."""
    found = [fields[key] for key in REASONING_KEYS if fields.get(key)]
    if isinstance(content, list):
        thoughts = [part for part in content if isinstance(part, dict) and part.get("type") in REASONING_KEYS]
        found += [part.get(part["type"]) or part.get("text") or "" for part in thoughts]
        content = [part for part in content if part not in thoughts] or ""
    text = _read_text(content, "assistant", where)
    found = [_read_text(each, "assistant", where) for each in found]
    tagged = _TAGGED_REASONING.match(text) if "</think>" in text else None
    if tagged:
        found.append(tagged[1])
        text = text[tagged.end() :]
    distinct = list(dict.fromkeys(each.strip() for each in found if each.strip()))
    reasoning = "\n\n".join(distinct)
    has_all_in_tags = tagged and tagged[1].strip() == reasoning and "<think>" in tagged[0]
    return text, reasoning, tagged[0] if tagged and has_all_in_tags else ""


def _read_calls(value: Any, where: str) -> tuple[ToolCall, ...]:
    if not value:
        return ()
    value = parse_if_text(value, f"as the tool calls of {where}")
    calls = []
    for call in value if isinstance(value, list) else [value]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise Untrainable(f"has, in {where}, the tool call {show(call)}; expected a name and arguments")
        arguments = function.get("arguments") or function.get("parameters") or {}
        arguments = parse_if_text(arguments, f"as a call's arguments in {where}")
        calls.append(ToolCall(function["name"], arguments, call.get("id")))
    return tuple(calls)
