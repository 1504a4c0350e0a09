"""Fine-tunes a Hugging Face causal language model on text or on conversations, in whole or with LoRA.

dtrainer --model dtrainer.recipes.causal_lm.CausalLM --model.name distilbert/distilgpt2 \\
    --data dtrainer.recipes.causal_lm.TextData --data.train train.jsonl \\
    --trainer.max_epochs 1 --trainer.run_dir runs/lm
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import nullcontext
from typing import Any, Literal

import torch
from torch import Tensor

import dtrainer as dt
from dtrainer.errors import UsageError
from dtrainer.recipes.hf import loading, lora, nets, nf4, vocabulary, writing
from dtrainer.recipes.hf.chat_data import ChatData
from dtrainer.recipes.hf.next_token import NextTokenModule
from dtrainer.recipes.hf.optimization import AdamWSettings, OptimizerName, ScheduleName, matrices
from dtrainer.recipes.hf.preference_data import PreferenceData
from dtrainer.recipes.hf.saving import SavePretrained
from dtrainer.recipes.hf.text_data import TextData
from dtrainer.recipes.hf.tokenized_data import TokenizedData

__all__ = ["CausalLM", "ChatData", "SavePretrained", "TextData"]

_DTYPES = {"auto": torch.float32, "fp32": torch.float32, "bf16": torch.bfloat16, "nf4": torch.bfloat16}


class CausalLM(NextTokenModule):
    """Fine-tunes a pretrained causal language model with AdamW.

    Args:
        name: A model on the Hugging Face Hub, or a folder from save_pretrained. A LoRA adapter is trained further.
        lr: The peak learning rate.
        warmup_steps: The number of steps over which the learning rate rises to its peak. Below 1, a fraction of all.
        weight_decay: AdamW's weight decay. It applies to matrices, and not to biases or norms.
        config: Changes to the model's configuration, such as {"attention_dropout": 0.1}.
        schedule: How the learning rate falls to zero after the warmup. "wsd" does so in the last tenth of the run.
        tokenizer: The tokenizer, if it is neither the data's nor that of name. The model gets rows for new tokens.
        gradient_checkpointing: Compute each layer's activations again in the backward pass, to save their memory.
            "auto" does so on a GPU if the largest batch would not fit otherwise.
        lora_rank: Train LoRA adapters of this rank, and freeze the rest. Checkpoints then leave the rest out.
        lora_alpha: The adapters are scaled by lora_alpha / lora_rank. By default it is twice the rank.
        lora_dropout: The dropout on the adapters' inputs.
        lora_targets: The names of the layers that get an adapter. By default the experts and the linear layers
            that text passes through, but not the head or a router.
        base_dtype: The dtype of the frozen weights, with LoRA. "auto" is "bf16" if the passes use bf16 weights.
            "nf4" keeps the blocks' linear layers in 4 bits, which is QLoRA. Trained weights are always float32.
        optimizer: "adamw_8bit" keeps AdamW's state in 8 bits. "muon" uses Muon for the blocks' matrices.
        samples: The prompts to answer at each validation, or how many to take from the validation data.
        sample_tokens: The most tokens in such an answer.
    """

    def __init__(
        self,
        name: str,
        lr: float = 5e-5,
        warmup_steps: int | float = 0,
        weight_decay: float = 0.0,
        config: dict[str, Any] | None = None,
        *,
        schedule: ScheduleName = "linear",
        tokenizer: str | None = None,
        gradient_checkpointing: bool | Literal["auto"] = "auto",
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        lora_dropout: float = 0.0,
        lora_targets: list[str] | None = None,
        base_dtype: Literal["auto", "fp32", "bf16", "nf4"] = "auto",
        optimizer: OptimizerName = "adamw",
        samples: int | list[str] = 2,
        sample_tokens: int = 64,
    ) -> None:
        super().__init__()
        self.lr = lr
        self.warmup_steps = warmup_steps
        self.weight_decay = weight_decay
        self.schedule = schedule
        self.optimizer = optimizer
        self.base_dtype = base_dtype
        self._settings()
        self._lora = lora.LoraSettings(lora_rank, lora_alpha, lora_dropout, lora_targets)
        loading.refuse_run_folder(name)
        name = loading.absolute_if_folder(name)
        adapter = lora.find_adapter(name)
        _check_lora(self._lora, base_dtype, uses_lora=bool(lora_rank or adapter))

        base_name = adapter.base_model_name_or_path if adapter else name
        tokenizer = tokenizer and loading.absolute_if_folder(tokenizer)
        self._load_tokenizer(tokenizer, name, base_name)
        with dt.defer_init() if base_dtype == "nf4" else nullcontext():
            net = loading.load_causal_lm(base_name, _DTYPES[base_dtype], config or {})
        self._set_net(net, gradient_checkpointing)
        to_quantize = lora.default_layers(net, self._trace.idle_layers) if base_dtype == "nf4" else []
        layers_to_quantize = [net.get_submodule(each) for each in to_quantize]
        self.stop_ids_of_base = vocabulary.stop_ids_of(self.net)

        self.changed_embeddings: dict[str, Tensor] = {}
        """The frozen weights that are saved with the adapter, because they are not those of its base."""
        self._refusal: UsageError | None = None
        """What is wrong with the LoRA settings. A run of recipe format 1 was not refused for it, and may resume."""
        self._to_build_again: dict[str, Any] = {}
        if adapter:
            self._open_adapter(name, adapter)
        elif lora_rank:
            self._add_adapters()
        if base_dtype == "nf4":  # After peft has opened an adapter, since some kinds change the base.
            with dt.defer_init():
                nf4.quantize_layers(self.net, layers_to_quantize)
        if nets.is_adapter(self.net):
            self.save_frozen_weights = False
            config = config and loading.without_secrets(config)
            self._to_build_again = {"name": name, "config": config, "tokenizer": tokenizer}
            self._to_build_again["base_dtype"] = "fp32" if base_dtype == "auto" else base_dtype
            self._to_build_again |= {f"lora_{option}": value for option, value in vars(self._lora).items()}
            self._to_build_again["recipe_format"] = 2
        self.own_callbacks = [
            SavePretrained(lora=self._to_build_again),
            *self._recipe_callbacks(samples, sample_tokens),
        ]

    def choose_settings(self) -> dict[str, Any]:
        if not (self.base_dtype == "auto" and nets.is_adapter(self.net)):
            return {}
        settings = self.trainer.active_settings
        is_rounded_in_passes = settings["precision"] in ("bf16", "fp8") and settings["master_weights"] is True
        return {"base_dtype": "bf16" if is_rounded_in_passes else "fp32"}

    def on_data_ready(self) -> None:
        if isinstance(self._data(), PreferenceData) and type(self).training_step is CausalLM.training_step:
            raise UsageError("CausalLM would teach the rejected answers too. Use dtrainer.recipes.preferences.DPO.")
        self._follow_recipe_format(self.trainer.recipe_format)
        if self.base_dtype == "auto" and self.trainer.active_settings.get("base_dtype") == "bf16":
            lora.round_base_to_bf16(self.net)
            self._to_build_again["base_dtype"] = "bf16"
        super().on_data_ready()

    def configure_optimizers(self) -> list[Any]:
        self._check_attention()  # This is the first call that every rank makes with the model on its device.
        return self._settings().build(self, matrices(self))

    def _settings(self) -> AdamWSettings:
        return AdamWSettings(self.lr, self.weight_decay, self.schedule, self.warmup_steps, optimizer=self.optimizer)

    # The tokenizer

    def _load_tokenizer(self, given: str | None, name: str, base_name: str) -> None:
        own = loading.find_tokenizer(name)
        if own is None and base_name != name:
            own = loading.find_tokenizer(base_name)
        self._known_tokens = None if own is None else own.get_vocab()
        self._is_tokenizer_given = given is not None
        self.tokenizer = own if given in (None, name) else loading.load_tokenizer(given)

    def _adopt_tokenizer(self, tokenizer: Any) -> None:
        if self.tokenizer is not None and self.tokenizer is not tokenizer and not self._is_format_1:
            changed = vocabulary.changed_ids(self.tokenizer, tokenizer.get_vocab())
            are_both_given = self._is_tokenizer_given and self._data().tokenizer_name is not None
            if are_both_given and (changed or len(tokenizer) != len(self.tokenizer)):
                raise UsageError(
                    f"The model's tokenizer is {self.tokenizer.name_or_path} and the data's is "
                    f"{tokenizer.name_or_path}, and their vocabularies differ. Set only one of the two."
                )
            if changed.difference(self.tokenizer.added_tokens_decoder):
                raise UsageError(
                    f"The data's tokenizer, {tokenizer.name_or_path}, has other ids for ordinary tokens than the model "
                    "was trained with. Leave it out. To replace the vocabulary on purpose, set the model's tokenizer."
                )
        self.tokenizer = tokenizer

    def _find_new_tokens(self, data: Any) -> set[int]:
        ids = super()._find_new_tokens(data)
        has_frozen_head = nets.is_adapter(self.net) and not lora.adapts_token_layers(self.net)
        if has_frozen_head and isinstance(data, TokenizedData) and not nets.is_sharded(self):
            ids |= vocabulary.untrained_ids(self.net, self.tokenizer, data.used_ids())
        return ids

    def _add_tokens(self, ids: Collection[int], rows: int) -> None:
        if not nets.is_adapter(self.net):
            super()._add_tokens(ids, rows)
            return
        self.net = lora.add_tokens(self.net, ids, rows, self._lora.dropout)
        self._to_build_again["new_tokens"] = {"ids": sorted({*self._new_tokens, *ids}), "rows": rows}
        if self.changed_embeddings:
            self.changed_embeddings = writing.copy_embeddings(self.net)

    # LoRA

    def _add_adapters(self) -> None:
        try:
            self._lora.check_targets(self.net)
        except UsageError as error:
            self._refusal = error
        config = self._lora.config_for(self.net, self._trace.idle_layers)
        if self._trace.idle_layers and not nets.has_layerdrop(self.net.config):
            self.may_skip_parameters = not self._trace.idle_layers.isdisjoint(config.target_modules)
        self.net = lora.add_adapters(self.net, config, self._lora.dropout)

    def _open_adapter(self, name: str, config: Any) -> None:
        try:
            self._lora.check_continues(config, name)
        except UsageError as error:
            self._refusal = error
        tokens = max((self._known_tokens or {}).values(), default=0) + 1
        self.net, has_embeddings = lora.open_adapter(self.net, name, config, tokens, self._lora.dropout)
        self._new_tokens |= lora.trained_tokens(config)
        if has_embeddings:
            self.changed_embeddings = writing.copy_embeddings(self.net)

    def _follow_recipe_format(self, recipe_format: int) -> None:
        """A run of format 1 has the adapters that peft chooses. Its checkpoint is about to be loaded into them."""
        if recipe_format == 1 and self._lora.rank and self._to_build_again["recipe_format"] != 1:
            self.net = lora.add_adapters(self.net.unload(), self._lora.config_of_format_1(), self._lora.dropout)
            self._to_build_again["recipe_format"] = 1
            self._refusal = None
        if self._refusal:
            raise self._refusal


def _check_lora(settings: lora.LoraSettings, base_dtype: str, uses_lora: bool) -> None:
    if base_dtype not in _DTYPES:
        raise UsageError(f'base_dtype is {base_dtype!r}; expected "auto", "fp32", "bf16" or "nf4".')
    if not uses_lora and base_dtype not in ("auto", "fp32"):
        raise UsageError(
            "base_dtype is for the frozen weights, and needs lora_rank. Half precision would round a trained weight's "
            "small updates away. With the trainer's precision bf16, the passes use bf16 weights in any case."
        )
    if not uses_lora and (settings.alpha or settings.dropout or settings.targets):
        raise UsageError("lora_alpha, lora_dropout and lora_targets need lora_rank. Set it, for example to 8.")
