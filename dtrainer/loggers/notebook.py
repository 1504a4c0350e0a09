"""Progress bars in a Jupyter notebook, whose output area cannot move a cursor as a terminal does."""

from __future__ import annotations

import html
import sys
from typing import Any


def is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class NotebookBars:
    """One output of the cell, which shows all of a call's bars and is updated in place. It needs no widgets."""

    def __init__(self) -> None:
        self._bars: dict[object, tuple[str, float, float | None]] = {}
        self._output: Any = None

    def show(self, key: object, text: str, count: float, total: float | None) -> None:
        self._bars[key] = text, count, total
        self._update()

    def remove(self, key: object) -> None:
        self._bars.pop(key, None)
        self._update()

    def _update(self) -> None:
        from IPython.display import display

        content = {
            "text/html": "".join(_as_html(*bar) for bar in self._bars.values()),
            "text/plain": "\n".join(text for text, _, _ in self._bars.values()),
        }
        if self._output is None:
            self._output = display(content, raw=True, display_id=True)
        else:
            self._output.update(content, raw=True)


def _as_html(text: str, count: float, total: float | None) -> str:
    bar = f'<progress value="{count}" max="{total}" style="width:300px"></progress> ' if total else ""
    return f"<div>{bar}{html.escape(text)}</div>"
