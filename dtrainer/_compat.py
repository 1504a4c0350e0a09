"""Every use of a private name of torch, torchmetrics, transformers or Lightning, apart from `torch._foreach_*` and
what `lightning/trainer/internals.py` has.

These names can change in any release of those libraries. `tests/test_compat.py` checks each function here, so that
such a change fails one test with a clear name.
"""

from __future__ import annotations

import functools
import operator
import re
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

# Process groups

NCCL_ERROR_KEY = "exception_dump"
"""What a rank sets in the store, without any prefix, after an NCCL error. A rank that sees it aborts 480 s later."""


def default_store() -> dist.Store:
    """Return the store of the default process group."""
    return dist.distributed_c10d._get_default_store()


def set_timeout(group: dist.ProcessGroup | None, timeout: timedelta) -> None:
    """Change the timeout of a group that already exists. None is the default group."""
    # torch 2.14 adds the public function, and deprecates the private one.
    setter = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    setter(timeout, group)


def device_to_bind(device: torch.device) -> torch.device | None:
    """Return a new group's `device_id`. Without one, NCCL connects at its first collective, under the watchdog.

    From torch 2.16 it connects at once in any case, and without one it guesses the GPU from LOCAL_RANK.
    """
    return device if device.type == "cuda" and torch.__version__ >= "2.16" else None


def set_default_group(group: dist.ProcessGroup) -> None:
    """Make a group of all ranks the default one. The previous default group, and all others, stay usable."""
    dist.distributed_c10d._update_default_pg(group)


def collectives_started(group: dist.ProcessGroup) -> int:
    """Return how many collectives this rank has started in the group, on the CPU and on GPUs together."""
    # The group's own count is only that of its default backend, which is NCCL if it has both.
    backends: set[Any] = {group._get_backend(device) for device in group._device_types}
    return sum(backend._get_sequence_number_for_group() for backend in backends)


def start_all_gather(output: Tensor, part: Tensor) -> Any:
    """Start to concatenate all ranks' `part` in `output`, over the default group. Return the handle to wait for."""
    # torch 2.13 renamed this function.
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    if part.is_complex():
        output, part = torch.view_as_real(output), torch.view_as_real(part)
    return gather(output, part, async_op=True)


def all_gather(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Concatenate the ranks' tensors. Unlike `dist.all_gather`, this and `all_to_all` can be compiled."""
    operations = torch.ops._c10d_functional
    return operations.wait_tensor(operations.all_gather_into_tensor(tensor, group.size(), group.group_name))


def all_to_all(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Exchange the rows of a tensor that has one for each rank. Importing `DTensor` has given it a backward pass."""
    operations, rows = torch.ops._c10d_functional, [1] * len(tensor)
    return operations.wait_tensor(operations.all_to_all_single(tensor, rows, rows, group.group_name))


def broadcast_coalesced(tensors: list[Tensor], bucket_bytes: int) -> None:
    """Overwrite the tensors with rank 0's, in a few large broadcasts over the default group."""
    assert dist.group.WORLD is not None
    dist._broadcast_coalesced(dist.group.WORLD, tensors, bucket_bytes, 0)


# DistributedDataParallel and autograd

DDP_HOOK_RAN_TWICE = "Expected to mark a variable ready only once"
"""A part of the error that DDP raises when a parameter gets a gradient that it no longer expects."""


def ddp_reduced_all_gradients(ddp: DistributedDataParallel) -> bool:
    """After a backward pass: return False if DDP is still waiting for the gradient of an unused parameter."""
    try:
        ddp._check_reducer_finalized()
    except RuntimeError:
        return False
    return True


def remove_ddp_hooks(ddp: DistributedDataParallel) -> None:
    """Detach the wrapper from the parameters, so that their later backward passes do not communicate."""
    ddp._remove_autograd_hooks()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def call_after_backward(callback: Callable[[], None]) -> None:
    """From a gradient hook: call `callback` when the running backward pass has computed all gradients."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@contextmanager
def counting_gradients(parameters: Sequence[Tensor]) -> Iterator[Counter[Tensor]]:
    """Count how often autograd accumulates a gradient, even None, for each parameter. DDP's hook runs that often."""
    counts: Counter[Tensor] = Counter()

    def count(parameter: Tensor, gradient: Tensor | None) -> None:
        # `torch.autograd.grad` calls this hook too, but accumulates nothing. Only there does this raise.
        with suppress(RuntimeError):
            torch._C._will_engine_execute_node(torch._C._current_autograd_node())
            counts[parameter] += 1

    handles = [parameter.register_hook(functools.partial(count, parameter)) for parameter in parameters]
    try:
        yield counts
    finally:
        for parameter, handle in zip(parameters, handles, strict=True):
            handle.remove()
            if not parameter._backward_hooks:
                # Or every later backward pass would still call into Python for this parameter.
                parameter._backward_hooks = None


NOT_A_LEAF = "you can only change requires_grad flags of leaf variables"
"""A part of the error for an assignment to `requires_grad` of a tensor that was computed from others."""

GRADIENT_OF_ANOTHER_DTYPE = "attempting to assign a gradient with dtype"
"""A part of the error for an assignment to `grad`."""


def run_backward_when_ready(tensor: Any) -> None:
    """Have autograd run the node that made this tensor as soon as it has its gradient, and not in order of age."""
    tensor.grad_fn._set_sequence_nr(2**63)


def sparse_entries(tensor: Tensor) -> int:
    """Return how many entries a sparse tensor stores, without waiting for its device."""
    return tensor._nnz()


# DTensor and FSDP


def local_tensor(tensor: Tensor) -> Tensor:
    """Return a `DTensor`'s local tensor, or any other tensor itself. `to_local` takes fifty times as long."""
    return getattr(tensor, "_local_tensor", tensor)


def untracked_view(tensor: Tensor) -> Tensor:
    """Return the same memory, as what autograd takes for a copy. No backward pass may need the values of `tensor`."""
    return torch.ops.aten._unsafe_view(tensor, tensor.shape)


def offsets_and_sizes_of_shard(shape: torch.Size, mesh: Any, placements: Any) -> tuple[Any, Any]:
    """Return where this rank's part of such a `DTensor` begins, and its shape."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    sizes, offsets = compute_local_shape_and_global_offset(shape, mesh, placements)
    return tuple(offsets), tuple(sizes)


MIXED_TENSOR_AND_DTENSOR = "got mixed torch.Tensor and DTensor"
"""A part of the error for an operation on both kinds of tensor."""

FSDP_INPUT_CHANGED = "of RegisterPostBackwardFunction"
"""A part of the error for a block that changes its input in place."""

FREED_STORAGE = "out of bounds for storage of size 0"
"""A part of the error for a backward pass that needs a parameter which FSDP has not gathered."""


def _fsdp_groups(state: Any) -> list[Any]:
    """Return the groups of parameters that one unit gathers. torch 2.11 has at most one, under another name."""
    return (
        state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [*filter(None, [state._fsdp_param_group])]
    )


def fsdp_parameters(module: Any) -> list[tuple[Tensor, Tensor]]:
    """Return the sharded and the whole form of each parameter that this module itself gathers. It must have done so."""
    groups = _fsdp_groups(module._get_fsdp_state())
    return [(each.sharded_param, each.unsharded_param) for group in groups for each in group.fsdp_params]


def call_before_fsdp_reduces(module: Any, callback: Callable[[], None]) -> None:
    """In each backward pass, call `callback` right before FSDP reduces each `grad` of this module's whole forms."""

    @torch.compiler.disable
    def call_and_reduce(reduce: Callable[..., None], *arguments: Any) -> None:
        callback()
        reduce(*arguments)

    for group in _fsdp_groups(module._get_fsdp_state()):
        group.post_backward = functools.partial(call_and_reduce, group.post_backward)


def reset_fsdp_pass(root: Any, keeps_gradients: bool) -> None:
    """Make FSDP forget a forward or backward pass that has not ended. Until then, it would not reshard.

    With `keeps_gradients`, those that HSDP has yet to add up over the replicas stay.
    """
    context = root._get_fsdp_state()._state_ctx
    groups = [group for state in context.all_states for group in _fsdp_groups(state)]
    gradients = [group._partial_reduce_output if keeps_gradients else None for group in groups]
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
    else:  # torch 2.11 lacks that method.
        context.iter_forward_root, context.post_backward_final_callback_queued = None, False
        for owner in (*context.all_states, *groups):
            owner._training_state = type(owner._training_state).IDLE
    for group, gradient in zip(groups, gradients, strict=True):
        group._partial_reduce_output = gradient


def reduce_gradients_in_float32(module: Any) -> None:
    """For a unit with a `MixedPrecisionPolicy`: follow parameters that have become float32, or will be unfrozen.

    FSDP notes the dtypes once, before its first pass, and only those of the parameters that are trainable then.
    """
    for group in _fsdp_groups(module._get_fsdp_state()):
        for parameter in group.fsdp_params:
            parameter.reset_sharded_param()
            parameter.init_dtype_attrs(group.mp_policy)
        group._orig_dtype = group._reduce_dtype = torch.float32


def class_before_fsdp(module: nn.Module) -> type:
    """Return a module's own class, which `fully_shard` has replaced with a subclass."""
    return type(module).__bases__[-1]


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def tensor_and_storage_id(tensor: Tensor) -> tuple[int, int]:
    """An assignment to `data` changes only the second. Views have the same second, even after it has been resized."""
    return tensor._cdata, storage_id(tensor)


def has_storage(tensor: Tensor) -> bool:
    """Return False for a sparse tensor, and for one inside a transform such as `vmap`."""
    return torch._C._has_storage(tensor)


def storage_id(tensor: Tensor) -> int:
    """Return a number that tensors have in common if they share their memory."""
    return torch._C._storage_id(tensor)  # type: ignore[attr-defined]


def share_gradient_hooks(source: Tensor, target: Tensor) -> None:
    """Give `target` the hooks of `source.register_hook`, such that their handles still remove them."""
    if source._backward_hooks is not target._backward_hooks:
        target._backward_hooks = source._backward_hooks


def share_accumulation_hooks(source: Any, target: Any) -> None:
    """The same for `register_post_accumulate_grad_hook`."""
    if source._post_accumulate_grad_hooks is not None:
        target._post_accumulate_grad_hooks = source._post_accumulate_grad_hooks


gradient_settings = operator.attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")
"""Returns a tensor's `requires_grad`, and what holds its hooks. That is None until it gets its first."""


def has_gradient_hooks(tensor: Tensor) -> bool:
    return any(gradient_settings(tensor)[1:])


def global_module_hooks() -> list[Any]:
    """Return the dicts with the hooks that run for every module, as `register_module_forward_hook` adds them."""
    return [value for name, value in vars(nn.modules.module).items() if re.fullmatch(r"_global_\w+_hooks", name)]


def count_tensors_sharing(tensor: Tensor) -> int:
    """Return a number that grows with each view of the tensor that is alive."""
    return torch._C._storage_Use_Count(storage_id(tensor))


def end_allocating_to_pool(gpu: torch.device, pool: Any) -> None:
    """After a capture that failed. torch 2.11 still waits for its end, and until then frees no cached memory."""
    with suppress(RuntimeError):  # Later versions have done this.
        getattr(torch._C, f"_{gpu.type}_endAllocateToPool")(gpu.index, pool)
        getattr(torch._C, f"_{gpu.type}_releasePool")(gpu.index, pool)


def tensor_version(tensor: Tensor) -> int:
    """Return a number that grows whenever the tensor, or a view of it, is changed in place."""
    return tensor._version


def parameter_cast_to(tensor: Tensor) -> Tensor | None:
    """If the tensor is `parameter.to(dtype)` of a trainable parameter, or a view of that, return the parameter."""
    cast = tensor if tensor._base is None else tensor._base
    if type(cast.grad_fn).__name__ != "ToCopyBackward0" or cast._version or cast.dtype != tensor.dtype:
        return None
    assert cast.grad_fn is not None
    node: Any = cast.grad_fn.next_functions[0][0]
    if type(node).__name__ == "_ToTorchTensorBackward":  # That of `DTensor.to_local`.
        node = node.next_functions[0][0]
    source = getattr(node, "variable", None)
    is_same_layout = source is not None and (source.device, local_tensor(source).stride()) == (
        cast.device,
        cast.stride(),
    )
    return source if is_same_layout and isinstance(source, nn.Parameter) else None


# Modules, state dicts and torch.compile

COMPILER_FRAMES = (
    ("torch/_dynamo/convert_frame.py", "_compile"),
    ("torch/_inductor/compile_fx.py", "compile_fx_inner"),
)
"""One of these functions is on a thread's stack while `torch.compile` is compiling. The second compiles the backward
pass. Its file alone would prove nothing, since that also has the function that replays a CUDA graph in every step."""

SCHEDULER_RATE_KEYS = ("_lrs", "_last_lr")
"""The endings of those keys of a scheduler's state dict that repeat the optimizer's learning rates."""

DENSE_TENSOR_BUILDERS = ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3")
"""What `torch.save` names for a dense tensor. Their arguments begin: storage, offset, shape, strides, requires_grad."""


def uncompiled_name(name: str) -> str:
    """Return a parameter's or submodule's name without the part that `torch.compile` adds, at any depth."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def name_in_state_dict(name: str) -> str:
    """torch's `checkpoint_wrapper` adds a part to the names of `named_parameters`, and not to those of `state_dict`."""
    return name.replace("_checkpoint_wrapped_module.", "")


def unwrap_compiled(module: Any) -> tuple[Any, Callable[[Any], Any] | None, bool]:
    """Take apart a result of `torch.compile(module)`. Anything else is returned with None and False.

    Returns:
        The original module, a function that compiles others with the same options, and whether those use CUDA graphs.
    """
    if not isinstance(module, nn.Module) or "dynamo_ctx" not in vars(module):
        return module, None, False
    compiled: Any = module
    options = getattr(compiled.dynamo_ctx, "compiler_config", None) or {}
    return compiled._orig_mod, compiled.dynamo_ctx, bool(options.get("triton.cudagraphs"))


def compiler_settings_for_blocks() -> AbstractContextManager[None]:
    """Return a context in which DDP does not cut a graph at its buckets, and a function may have more variants.

    A block has one for each combination of mask or none, fixed or varying sizes, and an input with or without gradient.
    Blocks share their compiled code, so that must also notice the hooks that only some of them have, or get later.
    """
    import torch._dynamo

    limit = max(torch._dynamo.config.recompile_limit, 32)
    return torch._dynamo.config.patch(optimize_ddp=False, recompile_limit=limit, skip_nnmodule_hook_guards=False)


def compiler_error() -> type[Exception]:
    """Return the base class of what `torch.compile` raises, which includes the errors of its backend."""
    from torch._dynamo.exc import TorchDynamoException

    return TorchDynamoException


def compiling_backward_with_forward() -> AbstractContextManager[None]:
    """Return a context in which a failure to compile a backward pass is raised by the forward pass."""
    from torch._functorch import config

    return config.patch(force_non_lazy_backward_lowering=True)


@contextmanager
def calling_before_compiling(callback: Callable[[], None]) -> Iterator[None]:
    """In the `with` block, call `callback` whenever `torch.compile` starts to compile something."""
    from torch._dynamo.callback import callback_handler

    def on_start(*_: Any) -> None:
        callback()

    callback_handler.register_start_callback(on_start)
    try:
        yield
    finally:
        with suppress(ValueError):  # `torch.compiler.reset` has removed it.
            callback_handler.remove_start_callback(on_start)


def compiling_to_recompute_weight_casts() -> AbstractContextManager[None]:
    """Return a context in which newly compiled code saves a weight for its backward pass, and not a cast of it."""
    from torch._inductor import config

    if config.joint_custom_post_pass is not None:  # It is the user's.
        return nullcontext()
    return config.patch(joint_custom_post_pass=_weight_cast_pass())


@functools.cache
def _weight_cast_pass() -> Any:
    from torch._inductor.custom_graph_pass import CustomGraphPass
    from torch.utils.checkpoint import CheckpointPolicy

    def recompute(node: torch.fx.Node) -> None:
        node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        node.meta.setdefault("ac_graph_id", 0)
        for user in node.users:
            if getattr(user.target, "is_view", False):
                recompute(user)

    class RecomputeWeightCasts(CustomGraphPass):
        def __call__(self, graph: torch.fx.Graph) -> None:
            # Nothing tells a weight from the forward pass's other inputs, so their casts are recomputed too.
            for node in graph.find_nodes(op="placeholder"):
                is_changed = any(user.target is torch.ops.aten.copy_.default for user in node.users)
                for user in node.users if node.name.startswith("primals") and not is_changed else ():
                    if user.target is torch.ops.prims.convert_element_type.default:
                        recompute(user)

        def uuid(self) -> str:
            """It is a part of the key in the compiler's cache, so it must change with the code above."""
            return "dtrainer: recompute weight casts, 1"

    return RecomputeWeightCasts()


def module_versions(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Return the version of each submodule, which `Module.state_dict` attaches for `load_state_dict` to read."""
    return getattr(state_dict, "_metadata", {})


def with_module_versions(weights: Mapping[str, Any], versions: dict[str, Any]) -> dict[str, Any]:
    """Return a state dict with these weights and these `module_versions`."""
    state_dict: Any = OrderedDict(weights)
    state_dict._metadata = versions
    return state_dict


def has_own_loading_code(module: nn.Module) -> bool:
    """Return whether a hook or a method of this module sees a state dict before its tensors are copied."""
    methods = (getattr(module, name) for name in ("load_state_dict", "_load_from_state_dict"))
    plain = (nn.Module.load_state_dict, nn.Module._load_from_state_dict)
    return bool(module._load_state_dict_pre_hooks) or any(getattr(m, "__func__", None) not in plain for m in methods)


def may_change_entries_on_load(module: nn.Module) -> bool:
    """Return whether the module may add, resize or rename its entries while they are loaded."""
    kind = type(module)
    return (
        kind._load_from_state_dict is not nn.Module._load_from_state_dict
        or kind.set_extra_state is not nn.Module.set_extra_state
        or bool(module._load_state_dict_pre_hooks)
    )


def persistent_buffers(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Like `named_buffers`, without those that were registered with `persistent=False`."""
    for path, module in model.named_modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                yield f"{path}.{name}" if path else name, buffer


def spectral_norm_dtype(layer: nn.Module) -> torch.dtype | None:
    """If the layer holds the weight of either kind of `spectral_norm`, return the dtype of that norm's vectors."""
    is_parametrization = isinstance(layer, nn.utils.parametrize.ParametrizationList)
    found = [each._buffers.get("_u") for each in layer.children()] if is_parametrization else []
    return next((each.dtype for each in (layer._buffers.get("weight_u"), *found) if each is not None), None)


def get_parameter(module: Any, name: str) -> Tensor | None:
    """Return what is in a parameter's place, or None if the module has no such parameter."""
    return module._parameters.get(name)


def set_parameter(module: Any, name: str, tensor: Tensor) -> None:
    """Put a tensor in a parameter's place. Unlike `setattr`, this takes one that is computed from other tensors."""
    module._parameters[name] = tensor


def forward_hook_ids(module: nn.Module) -> set[int]:
    """Return the ids of the hooks that run before and after the module's `forward`."""
    return {*module._forward_pre_hooks, *module._forward_hooks}


def run_first_after_forward(module: Any, ids: Container[int]) -> None:
    for key in [key for key in reversed(module._forward_hooks) if key in ids]:
        module._forward_hooks.move_to_end(key, last=False)


@contextmanager
def without_forward_hooks(module: nn.Module, ids: Container[int]) -> Iterator[None]:
    before = {name: vars(module)[name] for name in ("_forward_pre_hooks", "_forward_hooks")}
    for name, hooks in before.items():
        vars(module)[name] = OrderedDict((key, hook) for key, hook in hooks.items() if key not in ids)
    try:
        yield
    finally:
        vars(module).update(before)


def apply_to_tensors(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    """Replace each tensor that `module.to` would move, torchmetrics' states included, with `change` of it."""
    module._apply(change)


def hugging_face_block_names(module: nn.Module) -> list[str]:
    """Return the class names of a transformers model's blocks. Any other module has none."""
    return list(getattr(module, "_no_split_modules", None) or ())


def was_built_by_transformers(module: nn.Module) -> bool:
    """Return whether transformers has initialised this layer, which it has not if the layer was added to a model."""
    return bool(getattr(module, "_is_hf_initialized", False))


def share_members(module: nn.Module, owner: nn.Module) -> None:
    """Give `module` the submodules, parameters and buffers of `owner`, including those that `owner` gets later."""
    vars(module).update(_modules=owner._modules, _parameters=owner._parameters, _buffers=owner._buffers)
    module._non_persistent_buffers_set = owner._non_persistent_buffers_set


def map_tensors(change: Callable[[Tensor], Tensor], values: Any) -> Any:
    """Return a copy of nested lists and dicts, with `change` applied to each tensor."""
    return tree_map_only(Tensor, change, values)


def tensors_in(values: Any) -> list[Tensor]:
    """Return the tensors in nested lists and dicts."""
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


# Intercepting operations, and tensors without memory

ITEM_OPERATION, TO_OPERATION, RESHAPE_OPERATION = "_local_scalar_dense", "_to_copy", "_unsafe_view"
"""The names of the operations that a mode sees for `item`, for `to`, and for `reshape` after it has made a copy."""

PARAMETER_FLAG = "_is_param"
"""The attribute that makes an instance of a tensor subclass count as an `nn.Parameter`."""


class DispatchMode(TorchDispatchMode):
    """A context whose `__torch_dispatch__` is called for every operation on tensors in this thread."""


@contextmanager
def plain_dispatch() -> Iterator[None]:
    """Run operations as if there were no modes and no tensor subclasses."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def written_tensors(operation: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """Return the arguments that an operation such as `aten.add_.Tensor` declares that it changes."""
    written = []
    for index, argument in enumerate(operation._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            written.append(args[index] if index < len(args) else kwargs.get(argument.name))
    return tensors_in(written)


def bytes_without_memory(count: int, message: str) -> Tensor:
    """Return a CPU tensor of uint8 that has a size but no memory. Views of it work, and writing to it is an error.

    With a build of torch for CUDA, reading is an error too, and both have this `message`. Other builds crash on a read.
    """
    storage: Any = torch._C._construct_storage_from_data_pointer(0, torch.device("cpu"), count)
    tensor = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    if refuse_access := getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None):
        refuse_access(storage._cdata, message)
    else:
        torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def as_subclass(tensor: Tensor, cls: type[Any]) -> Any:
    """Return a detached alias of this class. Unlike `Tensor.as_subclass`, it is no view of `tensor` for autograd."""
    return Tensor._make_subclass(cls, tensor)


def turn_into(tensor: Tensor, other: Tensor) -> bool:
    """Give the object `tensor` the class, attributes and contents of `other`, which must not be used afterwards.

    Unlike `torch.utils.swap_tensors`, this keeps the tensor's hooks, and allows weak references, which RNNs have.

    Returns:
        False, with nothing changed, if a view or an autograd graph refers to the tensor.
    """
    if tensor._use_count() > 1:  # type: ignore[attr-defined]
        return False
    hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    torch._C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    tensor.__dict__, other.__dict__ = other.__dict__, tensor.__dict__
    for slot in getattr(tensor, "__slots__", ()):  # A `DTensor` keeps its local tensor in one.
        setattr(tensor, slot, getattr(other, slot))
    if hooks[0]:
        tensor._backward_hooks = hooks[0]
    if hooks[1]:
        tensor._post_accumulate_grad_hooks = hooks[1]
    return True


# Fake tensors and the fake process group. Importing them takes time, so each function does that itself.


def make_fake_mode() -> Any:
    """Return a context in which new tensors have a shape, a dtype and a device, but no memory and no values."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode()


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


MODULE_CALL_NAME = "_wrapped_call_impl"
"""The name of the function that runs when a module is called."""


def is_in_fake_mode() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def needs_values(error: Exception) -> bool:
    """Return whether an operation on fake tensors failed because its result, or the shape of that, needs values."""
    module = torch._subclasses.fake_tensor
    return isinstance(error, module.DataDependentOutputException | module.DynamicOutputShapeException)


def init_fake_process_group(size: int) -> None:
    """Make this process rank 0 of a default group whose collectives return at once."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)


# DataLoader


def index_sampler(loader: DataLoader[Any]) -> Any:
    """Return what the loader draws its indices from: its batch sampler or, without batching, its sampler."""
    return loader._index_sampler


def collates_tuples_as_usual() -> bool:
    """Whether `default_collate` still treats tuples and tensors as it ships. Users can register their own functions."""
    return default_collate_fn_map.get(Tensor) is collate_tensor_fn and not issubclass(tuple, (*default_collate_fn_map,))


def persistent_iterator(loader: DataLoader[Any]) -> Any:
    """Return the iterator that owns the loader's persistent workers, or None if they have not been started."""
    return loader._iterator


def forget_persistent_iterator(loader: DataLoader[Any]) -> None:
    """Make a copy of a loader start its own workers, and leave those of the original alone."""
    loader._iterator = None


def shut_down_workers(iterator: Any) -> list[Any]:
    """Ask the workers of a loader's iterator to exit, and return their processes. Other iterators have none."""
    if not hasattr(iterator, "_shutdown_workers"):
        return []
    iterator._shutdown_workers()
    return iterator._workers


# torchmetrics. Its classes are not named here, because importing it is slow.


def has_metric_state(metric: Any) -> bool:
    """Return True for a `Metric`, and False for a `MetricCollection`, which only contains metrics."""
    return "_defaults" in vars(metric)


def metric_reductions(metric: Any) -> dict[str, Callable[[Any], Tensor] | None]:
    """Return the function that combines each of the metric's states over ranks: its `dist_reduce_fx`."""
    return metric._reductions


def set_metric_update_count(metric: Any, count: int) -> None:
    """After the metric's states were replaced: set its `update_count`, and drop its cached result."""
    metric._update_count, metric._computed = count, None


@contextmanager
def metric_sync_disabled(metric: Any) -> Iterator[None]:
    """Make `compute()` use this rank's state alone, without a collective."""
    before, metric._to_sync = metric._to_sync, False
    try:
        yield
    finally:
        metric._to_sync = before


def metric_batch_value(metric: Any) -> Any:
    """Return the result of the metric's last `forward`, or None if it was only updated."""
    return getattr(metric, "_forward_cache", None)


@contextmanager
def announcing_metric_syncs(announce: Callable[[], Any]) -> Iterator[None]:
    """In the `with` block, a metric calls `announce` before it syncs with all ranks, as its `compute()` does."""
    library: Any = sys.modules["torchmetrics.metric"]
    own_gather = library.gather_all_tensors

    def gather(tensor: Tensor, group: Any = None) -> Any:
        if group is None:
            announce()
        return own_gather(tensor, group)

    library.gather_all_tensors = gather
    try:
        yield
    finally:
        library.gather_all_tensors = own_gather


# transformers


def float32_modules_of(net: Any) -> list[str]:
    """Return patterns for the names of the weights that transformers loads in float32 even for bf16."""
    return list(getattr(net, "_keep_in_fp32_modules_strict", None) or ())


def has_own_loss_function(net: Any) -> bool:
    """Return whether the user has assigned to a transformers model's `loss_function`."""
    return hasattr(net, "_loss_function")


def attention_of(config: Any) -> str | None:
    """Return the name of the attention that the layers with this configuration use, such as "sdpa"."""
    return config._attn_implementation


def set_attention(config: Any, name: str | None) -> None:
    """Unlike a model's `set_attn_implementation`, this checks nothing, and is quick enough for each step."""
    config._attn_implementation_internal = name


# The profiler


def allocations_in(profile: Any) -> list[int]:
    """Return the bytes that a finished autograd profile saw allocated, in order. Those that were freed are negative."""
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


# Lightning


def config_parent(config: Any) -> Any:
    """Return the OmegaConf config that this one is a part of, or None. pickle writes it too."""
    return config._get_parent()


def logged_hparams(module: Any) -> Any:
    """Return its `hparams`, or None after `save_hyperparameters(logger=False)`, which may be keeping a secret."""
    return module.hparams if getattr(module, "_log_hyperparams", False) else None


# Optimizers


def can_skip_on_device(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether `step_unless` works. A subclass may do more in its step than the fused kernel does."""
    is_fused = all(group.get("fused") for group in optimizer.param_groups)
    is_torchs = type(optimizer).__module__.startswith("torch.optim.")
    return is_fused and is_torchs and getattr(optimizer, "_step_supports_amp_scaling", False)


def step_unless(optimizer: Any, skips: Tensor, *arguments: Any) -> None:
    """Step a fused optimizer, whose kernel changes nothing if `skips` is true. `GradScaler` tells it in this way."""
    optimizer.found_inf = skips.float()
    try:
        optimizer.step(*arguments)
    finally:
        del optimizer.found_inf
