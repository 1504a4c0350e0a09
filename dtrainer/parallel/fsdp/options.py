"""`dt.FSDP`, the options for sharding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from dtrainer import devices
from dtrainer.config import check_choice, check_count
from dtrainer.errors import UsageError
from dtrainer.hosting import hooks_of
from dtrainer.module import Module
from dtrainer.parallel.activation_checkpointing import check_setting
from dtrainer.parallel.blocks import check_classes, class_name, find_blocks


class FSDP:
    """Shards the weights, the gradients and the optimizers' state over the ranks. Pass it as the trainer's `parallel`.

    A process that runs without torchrun keeps the model whole.

    Args:
        wrap: The classes, or class names, of the blocks that are gathered one at a time. By default the blocks that a
            Hugging Face model names, or else the members of the model's ModuleLists, or else those of its Sequentials.
        replicas: Keep this many copies of the model, each sharded over its own consecutive ranks (HSDP).
        tensor_parallel: Split each large layer over this many consecutive ranks, which then run the same batches.
        context_parallel: Split each batch's tokens over this many ranks. The language model recipes can do that.
        reshard_after_forward: Free each block after its forward pass, and gather it again for its backward pass. False
            saves that communication, but all blocks are then whole at once.
        cpu_offload: Keep the shards in CPU memory, and run the optimizers there.
        activation_checkpointing: Compute activations again in the backward pass, to save their memory. True does that
            for the blocks. A list names other classes.
        broadcast_buffers: Give all ranks rank 0's persistent buffers, such as BatchNorm's statistics, in every step.
    """

    def __init__(
        self,
        *,
        wrap: Sequence[str | type] | None = None,
        replicas: int = 1,
        tensor_parallel: int = 1,
        context_parallel: int = 1,
        reshard_after_forward: bool = True,
        cpu_offload: bool = False,
        activation_checkpointing: bool | Sequence[str | type] = False,
        broadcast_buffers: bool = True,
    ) -> None:
        self.wrap = None if wrap is None else check_classes("wrap", wrap)
        self.replicas = check_count("replicas", replicas, 1)
        self.tensor_parallel = check_count("tensor_parallel", tensor_parallel, 1)
        self.context_parallel = check_count("context_parallel", context_parallel, 1)
        self.reshard_after_forward = bool(check_choice("reshard_after_forward", reshard_after_forward, (True, False)))
        self.cpu_offload = bool(check_choice("cpu_offload", cpu_offload, (True, False)))
        self.activation_checkpointing = check_setting(activation_checkpointing)
        self.broadcast_buffers = bool(check_choice("broadcast_buffers", broadcast_buffers, (True, False)))

    @property
    def options(self) -> dict[str, Any]:
        """The options that decide which collectives a rank makes."""
        return {**self._layout(), "broadcast_buffers": self.broadcast_buffers}

    def _layout(self) -> dict[str, Any]:
        """The options that a model keeps once it is sharded."""
        return {
            "wrap": None if self.wrap is None else [class_name(each) for each in self.wrap],
            "replicas": self.replicas,
            "tensor_parallel": self.tensor_parallel,
            "context_parallel": self.context_parallel,
            "reshard_after_forward": self.reshard_after_forward,
            "cpu_offload": self.cpu_offload,
        }

    def _check_model(self, model: Module) -> None:
        if self.tensor_parallel * self.context_parallel > 1 and hooks_of(model).adapted_module() is not None:
            raise UsageError("tensor_parallel and context_parallel need a dt.Module, and this is a LightningModule.")
        if self.context_parallel > 1 and not model.splits_tokens:
            raise UsageError(
                f"context_parallel is {self.context_parallel}, but {type(model).__name__} does not split its tokens. "
                "The recipes CausalLM, DPO and LanguageModel do."
            )

    def _check_for_one_process(self, model: Module, device: torch.device) -> None:
        """Without a process group nothing is sharded, but a misspelt class should show before the job is large."""
        find_blocks(model, "wrap", self.wrap)
        if self.cpu_offload and devices.is_gpu(device):
            raise UsageError(
                "cpu_offload needs a process group, even on one GPU. Start the script with torchrun --nproc-per-node 1."
            )
