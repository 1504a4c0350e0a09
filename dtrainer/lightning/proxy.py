"""What a Lightning module sees as `self.trainer`."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor

from dtrainer.errors import UsageError, listing
from dtrainer.trainer_view import TrainerView


class UnsupportedAttributeError(UsageError, AttributeError):
    """It is also an AttributeError, so that `hasattr` and `getattr` with a default still work."""


class Proxy:
    """Raises an error that lists the supported attributes when the user's code reads any other."""

    _path: str

    def __getattr__(self, name: str) -> Any:
        offered = sorted(
            each for each in dir(self) if each[0] != "_" and (each in vars(self) or hasattr(type(self), each))
        )
        raise UnsupportedAttributeError(
            f"{self._path}.{name} is Lightning's, and dtrainer does not offer it. Use one of: {listing(offered, 80)}."
        )


class _CallProxy(Proxy):
    def __reduce__(self) -> tuple[Any, ...]:
        """Become None in a copy or a pickle of the module, such as a loader's worker gets."""
        return type(None), ()


class TrainerProxy(_CallProxy):
    """Shows the trainer's state under Lightning's names, with epochs counted from 0. It lives for one call."""

    _path = "self.trainer"
    logger = None
    loggers = ()
    progress_bar_callback = None
    _stage: str
    """The call: "fit", "validate", "test" or "predict"."""
    _evaluating: bool
    _epoch_metrics: dict[str, float]
    """The last values that training logged with `on_epoch`."""

    def __init__(self, trainer: TrainerView, stage: str, datamodule: Any) -> None:
        world = trainer.world
        vars(self).update(
            _trainer=trainer,
            _stage=stage,
            _evaluating=False,
            _epoch_metrics={},
            datamodule=datamodule,
            callbacks=[],
            lr_scheduler_configs=[],
            strategy=StrategyProxy(trainer),
            accumulate_grad_batches=trainer.accumulate_grad_batches,
            gradient_clip_val=trainer.gradient_clip_norm,
            max_epochs=trainer.max_epochs,
            max_steps=-1 if trainer.max_steps is None else trainer.max_steps,
            default_root_dir=os.fspath(trainer.local_dir),
            fast_dev_run=trainer.fast_dev_run,
            log_dir=os.fspath(trainer.local_dir),
            global_rank=world.rank,
            local_rank=world.local_rank,
            world_size=world.size,
            is_global_zero=world.is_main,
            num_devices=int(os.environ.get("LOCAL_WORLD_SIZE", world.size)),
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "should_stop":
            if value:
                self._trainer.stop()
        elif name.startswith("_"):
            super().__setattr__(name, value)
        else:
            raise UnsupportedAttributeError(
                f"self.trainer.{name} cannot be set under dtrainer; only should_stop can. Give settings to dt.Trainer."
            )

    @property
    def current_epoch(self) -> int:
        return self._trainer.completed_epochs

    @property
    def global_step(self) -> int:
        return self._trainer.step

    @property
    def estimated_stepping_batches(self) -> int:
        return self._trainer.total_steps

    @property
    def num_nodes(self) -> int:
        return self.world_size // self.num_devices

    @property
    def should_stop(self) -> bool:
        return self._trainer.world.sync.stop_requested

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        values = self._trainer.metrics | self._epoch_metrics
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return self._trainer.optimizers

    @property
    def lightning_module(self) -> Any:
        model = self._trainer.model
        return getattr(model, "_original", model)

    model = lightning_module

    @property
    def training(self) -> bool:
        return self._stage == "fit" and not self._evaluating

    @property
    def sanity_checking(self) -> bool:
        return self._trainer.sanity_checking

    @property
    def validating(self) -> bool:
        return self._stage == "validate" or (self._stage == "fit" and self._evaluating and not self.sanity_checking)

    @property
    def testing(self) -> bool:
        return self._stage == "test"

    @property
    def predicting(self) -> bool:
        return self._stage == "predict"


class StrategyProxy(_CallProxy):
    _path = "self.trainer.strategy"

    def __init__(self, trainer: TrainerView) -> None:
        self._trainer = trainer
        self.root_device = trainer.world.device

    @property
    def _lightning_optimizers(self) -> list[torch.optim.Optimizer]:
        """`LightningModule.optimizers()` reads this."""
        return self._trainer.optimizers

    def barrier(self, name: str | None = None) -> None:
        self._trainer.world.barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self._gather(obj)[src]

    def _gather(self, obj: Any) -> list[Any]:
        """Return an item for each rank, even one that is running a filler."""
        world = self._trainer.world
        with world.running_filler(False):
            return world.gather(obj)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """As in Lightning, the result has a new first dimension for the ranks, unless there is only one process.

        Ranks may have had different numbers of samples. Their tensors are then joined, as if one rank had had all.
        A rank that is running a filler or repeating a batch is left out.
        """
        world = self._trainer.world
        if world.size == 1:
            return tensor
        if group is not None and group.size() != world.size:
            raise UsageError("all_gather got a group of some ranks; expected all of them. Leave group out.")
        tensor = tensor if sync_grads else tensor.detach()
        lengths = set(world.gather(tensor.shape[:1]))
        if len(lengths) > 1:
            return world.all_gather(tensor).unsqueeze(0)
        # A filler's length may be another one, so the ranks' dimension is added only after the exchange.
        if tensor.ndim and (length := lengths.pop()[0]):
            return world.all_gather(tensor).unflatten(0, (-1, length))
        return world.all_gather(tensor[:0].unsqueeze(0) if tensor.ndim else tensor.unsqueeze(0))
