"""The command line: `dtrainer`, `python -m dtrainer.launch` and `torchrun ... -m dtrainer.launch`.

`job` runs the commands that need a model or data (fit, validate, test, predict, estimate, tune and preview), with
settings that `options` parses. `tools` runs the others (report, inspect, export, download and doctor).
"""

from __future__ import annotations

import io
import os
import signal
import sys
from collections.abc import Sequence

from dtrainer.cli import job, options, tools
from dtrainer.cli.console import is_first_rank, print_error_once, show
from dtrainer.distributed import slurm
from dtrainer.errors import Mistake, NonFiniteError, RankError, SaveError, StoreError, UsageError, with_notes
from dtrainer.redaction import remember

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. An error in the user's own code is raised, so that its traceback is shown.

    Args:
        argv: The command and its options. Defaults to `sys.argv[1:]`.

    Returns:
        The exit status: 0 after success, 2 after a usage error, 1 after a run that failed, and 130 after Ctrl-C.
    """
    arguments = list(sys.argv[1:] if argv is None else argv)
    slurm.set_rank_variables()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A character that the terminal's encoding lacks must not end the run.
        sys.stdout.reconfigure(errors="backslashreplace")
    if "TORCHELASTIC_ERROR_FILE" not in os.environ:
        return _run(arguments)

    # Under torchrun, `record` passes this rank's traceback on to torchrun's summary of the failure.
    from torch.distributed.elastic.multiprocessing.errors import record

    return record(_run)(arguments) or 0


def _run(arguments: list[str]) -> int:
    remember(arguments)
    is_overview = arguments in (["--help"], ["-h"], ["help"])
    command = "fit"
    if arguments and not arguments[0].startswith("-"):
        command, *arguments = arguments
    try:
        if is_overview:
            if is_first_rank():
                show(job.overview())
        elif command in options.COMMANDS:
            job.run(command, arguments)
        elif command in tools.TOOLS:
            tools.run(command, arguments)
        else:
            names = ", ".join([*options.COMMANDS, *tools.TOOLS])
            raise UsageError(
                f"{command!r} is not a command; expected one of {names}. To pass a config file, use --config FILE."
            )
    except StoreError as error:
        print_error_once(f"{error}. {error.advice}.")
        return 2
    except Mistake as error:
        print_error_once(with_notes(error))
        return 2
    except (NonFiniteError, RankError, SaveError) as error:
        print_error_once(str(error))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        show("", end="")  # Flushes the help that argparse has printed.
    return 0
