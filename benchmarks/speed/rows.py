"""The main set's figures: their arithmetic, and their forms as text and as Markdown."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.speed.entries import Entry
from benchmarks.speed.flops import Cost
from benchmarks.speed.turns import Outcome


@dataclass(frozen=True)
class Row:
    """One contestant on one workload. If it has a `problem`, it has no speed."""

    workload: str
    contestant: str
    unit: str
    """What `per_s` and `per_step` count: "samples" or "tokens"."""
    problem: str | None = None
    per_s: float | None = None
    mfu: float | None = None
    peak_gib: float | None = None
    first_step_s: float | None = None
    step_ms: float | None = None
    per_step: float | None = None
    timed_steps: int | None = None


def make_row(entry: Entry, unit: str, outcome: Outcome, cost: Cost | None, peak_tflops: float | None) -> Row:
    if outcome.problem:
        return Row(entry.workload, entry.contestant, unit, outcome.problem, first_step_s=outcome.first_step_s)
    lengths = outcome.result["lengths"]
    seconds = outcome.result["seconds"]
    steps = outcome.result["steps"]
    mfu = None
    if cost and peak_tflops:
        mfu = cost.flops(lengths) / seconds / (peak_tflops * 1e12)
    return Row(
        entry.workload,
        entry.contestant,
        unit,
        per_s=sum(lengths) / seconds,
        mfu=mfu,
        peak_gib=outcome.result["peak_gib"],
        first_step_s=outcome.first_step_s,
        step_ms=seconds / steps * 1e3,
        per_step=sum(lengths) / steps,
        timed_steps=steps,
    )


def _speed(row: Row) -> str:
    return f"{row.per_s:,.0f}" if row.per_s >= 100 else f"{row.per_s:.1f}"


def as_text(rows: Sequence[Row]) -> str:
    """Return a table with a line for each row."""
    lines = [f"{'Workload':<18}{'Contestant':<27}{'Speed':>19}{'Step':>13}{'MFU':>7}{'Peak':>11}{'First step':>12}"]
    for row in rows:
        names = f"{row.workload:<18}{row.contestant:<27}"
        if row.problem:
            lines.append(names + row.problem)
            continue
        mfu = "" if row.mfu is None else f"{row.mfu:.1%}"
        speed = f"{_speed(row)} {row.unit}/s"
        figures = f"{speed:>19}{row.step_ms:>10,.2f} ms{mfu:>7}{row.peak_gib:>7.2f} GiB{row.first_step_s:>10.1f} s"
        lines.append(names + figures)
    return "\n".join(lines)


def _cell(row: Row) -> str:
    if row.problem:
        return row.problem.replace("|", r"\|")
    details = [f"{row.peak_gib:.2f} GiB", f"{row.first_step_s:.0f} s"]
    if row.mfu is not None:
        details.insert(0, f"{row.mfu:.1%} MFU")
    return f"{_speed(row)} ({', '.join(details)})"


def as_markdown(rows: Sequence[Row]) -> str:
    """Return a table with a line for each workload and a column for each contestant."""
    contestants = list(dict.fromkeys(row.contestant for row in rows))
    units = {row.workload: row.unit for row in rows}
    cells = {(row.workload, row.contestant): _cell(row) for row in rows}
    lines = ["| | " + " | ".join(f"`{name}`" for name in contestants) + " |", "|---" * (1 + len(contestants)) + "|"]
    for workload, unit in units.items():
        line = [f"`{workload}`, {unit}/s", *(cells.get((workload, name), "") for name in contestants)]
        lines.append("| " + " | ".join(line) + " |")
    return "\n".join(lines)
