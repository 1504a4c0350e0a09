"""Compiling that the user has not asked for must not end a run, as it would on a machine without a C compiler."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from dtrainer import _compat


class CompiledOrEager:
    """Calls `compiled` until the compiler fails, and `eager` from then on. They differ only in their rounding.

    Args:
        subject: Begins the warning, as in "The loss runs".
    """

    def __init__(self, compiled: Callable[..., Any], eager: Callable[..., Any], subject: str) -> None:
        self._compiled = compiled
        self._eager = eager
        self._subject = subject
        self._has_failed = False

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if not self._has_failed:
            try:
                return self._compiled(*arguments, **keywords)
            except _compat.compiler_error() as error:
                self._has_failed = True
                reason = str(error).partition("\n")[0]
                warnings.warn(f"{self._subject} uncompiled, because the compiler fails: {reason:.200}", stacklevel=2)
        return self._eager(*arguments, **keywords)
