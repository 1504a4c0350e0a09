"""Recipe format 1: turns a record into one sequence, and finds the tokens that the assistant wrote."""

from __future__ import annotations

import bisect
import json
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jinja2

from dtrainer.errors import UsageError
from dtrainer.recipes.hf.records import Record, check_unicode, show

Message = dict[str, Any]
Span = tuple[int, int]
"""The start and the end of a part of a text, in characters."""

MAX_LENGTH = 1024
"""The default. It is also the length of a packed sequence."""

_ROLES = ("system", "developer", "user", "assistant", "tool")
_MARK = "\ue000"
"""A private-use character. It takes the place of text, to find where the template puts that text."""
_MARKED_ANSWER = {"role": "assistant", "content": _MARK}


class Conversation(NamedTuple):
    messages: list[Message]
    first_trained: int
    """The messages before this one are the prompt, and have no loss even if they are the assistant's."""
    tools: Any


def parse(record: Record) -> Conversation:
    """Check a record with `messages`, or with `prompt` and `completion`."""
    fields, place = record
    if fields.get("messages") is not None:
        prompt, rest = [], _check_messages(fields, "messages", None, place)
    elif {"prompt", "completion"} <= fields.keys():
        prompt = _check_messages(fields, "prompt", "user", place)
        rest = _check_messages(fields, "completion", "assistant", place)
    else:
        raise UsageError(f"{place} has the keys {list(fields)}; expected 'messages', or 'prompt' and 'completion'.")
    if not any(map(_is_trained, rest)):
        raise UsageError(f"{place} has no message of the assistant to learn from. Add one, or remove the record.")
    tools = fields.get("tools") or None
    try:
        return Conversation(prompt + rest, len(prompt), json.loads(tools) if isinstance(tools, str) else tools)
    except json.JSONDecodeError:
        raise UsageError(f"{place} has {show(tools)} under 'tools'; expected a list of JSON schemas.") from None


def _is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) == 1


def _check_messages(fields: dict[str, Any], key: str, role_of_text: str | None, place: str) -> list[Message]:
    value = fields[key]
    if role_of_text and isinstance(value, str):
        return [{"role": role_of_text, "content": value}]
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        expected = "a string or a list" if role_of_text else "a list"
        raise UsageError(f"{place} has {show(value)} under {key!r}; expected {expected} of messages.")
    return [_check_message(each, f"{place} has, as item {number} of {key!r},") for number, each in enumerate(value, 1)]


def _check_message(message: Message, start: str) -> Message:
    role, content = message.get("role"), message.get("content")
    if role not in _ROLES:
        raise UsageError(f"{start} a message with the role {show(role)}; expected one of {', '.join(_ROLES)}.")
    if message.get("weight") not in (None, 0, 1):
        raise UsageError(f"{start} a message with the weight {show(message['weight'])}; expected 0 or 1.")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(isinstance(part, dict) and type(part.get("text")) is str for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise UsageError(f"{start} a message with the content {show(content)}; expected text.")
    return {key: value for key, value in message.items() if value is not None} | {"content": content}


class ChatEncoder:
    """Applies a tokenizer's chat template.

    Most templates do not mark the assistant's text. So an answer is found by rendering the conversation up to it, and
    through it. It runs from the end of the generation prompt through the token that ends its turn.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        self._control_token = _any_of([token.content for token in added if token.content.strip()])
        self._special_token = _any_of([token.content for token in added if token.special])

    def encode(self, record: Record) -> tuple[list[int], list[bool]]:
        """Return the record's tokens, and whether each has a loss."""
        conversation = parse(record)
        # A special token's name in a message is ordinary text. In `masked`, only the template's own tokens are left.
        masked = _map_text(conversation, lambda text: self._special_token.sub(lambda m: _MARK * len(m[0]), text))
        try:
            masked_text, spans = self._render_and_find(masked)
            text = masked_text if masked == conversation else self._render_and_find(conversation)[0]
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UsageError(f"{record.place} does not fit the chat template: {str(error).rstrip('.')}.") from None
        if len(text) != len(masked_text):  # The template acts on those names, so they are not ordinary text to it.
            masked_text, spans = self._render_and_find(conversation)
        return self._tokenize(check_unicode(text, record.place), masked_text, spans)

    def _tokenize(self, text: str, masked_text: str, spans: list[Span]) -> tuple[list[int], list[bool]]:
        tokenizer = self._tokenizer
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        span_ends, ids, has_loss = [end for _, end in spans], list[int](), list[bool]()
        for token, (start, end) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
            tokens = [token]
            if text[start:end] != masked_text[start:end] and self._special_token.search(text, start, end):
                tokens = tokenizer.encode(text[start:end], add_special_tokens=False, split_special_tokens=True)
            index = bisect.bisect_right(span_ends, start)
            ids += tokens
            # Some tokenizers leave spaces out of the offsets, so a token's may be empty.
            has_loss += [index < len(spans) and max(end, start + 1) > spans[index][0]] * len(tokens)
        return ids, has_loss

    def _render_and_find(self, conversation: Conversation) -> tuple[str, list[Span]]:
        messages, first_trained, tools = conversation
        if self._tokenizer.chat_template is None:
            return self._join_without_template(conversation)

        def render(messages: list[Message], add_generation_prompt: bool = False) -> str:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=add_generation_prompt
            )

        text, spans = render(messages), []
        for index in range(first_trained, len(messages)):
            if _is_trained(messages[index]):
                start = self._find_start(text, messages, index, render)
                through = text if index == len(messages) - 1 else render(messages[: index + 1])
                end = self._find_end(text, through, start, render)
                has_answer = self._has_text(messages[index]["content"]) or messages[index].get("tool_calls")
                if has_answer and not self._has_text(text[start:end]):
                    raise ValueError(f"it leaves out message {index + 1}")
                if messages[index].get("tool_calls") and self._leaves_out_calls(through, messages[: index + 1], render):
                    raise ValueError(f"it leaves out the tool_calls of message {index + 1}")
                spans.append((start, end))
        return text, spans

    def _leaves_out_calls(self, text: str, messages: list[Message], render: Callable[..., str]) -> bool:
        without_calls = {key: value for key, value in messages[-1].items() if key != "tool_calls"}
        return render([*messages[:-1], without_calls]) == text

    def _has_text(self, text: str) -> bool:
        return bool(self._control_token.sub("", text).strip())

    def _find_start(self, text: str, messages: list[Message], index: int, render: Callable[..., str]) -> int:
        if index and text.startswith(prompt := render(messages[:index], add_generation_prompt=True)):
            return len(prompt)
        # The template writes the earlier turns in another way once more follow, or the generation prompt is not how
        # this answer begins. Then the answer starts where another answer would first change the text.
        other = {**messages[index], "content": _MARK}
        for replacement in (_MARKED_ANSWER, other):
            try:
                changed = render([*messages[:index], replacement, *messages[index + 1 :]])
            except jinja2.TemplateError:
                continue  # A tool's result may need the call before it.
            if changed != text:
                return len(os.path.commonprefix([text, changed]))  # noqa: RUF071
        raise ValueError(f"it leaves out message {index + 1}")

    def _find_end(self, text: str, through: str, start: int, render: Callable[..., str]) -> int:
        if text.startswith(through) and len(through) > start:
            tokens = list(self._control_token.finditer(through, start))
            if tokens and not through[tokens[-1].end() :].strip():
                return tokens[-1].end()  # The model never has to write the line break that follows it.
            # Some templates end a turn only with the token that begins the next.
            following = self._control_token.match(text, len(through))
            return following.end() if following else len(through)
        # The template writes the last turn in another way than the earlier ones, for example with its reasoning.
        question = {"role": "user", "content": "?"}
        after_answer = render([question, _MARKED_ANSWER, question]).partition(_MARK)[2]
        if not (token := self._control_token.search(after_answer)) or (end := text.find(token[0], start)) < 0:
            raise ValueError("no special token ends the assistant's turn")
        return end + len(token[0])

    def _join_without_template(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """For a base model's tokenizer: the prompt, the completion and the end-of-text token."""
        messages, tokenizer = conversation.messages, self._tokenizer
        if [message["role"] for message in messages] != ["user", "assistant"] or not conversation.first_trained:
            raise ValueError(f"{tokenizer.name_or_path} has none. Use the tokenizer of an instruction-tuned model")
        start = tokenizer.bos_token if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id] else ""
        prompt = start + messages[0]["content"]
        text = prompt + messages[1]["content"] + (tokenizer.eos_token or "")
        return text, [(len(prompt), len(text))]


def _any_of(texts: list[str]) -> re.Pattern[str]:
    """Return a pattern that matches the longest of these texts. Without any, it never matches."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Conversation):
        return Conversation(_map_text(value.messages, change), value.first_trained, value.tools)
    if isinstance(value, dict):
        return {key: item if key == "role" else _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
