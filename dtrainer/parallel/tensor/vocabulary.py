"""Lets a loss use a head that is split by its tokens, without gathering the logits."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from dtrainer import shards


class VocabularyPart:
    """This rank's rows of the head, as ordinary tensors. Make it in the place of the head's `forward`.

    Attributes:
        first_token: The id that the first of this rank's logits stands for.
        weights: The weight, and the bias if there is one.
    """

    def __init__(self, head: Any) -> None:
        self.first_token = shards.own_box(head.weight).offsets[0]
        self.weights = [each.to_local() for each in head.parameters()]
        self._mesh = head.weight.device_mesh

    def take_input(self, hidden: Any) -> Tensor:
        """The ranks add up the gradients of the result."""
        return hidden.to_local(grad_placements=[Partial()])

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, *self.weights)

    def stack(self, tensor: Tensor) -> Tensor:
        """Return all ranks' tensors along a new first dimension."""
        return DTensor.from_local(tensor[None], self._mesh, [Shard(0)], run_check=False).full_tensor()

    def as_output(self, tensor: Tensor) -> Tensor:
        """Return what `forward` must, for the head's call to give this tensor, which all ranks have."""
        return DTensor.from_local(tensor, self._mesh, [Replicate()], run_check=False)
