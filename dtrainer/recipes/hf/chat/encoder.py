"""Turns a record into sequences of tokens.

A prompt and its answer are tokenized apart, as they are at inference, so that no token spans the two.

The name of a token that frames the turns, such as "<|im_end|>", is ordinary text inside a message. Otherwise a message
could end its turn, or begin another. Such a name is replaced by its number while the template renders the text.
"""

from __future__ import annotations

import array
import dataclasses
import datetime
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from dtrainer.recipes import held_out
from dtrainer.recipes.hf import cache
from dtrainer.recipes.hf.chat.conversation import Conversation, Message, Untrainable
from dtrainer.recipes.hf.chat.layouts import read_conversation
from dtrainer.recipes.hf.chat.passages import Passage
from dtrainer.recipes.hf.chat.rendering import Renderer, framing_tokens, join_without_template
from dtrainer.recipes.hf.chat.template import MARK
from dtrainer.recipes.hf.records import Record

_NUMBERED_NAME = re.compile("\ufdd2([0-9]+)\ufdd3")
_NOT_TEXT = re.compile("[\ud800-\udfff\ufdd0-\ufdd3]")
_CONTEXT_CHARACTERS = 64
"""How much of the text before a piece is tokenized with it. A tokenizer treats the start of a text in its own way."""


class TokenSequence(NamedTuple):
    """Lists would take ten times the memory, and a split conversation may have many millions of tokens."""

    ids: array.array[int]
    has_loss: array.array[int]

    @classmethod
    def of(cls, ids: Iterable[int] = (), has_loss: Iterable[bool] = ()) -> TokenSequence:
        return cls(array.array("i", ids), array.array("b", has_loss))


@dataclass
class EncodedRecord:
    sequences: list[TokenSequence]
    hash: float = 0.0
    """Decides whether the record is held out."""
    stop_ids: frozenset[int] = frozenset()
    switch: str = ""
    """The name of the template's argument that was set, to turn reasoning on."""
    lost_messages: bool = False
    """The last messages were not tokenized, since they lie past `max_length`."""
    starts: tuple[int, ...] = (0,)
    """The index of each conversation's first sequence. A record of preferences has two conversations."""


class _Piece(NamedTuple):
    before: str
    text: str
    has_loss: bool
    is_name: bool


class ChatEncoder:
    """`options` are the template's arguments, and `date` is the day that a template may put into its system prompt."""

    def __init__(self, tokenizer: Any, options: dict[str, Any], date: datetime.date) -> None:
        self._tokenizer = tokenizer
        self._renderer = None if tokenizer.chat_template is None else Renderer(tokenizer, options, date)
        self._named_tokens = framing_tokens(tokenizer, ())

    def encode(self, record: Record, max_length: int | None = None) -> EncodedRecord:
        """Raises `Untrainable` for a record to leave out. The caller cuts the sequences to `max_length`."""
        return self.encode_conversation(read_conversation(record), max_length)

    def encode_conversation(self, whole: Conversation, max_length: int | None = None) -> EncodedRecord:
        conversation = self._without_far_messages(whole, max_length) if max_length else whole
        habits = self._renderer.habits_for(whole) if self._renderer and not whole.is_text else None
        protected = _map_text(
            conversation, functools.partial(self._protect, habits.framing if habits else self._named_tokens)
        )
        if self._renderer and habits:
            passages = self._renderer.render(protected, habits)
        else:
            passages = join_without_template(protected, self._tokenizer)
        stops = {turn.stop for passage in passages for turn in passage.turns}
        return EncodedRecord(
            sequences=[self._tokenize(passage) for passage in passages],
            hash=hash_of(whole.messages),
            stop_ids=frozenset(self._tokenizer.convert_tokens_to_ids(list(stops))),
            switch="".join(habits.switch) if habits else "",
            lost_messages=conversation is not whole,
        )

    def _without_far_messages(self, conversation: Conversation, max_length: int) -> Conversation:
        """End the conversation with the first answer that brings its text past `max_length` tokens.

        No later answer would fit, and where the template rewrites earlier turns, each would cost a whole sequence.
        Reasoning and the text beside calls do not count, since later prompts may leave them out.
        """
        messages = conversation.messages
        answers = [index for index, message in enumerate(messages) if message.is_trained]
        texts = ["" if message.calls else message.content.strip() for message in messages]
        if len(answers) <= 2 or sum(map(len, texts)) <= max_length:
            return conversation
        encoded = self._encode([_NOT_TEXT.sub("", text) for text in texts])
        lengths = list(itertools.accumulate(map(len, encoded)))
        # The first answer may be a greeting, which is not enough to train on.
        last = next((index for index in answers[1:-1] if lengths[index] > max_length), None)
        return conversation if last is None else dataclasses.replace(conversation, messages=messages[: last + 1])

    def _protect(self, framing: re.Pattern[str], text: str) -> str:
        if character := _NOT_TEXT.search(text):
            raise Untrainable(f"contains {character[0]!r}, which is an unpaired surrogate or no character")
        return framing.sub(lambda name: f"\ufdd2{self._tokenizer.convert_tokens_to_ids(name[0])}\ufdd3", text)

    def _tokenize(self, passage: Passage) -> TokenSequence:
        pieces = list(self._pieces(passage))
        texts = [text for piece in pieces for text in (piece.before, piece.before + piece.text)]
        encoded = iter(self._encode(texts))
        sequence = TokenSequence.of()
        for piece, before, both in zip(pieces, encoded, encoded, strict=True):
            if piece.is_name:
                ids = self._encode_name(piece.text)
            elif both[: len(before)] == before:
                ids = both[len(before) :]
            else:  # A token would span the two texts.
                ids = self._encode_apart(piece.text)
            sequence.ids.fromlist(ids)
            sequence.has_loss.frombytes(bytes([piece.has_loss]) * len(ids))
        return sequence

    def _encode_name(self, name: str) -> list[int]:
        ids = self._encode_apart(name, names_as_text=True)
        if self._tokenizer.convert_tokens_to_ids(name) in ids:  # A SentencePiece vocabulary has it as a word too.
            return [each for part in (name[0], name[1:]) for each in self._encode_apart(part, names_as_text=True)]
        return ids

    def _encode_apart(self, text: str, names_as_text: bool = False) -> list[int]:
        """After the mark, the text gets no space before it. Only a few bytes of other scripts merge with the mark."""
        mark, both, alone = self._encode([MARK, MARK + text, text], names_as_text)
        return both[len(mark) :] if both[: len(mark)] == mark else alone

    def _pieces(self, passage: Passage) -> Iterator[_Piece]:
        before = ""
        for turn in passage.turns:
            for whole, has_loss in ((turn.prompt, False), (turn.answer, True)):
                for text, is_name in zip(_NUMBERED_NAME.split(whole), itertools.cycle([False, True])):
                    text = self._tokenizer.convert_ids_to_tokens(int(text)) if is_name else text
                    yield _Piece(before, text, has_loss, is_name)
                    before = MARK if is_name else (before + text[-_CONTEXT_CHARACTERS:])[-_CONTEXT_CHARACTERS:]

    def _encode(self, texts: list[str], names_as_text: bool = False) -> list[list[int]]:
        """Calling the tokenizer itself would also find each token's place in the text, which takes longer."""
        backend = cache.backend_of(self._tokenizer)
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = names_as_text
        return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]


def hash_of(messages: Iterable[Message]) -> float:
    """Only what is said counts, so a record has the same hash in every layout and with any template."""
    texts = [text for each in messages for text in (each.content, *(call.name for call in each.calls))]
    return held_out.hash_of("\0".join(texts).encode())


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_map_text(key, change): _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_map_text(item, change) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value)(**{name: _map_text(item, change) for name, item in vars(value).items()})
    return value
