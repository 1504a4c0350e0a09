"""With `deterministic=True`: which parameters may get a gradient on any rank, since `requires_grad` can change."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from dtrainer.distributed import World
from dtrainer.errors import listing


class TrainableParameters:
    """Every rank calls `before_forward` before each forward pass, and `agree` after it."""

    def __init__(self, model: nn.Module, world: World) -> None:
        self._world = world
        self._names = [name for name, _ in model.named_parameters()]
        self._parameters = list(model.parameters())
        self._agreed: list[bool] = []
        self._before_forward: list[bool] = []

    def before_forward(self) -> None:
        self._before_forward = self._flags()

    def agree(self, has_loss: bool) -> Sequence[Tensor] | None:
        """Run a sync point. Return the parameters that are trainable on any rank, or None if nothing has changed."""
        sync, flags = self._world.sync, self._flags()
        # Other ranks may have had no batch, and then have missed what `training_step` changes.
        is_up_to_date = has_loss or flags != self._before_forward
        if not sync.point("the start of a backward pass", [is_up_to_date and flags != self._agreed])[0]:
            return None
        own = [is_up_to_date, *(is_up_to_date and flag for flag in flags)]
        ranks, *counts = sync.point("a change of requires_grad", own)
        self._agreed = [bool(count) for count in counts]
        if not is_up_to_date:
            for parameter, flag in zip(self._parameters, self._agreed, strict=True):
                parameter.requires_grad_(flag)
        if disputed := [name for name, count in zip(self._names, counts, strict=True) if 0 < count < ranks]:
            self._world.warn_of_rank_dependence(
                "the weights",
                f"The ranks differ in requires_grad of {listing(disputed, 4)}. A change that training_step makes for "
                "one batch lasts only on that batch's rank. Make it in a callback, or according to trainer.step.",
                key="requires_grad",
            )
        return [parameter for parameter, flag in zip(self._parameters, self._agreed, strict=True) if flag]

    def _flags(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._parameters]
