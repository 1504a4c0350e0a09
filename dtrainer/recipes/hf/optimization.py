"""The optimizers and the learning rate schedules. The default is AdamW, as the Hugging Face Trainer sets it up."""

from __future__ import annotations

import math
import re
import warnings
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
import transformers

import dtrainer as dt
from dtrainer.errors import UsageError
from dtrainer.recipes.hf.adamw_8bit import AdamW8bit, require_torchao
from dtrainer.recipes.hf.loading import check_at_least
from dtrainer.recipes.hf.muon import Muon, block_matrices

OptimizerName = Literal["adamw", "adamw_8bit", "muon"]
ScheduleName = Literal["linear", "cosine", "constant", "wsd"]
_BIAS_OR_NORM = re.compile(r"bias|(layer|rms)norm|[._]norm\.")


@dataclass
class AdamWSettings:
    """A number of steps that is a float below 1 is a fraction of the run."""

    lr: float
    weight_decay: float
    schedule: ScheduleName
    warmup_steps: float
    decay_steps: float = 0.1
    betas: tuple[float, float] = (0.9, 0.999)
    optimizer: OptimizerName = "adamw"

    def __post_init__(self) -> None:
        check_at_least(0, lr=self.lr, weight_decay=self.weight_decay)
        check_at_least(0, warmup_steps=self.warmup_steps, decay_steps=self.decay_steps)
        if self.schedule not in get_args(ScheduleName):
            raise UsageError(f"schedule is {self.schedule!r}; expected one of {', '.join(get_args(ScheduleName))}.")
        if self.optimizer not in get_args(OptimizerName):
            raise UsageError(f"optimizer is {self.optimizer!r}; expected one of {', '.join(get_args(OptimizerName))}.")
        if self.optimizer == "adamw_8bit":
            require_torchao()

    def build(self, model: dt.Module, decayed: set[torch.Tensor]) -> list[Any]:
        """Return the result of `configure_optimizers`. Weight decay applies only to the parameters in `decayed`."""
        optimizers = self._make_optimizers(model, decayed)
        schedules = [dt.Schedule(self._make_scheduler(each, model.trainer), every="step") for each in optimizers]
        return [*optimizers, *schedules]

    def _make_optimizers(self, model: dt.Module, decayed: set[torch.Tensor]) -> list[torch.optim.Optimizer]:
        def groups(chosen: set[torch.Tensor]) -> list[dict[str, Any]]:
            parameters = [each for each in model.parameters() if each in chosen]
            return [
                {"params": [each for each in parameters if each in decayed], "weight_decay": self.weight_decay},
                {"params": [each for each in parameters if each not in decayed], "weight_decay": 0.0},
            ]

        everything: set[torch.Tensor] = set(model.parameters())
        if self.optimizer == "adamw":
            return [torch.optim.AdamW(groups(everything), self.lr, self.betas, fused=True)]
        if self.optimizer == "adamw_8bit":
            if model.trainer.world.tensor.size > 1:
                raise UsageError('optimizer is "adamw_8bit", whose blocks tensor_parallel would cut. Use "adamw".')
            return [AdamW8bit(groups(everything), self.lr, self.betas)]

        for_muon = block_matrices(model)
        if not for_muon:
            raise UsageError('optimizer is "muon", but the model has no blocks with matrices for it. Use "adamw".')
        return [
            # This scales each matrix's update to the size of AdamW's, so that one learning rate serves both.
            Muon(groups(for_muon), self.lr, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(groups(everything - for_muon), self.lr, self.betas, fused=True),
        ]

    def _make_scheduler(self, optimizer: torch.optim.Optimizer, trainer: Any) -> Any:
        def count(steps: float) -> int:
            return math.ceil(steps * trainer.total_steps) if 0 < steps < 1 else int(steps)

        warmup_steps = count(self.warmup_steps)
        if self.schedule == "constant" or (self.schedule == "wsd" and not self.decay_steps):
            return transformers.get_constant_schedule_with_warmup(optimizer, warmup_steps)
        if warmup_steps >= trainer.total_steps > 1 and trainer.world.is_main and not trainer.fast_dev_run:
            warnings.warn(
                f"warmup_steps is {warmup_steps}, and the run has only {trainer.total_steps} steps, so the learning "
                "rate never reaches lr. Lower warmup_steps.",
                stacklevel=2,
            )
        if self.schedule == "wsd":
            decay_steps = min(count(self.decay_steps), max(0, trainer.total_steps - warmup_steps))
            return transformers.get_wsd_schedule(
                optimizer, warmup_steps, decay_steps, num_training_steps=trainer.total_steps, decay_type="linear"
            )
        return transformers.get_scheduler(self.schedule, optimizer, warmup_steps, trainer.total_steps)


def matrices(model: torch.nn.Module) -> set[torch.Tensor]:
    return {parameter for parameter in model.parameters() if parameter.ndim > 1}


def all_but_biases_and_norms(model: torch.nn.Module) -> set[torch.Tensor]:
    """The Hugging Face Trainer's choice. Unlike `matrices`, it leaves out a table of biases, and has learned scales."""
    norms = {
        each for module in model.modules() if isinstance(module, torch.nn.LayerNorm) for each in module.parameters()
    }
    return {p for name, p in model.named_parameters() if not (p in norms or _BIAS_OR_NORM.search(name.lower()))}
