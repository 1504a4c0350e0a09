"""Causal attention inside each conversation of a flat batch, through transformers' `AttentionInterface`.

transformers builds no mask for an attention that it does not know, and passes the model's extra arguments down to it.

Under context parallelism, each rank has all heads of some tokens. Before the attention the ranks exchange those for
some heads of all tokens, and afterwards they exchange them back.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.nn.attention import varlen

from dtrainer import _compat

_NAME = "dtrainer_flat"
_REPLACEABLE = ("sdpa", "flash_attention_2", "flash_attention_3")
_LAYER_TYPES = {"full_attention", "sliding_attention"}
_NOT_ABOUT_ATTENTION = {"position_ids", "cache_position", "use_cache", "output_router_logits", "return_dict"}
_SHARES_KEYS: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters else {}
)
"""Earlier releases of torch take fewer key heads without being told."""
_own_in_backward: list[Callable[..., Any]] = []
"""During a backward pass, this has the model's own attention. The pass may also recompute a batch that was not flat."""


class NotImplementedForFlat(Exception):
    """The model's attention needs something that only its own implementation has."""


class FlatAttention:
    """Switches a model to this attention, for a forward pass and for what its backward pass computes again."""

    def __init__(self, net: Any) -> None:
        configs = {id(module.config): module.config for module in net.modules() if hasattr(module, "config")}
        self._configs = [each for each in configs.values() if isinstance(each, transformers.PreTrainedConfig)]
        text_config = net.config.get_text_config()
        if (own := _compat.attention_of(text_config)) not in _REPLACEABLE:
            raise NotImplementedForFlat(f"its attention is {own!r}")
        if others := set(getattr(text_config, "layer_types", None) or ()) - _LAYER_TYPES:
            raise NotImplementedForFlat(f"it has layers of the type {min(others)!r}")
        self._own_function = transformers.AttentionInterface()[own]
        self._own = [_compat.attention_of(each) for each in self._configs]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        for config in self._configs:
            _compat.set_attention(config, _NAME)
        try:
            yield
        finally:
            for config, own in zip(self._configs, self._own, strict=True):
                _compat.set_attention(config, own)

    def use_in_backward(self, loss: Tensor) -> None:
        def start(gradient: Tensor) -> None:
            stack = ExitStack()
            stack.enter_context(self.in_use())
            _own_in_backward.append(self._own_function)
            stack.callback(_own_in_backward.pop)
            _compat.call_after_backward(stack.close)

        if loss.requires_grad:
            loss.register_hook(start)


def _attend_as_in_forward(*arguments: Any, **keywords: Any) -> Any:
    is_flat = "conversation_lengths" in keywords or "cu_seq_lens_q" in keywords
    attend = _attend if is_flat or not _own_in_backward else _own_in_backward[-1]
    return attend(*arguments, **keywords)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    conversation_lengths: tuple[int, ...] | None = None,
    cu_seq_lens_q: Tensor | None = None,
    max_length_q: int = 0,
    context_ranks: Any = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The tensors come as (1, heads, tokens, size), and the result is (1, tokens, heads, size)."""
    for name, argument in {"attention_mask": attention_mask, **others}.items():
        if name not in _NOT_ABOUT_ATTENTION and argument is not None and argument is not False:
            raise NotImplementedForFlat(f"its attention takes {name}")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise NotImplementedForFlat("its attention is not causal")
    if conversation_lengths is None and cu_seq_lens_q is None:
        raise NotImplementedForFlat("it passes no arguments on to its attention")
    if context_ranks:
        query, key, value = _take_some_heads(query, key, value, context_ranks)
    if conversation_lengths is not None:
        output = _attend_to_each(query, key, value, conversation_lengths, dropout, scaling, sliding_window)
    elif dropout:
        raise NotImplementedForFlat("its attention has dropout")
    else:
        output = _attend_with_kernel(query, key, value, cu_seq_lens_q, max_length_q, scaling, sliding_window)
    return _take_some_tokens(output, context_ranks) if context_ranks else output, None


def _take_some_heads(query: Tensor, key: Tensor, value: Tensor, ranks: Any) -> list[Tensor]:
    """If the ranks do not divide the key heads, those are repeated."""
    if (copies := ranks.size // math.gcd(ranks.size, key.shape[1])) > 1:
        key, value = (each.repeat_interleave(copies, 1) for each in (key, value))
    received = (
        ranks.all_to_all(each[0].unflatten(0, (ranks.size, -1)).transpose(1, 2)) for each in (query, key, value)
    )
    return [each.flatten(0, 1).transpose(0, 1)[None] for each in received]


def _take_some_tokens(output: Tensor, ranks: Any) -> Tensor:
    received = ranks.all_to_all(output[0].unflatten(0, (ranks.size, -1)))
    return received.transpose(0, 1).flatten(1, 2)[None]


def _attend_with_kernel(
    query: Tensor, key: Tensor, value: Tensor, ends: Any, longest: int, scale: float | None, window: int | None
) -> Tensor:
    dtype = torch.get_autocast_dtype(query.device.type) if query.dtype == torch.float32 else query.dtype
    query, key, value = (each[0].transpose(0, 1).to(dtype) for each in (query, key, value))
    window_size = (window - 1 if window else -1, 0)
    output: Any = varlen.varlen_attn(
        query, key, value, ends, ends, longest, longest, scale=scale, window_size=window_size, **_SHARES_KEYS
    )
    return output[None]


def _attend_to_each(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: tuple[int, ...],
    dropout: float,
    scale: float | None,
    window: int | None,
) -> Tensor:
    if torch.compiler.is_compiling():  # It would be compiled again for each batch's lengths.
        return torch.compiler.disable(_attend_to_each)(query, key, value, lengths, dropout, scale, window)
    if not query.is_cpu:  # The GPU's kernel for float32 needs as many key heads as query heads.
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    outputs = []
    shares_keys = key.shape[1] != query.shape[1]
    for q, k, v in zip(*(each.split(list(lengths), 2) for each in (query, key, value)), strict=True):
        length, mask = q.shape[2], None
        if window and length > window:
            mask = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - window)
        output = F.scaled_dot_product_attention(
            q, k, v, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=shares_keys
        )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, 1)


transformers.AttentionInterface.register(_NAME, _attend_as_in_forward)
