"""A causal language model's loss, without the logits of all tokens in memory at once.

With a large vocabulary those logits take more memory than anything else, and most are of prompts and padding.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dtrainer.recipes.hf import IGNORE_INDEX

_LOSS_KEYS = ("labels", "shift_labels", "loss_positions", "lengths")
_MIN_CHUNK_TOKENS = 256


def next_tokens(batch: Mapping[str, Tensor]) -> Tensor:
    """Return the label that each position of the batch predicts."""
    return batch["shift_labels"] if "shift_labels" in batch else F.pad(batch["labels"], (-1, 1), value=IGNORE_INDEX)


def cross_entropy(logits: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
    """Return the mean over the batch's tokens that have a loss."""
    targets = next_tokens(batch)
    logits = logits[:, -targets.shape[1] :]  # A learned prompt comes before the batch's tokens.
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORE_INDEX)


def logits_of(net: Any, batch: Mapping[str, Tensor]) -> Tensor:
    return net(**_inputs(batch), use_cache=False).logits


def has_auxiliary_loss(config: Any) -> bool:
    """Return whether this configuration has the model add a term to the cross-entropy."""
    config = config.get_text_config()
    return bool(getattr(config, "output_router_logits", False) or getattr(config, "z_loss_coefficient", 0))


def models_own_output(net: Any, batch: Mapping[str, Tensor], masks_padding: bool, **options: Any) -> Any:
    """Run the model with labels, so that the `loss` of its output has the auxiliary terms.

    Args:
        net: A model of transformers.
        batch: With `lengths`, it has each row's number of tokens before the padding.
        masks_padding: Give the model an attention mask, which it also applies to the load-balancing loss.
        options: More arguments for the model.
    """
    inputs = _inputs(batch) | {name: batch[name] for name in ("labels", "shift_labels") if name in batch}
    with ExitStack() as stack:
        if masks_padding and "lengths" in batch:
            columns = torch.arange(batch["input_ids"].shape[1], device=batch["lengths"].device)
            inputs["attention_mask"] = (columns < batch["lengths"][:, None]).long()
            # Layers that get a mask are slower, and no longer keep packed conversations apart. Only a z-loss needs
            # them to have it, since that one also counts the padding's logits.
            if "position_ids" in batch or not getattr(net.config, "z_loss_coefficient", 0):
                stack.enter_context(net.base_model.register_forward_pre_hook(_drop_mask, with_kwargs=True))
        return net(**inputs, **options, use_cache=False)


def _drop_mask(module: nn.Module, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return arguments, keywords | {"attention_mask": None}


def _inputs(batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: value for name, value in batch.items() if name not in _LOSS_KEYS}


def chunked_loss(net: Any, batch: Mapping[str, Tensor]) -> Tensor:
    """Return the cross-entropy, for a model whose logits are just its head's output for its last hidden states."""
    hidden = net.base_model(**_inputs(batch), use_cache=False).last_hidden_state.flatten(0, 1)
    targets, head = next_tokens(batch).flatten(), net.get_output_embeddings()
    if "loss_positions" in batch:
        hidden, targets = hidden[batch["loss_positions"]], targets[batch["loss_positions"]]

    is_sharded_alone = hasattr(head, "unshard")
    layer = head.forward if is_sharded_alone else head

    def summed_loss(hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(layer(hidden).float(), targets, ignore_index=IGNORE_INDEX, reduction="sum")

    def loss_of_all_chunks(hidden: Tensor) -> Tensor:
        # Each chunk adds a whole gradient to the head's, so its logits should not be much smaller than the head.
        size = max(_MIN_CHUNK_TOKENS, hidden.shape[1] // 2)
        if any(hasattr(each, "unshard") for each in list(head.modules())[1:]):
            size = len(hidden)  # FSDP gathers that part in each call, so all ranks must call it equally often.
        *earlier, last = zip(hidden.split(size), targets.split(size), strict=True)
        # The backward pass computes each chunk's logits again, except those of the last, with which it begins.
        sums = [checkpoint(summed_loss, *chunk, use_reentrant=False) for chunk in earlier]
        return torch.stack([*sums, summed_loss(*last)]).sum() / (targets != IGNORE_INDEX).sum()

    if not is_sharded_alone:
        return loss_of_all_chunks(hidden)
    # FSDP gathers the head when it is called. So all chunks run inside one call, whatever their number on this rank.
    head.forward = loss_of_all_chunks
    try:
        return head(hidden)
    finally:
        head.forward = layer
