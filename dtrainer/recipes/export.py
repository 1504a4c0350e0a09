"""The work of `dtrainer export` for the recipes' checkpoints: a folder that `from_pretrained` opens."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import dtrainer as dt
from dtrainer.errors import UsageError
from dtrainer.recipes.causal_lm import CausalLM
from dtrainer.recipes.hf import description, folders, hub_weights, lora, nets, vocabulary, writing
from dtrainer.recipes.transformers_model import TransformersModel

import transformers  # isort: skip  # After the recipe's own imports, which say how to install it.

_RUNS_CODE = ("trust_remote_code", "attn_implementation")
"""These settings would run code that the checkpoint names, and change no weight."""


@dataclass
class Export:
    """Writes one checkpoint's model.

    Args:
        checkpoint: Its path or URL.
        state: That of its `SavePretrained`.
        ema: As for `dt.load_weights`.
    """

    checkpoint: str
    state: Mapping[str, Any]
    ema: bool | None

    def __post_init__(self) -> None:
        self._description = self.state.get("transformers_model")  # Release f67f80f stored none.
        self._lora = self.state.get("causal_lm_with_lora")

    def write(self, folder: Path, merges: bool) -> None:
        """Write the model, or its adapter. With `merges`, write the base with the adapter added to its weights."""
        sources = [*(self._description or {}).get("sources", ()), *([self._lora["name"]] if self._lora else [])]
        description.check_is_no_source(folder, sources, "Choose another folder with --output.")
        if not folders.is_replaceable(folder):
            raise UsageError(f"{folder} has files that an export did not write. Choose another folder with --output.")
        try:
            folders.write_folder(folder, self._choose_writer(merges))
        except OSError as error:
            raise UsageError(f"Cannot write {folder}: {error}. Choose another folder with --output.") from None

    def load(self, folder: Path) -> Any:
        """Return a causal language model with the checkpoint's weights. The empty `folder` gets its tokenizer."""
        if self._lora:
            model = self._load_with_base(folder)
            writing.save_for_generation(model.net, model.tokenizer, folder)
            return model.net
        assert self._description
        check_is_causal_lm(self._description["class_name"], self.checkpoint)
        if "adapter" in self._description:
            self._write_without_base(folder)
            return CausalLM(str(folder)).net
        model_class, config = self._unpack_description(folder)
        weights = writing.of_net(dt.load_weights(self.checkpoint, ema=self.ema))
        net = model_class.from_pretrained(None, config=config, state_dict=weights, use_kernels=False)
        net.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        return net

    def _choose_writer(self, merges: bool) -> Callable[[Path], None]:
        if self._lora:
            return self._write_merged if merges else self._write_adapter
        return self._write_without_base

    def _unpack_description(self, folder: Path) -> tuple[Any, Any]:
        """Write its files, and return the model's class and its configuration."""
        assert self._description
        description.write_files(self._description, folder)
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        model_class = getattr(transformers, self._description["class_name"])
        if not (isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)):
            raise UsageError(f"{self.checkpoint} names {model_class}, which is no model of transformers.")
        return model_class, config

    def _write_without_base(self, folder: Path) -> None:
        """The checkpoint has all weights, or all of an adapter's, so a model without values is enough."""
        assert self._description
        model_class, config = self._unpack_description(folder)
        with torch.device("meta"):
            net = model_class(config)
        if adapter := self._description.get("adapter"):
            (folder / transformers.CONFIG_NAME).unlink()  # With it, loaders would take the folder for a whole model.
            model = TransformersModel(net)
            model.net = lora.add_empty_adapter(net, adapter)
            model.save_frozen_weights = False
            writing.save_adapter(model, folder, self.checkpoint, self.ema)
        else:
            hub_weights.write(net, self.checkpoint, folder, self.ema)

    def _write_adapter(self, folder: Path) -> None:
        with dt.defer_init():  # The adapter alone needs none of the base's values.
            model = self._build_with_base(folder)
        writing.save_adapter(model, folder, self.checkpoint, self.ema)
        (folder / transformers.CONFIG_NAME).unlink(missing_ok=True)
        writing.save_for_generation(model.net, model.tokenizer, folder)

    def _write_merged(self, folder: Path) -> None:
        model = self._load_with_base(folder)
        net = lora.merge(model.net)
        writing.save_whole(net, folder)
        writing.save_for_generation(net, model.tokenizer, folder)

    def _load_with_base(self, folder: Path) -> CausalLM:
        model = self._build_with_base(folder)
        model.load_state_dict(dt.load_weights(self.checkpoint, base=model, ema=self.ema))
        return model

    def _build_with_base(self, folder: Path) -> CausalLM:
        """Build the run's `CausalLM` again. The files of its tokenizer are written to `folder` on the way."""
        assert self._lora
        arguments = dict(self._lora)
        recipe_format = arguments.pop("recipe_format", 1)
        new_tokens = arguments.pop("new_tokens", None)
        arguments["config"] = {
            key: value for key, value in (arguments["config"] or {}).items() if key not in _RUNS_CODE
        }
        if self._description:
            description.write_files(self._description, folder)
            arguments["tokenizer"] = None
        model = CausalLM(**arguments)
        model._follow_recipe_format(recipe_format)
        if new_tokens:
            model._add_tokens(new_tokens["ids"], new_tokens["rows"])
        if self._description:
            model.tokenizer = None  # Its files are there already.
            _take_special_ids(nets.base_of(model.net), folder)
        else:
            vocabulary.follow_special_ids(nets.base_of(model.net), model.tokenizer)
        return model


def check_is_causal_lm(class_name: str, source: str) -> None:
    if class_name not in transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        raise UsageError(f"{source} has a {class_name}; expected a causal language model. Use trainer.predict for it.")


def _take_special_ids(net: Any, folder: Path) -> None:
    saved = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    for own, other in ((net.config, saved), (net.config.get_text_config(), saved.get_text_config())):
        for name in filter(lambda name: hasattr(other, name), ("bos_token_id", "eos_token_id", "pad_token_id")):
            setattr(own, name, getattr(other, name))
    net.generation_config = transformers.GenerationConfig.from_pretrained(folder)
