"""A GPU written in Python, for the CPU build of PyTorch. `install` makes it the process's accelerator for good.

Its tensors are real tensors on the device "simgpu", and the CPU's kernels compute their values. Like CUDA, it

- refuses an operation on tensors of different devices;
- finishes a non-blocking copy only when something waits for its stream, so that code which does not wait sees garbage;
- lets the host run ahead of work that `keep_busy` has queued;
- has graphs. A capture changes no tensor, and fails if the host waits. A replay runs the same kernels on the same
  memory with the same scalars, and draws from the generator as it is then. It spoils the results of the other graphs in
  its pool. Deleting a graph frees the workspace of matrix products, which other graphs must not rely on.

`set_sync_debug_mode` makes it an error for the host to wait for it.
"""

import contextlib
import sys
import time
import traceback
import types
import warnings
import weakref

import torch
import torch.utils._device
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from dtrainer import devices

NAME, BACKEND = "simgpu", "simccl"
aten = torch.ops.aten
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_libraries = []  # A library's kernels stay registered only as long as it lives.


def install():
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    _setup_privateuseone_for_python_backend(NAME, backend_module=sys.modules[__name__])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About replacing kernels.
        _register_kernels()
        _register_autocast()
        _register_collectives()
    _simulate_pinned_memory()
    _support_deepcopy()
    # `Module.to` would make new parameters, since it does not know that this device's tensors are ordinary ones.
    torch.__future__.set_swap_module_params_on_conversion(True)
    setattr(torch._C, f"_{NAME}_endAllocateToPool", _end_allocating_to_pool)
    setattr(torch._C, f"_{NAME}_releasePool", lambda device, pool: None)
    devices.GPU_TYPE, devices.GPU_BACKEND = NAME, BACKEND


# What torch.cuda has, as far as PyTorch and the trainer use it

default_generators = [torch.Generator()]


def is_available():
    return True


is_initialized = is_available


def is_bf16_supported(including_emulation=True):
    return True


def _is_in_bad_fork():
    return False


def device_count():
    return 1


def current_device():
    return 0


def set_device(device):
    assert device == _device()


def get_device_name(device):
    return "Simulated GPU"


def get_device_properties(device):
    return types.SimpleNamespace(total_memory=80 * 2**30)


def max_memory_allocated(device):
    return 0


def empty_cache():
    pass


def reset_peak_memory_stats(device):
    pass


def get_amp_supported_dtype():
    return [torch.bfloat16, torch.float16]


def manual_seed_all(seed):
    default_generators[0].manual_seed(seed)


def get_rng_state(device):
    state = default_generators[0].get_state()
    if _capture:  # Activation checkpointing rewinds the generator, and a graph repeats that.
        _capture.record(lambda: state.copy_(default_generators[0].get_state()) is None, [])
    return state


def set_rng_state(state, device):
    _launch(lambda: default_generators[0].set_state(state) is None, [])


class Stream:
    def __init__(self, device=None):
        self.busy_until_s, self.copies = 0.0, []

    def record_event(self, event=None):
        event = event or Event()
        event.time_s, event.copies = max(time.perf_counter(), self.busy_until_s), list(self.copies)
        return event

    def wait_event(self, event):
        _finish(copy for copy in event.copies if not copy.is_for_host)
        self.busy_until_s = max(self.busy_until_s, event.time_s)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self):
        self.record_event().synchronize()
        self.copies.clear()


class Event:
    def __init__(self, enable_timing=False):
        self.time_s, self.copies = None, []

    def query(self):
        return time.perf_counter() >= self.time_s

    def synchronize(self):
        _before_wait()
        time.sleep(max(0.0, self.time_s - time.perf_counter()))
        _finish(self.copies)

    def elapsed_time(self, end):
        assert self.query() and end.query(), "Both events must be complete."
        return 1000 * (end.time_s - self.time_s)


_streams, _sync_debug_mode = [Stream()], "default"


def current_stream(device=None):
    return _streams[-1]


@contextlib.contextmanager
def stream(stream):
    _streams.append(stream)
    try:
        yield
    finally:
        _streams.pop()


def synchronize(device=None):
    current_stream().synchronize()


def set_sync_debug_mode(mode):
    global _sync_debug_mode
    if mode == "warn":  # CUDA says this only once in a process.
        warnings.warn("This mode is a prototype, and misses some synchronizing operations.", stacklevel=2)
    _sync_debug_mode = mode


def get_sync_debug_mode():
    return _sync_debug_mode


def _before_wait():
    if _capture:
        _capture.has_failed = True
        raise RuntimeError("The host cannot wait for the simulated GPU during a capture.")
    if _sync_debug_mode == "error":
        raise RuntimeError("The host waited for the simulated GPU.")
    if _sync_debug_mode == "warn":
        frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_filename != __file__)
        frame = next(frames)
        warnings.warn_explicit(
            "called a synchronizing CUDA operation", UserWarning, frame.f_code.co_filename, frame.f_lineno
        )


def keep_busy(seconds):
    """Queue work of this length, and return at once."""
    current_stream().busy_until_s = current_stream().record_event().time_s + seconds


# Graphs

_capture = None
_generator_is_broken = False
"""As in CUDA, a capture that fails leaves the generator unusable until one succeeds."""
_workspace = None
"""As in cuBLAS, the first matrix product allocates this: in the pool if it is captured, and otherwise outside."""
unfinished_pools = []
"""As in torch 2.11, a capture that fails leaves the allocator waiting for its end. It then frees no cached memory."""
replays = 0


class _Pool(weakref.WeakSet):
    __eq__ = object.__eq__


graph_pool_handle = _Pool


def _end_allocating_to_pool(device, pool):
    if pool not in unfinished_pools:
        raise RuntimeError("The allocator is not recording to this pool.")
    unfinished_pools.remove(pool)


def _use_workspace():
    global _workspace
    _workspace = _workspace or types.SimpleNamespace(is_in_pool=bool(_capture), is_freed=False)
    if _capture:
        _capture.workspace = _workspace


def is_current_stream_capturing():
    return _capture is not None


def _bytes_of(host):
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(host.untyped_storage())


class CUDAGraph:
    def __init__(self):
        self.has_failed, self.pool, self._kernels = False, (), []
        self._earlier, self._own = {}, {}
        """By address: the memory that was there before the capture, with a copy, and that which it allocated."""
        self.workspace = None

    def __del__(self):
        global _workspace
        if _capture:
            _capture.has_failed = True
        if _workspace:
            _workspace.is_freed = not _workspace.is_in_pool
            _workspace = None

    def record(self, run, hosts):
        """`run` gives the results for the CPU's views `hosts`. It runs now too, since later kernels need the shapes."""
        for host in hosts:
            address = host.untyped_storage().data_ptr()
            if address not in self._own and address not in self._earlier:
                self._earlier[address] = _bytes_of(host), _bytes_of(host).clone()
        results = run()
        given = {host.untyped_storage().data_ptr() for host in hosts}
        new = [
            (index, each)
            for index, each in enumerate(tree_leaves(results))
            if isinstance(each, Tensor) and each.untyped_storage().data_ptr() not in given
        ]
        self._own.update({each.untyped_storage().data_ptr(): _bytes_of(each) for _, each in new})
        self._kernels.append((run, new))
        return results

    @torch.inference_mode()
    def end_capture(self):
        for memory, values in self._earlier.values():
            memory.copy_(values)
        self._earlier = {}
        self.spoil()

    @torch.inference_mode()
    def spoil(self):
        for memory in self._own.values():
            memory.fill_(77)

    def replay(self):
        global replays
        replays += 1
        assert not (self.workspace and self.workspace.is_freed), "The graph writes to memory that has been freed."
        _finish_own_copies()
        for other in self.pool:
            other.spoil()
        with torch.inference_mode(), torch.autocast(NAME, enabled=False):
            for run, new in self._kernels:
                results = tree_leaves(run())
                for index, target in new:
                    target.copy_(results[index])


@contextlib.contextmanager
def graph(cuda_graph, pool, capture_stream, capture_error_mode):
    global _capture, _generator_is_broken
    assert capture_stream is not _streams[0], "The default stream cannot be captured."
    assert pool not in unfinished_pools
    _finish_own_copies()
    pool.add(cuda_graph)
    cuda_graph.pool, state = pool, default_generators[0].get_state()
    _capture, _generator_is_broken = cuda_graph, False
    try:
        with stream(capture_stream):
            yield
    finally:
        _capture, _generator_is_broken = None, cuda_graph.has_failed
        default_generators[0].set_state(state)
        cuda_graph.end_capture()
        if cuda_graph.has_failed:
            unfinished_pools.append(pool)
            raise RuntimeError("The capture has failed.")


def _launch(run, hosts):
    _finish_own_copies()
    return _capture.record(run, hosts) if _capture else run()


def _finish_own_copies():
    """A stream does its work in order."""
    if copies := current_stream().copies:
        _finish(copy for copy in copies if not copy.is_for_host)


# Tensors


def _device():
    return torch.device(NAME, 0)


def _is_ours(value):
    return isinstance(value, Tensor) and value.device.type == NAME


def _storage_for(memory):
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), _device(), memory.nbytes())
    storage.host_memory = memory
    return storage


def _to_device(host, tensor=None):
    """Return a tensor on the device that shares the CPU tensor's memory."""
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if tensor is None else tensor
    arguments = _storage_for(host.untyped_storage()), host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEYS, tensor, *arguments)
    return tensor


def _to_host(value):
    if isinstance(value, torch.device) and value.type == NAME:
        return torch.device("cpu")
    if not _is_ours(value):
        return value
    host = torch.empty(0, dtype=value.dtype, device="cpu")
    return host.set_(value.untyped_storage().host_memory, value.storage_offset(), value.shape, value.stride())


def _support_deepcopy():
    """The device has no allocator, so PyTorch cannot make its storages. For the same reason, unpickling fails."""
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda storage: (
        _storage_for(clone(storage.host_memory)) if storage.device.type == NAME else clone(storage)
    )


# Kernels

_VIEWS = ["as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "is_set_to"]
_NOT_COMPUTED = ["_pin_memory", "is_pinned", "copy_", "_to_copy"]
_TAKE_CPU_INDICES = ("aten::index", "aten::index_put", "aten::_index_put_impl_")


def _register_kernels():
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    for name in [
        *(each for each in names if each.startswith("aten::")),
        "aten::convolution",
        "aten::convolution_backward",
    ]:
        base, _, overload = name.removeprefix("aten::").partition(".")
        operator = getattr(getattr(aten, base), overload or "default")
        if base in _VIEWS:
            library.impl(operator, _view_kernel(operator), "PrivateUse1")
        elif base not in _NOT_COMPUTED:
            library.impl(operator, _kernel(operator), "PrivateUse1")
    library.impl(aten._thnn_fused_lstm_cell.default, _lstm_cell, "AutogradPrivateUse1")
    library.impl(aten.copy_.default, _copy, "PrivateUse1")
    library.impl(aten._to_copy.default, _to_copy, "PrivateUse1")


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    """An LSTM takes every device but the CPU to have this kernel."""
    gates = input_gates + hidden_gates + (0 if input_bias is None else input_bias + hidden_bias)
    enter, forget, new, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


def _view_kernel(operator):
    return lambda *arguments: operator.redispatch(_CPU_KEYS, *arguments)


def _kernel(operator):
    name, tags = operator._schema.name, operator.tags
    has_data_dependent_result = torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags

    def kernel(*arguments, **options):
        tensors = [each for each in tree_leaves((arguments, options)) if isinstance(each, Tensor)]
        if name not in _TAKE_CPU_INDICES and any(each.is_cpu and each.ndim for each in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {NAME} and cpu.")
        if _waits_for_indices(*arguments) if name in _TAKE_CPU_INDICES else has_data_dependent_result:
            synchronize()
        if name in ("aten::mm", "aten::addmm"):
            _use_workspace()
        hosts = {id(each): _to_host(each) for each in tensors}
        host_arguments, host_options = tree_map(lambda each: hosts.get(id(each), _to_host(each)), (arguments, options))
        if _capture:  # A graph keeps the values that the CPU's scalars have now.
            of_cpu = {id(each) for each in tensors if each.is_cpu}
            host_arguments, host_options = tree_map(
                lambda each: each.clone() if id(each) in of_cpu else each, (host_arguments, host_options)
            )

        def run():
            with _own_generator() if torch.Tag.nondeterministic_seeded in tags else contextlib.nullcontext():
                # This overload gets a Python number in the place of a tensor, and does not take it back.
                return (torch.remainder if operator is aten.remainder.Tensor else operator)(
                    *host_arguments, **host_options
                )

        result = _launch(run, [hosts[id(each)] for each in tensors if not each.is_cpu])
        given = {id(hosts[id(each)]): each for each in tensors}

        def to_result(host):
            if not isinstance(host, Tensor):
                return host
            # An argument that is returned may have been resized.
            return _to_device(host, given.get(id(host))) if _was_moved(host, given.get(id(host))) else given[id(host)]

        return tree_map(to_result, result)

    return kernel


def _waits_for_indices(tensor, indices, *rest):
    """CUDA counts a mask's elements on the host, and copies the CPU's indices with a blocking copy."""
    return any(each is not None and (each.is_cpu or each.dtype == torch.bool) for each in indices)


def _was_moved(host, tensor):
    return tensor is None or (host.data_ptr(), host.shape) != (tensor.data_ptr(), tensor.shape)


@contextlib.contextmanager
def _own_generator():
    if _generator_is_broken:
        raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
    cpu, own = torch.default_generator, default_generators[0]
    before = cpu.get_state()
    cpu.set_state(own.get_state())
    try:
        yield
    finally:
        own.set_state(cpu.get_state())
        cpu.set_state(before)


def _register_autocast():
    """Of CUDA's rules, it has those for matrix products, attention and two losses."""
    everything, library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([everything, library])
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for operator, dtype in (
        (aten.linear, None),
        (aten.matmul, None),
        (aten.scaled_dot_product_attention, None),
        (aten.mse_loss, torch.float32),
        (aten.cross_entropy_loss, torch.float32),
    ):
        library.impl(operator.default, _casting_kernel(operator.default, dtype), "AutocastPrivateUse1")


def _casting_kernel(operator, dtype):
    def cast(value):
        is_cast = _is_ours(value) and value.is_floating_point() and value.dtype != torch.float64
        return value.to(dtype or torch.get_autocast_dtype(NAME)) if is_cast else value

    def kernel(*arguments, **options):
        with torch.autocast(NAME, enabled=False):
            return operator(*map(cast, arguments), **options)

    return kernel


# Copies


class _LateCopy:
    def __init__(self, target, source):
        self.is_for_host, self._target, self._values = target.is_cpu, _to_host(target), _to_host(source).clone()
        self._target.fill_(torch.nan if target.is_floating_point() else 77)

    def finish(self):
        if self._values is not None:
            self._target.detach().copy_(self._values)
            self._target = self._values = None


def _finish(copies):
    for copy in copies:
        copy.finish()


def _copy(target, source, non_blocking=False):
    if target.data_ptr() == source.data_ptr():  # DDP copies a collective's result, which is the CPU's view of it.
        return target
    host = target if target.is_cpu else source if source.is_cpu else None
    is_async = host is not None and non_blocking and host.is_pinned()
    if host is not None and not is_async:
        synchronize()
    if is_async and (target.is_cpu or current_stream() is not _streams[0]):
        current_stream().copies.append(_LateCopy(target, source))
    else:
        hosts = _to_host(target), _to_host(source)
        _launch(lambda: hosts[0].copy_(hosts[1]), hosts)
    return target


def _to_copy(source, dtype=None, layout=None, device=None, pin_memory=None, non_blocking=False, memory_format=None):
    target = torch.empty_like(_to_host(source), dtype=dtype, memory_format=memory_format or torch.preserve_format)
    if (device or source.device).type == NAME:
        target = _to_device(target)
    elif non_blocking:
        _pin(target)
    return _copy(target, source, non_blocking)


def _pin(tensor):
    tensor.untyped_storage().simulated_pin = True
    return tensor


def _simulate_pinned_memory():
    def pinning(make):
        return lambda *arguments, pin_memory=False, **options: (_pin if pin_memory else lambda same: same)(
            make(*arguments, **options)
        )

    torch.utils._device._device_constructors()  # It must remember the real ones, for `with torch.device(...)`.
    torch.empty, torch.empty_like = pinning(torch.empty), pinning(torch.empty_like)
    Tensor.pin_memory = lambda tensor: _pin(tensor.clone())
    Tensor.is_pinned = lambda tensor: hasattr(tensor.untyped_storage(), "simulated_pin")


# Collectives


def _register_collectives():
    """They run over gloo and are complete when they return. As with NCCL, they do not count as waits of the host."""
    torch.distributed.Backend.register_backend(BACKEND, torch.distributed.ProcessGroupGloo, devices=[NAME])
    _libraries.append(library := torch.library.Library("c10d", "IMPL"))
    for name in ("allreduce_", "broadcast_", "allgather_"):
        library.impl(name, _collective_kernel(getattr(torch.ops.c10d, name).default), "PrivateUse1")
    library.impl("_allgather_base_", _collective_kernel(torch.ops.c10d._allgather_base_.default), "PrivateUse1")
    library.impl("alltoall_base_", _all_to_all, "PrivateUse1")


def _all_to_all(*arguments):
    work = torch.ops.c10d.alltoall_base_.default(*tree_map(_to_host, arguments))
    torch.distributed.Work.unbox(work).wait()
    return work


def _collective_kernel(operator):
    def kernel(tensors, *arguments):
        _, work = operator(*tree_map(_to_host, (tensors, *arguments)))
        torch.distributed.Work.unbox(work).wait()
        return tensors, work

    return kernel
