"""A conversation, in one form for all layouts of records and all templates."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


class Untrainable(Exception):
    """A record cannot be trained on. The text continues a sentence that begins with the record's place."""


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Any
    id: str | None = None


@dataclass(frozen=True)
class Message:
    role: str
    content: str = ""
    reasoning: str = ""
    tagged_reasoning: str = ""
    """If the record had the reasoning in the content: that part as it was written, with its tags."""
    calls: tuple[ToolCall, ...] = ()
    result: Any = None
    """If a tool's result is not text: its value. `content` then has it as JSON."""
    is_trained: bool = False
    other: dict[str, Any] = field(default_factory=dict)
    """More keys for the template, such as `name` and `tool_call_id`."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """The record's own arguments for the template."""
    is_plain_pair: bool = False
    """The record is a string and its completion, which a tokenizer without a template can join."""
    is_text: bool = False
    """The two strings are parts of one text, so they are joined also if there is a template."""
    may_reason: bool = False
    """Turn the template's reasoning on although no answer has any, so that both answers of a pair get one prompt."""
