"""Each private name of torch or torchmetrics still does what `_compat.py` needs. After an upgrade, look here first."""

import collections
import contextlib
import copy
import inspect
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, default_collate

import dtrainer as dt
from dtrainer import _compat


def join():
    return dt.Trainer("unused", device="cpu").world.rank


def test_every_member_of_compat_is_tested_here():
    members = [name for name, value in vars(_compat).items() if name.isupper() or inspect.getmodule(value) is _compat]
    members = [name for name in members if not name.startswith("_")]
    source = Path(__file__).read_text("utf-8")
    assert len(members) > 20 and [name for name in members if f"_compat.{name}" not in source] == []


def test_gradient_settings_and_hooks():
    for register in ("register_hook", "register_post_accumulate_grad_hook"):
        weight = nn.Parameter(torch.ones(2))
        assert _compat.gradient_settings(weight) == (True, None, None) and not _compat.has_gradient_hooks(weight)
        getattr(weight, register)(print)
        assert _compat.has_gradient_hooks(weight)


def test_is_in_backward():
    seen, tensor = [], torch.ones((), requires_grad=True)
    tensor.register_hook(lambda gradient: seen.append(_compat.is_in_backward()))
    tensor.backward()
    assert seen == [True] and not _compat.is_in_backward()


def test_global_module_hooks():
    with nn.modules.module.register_module_forward_hook(print):
        assert any(print in hooks.values() for hooks in _compat.global_module_hooks())


def test_end_allocating_to_pool():
    """Without CUDA, torch has only placeholders of the two functions."""
    source = inspect.getsource(_compat.end_allocating_to_pool)
    assert all(name in source and hasattr(torch._C, f"_cuda_{name}") for name in ("endAllocateToPool", "releasePool"))


def test_count_tensors_sharing():
    before = _compat.count_tensors_sharing(tensor := torch.ones(2))
    view = tensor.detach()
    assert _compat.count_tensors_sharing(view) == before + 1


def test_default_store(two_ranks):
    def exchange():
        rank, store = join(), _compat.default_store()
        store.set(f"compat/{rank}", str(rank))
        return store.get(f"compat/{1 - rank}")

    assert two_ranks.run(exchange) == [b"1", b"0"]


def test_set_timeout(two_ranks):
    def arrive_late():
        rank, group = join(), dist.new_group(backend="gloo", timeout=timedelta(seconds=60))
        _compat.set_timeout(group, timedelta(seconds=0.1))
        if rank == 0:
            with pytest.raises(RuntimeError, match=r"Timed out waiting 100ms"):
                dist.all_reduce(torch.zeros(1), group=group)
        dist.barrier()
        time.sleep(0.1)
        dist.destroy_process_group(group)

    two_ranks.run(arrive_late)


def test_set_timeout_prefers_the_public_function_of_newer_releases(monkeypatch):
    calls = []
    monkeypatch.setattr(dist, "set_timeout", lambda *arguments: calls.append(arguments), raising=False)
    _compat.set_timeout(None, timedelta(days=1))
    assert calls == [(timedelta(days=1), None)]


def test_set_default_group(two_ranks):
    def reduce_in_new_group():
        join()
        first, second = dist.group.WORLD, dist.new_group(backend="gloo")
        before = _compat.collectives_started(second)
        _compat.set_default_group(second)
        dist.all_reduce(torch.ones(1))
        _compat.set_default_group(first)
        started = _compat.collectives_started(second) - before
        dist.destroy_process_group(second)
        return started

    assert two_ranks.run(reduce_in_new_group) == [1, 1]


def test_nccl_error_key():
    headers = (Path(torch.__file__).parent / "include/torch/csrc/distributed/c10d").glob("*NCCL*.hpp")
    assert any(f'kStoreDumpKey = "{_compat.NCCL_ERROR_KEY}"' in header.read_text("utf-8") for header in headers)


def test_collectives_started_and_broadcast_coalesced(two_ranks):
    def broadcast():
        tensors = [torch.full((3,), float(join() + 1)) for _ in range(2)]
        before = _compat.collectives_started(dist.group.WORLD)
        _compat.broadcast_coalesced(tensors, 2**20)
        return torch.cat(tensors).tolist(), _compat.collectives_started(dist.group.WORLD) - before

    assert two_ranks.run(broadcast) == [([1.0] * 6, 1)] * 2


def test_collectives_started_counts_the_cpus_in_a_group_for_gpus():
    store, kinds = dist.HashStore(), dist.ProcessGroup.BackendType
    group = dist.ProcessGroup(store, 0, 1)
    group._set_default_backend(kinds.NCCL)
    for device, kind in (("cpu", kinds.GLOO), ("cuda", kinds.NCCL)):
        group._register_backend(torch.device(device), kind, dist.ProcessGroupGloo(store, 0, 1))
    before = _compat.collectives_started(group)
    group.allreduce([torch.ones(1)]).wait()
    assert _compat.collectives_started(group) == before + 1


def test_ddp_reduced_all_gradients(two_ranks):
    def backward(has_unused):
        join()
        model = nn.Linear(1, 1)
        model.unused = nn.Parameter(torch.zeros(1), requires_grad=has_unused)
        ddp = DistributedDataParallel(model)
        ddp(torch.ones(1)).backward()
        return _compat.ddp_reduced_all_gradients(ddp)

    assert two_ranks.run(lambda: (backward(False), backward(True))) == [(True, False)] * 2


def test_unwrap_compiled():
    module, graphs = nn.Linear(1, 1), []
    assert _compat.unwrap_compiled(module) == (module, None, False)
    compiled = torch.compile(module, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    original, compiler, uses_cuda_graphs = _compat.unwrap_compiled(compiled)
    assert original is module and not uses_cuda_graphs
    assert compiler(lambda x: x + 1)(torch.ones(())) == 2 and len(graphs) == 1
    assert _compat.unwrap_compiled(torch.compile(module, mode="reduce-overhead"))[2]


@pytest.mark.parametrize("unit", [1.0, 1j])
def test_start_all_gather(two_ranks, unit):
    def gather():
        part = torch.tensor([join() * unit])
        _compat.start_all_gather(output := part.new_empty(2), part).wait()
        return output.tolist()

    assert two_ranks.run(gather) == [[0, unit]] * 2


def test_remove_ddp_hooks(two_ranks):
    def backward():
        rank, model = join(), nn.Linear(1, 1, bias=False)
        loss = (ddp := DistributedDataParallel(model))(torch.tensor([float(rank)]))
        _compat.remove_ddp_hooks(ddp)
        loss.backward()
        return model.weight.grad.item()

    assert two_ranks.run(backward) == [0.0, 1.0]


def test_call_after_backward():
    first, seen = torch.ones((), requires_grad=True), []
    middle = first * 2
    middle.register_hook(lambda _: _compat.call_after_backward(lambda: seen.append(first.grad.item())))
    (middle * 3).backward()
    assert seen == [6.0]


def test_ddp_hook_ran_twice(two_ranks):
    def backward():
        join()
        model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
        model.forward = lambda x: checkpoint(model[1], model[0](x), use_reentrant=True)
        ddp = DistributedDataParallel(model, find_unused_parameters=True)
        with pytest.raises(RuntimeError, match=_compat.DDP_HOOK_RAN_TWICE):
            ddp(torch.ones(1)).backward()

    two_ranks.run(backward)


def test_counting_gradients():
    used, hooked, unused = parameters = [torch.ones((), requires_grad=True) for _ in range(3)]
    hooked.register_hook(lambda gradient: 2 * gradient)
    with _compat.counting_gradients(parameters) as counts:
        (used * used * hooked).backward()
        used.backward()
        torch.autograd.grad(used * unused, [used, unused])
    (used * hooked).backward()
    assert [counts[each] for each in parameters] == [2, 1, 0]
    assert hooked.grad == 4 and used._backward_hooks is None is unused._backward_hooks


def test_sparse_entries():
    assert [_compat.sparse_entries(torch.eye(3).mul(value).to_sparse()) for value in (0, 1)] == [0, 3]


def test_may_change_entries_on_load():
    hooked = nn.Linear(1, 1)
    hooked.register_load_state_dict_pre_hook(print)
    with_extra_state = type("Extra", (nn.Module,), {"set_extra_state": print})()
    modules = nn.Linear(1, 1), nn.BatchNorm1d(1), hooked, with_extra_state
    assert [_compat.may_change_entries_on_load(module) for module in modules] == [False, True, True, True]


def test_persistent_buffers():
    model = nn.Sequential(nn.BatchNorm1d(1, affine=False))
    model.register_buffer("own", torch.ones(1))
    model.register_buffer("unset", None)
    model[0].register_buffer("cache", torch.ones(1), persistent=False)
    assert list(dict(_compat.persistent_buffers(model))) == list(model.state_dict())


def test_compiler_frames_and_uncompiled_name():
    frames = set()

    def backend(graph, inputs):
        frames.update((Path(frame.filename), frame.function) for frame in inspect.stack(0))
        return graph

    model = nn.Sequential(torch.compile(nn.Sequential(nn.Linear(1, 1, bias=False)), backend=backend))
    model(torch.ones(1))
    expected = [(Path(torch.__file__).parents[1] / file, name) for file, name in _compat.COMPILER_FRAMES]
    assert expected[0] in frames and all(f"\ndef {name}(" in file.read_text() for file, name in expected)
    (name,) = model.state_dict()
    assert name != _compat.uncompiled_name(name) == "0.0.weight"


def test_scheduler_rate_keys():
    state = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)], lr=0.125), 1).state_dict()
    with_rate = [key for key, value in state.items() if value == [0.125]]
    assert with_rate and all(key.endswith(_compat.SCHEDULER_RATE_KEYS) for key in with_rate)


def test_module_versions():
    norm = nn.BatchNorm1d(1)
    assert _compat.module_versions(norm.state_dict()) == {"": {"version": 2}}
    # Only version 1 may lack the counter.
    weights = {name: value for name, value in norm.state_dict().items() if name != "num_batches_tracked"}
    norm.load_state_dict(_compat.with_module_versions(weights, {"": {"version": 1}}))
    with pytest.raises(RuntimeError, match="num_batches_tracked"):
        norm.load_state_dict(_compat.with_module_versions(weights, {"": {"version": 2}}))


def test_has_own_loading_code():
    class Renames(nn.Linear):
        def load_state_dict(self, state):
            return super().load_state_dict({name.removeprefix("old_"): value for name, value in state.items()})

    hooked = nn.Linear(1, 1)
    assert not _compat.has_own_loading_code(hooked)
    hooked.register_load_state_dict_pre_hook(lambda *arguments: None)
    assert all(map(_compat.has_own_loading_code, [hooked, nn.BatchNorm1d(1), Renames(1, 1)]))


def test_dense_tensor_builders():
    tensors = [torch.ones(4, 3, dtype=dtype)[1:] for dtype in (torch.float32, torch.uint16)]
    builders, arguments = zip(*(tensor.__reduce_ex__(2) for tensor in tensors), strict=True)
    assert tuple(f"{builder.__module__}.{builder.__name__}" for builder in builders) == _compat.DENSE_TENSOR_BUILDERS
    assert [each[1:5] for each in arguments] == [(3, (3, 3), (3, 1), False)] * 2


def test_share_members():
    module, owner = nn.Module(), nn.Module()
    _compat.share_members(module, owner)
    owner.layer, owner.weight = nn.Linear(1, 1), nn.Parameter(torch.ones(1))
    owner.register_buffer("count", torch.ones(1))
    owner.register_buffer("cache", torch.ones(1), persistent=False)
    assert sorted(module.state_dict()) == ["count", "layer.bias", "layer.weight", "weight"]


def test_apply_to_tensors():
    metric = torchmetrics.SumMetric()
    _compat.apply_to_tensors(metric, torch.Tensor.double)
    assert metric.sum_value.dtype == torch.float64


@pytest.mark.slow
def test_hugging_face_block_names():
    import transformers

    model = transformers.GPT2Model(transformers.GPT2Config(vocab_size=2, n_embd=2, n_layer=1, n_head=1))
    assert (_compat.hugging_face_block_names(model), _compat.hugging_face_block_names(model.h)) == (["GPT2Block"], [])


def test_is_view_tensor_version_and_parameter_cast_to():
    parameter = nn.Parameter(torch.ones(2, 3))
    cast = parameter.to(torch.bfloat16)
    assert _compat.is_view(cast.T) and not _compat.is_view(cast)
    assert _compat.parameter_cast_to(cast) is _compat.parameter_cast_to(cast.T) is parameter
    assert _compat.parameter_cast_to((2 * parameter).to(torch.bfloat16)) is None
    before = _compat.tensor_version(cast)
    cast.T.mul_(2)
    assert _compat.tensor_version(cast) > before and _compat.parameter_cast_to(cast) is None


def test_tensor_and_storage_id():
    tensor = torch.ones(2)
    before = _compat.tensor_and_storage_id(tensor)
    view = tensor[1:]
    assert _compat.tensor_and_storage_id(view)[1] == before[1]
    tensor.data = view.clone()
    assert [old == new for old, new in zip(before, _compat.tensor_and_storage_id(tensor), strict=True)] == [True, False]


def test_has_storage_and_storage_id():
    tensor = torch.ones(2)
    assert _compat.has_storage(tensor) and not _compat.has_storage(tensor.to_sparse())
    assert _compat.storage_id(tensor) == _compat.storage_id(tensor.data[1:]) != _compat.storage_id(tensor + 1)


@pytest.mark.slow
def test_was_built_by_transformers(tmp_path):
    import transformers

    config = transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1)
    transformers.GPT2Model(config).save_pretrained(tmp_path)
    model = transformers.AutoModel.from_pretrained(tmp_path)
    assert all(map(_compat.was_built_by_transformers, (model.drop, model.wte, model.h[0].mlp)))
    assert not _compat.was_built_by_transformers(nn.Linear(1, 1))


def test_sharing_hooks():
    source, target, accumulated = torch.ones((), requires_grad=True), torch.ones((), requires_grad=True), []
    handle = source.register_hook(lambda gradient: 3 * gradient)
    source.register_post_accumulate_grad_hook(lambda tensor: accumulated.append(float(tensor.grad)))
    _compat.share_gradient_hooks(source, target)
    _compat.share_accumulation_hooks(source, target)
    (target * 1).backward()
    handle.remove()
    (target * 1).backward()
    assert accumulated == [3, 4]


def test_what_is_used_of_fsdp(two_ranks):
    def check():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        join()
        layer, seen = fully_shard(nn.Linear(3, 4, bias=False), mesh=init_device_mesh("cpu", (2,))), []
        sharded = layer.weight
        assert _compat.class_before_fsdp(layer) is nn.Linear
        assert _compat.local_tensor(sharded).data_ptr() == sharded.to_local().data_ptr()
        with pytest.raises(RuntimeError, match=_compat.MIXED_TENSOR_AND_DTENSOR):
            sharded + torch.ones(4, 3)

        with pytest.raises(RuntimeError):
            layer(torch.ones(5))
        _compat.reset_fsdp_pass(layer, keeps_gradients=False)
        layer.reshard()
        assert layer.weight is sharded

        def replace_gradient():
            seen.extend(_compat.fsdp_parameters(layer))
            seen[0][1].grad = torch.full((4, 3), 7.0)

        _compat.call_before_fsdp_reduces(layer, replace_gradient)
        layer(torch.ones(1, 3)).sum().backward()
        assert len(seen) == 1 and seen[0][0] is sharded and sharded.grad.to_local().eq(7).all()
        with pytest.raises(RuntimeError, match=_compat.FREED_STORAGE):
            seen[0][1].detach().as_strided((2,), (1,))

        with pytest.raises(RuntimeError, match=_compat.FSDP_INPUT_CHANGED):
            fully_shard(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(1, 1)), mesh=sharded.device_mesh)(
                torch.ones(1, requires_grad=True) * 2
            )

    two_ranks.run(check)


def test_map_tensors():
    assert _compat.map_tensors(torch.neg, {"a": [torch.tensor(1), 2]}) == {"a": [-1, 2]}


def test_tensors_in():
    assert _compat.tensors_in(([torch.tensor(1), 2], {"a": torch.tensor(3)})) == [1, 3]


def test_dispatch_mode_plain_dispatch_and_written_tensors():
    written, (first, second) = [], torch.ones(2).unbind()

    class Mode(_compat.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            written.append([id(tensor) for tensor in _compat.written_tensors(func, args, kwargs or {})])
            return func(*args, **(kwargs or {}))

    with Mode():
        first.add_(second), first.add(second), torch.neg(first, out=second)
        with _compat.plain_dispatch():
            first.zero_()
    assert written == [[id(first)], [], [id(second)]]


def test_bytes_without_memory():
    tensor = _compat.bytes_without_memory(2**50, "No memory.").view(torch.float32)
    assert tensor.shape == (2**48,)
    with pytest.raises(RuntimeError, match=r"No memory|Cannot access data pointer"):
        tensor[:4].zero_()


def test_as_subclass_and_parameter_flag():
    tensor = _compat.as_subclass(torch.ones(2), type("Sub", (torch.Tensor,), {}))
    assert type(tensor).__name__ == "Sub" and tensor._base is None and not isinstance(tensor, nn.Parameter)
    assert vars(nn.Parameter(tensor)) == {_compat.PARAMETER_FLAG: True}


def test_turn_into():
    tensor, seen = torch.zeros(2, requires_grad=True), []
    tensor.register_hook(lambda gradient: 2 * gradient)
    tensor.register_post_accumulate_grad_hook(lambda each: seen.append(each.grad.item()))
    view = tensor[0]
    assert not _compat.turn_into(tensor, nn.Parameter(torch.ones(())))
    del view
    assert _compat.turn_into(tensor, nn.Parameter(torch.tensor(3.0))) and type(tensor) is nn.Parameter
    tensor.square().backward()
    assert seen == [12]


def test_fake_tensors():
    with _compat.make_fake_mode():
        fake, was_in_mode = torch.empty(2**50), _compat.is_in_fake_mode()
    assert was_in_mode and not _compat.is_in_fake_mode()
    assert _compat.is_fake(fake) and not _compat.is_fake(torch.empty(1))
    for function, needs_values in ((fake.nonzero, True), (fake[0].item, True), (lambda: fake.view(3), False)):
        with pytest.raises((RuntimeError, ValueError)) as error:
            function()
        assert _compat.needs_values(error.value) == needs_values


def test_names_of_operations():
    scalar, transposed, names = torch.ones(()), torch.ones(2, 2).t(), []

    class Mode(_compat.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.append(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    with Mode():
        scalar.item(), scalar.to(torch.int64), transposed.reshape(4)
    assert names == [_compat.ITEM_OPERATION, _compat.TO_OPERATION, "clone", _compat.RESHAPE_OPERATION]


def test_init_fake_process_group(monkeypatch):
    monkeypatch.setattr("sys.excepthook", print)  # torch wraps it.
    _compat.init_fake_process_group(256)
    try:
        dist.all_reduce(torch.ones(1))
        assert (dist.get_rank(), dist.get_world_size()) == (0, 256)
    finally:
        dist.destroy_process_group()


def test_index_sampler():
    assert list(_compat.index_sampler(DataLoader(range(3), 2))) == [[0, 1], [2]]
    assert list(_compat.index_sampler(DataLoader(range(3), None))) == [0, 1, 2]


@pytest.mark.parametrize("kind", [torch.Tensor, tuple, collections.abc.Sequence])
def test_collates_tuples_as_usual(monkeypatch, kind):
    assert _compat.collates_tuples_as_usual()
    monkeypatch.setitem(_compat.default_collate_fn_map, kind, lambda batch, collate_fn_map: "custom")
    assert "custom" in default_collate([(torch.ones(1),)])
    assert not _compat.collates_tuples_as_usual()


def test_persistent_workers():
    loader = DataLoader(range(3), num_workers=1, persistent_workers=True)
    assert _compat.persistent_iterator(loader) is None
    iterator = iter(loader)
    assert _compat.persistent_iterator(loader) is iterator
    _compat.forget_persistent_iterator(copied := copy.copy(loader))
    other = iter(copied)
    assert other is not iterator
    for each in (iterator, other):
        (worker,) = _compat.shut_down_workers(each)
        assert not worker.is_alive()
    assert _compat.shut_down_workers(iter([])) == []


def test_has_metric_state_and_metric_reductions():
    metric = torchmetrics.MaxMetric()
    assert _compat.has_metric_state(metric) and not _compat.has_metric_state(torchmetrics.MetricCollection([metric]))
    assert _compat.metric_reductions(metric)["max_value"](torch.tensor([1, 3, 2])) == 3


def test_set_metric_update_count_and_metric_batch_value():
    metric = torchmetrics.SumMetric()
    assert _compat.metric_batch_value(metric) is None
    metric(1.0)
    metric(2.0)
    assert (_compat.metric_batch_value(metric), metric.compute()) == (2, 3)
    metric.sum_value = torch.tensor(7.0)
    _compat.set_metric_update_count(metric, 5)
    assert (metric.update_count, metric.compute()) == (5, 7)


def test_announcing_metric_syncs(two_ranks):
    def compute():
        metric, announced = torchmetrics.SumMetric(compute_with_cache=False), []
        metric.update(join() + 1.0)
        with _compat.announcing_metric_syncs(lambda: announced.append("sync")):
            total = metric.compute().item()
        return total, metric.compute().item(), announced

    assert two_ranks.run(compute) == [(3, 3, ["sync"])] * 2


def test_metric_sync_disabled(two_ranks):
    def compute():
        metric = torchmetrics.SumMetric(compute_with_cache=False)
        metric.update(join() + 1.0)
        with _compat.metric_sync_disabled(metric):
            own = metric.compute().item()
        return own, metric.compute().item()

    assert two_ranks.run(compute) == [(1, 3), (2, 3)]


@pytest.mark.slow
def test_logged_hparams():
    import lightning

    class Data(lightning.LightningDataModule):
        def __init__(self, is_logged):
            super().__init__()
            self.save_hyperparameters(logger=is_logged)

    assert _compat.logged_hparams(Data(True)) == {"is_logged": True} and _compat.logged_hparams(Data(False)) is None


def test_set_parameter_and_run_backward_when_ready():
    layer, order = nn.Linear(1, 1), []
    master = layer.weight
    master.register_post_accumulate_grad_hook(lambda _: order.append("master"))
    working = master.double()
    _compat.run_backward_when_ready(working)
    _compat.set_parameter(layer, "weight", working)
    younger = torch.ones(1, dtype=torch.float64, requires_grad=True).exp()
    younger.grad_fn.register_hook(lambda *_: order.append("younger"))
    (layer.weight * younger).sum().backward()
    assert order == ["master", "younger"] and next(layer.parameters()) is working
    assert _compat.get_parameter(layer, "weight") is working and _compat.get_parameter(layer, "other") is None


def test_name_in_state_dict():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = nn.Sequential(checkpoint_wrapper(nn.Linear(1, 1)))
    assert [_compat.name_in_state_dict(name) for name, _ in model.named_parameters()] == list(model.state_dict())


def test_spectral_norm_dtype():
    hooked = nn.utils.spectral_norm(nn.Linear(2, 2)).double()
    parametrized = nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)).parametrizations.weight
    found = [_compat.spectral_norm_dtype(each) for each in (hooked, parametrized, nn.Linear(2, 2))]
    assert found == [torch.float64, torch.float32, None]


def test_messages_about_gradients():
    weight = torch.ones(1, requires_grad=True)
    with pytest.raises(RuntimeError, match=_compat.NOT_A_LEAF):
        weight.double().requires_grad = False
    with pytest.raises(RuntimeError, match=_compat.GRADIENT_OF_ANOTHER_DTYPE):
        weight.grad = torch.ones(1, dtype=torch.float64)


def test_reduce_gradients_in_float32(two_ranks):
    def train_after_unfreezing():
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        join()
        layer = nn.Linear(2, 2, bias=False).requires_grad_(False)
        fully_shard(layer, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        layer(torch.ones(2))
        layer.reshard()
        _compat.reduce_gradients_in_float32(layer)
        layer.requires_grad_(True)(torch.ones(2)).sum().backward()
        return layer.weight.grad.dtype

    assert two_ranks.run(train_after_unfreezing) == [torch.float32] * 2


def test_compiler_settings_and_calling_before_compiling():
    torch.compiler.reset()
    function, calls = torch.compile(lambda x, number: x + len(number), backend="eager", dynamic=False), []
    with _compat.compiler_settings_for_blocks(), _compat.calling_before_compiling(lambda: calls.append(1)):
        assert not torch._dynamo.config.optimize_ddp
        for length in (*range(10), 0):
            function(torch.ones(1), "a" * length)
    torch.compile(lambda x: x * 2, backend="eager")(torch.ones(1))
    assert len(calls) == 10


@pytest.mark.slow
def test_compiling_to_recompute_weight_casts():
    def saved_dtypes(context):
        torch.compiler.reset()
        layer, saved = nn.Linear(3, 5, bias=False), []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each)
        with context, hooks, torch.autocast("cpu", torch.bfloat16):
            torch.compile(layer)(torch.ones(2, 3, requires_grad=True))
        return [each.dtype for each in saved if each.numel() == 15]

    assert saved_dtypes(contextlib.nullcontext()) == [torch.bfloat16]
    assert saved_dtypes(_compat.compiling_to_recompute_weight_casts()) == [torch.float32]


def test_config_parent():
    config = pytest.importorskip("omegaconf").OmegaConf.create({"models": [{"net": {"width": 1}}]})
    assert _compat.config_parent(config.models[0]) is config.models
    assert _compat.config_parent(config) is None


def test_the_name_of_a_modules_call():
    assert torch.nn.Module.__call__.__code__.co_name == _compat.MODULE_CALL_NAME


def test_a_transformers_model_uses_the_attention_that_is_set():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    net, calls = transformers.LlamaModel(transformers.LlamaConfig(**sizes, num_hidden_layers=1)), []
    transformers.AttentionInterface.register("noted", lambda _, query, *__, **___: (query, calls.append(1)))
    assert _compat.attention_of(net.config) == "sdpa"
    _compat.set_attention(net.config, "noted")
    net(torch.zeros(1, 2, dtype=torch.int64))
    assert calls == [1] and _compat.attention_of(net.config) == "noted"


def test_compiler_error():
    def fail(graph, inputs):
        raise OSError("no C compiler")

    with pytest.raises(_compat.compiler_error(), match="no C compiler"):
        torch.compile(lambda x: x + 1, backend=fail)(torch.ones(1))


@pytest.mark.slow
def test_compiling_backward_with_forward():
    def has_compiled_backward(context):
        torch.compiler.reset()
        compiled = []
        backend = aot_autograd(fw_compiler=lambda graph, _: graph, bw_compiler=lambda g, _: compiled.append(g) or g)
        with context:
            torch.compile(lambda x: x.sin(), backend=backend)(torch.ones(1, requires_grad=True))
        return bool(compiled)

    from torch._dynamo.backends.common import aot_autograd

    assert not has_compiled_backward(contextlib.nullcontext())
    assert has_compiled_backward(_compat.compiling_backward_with_forward())


def test_a_transformers_models_own_loss_and_float32_modules():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    with torch.device("meta"):
        net = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1))
        experts = transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config(num_hidden_layers=1))
    assert _compat.float32_modules_of(net) == []
    assert "e_score_correction_bias" in _compat.float32_modules_of(experts)
    assert not _compat.has_own_loss_function(net)
    net.loss_function = torch.nn.functional.cross_entropy
    assert _compat.has_own_loss_function(net)


def test_allocations_in_a_profile():
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        kept = torch.empty(64, dtype=torch.uint8)
        torch.empty(128, dtype=torch.uint8)
    assert _compat.allocations_in(profile) == [len(kept), 128, -128]


def test_collectives_that_can_be_compiled_and_the_place_of_a_shard(two_ranks):
    def run():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard

        rank, group = join(), dist.group.WORLD
        sent = torch.tensor([[1.0], [2.0]]).add(10 * rank).requires_grad_()
        received = _compat.all_to_all(sent, group)
        (received * (rank + 1)).sum().backward()
        place = _compat.offsets_and_sizes_of_shard(torch.Size([2, 5]), init_device_mesh("cpu", (2,)), (Shard(1),))
        return received.tolist(), sent.grad.tolist(), _compat.all_gather(torch.tensor([rank]), group).tolist(), place

    assert two_ranks.run(run)[1] == ([[2], [12]], [[1], [2]], [0, 1], ((0, 3), (2, 2)))


def test_forward_hooks():
    layer, seen = nn.Identity(), []
    layer.register_forward_hook(lambda *_: seen.append("first"))
    earlier = _compat.forward_hook_ids(layer)
    layer.register_forward_pre_hook(lambda *_: seen.append("before"))
    layer.register_forward_hook(lambda *_: seen.append("second"))
    added = _compat.forward_hook_ids(layer) - earlier
    with _compat.without_forward_hooks(layer, added):
        layer(0)
    _compat.run_first_after_forward(layer, added)
    layer(0)
    assert seen == ["first", "before", "second", "first"]


def test_an_untracked_view():
    leaf = torch.ones(2, requires_grad=True)
    source, _ = (leaf * 2).unbind()  # Autograd lets nothing write to such a view.
    view = _compat.untracked_view(source)
    view.mul_(3).backward()
    assert view.data_ptr() == source.data_ptr() and leaf.grad.tolist() == [6, 0]


@pytest.mark.parametrize(("version", "is_bound"), [("2.13.0", False), ("2.16.0+cu130", True)])
def test_device_to_bind(monkeypatch, version, is_bound):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    gpu = torch.device("cuda", 1)
    assert _compat.device_to_bind(gpu) == (gpu if is_bound else None)
    assert _compat.device_to_bind(torch.device("cpu")) is None


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_can_skip_on_device_and_step_unless(kind):
    weight = nn.Parameter(torch.ones(2))
    optimizer, weight.grad = kind([weight], 0.5, weight_decay=0.1, fused=True), torch.ones(2)
    assert _compat.can_skip_on_device(optimizer) and not _compat.can_skip_on_device(kind([weight], 0.5))
    _compat.step_unless(optimizer, torch.tensor(True))
    assert weight.tolist() == [1, 1] and not any(state["step"] for state in optimizer.state.values())
    _compat.step_unless(optimizer, torch.tensor(False))
    assert weight.tolist() == pytest.approx([0.45, 0.45]) and not hasattr(optimizer, "found_inf")
