"""Reads one message, as transformers, OpenAI or ShareGPT write it."""

from __future__ import annotations

import dataclasses
import itertools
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
_SWITCHES_OF_THE_LOSS = ("weight", "train", "training", "trainable", "loss", "loss_mask", "loss_scale")
_UNSUPPORTED_KEYS = ("train_detail", "mask", "masked", "audio", "images")
_READ_KEYS = {"role", "from", "content", "value", "refusal", "tool_calls", "function_call"}
_READ_KEYS |= {*REASONING_KEYS, *_SWITCHES_OF_THE_LOSS}
_KEY_OF_CALLS = re.compile(r"^calls$|(tool|function)_?(call|invocation|use)s?$", re.IGNORECASE)
_TAGGED_REASONING = re.compile(r"(.*?)</think>(?:\s*\n|\s*)", re.DOTALL)
"""The indentation of the answer's first line belongs to the answer."""


def read_messages(items: list[dict[str, Any]], place: str, key: str, may_train: bool) -> list[Message]:
    """Read the list under `key`. An item that is only a call belongs to the answer before it."""
    by_number: dict[int, Message] = {}
    for number, fields in enumerate(items, 1):
        message = read_message(fields, place, f"item {number} of {key!r}", may_train)
        previous = next(reversed(by_number.values()), None)
        is_call = str(_role_of(fields)).strip().lower() in _ROLES_OF_CALLS
        if is_call and previous and previous.role == "assistant" and previous.is_trained == message.is_trained:
            by_number[next(reversed(by_number))] = dataclasses.replace(previous, calls=previous.calls + message.calls)
        else:
            by_number[number] = message
    for number, message in by_number.items():
        if message.is_trained and not (message.content.strip() or message.calls):
            raise Untrainable(f"has, as item {number} of {key!r}, an empty answer")
    return _with_results_in_order(list(by_number.values()))


def _with_results_in_order(messages: list[Message]) -> list[Message]:
    """Most templates show no ids, so the model can match results to parallel calls only by their order."""
    ordered: list[Message] = []
    for is_result, neighbours in itertools.groupby(messages, lambda message: message.role == "tool"):
        group = list(neighbours)
        ids = [call.id for call in ordered[-1].calls if call.id is not None] if is_result and ordered else []
        are_distinct = len(set(map(str, ids))) == len(ids)
        if are_distinct and all(message.other.get("tool_call_id") in ids for message in group):
            group.sort(key=lambda message: ids.index(message.other["tool_call_id"]))
        ordered += group
    return ordered


def read_message(fields: dict[str, Any], place: str, where: str, may_train: bool) -> Message:
    """`place` names the record, and `where` the message in it, as in "item 2 of 'messages'"."""
    fields = {key: value for key, value in fields.items() if value is not None}
    given_role = _role_of(fields)
    role_name = str(given_role).strip().lower()
    if role_name not in _ROLES:
        expected = "system, developer, user, assistant, tool"
        raise Untrainable(f"has, as {where}, a message with the role {show(given_role)}; expected one of {expected}")
    for key in _UNSUPPORTED_KEYS:
        if fields.get(key, []) not in ([], ""):
            raise UsageError(f"{place} has {key!r} in {where}, which ChatData cannot use. Remove that key.")

    role = _ROLES[role_name]
    content = fields.get("content", fields.get("value", fields.get("refusal")))
    other = {key: value for key, value in fields.items() if key not in _READ_KEYS}
    if role == "tool" and _is_value(content):
        return Message(role, json.dumps(content, ensure_ascii=False, default=str), result=content, other=other)
    if role != "assistant":
        return Message(role, _read_text(content, where), other=other)

    calls = fields.get("tool_calls") or fields.get("function_call")
    for key, value in other.items():
        if not calls and value and isinstance(value, list | dict) and _KEY_OF_CALLS.search(key):
            raise Untrainable(f"has {key!r} in {where}, which no template shows; expected 'tool_calls'")
    if role_name in _ROLES_OF_CALLS:
        calls = content
        content = None
    text, reasoning, tagged_reasoning = _separate_reasoning(fields, "" if content is None else content, where)
    is_trained = _has_loss(fields, place, where) and may_train
    return Message(role, text, reasoning, tagged_reasoning, _read_calls(calls, where), None, is_trained, other)


def parse_if_text(value: Any, what: str) -> Any:
    """OpenAI's arguments and a table's cells hold lists and objects as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        raise Untrainable(f"has {show(value)} {what}, which is not JSON") from None


def _role_of(fields: dict[str, Any]) -> Any:
    return fields.get("role") or fields.get("from")


def _has_loss(fields: dict[str, Any], place: str, where: str) -> bool:
    switches = {key: fields[key] for key in _SWITCHES_OF_THE_LOSS if key in fields}
    for key, value in switches.items():
        if value not in (0, 1):
            raise UsageError(f"{place} has, as {where}, a message with the {key} {show(value)}; expected 0 or 1.")
    return all(switches.values())


def _is_value(result: Any) -> bool:
    """Tell a tool's JSON from its text. A list is text only if joining its parts loses nothing."""
    if isinstance(result, list) and result and all(map(_is_text_part, result)):
        return any({key for key in part if part[key] is not None} != {"type", "text"} for part in result)
    return not (result is None or isinstance(result, str))


def _read_text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and content and all(map(_is_text_part, content)):
        return "".join(part["text"] for part in content)
    if isinstance(content, list):  # A long list is cut short, so show only the parts that are wrong.
        content = [part for part in content if not _is_text_part(part)]
    raise Untrainable(f"has, as {where}, a message with the content {show(content)}; expected text")


def _is_text_part(part: Any) -> bool:
    """In a table, a part that is an image may have an empty `text` too."""
    return isinstance(part, dict) and isinstance(part.get("text"), str) and "text" in str(part.get("type") or "text")


def _separate_reasoning(fields: dict[str, Any], content: Any, where: str) -> tuple[str, str, str]:
    """Return an answer's `content`, `reasoning` and `tagged_reasoning`."""
    found = [fields[key] for key in REASONING_KEYS if fields.get(key)]
    if isinstance(content, list):
        thoughts = [part for part in content if isinstance(part, dict) and part.get("type") in REASONING_KEYS]
        found += [part.get(part["type"]) or part.get("text") or "" for part in thoughts]
        content = [part for part in content if part not in thoughts] or ""
    text = _read_text(content, where)
    found = [_read_text(each, where) for each in found]
    tagged, in_tags = _find_tagged_reasoning(text)
    found.append(in_tags)
    distinct = list(dict.fromkeys(each.strip() for each in found if each.strip()))
    reasoning = "\n\n".join(distinct)
    has_all_in_tags = in_tags == reasoning and "<think>" in tagged
    return text.removeprefix(tagged), reasoning, tagged if has_all_in_tags else ""


def _find_tagged_reasoning(text: str) -> tuple[str, str]:
    """Return the part of an answer that is reasoning, with its tags and without them.

    The opening tag is missing in what a model wrote whose prompt already had it. But an answer may also speak of the
    closing tag, which then follows a space, a quote or a mention of the opening tag.
    """
    match = _TAGGED_REASONING.match(text) if "</think>" in text else None
    if match is None:
        return "", ""
    inside = match[1].lstrip()
    is_mention = "<think>" in inside or inside.endswith((" ", "`", '"', "'", "("))
    if is_mention and not inside.startswith("<think>"):
        return "", ""
    return match[0], inside.removeprefix("<think>").strip()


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
