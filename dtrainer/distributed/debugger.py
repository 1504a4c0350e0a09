"""Tells whether a thread is waiting in a Python debugger. That is no stall, and Ctrl-C is then the debugger's."""

from __future__ import annotations

import signal
import sys
import traceback

FRAMES = (("/pdb.py", "interaction"), ("/pydevd.py", "do_wait_suspend"))
"""One of these functions is on the stack of a stopped thread. ipdb builds on the first, and VS Code and PyCharm on the
second."""


def has_stopped(thread_id: int | None) -> bool:
    top = sys._current_frames().get(thread_id or 0)
    codes = [frame.f_code for frame, _ in traceback.walk_stack(top)] if top else []
    return any(code.co_name == name and code.co_filename.endswith(file) for code in codes for file, name in FRAMES)


def has_taken_ctrl_c() -> bool:
    """After `continue`, pdb installs a handler of its own, so that Ctrl-C brings its prompt back."""
    pdb = sys.modules.get("pdb")
    return pdb is not None and isinstance(getattr(signal.getsignal(signal.SIGINT), "__self__", None), pdb.Pdb)
