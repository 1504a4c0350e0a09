"""Checks on the real model that each token sees only the tokens that it should. Every rank must call these."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor

from dtrainer.errors import UsageError
from dtrainer.recipes.hf import vocabulary
from dtrainer.recipes.hf.tokenized_data import Packing

Result = TypeVar("Result")

HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}


def check_is_causal(model: Any) -> None:
    """Raise an error unless the model predicts the next token from the earlier ones, and from nothing else."""
    if getattr(model.net.config, "ngram", 1) > 1:
        raise UsageError("This model predicts several tokens at each position. Train it with TransformersModel.")
    try:
        with evaluating(model):
            change = _logits(model, [5, 6, 7, 8]) - _logits(model, [5, 6, 3, 4])
    except UsageError:
        raise
    except ValueError as error:
        raise UsageError(f"This model does not run on tokens alone. transformers says: {error}") from error
    if not _is_negligible(change[:, :2], change[:, 2:], model):
        raise UsageError(
            "This model lets a token see the tokens after it, so it would learn to copy them. For an encoder such as "
            'BERT, set config to {"is_decoder": true}. Otherwise choose a causal language model.'
        )


def check_keeps_apart(model: Any, packing: Packing) -> None:
    """Raise an error unless a conversation in a packed sequence gets the logits that it gets alone.

    transformers masks the attention wherever `position_ids` start again, but not in every model and kernel.
    """
    chunk_size = getattr(model.net.config.get_text_config(), "attention_chunk_size", None)
    if chunk_size and packing.length > chunk_size:
        raise UsageError(
            f"This model attends within chunks of {chunk_size} tokens, whose ends would cut the conversations in a "
            f"packed sequence of {packing.length}. Use shorter sequences, or turn {packing.option} off."
        )

    def last_logits(first_tokens: list[int], positions: list[int]) -> Tensor:
        return _logits(model, [*first_tokens, 5, 6], positions, rows=min(packing.batch_size, 2))[:, 2:]

    with evaluating(model):
        packed = last_logits([7, 8], [0, 1, 0, 1])
        leak = packed - last_logits([3, 4], [0, 1, 0, 1])
        effect = last_logits([7, 8], [0, 1, 2, 3]) - last_logits([3, 4], [0, 1, 2, 3])
        alone = _logits(model, [5, 6, 7, 8])[:, :2]
    if not _is_negligible(leak, effect, model):
        raise UsageError(
            "This model lets one conversation affect the next in a packed sequence, as recurrent layers do, and "
            f"FlashAttention does with a batch_size above 1. Turn {packing.option} off."
        )
    if not _is_negligible(packed - alone, effect, model):
        raise UsageError(
            f"This model gives a packed conversation other positions than it has alone. Turn {packing.option} off."
        )


def _logits(model: Any, tokens: list[int], positions: list[int] | None = None, rows: int = 1) -> Tensor:
    """Each of `tokens` is from 3 to 8, and stands for an id in the first third of the vocabulary.

    The lowest ids are often reserved tokens that were never trained. A model cannot tell those apart.
    """
    ids = [token * max(vocabulary.count_rows(model.net) // 24, 1) for token in tokens]
    inputs = {"input_ids": torch.tensor([ids] * rows, device=model.device)}
    if positions:
        inputs["position_ids"] = torch.tensor([positions] * rows, device=model.device)
    return model(**inputs, use_cache=False).logits[:, -len(tokens) :].float()


def _is_negligible(difference: Tensor, effect: Tensor, model: Any) -> bool:
    """It need not be zero, since kernels round differently for other positions and neighbours."""
    tolerance = 0.1 if is_half_precision(model) else 0.01
    # With one mean, because `estimate` takes every mean for 1. NaN is left to the trainer's own check.
    margin = (tolerance * effect.abs() - difference.abs()).mean()
    return not float(margin) < 0


def is_half_precision(model: Any) -> bool:
    return model.trainer.active_settings["precision"] in HALF_DTYPES or model.net.dtype.itemsize == 2


def in_forward(model: Any, function: Callable[[], Result], weights: dict[str, Tensor] | None = None) -> Result:
    """Run the function in the place of `forward`, around which FSDP gathers the weights that are outside the blocks.

    Meanwhile, `weights` replace the parameters that have their names.
    """
    before = vars(model).get("forward")
    model.forward = function
    try:
        return torch.func.functional_call(model, weights) if weights else model()
    finally:
        del model.forward
        if before:
            model.forward = before


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    half_dtype = None
    with suppress(UsageError):  # The model has no trainer.
        half_dtype = HALF_DTYPES.get(model.trainer.active_settings["precision"])
    autocast = torch.autocast(model.device.type, half_dtype) if half_dtype else nullcontext()
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        # Compiled blocks would be compiled again for these shapes, and then for any shape.
        with torch.no_grad(), autocast, torch.compiler.set_stance("force_eager"):
            yield
    finally:
        torch.clear_autocast_cache()  # Inside a training step, it would go on to use casts that have no gradient.
        model.train(modes[model])  # It may do more than set the flags.
        for module, is_training in modes.items():
            module.training = is_training
