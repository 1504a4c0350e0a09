"""Fine-tunes a Hugging Face causal language model on text or on conversations, in whole or with LoRA.

dtrainer --model dtrainer.recipes.causal_lm.CausalLM --model.name distilbert/distilgpt2 \\
    --data dtrainer.recipes.causal_lm.TextData --data.tokenizer distilbert/distilgpt2 \\
    --data.train train.jsonl --trainer.max_epochs 1 --trainer.run_dir runs/lm
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

import dtrainer as dt
from dtrainer.errors import UsageError
from dtrainer.recipes.hf import IGNORE_INDEX, loading, loss, packing, require, saving
from dtrainer.recipes.hf.chat_data import ChatData
from dtrainer.recipes.hf.optimization import AdamWSettings, ScheduleName, matrices
from dtrainer.recipes.hf.saving import SavePretrained
from dtrainer.recipes.hf.text_data import Batch, TextData

__all__ = ["CausalLM", "ChatData", "SavePretrained", "TextData"]

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class NextTokenModule(dt.Module):
    """What fine-tuning and pre-training share: the loss of the transformers model `net`, and saving it."""

    preferred_precision = "bf16"
    prefers_master_weights = True

    net: Any
    tokenizer: Any
    _has_plain_head = False

    def _set_net(self, net: Any, gradient_checkpointing: bool) -> None:
        self.net = net.train()  # `from_pretrained` returns a model in eval mode.
        self._has_plain_head = loss.has_plain_head(net)
        if gradient_checkpointing:
            # Newer releases of transformers have renamed this method.
            enable = getattr(net, "activation_checkpointing_enable", None) or net.gradient_checkpointing_enable
            enable({"use_reentrant": False})

    def forward(self, **inputs: Any) -> Any:
        return self.net(**inputs)

    def batch_weight(self, batch: Batch) -> int:
        """Return the number of tokens that the batch's loss averages over.

        The trainer weights each batch by this, so a step's loss is the mean over all of its tokens.
        """
        return int((loss.next_tokens(batch) != IGNORE_INDEX).sum())

    def training_step(self, batch: Batch) -> Tensor:
        return self._loss(batch)

    def validation_step(self, batch: Batch) -> None:
        self.log("val_loss", self._loss(batch))

    def on_validation_end(self) -> None:
        # This uses the loss over all tokens, because a mean of each batch's perplexity would depend on the batch size.
        self.log("val_perplexity", torch.tensor(self.trainer.metrics["val_loss"], dtype=torch.float64).exp())

    def _loss(self, batch: Batch) -> Tensor:
        if not self._has_plain_head or getattr(getattr(self.net, "active_peft_config", 0), "is_prompt_learning", False):
            return loss.models_own_loss(self.net, batch)
        # peft puts LoRA's layers into the model that it wraps.
        return loss.chunked_loss(getattr(self.net, "get_base_model", lambda: self.net)(), batch)

    def save_pretrained(self, folder: str | Path, checkpoint: str | Path | None = None) -> None:
        """Write the model, or with LoRA its adapter, and the tokenizer to `folder`, for `from_pretrained`.

        Args:
            folder: Where to write.
            checkpoint: A checkpoint or a run folder, whose weights are written in the place of the model's own. A model
                that FSDP has sharded needs this, since no rank has its weights.
        """
        saving.save_net_and_tokenizer(self, Path(folder), checkpoint)


class CausalLM(NextTokenModule):
    """Fine-tunes a pretrained causal language model with AdamW.

    Args:
        name: A model on the Hugging Face Hub, or a folder from save_pretrained.
        lr: The peak learning rate.
        warmup_steps: The number of steps over which the learning rate rises to its peak. Below 1, a fraction of all.
        weight_decay: AdamW's weight decay. It applies to matrices, and not to biases or norms.
        config: Changes to the model's configuration, such as {"attention_dropout": 0.1}.
        schedule: How the learning rate falls to zero after the warmup. "wsd" does so in the last tenth of the run.
        tokenizer: The tokenizer to save with the model, if it is not that of name.
        gradient_checkpointing: Compute each layer's activations again in the backward pass, to save their memory.
        lora_rank: Train LoRA adapters of this rank, and freeze the rest. Checkpoints then leave the rest out.
        lora_alpha: The adapters are scaled by lora_alpha / lora_rank. By default it is twice the rank.
        lora_dropout: The dropout on the adapters' inputs.
        lora_targets: The names of the layers that get an adapter. By default all linear layers but the head.
        base_dtype: The dtype of the frozen weights, with LoRA. Trained weights are always float32.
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
        gradient_checkpointing: bool = False,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        lora_dropout: float = 0.0,
        lora_targets: list[str] | None = None,
        base_dtype: Literal["fp32", "bf16"] = "fp32",
    ) -> None:
        super().__init__()
        self.lr, self.warmup_steps, self.weight_decay, self.schedule = lr, warmup_steps, weight_decay, schedule
        self._settings()
        lora: dict[str, Any] = {"lora_rank": lora_rank, "lora_alpha": lora_alpha, "lora_dropout": lora_dropout}
        lora |= {"lora_targets": lora_targets, "base_dtype": base_dtype}
        _check_lora(**lora)

        name, tokenizer = _absolute_if_folder(name), _absolute_if_folder(tokenizer or name)
        self.tokenizer = loading.load_tokenizer(tokenizer)
        self._set_net(loading.load_causal_lm(name, _DTYPES[base_dtype], config or {}), gradient_checkpointing)
        to_build_again = None
        if lora_rank:
            self.net = _add_lora(self.net, lora_rank, lora_alpha or 2 * lora_rank, lora_dropout, lora_targets)
            self.save_frozen_weights = False
            to_build_again = {"name": name, "config": config, "tokenizer": tokenizer, **lora}
        self.own_callbacks = [SavePretrained(lora=to_build_again)]

    def configure_optimizers(self) -> list[Any]:
        # This is the first call that every rank makes with the model on its device and the data known.
        data = self.trainer.datamodule
        if isinstance(data, ChatData):
            loading.check_vocabulary(self.net, data.tokenizer, data.used_ids)
        if getattr(data, "packing", False):
            packing.check_keeps_apart(self, data.batch_size)
        return self._settings().build(self, matrices(self))

    def _settings(self) -> AdamWSettings:
        return AdamWSettings(self.lr, self.weight_decay, self.schedule, self.warmup_steps)


def export_lora(arguments: dict[str, Any], checkpoint: str, folder: Path, merge: bool) -> None:
    """Do the work of `dtrainer export` for a LoRA checkpoint, which has the `arguments` of its `CausalLM`."""
    if not saving.is_replaceable(folder):
        raise UsageError(f"{folder} has files that an export did not write. Choose another folder with --output.")
    # These two would run code that the checkpoint names, and change no weight.
    config = {
        k: v for k, v in (arguments["config"] or {}).items() if k not in ("trust_remote_code", "attn_implementation")
    }
    with dt.defer_init():  # The adapter alone needs none of the base's values.
        model = CausalLM(**{**arguments, "config": config})

    def write_merged(partial: Path) -> None:
        model.load_state_dict(dt.load_weights(checkpoint, base=model))
        _merge(model.net).save_pretrained(partial)
        model.tokenizer.save_pretrained(partial)

    try:
        saving.write_folder(folder, write_merged if merge else lambda to: model.save_pretrained(to, checkpoint))
    except OSError as error:
        raise UsageError(f"Cannot write {folder}: {error}. Choose another folder with --output.") from None


def _merge(net: Any) -> Any:
    """Return the base with the adapters added to its weights. It is float32, since bf16 would round many away."""
    base = net.float().get_base_model()
    layers = [base.get_input_embeddings(), base.get_output_embeddings()]
    embedding, head = (getattr(layer, "base_layer", layer) for layer in layers)
    if layers != [embedding, head] and head.weight is embedding.weight:  # An adapter changes only one of the two.
        head.weight = torch.nn.Parameter(head.weight.detach().clone(), requires_grad=False)
        base.config.tie_word_embeddings = False
    return net.merge_and_unload()


def _absolute_if_folder(name: str) -> str:
    """An adapter and a checkpoint record their base, and may be opened from another directory."""
    return os.path.abspath(path) if os.path.isdir(path := os.path.expanduser(name)) else name


def _check_lora(lora_rank: Any, lora_alpha: Any, lora_dropout: Any, lora_targets: Any, base_dtype: str) -> None:
    loading.check_at_least(0, lora_rank=lora_rank, lora_alpha=lora_alpha, lora_dropout=lora_dropout)
    if base_dtype not in _DTYPES:
        raise UsageError(f'base_dtype is {base_dtype!r}; expected "fp32" or "bf16".')
    if not lora_rank and base_dtype != "fp32":
        raise UsageError(
            "base_dtype is for the frozen weights, and needs lora_rank. Half precision would round a trained weight's "
            "small updates away. With the trainer's precision bf16, the passes use bf16 weights in any case."
        )
    if not lora_rank and (lora_alpha or lora_dropout or lora_targets):
        raise UsageError("lora_alpha, lora_dropout and lora_targets need lora_rank. Set it, for example to 8.")


def _add_lora(net: Any, rank: int, alpha: float, dropout: float, targets: list[str] | None) -> Any:
    require("peft")
    import peft

    settings = peft.LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=alpha, lora_dropout=dropout, target_modules=targets or "all-linear"
    )
    try:
        return peft.get_peft_model(net, settings).train()
    except ValueError as error:
        raise UsageError(
            f"LoRA cannot be added with lora_targets={targets}. Name other layers. peft says: {error}"
        ) from None
