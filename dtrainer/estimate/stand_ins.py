"""Stand-ins, with the same use of memory, for the parts of a real job that cannot run on the CPU's fake tensors."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dtrainer import deferred


def empty_parameters(model: nn.Module) -> None:
    """Replace each parameter by an uninitialized one, and keep the ties."""
    replacements: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if nn.parameter.is_lazy(old):
                continue  # Preparing the model refuses it.
            if old not in replacements:
                values = torch.empty_strided(old.shape, old.stride(), dtype=old.dtype)
                replacements[old] = nn.Parameter(values, old.requires_grad)
                vars(replacements[old]).update(deferred.user_attributes(old))
            setattr(module, name, replacements[old])


class GradientBuckets:
    """The memory of `DistributedDataParallel`, whose own code reads values.

    Its buckets are as large as all gradients, and last for the whole run. In a step's last backward pass, each gradient
    is copied into its bucket and, with `gradient_as_bucket_view`, freed.
    """

    def __init__(self, model: nn.Module, passes_per_step: int, gradient_as_bucket_view: bool) -> None:
        trainable: list[Tensor] = [each for each in model.parameters() if each.requires_grad]
        self.buckets = {each: torch.empty_like(each) for each in trainable}
        self._passes: Counter[Tensor] = Counter()
        self._passes_per_step = passes_per_step
        for parameter in trainable if gradient_as_bucket_view else ():
            parameter.register_post_accumulate_grad_hook(self._after_gradient)

    def _after_gradient(self, parameter: Tensor) -> None:
        self._passes[parameter] += 1
        if self._passes[parameter] % self._passes_per_step == 0:
            parameter.grad = self.buckets[parameter]


def update_as_on_gpu(optimizers: Iterable[Optimizer]) -> None:
    """On a GPU, torch's optimizers by default update all parameters at once, with temporaries for all of them."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            if group.get("foreach", False) is None and not group.get("fused"):
                group["foreach"] = True


@contextmanager
def attention_as_on_gpu() -> Iterator[None]:
    """With dropout, the CPU's attention keeps a matrix of all pairs of tokens. A GPU's keeps no more than without."""
    original = nn.functional.scaled_dot_product_attention

    @functools.wraps(original)
    def attention(
        query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0, *a: Any, **k: Any
    ) -> Any:
        return original(query, key, value, attn_mask, 0.0, *a, **k)

    nn.functional.scaled_dot_product_attention = attention
    try:
        yield
    finally:
        nn.functional.scaled_dot_product_attention = original
