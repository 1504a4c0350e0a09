"""Counts a language model's FLOPs for the MFU, as the PaLM paper does. Nothing that is computed again counts.

A token costs 2 FLOPs for each weight in the forward pass, 2 for its input's gradient, and 2 more if the weight is
trained. A layer's attention costs 12 for each element of the keys in a token's context, which is its conversation or
the sliding window.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import dtrainer as dt
from dtrainer.recipes import throughput
from dtrainer.recipes.hf import flat_batches, nets, nf4


class Flops:
    def __init__(self, net: Any) -> None:
        config = net.config.get_text_config()
        head = set((net.get_output_embeddings() or torch.nn.Identity()).parameters())
        elsewhere = head | {module.weight for module in net.modules() if isinstance(module, torch.nn.Embedding)}

        def cost(name: str, weight: Tensor) -> float:
            return (6.0 if weight.requires_grad else 4.0) * weight.numel() * nets.share_in_use(name, weight, config)

        named = nf4.named_weights(net)
        self._for_a_loss = sum(cost(name, each) for name, each in named.items() if each in head)
        self._for_a_token = sum(cost(name, each) for name, each in named.items() if each not in elsewhere)
        self._for_a_key = _attention_costs(config)

    def log(self, model: dt.Module, batch: Mapping[str, Any], tokens_with_loss: Tensor) -> None:
        """Log a training batch's work, for `Throughput`."""
        lengths = flat_batches.lengths_at_ends(batch)
        flops = self.of_batch(lengths, tokens_with_loss)
        throughput.log_work(model, batch.get("samples", len(lengths)), lengths.sum(), flops)

    def of_batch(self, lengths: Tensor, tokens_with_loss: Tensor) -> Tensor:
        """`lengths` are those of the conversations. Only a token that has a loss passes through the head."""
        attention = sum(
            cost * (lengths * (lengths.clamp(max=window) if window else lengths)).sum()
            for window, cost in self._for_a_key.items()
        )
        return self._for_a_token * lengths.sum() + self._for_a_loss * tokens_with_loss + attention


def _attention_costs(config: Any) -> dict[int | None, float]:
    """Return the cost of one key in all layers that have a sliding window of some size, or None."""
    costs: dict[int | None, float] = defaultdict(float)
    differs = getattr(config, "per_layer_attributes", None)
    kinds = getattr(config, "layer_types", None) or [None] * (getattr(config, "num_hidden_layers", None) or 0)
    for index, kind in enumerate(kinds):
        layer = config.per_layer_config[index] if differs else config
        heads = getattr(layer, "num_attention_heads", None)
        if isinstance(heads, int) and kind in (None, "full_attention", "sliding_attention"):
            head_size = getattr(layer, "head_dim", None)
            width = heads * head_size if isinstance(head_size, int) else getattr(layer, "hidden_size", 0)
            window = None if kind == "full_attention" else getattr(layer, "sliding_window", None)
            costs[window if isinstance(window, int) else None] += 12.0 * width
    return costs
