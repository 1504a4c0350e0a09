"""What a module or a callback sees as `trainer.strategy`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from dtrainer.errors import UsageError
from dtrainer.lightning.proxy import StrategyProxy
from dtrainer.lightning.support import transfer_hook_owner
from dtrainer.module import needs_closure
from dtrainer.parallel.ddp.manual_reducer import average_gradients

_REDUCTIONS = {"mean": torch.mean, "avg": torch.mean, "sum": torch.sum, "min": torch.amin, "max": torch.amax}
_OF_THE_TRAINER = (
    *("lightning_module", "model", "optimizers", "lr_scheduler_configs", "precision_plugin", "accelerator"),
    *("global_rank", "local_rank", "node_rank", "world_size", "num_nodes", "is_global_zero"),
)


class HostedStrategy(StrategyProxy):
    """Has the collectives, and the backward pass and the update of a module that asks for those itself.

    After an error the other ranks may be gone, so a collective then gives this rank's own value.
    """

    _path = "trainer.strategy"
    handles_gradient_accumulation = False
    launcher = None

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer._core)
        self._host = trainer
        self._loss_weight = 1.0
        """The current batch's part of its step, times the number of ranks."""
        self._has_averaged = False
        self._is_loss_weighted = False
        """`backward` is running, and has applied `_loss_weight` to the loss."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._host, name) if name in _OF_THE_TRAINER else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._host, name, value) if name in _OF_THE_TRAINER else super().__setattr__(name, value)

    @property
    def _lightning_optimizers(self) -> list[Any]:
        return self._host._wrapped_optimizers

    @property
    def checkpoint_io(self) -> Any:
        return self._host._checkpoint_io

    def connect(self, module: Any) -> None:
        """Scripts do this to call `save_checkpoint` without training."""
        if self._host._call is not None:
            raise UsageError("The trainer's model cannot be replaced from a hook. Pass it to the next call.")
        self._host.lightning_module = module

    def barrier(self, name: str | None = None) -> None:
        self._gather(None)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return obj if self._is_alone else self._gather(obj if self.global_rank == src else None)[src]

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        name = str(getattr(reduce_op, "name", reduce_op or "sum")).lower()
        if name not in _REDUCTIONS or (group is not None and group.size() != self.world_size):
            raise UsageError(
                f"reduce got reduce_op={reduce_op!r} or a group; expected mean, sum, min or max of all ranks."
            )
        if self._is_alone or not isinstance(tensor, Tensor):
            return tensor
        by_rank = self._trainer.world.all_gather(tensor.detach().unsqueeze(0))
        is_mean_of_counts = name in ("mean", "avg") and not tensor.is_floating_point()
        return _REDUCTIONS[name](by_rank.float() if is_mean_of_counts else by_rank, 0)  # type: ignore[operator]

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        decisions = self._gather(bool(decision))
        return sum(decisions) == len(decisions) if all else any(decisions)

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        owner = functools.partial(transfer_hook_owner, module=self.lightning_module, datamodule=self._host.datamodule)
        batch = owner("transfer_batch_to_device").transfer_batch_to_device(
            batch, device or self.root_device, dataloader_idx
        )
        return owner("on_after_batch_transfer").on_after_batch_transfer(batch, dataloader_idx)

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            self.checkpoint_io.remove_checkpoint(filepath)

    @property
    def _is_alone(self) -> bool:
        return self._trainer.world.size == 1 or self._host._is_handling_exception

    def _gather(self, obj: Any) -> list[Any]:
        return [obj] if self._is_alone else super()._gather(obj)

    # `manual_backward` and the `step` of `self.optimizers()` call these two.

    def backward(self, loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        plugin, module = self.precision_plugin, self.lightning_module
        loss = plugin.pre_backward(loss if self._loss_weight == 1 else loss * self._loss_weight, module)
        self._is_loss_weighted = True
        try:
            plugin.backward(loss, module, optimizer, *args, **kwargs)
        finally:
            self._is_loss_weighted = False
        if not self._host._is_accumulating:
            self._average_gradients()
        return plugin.post_backward(loss, module)

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        closure = functools.partial(self._run_closure, closure, needs_closure(optimizer))
        return self.precision_plugin.optimizer_step(optimizer, model=self.lightning_module, closure=closure, **kwargs)

    @contextmanager
    def _weighting_plain_backward(self) -> Iterator[None]:
        """In the `with` block, apply `_loss_weight` to the gradients of a `loss.backward()` that the module calls."""

        def weigh(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...] | None:
            if self._is_loss_weighted or gradients[0] is None:
                return None
            return (gradients[0] * self._loss_weight,)

        parameters = self.lightning_module.parameters() if self._loss_weight != 1 else ()
        # These nodes add to `grad`, and live only as long as something refers to them.
        nodes = [get_gradient_edge(each).node for each in parameters if each.requires_grad]
        with ExitStack() as stack:
            for node in nodes:
                stack.callback(node.register_prehook(weigh).remove)
            yield

    def _run_closure(self, closure: Callable[[], Any], is_loss_used: bool) -> Any:
        loss = closure()
        if not self._has_averaged:  # This rank had no loss, or the module called `loss.backward()` itself.
            self._average_gradients()
        self._has_averaged = False
        if not is_loss_used or loss is None:
            return loss
        # All ranks need the same loss, or LBFGS would call the closure more often on some.
        return self.reduce(loss * self._loss_weight)

    def _average_gradients(self) -> None:
        average_gradients(self.lightning_module, self._trainer.world)
        self._has_averaged = True
