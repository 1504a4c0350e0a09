"""The report, read back as a browser would parse it."""

from __future__ import annotations

import base64
import io
import json
import sys
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import dtrainer as dt
from dtrainer.launch.report import write_report
from dtrainer.report import page as layout
from dtrainer.report.curves import BUCKETS, make_curve

NONE = "\N{EN DASH}"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.builder = TreeBuilder()
        self.feed(path.read_text(encoding="utf-8"))
        self.root = self.builder.close()

    def handle_starttag(self, tag, attrs):
        self.builder.start(tag, dict(attrs))
        if tag in ("meta", "input", "img"):
            self.builder.end(tag)

    def handle_endtag(self, tag):
        self.builder.end(tag)

    def handle_data(self, data):
        self.builder.data(data)

    @property
    def figures(self):
        return {text(figure.find("figcaption")): figure for figure in self.root.iter("figure")}

    def section(self, title):
        return self.root.find(f".//section[h2='{title}']")


def text(element):
    return "".join(element.itertext()).strip()


def cells(element):
    return [[text(cell) for cell in line] for line in element.find(".//table").iter("tr")][1:]


def marks(figure):
    return {group.get("id"): group for group in figure.iter("g") if group.get("id", "").startswith("run")}


def row(step, phase="train", **metrics):
    return {"step": step, "epoch": 1, "phase": phase, "time": 1_800_000_000.0 + step, **metrics}


def launch(step=0, **config):
    return {
        "run_id": "0" * 32,
        "time": 1_800_000_000.0,
        "step": step,
        "world_size": 2,
        "device": "cpu",
        "command": ["train.py", "a b"],
        "git_commit": None,
        "versions": {"torch": "2.13.0"},
        "config": config,
    }


def make_run(folder, rows, launches=(), best_step=None):
    (folder / "checkpoints").mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    if launches:
        (folder / "launches.jsonl").write_text("".join(json.dumps(each) + "\n" for each in launches))
    if best_step is not None:
        (folder / "checkpoints" / "best.pt").symlink_to(f"step-{best_step:08d}.pt")
    return folder


def test_curves_carry_the_best_checkpoint_the_resumes_and_values_that_are_not_finite(tmp_path):
    rows = [row(10, loss=3), row(20, loss=None), row(30, loss=1.5)]
    rows += [row(30, "val", loss=6), row(10, "val", loss=7), row(20, "val", loss=5)]
    run = make_run(tmp_path / "a", rows, [launch(lr=1), launch(20, lr=2)], best_step=20)
    assert write_report([run]) == run / "report.html"
    page = Page(run / "report.html")

    assert list(page.figures) == ["loss train", "loss val"]
    assert set(marks(page.figures["loss train"])) == {
        "run0-curve",
        "run0-best",
        "run0-resumes",
        "run0-nonfinite",
    }
    assert cells(page.figures["loss val"]) == [["a", "6", "5", "7", "5"]]
    drawn = marks(page.figures["loss val"])
    star, second_point = drawn["run0-best"].find(".//use"), drawn["run0-curve"].findall(".//use")[1]
    assert (star.get("x"), star.get("y")) == (second_point.get("x"), second_point.get("y"))
    (resume,) = drawn["run0-resumes"].iter("path")
    assert resume.get("d").split()[1] == star.get("x")
    assert [line[2:] for line in cells(page.section("Launches"))] == [
        ["0", "", "train.py 'a b'"],
        ["20", "lr = 2", "train.py 'a b'"],
    ]


def test_time_is_summed_and_validation_counts_once(tmp_path):
    timing = {"sys/compute_s": 25, "sys/data_s": 10, "sys/ranks_s": 4, "sys/saving_s": 1}
    rows = [
        row(1, **timing, **{"sys/samples_per_s": 100, "sys/validation_s": 0}),
        row(1, "val", **{"sys/duration_s": 10}),
        row(2, **timing, **{"sys/samples_per_s": 300, "sys/validation_s": 10}),
        row(2, "val", **{"sys/duration_s": 10}),
    ]
    page = Page(write_report([make_run(tmp_path / "a", rows)]))
    assert cells(page.section("Where the time went")) == [
        ["a", "", "100.0 s", "50.0 s (50%)", "20.0 s (20%)", "8.0 s (8%)", "20.0 s (20%)", "2.0 s (2%)"]
    ]
    assert cells(page.root) == [["a", "2", "1", NONE, "200"]]
    assert "sys/samples_per_s train" in page.figures


def test_runs_are_overlaid_with_only_the_settings_that_differ(tmp_path):
    first = make_run(tmp_path / "a/x", [row(1, loss=1)], [launch(lr=0.1, seed=0, **{"trainer.run_dir": "a"})])
    second = make_run(tmp_path / "b/x", [row(1, loss=2, acc=1)], [launch(lr=0.2, seed=0, depth=None)])
    bare = make_run(tmp_path / "c", [])
    page = Page(write_report([first, second, bare, first]))
    assert set(marks(page.figures["loss train"])) == {"run0-curve", "run1-curve"}
    assert set(marks(page.figures["acc train"])) == {"run1-curve"}
    assert [line[0] for line in cells(page.root)] == ["a/x", "b/x", "c"]
    assert cells(page.section("Settings that differ")) == [["depth", NONE, "null"], ["lr", "0.1", "0.2"]]
    assert not (second / "report.html").exists()


def sweep(tmp_path, metric, curves, monitor=None, best_steps=(None, None, None)):
    folders = []
    for index, (values, best_step) in enumerate(zip(curves, best_steps, strict=True)):
        rows = [row(step, "val", **{metric: value, "other_loss": 1}) for step, value in enumerate(values, start=1)]
        record = launch(**{"model.lr": index / 10, "seed": 0}) | ({"monitor": monitor} if monitor else {})
        folders.append(make_run(tmp_path / f"run{index}", rows, [record], best_step))
    table = Page(write_report(folders)).root.find(".//table")
    return [[text(cell) for cell in line][1:3] for line in table.iter("tr")]


def test_a_sweep_shows_its_winner_by_the_best_score_and_not_the_last(tmp_path):
    assert sweep(tmp_path, "val_loss", [[0.5, 0.25], [0.24999, 0.9], [None]]) == [
        ["Lowest val_loss", "model.lr"],
        ["0.25", "0.0"],
        ["0.24999 winner", "0.1"],
        [NONE, "0.2"],
    ]


@pytest.mark.parametrize(("mode", "best_steps"), [("max", (None, None, None)), (None, (2, 1, 1))])
def test_the_monitor_decides_who_wins(tmp_path, mode, best_steps):
    lines = sweep(tmp_path, "score", [[1, 3], [2, 0], [3]], {"name": "score", "mode": mode}, best_steps)
    assert [line[0] for line in lines] == ["Highest score", "3 winner", "2", "3 winner"]


def test_a_run_is_compared_by_what_ranks_its_checkpoints_and_its_images_are_small(tmp_path):
    class Drawing(Line):
        def validation_step(self, batch):
            self.log_dict({"val_loss": 1.0, "score": float(self.trainer.step)})
            self.log_image("map", torch.zeros(3, 1000, 2000))

    callbacks = [dt.EarlyStopping("val_loss", patience=9), dt.KeepBest("score", mode="max")]
    loader = DataLoader(torch.randn(16, 2), 4)
    dt.Trainer(tmp_path, max_epochs=2, callbacks=callbacks, progress=False).fit(Drawing(), loader, loader)
    page = Page(write_report([tmp_path]))
    assert text(page.root.findall(".//th")[1]) == "Highest score"
    assert cells(page.root)[0][1] == "8"
    png = base64.b64decode(page.root.find(".//img").get("src").partition(",")[2])
    assert Image.open(io.BytesIO(png)).size == (640, 320)


def test_names_stay_text_and_the_page_loads_nothing(tmp_path):
    name = r'<img src="x"> $\frac{ & "é" <script>'
    first = make_run(tmp_path / name, [row(1, **{name: 1})], [{**launch(**{name: name}), "command": [name]}])
    second = make_run(tmp_path / "b", [], [launch()])
    page = Page(write_report([first, second]))
    assert cells(page.figures[f"{name} train"])[0][0] == name
    assert cells(page.section("Settings that differ")) == [[name, name, NONE]]
    assert not {element.tag for element in page.root.iter()} & {"img", "script", "link"}
    links = [v for element in page.root.iter() for k, v in element.items() if k.endswith(("href", "src"))]
    assert links and all(link.startswith("#") for link in links)


def test_a_live_run_may_have_no_rows_or_a_torn_last_line(tmp_path):
    run = make_run(tmp_path / "a", [])
    assert "No rows yet." in text(Page(write_report([run])).root)
    (run / "metrics.jsonl").write_bytes(json.dumps(row(1, loss=2)).encode() + b'\n{"step": 2, "\xc3')
    (run / "launches.jsonl").write_text('{"run_id": "01')
    assert cells(Page(write_report([run])).figures["loss train"]) == [["a", "2", "2", "2", NONE]]


def test_extreme_values_are_drawn(tmp_path):
    rows = [row(step, never=None, huge=(-1) ** step * 1.7e308, wide=10.0 ** (300 - 300 * step)) for step in range(3)]
    figures = Page(write_report([make_run(tmp_path / "a", rows, best_step=1)])).figures
    assert cells(figures["never train"])[0][1] == "not finite"
    assert cells(figures["huge train"])[0][2:4] == ["-1.7e+308", "1.7e+308"]
    assert "log scale" in text(figures["wide train"])


def test_downsampling_a_million_rows_keeps_spikes_ends_and_the_best_step():
    steps = np.arange(1.0, 1_000_001)
    values = np.random.default_rng(0).normal(size=len(steps))
    values[[123_456, 123_457, 700_000]] = 50, -50, np.nan
    curve = make_curve(steps, values, keep_step=500_123)
    assert len(curve.steps) <= 2 * BUCKETS + 3
    assert {1, 123_457, 123_458, 500_123, 1_000_000} <= set(curve.steps)
    assert np.array_equal(curve.values, values[curve.steps.astype(int) - 1])
    assert list(curve.nonfinite_steps) == [700_001]
    middles, means = curve.trend
    assert means[0] == pytest.approx(values[:5000].mean()) and middles[0] == 2500.5
    assert curve.total == pytest.approx(np.nansum(values))


def test_a_long_run_makes_a_small_page(tmp_path):
    rows = (row(step, loss=77 if step == 12_345 else step * 7919 % 13) for step in range(1, 50_001))
    path = write_report([make_run(tmp_path / "a", rows)])
    assert path.stat().st_size < 50_000
    assert cells(Page(path).figures["loss train"])[0][2:4] == ["0", "77"]


@pytest.mark.parametrize(
    "line",
    ["{oops", "[1]", '{"phase": "train"}', json.dumps(row(2, "other")), json.dumps(row(2, loss="low"))],
)
def test_a_damaged_line_is_named(tmp_path, line):
    (tmp_path / "metrics.jsonl").write_text(f"{json.dumps(row(1, loss=1))}\n{line}\n")
    with pytest.raises(ValueError, match=r"Line 2 of .*metrics\.jsonl is damaged; expected"):
        write_report([tmp_path])


@pytest.mark.parametrize("folder", ["logs", "logs/version_0"])
def test_a_folder_of_lightnings_loggers_is_recognized(tmp_path, folder):
    (tmp_path / "logs/version_0").mkdir(parents=True)
    with pytest.raises(ValueError, match=r"Lightning's loggers.*dtrainer\.lightning\.adapt"):
        write_report([tmp_path / folder])


def test_wrong_folders_are_refused_with_advice(tmp_path):
    run = make_run(tmp_path / "a", [])
    with pytest.raises(ValueError, match="expected a list of run folders"):
        write_report([])
    with pytest.raises(ValueError, match="typo is not a folder"):
        write_report([run, tmp_path / "typo"])
    with pytest.raises(ValueError, match=r"has no metrics\.jsonl.*It contains these runs: .*/a$"):
        write_report([tmp_path])
    (run / "report.html").mkdir()
    with pytest.raises(ValueError, match="Could not write"):
        write_report([run])
    assert not list(run.glob(".*report*"))


def test_a_missing_library_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ValueError, match=r"\[report\]"):
        write_report([make_run(tmp_path / "a", [])])


class Line(dt.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", self.net(batch).square().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def test_a_trainers_own_folder_fills_every_part(tmp_path):
    dt.seed_everything(0)
    model, loader = Line(), DataLoader(torch.randn(16, 2), 4)
    for epochs in (1, 2):
        trainer = dt.Trainer(tmp_path, max_epochs=epochs, callbacks=[dt.KeepBest("val_loss")], progress=False)
        trainer.fit(model, loader, loader)
    page = Page(write_report([tmp_path]))
    assert cells(page.root)[0][2:5] == ["8", "2", "step 8"]
    assert set(marks(page.figures["val_loss val"])) == {"run0-curve", "run0-best", "run0-resumes"}
    assert "sys/samples_per_s train" in page.figures
    parts = {text(cell) for cell in page.section("Where the time went").iter("th")}
    assert {"Computing", "Waiting for data", "Validating", "Saving"} <= parts
    assert cells(page.section("Launches"))[1][2:4] == ["4", "trainer.max_epochs = 2"]


def test_metrics_beyond_a_phases_limit_of_charts_are_listed_in_a_table(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "MAX_CHARTS", 2)
    rows = [row(step, **{f"<m{n}>": n / step for n in range(2000)}) for step in (1, 2)]
    page = Page(write_report([make_run(tmp_path / "a", [*rows, row(2, "val", val_loss=1.0)], best_step=1)]))
    assert list(page.figures) == ["<m0> train", "<m1> train", "val_loss val"]
    others = cells(page.section("Metrics").find("div/div[@class='table']"))
    assert len(others) == 1998
    assert others[1] == ["<m3>", "train", "a", "1.5", "1.5", "3", "3"]


def test_a_report_replaces_only_an_earlier_report(tmp_path):
    folder = make_run(tmp_path / "a\nb", [])
    write_report([folder])
    path = write_report([folder, make_run(tmp_path / "c", [])])
    assert text(Page(path).root.find(".//h1")) == "2 runs"

    path.write_bytes(edited := path.read_bytes().replace(b"2 runs</h1>", b"My notes</h1>"))
    with pytest.raises(ValueError, match="did not write it"):
        write_report([folder])
    assert path.read_bytes() == edited
    path.write_text("<!doctype html><title>My results</title>")
    with pytest.raises(ValueError, match="did not write it"):
        write_report([folder])
    assert path.read_text() == "<!doctype html><title>My results</title>"
    with pytest.raises(ValueError, match="is a URL"):
        write_report([folder, "gs://bucket/a"])
