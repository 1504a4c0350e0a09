"""Lays out the report's HTML. `render_page` lists the sections in order."""

from __future__ import annotations

import base64
import io
import itertools
import json
import math
import shlex
from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timezone
from typing import Any

from PIL import Image

from dtrainer.metrics.media import Media
from dtrainer.report.charts import draw_chart, run_color
from dtrainer.report.markup import Html, table, tag
from dtrainer.report.runs import PHASES, MetricKey, RunHistory
from dtrainer.report.scores import Scores, compare
from dtrainer.report.style import CSS

MAX_CHARTS = 50
"""The number of charts for each phase in a section. Drawing is slow, so further metrics are only listed in a table."""
MAX_SETTINGS = 6
"""In the table of runs. "Settings that differ" has all."""
THUMBNAIL_PIXELS = 640
"""The longer side of an image in the page, which is its size after a click."""
VALUE_COLUMNS = ("last", "min", "max", "at \N{BLACK STAR}")
MISSING = "\N{EN DASH}"
THROUGHPUT = ("train", "sys/samples_per_s")
TIME_PARTS = (
    ("Computing", ("train", "sys/compute_s"), "#4c9f70"),
    ("Waiting for data", ("train", "sys/data_s"), "#e8a33d"),
    ("Waiting for other ranks", ("train", "sys/ranks_s"), "#c8553d"),
    ("Validating", ("val", "sys/duration_s"), "#5b8fc7"),
    ("Saving", ("train", "sys/saving_s"), "#8e6bb0"),
    ("Testing", ("test", "sys/duration_s"), "#8a8a8a"),
)
"""The label, metric and color of each part of "Where the time went"."""
LEGEND = (
    "\N{BLACK STAR} best checkpoint \N{MIDDLE DOT} dotted line: a resume \N{MIDDLE DOT} "
    "\N{MULTIPLICATION SIGN} a value that is not finite \N{MIDDLE DOT} "
    "a long curve is drawn pale, with a smoothed line over it"
)


def render_page(runs: Sequence[RunHistory]) -> str:
    """Return the whole HTML document."""
    title = runs[0].name if len(runs) == 1 else f"{len(runs)} runs"
    metrics, system_metrics = _keys_to_chart(runs)
    # The page has no scripts, so CSS hides the curves of a run whose checkbox is unticked.
    hide_unticked = "".join(
        f'body:has(#show{index}:not(:checked)) [id^="run{index}-"] {{ display: none; }}\n' for index in range(len(runs))
    )
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title} - dtrainer report"),
        tag("style", Html(CSS + hide_unticked)),
    )
    body = tag(
        "body",
        tag("h1", title),
        tag("p", f"Written {_utc(datetime.now().timestamp())}."),
        _overview(runs),
        _differences(runs),
        _section("Metrics", tag("p", LEGEND if metrics else "No rows yet."), _charts(runs, metrics)),
        _section("Texts and images", *_media(runs)),
        _section("Where the time went", _time_spent(runs), *_goodput(runs)),
        _section("Throughput and machine", _charts(runs, system_metrics)),
        _section("Launches", _launches(runs), _all_settings(runs)),
    )
    return "<!doctype html>\n" + tag("html", head, body, lang="en") + "\n"


def _keys_to_chart(runs: Sequence[RunHistory]) -> tuple[list[MetricKey], list[MetricKey]]:
    """Return the model's metrics and the `sys/` metrics, each by phase. `lr` comes last, and the throughput first."""

    def order(key: MetricKey) -> tuple[bool, bool, int]:
        phase, name = key
        return key != THROUGHPUT, name == "lr", PHASES.index(phase)

    metrics, system_metrics = [], []
    distinct_keys = dict.fromkeys(key for run in runs for key in run.curves)
    for phase, name in sorted(distinct_keys, key=order):
        if name.startswith("sys/"):
            system_metrics.append((phase, name))
        elif name not in ("step", "epoch"):
            metrics.append((phase, name))
    return metrics, system_metrics


def _section(title: str, *parts: Html | None) -> Html:
    """Return a titled section, or nothing if all of its parts are empty."""
    present = [part for part in parts if part]
    return tag("section", tag("h2", title), *present) if present else Html()


def _overview(runs: Sequence[RunHistory]) -> Html:
    """Return the table of runs, with the checkbox that shows or hides each."""

    def latest(run: RunHistory, column: str) -> str:
        ends = [curve.last for (_, name), curve in run.curves.items() if name == column]
        return _unbroken(f"{max(ends):,.0f}") if ends else MISSING

    scores = compare(runs)
    settings = [_settings(run.launches[-1]) if run.launches else {} for run in runs]
    differing = _differing([each for each in settings if each])
    # The model's and the data's settings come first.
    names = sorted(differing, key=lambda name: not name.startswith(("model.", "data.", "hparams.")))[:MAX_SETTINGS]
    rows = []
    for index, run in enumerate(runs):
        checkbox = tag("input", type="checkbox", id=f"show{index}", checked="")
        row: list[str] = [tag("label", checkbox, " ", _run_label(index, run))]
        if scores:
            row.append(_score(scores, index))
        row += [_setting(settings[index].get(name, MISSING)) for name in names]
        row += [latest(run, "step"), latest(run, "epoch")]
        row.append(MISSING if run.best_step is None else _unbroken(f"step {run.best_step:,}"))
        row.append(_number(run.curves[THROUGHPUT].median) if THROUGHPUT in run.curves else MISSING)
        rows.append(row)
    score_header = [f"{'Lowest' if scores.mode == 'min' else 'Highest'} {scores.metric}"] if scores else []
    return table(["Run", *score_header, *names, "Step", "Epoch", "Best checkpoint", "Samples/s (median)"], rows)


def _score(scores: Scores, index: int) -> str:
    """Close scores get more digits, so that the reader sees why one has won."""
    distinct = {each for each in scores.best if each is not None}
    digits = next(
        digits for digits in range(4, 18) if len({f"{each:.{digits}g}" for each in distinct}) == len(distinct)
    )
    score = scores.best[index]
    text = MISSING if score is None else f"{score:.{digits}g}"
    return (
        tag("strong", text, " ", tag("span", "winner"), class_="winner") if scores.is_winner(index) else _unbroken(text)
    )


def _setting(text: str) -> Html:
    return tag("span", text, class_="setting", title=text)


def _unbroken(text: str) -> Html:
    return tag("span", text, class_="unbroken")


def _charts(runs: Sequence[RunHistory], keys: Sequence[MetricKey]) -> Html | None:
    """Return a chart for each phase's first `MAX_CHARTS` metrics, and one table for the others."""
    figures, other_rows = [], []
    num_charts: Counter[str] = Counter()
    for key in keys:
        phase, name = key
        if num_charts[phase] < MAX_CHARTS:
            num_charts[phase] += 1
            figures.append(_figure(runs, key))
        else:
            other_rows += [[name, phase, *row] for row in _value_rows(runs, key)]
    charts = tag("div", *figures, class_="charts")
    if not other_rows:
        return charts if figures else None
    note = f"Each phase has at most {MAX_CHARTS} charts. These are the other {len(keys) - len(figures):,} metrics."
    return tag("div", charts, tag("p", note), table(["Metric", "Phase", "Run", *VALUE_COLUMNS], other_rows))


def _figure(runs: Sequence[RunHistory], key: MetricKey) -> Html:
    """Return one metric's chart, with a table of its values below it."""
    phase, name = key
    return tag(
        "figure",
        tag("figcaption", name, " ", tag("small", phase)),
        Html(draw_chart(runs, key)),
        table(["", *VALUE_COLUMNS], _value_rows(runs, key)),
    )


def _value_rows(runs: Sequence[RunHistory], key: MetricKey) -> list[list[str]]:
    """Return a row for each run that has the metric, with the run's label and the `VALUE_COLUMNS`."""
    rows = []
    for index, run in enumerate(runs):
        if curve := run.curves.get(key):
            values = curve.values
            low, high = (values.min(), values.max()) if len(values) else (math.nan, math.nan)
            at_best = values[curve.steps == run.best_step]
            best = _number(at_best[0]) if len(at_best) else MISSING
            rows.append([_run_label(index, run), _number(curve.last), _number(low), _number(high), best])
    return rows


def _media(runs: Sequence[RunHistory]) -> list[Html]:
    """Return a heading and a row of figures for each name of each run."""
    parts = []
    for index, run in enumerate(runs):
        for (name, phase), items in itertools.groupby(run.media, lambda item: (item.name, item.phase)):
            parts.append(tag("h3", name, " ", tag("small", phase, " ", _run_label(index, run))))
            media = list(items)
            layout = "charts" if media[0].kind == "text" else "images"
            parts.append(tag("div", *map(_media_figure, media), class_=layout))
    return parts


def _media_figure(item: Media) -> Html:
    if item.kind == "text":
        content = tag("pre", item.data.decode(errors="replace"))
    else:
        source = f"data:image/png;base64,{base64.b64encode(_thumbnail(item.data)).decode()}"
        content = tag("img", src=source, alt=item.name, tabindex="0")
    return tag("figure", tag("figcaption", f"step {item.step:,}"), content)


def _thumbnail(png: bytes) -> bytes:
    """A damaged file is left to the browser, which shows its name."""
    smaller = io.BytesIO()
    try:
        image = Image.open(io.BytesIO(png))
        if max(image.size) <= THUMBNAIL_PIXELS:
            return png
        image.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
        image.save(smaller, "png")
    except OSError:
        return png
    return smaller.getvalue()


def _time_spent(runs: Sequence[RunHistory]) -> Html | None:
    """Return a table with a stacked bar for each run that has timings."""
    parts = [(label, key, color) for label, key, color in TIME_PARTS if any(key in run.curves for run in runs)]
    rows = []
    for index, run in enumerate(runs):
        seconds = [run.curves[key].total if key in run.curves else 0.0 for _, key, _ in parts]
        if (total_s := sum(seconds)) > 0:
            slices = (
                tag("span", title=label, style=f"width:{part_s / total_s:.2%};background:{color}")
                for (label, _, color), part_s in zip(parts, seconds, strict=True)
            )
            durations = [_unbroken(f"{_duration(part_s)} ({part_s / total_s:.0%})") for part_s in seconds]
            rows.append(
                [_run_label(index, run), tag("div", *slices, class_="bar"), _unbroken(_duration(total_s)), *durations]
            )
    header = ["Run", "", "Total", *(_with_swatch(color, label) for label, _, color in parts)]
    return table(header, rows) if rows else None


def _goodput(runs: Sequence[RunHistory]) -> list[Html]:
    timed = [(index, run) for index, run in enumerate(runs) if run.goodput.wall_s]
    return [tag("p", _run_label(index, run), f": over all launches, {run.goodput}.") for index, run in timed]


def _differences(runs: Sequence[RunHistory]) -> Html:
    """Return the section that compares the settings of the runs' last launches."""
    settings = [_settings(run.launches[-1]) for run in runs if run.launches]
    if len(settings) < 2:
        return Html()
    names = _differing(settings)
    return _section("Settings that differ", _settings_table(runs, names) if names else tag("p", "None."))


def _all_settings(runs: Sequence[RunHistory]) -> Html | None:
    names = sorted({name for run in runs if run.launches for name in _settings(run.launches[-1])})
    return tag("details", tag("summary", "All settings"), _settings_table(runs, names)) if names else None


def _settings_table(runs: Sequence[RunHistory], names: Sequence[str]) -> Html:
    columns = {_run_label(index, run): _settings(run.launches[-1]) for index, run in enumerate(runs) if run.launches}
    rows = ([name, *(settings.get(name, MISSING) for settings in columns.values())] for name in names)
    return table(["Setting", *columns], rows)


def _launches(runs: Sequence[RunHistory]) -> Html | None:
    """Return a table of all launches, with the settings that each changed from the launch before it."""
    rows = []
    for index, run in enumerate(runs):
        previous: dict[str, str] = {}
        for launch in run.launches:
            settings = _settings(launch)
            changed_names = _differing([previous, settings]) if previous else []
            changed = [tag("div", f"{name} = {settings.get(name, MISSING)}") for name in changed_names]
            command = tag("code", shlex.join(map(str, launch.get("command") or ())))
            started = _utc(launch["time"]) if "time" in launch else MISSING
            rows.append([_run_label(index, run), started, f"{launch['step']:,}", tag("div", *changed), command])
            previous = settings
    return table(["Run", "Started", "From step", "Changed", "Command"], rows) if rows else None


def _settings(launch: dict[str, Any]) -> dict[str, str]:
    """Return a launch's config, hardware and versions as text, by name."""
    settings = {
        **launch.get("config", {}),
        **{name: launch[name] for name in ("world_size", "device", "git_commit") if name in launch},
        **{f"versions.{name}": version for name, version in launch.get("versions", {}).items()},
    }
    return {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)
        for name, value in settings.items()
    }


def _differing(settings: Sequence[dict[str, str]]) -> list[str]:
    """Return the names whose values are not the same everywhere, except run_dir, in which runs always differ."""
    names = {name for each in settings for name in each} - {"trainer.run_dir"}
    return sorted(name for name in names if len({each.get(name) for each in settings}) > 1)


def _run_label(index: int, run: RunHistory) -> Html:
    return _with_swatch(run_color(index), run.name)


def _with_swatch(color: str, text: str) -> Html:
    return tag("span", tag("span", class_="swatch", style=f"background:{color}"), text)


def _number(value: float) -> str:
    if not math.isfinite(value):
        return _unbroken("not finite")
    return _unbroken(f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}")


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _utc(time_s: float) -> str:
    return f"{datetime.fromtimestamp(time_s, timezone.utc):%Y-%m-%d %H:%M} UTC"
