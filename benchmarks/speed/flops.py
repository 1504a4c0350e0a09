"""One count of a workload's FLOPs, which serves all of its contestants.

torch's `FlopCounterMode` counts the matrix products, convolutions and attention of the plain model's forward and
backward pass, on tensors that have no values. So a frozen weight costs no gradient, and LoRA counts for about two
thirds of full training. Padding and recomputed activations count for nothing. As in the PaLM paper, causal attention
counts in full, and the head counts for every token.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed.language_workloads import LanguageWorkload
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Cost:
    """A sample of n units takes `linear * n + quadratic * n**2` FLOPs. A unit is a token, or else the whole sample."""

    linear: float
    quadratic: float = 0.0

    def flops(self, lengths: Sequence[int]) -> float:
        return sum(self.linear * length + self.quadratic * length**2 for length in lengths)


def _count(compute_loss: Callable[[], Tensor]) -> int:
    # The counter does not know every fused attention kernel, but it knows the matrix products of this backend.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        compute_loss().backward()
    return counter.get_total_flops()


def everyday_cost(work: Workload) -> Cost:
    columns = work.make_columns(work.batch_size)
    with torch.device("meta"):
        model = work.make_model()
    # transformers reads the values of an attention mask, unless it is a fake tensor.
    with FakeTensorMode(allow_non_fake_inputs=True):
        batch = [torch.empty(column.shape, dtype=column.dtype, device="meta") for column in columns]
        flops = _count(lambda: model(batch))
    return Cost(flops / (work.batch_size * (work.tokens_per_sample or 1)))


def language_cost(work: LanguageWorkload) -> Cost:
    """Count two lengths, which tells the weights' share from the attention's."""
    import peft
    import transformers

    with torch.device("meta"):
        net = transformers.AutoModelForCausalLM.from_config(work.config())
        if "num_experts" in work.shape.more:
            net.set_experts_implementation("batched_mm")  # The other ways to run experts read the router's values.
        if work.lora_rank:
            net = peft.get_peft_model(net, work.lora_config())

    def flops_per_token(length: int) -> float:
        tokens = torch.zeros(1, length, dtype=torch.int64, device="meta")
        # With a cache, transformers does not read the positions' values to look for packed sequences.
        return _count(lambda: net(input_ids=tokens, use_cache=True).logits.sum()) / length

    short = 16
    at_short = flops_per_token(short)
    quadratic = (flops_per_token(2 * short) - at_short) / short
    return Cost(at_short - quadratic * short, quadratic)
