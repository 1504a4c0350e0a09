"""Draws the main set's speeds: a panel for each workload, with a bar for each contestant."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.speed.rows import Row

OURS, PEERS = "#2f6fb5", "#a6a6a6"


def draw(rows: Sequence[Row], caption: str, path: Path) -> None:
    timed = [row for row in rows if row.per_s]
    workloads = list(dict.fromkeys(row.workload for row in timed))
    lines = max(math.ceil(len(workloads) / 2), 1)
    figure = Figure(figsize=(9, 0.4 + 1.6 * lines), layout="constrained")
    for number, workload in enumerate(workloads, 1):
        shown = sorted((row for row in timed if row.workload == workload), key=lambda row: row.per_s)
        axes = figure.add_subplot(lines, 2, number)
        colors = [OURS if row.contestant.startswith("dtrainer") else PEERS for row in shown]
        bars = axes.barh([row.contestant for row in shown], [row.per_s for row in shown], color=colors)
        axes.bar_label(bars, [f"{row.per_s:,.0f} ({row.peak_gib:.2f} GiB)" for row in shown], padding=3, fontsize=8)
        axes.set(xticks=[], xlim=(0, 1.45 * shown[-1].per_s))
        axes.set_title(f"{workload}, {shown[0].unit}/s", loc="left", fontsize=10)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(caption, fontsize=7)
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # The figures stay text.
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
