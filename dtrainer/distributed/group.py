"""Joining the job. The process groups are created once in a process, and all its trainers share them."""

from __future__ import annotations

import atexit
import itertools
import os
import sys
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist

from dtrainer import _compat, devices
from dtrainer.distributed import launcher
from dtrainer.distributed.guard import Guard
from dtrainer.distributed.roll_call import agree_on_attempt
from dtrainer.distributed.tree import Tree

# The watchdog ends a stalled job and can say why, so the backends must not give up before it does.
_BACKEND_TIMEOUT = timedelta(days=7)
_MIN_JOIN_TIMEOUT_S = 60.0
_FULL_MESH_RANKS = 8
"""Up to this size, gloo connects every pair of ranks at once. In a larger job it connects those that communicate."""


@dataclass
class Groups:
    """The process groups and stores of a job."""

    default: dist.ProcessGroup
    """For gradients and other tensors on the device."""
    control: Tree
    """For sync points and Python objects. It uses gloo, and so never waits for a GPU."""
    store: dist.Store
    """For the watchdogs. It starts empty after each restart by torchrun."""
    job_store: dist.Store
    """For keys that must survive a restart by torchrun."""
    backend: str | None
    """The default group's backend, or None if the user made that group."""
    guard: Guard
    call_numbers: itertools.count[int] = field(default_factory=itertools.count)
    trainer_numbers: itertools.count[int] = field(default_factory=itertools.count)
    """These two counters give each call and each trainer its own keys in the stores."""
    subgroups: dict[tuple[object, ...], dist.ProcessGroup] = field(default_factory=dict)
    """The results of `subgroup`, which are made only once, since each keeps its connections and threads."""
    failed: bool = False
    """The last call ended in an error, so other ranks may be blocked in a collective."""

    def collectives_started(self) -> int:
        groups = [self.default, *self.subgroups.values()]
        return self.control.collectives_started + sum(map(_compat.collectives_started, groups))


_groups: Groups | None = None


def exists() -> bool:
    return dist.is_available() and dist.is_initialized()


def was_made_by_user() -> bool:
    """Return whether there is a default group that no trainer made."""
    groups = _joined_groups()
    return exists() and (groups is None or groups.backend is None)


def _joined_groups() -> Groups | None:
    """Return the groups of the last `join`, unless the user has destroyed or replaced the default group since."""
    return _groups if _groups and exists() and _groups.default is dist.group.WORLD else None


def join(device: torch.device, timeout_s: float) -> Groups | None:
    """Return the job's groups, or None in a process that runs alone. The user's default group is used as it is."""
    global _groups
    timeout_s = max(timeout_s, _MIN_JOIN_TIMEOUT_S)
    if groups := _joined_groups():
        backend = devices.backend_for(device)
        if devices.is_gpu(device) and groups.backend not in (None, backend):
            with launcher.exiting_with_torchrun(), launcher.limiting_time_to_connect(timeout_s):
                _replace_default_group(groups, device, timeout_s)
        return groups
    if not exists() and not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        return None
    if _groups:
        _groups.guard.close()
    with launcher.exiting_with_torchrun():
        _groups = _create_groups(device, timeout_s)
    return _groups


def subgroup(partition: list[list[int]]) -> dist.ProcessGroup:
    """Split the ranks into groups with the default group's backend, and return this rank's. All must call this."""
    groups = _joined_groups()
    made = groups.subgroups if groups else {}
    key = (dist.group.WORLD, *map(tuple, partition))
    if key not in made:
        backend = groups.backend if groups else None
        made[key], _ = dist.new_subgroups_by_enumeration(partition, _BACKEND_TIMEOUT, backend)
    return made[key]


def _create_groups(device: torch.device, timeout_s: float) -> Groups:
    join_timeout = timedelta(seconds=timeout_s)
    launcher.allow_more_open_files()
    if exists():
        root_store, rank, size = _compat.default_store(), dist.get_rank(), dist.get_world_size()
    else:
        root_store, rank, size = next(dist.rendezvous("env://", timeout=join_timeout))
    job_store = dist.PrefixStore(f"dtrainer/{os.environ.get('TORCHELASTIC_RUN_ID', 'none')}", root_store)
    # The guard opens its own connection, so it needs the whole prefix of the keys. A PrefixStore does not reveal its
    # prefix, so this one is built on the bare store. The attempt's name is unique without the job's.
    prefix = f"dtrainer/{agree_on_attempt(job_store, rank, size, timeout_s)}"
    bare_store = _without_prefixes(root_store)
    store = dist.PrefixStore(prefix, bare_store)
    store.set(f"status/{rank}", "")
    backend = None if exists() else devices.backend_for(device)
    if size > _FULL_MESH_RANKS:
        os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")
    with launcher.limiting_time_to_connect(timeout_s):
        if backend:
            # An earlier attempt may have left this key. Its ranks have all ended, since the new ones have all joined.
            bare_store.delete_key(_compat.NCCL_ERROR_KEY)
            dist.init_process_group(
                backend,
                store=dist.PrefixStore("group", store),
                rank=rank,
                world_size=size,
                timeout=join_timeout,
                device_id=_compat.device_to_bind(device),
            )
            _compat.set_timeout(None, _BACKEND_TIMEOUT)
            atexit.register(_destroy_at_exit)
        control = Tree(dist.new_group(backend="gloo", timeout=join_timeout), _BACKEND_TIMEOUT)
        control.broadcast(None)  # This opens the tree's sockets.
    assert dist.group.WORLD is not None
    address = (bare_store.host, bare_store.port, prefix) if isinstance(bare_store, dist.TCPStore) else None
    guard = Guard(rank, size, address)
    # The watchdog gets its own connection: a store serves one request at a time, and the user's may block.
    return Groups(dist.group.WORLD, control, store.clone(), job_store, backend, guard)  # type: ignore[attr-defined]


def _without_prefixes(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def _replace_default_group(groups: Groups, device: torch.device, timeout_s: float) -> None:
    """Give a GPU trainer its backend, after a CPU trainer has made a default group that has only gloo.

    The old group is not destroyed, since that would also destroy every group that the user has made since.
    """
    groups.backend, timeout = devices.backend_for(device), timedelta(seconds=timeout_s)
    groups.default = dist.new_group(backend=groups.backend, timeout=timeout, device_id=_compat.device_to_bind(device))
    _compat.set_timeout(groups.default, _BACKEND_TIMEOUT)
    _compat.set_default_group(groups.default)


def _destroy_at_exit() -> None:
    global _groups
    failed = hasattr(sys, "last_value") or (_groups and _groups.failed)
    _groups = None
    # After an error the other ranks may be inside a collective, and NCCL would wait for them.
    if exists() and not failed:
        dist.destroy_process_group()
