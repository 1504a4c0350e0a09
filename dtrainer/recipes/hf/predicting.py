"""Has a model of transformers generate its predictions for a batch that was made for its loss."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dtrainer.errors import UsageError
from dtrainer.recipes.hf import IGNORE_INDEX, flat_batches, generation, nets

_OF_THE_ANSWER = ("labels", "shift_labels", "decoder_input_ids", "decoder_attention_mask", "decoder_inputs_embeds")
_LENGTH_OPTIONS = ("max_length", "max_new_tokens")


def generate(net: Any, batch: Mapping[str, Any], options: Mapping[str, Any], pad_id: int) -> Tensor:
    """Return the ids. A model without an encoder continues the tokens before each row's first label."""
    base = nets.base_of(net)
    inputs = {name: value for name, value in batch.items() if name not in _OF_THE_ANSWER}
    if not base.config.is_encoder_decoder:
        inputs = _only_prompts(inputs, batch.get("labels"))
    prompt_length = 0 if base.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    defaults = generation.default_options(base) | {"pad_token_id": pad_id, "synced_gpus": nets.is_sharded(net) or None}
    if not any(options.get(name) or getattr(base.generation_config, name) for name in _LENGTH_OPTIONS):
        # transformers' own default of 20 tokens would lower every score in silence.
        room = (nets.max_positions(net) or torch.inf) - prompt_length - 1
        defaults["max_new_tokens"] = min(generation.DEFAULT_NEW_TOKENS, room)
    output = net.generate(**inputs, **defaults | dict(options))
    return getattr(output, "sequences", output)[:, prompt_length:]


def join(batches: list[Tensor], pad_id: int) -> Tensor:
    """Concatenate generated ids. Under FSDP, a batch may end in padding because another rank's went on."""
    longest = max(each.shape[1] for each in batches)
    ids = torch.cat([F.pad(each, (0, longest - each.shape[1]), value=pad_id) for each in batches])
    used = (ids != pad_id).any(0).nonzero()
    return ids[:, : int(used.max()) + 1 if len(used) else 1]


def _only_prompts(inputs: dict[str, Any], labels: Tensor | None) -> dict[str, Any]:
    is_prompt = flat_batches.is_token(inputs)
    if labels is not None:
        is_prompt = is_prompt & ((labels != IGNORE_INDEX).cumsum(1) == 0)
    if not is_prompt.any(1).all():
        raise UsageError(
            "predict_with_generate needs a prompt, and a sample has a label for its first token. Set the labels of "
            "each prompt's tokens to -100."
        )

    def cut(values: Tensor) -> Tensor:
        return generation.pad_on_the_left([row[kept] for row, kept in zip(values, is_prompt, strict=True)])

    inputs = {name: value for name, value in inputs.items() if name != "position_ids"}
    inputs["attention_mask"] = is_prompt.long()
    return {
        name: cut(each) if getattr(each, "shape", None) == is_prompt.shape else each for name, each in inputs.items()
    }
