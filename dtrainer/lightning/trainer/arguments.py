"""Turns the arguments of Lightning's trainer into dtrainer's, and refuses those that it cannot honour."""

from __future__ import annotations

import ast
import functools
import importlib
import importlib.util
import inspect
import os
import signal
import sys
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch

from dtrainer import devices
from dtrainer.config import check_choice
from dtrainer.distributed import own_ranks, signals
from dtrainer.errors import UsageError, UsageTypeError, listing
from dtrainer.lightning.support import base_class, defines
from dtrainer.lightning.trainer.internals import ddp_options, ddp_timeout, installed_callbacks, own_ddp_arguments
from dtrainer.parallel import DDP, FSDP

_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_DEVICES = {"auto": "auto", "cpu": "cpu", "gpu": "cuda", "cuda": "cuda"}
_ACCELERATORS = {"CPUAccelerator": "cpu", "CUDAAccelerator": "cuda"}
_PROFILERS = {"simple": "SimpleProfiler", "advanced": "AdvancedProfiler", "pytorch": "PyTorchProfiler"}
_ENVIRONMENTS = ("SLURMEnvironment", "TorchElasticEnvironment")
_PRECISIONS = {"64": "64-true", "32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}
_ALL_PRECISIONS = ("32-true", "64-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true")


def find_lightning(*objects: Any) -> Any:
    """Return `lightning.pytorch` or `pytorch_lightning`: the one that the objects come from, or that is in use."""
    roots = [base.__module__.split(".")[0] for each in objects for base in type(each).__mro__]
    roots += [root for root in _PACKAGES if root in sys.modules]
    roots += [root for root in _PACKAGES if root in sys.modules or importlib.util.find_spec(root)]
    if (root := next((each for each in roots if each in _PACKAGES), None)) is None:
        raise UsageError("dtrainer.lightning.Trainer needs Lightning. Install it: pip install 'dtrainer[lightning]'")
    return importlib.import_module(_PACKAGES[root])


def as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) else [given] if given else []


def refuse(**given: Any) -> None:
    if names := [name for name, value in given.items() if value]:
        raise UsageError(f"dtrainer cannot honour the Trainer's {listing(names)}. Leave that out.")


def refuse_for_manual_optimization(gradient_clip_val: float | None, accumulate_grad_batches: int) -> None:
    if gradient_clip_val or accumulate_grad_batches > 1:
        name = "gradient_clip_val" if gradient_clip_val else "accumulate_grad_batches"
        raise UsageError(f"{name} does not apply to manual optimization. Leave it out, and do that in training_step.")


# Devices and ranks


def choose_device(accelerator: Any) -> str:
    """Return dtrainer's `device`. Lightning's own accelerators stand for their names."""
    name = _ACCELERATORS.get(type(accelerator).__name__, accelerator)
    if not isinstance(name, str) or name not in _DEVICES:
        raise UsageError(f"accelerator is {accelerator!r}; expected one of {listing(map(repr, _DEVICES))}.")
    return _DEVICES[name]


def make_accelerator(lightning: Any, device: torch.device) -> Any:
    return (
        lightning.accelerators.CUDAAccelerator() if devices.is_gpu(device) else lightning.accelerators.CPUAccelerator()
    )


def choose_devices(wanted: Any) -> own_ranks.Devices:
    """Turn Lightning's other spellings, such as -1, "2" and "0,1", into dtrainer's `devices`."""
    with suppress(TypeError, ValueError):
        if isinstance(wanted, str) and wanted != "auto":
            wanted = [int(each) for each in wanted.split(",") if each.strip()] if "," in wanted else int(wanted)
        elif isinstance(wanted, Iterable) and not isinstance(wanted, str):
            wanted = [int(each) for each in wanted]
    return "auto" if wanted in (-1, None) else own_ranks.check_devices(wanted)


def choose_parallel(strategy: Any) -> DDP | FSDP:
    if isinstance(strategy, DDP | FSDP):
        return strategy
    if strategy == "fsdp":
        return FSDP()
    if isinstance(strategy, str):
        name = strategy.removesuffix("_true").removesuffix("_false").removesuffix("_find_unused_parameters")
        if name in ("auto", "ddp", "ddp_spawn", "ddp_fork", "ddp_notebook"):
            return DDP(find_unused_parameters=strategy.endswith("_true"))
    elif type(strategy) is base_class(strategy, "DDPStrategy"):
        refuse(**own_ddp_arguments(strategy))
        # LightningCLI passes every option, with its default.
        defaults = inspect.signature(torch.nn.parallel.DistributedDataParallel).parameters
        unset = {name for name, parameter in defaults.items() if parameter.default is None}
        options = ddp_options(strategy).items()
        return DDP(**{name: value for name, value in options if value is not None or name not in unset})
    raise UsageError(
        f'strategy is {strategy!r}; expected "auto", "ddp", "ddp_find_unused_parameters_true", "fsdp", a DDPStrategy, '
        "dt.DDP(...) or dt.FSDP(...)."
    )


def choose_timeout(timeout: str | None, strategy: Any) -> str:
    of_strategy = ddp_timeout(strategy) if base_class(strategy, "DDPStrategy") else None
    return timeout or (f"{of_strategy.total_seconds():f} s" if of_strategy else "30 min")


def check_backend(strategy: Any, device: torch.device) -> None:
    wanted = strategy.process_group_backend if base_class(strategy, "DDPStrategy") else None
    refuse(process_group_backend=wanted not in (None, "nccl" if devices.is_gpu(device) else "gloo"))


# Arithmetic


def make_precision_plugin(lightning: Any, precision: Any, device: torch.device) -> Any:
    """Return Lightning's own object for it, which converts the module and the batches, and clips gradients."""
    name, plugins = _PRECISIONS.get(str(precision or 32), precision), lightning.plugins
    if name not in _ALL_PRECISIONS:
        raise UsageError(f"precision is {precision!r}; expected one of {listing(map(repr, _ALL_PRECISIONS))}.")
    if name == "16-mixed" and not devices.is_gpu(device):
        warnings.warn('precision="16-mixed" needs a GPU. Using "bf16-mixed", as Lightning does.', stacklevel=3)
        name = "bf16-mixed"
    if name.endswith("mixed"):
        return plugins.MixedPrecision(name, device.type)
    if name == "32-true":
        return plugins.Precision()
    return plugins.DoublePrecision() if name == "64-true" else plugins.HalfPrecision(name)


def set_torch_flags(deterministic: bool | str | None, benchmark: bool | None) -> None:
    """As in Lightning, these are PyTorch's settings for the process, and not dt.Trainer's `deterministic`."""
    if deterministic not in (None, True, False, "warn"):
        raise UsageError(f'deterministic is {deterministic!r}; expected True, False or "warn".')
    if deterministic is not None:
        torch.use_deterministic_algorithms(bool(deterministic), warn_only=deterministic == "warn")
    if deterministic:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    if deterministic or benchmark is not None:
        torch.backends.cudnn.benchmark = bool(benchmark)


# Counts and times


def parse_batches(name: str, value: Any) -> int | float:
    """Return a count of batches as an int, or a fraction of them as a float."""
    if value is None:
        return 1.0
    if isinstance(value, int | float) and value >= 0 and (value <= 1 or value % 1 == 0):
        return value if isinstance(value, float) and value <= 1 else int(value)
    raise UsageError(f"{name} is {value!r}; expected a fraction from 0.0 to 1.0, or a count of batches.")


def parse_duration_s(name: str, value: Any) -> float | None:
    """Return None for a value that is not one of Lightning's three forms of a time."""
    if isinstance(value, str):
        parts = value.strip().split(":")
        if len(parts) != 4 or not all(map(str.isdigit, parts)):
            raise UsageError(f'{name} is {value!r}; expected a time as "DD:HH:MM:SS".')
        value = dict(zip(("days", "hours", "minutes", "seconds"), map(int, parts), strict=True))
    value = timedelta(**value) if isinstance(value, Mapping) else value
    return value.total_seconds() if isinstance(value, timedelta) else None


# Callbacks, loggers and files


def choose_checkpoint_io(lightning: Any, plugins: Any) -> Any:
    """That is the only kind of plugin that works, besides the two environments that the trainer knows by itself."""
    plugins = [each for each in as_list(plugins) if type(each).__name__ not in _ENVIRONMENTS]
    others = [each for each in plugins if not any(base.__name__ == "CheckpointIO" for base in type(each).__mro__)]
    refuse(**{f"plugin {type(each).__name__}": True for each in others or plugins[1:]})
    return plugins[0] if plugins else lightning.plugins.TorchCheckpointIO()


def choose_requeue_signal(plugins: Any) -> int | None:
    """Return the signal after which the trainer requeues its SLURM job, as Lightning does."""
    slurm = next((each for each in as_list(plugins) if type(each).__name__ == "SLURMEnvironment"), None)
    if slurm is None:
        return signal.SIGUSR1
    if slurm.auto_requeue and slurm.requeue_signal not in signals.STOP_SIGNALS:
        names = listing(each.name for each in signals.STOP_SIGNALS)
        raise UsageError(f"requeue_signal is {slurm.requeue_signal!r}; expected one of {names}.")
    return slurm.requeue_signal if slurm.auto_requeue else None


def make_profiler(lightning: Any, profiler: Any) -> Any:
    if isinstance(profiler, str):
        return getattr(lightning.profilers, _PROFILERS[check_choice("profiler", profiler.lower(), tuple(_PROFILERS))])()
    return profiler or lightning.profilers.PassThroughProfiler()


def with_defaults_from_environment(init: Any) -> Any:
    """An argument that is not passed comes from a variable such as PL_TRAINER_MAX_STEPS, if that is set."""
    names = list(inspect.signature(init).parameters)

    @functools.wraps(init)
    def wrapper(self: Any, **given: Any) -> None:
        for name in names:
            if name not in given and (text := os.environ.get(f"PL_TRAINER_{name.upper()}")):
                given[name] = text
                with suppress(ValueError, SyntaxError):
                    given[name] = ast.literal_eval(text)
        init(self, **given)

    return wrapper


def make_loggers(lightning: Any, logger: Any, root_dir: str) -> list[Any]:
    if logger is not True:
        return as_list(logger)
    if importlib.util.find_spec("tensorboard") or importlib.util.find_spec("tensorboardX"):
        job = importlib.import_module(f"{lightning.__name__}.plugins.environments").SLURMEnvironment.job_id()
        return [lightning.loggers.TensorBoardLogger(root_dir, version=job)]
    return [lightning.loggers.CSVLogger(root_dir)]


def complete_callbacks(lightning: Any, callbacks: list[Any], max_time: Any, **is_enabled: bool) -> list[Any]:
    """Add Lightning's default callbacks, except its progress bar. `is_enabled` has the `enable_*` arguments."""

    def has(class_name: str) -> bool:
        return any(base_class(each, class_name) for each in callbacks)

    for name, class_name in (("checkpointing", "Checkpoint"), ("progress_bar", "ProgressBar")):
        if has(class_name) and not is_enabled[name]:
            raise UsageError(f"enable_{name} is False, but callbacks has a {class_name}. Remove one of the two.")
    defaults = []
    if max_time is not None and not has("Timer"):
        defaults.append(lightning.callbacks.Timer(max_time))
    if is_enabled["model_summary"] and not has("ModelSummary"):
        defaults.append(lightning.callbacks.ModelSummary())
    if is_enabled["checkpointing"] and not has("Checkpoint"):
        defaults.append(lightning.callbacks.ModelCheckpoint())
    return merge_callbacks(callbacks, defaults + installed_callbacks(lightning), replaces=False)


def merge_callbacks(callbacks: list[Any], others: list[Any], replaces: bool) -> list[Any]:
    """Check and join two lists. With `replaces`, one of `others` takes the place of a callback of its class."""
    for callback in (*callbacks, *others):
        if not base_class(callback, "Callback"):
            raise UsageTypeError(f"callbacks has a {type(callback).__name__}; expected one of Lightning's callbacks.")

    def is_replaced(callback: Any) -> bool:
        kind = type(callback)
        return (
            replaces and kind is not base_class(callback, "Callback") and any(isinstance(each, kind) for each in others)
        )

    joined = [each for each in callbacks if not is_replaced(each)] + others
    keys = [each.state_key for each in joined if defines(each, "state_dict")]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise UsageError(
            f"Two callbacks have the state_key {repeated[0]!r}, so a checkpoint would lose one's state. Remove one, or "
            "give their class a state_key that tells them apart."
        )
    return sorted(joined, key=lambda each: bool(base_class(each, "Checkpoint")))
