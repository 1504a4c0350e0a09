"""Writes and reads .ckpt files, which have Lightning's layout and one more key. docs/formats.md describes it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from dtrainer import _compat, shards
from dtrainer.checkpoint.single_file import torch_file
from dtrainer.errors import SaveError, UsageError, advice_for
from dtrainer.lightning.hyperparameters import required_arguments_with_secrets
from dtrainer.lightning.trainer.attributes import LightningAttributes
from dtrainer.lightning.trainer.internals import hparams_entries
from dtrainer.parallel import optimizer_state, parameter_order
from dtrainer.storage import open_file

KEY, VERSION = "dtrainer", 1


def dump(
    trainer: LightningAttributes, loops: dict[str, Any], own: dict[str, Any], weights_only: bool
) -> dict[str, Any]:
    """Return a file's contents, with `own` under `KEY`. Every rank must call this, and only rank 0's is complete."""
    module, datamodule, world = trainer.lightning_module, trainer.datamodule, trainer._core.world
    checkpoint = {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "pytorch-lightning_version": trainer._lightning.__version__,
        "state_dict": _gather(trainer, module.state_dict()),
        "loops": loops,
        KEY: {"version": VERSION, **own},
    }
    if not weights_only:
        states = {callback.state_key: callback.state_dict() for callback in trainer.callbacks}
        checkpoint["callbacks"] = {key: state for key, state in states.items() if state}
        optimizers = [optimizer_state.get_state(each, world) for each in trainer.optimizers]
        checkpoint["optimizer_states"] = _gather(trainer, optimizers)
        by_name = parameter_order.parameters_by_name(module)
        checkpoint[KEY]["parameter_names"] = [parameter_order.names_in(each, by_name) for each in trainer.optimizers]
        if outside := _outside_tensors(trainer):
            checkpoint[KEY]["outside_tensors"] = [each.detach() for each in outside]
        checkpoint["lr_schedulers"] = [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]
        if scaler_state := trainer.precision_plugin.state_dict():
            checkpoint[type(trainer.precision_plugin).__qualname__] = scaler_state
    for owner in (each for each in (module, datamodule) if each is not None and each.hparams):
        checkpoint |= hparams_entries(owner)
        # With part of an argument gone, `load_from_checkpoint` would build the model. Without all of it, it asks.
        key = owner.CHECKPOINT_HYPER_PARAMS_KEY
        for name in required_arguments_with_secrets(owner):
            if type(checkpoint[key]) is dict and name in checkpoint[key]:
                checkpoint[KEY].setdefault(key, {})[name] = checkpoint[key].pop(name)
    if datamodule is not None and (state := datamodule.state_dict()):
        checkpoint[type(datamodule).__qualname__] = state
    for callback in () if weights_only else trainer.callbacks:
        callback.on_save_checkpoint(trainer, module, checkpoint)
    module.on_save_checkpoint(checkpoint)
    return checkpoint


def _outside_tensors(trainer: LightningAttributes) -> list[Any]:
    """Return what the optimizers train besides the module's parameters. Lightning would lose their values."""
    own = set(trainer.lightning_module.parameters())
    groups = (group for optimizer in trainer.optimizers for group in optimizer.param_groups)
    return [each for group in groups for each in group["params"] if each not in own]


def _gather(trainer: LightningAttributes, state: Any) -> Any:
    """Under FSDP, bring each tensor to rank 0's CPU, one at a time."""

    def whole(tensor: Any) -> Any:
        if not shards.is_distributed(tensor):
            return tensor
        trainer._core.world.heartbeat("gathering a checkpoint")
        full = tensor.to(trainer._core.world.device).full_tensor()
        return full.cpu() if trainer.is_global_zero else tensor

    return _compat.map_tensors(whole, state) if trainer._is_sharded else state


def write(trainer: LightningAttributes, checkpoint: Mapping[str, Any], path: Any, storage_options: Any) -> None:
    """On rank 0. Unless a plugin writes it, a local file gets its name only when it is whole and on the disk."""
    plugin = trainer._checkpoint_io
    is_default = plugin.save_checkpoint.__qualname__ == "TorchCheckpointIO.save_checkpoint"
    if is_url(path) or storage_options is not None or not is_default:
        options = {} if storage_options is None else {"storage_options": storage_options}
        plugin.save_checkpoint(checkpoint, path, **options)
        return
    storage, name = open_file(path)
    try:
        os.makedirs(storage.local_dir, exist_ok=True)
        storage.delete_partial_files("", lambda each: each == name)
        torch_file.save(checkpoint, storage, name, trainer._core.world.heartbeat)
    except OSError as error:
        raise SaveError(
            f"{path} could not be saved: {error}. No older file was changed. {advice_for(error)}."
        ) from error


def is_url(path: Any) -> bool:
    return "://" in os.fspath(path)


def read(trainer: LightningAttributes, path: Any, weights_only: bool | None) -> dict[str, Any]:
    """Every rank reads the file. If some machine does not have it, rank 0 sends it."""
    lightning, world = trainer._lightning, trainer._core.world
    is_there = world.gather(is_url(path) or os.path.isfile(os.path.expanduser(path)))
    if not is_there[0]:
        raise FileNotFoundError(f"ckpt_path is {os.fspath(path)!r}, and there is no such file.")
    checkpoint = None
    if all(is_there) or world.is_main:
        options = {} if weights_only is None else {"weights_only": weights_only}
        with lightning.utilities.migration.pl_legacy_patch():
            checkpoint = trainer._checkpoint_io.load_checkpoint(os.path.expanduser(path), **options)
    checkpoint = checkpoint if all(is_there) else world.broadcast(checkpoint)
    if not isinstance(checkpoint, dict) or not {"state_dict", "pytorch-lightning_version"} <= checkpoint.keys():
        raise UsageError(f"{path} is not one of Lightning's checkpoints. Load it into the module with load_state_dict.")
    if checkpoint.get(KEY, {}).get("version", VERSION) > VERSION:
        raise UsageError(f"{path} was written by a newer dtrainer. Upgrade this one.")
    return lightning.utilities.migration.migrate_checkpoint(checkpoint)[0]


def restore_model(trainer: LightningAttributes, checkpoint: dict[str, Any]) -> None:
    """Restore the module, the datamodule and the callbacks."""
    module, datamodule = trainer.lightning_module, trainer.datamodule
    module.on_load_checkpoint(checkpoint)
    state = checkpoint["state_dict"]
    for name, own in module.state_dict().items() if trainer._is_sharded else ():
        if name in state and shards.is_distributed(own):  # An earlier call has sharded the module.
            state[name] = shards.shard_like(state[name], own)
    module.load_state_dict(state, strict=module.strict_loading)
    if datamodule is not None and type(datamodule).__qualname__ in checkpoint:
        datamodule.load_state_dict(checkpoint[type(datamodule).__qualname__])
    if "callbacks" in checkpoint:
        for callback in trainer.callbacks:
            callback.on_load_checkpoint(trainer, module, checkpoint)
        for callback in trainer.callbacks:
            if saved := checkpoint["callbacks"].get(callback.state_key):
                callback.load_state_dict(_compat.map_tensors(lambda tensor: tensor.clone(), saved))


def restore_optimizers(trainer: LightningAttributes, checkpoint: Mapping[str, Any]) -> None:
    if scaler_state := checkpoint.get(type(trainer.precision_plugin).__qualname__):
        trainer.precision_plugin.load_state_dict(scaler_state)
    for own, saved in zip(_outside_tensors(trainer), checkpoint.get(KEY, {}).get("outside_tensors", []), strict=False):
        own.detach().copy_(saved)
    saved_names = checkpoint.get(KEY, {}).get("parameter_names", [])
    for index, (optimizer, saved) in enumerate(zip(trainer.optimizers, checkpoint["optimizer_states"], strict=False)):
        if index < len(saved_names):
            _use_saved_order(trainer.lightning_module, optimizer, saved_names[index])
        if trainer._is_sharded:
            saved = _shard_optimizer_state(optimizer, saved)
        optimizer.load_state_dict(saved)
    for config, saved in zip(trainer.lr_scheduler_configs, checkpoint["lr_schedulers"], strict=False):
        scheduler = config.scheduler
        if isinstance(scheduler, ReduceLROnPlateau) and saved.get("mode", scheduler.mode) != scheduler.mode:
            continue  # The user has corrected its mode, so it starts afresh.
        scheduler.load_state_dict(saved)


def _use_saved_order(module: Any, optimizer: Any, saved_names: parameter_order.GroupNames) -> None:
    """If parameters have been renamed, added or removed, the positions hold, as they do in Lightning."""
    by_name = parameter_order.parameters_by_name(module)
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if sizes == list(map(len, saved_names)) and parameter_order.knows_all([saved_names], by_name):
        parameter_order.reorder(optimizer, saved_names, by_name, "in the checkpoint")


def _shard_optimizer_state(optimizer: Any, saved: Mapping[str, Any]) -> dict[str, Any]:
    ids = [each for group in saved["param_groups"] for each in group["params"]]
    parameters = dict(zip(ids, (each for group in optimizer.param_groups for each in group["params"]), strict=True))

    def shard(state: Any, parameter: Any) -> Any:
        return _compat.map_tensors(
            lambda each: shards.shard_like(each, parameter) if each.shape == parameter.shape else each, state
        )

    return {**saved, "state": {each: shard(state, parameters[each]) for each, state in saved["state"].items()}}
