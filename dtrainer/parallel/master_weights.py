"""Half-precision working weights, with float32 masters.

An update of less than about 1/256 of a bf16 weight is rounded away. So the module's own parameters, the masters, are
float32. Optimizers, callbacks and checkpoints see only those. For each pass, a layer gets a cast of its parameter:

    layer.weight = master.to(torch.bfloat16)    # The working weight, until the backward pass has ended.

Autograd turns that weight's gradient into float32, and adds it to `master.grad`. So accumulation and DDP work in
float32, and a working weight is never out of date. FSDP does the same cast in its all-gather (`fsdp/units.py`).

The setting `master_weights` says which parameters have a working weight:

    "half"    the trainable ones that arrive in half precision, which are converted to float32 here
    True      under autocast also all others, including frozen ones, since FSDP casts a whole block
    False     none

Scalars and layers with running statistics stay float32 in the passes. FSDP does not gather scalars, and BatchNorm needs
its weights in the dtype of its statistics. So does a spectral norm in that of its vectors.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dtrainer import _compat, first_dtypes, shards
from dtrainer.errors import UsageError, listing
from dtrainer.parallel.data_writes import watching_data

HALF_DTYPES = (torch.bfloat16, torch.float16)
_OR_TURN_OFF = "or pass master_weights=False"

Place = tuple[nn.Module, str]
"""A layer, and the name of one of its own parameters."""


@dataclass(slots=True)
class _Cast:
    master: Tensor
    dtype: torch.dtype
    places: list[Place]
    working: Tensor | None = None
    storage: int = 0
    """The id of the storage that `working` was made with."""


class MasterWeights:
    """Knows the dtype in which the passes see each parameter.

    Args:
        model: After its parameters have been replaced, call `follow_model`.
        setting: The trainer's `master_weights`, as chosen.
        autocast_dtype: That of the trainer's `precision`, if it has one.
    """

    def __init__(self, model: nn.Module, setting: bool | str, autocast_dtype: torch.dtype | None) -> None:
        self.is_on = bool(setting)
        self.is_for_all = setting is True
        self._model = model
        self._dtype_for_all = autocast_dtype if self.is_for_all else None
        self._casts: list[_Cast] = []
        self._half: list[Tensor] = []
        """The parameters that are still in half precision. In training, those are frozen."""
        self._first: dict[Tensor, torch.dtype] = {}
        self._is_first_pass = True
        self._working_storages: set[int] = set()

    @property
    def has_half_precision(self) -> bool:
        return bool(self._casts or self._half)

    def dtypes_in_passes(self) -> dict[Tensor, torch.dtype]:
        first = first_dtypes.find(self._model)
        return {
            each: self._dtype_for_all or first.get(each, each.dtype) if self._is_cast(each, places) else each.dtype
            for each, places in find_places(self._model).items()
        }

    def _is_cast(self, parameter: Tensor, places: list[Place]) -> bool:
        layer = places[0][0]
        if _compat.spectral_norm_dtype(layer) == torch.float32:
            return False
        return self.is_on and can_be_cast(parameter) and not _stays_float32(parameter, layer)

    def follow_model(self) -> None:
        """Find the parameters again. The user's code may have replaced some, or renamed them, as pruning does."""
        places = find_places(self._model)
        for parameter in self._first.keys() & places.keys():
            for layer, name in places[parameter]:
                first_dtypes.remember(layer, name, self._first[parameter])
        self._first = first_dtypes.find(self._model)
        dtypes = self.dtypes_in_passes()
        self._casts = [_Cast(each, dtype, places[each]) for each, dtype in dtypes.items() if dtype != each.dtype]
        self._half = [each for each in places if self.is_on and each.dtype in HALF_DTYPES and can_be_cast(each)]

    # Making the masters

    def convert(self, trains: bool, trained_before: Collection[Tensor] = ()) -> None:
        """Turn the trainable half-precision parameters into float32 masters, in place.

        Args:
            trains: An evaluation needs no masters, since a checkpoint's are rounded as they are loaded. It converts
                only what stays float32 in the passes.
            trained_before: Parameters that are frozen now, but have masters in the checkpoint that is resumed.
        """
        for parameter, places in find_places(self._model).items():
            is_trained = parameter.requires_grad or parameter in trained_before
            if not (self.is_on and is_trained and parameter.dtype in HALF_DTYPES and can_be_cast(parameter)):
                continue
            if trains or _stays_float32(parameter, places[0][0]):
                for layer, name in places:
                    first_dtypes.remember(layer, name, parameter.dtype)
                    _convert_statistics(layer)
                _convert(parameter)
        self.follow_model()

    def convert_unfrozen(self) -> bool:
        """Give masters to the half-precision parameters that have become trainable. Return whether there were any."""
        has_unfrozen = any(parameter.requires_grad for parameter in self._half)
        if has_unfrozen:
            self.convert(trains=True)
        return has_unfrozen

    # The passes of an unsharded model

    def using_working_weights(self) -> AbstractContextManager[None]:
        return self._using_casts() if self._casts else nullcontext()

    @contextmanager
    def _using_casts(self) -> Iterator[None]:
        if not all(_is_in_place(cast.master, place) for cast in self._casts for place in cast.places):
            self.follow_model()
        try:
            for cast in self._casts:
                self._install(cast)
            if torch.is_inference_mode_enabled():  # Tensors that are made in it have no version counter.
                yield
            else:
                with watching_data(self._working_storages.__contains__) as written_storages:
                    yield
                self._check_for_lost_changes(written_storages)
        except RuntimeError as error:
            if _compat.NOT_A_LEAF in str(error):
                raise _requires_grad_error() from error
            raise
        finally:
            self._working_storages.clear()
            for cast in self._casts:
                for place in cast.places:
                    if cast.working is not None and _is_in_place(cast.working, place):
                        _compat.set_parameter(*place, cast.master)
                cast.working = None

    def _install(self, cast: _Cast) -> Tensor:
        has_sparse_gradient = getattr(cast.places[0][0], "sparse", None) is True
        to_dtype = _CastOfEmbedding.apply if has_sparse_gradient else Tensor.to
        with torch.enable_grad():  # An evaluation may take gradients, as in meta-learning.
            working = to_dtype(cast.master, cast.dtype)
        cast.working = working
        cast.storage = _compat.storage_id(working)
        self._working_storages.add(cast.storage)
        if working.requires_grad:
            # Autograd would otherwise leave all casts, as the oldest nodes, to the end of the backward pass. It would
            # keep every half-precision gradient until then, and DDP could not overlap its all-reduces with the pass.
            _compat.run_backward_when_ready(working)
        vars(working)["requires_grad_"] = functools.partial(self._set_requires_grad, cast)
        vars(working)["__deepcopy__"] = functools.partial(_copy_as_parameter, cast)
        for layer, name in cast.places:
            _compat.set_parameter(layer, name, working)
        return working

    def _set_requires_grad(self, cast: _Cast, requires_grad: bool = True) -> Tensor:
        """`training_step` may freeze or unfreeze a layer. That must reach the master."""
        if cast.working is not None and cast.master.requires_grad == requires_grad:
            return cast.working
        cast.master.requires_grad_(requires_grad)
        return cast.master if cast.working is None else self._install(cast)

    def _check_for_lost_changes(self, written_storages: set[int]) -> None:
        """Compare the working weights that were written to with their masters. That waits for the GPU.

        The first training pass compares all of them, since a custom kernel's write leaves no trace.
        """
        is_training = torch.is_grad_enabled()
        compares_all = is_training and self._is_first_pass
        written = set()
        for cast in self._casts:
            working = cast.working
            assert working is not None
            if is_training and working.is_leaf and working.requires_grad:
                raise _requires_grad_error()
            if compares_all or _compat.tensor_version(working) or cast.storage in written_storages:
                expected = cast.master.detach().to(cast.dtype)
                if not ((working == expected) | expected.isnan()).all():
                    written.add(cast.places[0])
        if is_training:
            self._is_first_pass = False
        if written:
            paths = {layer: path for path, layer in self._model.named_modules()}
            names = sorted(f"{paths[layer]}.{name}".lstrip(".") for layer, name in written)
            raise UsageError(
                f"A step method changed {listing(names, 4)} in place. With master weights that is a half-precision "
                f"copy, so the change would be lost. Make it in a callback, such as in on_step_end, {_OR_TURN_OFF}."
            )


class _CastOfEmbedding(torch.autograd.Function):
    """The backward pass of `Tensor.to` refuses a sparse gradient."""

    @staticmethod
    def forward(ctx: Any, master: Tensor, dtype: torch.dtype) -> Tensor:
        return master.to(dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.float(), None


def find_places(model: nn.Module) -> dict[Tensor, list[Place]]:
    """Return the places of each parameter. A tied one has several."""
    places: dict[Tensor, list[Place]] = defaultdict(list)
    for layer in model.modules():
        for name, parameter in layer.named_parameters(recurse=False, remove_duplicate=False):
            places[parameter].append((layer, name))
    return places


def _copy_as_parameter(cast: _Cast, memo: dict[int, Any]) -> nn.Parameter:
    """torch refuses to `deepcopy` a computed tensor, and a step method may copy a layer."""
    return nn.Parameter(cast.master.detach().to(cast.dtype), cast.master.requires_grad)


def _is_in_place(tensor: Tensor, place: Place) -> bool:
    return _compat.get_parameter(*place) is tensor


def can_be_cast(parameter: Tensor) -> bool:
    """A tensor subclass, such as a quantized weight, has its own idea of precision."""
    is_plain = shards.is_distributed(parameter) or not hasattr(parameter, "__tensor_flatten__")
    return is_plain and parameter.layout == torch.strided and parameter.dtype in (torch.float32, *HALF_DTYPES)


def _stays_float32(parameter: Tensor, layer: nn.Module) -> bool:
    return not parameter.ndim or _has_statistics(layer)


def _has_statistics(layer: nn.Module) -> bool:
    return isinstance(getattr(layer, "running_mean", None), Tensor)


def _convert_statistics(layer: nn.Module) -> None:
    for name, buffer in list(layer.named_buffers(recurse=False)) if _has_statistics(layer) else ():
        if buffer.dtype in HALF_DTYPES:
            setattr(layer, name, buffer.float())


def _convert(parameter: Tensor) -> None:
    """It stays the same object, since an optimizer or a callback may have it."""
    gradient = None if parameter.grad is None else parameter.grad.float()
    parameter.grad = None
    if shards.is_distributed(parameter):
        converted = nn.Parameter(parameter.detach().float(), parameter.requires_grad)
        vars(converted).update(vars(parameter))
        if not _compat.turn_into(parameter, converted):
            raise UsageError(f"A view of a sharded weight keeps it from becoming float32. Delete it, {_OR_TURN_OFF}.")
    else:
        parameter.data = parameter.data.float()
    parameter.grad = gradient


def _requires_grad_error() -> UsageError:
    return UsageError(
        "training_step assigned to a weight's requires_grad. With master weights, that weight is a half-precision "
        f"copy. Call requires_grad_() on it or on its module instead, {_OR_TURN_OFF}."
    )
