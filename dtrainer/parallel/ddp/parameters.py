"""Which parameters DDP reduces, and how a step is completed if `requires_grad` has changed since DDP was built."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dtrainer import _compat
from dtrainer.distributed import World
from dtrainer.errors import UsageError, listing


class ReducedParameters:
    """DDP reduces the parameters that were trainable when it was built, and waits for a gradient for each of them.

    A callback or `training_step` may freeze or unfreeze parameters later, and a rank without a batch does not run
    `training_step`. So the step in which that happens ends with `reconcile`, and DDP is then built again.

    Attributes:
        reduced: The parameters that DDP reduces.
    """

    def __init__(self, model: nn.Module, world: World) -> None:
        self._world = world
        self._names = [name for name, _ in model.named_parameters()]
        self._all = list(model.parameters())
        embeddings = [each for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
        self._sparse = {embedding.weight for embedding in embeddings if embedding.sparse}
        self._take_current_flags()

    def _take_current_flags(self) -> None:
        self._is_reduced = [parameter.requires_grad for parameter in self._all]
        self.reduced = [parameter for parameter in self._all if parameter.requires_grad]
        self._frozen = [parameter for parameter in self._all if not parameter.requires_grad]
        self._reduced_sparse = [parameter for parameter in self.reduced if parameter in self._sparse]
        self._check_that_backend_reduces(self._reduced_sparse)

    def _check_that_backend_reduces(self, sparse: Sequence[Tensor]) -> None:
        if sparse and f"{self._world.device.type}:gloo" not in dist.get_backend_config():
            names: dict[Tensor, str] = dict(zip(self._all, self._names, strict=True))
            raise UsageError(
                f"The gradient of {listing([names[each] for each in sparse], 4)} is sparse, and NCCL cannot sum sparse "
                "gradients. On several GPUs, build embeddings with sparse=False, and replace SparseAdam with Adam."
            )

    @contextmanager
    def only_reduced_trainable(self) -> Iterator[None]:
        """During the `with` block, exactly the parameters in `reduced` have `requires_grad`."""
        flipped = [each for each, is_flipped in zip(self._all, self._flips(), strict=True) if is_flipped]
        _flip(flipped)
        try:
            yield
        finally:
            _flip(flipped)

    def have_changed(self) -> bool:
        """After a step's last forward pass: return whether the step's gradients are other than those DDP expects."""
        if [parameter.requires_grad for parameter in self._all] != self._is_reduced:
            return True
        # An earlier micro-batch may have trained a parameter that is frozen again.
        return any(parameter.grad is not None for parameter in self._frozen)

    def changed_names(self) -> list[str]:
        rows = zip(self._names, self._all, self._is_reduced, strict=True)
        return [name for name, p, reduced in rows if p.requires_grad != reduced or not (reduced or p.grad is None)]

    def reconcile(self, without_gradient: set[Tensor]) -> None:
        """After DDP's all-reduce, on all ranks: correct the gradients, and repeat each rank's changes on the others.

        Args:
            without_gradient: The parameters in `reduced` to which this rank added no gradient.
        """
        own_gradients = [each.grad is not None and each not in without_gradient for each in self._all]
        own_flips = self._flips()
        totals = self._world.sync.point("a change of requires_grad", [*own_gradients, *own_flips])
        gradients, flips = totals[: len(self._all)], totals[len(self._all) :]
        for parameter, is_reduced, gradient_count, flip_count in zip(
            self._all, self._is_reduced, gradients, flips, strict=True
        ):
            if not gradient_count:
                parameter.grad = None  # DDP has left zeros, with which an optimizer would decay the weight.
            elif not is_reduced:
                self._average_gradient(parameter)
            parameter.requires_grad_(is_reduced != bool(flip_count))
        self._take_current_flags()

    def fill_missing_sparse_gradients(self) -> None:
        """DDP treats a missing dense gradient as zero, but raises an error for a missing sparse one."""
        for parameter in self._reduced_sparse:
            if parameter.grad is None:
                parameter.grad = self._zero_gradient(parameter)

    def drop_empty_sparse_gradients(self) -> None:
        """After the all-reduce: no rows mean that no rank used the parameter, so its optimizer must skip it."""
        for parameter in self._reduced_sparse:
            if parameter.grad is not None and not _compat.sparse_entries(parameter.grad):
                parameter.grad = None

    def _flips(self) -> list[bool]:
        return [each.requires_grad != reduced for each, reduced in zip(self._all, self._is_reduced, strict=True)]

    def _average_gradient(self, parameter: Tensor) -> None:
        gradient = self._zero_gradient(parameter) if parameter.grad is None else parameter.grad
        total = gradient / self._world.size
        if total.is_sparse:
            self._check_that_backend_reduces([parameter])
            dist.all_reduce(total)
            parameter.grad = total
        else:
            dist.all_reduce(total := total.contiguous())
            parameter.grad = gradient.copy_(total)

    def _zero_gradient(self, parameter: Tensor) -> Tensor:
        if parameter not in self._sparse:
            return torch.zeros_like(parameter)
        no_rows = torch.empty(1, 0, dtype=torch.int64, device=parameter.device)
        no_values = parameter.new_empty(0, *parameter.shape[1:])
        return torch.sparse_coo_tensor(no_rows, no_values, parameter.shape, check_invariants=False)


def _flip(parameters: Sequence[Tensor]) -> None:
    for parameter in parameters:
        parameter.requires_grad_(not parameter.requires_grad)
