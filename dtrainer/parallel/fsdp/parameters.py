"""Keeps the two forms of each parameter consistent.

FSDP has two objects for a parameter: the sharded one that the optimizer updates, and a whole one whose memory exists
only while its block runs. Code that was written for one object could lose a change, or read memory that has been freed.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dtrainer import _compat, shards
from dtrainer.errors import UsageError, listing
from dtrainer.parallel.data_writes import watching_data


@dataclass
class Pair:
    name: str
    sharded: Tensor
    whole: Tensor

    def __post_init__(self) -> None:
        self.identities = self.read_identities()
        self.version = _compat.tensor_version(self.whole)

    def read_identities(self) -> tuple[tuple[int, int], tuple[int, int]]:
        return _compat.tensor_and_storage_id(self.sharded), _compat.tensor_and_storage_id(self.whole)


class ParameterPairs:
    """Both forms of a sharded model's parameters. Each must have been gathered once.

    Attributes:
        by_module: The pairs that each of the FSDP modules gathers.
    """

    def __init__(self, model: nn.Module, fsdp_modules: Iterable[nn.Module]) -> None:
        names = {id(parameter): _compat.uncompiled_name(name) for name, parameter in model.named_parameters()}
        self.by_module = [
            [Pair(names[id(sharded)], sharded, whole) for sharded, whole in _compat.fsdp_parameters(module)]
            for module in fsdp_modules
        ]
        self._all = [pair for pairs in self.by_module for pair in pairs]
        self._names_by_storage = {
            _compat.storage_id(form): pair.name for pair in self._all for form in (pair.whole, shards.local(pair.whole))
        }

    def share_gradient_hooks(self) -> None:
        """Autograd computes the gradient of the whole form, and so calls only that one's hooks."""
        for pair in self._all:
            _compat.share_gradient_hooks(pair.sharded, pair.whole)

    def keep_requires_grad(self, index: int) -> None:
        """After the forward pass of a module that is still gathered: keep what that has frozen or unfrozen."""
        for pair in self.by_module[index]:
            if pair.sharded.requires_grad != pair.whole.requires_grad:
                pair.sharded.requires_grad_(pair.whole.requires_grad)

    def allow_parametrizing(self, module: nn.Module, parameter: Tensor) -> None:
        """Let the module's `forward` register a parametrization of this sharded parameter, and remove it again.

        torch then sets the whole form to itself, which counts as a write and changes no value.
        """
        pairs = [pair for pair in self._all if pair.sharded is parameter]

        def follow_version(*_: Any) -> None:
            for pair in pairs:
                pair.version = _compat.tensor_version(pair.whole)

        # Activation checkpointing may end its second pass early, with an exception.
        module.register_forward_hook(follow_version, always_call=True)

    def check_for_lost_changes(self) -> None:
        """Raise an error if a whole form was changed in place, or if `data` of either form was assigned to."""
        assigned, written = [], []
        for pair in self._all:
            before, pair.identities = pair.identities, pair.read_identities()
            # `module.to` gives a parameter another tensor along with its storage, and FSDP follows that.
            if before != pair.identities and any(
                old[0] == new[0] and old[1] != new[1] for old, new in zip(before, pair.identities, strict=True)
            ):
                assigned.append(pair.name)
            if pair.version != (version := _compat.tensor_version(pair.whole)):
                pair.version = version
                written.append(pair.name)
        if assigned:
            raise UsageError(
                f"Something has assigned to the data of {listing(assigned, 4)}, which FSDP would ignore. "
                "Replace parameter.data = value with parameter.data.copy_(value), in a callback."
            )
        if written:
            raise _lost_write_error(written)

    @contextmanager
    def refusing_writes_through_data(self) -> Iterator[None]:
        """Raise an error after the `with` block, if that has changed a whole form through its `data`."""
        with watching_data(self._names_by_storage.__contains__) as written:
            yield
        if written:
            self.check_for_lost_changes()  # It has the better advice for an assignment.
            raise _lost_write_error([name for storage, name in self._names_by_storage.items() if storage in written])

    def check_values(self, index: int) -> None:
        """Find writes to a gathered module that leave no trace, such as a custom kernel's. It waits for the GPU."""
        written = []
        for pair in self.by_module[index]:
            box, own = shards.own_box(pair.sharded), shards.local(pair.sharded).detach()
            gathered = box.of(shards.local(pair.whole).detach(), shards.own_box(pair.whole)).to(own.device)
            if own.numel() and not ((gathered == own.to(gathered.dtype)) | own.isnan()).all():
                written.append(pair.name)
        if written:
            raise _lost_write_error(written)

    def copy_views(self, value: Any) -> Any:
        """Return a module's result with a copy in the place of each tensor that uses a whole parameter's memory."""
        if not any(map(self.uses_whole_memory, _compat.tensors_in(value))):
            return value
        return _compat.map_tensors(lambda tensor: tensor.clone() if self.uses_whole_memory(tensor) else tensor, value)

    def uses_whole_memory(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and _compat.storage_id(tensor) in self._names_by_storage


class ReplacedParameter(nn.Parameter):
    """What a parameter becomes when its sharded form has taken its place. Its values would never change again."""

    @classmethod
    def __torch_function__(cls, *arguments: Any, **options: Any) -> Any:
        raise UsageError(
            "This parameter was taken from the model before FSDP replaced it with a sharded one. Read it from its "
            "module each time, as in self.head.weight, and make optimizers in configure_optimizers."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a parameter that FSDP has replaced>"


def _lost_write_error(names: list[str]) -> UsageError:
    return UsageError(
        f"A pass changed {listing(names, 4)} in place. Under FSDP that is a gathered copy, so the change would "
        "be lost. Make it in a callback, such as in on_step_end, or make the tensor a buffer."
    )
