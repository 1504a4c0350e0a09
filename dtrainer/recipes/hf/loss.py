"""A causal language model's loss, without the logits of all tokens in memory at once.

With a large vocabulary those logits take more memory than anything else, and most are of prompts and padding.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dtrainer.recipes.hf import IGNORE_INDEX

_LOSS_KEYS = ("labels", "shift_labels", "loss_positions")
_MIN_CHUNK_TOKENS = 256


def next_tokens(batch: Mapping[str, Tensor]) -> Tensor:
    """Return the label that each position of the batch predicts."""
    return batch["shift_labels"] if "shift_labels" in batch else F.pad(batch["labels"], (-1, 1), value=IGNORE_INDEX)


def models_own_loss(net: Any, batch: Mapping[str, Tensor]) -> Tensor:
    inputs = {name: value for name, value in batch.items() if name != "loss_positions"}
    if hasattr(net.config, "decoder_layers"):  # The decoder of a model such as BART does not shift its labels.
        inputs = {name: inputs[name] for name in inputs if name not in _LOSS_KEYS} | {"labels": next_tokens(batch)}
    return net(**inputs, use_cache=False).loss


def chunked_loss(net: Any, batch: Mapping[str, Tensor]) -> Tensor:
    """Return what `models_own_loss` does, for a model that `has_plain_head`."""
    inputs = {name: value for name, value in batch.items() if name not in _LOSS_KEYS}
    hidden = net.base_model(**inputs, use_cache=False).last_hidden_state.flatten(0, 1)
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


def has_plain_head(net: Any) -> bool:
    """Return whether the model's logits are just a linear layer's output for its last hidden states.

    Some models scale or cap their logits, or add another loss. To find out, this runs a copy on the meta device, puts
    known values in the place of the hidden states and of the head's output, and sees if they arrive unchanged.
    """
    if type(net.get_output_embeddings()) is not nn.Linear or getattr(net.config, "output_router_logits", False):
        return False
    head = net.get_output_embeddings()
    hidden, logits = (torch.linspace(-99, 99, 2 * size).view(1, 2, size) for size in head.weight.shape[::-1])
    head_inputs = []

    def replace_hidden(module: nn.Module, arguments: Any, output: Any) -> None:
        output.last_hidden_state = hidden.clone()

    def record_input(module: nn.Module, arguments: Any) -> Tensor:
        head_inputs.append(arguments[0])
        return arguments[0].to("meta", module.weight.dtype)

    try:
        with torch.device("meta"):
            twin = type(net)(copy.deepcopy(net.config)).eval()
        twin.base_model.register_forward_hook(replace_hidden)
        twin.get_output_embeddings().register_forward_pre_hook(record_input)
        twin.get_output_embeddings().register_forward_hook(lambda *_: logits.clone())
        # With a cache, transformers does not read the positions' values to look for packed sequences.
        output = twin(input_ids=torch.zeros(1, 2, dtype=torch.int64, device="meta"), use_cache=True)
        return torch.equal(head_inputs[0], hidden) and torch.equal(output.logits, logits)
    except Exception:  # The model needs real values, as a mixture of experts does. Its own loss is always right.
        return False
