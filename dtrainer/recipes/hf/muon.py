"""`torch.optim.Muon`, also for matrices that FSDP has sharded.

Muon orthogonalises each matrix's update, and that needs all of its rows. Under FSDP the momentum stays sharded. The
ranks gather one update at a time, each orthogonalises it as one process would, and keeps its own part of the result.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from dtrainer import shards


def block_matrices(model: nn.Module) -> set[Tensor]:
    """Return the 2-D weights of the repeated layers, which transformers keeps in a `ModuleList`, but no embeddings."""
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    return {each for stack in stacks for each in stack.parameters() if each.ndim == 2 and each not in tables}


class Muon(torch.optim.Muon):
    """It has the settings and the state of torch's class, on any number of ranks."""

    gathers_sharded_tensors = True
    """Without this, FSDP refuses an optimizer that needs unsharded matrices."""

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        if not any(shards.is_sharded(each) for group in self.param_groups for each in group["params"]):
            super().step()
            return
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    direction = self._advance_momentum(parameter, group)
                    _apply_orthogonalised(parameter, direction, group)

    def _advance_momentum(self, parameter: Any, group: dict[str, Any]) -> Tensor:
        """Return the sharded direction of this step."""
        state = self.state[parameter]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        average = state["momentum_buffer"].lerp_(parameter.grad, 1 - group["momentum"])
        return parameter.grad.lerp(average, group["momentum"]) if group["nesterov"] else average


def _apply_orthogonalised(parameter: Any, direction: Any, group: dict[str, Any]) -> None:
    """Let torch's Muon, without momentum, update an unsharded stand-in that has only this rank's part of the weight."""
    # Muon rounds the direction to bf16 in any case. With `cpu_offload`, the shards are not on the mesh's device.
    gathered = direction.to(parameter.device_mesh.device_type, torch.bfloat16).full_tensor()
    box, own = shards.own_box(parameter), shards.local(parameter)
    stand_in = torch.zeros_like(gathered, dtype=parameter.dtype)
    box.of(stand_in).copy_(own)
    stand_in.grad = gathered.to(parameter.dtype)
    settings = {name: group[name] for name in ("lr", "weight_decay", "ns_coefficients", "eps", "ns_steps")}
    torch.optim.Muon([stand_in], momentum=0, nesterov=False, adjust_lr_fn=group["adjust_lr_fn"], **settings).step()
    own.copy_(box.of(stand_in))
