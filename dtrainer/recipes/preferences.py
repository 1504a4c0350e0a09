"""Trains a causal language model to prefer some answers to others, with DPO, IPO or SimPO.

dtrainer --model dtrainer.recipes.preferences.DPO --model.name runs/chat/pretrained \\
    --data dtrainer.recipes.preferences.PreferenceData --data.train pairs.jsonl \\
    --trainer.max_epochs 1 --trainer.run_dir runs/dpo
"""

from __future__ import annotations

import functools
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dtrainer.errors import UsageError
from dtrainer.recipes.causal_lm import CausalLM
from dtrainer.recipes.hf import fast_path, loading, nets, vocabulary
from dtrainer.recipes.hf.next_token import Batch
from dtrainer.recipes.hf.preference_data import PreferenceData
from dtrainer.recipes.hf.reference import Reference

__all__ = ["DPO", "PreferenceData"]

_TIE = 1e-9
"""Before the first update, each margin is 0 but for the order in which the ranks add."""
_DEFAULT_BETAS = {"dpo": 0.1, "ipo": 0.1, "simpo": 2.0}


class DPO(CausalLM):
    """Trains on `PreferenceData`. The reference is the model that the run started from.

    Args:
        name: A model on the Hugging Face Hub, or a folder from save_pretrained. A LoRA adapter is trained further.
        lr: The peak learning rate. By default 1e-6, or 1e-5 with LoRA.
        loss_type: "simpo" needs no reference.
        beta: Scales the rewards. A higher one keeps the model nearer the reference. By default 0.1, or 2 for "simpo".
        simpo_gamma: The margin by which "simpo" wants the chosen answer's reward to lead.
        sft_weight: The weight of an added term: the chosen answer's mean cross-entropy.
    """

    def __init__(
        self,
        name: str,
        lr: float | None = None,
        *,
        loss_type: Literal["dpo", "ipo", "simpo"] = "dpo",
        beta: float | None = None,
        simpo_gamma: float = 0.5,
        sft_weight: float = 0.0,
        **kwargs: Any,
    ) -> None:
        if loss_type not in _DEFAULT_BETAS:
            raise UsageError(f'loss_type is {loss_type!r}; expected "dpo", "ipo" or "simpo".')
        loading.check_at_least(0, lr=lr, beta=beta, simpo_gamma=simpo_gamma, sft_weight=sft_weight)
        if beta == 0:
            raise UsageError("beta is 0, so the answers would make no difference. Set it above 0, for example to 0.1.")
        super().__init__(name, lr=0.0, **kwargs)
        default_lr = 1e-5 if nets.is_adapter(self.net) else 1e-6
        self.lr = default_lr if lr is None else lr
        self.loss_type = loss_type
        self.beta = beta or _DEFAULT_BETAS[loss_type]
        self.simpo_gamma = simpo_gamma
        self.sft_weight = sft_weight
        self._build_again = functools.partial(CausalLM, loading.absolute_if_folder(name), **kwargs)
        self._reference = Reference()
        self.own_callbacks = [*self.own_callbacks, self._reference]
        _turn_dropout_off(self.net)

    def on_data_ready(self) -> None:
        if not isinstance(self._data(), PreferenceData):
            raise UsageError(
                f"{type(self).__name__} needs a PreferenceData. Pass that as the datamodule, or as --data."
            )
        super().on_data_ready()

    # The reference

    def prepare_reference(self) -> None:
        """Every rank must call this, once the model has its weights."""
        trainer: Any = self.trainer
        data = self._data()
        datasets = [data.train_set] * trainer.fitting + [data.val_set] * (trainer.limit_val_batches != 0)
        # SimPO takes only the probe. A later launch with another loss then knows that the weights have changed.
        self._reference.complete(self, [] if self.loss_type == "simpo" else datasets, data.batch_size)

    def build_initial(self) -> CausalLM:
        """Return a new model like the one that the run started from."""
        initial = self._build_again()
        if added := self._new_tokens - initial._new_tokens:
            initial._add_tokens(added, vocabulary.count_rows(self.net))
        return initial

    def on_validation_start(self) -> None:
        super().on_validation_start()
        if not self.trainer.fitting:
            self.prepare_reference()

    # The steps

    def batch_weight(self, batch: Batch) -> int:
        """Return the number of pairs."""
        return len(batch["label_counts"]) // 2

    def before_transfer(self, batch: Batch) -> Batch:
        """Put the log-probabilities of the `reference` in the place of the answers' `keys`."""
        batch = dict(batch)
        keys = batch.pop("keys")
        if self.loss_type == "simpo" or nets.has_no_values(self):
            reference = torch.zeros(len(keys), dtype=torch.float64)
        else:
            reference = self._reference.of(keys)
        return super().before_transfer(batch) | {"reference": reference}

    def training_step(self, batch: Batch) -> Tensor:
        loss = self._preference_loss(batch, prefix="")
        if self._flops:
            self._flops.log(self, batch, batch["label_counts"].sum())
        return loss

    def validation_step(self, batch: Batch) -> None:
        self.log("val_loss", self._preference_loss(batch, prefix="val_"))

    def on_validation_end(self) -> None:
        """The loss is no cross-entropy, so it has no perplexity."""

    def _takes_flat_batches(self) -> bool:
        return not fast_path.has_own_steps(self, DPO)

    def _preference_loss(self, batch: Batch, prefix: str) -> Tensor:
        """The tensors have a row for each pair, with the chosen answer first."""
        scores = self._score({name: value for name, value in batch.items() if name != "reference"})
        log_probabilities = scores.log_probabilities.view(-1, 2)
        lengths = batch["label_counts"].view(-1, 2)
        log_ratios = log_probabilities - batch["reference"].view(-1, 2)
        rewards = self.beta * (log_ratios / lengths if self.loss_type == "simpo" else log_ratios)
        margins = rewards[:, 0] - rewards[:, 1]

        if self.loss_type == "ipo":
            per_token = log_ratios / lengths
            losses = (per_token[:, 0] - per_token[:, 1] - 1 / (2 * self.beta)).square()
        else:
            losses = -F.logsigmoid(margins - (self.simpo_gamma if self.loss_type == "simpo" else 0))
        loss = (losses - self.sft_weight * log_probabilities[:, 0] / lengths[:, 0]).mean().float()

        means = {"reward_chosen": rewards[:, 0], "reward_rejected": rewards[:, 1], "reward_margin": margins}
        means["reward_accuracy"] = (margins > _TIE).double()
        self.log_dict({prefix + name: values.mean() for name, values in means.items()}, weight=len(margins))
        chosen_tokens = lengths[:, 0].sum()
        self.log(f"{prefix}token_accuracy", scores.hits[::2].sum() / chosen_tokens, weight=chosen_tokens)
        return loss if scores.auxiliary_loss is None else loss + scores.auxiliary_loss


def _turn_dropout_off(net: nn.Module) -> None:
    """The reference has none, so dropout would lower each reward by much more than training changes it."""
    for name, module in net.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0
        for attribute, value in vars(module).items():
            if isinstance(value, float) and ("dropout" in attribute or attribute == "layerdrop"):
                setattr(module, attribute, 0.0)
