"""Starts the ranks that a trainer's `devices` asks for, when the program was started with plain `python`.

The process becomes torchrun, and that starts the program's own command once for each rank. So such a job has
torchrun's signals, restarts and exit statuses, and nothing that the program has built so far stays in memory.
"""

from __future__ import annotations

import multiprocessing
import os
import shlex
import sys
import threading
from pathlib import Path
from typing import Any, NoReturn

from dtrainer import devices
from dtrainer.distributed import group
from dtrainer.distributed.world import World
from dtrainer.errors import UsageError
from dtrainer.redaction import redact_command

Devices = int | list[int] | str | None
"""A number of ranks on this machine, the GPUs that they take, "auto" for all GPUs, or None for the job as it is."""

_SIGNALS = "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1"
_DEFAULT_VARIABLES = {"OMP_NUM_THREADS": "1", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "240"}
_directory_at_import = os.getcwd()
_has_worked = False


def check_devices(wanted: Any) -> Devices:
    def is_count(value: Any, minimum: int) -> bool:
        return isinstance(value, int) and not isinstance(value, bool) and value >= minimum

    if isinstance(wanted, list | tuple):
        if wanted and all(is_count(each, 0) for each in wanted) and len(set(wanted)) == len(wanted):
            return list(wanted)
    elif wanted in (None, "auto") or is_count(wanted, 1):
        return wanted
    raise UsageError(f'devices is {wanted!r}; expected "auto", a count, or a list of different GPUs such as [0, 1].')


def note_work() -> None:
    """Call this in each call of a trainer. Starting the program anew would repeat it."""
    global _has_worked
    _has_worked = True


def start_if_needed(wanted: Devices, device: str, num_nodes: int = 1) -> None:
    """Return only if this process is a rank of a job already, or is to run alone."""
    if group.exists() or "RANK" in os.environ or (wanted is None and num_nodes == 1):
        return
    gpus = devices.count_gpus() if device != "cpu" and devices.has_gpu() else 0
    count = _count(wanted) or max(gpus, 1)
    obstacle = _obstacle()
    if count * num_nodes == 1 or (obstacle and wanted == "auto" and num_nodes == 1):
        return
    needed_gpus = max(wanted) + 1 if isinstance(wanted, list) else count
    if (gpus or device == "cuda" or isinstance(wanted, list)) and needed_gpus > gpus:
        raise UsageError(
            f'devices is {wanted!r}, but PyTorch sees {gpus} GPU{"s" * (gpus != 1)}. Pass "auto", or train on the CPU.'
        )
    if not obstacle and num_nodes > 1 and not {"MASTER_ADDR", "NODE_RANK"} <= os.environ.keys():
        obstacle = "MASTER_ADDR and NODE_RANK do not say where the other machines are"
    if obstacle:
        raise UsageError(
            f"The trainer cannot start its {count * num_nodes} ranks, because {obstacle}. Use one device, or start a "
            f"script with: {_torchrun_command(count, num_nodes)}"
        )
    _become_torchrun(count, num_nodes)


def check_job(wanted: Devices, world: World, num_nodes: int = 1) -> None:
    """Raise an error unless the job has the ranks that were asked for."""
    started = int(os.environ.get("LOCAL_WORLD_SIZE", world.size)) if world.has_group else 1
    count = _count(wanted) or started
    if count == 1 and started > 1:
        raise UsageError(
            f'devices is {wanted!r}, but the job has {started} ranks on this machine. Pass devices="auto", and use the '
            "trainer on all ranks. trainer.test is exact on any number of them, since dtrainer repeats no sample."
        )
    if count != started or num_nodes not in (1, world.size // started):
        nodes = f" and num_nodes is {num_nodes}" if num_nodes > 1 else ""
        raise UsageError(
            f"devices is {wanted!r}{nodes}, but the job has {world.size} ranks, {started} on this machine. Pass "
            'devices="auto", or have torchrun or srun start one process for each device.'
        )


def describe_unused_gpus(wanted: Devices, world: World) -> str | None:
    """Return a notice if a process that runs alone leaves GPUs idle, and the user has not asked for that."""
    if _count(wanted) or world.has_group or not devices.is_gpu(world.device) or (gpus := devices.count_gpus()) < 2:
        return None
    if obstacle := _obstacle():
        return f"Only 1 of this machine's {gpus} GPUs is used, because {obstacle}."
    return f'Only 1 of this machine\'s {gpus} GPUs is used. To use all, pass devices="auto" (--trainer.devices auto).'


def _count(wanted: Devices) -> int | None:
    return len(wanted) if isinstance(wanted, list) else wanted if isinstance(wanted, int) else None


def _obstacle() -> str | None:
    """Return why running this process's command again would not do what the user means."""
    if reason := _why_not_a_script():
        return reason
    return "each rank would repeat what an earlier trainer of this script has done" if _has_worked else None


def _why_not_a_script() -> str | None:
    ipython: Any = sys.modules.get("IPython")
    is_typed = sys.flags.interactive or hasattr(sys, "ps1") or sys.argv[0] in ("", "-")
    if is_typed or (ipython and ipython.get_ipython()):
        return "this is a notebook or an interactive session"
    if "pytest" in sys.modules and "PYTEST_CURRENT_TEST" in os.environ:
        return "it runs inside pytest"
    if multiprocessing.parent_process() or threading.current_thread() is not threading.main_thread():
        return "it runs in a worker process or a thread"
    return None


def _become_torchrun(count: int, num_nodes: int) -> NoReturn:
    options = ["--standalone", "--local-addr=127.0.0.1"]
    if num_nodes > 1:
        options = [f"--nnodes={num_nodes}", f"--node-rank={os.environ['NODE_RANK']}"]
        options += [f"--master-addr={os.environ['MASTER_ADDR']}", f"--master-port={os.getenv('MASTER_PORT', 29500)}"]
    options += [f"--nproc-per-node={count}", f"--signals-to-handle={_SIGNALS}", "--no-python"]
    # The program may have found this package through its own changes to `sys.path`.
    root = str(Path(__file__).absolute().parents[2])
    torchrun = f"import sys; sys.path.append({root!r}); from dtrainer.torchrun import main; sys.exit(main())"
    # After "--", torchrun takes none of the program's options for an abbreviation of its own.
    command = [sys.executable, "-c", torchrun, *options, "--", sys.executable, "-u", *sys.orig_argv[1:]]
    sys.stdout.flush()
    sys.stderr.flush()
    os.chdir(_first_directory())
    os.execve(sys.executable, command, _DEFAULT_VARIABLES | dict(os.environ))


def _first_directory() -> str:
    """Return where the program was started. Python has joined that to a script's path before any `os.chdir`."""
    if spec := getattr(sys.modules["__main__"], "__spec__", None):
        return _first_directory_of_module(spec.name)
    script = getattr(sys.modules["__main__"], "__file__", None) or ""
    typed = next((each for each in sys.orig_argv[1:] if script.endswith(os.sep + each)), None)
    return script.removesuffix(typed) if typed else _directory_at_import


def _first_directory_of_module(name: str) -> str:
    """Return where `python -m` was run.

    Python puts that directory first in `sys.path`, then PYTHONPATH's entries, and then the standard library. The
    program may have inserted entries in front, so count back from the standard library.
    """
    is_in_path = name != "__main__" and not (sys.flags.isolated or getattr(sys.flags, "safe_path", False))
    if not is_in_path or _directory_at_import in sys.path:
        return _directory_at_import
    library_zip = f"python{sys.version_info.major}{sys.version_info.minor}.zip"
    library_index = next((index for index, each in enumerate(sys.path) if each.endswith(library_zip)), 0)
    variable = os.environ.get("PYTHONPATH")
    from_variable = set(variable.split(os.pathsep)) if variable else set()
    return sys.path[max(0, library_index - len(from_variable) - 1)]


def _torchrun_command(ranks: int, num_nodes: int) -> str:
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    program = ["-m", spec.name.removesuffix(".__main__"), *sys.argv[1:]] if spec else sys.argv
    program = ["train.py"] if _why_not_a_script() else program
    nodes = f" --nnodes {num_nodes} --rdzv-backend c10d --rdzv-endpoint HOST:PORT" if num_nodes > 1 else ""
    return f"torchrun --nproc-per-node {ranks}{nodes} {shlex.join(redact_command(program))}"
