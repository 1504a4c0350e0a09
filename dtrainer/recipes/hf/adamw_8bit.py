"""torchao's 8-bit AdamW, with a state that is made of ordinary tensors and does not depend on the number of ranks.

Each of AdamW's two averages is stored as one byte for each weight, and one float32 scale for each block of weights.
torchao cuts its blocks from a rank's flattened shard, so another number of ranks would need other blocks. Here a block
never leaves its row, and the scales are sharded by rows as the weights are:

    weight (1000, 576)    codes (1000, 576)    scales (1000, 3), for blocks of 192

For each update, torchao's optimizer gets views of this rank's rows.
"""

from __future__ import annotations

import importlib.util
from typing import Any

import torch
from torch import Tensor

from dtrainer import shards
from dtrainer.errors import UsageError

_IS_SIGNED = {"exp_avg": True, "exp_avg_sq": False}
_BLOCK_SIZES = range(256, 7, -1)
_MIN_ELEMENTS = 4096
"""As in torchao, a smaller parameter's averages are not rounded."""


def require_torchao() -> None:
    if importlib.util.find_spec("torchao") is None:
        raise UsageError(
            'optimizer="adamw_8bit" needs torchao. Install dtrainer\'s torchao extra: in its source folder, run '
            "pip install '.[torchao]'."
        )


class AdamW8bit(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], lr: float, betas: tuple[float, float]) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": 1e-8, "weight_decay": 0.0})
        self._code_values: dict[tuple[bool, torch.device], Tensor] = {}
        """The 256 numbers that the codes stand for, by whether those are signed, on each device."""

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch would turn the codes into floats, and the scales may come from a checkpoint that is not sharded."""
        super().load_state_dict({**state_dict, "state": {}})
        saved_ids = [each for group in state_dict["param_groups"] for each in group["params"]]
        parameters = [each for group in self.param_groups for each in group["params"]]
        for saved_id, parameter in zip(saved_ids, parameters, strict=True):
            if saved := state_dict["state"].get(saved_id):
                self.state[parameter] = _initial_state(parameter)
                for name, target in self.state[parameter].items():
                    _local(target).copy_(_local(shards.shard_like(saved[name], target)))

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        import torchao.optim

        for group in self.param_groups:
            local_states = {}
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if not self.state[parameter]:
                    self.state[parameter] = _initial_state(parameter)
                rows = _local(parameter)
                if rows.numel():
                    rows.grad = _local(parameter.grad).contiguous()
                    local_states[rows] = self._local_state(parameter)
            if local_states:
                settings = {name: group[name] for name in ("lr", "betas", "eps", "weight_decay")}
                optimizer = torchao.optim.AdamW8bit(list(local_states), **settings)
                optimizer.state.update(local_states)
                optimizer.step()

    def _local_state(self, parameter: Tensor) -> dict[str, Tensor]:
        """Return the state of this rank's rows in torchao's form, which shares the memory of the stored state."""
        from torchao.optim.subclass_8bit import OptimState8bit

        state = self.state[parameter]
        result = {"step": state["step"]}
        for name, is_signed in _IS_SIGNED.items():
            if name in state:
                result[name] = _local(state[name])
                continue
            key = is_signed, parameter.device
            if key not in self._code_values:
                self._code_values[key] = OptimState8bit.zeros((256,), is_signed, device=parameter.device).qmap
            codes = _local(state[f"{name}_codes"])
            scales = _local(state[f"{name}_scales"]).view(-1)
            result[name] = OptimState8bit(codes, scales, self._code_values[key], is_signed)
        return result


def _block_size(parameter: Tensor) -> int | None:
    """Return the largest size that divides the last dimension, or None if the averages are not to be rounded."""
    if parameter.ndim < 2 or parameter.numel() < _MIN_ELEMENTS:
        return None
    return next((size for size in _BLOCK_SIZES if parameter.shape[-1] % size == 0), None)


def _initial_state(parameter: Tensor) -> dict[str, Tensor]:
    state = {"step": torch.tensor(0.0, device="cpu")}
    block_size = _block_size(parameter)
    for name in _IS_SIGNED:
        if block_size is None:
            state[name] = torch.zeros_like(parameter)
        else:
            state[f"{name}_codes"] = _zeros_like(parameter, torch.uint8)
            state[f"{name}_scales"] = _zeros_like(parameter[..., ::block_size], torch.float32)
    return state


def _local(tensor: Tensor) -> Tensor:
    return shards.local(tensor).detach()


def _zeros_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)
