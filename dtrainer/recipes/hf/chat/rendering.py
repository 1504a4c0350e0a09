"""Renders conversations with one template, and remembers what it has found out about that template."""

from __future__ import annotations

import datetime
import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from dtrainer.recipes.hf.chat.conversation import Conversation, Message, Untrainable
from dtrainer.recipes.hf.chat.dialect import QUESTION, TOOL, Dialect, find_dialect, find_reasoning_switch
from dtrainer.recipes.hf.chat.endings import Endings, find_endings
from dtrainer.recipes.hf.chat.passages import Passage, check_shows_every_message, find_passages
from dtrainer.recipes.hf.chat.template import Template, any_of, left_out
from dtrainer.recipes.hf.chat.tools import function_of
from dtrainer.recipes.hf.chat.turns import Turn, Turns

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


@dataclass
class Habits:
    """What a template does under one choice of its arguments."""

    template: Template
    dialect: Dialect
    endings: Endings
    switch: dict[str, bool]
    """The argument that was added to turn reasoning on."""
    shows_tools: bool
    framing: re.Pattern[str]
    """Matches the special tokens that begin or end turns."""
    checked_shapes: set[int] = field(default_factory=set)
    """The hashes of the sequences of roles of which the template shows every message."""


class Renderer:
    """`options` are the template's arguments, and `date` is the day that a template may put into its system prompt."""

    def __init__(self, tokenizer: Any, options: dict[str, Any], date: datetime.date) -> None:
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        self._template = Template(tokenizer, any_of(added), options)
        self._date = date
        self._find_habits = functools.lru_cache(maxsize=64)(self._find_habits_anew)

    def habits_for(self, conversation: Conversation) -> Habits:
        options = {name: value for name, value in conversation.options.items() if name != "documents"}
        has_reasoning = conversation.may_reason or any(
            message.is_trained and message.reasoning for message in conversation.messages
        )
        return self._find_habits(json.dumps(options, default=str), bool(conversation.tools), has_reasoning)

    def render(self, conversation: Conversation, habits: Habits) -> list[Passage]:
        tools = {"tools": conversation.tools} if conversation.tools else {}
        turns = Turns(habits.template.with_arguments(**conversation.options | tools), habits.dialect, habits.endings)
        _check_shows_arguments(conversation, habits)
        passages = find_passages(turns, conversation.messages)
        roles = tuple((each.role, len(each.calls), each.is_trained) for each in conversation.messages)
        shape = hash((roles, *(each.last for each in passages)))
        if shape not in habits.checked_shapes:
            check_shows_every_message(turns, conversation.messages, passages)
            habits.checked_shapes.add(shape)
        return passages

    def _find_habits_anew(self, options: str, has_tools: bool, has_reasoning: bool) -> Habits:
        source = self._template.tokenizer.get_chat_template(tools=[TOOL] if has_tools else None)
        source = _TODAY.sub(lambda call: json.dumps(self._date.strftime(call[2]), ensure_ascii=False), source)
        without_tools = self._template.with_arguments(**json.loads(options), chat_template=source)
        template = without_tools.with_arguments(tools=[TOOL]) if has_tools else without_tools
        dialect = find_dialect(template)
        question = dialect.write_all([QUESTION])
        shows_tools = template.try_render(question, as_prompt=True) != without_tools.try_render(
            question, as_prompt=True
        )
        switch = find_reasoning_switch(template, dialect) if has_reasoning else {}
        if switch:
            template = template.with_arguments(**switch)
            dialect = find_dialect(template)
        endings = find_endings(template, dialect)
        turns = [QUESTION, Message("assistant", "!"), QUESTION]
        samples = map(dialect.write_all, (turns, [Message("system", "."), *turns]))
        # The description of the tools may name tokens such as <tool_call>, which an answer's text must be able to use.
        texts = [without_tools.try_render(each) or template.try_render(each) for each in samples]
        framing = framing_tokens(template.tokenizer, [*texts, endings.of_text.stop, endings.of_calls.stop])
        return Habits(template, dialect, endings, switch, shows_tools, framing)


def framing_tokens(tokenizer: Any, texts: Sequence[str]) -> re.Pattern[str]:
    """Match the special tokens that occur in the texts, and those that begin, end or pad any text."""
    named = [tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token]
    special = {each.content for each in tokenizer.added_tokens_decoder.values() if each.special} - {
        "<think>",
        "</think>",
    }
    return any_of(token for token in special if token in named or any(token in text for text in texts))


def _check_shows_arguments(conversation: Conversation, habits: Habits) -> None:
    if "documents" in conversation.options and "documents" not in habits.template.arguments["chat_template"]:
        raise left_out("the documents")
    if conversation.tools and not habits.shows_tools:
        described = "".join(each.content for each in conversation.messages if each.role in ("system", "developer"))
        if not all(str(function_of(tool).get("name")) in described for tool in conversation.tools):
            raise Untrainable(
                "does not fit the chat template: it leaves out the tools. Describe them in the system prompt, or set "
                "chat_template to a template that shows them"
            )


def join_without_template(conversation: Conversation, tokenizer: Any) -> list[Passage]:
    """For a base model's tokenizer: the prompt, the completion and the end-of-text token."""
    if len(conversation.messages) != 2 or not conversation.is_plain_pair or conversation.tools:
        raise Untrainable(
            f"needs a chat template, and {tokenizer.name_or_path} has none. Set chat_template, for example to the "
            "name of an instruction-tuned model"
        )
    if not tokenizer.eos_token:
        raise Untrainable("has an answer that no token would stop. Give the tokenizer an eos_token")
    question, answer = conversation.messages
    start = tokenizer.bos_token if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id] else ""
    text = Dialect().frame_reasoning(answer) + answer.content + tokenizer.eos_token
    return [Passage([Turn(start + question.content, text, tokenizer.eos_token)], last=1)]
