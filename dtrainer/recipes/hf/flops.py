"""The arithmetic of model FLOPs utilization (MFU), as the PaLM paper defines it."""

from __future__ import annotations

from typing import Any

import torch

_PEAK_TFLOPS = {
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A100": 312,
    "L40S": 362,
    "MI300X": 1307,
}
"""The makers' figures for dense matrix products in bf16 and fp16. The first that is in the device's name counts."""


def peak_tflops(device: torch.device, precision: str) -> float | None:
    """Return the device's peak under autocast, if it is known. A part of a GPU (MIG) has an unknown one."""
    name = f" {torch.cuda.get_device_name(device)} ".replace("-", " ") if device.type == "cuda" else ""
    found = (peak for part, peak in _PEAK_TFLOPS.items() if f" {part} " in name)
    return None if precision not in ("bf16", "fp16", "fp8") or " MIG " in name else next(found, None)


def flops_per_token(net: Any, sequence_length: int) -> float:
    """Count the forward and backward passes of the weights and of the attention, and nothing that is computed again."""
    config, embedding = net.config.get_text_config(), net.get_input_embeddings().weight
    looked_up = {module.weight for module in net.modules() if isinstance(module, torch.nn.Embedding)}
    if net.get_output_embeddings().weight is embedding:
        looked_up.discard(embedding)
    # A token passes through only some of the experts, whose weights are stacked in one tensor.
    used_experts = getattr(config, "num_experts_per_tok", None)
    weights = sum(
        each.numel() * (used_experts / len(each) if used_experts and each.ndim == 3 and ".experts." in name else 1)
        for name, each in net.named_parameters()
        if each not in looked_up
    )
    heads = getattr(config, "num_attention_heads", 0)
    head_size = heads and (getattr(config, "head_dim", None) or config.hidden_size // heads)
    return 6 * weights + 12 * config.num_hidden_layers * heads * head_size * sequence_length
