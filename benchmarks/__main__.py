"""Measures the speed, MFU, peak memory and time to the first step of dtrainer and its peers."""

from __future__ import annotations

import argparse
import json
import math
import signal
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks import machine
from benchmarks.costs import parts
from benchmarks.speed import entries, rows, run
from benchmarks.speed.language_workloads import LANGUAGE

GPU_BUDGET_S = 510
"""This leaves 30 s of nine minutes for this process's own start and end."""


def positive(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"{text} is not a number above 0")
    return float(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*entries.LINEUPS, *parts.PARTS],
        metavar="NAME",
        help=f"workloads of the main set ({', '.join(entries.LINEUPS)}) or other parts ({', '.join(parts.PARTS)}). "
        f"By default all workloads but {', '.join(entries.ONLY_BY_NAME)}, and on the CPU also tiny",
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], help="by default a GPU if there is one")
    parser.add_argument("--markdown", action="store_true", help="print the results as the manual's tables")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results to this file")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the main set, as an .svg or a .png")

    main_set = parser.add_argument_group("the main set")
    main_set.add_argument(
        "--contestants",
        nargs="+",
        choices=entries.CONTESTANT_NAMES,
        metavar="NAME",
        help=f"in place of each workload's default ones: {', '.join(entries.CONTESTANT_NAMES)}",
    )
    main_set.add_argument("--seconds", type=positive, default=2, help="how long each contestant is timed (default 2)")
    main_set.add_argument("--limit", type=positive, default=150, help="seconds for one contestant (default 150)")
    main_set.add_argument("--budget", type=positive, help=f"seconds for all (default {GPU_BUDGET_S} on a GPU)")
    main_set.add_argument("--jobs", type=int, default=machine.cores(), help="how many contestants prepare at once")
    main_set.add_argument("--peak-tflops", type=positive, help="the device's peak, for the MFU, if it is not known")
    main_set.add_argument("--keep", type=Path, metavar="FOLDER", help="keep inputs and logs in this new folder")

    others = parser.add_argument_group("the other parts")
    others.add_argument("--ranks", nargs="+", type=int, help="in place of each part's own numbers of ranks")
    others.add_argument("--rounds", type=int, default=7, help="how many times each trainer runs (default 7)")

    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be 2 or more, to compute quartiles")
    if options.jobs < 1:
        parser.error("--jobs must be 1 or more")
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists; expected a new folder for --keep")
    for flag, path in (("--json", options.json), ("--chart", options.chart)):
        if path and not path.parent.is_dir():
            parser.error(f"{path.parent} is no folder, so {flag} cannot write there")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and PyTorch sees none")
    if options.device is None:
        options.device = "cuda" if torch.cuda.is_available() else "cpu"
    if options.only is None:
        options.only = [name for name in entries.LINEUPS if name not in entries.ONLY_BY_NAME]
        if options.device == "cpu" and not options.contestants:
            options.only.append("tiny")

    workloads = [name for name in entries.LINEUPS if name in options.only]
    options.entries = entries.choose(workloads, options.contestants, options.device)
    if options.contestants and not options.entries:
        parser.error("none of the chosen workloads has any of these contestants")
    return options


def run_main_set(options: argparse.Namespace) -> list[rows.Row]:
    device = torch.device(options.device)
    budget_s = options.budget or (GPU_BUDGET_S if device.type == "cuda" else math.inf)
    deadline = time.monotonic() + budget_s
    peak_tflops = options.peak_tflops
    if peak_tflops is None and device.type == "cuda":
        from dtrainer.recipes import throughput

        peak_tflops = throughput.peak_tflops(device, "bf16")
    with tempfile.TemporaryDirectory() as scratch:
        settings = run.Settings(
            device,
            folder=Path(options.keep or scratch).resolve(),
            jobs=options.jobs,
            timed_s=options.seconds,
            limit_s=options.limit,
            deadline=deadline,
            peak_tflops=peak_tflops,
        )
        return run.run(options.entries, settings)


def print_rows(results: list[rows.Row], as_markdown: bool) -> None:
    everyday = [row for row in results if row.workload not in LANGUAGE["cpu"]]
    language = [row for row in results if row.workload in LANGUAGE["cpu"]]
    for table in filter(None, [everyday, language]):
        print()
        print(rows.as_markdown(table) if as_markdown else rows.as_text(table), flush=True)


def main() -> None:
    options = parse_options()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the contestants are ended too.
    description = machine.describe(torch.device(options.device))
    caption = ", ".join(f"{name} {value}" for name, value in description.items())
    print(caption, flush=True)

    results = run_main_set(options) if options.entries else []
    print_rows(results, options.markdown)
    if options.chart:
        from benchmarks.speed import chart

        chart.draw(results, caption, options.chart)
    report = {"machine": description, "rows": [asdict(row) for row in results], "parts": {}}
    try:
        for name in (name for name in parts.PARTS if name in options.only):
            print()
            report["parts"][name] = []
            for figure in parts.PARTS[name](parts.Options(options.device, options.ranks, options.rounds)):
                print(f"- {figure}" if options.markdown else figure, flush=True)
                report["parts"][name].append(asdict(figure))
    finally:  # A part that fails must not lose the figures before it.
        if options.json:
            options.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
