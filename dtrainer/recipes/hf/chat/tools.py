"""Reads a record's tools.

A table gives every object the keys of all objects in its column, with null for those that it lacked. Such nulls remain
when the table is saved as JSON, and the model would learn to pass each tool the arguments of the others.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from dtrainer.recipes.hf.chat.conversation import Message, ToolCall, Untrainable
from dtrainer.recipes.hf.chat.messages import parse_if_text
from dtrainer.recipes.hf.records import show

_MAY_BE_NULL = ("default", "const")
"""In a JSON schema, null means something only under these keys."""


def read_tools(fields: dict[str, Any]) -> list[Any]:
    key = "tools" if fields.get("tools") else "functions"
    tools = parse_if_text(fields.get(key) or [], f"under {key!r}") or []
    if isinstance(tools, list):
        tools = [_without_nulls(parse_if_text(tool, f"under {key!r}")) for tool in tools]
    if not isinstance(tools, list) or not all(isinstance(function_of(tool), dict) for tool in tools):
        raise Untrainable(f"has {show(fields[key])} under {key!r}; expected a list of JSON schemas")
    if key == "functions" or "conversations" in fields:  # These layouts list the bare functions.
        tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return tools


def function_of(tool: Any) -> Any:
    return tool.get("function", tool) if isinstance(tool, dict) else None


def without_foreign_nulls(message: Message, tools: list[Any]) -> Message:
    """Remove each argument of a call that is null and that its tool does not have."""
    if not message.calls:
        return message
    return dataclasses.replace(message, calls=tuple(_clean_call(call, tools) for call in message.calls))


def _clean_call(call: ToolCall, tools: list[Any]) -> ToolCall:
    function: dict[str, Any] = next((each for each in map(function_of, tools) if each.get("name") == call.name), {})
    schema = function.get("parameters")
    if not (isinstance(schema, dict) and isinstance(call.arguments, dict)):
        return call
    declared = schema.get("properties", schema)  # Some datasets list the parameters without a schema around them.
    arguments = {name: value for name, value in call.arguments.items() if value is not None or name in declared}
    return dataclasses.replace(call, arguments=arguments)


def _without_nulls(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_without_nulls(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {key: _without_nulls(item) for key, item in schema.items() if item is not None or key in _MAY_BE_NULL}
