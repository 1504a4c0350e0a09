"""Builds HTML. Every string is escaped unless it is marked as `Html`."""

from __future__ import annotations

import html
from collections.abc import Iterable


class Html(str):
    """A string that is already HTML, which `tag` does not escape."""


def tag(name: str, /, *children: object, **attributes: str) -> Html:
    """Return an element, as in `tag("p", "a < b", class_="note")`. An attribute's trailing underscore is dropped."""
    pairs = "".join(f' {key.rstrip("_")}="{html.escape(value)}"' for key, value in attributes.items())
    if name in ("img", "input", "meta"):
        return Html(f"<{name}{pairs}>")
    inner = "".join(child if isinstance(child, Html) else html.escape(str(child)) for child in children)
    return Html(f"<{name}{pairs}>{inner}</{name}>")


def table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> Html:
    """Return a table that scrolls sideways if it is too wide."""
    head = tag("tr", *(tag("th", cell) for cell in header))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", head, *body), class_="table")
