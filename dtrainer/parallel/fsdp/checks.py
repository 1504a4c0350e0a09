"""Refuses the models and optimizers that FSDP cannot train, or would train to other weights than one process does."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dtrainer import deferred, devices, shards
from dtrainer.config import TrainerConfig
from dtrainer.errors import UsageError, UsageTypeError, listing
from dtrainer.parallel.fsdp.options import FSDP

_NEED_WHOLE_TENSORS = ("Adafactor", "Muon")
"""By name, since other libraries have classes of these names too."""


def check_settings(options: FSDP, config: TrainerConfig, device: torch.device) -> None:
    if options.cpu_offload and config.precision == "fp16" and devices.is_gpu(device):
        raise UsageError('fp16\'s gradient scaler does not work with cpu_offload. Use precision="bf16".')
    if options.tensor_parallel > 1 and config.precision == "fp8":
        raise UsageError('precision="fp8" does not work with tensor_parallel. Use precision="bf16".')
    if config.compile in ("reduce-overhead", "max-autotune"):
        raise UsageError(
            f'compile="{config.compile}" uses CUDA graphs, which need weights that stay in one place, and FSDP '
            'gathers them into new memory each time. Use compile=True or "max-autotune-no-cudagraphs".'
        )


def check_parameters(model: nn.Module, loaded: Collection[Tensor]) -> None:
    """`loaded` are the parameters that a checkpoint will fill."""
    named = dict(model.named_parameters())

    def refuse(found: Iterable[Tensor], problem: str) -> None:
        chosen = set(found)
        if names := [name for name, parameter in named.items() if parameter in chosen]:
            raise UsageError(f"FSDP cannot shard {listing(names, 4)}: {problem}")

    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    refuse(
        filter(shards.is_distributed, named.values()),
        "they are DTensors already. Pass the model without calling fully_shard or parallelize_module on it.",
    )
    refuse(
        (each for each in named.values() if each.is_meta and each not in loaded),
        "they are on the meta device, and have no values. Give the model a method init_weights() that sets them, or "
        "build it in `with dt.defer_init():` instead.",
    )
    refuse(
        (each for each in named.values() if not _is_plain(each)),
        "they are complex, sparse, quantized or of a tensor subclass. Use dense real parameters, or dt.DDP.",
    )
    refuse(
        (each for each in named.values() if each.ndim and not each.is_floating_point() and torch.__version__ < "2.12"),
        "they are integers, which FSDP takes from torch 2.12 on. Upgrade torch, or use dt.DDP.",
    )
    refuse(
        (each.weight for each in embeddings if each.sparse),
        "their gradients are sparse. Build embeddings with sparse=False, and replace SparseAdam with Adam.",
    )
    refuse(
        (each.weight for each in embeddings if each.max_norm is not None),
        "max_norm changes them in the forward pass, and that would be lost. Remove max_norm, or use dt.DDP.",
    )
    refuse(
        _sharing_memory(named.values()),
        "they are separate parameters that share memory. Tie them as one, as in head.weight = embedding.weight.",
    )


def check_one_dtype(place: str, parameters: Iterable[Tensor]) -> None:
    dtypes = sorted({str(parameter.dtype) for parameter in parameters if parameter.requires_grad})
    if len(dtypes) > 1:
        raise UsageError(
            f"The trainable parameters of {place} have the dtypes {listing(dtypes)}, and FSDP reduces their gradients "
            'in one buffer. Give them one dtype, such as float32 with precision="bf16", or name the class of the odd '
            "ones in wrap too."
        )


def check_optimizer(optimizer: Optimizer) -> None:
    name = type(optimizer).__name__
    if hasattr(optimizer, "consolidate_state_dict"):
        raise UsageTypeError(f"FSDP already shards the optimizer's state. Replace {name} with the optimizer in it.")
    needs_whole_tensors = any(base.__name__ in _NEED_WHOLE_TENSORS for base in type(optimizer).__mro__)
    if needs_whole_tensors and not getattr(optimizer, "gathers_sharded_tensors", False):
        raise UsageTypeError(
            f"{name} computes each update from a whole matrix, and under FSDP a rank has only some of its rows. "
            "Use an optimizer that treats each element by itself, such as AdamW, or use dt.DDP."
        )


def _is_plain(parameter: Tensor) -> bool:
    has_plain_type = type(parameter.detach()) is Tensor or deferred.is_deferred(parameter)
    is_dense = parameter.layout == torch.strided and not parameter.is_quantized
    return has_plain_type and is_dense and not parameter.is_complex()


def _sharing_memory(parameters: Iterable[Tensor]) -> list[Tensor]:
    by_address: dict[object, list[Tensor]] = {}
    for parameter in parameters:
        if address := deferred.address_of(parameter):
            by_address.setdefault(address, []).append(parameter)
    return [parameter for sharing in by_address.values() if len(sharing) > 1 for parameter in sharing]
