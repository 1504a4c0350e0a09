"""Pre-trains a causal language model on a mixture of text corpora.

dtrainer --model dtrainer.recipes.pretraining.LanguageModel --model.name openai-community/gpt2 \\
    --data dtrainer.recipes.pretraining.Corpus --data.tokenizer openai-community/gpt2 \\
    --data.sources corpus.jsonl --data.tokens 1e9 --trainer.run_dir runs/pretrain
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from typing import Any, Literal

import torch

import dtrainer as dt
from dtrainer.errors import UsageError
from dtrainer.recipes.hf import loading
from dtrainer.recipes.hf.corpus import Corpus
from dtrainer.recipes.hf.next_token import NextTokenModule
from dtrainer.recipes.hf.optimization import AdamWSettings, OptimizerName, ScheduleName, matrices
from dtrainer.recipes.hf.saving import SavePretrained

__all__ = ["Corpus", "LanguageModel"]


class LanguageModel(NextTokenModule):
    """A causal language model that is built from a transformers config, and trained with AdamW.

    Args:
        name: A config.json, a folder that has one, or a model on the Hugging Face Hub.
        config: Changes to that configuration, such as {"num_hidden_layers": 4}.
        pretrained: Start from the weights of name, and not from random ones.
        lr: The peak learning rate.
        warmup_steps: The number of steps over which the learning rate rises to its peak. Below 1, a fraction of all.
        decay_steps: With "wsd", the number of last steps over which it falls to zero. Below 1, a fraction of all.
        schedule: "wsd" is warmup, stable and decay. The others decay during the whole run, or not at all.
        weight_decay: AdamW's weight decay. It applies to matrices, and not to biases or norms.
        betas: AdamW's betas.
        gradient_checkpointing: Compute each layer's activations again in the backward pass, to save their memory.
            "auto" does so on a GPU if a batch would not fit otherwise.
        peak_tflops: One device's peak speed, for the MFU. It is known for common GPUs in bf16 and fp16.
        optimizer: "adamw_8bit" keeps AdamW's state in 8 bits. "muon" uses Muon for the blocks' matrices.
        samples: The prompts to answer at each validation, or how many to take from the validation data.
        sample_tokens: The most tokens in such an answer.
    """

    def __init__(
        self,
        name: str,
        config: dict[str, Any] | None = None,
        pretrained: bool = False,
        lr: float = 6e-4,
        warmup_steps: int | float = 100,
        decay_steps: int | float = 0.1,
        schedule: ScheduleName = "wsd",
        weight_decay: float = 0.1,
        betas: tuple[float, float] = (0.9, 0.95),
        gradient_checkpointing: bool | Literal["auto"] = "auto",
        peak_tflops: float | None = None,
        optimizer: OptimizerName = "adamw",
        samples: int | list[str] = 2,
        sample_tokens: int = 64,
    ) -> None:
        super().__init__()
        loading.check_at_least(0, peak_tflops=peak_tflops)
        self.settings = AdamWSettings(lr, weight_decay, schedule, warmup_steps, decay_steps, betas, optimizer)
        self.optimizer = optimizer
        self.peak_tflops = peak_tflops
        self._name = name
        self._changes = config or {}
        self._is_pretrained = pretrained
        build = loading.load_causal_lm if pretrained else loading.new_causal_lm
        self._set_net(build(name, torch.float32, self._changes), gradient_checkpointing)
        self._counter = CountTokens()
        self.own_callbacks = [SavePretrained(), self._counter, *self._recipe_callbacks(samples, sample_tokens)]

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The data's tokenizer once a call of the trainer has one. Until then, that of `name` or None."""
        return loading.find_tokenizer(self._name)

    def on_data_ready(self) -> None:
        if isinstance(corpus := self._data(), Corpus):
            self._check_length(corpus.sequence_length)
        if self._is_pretrained and self._known_tokens is None and self.tokenizer is not None:
            self._known_tokens = self.tokenizer.get_vocab()
        super().on_data_ready()
        # A saved configuration has the load-balancing loss off, since it is meant for inference.
        has_router_loss = bool(getattr(self.net.config.get_text_config(), "router_aux_loss_coef", None))
        is_chosen = "output_router_logits" in self._changes
        self._balances_experts = has_router_loss and not is_chosen and not self._is_format_1

    def configure_optimizers(self) -> list[Any]:
        self._check_attention()
        if isinstance(corpus := self.trainer.datamodule, Corpus):
            version = str(self.trainer.data_version)
            self._counter.data = {"length": corpus.sequence_length, "mixture": corpus.mixture, "version": version}
        return self.settings.build(self, matrices(self))

    def _check_length(self, sequence_length: int) -> None:
        if sequence_length > (self.max_positions or sequence_length):
            raise UsageError(
                f"sequence_length is {sequence_length}, and the model has {self.max_positions} positions. Lower it, or "
                "raise max_position_embeddings in config."
            )

    def _add_tokens(self, ids: Collection[int], rows: int) -> None:
        if "vocab_size" in self._changes:
            raise UsageError(
                f"The model's vocab_size is {self._changes['vocab_size']}, and the tokenizer needs {rows}. Raise it, "
                "or leave it out of config."
            )
        super()._add_tokens(ids, rows)


class CountTokens(dt.Callback):
    """Adds the tokens so far to the rows, and refuses a resume that would miscount them."""

    def __init__(self) -> None:
        self.data: dict[str, Any] = {}
        """Describes this launch's `Corpus`. With any other data it is empty."""

    def get_training_columns(self, trainer: Any, values: Mapping[str, float]) -> dict[str, float]:
        return {"tokens": trainer.samples_seen * self.data["length"]} if self.data else {}

    def state_dict(self) -> dict[str, Any]:
        return self.data

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not (state and (now := self.data)):
            return
        if state["length"] != now["length"]:
            raise UsageError(
                f"The run counts its tokens in sequences of {state['length']}, and sequence_length is now "
                f"{now['length']}. For another length, start a new run from its weights, with pretrained."
            )
        if state["mixture"] != now["mixture"] and state["version"] == now["version"]:
            raise UsageError(
                "The sources, their text, their weights or val_sequences are not those of the checkpoint, so its "
                "position in them means nothing. To keep the weights, the optimizer and the step, and start on the new "
                "mixture, give the trainer a new data_version (--trainer.data_version)."
            )
