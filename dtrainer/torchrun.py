"""`python -m dtrainer.torchrun` is torchrun, except that it exits with the status of the first rank that failed.

torchrun's own status is always 1. A scheduler then cannot tell a job that saved and stopped from one that crashed.
"""

from __future__ import annotations

import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from dtrainer.distributed.launcher import allow_more_open_files
from dtrainer.distributed.signals import STOP_SIGNALS


def main() -> int:
    allow_more_open_files()
    try:
        run.main()
    except SignalException as error:
        return 128 + error.sigval
    except ChildFailedError as error:
        status = error.get_first_failure()[1].exitcode
        if status - 128 not in STOP_SIGNALS:
            print(error, file=sys.stderr)
        # A rank that a signal ended has not saved, so that is a failure.
        return status if status > 0 else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
