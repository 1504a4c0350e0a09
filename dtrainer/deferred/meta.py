"""Gives values to a model that was built on the meta device, by running its own `init_weights()` deferred.

No random numbers are drawn for large tensors until they are replayed, so the ranks can share that work.
"""

from __future__ import annotations

from collections.abc import Container, Iterator

import torch
from torch import Tensor, nn

from dtrainer import _compat
from dtrainer.deferred.block import defer_init_without_drawing
from dtrainer.deferred.history import Step
from dtrainer.deferred.record import compute, record_of
from dtrainer.deferred.tensor import user_attributes
from dtrainer.errors import UsageError, listing


def initialize_meta_tensors(model: nn.Module, loaded: Container[str]) -> None:
    """Call `init_weights()` of the outermost modules that have that method and meta tensors.

    Raises:
        UsageError: It has not set a parameter or a buffer, and `loaded` does not have that tensor's name either.
    """
    for path, owner in list(_find_owners(model, "")):
        with torch.no_grad(), defer_init_without_drawing():
            blanks = {tensor: _make_blank(tensor) for tensor in _tensors(owner).values() if tensor.is_meta}
            owner.init_weights()  # type: ignore[operator]
        unset = [
            path + name
            for name, tensor in _tensors(owner).items()
            if tensor.is_meta or (tensor in blanks and _is_blank(tensor, blanks[tensor]))
        ]
        if unset := [name for name in unset if _compat.uncompiled_name(name) not in loaded]:
            raise UsageError(
                f"{listing(unset, 4)} were made on the meta device, and {type(owner).__name__}.init_weights() gives "
                "them no values. Set them there, or build the model in `with dt.defer_init():` instead."
            )


def _find_owners(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    if not callable(getattr(module, "init_weights", None)):
        for name, child in module.named_children():
            yield from _find_owners(child, f"{path}{name}.")
    elif any(tensor.is_meta for tensor in _tensors(module).values()):
        yield path, module


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def _make_blank(tensor: Tensor) -> Step | None:
    """Turn a meta tensor into a CPU tensor whose values nobody would choose. Return its step, if it is deferred."""
    blank = torch.full([tensor.nbytes], _blank_byte(tensor), dtype=torch.uint8, device="cpu")
    blank = blank.view(tensor.dtype).view(tensor.shape).detach()
    if isinstance(tensor, nn.Parameter):
        blank = nn.Parameter(blank, tensor.requires_grad)
    vars(blank).update(user_attributes(tensor))
    _compat.turn_into(tensor, blank)
    record = record_of(tensor)
    return record.step if record else None


def _blank_byte(tensor: Tensor) -> int:
    return 0xFF if tensor.is_floating_point() else 0xA5  # The first makes NaN.


def _is_blank(tensor: Tensor, first_step: Step | None) -> bool:
    if (record := record_of(tensor)) and record.step:
        return record.step is first_step
    return bool(tensor.numel() and compute(tensor).flatten().view(torch.uint8).eq(_blank_byte(tensor)).all())
