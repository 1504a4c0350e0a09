"""Writes the files that `from_pretrained` opens, with a model's own weights or with those of a checkpoint."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

import dtrainer as dt
from dtrainer.errors import UsageError
from dtrainer.recipes.hf import hub_weights, nets


def save_net_and_tokenizer(model: Any, folder: Path, checkpoint: str | Path | None) -> None:
    """Write `model.net`, which is a transformers or a peft model, and `model.tokenizer`."""
    save_net(model, folder, checkpoint)
    save_for_generation(model.net, model.tokenizer, folder)


def save_net(model: Any, folder: Path, checkpoint: str | Path | None) -> None:
    net = model.net
    if checkpoint is None and nets.is_sharded(model):
        raise UsageError(
            "FSDP has sharded this model, so its weights must come from a checkpoint. Pass one, as in "
            'save_pretrained(folder, checkpoint="runs/lm/checkpoints/best.pt").'
        )
    if nets.is_adapter(net):
        save_adapter(model, folder, checkpoint)
    elif checkpoint is None:
        save_whole(net, folder)
    elif nets.is_sharded(model):
        hub_weights.write(net, checkpoint, folder)
        save_config(net, folder)
    else:
        save_whole(net, folder, of_net(dt.load_weights(checkpoint, base=model)))


def save_whole(net: Any, folder: Path, weights: dict[str, Any] | None = None) -> None:
    """Write the weights and `config.json`. Call `save_for_generation` afterwards."""
    # transformers refuses to save some generation options that it loads, such as a temperature without sampling.
    generation_config = getattr(net, "generation_config", None)
    net.generation_config = transformers.GenerationConfig()
    try:
        net.save_pretrained(folder, state_dict=weights)
    finally:
        net.generation_config = generation_config


def save_config(net: Any, folder: Path) -> None:
    config = copy.deepcopy(net.config)
    config.dtype = net.dtype  # It may have been loaded in bf16, and been trained with float32 masters.
    config.architectures = [class_name_of(net)]
    if type(net).__module__.startswith("transformers_modules."):  # Its code came with the model.
        transformers.dynamic_module_utils.custom_object_save(net, folder, config=config)
    config.save_pretrained(folder)


def class_name_of(net: Any) -> str:
    return type(net).__name__.removeprefix("FSDP")  # FSDP makes a subclass for each module that it shards.


def save_for_generation(net: Any, tokenizer: Any, folder: Path) -> None:
    base = nets.base_of(net)
    if base.can_generate():
        base.generation_config.to_json_file(folder / transformers.utils.GENERATION_CONFIG_NAME)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


def save_adapter(model: Any, folder: Path, checkpoint: str | Path | None, ema: bool | None = None) -> None:
    """Write the adapter of the peft model `model.net`, and with it any `model.changed_embeddings`."""
    net = model.net
    embeddings = getattr(model, "changed_embeddings", {})
    # Left to itself, peft may also want embeddings that the checkpoint leaves out.
    options = {} if model.save_frozen_weights and not embeddings else {"save_embedding_layers": bool(embeddings)}
    if checkpoint is None:
        net.save_pretrained(folder, **options)
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* which are frozen")  # An adapter has none of those.
        weights = embeddings | of_net(dt.load_weights(checkpoint, ema=ema))
    if unknown := weights.keys() - net.state_dict().keys():  # peft would pass over them.
        raise UsageError(
            f"{checkpoint} has {min(unknown)}, which this model's adapter lacks. Build the model as the run did, or "
            "use dtrainer export."
        )
    with _prompts_from(net, weights):
        net.save_pretrained(folder, state_dict=weights, **options)


def copy_embeddings(net: Any) -> dict[str, Tensor]:
    """Return the weights of the embedding and of the head. If they are frozen, no checkpoint may have them."""
    layers = [layer for layer in (net.get_input_embeddings(), net.get_output_embeddings()) if layer is not None]
    copies = {each: each.detach().to("cpu", copy=True) for layer in layers for each in layer.parameters()}
    return {name: copies[each] for name, each in net.named_parameters(remove_duplicate=False) if each in copies}


@contextmanager
def _prompts_from(net: Any, weights: dict[str, Any]) -> Iterator[None]:
    """peft takes a learned prompt from the model, whatever `state_dict` it is given."""
    own = {name: value.clone() for name, value in net.state_dict().items() if name.startswith("prompt_encoder.")}
    if own:
        net.load_state_dict({name: weights[name] for name in own if name in weights}, strict=False)
    try:
        yield
    finally:
        if own:
            net.load_state_dict(own, strict=False)


def of_net(weights: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix("net."): value for name, value in weights.items() if name.startswith("net.")}
