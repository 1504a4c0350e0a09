"""Fits a model to its tokenizer: a row for each token, and the ids of the special tokens in its configurations."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

_ALIKE_COSINE = 0.999
"""The end of a turn has 0.9999 with another token in SmolLM2-135M, and at most 0.991 in the model tuned from that."""


def count_rows(net: Any) -> int:
    embedding = net.get_input_embeddings()
    # The weight of peft's wrapper for trained tokens is computed, which fails under FSDP.
    return getattr(embedding, "token_adapter", embedding).weight.shape[0]


def size_of(tokenizer: Any) -> int:
    return max(tokenizer.get_vocab().values()) + 1


def special_ids(tokenizer: Any) -> set[int]:
    return {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}


def changed_ids(tokenizer: Any, known: Mapping[str, int]) -> set[int]:
    """Return the ids of the tokens that the vocabulary `known` lacks, or has under another id."""
    return {number for token, number in tokenizer.get_vocab().items() if known.get(token) != number}


def has_same_ids(tokenizer: Any, other: Any) -> bool:
    """Return whether `other`, which may be None, has each of the tokenizer's tokens under the same id."""
    return other is not None and not changed_ids(tokenizer, other.get_vocab())


@torch.no_grad()
def untrained_ids(net: Any, tokenizer: Any, used_ids: Collection[int]) -> set[int]:
    """Return the added tokens that the head cannot tell from one that the data uses, together with that one.

    The tokens that a base model reserves for chats never occurred in its pre-training, so they all have nearly the same
    row in its head. No change to the hidden states can make the model choose one of them, such as the end of a turn.
    """
    added = set(tokenizer.added_tokens_decoder)
    weight = net.get_output_embeddings().weight.detach().float()
    used = sorted(number for number in added.intersection(used_ids) if number < len(weight))
    lengths = weight.norm(dim=1)
    cosines = (weight[used] @ weight.T) / (lengths[used, None] * lengths)
    is_alike = cosines > _ALIKE_COSINE
    has_twin = is_alike.sum(dim=1) > 1
    return added.intersection(is_alike[has_twin].any(dim=0).nonzero().flatten().tolist())


def token_layers(net: Any) -> list[Any]:
    """Return the embedding and the head."""
    return [net.get_input_embeddings(), net.get_output_embeddings()]


def add_rows(net: Any, rows: int) -> None:
    """Grow the embedding and the head to so many tokens. The new rows are zeros, and so the same in every launch."""
    before = count_rows(net)
    if rows <= before:
        return
    net.resize_token_embeddings(rows, mean_resizing=False)
    with torch.no_grad():
        for layer in token_layers(net):
            layer.weight[before:] = 0
            if getattr(layer, "bias", None) is not None:
                layer.bias[before:] = layer.bias[:before].double().mean()  # What transformers gives them by default.


@torch.no_grad()
def mean_row(weight: Tensor, known_rows: int) -> Tensor:
    """Return a pretrained model's first value for a new token. With it, the other tokens keep their probabilities."""
    return weight[:known_rows].mean(dim=0)


def follow_special_ids(net: Any, tokenizer: Any, stop_ids: Collection[int] = (), keeps_own: bool = True) -> None:
    """Put the tokenizer's ids for the start, the end and padding into the model's two configurations.

    Args:
        net: A model of transformers.
        tokenizer: Its tokenizer.
        stop_ids: More tokens at which generation must stop.
        keeps_own: Whether the model's own ids are of this vocabulary. It then keeps those that the tokenizer does not
            name, and still stops where it did.
    """
    configs = [net.config, net.config.get_text_config()]
    vocab_size = getattr(configs[-1], "vocab_size", None) or math.inf
    generation = getattr(net, "generation_config", None)
    own_stop_ids = stop_ids_of(net) if keeps_own else []
    names = ["bos_token_id", "eos_token_id", "pad_token_id"]
    if positions_follow_padding(net):
        names.remove("pad_token_id")
    for name in names:
        number = getattr(tokenizer, name, None)
        if number is not None and number >= vocab_size:
            number = None  # `from_pretrained` would refuse to build an embedding with that padding.
        for config in (*configs, generation):
            if hasattr(config, name) and (number is not None or not keeps_own):
                setattr(config, name, number)
    if generation is not None:
        stops = list(dict.fromkeys([*own_stop_ids, *_as_list(tokenizer.eos_token_id), *sorted(stop_ids)]))
        generation.eos_token_id = stops[0] if len(stops) == 1 else stops or None


def stop_ids_of(net: Any) -> list[int]:
    """Return the ids of the tokens at which the model's `generate` stops."""
    return _as_list(getattr(getattr(net, "generation_config", None), "eos_token_id", None))


def positions_follow_padding(net: Any) -> bool:
    """Return whether the model counts its positions from the id of padding, as RoBERTa does."""
    return any(hasattr(module, "create_position_ids_from_input_ids") for module in net.modules())


def _as_list(ids: int | Collection[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or ())
