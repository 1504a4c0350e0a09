"""Turns prompts into tokens as the training data was, and has a causal language model answer them."""

from __future__ import annotations

import bisect
import datetime
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dtrainer.errors import UsageError
from dtrainer.recipes.hf import nets, vocabulary
from dtrainer.recipes.hf.chat.batches import as_row, collate_conversations
from dtrainer.recipes.hf.chat.conversation import Untrainable
from dtrainer.recipes.hf.chat.encoder import ChatEncoder, TokenSequence
from dtrainer.recipes.hf.document_encoder import DocumentEncoder
from dtrainer.recipes.hf.records import Record

Prompt = str | Sequence[Mapping[str, Any]] | Mapping[str, Any]
"""A user's text, a list of messages, or a record that has one of those as its "prompt", beside keys such as "tools"."""

DEFAULT_NEW_TOKENS = 256


class Answers(NamedTuple):
    texts: list[str]
    """Without the token that stopped them."""
    batch: dict[str, Tensor]
    """The prompts and their answers, with a label for each generated token."""


@dataclass
class Prompting:
    """`template_arguments` is None for a model that continues plain text."""

    tokenizer: Any
    template_arguments: dict[str, Any] | None
    date: datetime.date = field(default_factory=datetime.date.today)

    @classmethod
    def for_tokenizer(cls, tokenizer: Any) -> Prompting:
        """Without data to say otherwise, a model chats if it has a template."""
        if tokenizer is None:
            raise UsageError("This model has no tokenizer, so it cannot take text. Give it one.")
        return cls(tokenizer, None if tokenizer.chat_template is None else {})

    def encode_record(self, fields: Mapping[str, Any], place: str) -> list[TokenSequence]:
        try:
            return self._encoder.encode(Record(dict(fields), place)).sequences
        except Untrainable as reason:
            raise UsageError(f"{place} {reason}.") from None

    def encode_prompt(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str) and self.template_arguments is None:
            documents = DocumentEncoder(self.tokenizer)
            ids = self.tokenizer.encode(prompt, add_special_tokens=False, split_special_tokens=True)
            return documents.start + ids or documents.end
        fields = prompt if isinstance(prompt, Mapping) else {"prompt": prompt}
        ids, has_loss = self.encode_record({**fields, "completion": "."}, "The prompt")[-1]
        return ids[: has_loss.index(1)].tolist()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_encoder"}

    @functools.cached_property
    def _encoder(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer, self.template_arguments or {}, self.date)


def pad_on_the_left(rows: Sequence[Tensor]) -> Tensor:
    return pad_sequence(list(rows), batch_first=True, padding_side="left")


def default_options(net: Any) -> dict[str, Any]:
    """Undo what a configuration may have for training. The load-balancing loss fails beside a cache."""
    balances_experts = getattr(net.config.get_text_config(), "output_router_logits", False)
    return {"use_cache": True} | ({"output_router_logits": False} if balances_experts else {})


def answer(net: Any, tokenizer: Any, prompts: Sequence[list[int]], device: Any, /, **options: Any) -> Answers:
    """`options` are those of transformers' `generate`. The answers end at the model's last position, at the latest."""
    longest = max(map(len, prompts))
    wanted = _most_new_tokens(options, longest)
    limit = nets.max_positions(net) or longest + wanted
    if longest >= limit:
        raise UsageError(f"A prompt has {longest:,} tokens, and the model takes {limit:,} with the answer. Shorten it.")
    stop_ids = _stop_ids(net, options)
    stop_strings = _option(options, "stop_strings") or []
    defaults = default_options(net) | {"pad_token_id": next(iter(stop_ids), 0)}
    if stop_strings:
        defaults["tokenizer"] = tokenizer
    ids = [torch.tensor(prompt) for prompt in prompts]
    outputs = net.generate(
        input_ids=pad_on_the_left(ids).to(device),
        attention_mask=pad_on_the_left([torch.ones_like(each) for each in ids]).to(device),
        **defaults | options | {"max_length": min(longest + wanted, limit), "max_new_tokens": None},
    )
    outputs = getattr(outputs, "sequences", outputs)
    texts, conversations = [], []
    for index, new in enumerate(outputs[:, longest:].tolist()):
        prompt = prompts[index * len(prompts) // len(outputs)]  # Each may have several answers.
        if stop_strings:  # What follows one is padding, which may look like a token that stops an answer.
            new = _until_stop_string(new, stop_strings, tokenizer)
        end = next((place for place, token in enumerate(new) if token in stop_ids), len(new))
        texts.append(tokenizer.decode(new[:end]))
        kept = new[: end + 1]
        conversations.append([as_row(prompt + kept, [False] * len(prompt) + [True] * len(kept))])
    return Answers(texts, collate_conversations(conversations))


def _option(options: Mapping[str, Any], name: str) -> Any:
    return options[name] if name in options else getattr(options.get("generation_config"), name, None)


def _most_new_tokens(options: Mapping[str, Any], prompt_length: int) -> int:
    if (count := _option(options, "max_new_tokens")) is not None:
        return count
    length = _option(options, "max_length")
    return DEFAULT_NEW_TOKENS if length is None else length - prompt_length


def _stop_ids(net: Any, options: Mapping[str, Any]) -> list[int]:
    if (ids := _option(options, "eos_token_id")) is not None:
        return torch.as_tensor(ids).flatten().tolist()
    return [] if "eos_token_id" in options else vocabulary.stop_ids_of(nets.base_of(net))


def _until_stop_string(ids: list[int], stop_strings: str | Sequence[str], tokenizer: Any) -> list[int]:
    """Return the tokens up to and with the one that completes the first of the strings."""
    strings = [stop_strings] if isinstance(stop_strings, str) else stop_strings

    def has_stopped(count: int) -> bool:
        text = tokenizer.decode(ids[:count])
        return any(each in text for each in strings)

    return ids[: bisect.bisect_left(range(len(ids)), True, key=has_stopped)]
