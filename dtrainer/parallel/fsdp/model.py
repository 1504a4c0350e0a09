"""Runs forward and backward passes of a sharded model, and keeps a record of what each rank did in them."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from dtrainer import _compat, shards
from dtrainer.distributed import World
from dtrainer.errors import UsageError
from dtrainer.parallel.blocks import adapters_of_parameters
from dtrainer.parallel.fsdp.parameters import ParameterPairs
from dtrainer.parallel.fsdp.sharding import Root
from dtrainer.parallel.fsdp.units import Unit
from dtrainer.parallel.master_weights import MasterWeights

T = TypeVar("T")

_STILL_SHARDED = (
    "The step method used a block's parameter outside that block's forward, where FSDP keeps it sharded. Call the "
    "block itself and not one of its parts or methods, move that code into its forward, or name only other classes in "
    "dt.FSDP(wrap=[...])."
)
_NO_MASTER = (
    "FSDP cannot give {name} a float32 master, since it was frozen in half precision when the model was sharded. "
    "Make it trainable or float32 before the first call of the trainer, and freeze it in on_fit_start."
)
_EXPLANATIONS = {
    _compat.GRADIENT_OF_ANOTHER_DTYPE: _NO_MASTER.format(name="a weight that training_step has unfrozen"),
    _compat.MIXED_TENSOR_AND_DTENSOR: _STILL_SHARDED,
    _compat.FSDP_INPUT_CHANGED: (
        "A block changed its input in place, as a first ReLU(inplace=True) does, and FSDP does not allow that. "
        "Make that operation return a new tensor."
    ),
    _compat.FREED_STORAGE: (
        "The backward pass needs a block's weights while they are sharded. The loss may use a tensor that the block "
        "stored, as in self.aux_loss = ..., which FSDP does not see. Return that tensor from the block's forward."
    ),
}
"""By a part of torch's own message."""


class ShardedModel:
    """Owns the hooks on a sharded model. It stays with the model after a call of the trainer, as the shards do.

    FSDP's collectives carry no names. If the ranks run different blocks of equal size, or have gradients for different
    parameters, FSDP mixes them up without an error. So this records the blocks that ran, for the ranks to compare, and
    has FSDP reduce a gradient for every trainable parameter of those blocks.

    Between passes, all parameters are sharded.

    Attributes:
        world: The ranks of the last trainer that was given the model.
        blocks: All units but the root.
        record: The blocks that have run. Their indices are those of `blocks`, and the root comes last.
        used: The ids of the sharded parameters to which this rank has added a gradient. The reducer empties it.
        before_block: Called before each block is gathered in a forward pass.
        block_outputs: Those of the last training pass that require a gradient, until its backward pass.
    """

    def __init__(self, root: Root, units: Sequence[Unit], replicas: int, world: World) -> None:
        blocks = [unit.module for unit in units[:-1]]
        self.world = world
        self.blocks = blocks
        self._units = units
        self._has_replicas = replicas > 1
        self._is_last_pass = True
        self._waiting: dict[int, list[bool]] = {}
        """With HSDP: for each unit that has yet to cross the replicas, which of its parameters have gradients."""
        self._direct_call_dtype: torch.dtype | None = None
        self.used: set[int] = set()
        self.before_block: Callable[[], None] | None = None
        self.block_outputs: list[Tensor] = []
        self._root: Any = root
        self._fsdp_modules: list[Any] = [*blocks, root]
        paths = {module: _compat.uncompiled_name(path) for path, module in root.model.named_modules()}
        self.record = BlockRecord([*(paths[block] for block in blocks), "the rest"])
        self._ran_with_gradients: set[int] = set()
        self._is_in_pass = self._is_in_forward = self._discards_gradients = False
        self._direct_call: tuple[nn.Module, ExitStack] | None = None
        self._is_first_pass = True
        self._prepare_memory()
        self._pairs = ParameterPairs(root.model, self._fsdp_modules)
        self._add_hooks()

    def __reduce__(self) -> NoReturn:
        raise UsageError("A model that FSDP has sharded cannot be copied or pickled. Use dt.load_weights(run_dir).")

    def follow_dtypes(self, masters: MasterWeights) -> None:
        """Call this in each call of the trainer, and after new masters. A unit's gathered dtype cannot change."""
        expected = masters.dtypes_in_passes()
        self._direct_call_dtype = None
        for unit, pairs in zip(self._units, self._pairs.by_module, strict=True):
            for pair in pairs:
                is_cast = pair.whole.dtype != pair.sharded.dtype
                if is_cast and not unit.half_dtype:
                    raise UsageError(_NO_MASTER.format(name=pair.name))
                if pair.whole.dtype != expected[pair.sharded] or (unit.half_dtype and not masters.is_on):
                    raise UsageError(
                        "An earlier call has sharded this model with another value of precision or master_weights. "
                        "Pass the same ones, or build the model again."
                    )
                if is_cast:
                    self._direct_call_dtype = unit.half_dtype
            if unit.half_dtype:
                _compat.reduce_gradients_in_float32(unit.module)

    # Passes

    def start_pass(self, is_last: bool) -> None:
        """With HSDP, gradients are reduced inside a replica in each pass, and across the replicas in a step's last."""
        if self._has_replicas and is_last != self._is_last_pass:
            self._is_last_pass = is_last
            self._root.set_requires_all_reduce(is_last)

    def forward(self, function: Callable[[], Tensor]) -> Tensor:
        """Run a training pass. Give its result to `backward` before anything else uses the model."""
        root_index = len(self.blocks)
        self._ran_with_gradients = {root_index}
        self._pairs.share_gradient_hooks()
        output = self._forward(function)
        if shards.is_distributed(output):
            raise UsageError(_STILL_SHARDED)
        self._pairs.keep_requires_grad(root_index)
        self._pairs.check_for_lost_changes()
        if self._is_first_pass:
            self._is_first_pass = False
            self._pairs.check_values(root_index)
        return output

    def backward(self, outputs: list[Tensor], gradients: list[Tensor], discards: bool) -> None:
        """With `discards`, this rank makes the same collectives, but adds only zeros, even if its values are NaN."""
        self._discards_gradients, self.block_outputs = discards, []
        with _explaining_errors(), self._pairs.refusing_writes_through_data():
            torch.autograd.backward(outputs, gradients)
        self._is_in_pass = False

    def evaluate(self, function: Callable[[], T]) -> T:
        """Run a pass that has no backward pass. Its result is returned only if all ranks ran the same blocks."""
        results: list[T] = []
        try:
            self._forward(lambda: results.append(self._pairs.copy_views(function())))
        finally:
            self.reset()
        self._pairs.check_for_lost_changes()
        self.world.sync.point("the end of a forward pass", must_match=self.record.take())
        return results[0]

    def reset(self) -> None:
        """Shard all parameters again, also in the middle of a pass that has failed."""
        _compat.reset_fsdp_pass(self._root, keeps_gradients=bool(self._waiting))
        for module in self._fsdp_modules:
            module.reshard()
        self._is_in_pass, self.block_outputs = False, []

    def forget_step(self) -> None:
        """At the end of a call: drop what a step that has failed may have left."""
        self._waiting.clear()
        self.reset()
        self.record.take()
        self.used.clear()

    def _forward(self, function: Callable[[], Any]) -> Any:
        self._is_in_pass = self._is_in_forward = True
        try:
            with _explaining_errors(), self._pairs.refusing_writes_through_data():
                return self._root(function)
        finally:
            self._is_in_forward = False

    # Hooks

    def _add_hooks(self) -> None:
        for index, block in enumerate(self.blocks):
            # Both run before FSDP's own.
            block.register_forward_pre_hook(functools.partial(self._before_forward, index), prepend=True)
            block.register_forward_hook(functools.partial(self._after_forward, index), prepend=True)
        for index, module in enumerate(self._fsdp_modules):
            _compat.call_before_fsdp_reduces(module, functools.partial(self._before_reduce, index))
        for module in self._root.model.modules():
            if next(module.parameters(recurse=False), None) is not None:
                module.register_load_state_dict_pre_hook(_shard_loaded_tensors)
        for adapter in adapters_of_parameters(self._root.model):
            self._pairs.allow_parametrizing(adapter, adapter.get_param())
        for module in _modules_outside_blocks(self._root.model, set(self.blocks)):
            module.register_forward_pre_hook(self._start_direct_call, prepend=True)
            module.register_forward_hook(self._end_direct_call, always_call=True)

    def _prepare_memory(self) -> None:
        """FSDP keeps the tensors of its first all-gather. Made under `inference_mode`, they could not be trained."""
        self._is_in_pass = True
        with torch.no_grad():
            self._root(lambda: None)
            for block in self._fsdp_modules:
                self.world.heartbeat("sharding the model")
                block.unshard()
                block.reshard()
        self.reset()

    @torch.compiler.disable
    def _before_forward(self, index: int, block: nn.Module, arguments: Any) -> None:
        if self._is_in_forward:  # And not in the second pass of activation checkpointing.
            if self.before_block:
                self.before_block()
            self.record.ran.append(index)
        if torch.is_grad_enabled():
            self._ran_with_gradients.add(index)

    @torch.compiler.disable
    def _after_forward(self, index: int, block: nn.Module, arguments: Any, output: Any) -> Any:
        torch.clear_autocast_cache()  # It has a copy of the block's weights.
        if not torch.is_grad_enabled():
            return self._pairs.copy_views(output)
        if self._is_first_pass:
            self._pairs.check_values(index)
        return self._keep(output) if isinstance(output, Tensor) else _compat.map_tensors(self._keep, output)

    def _keep(self, output: Tensor) -> Tensor:
        # FSDP puts a hook on the output, which a view would lose if it were then changed in place.
        if (output.requires_grad and _compat.is_view(output)) or self._pairs.uses_whole_memory(output):
            output = output.clone()
        if output.requires_grad and self._is_in_forward:
            self.block_outputs.append(output)
        return output

    def _before_reduce(self, index: int) -> None:
        if self._is_in_forward:
            raise UsageError(
                "The step method computed gradients through a block, as torch.autograd.grad or backward does. FSDP "
                "takes that for the step's own backward pass, and frees the weights. Use dt.DDP for this model."
            )
        # FSDP calls this for every unit in every backward pass, also for one that has run only in an earlier pass.
        if index not in self._ran_with_gradients and not (self._is_last_pass and index in self._waiting):
            return
        self.record.reduced.append(index)
        for pair in self._pairs.by_module[index]:
            if pair.whole.grad is not None and not self._discards_gradients:
                self.used.add(id(pair.sharded))
            elif pair.whole.requires_grad or pair.whole.grad is not None:
                pair.whole.grad = torch.zeros_like(pair.whole)
        if self._has_replicas:
            self._follow_waiting_gradients(index)

    def _follow_waiting_gradients(self, index: int) -> None:
        """FSDP adds up a unit's gradients in one flat buffer, so each pass must have them for the same parameters."""
        has_gradients = [pair.whole.grad is not None for pair in self._pairs.by_module[index]]
        if self._waiting.setdefault(index, has_gradients) != has_gradients:
            raise UsageError(
                f"requires_grad changed in {self.record.names[index]} between two batches of a step, which does not "
                "work with replicas. Change it alike for all batches of a step, for example according to trainer.step."
            )
        if self._is_last_pass:
            del self._waiting[index]

    # A call such as `model(x)` from a hook, or after `fit`

    def _start_direct_call(self, module: nn.Module, arguments: Any) -> None:
        if not self._is_in_pass:
            with ExitStack() as stack:
                stack.enter_context(self._gathered_for_direct_call())
                self._direct_call = module, stack.pop_all()

    def _end_direct_call(self, module: nn.Module, arguments: Any, output: Any) -> Any:
        if self._direct_call is not None and self._direct_call[0] is module:
            output = self._pairs.copy_views(output)
            (_, stack), self._direct_call = self._direct_call, None
            # torch calls this hook after an error too, and the watchdog must hear of that.
            stack.__exit__(*sys.exc_info() if output is None else (None, None, None))
        return output

    @contextmanager
    def _gathered_for_direct_call(self) -> Iterator[None]:
        # Outside a pass the user expects the float32 masters, and passes float32 inputs.
        dtype = self._direct_call_dtype
        autocast = torch.autocast(self.world.device.type, dtype) if dtype else nullcontext()
        with self.world.watch(), torch.no_grad(), autocast:
            # If only some ranks call the model, they get an error here, where the all-gather would hang.
            self.world.sync.point("a call of the sharded model")
            self._is_in_pass = self._is_in_forward = True
            before, self.record = self.record, BlockRecord(self.record.names)
            try:
                self._root.unshard()
                with self._pairs.refusing_writes_through_data():
                    yield
                self.world.sync.point("the end of a forward pass", must_match=self.record.take())
            finally:
                self._is_in_forward, self.record = False, before
                self.reset()


def _shard_loaded_tensors(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Let `load_state_dict` take whole tensors, of which each rank keeps its rows."""
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        if isinstance(saved := state.get(prefix + name), Tensor) and saved.shape == parameter.shape:
            state[prefix + name] = shards.shard_like(saved.detach(), parameter.detach())


def _modules_outside_blocks(module: nn.Module, blocks: set[nn.Module]) -> dict[nn.Module, None]:
    """Return the modules that have parameters, down to and including the outermost blocks."""
    found = {module: None} if next(module.parameters(), None) is not None else {}
    for child in module.children() if module not in blocks else ():
        found |= _modules_outside_blocks(child, blocks)
    return found


@contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        for part, explanation in _EXPLANATIONS.items():
            if part in str(error):
                raise UsageError(explanation) from error
        raise


class BlockRecord:
    """Append a block's index to `ran` before its forward pass, and to `reduced` before its gradients are reduced."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.ran: list[int] = []
        self.reduced: list[int] = []

    def take(self) -> dict[str, str]:
        """Return what has happened since the last call, as values that must match at a sync point."""
        ran, reduced = self._describe(self.ran), self._describe(self.reduced)
        self.ran, self.reduced = [], []
        return {"the blocks that ran": ran, "the blocks of the backward pass": reduced}

    def _describe(self, indices: list[int]) -> str:
        """Return the blocks' names, shortened as in "blocks.0 to blocks.11 (4 times)"."""
        runs: list[list[int]] = []
        for index in indices:
            run = runs[-1] if runs else []
            if run and abs(index - run[-1]) == 1 and index not in run[-2:]:
                run.append(index)
            else:
                runs.append([index])
        texts = (" to ".join(self.names[index] for index in dict.fromkeys((run[0], run[-1]))) for run in runs)
        repeats = [(text, len(list(group))) for text, group in itertools.groupby(texts)]
        return ", ".join(text if count == 1 else f"{text} ({count} times)" for text, count in repeats) or "none"
