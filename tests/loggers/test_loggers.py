"""The background logger, and each built-in logger against its real library."""

from __future__ import annotations

import contextlib
import http.server
import io
import json
import math
import os
import pickle
import random
import signal
import struct
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import dtrainer as dt
from dtrainer.loggers import Logger, MLflowLogger, RunInfo, TensorBoardLogger, WandbLogger, background, library
from dtrainer.loggers.background import BackgroundLogger
from dtrainer.metrics.media import Media

RUN_ID = "0123456789abcdef" * 2
BUILT_IN = {"tensorboard": TensorBoardLogger, "mlflow": MLflowLogger, "wandb": WandbLogger}

# A logger's failure is only a warning, and would otherwise go unseen.
pytestmark = pytest.mark.filterwarnings("error:.*The run continues")


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
            patch.delenv(name)
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_SILENT", "true")
        for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp("wandb")))
        yield
        if "wandb" in sys.modules:
            sys.modules["wandb"].teardown()


@pytest.fixture
def run_dir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "my run"
    folder.mkdir()
    return folder


def row(step, phase="train", **metrics):
    return {"step": step, "epoch": 1, "phase": phase, "time": 1_800_000_000.0 + step, **metrics}


def open_background(logger, run_dir=Path("unused"), resumed_step=0, config=None, run_id=RUN_ID):
    return BackgroundLogger(logger, RunInfo(run_dir, run_id, resumed_step, config or {}))


def send(logger, rows, *args, **kwargs):
    running = open_background(logger, *args, **kwargs)
    for each in rows:
        running.put(each)
    running.close()


class Recorder(Logger):
    """Notes its calls, raises in the one named, and takes a row only while the gate is open."""

    def __init__(self, fails_in=None):
        self.calls, self.threads, self.fails_in = [], [], fails_in
        self.gate, self.at_gate = threading.Event(), threading.Event()
        self.gate.set()

    def note(self, call):
        self.calls.append(call)
        self.threads.append(threading.current_thread())
        if call == self.fails_in:
            raise OSError("no space left")

    def prepare(self):
        self.note("prepare")

    def start(self, run):
        self.note("start")

    def log_row(self, row):
        self.at_gate.set()
        self.gate.wait()
        self.note(row["step"])

    def close(self):
        self.note("close")


def test_calls_come_in_order_and_only_prepare_is_on_the_training_thread():
    logger = Recorder()
    send(logger, [row(1), row(2)])
    assert logger.calls == ["prepare", "start", 1, 2, "close"]
    assert [thread is threading.current_thread() for thread in logger.threads] == [True] + [False] * 4


@pytest.mark.parametrize(
    ("fails_in", "calls"),
    [
        ("prepare", ["prepare"]),
        ("start", ["prepare", "start"]),
        (1, ["prepare", "start", 1, 2, "close"]),
        ("close", ["prepare", "start", 1, 2, "close"]),
    ],
)
def test_a_failure_is_one_warning_and_the_next_call_tries_again(fails_in, calls):
    logger = Recorder(fails_in)
    for _ in range(2):
        with pytest.warns(UserWarning, match="Recorder failed with OSError: no space left") as caught:
            send(logger, [row(1), row(2)])
        assert len(caught) == 1
    assert logger.calls == calls * 2


def test_a_slow_logger_blocks_nobody_and_misses_rows_past_the_limit(monkeypatch):
    monkeypatch.setattr(background, "MAX_WAITING_ROWS", 2)
    logger = Recorder()
    logger.gate.clear()
    running = open_background(logger)
    running.put(row(1))
    logger.at_gate.wait()
    running.put(row(2))
    running.put(row(3))
    with pytest.warns(UserWarning, match="2 rows behind"):
        running.put(row(4))
    logger.gate.set()
    running.close()
    assert logger.calls[2:] == [1, 2, 3, "close"]


def test_a_stuck_logger_is_left_behind_and_gets_no_second_thread(monkeypatch):
    monkeypatch.setattr(background, "CLOSE_TIMEOUT_S", 0.05)
    logger = Recorder()
    logger.gate.clear()
    with pytest.warns(UserWarning, match="did not respond"):
        send(logger, [row(1)])
    with pytest.warns(UserWarning, match="still busy"):
        send(logger, [row(2)])
    logger.at_gate.wait()
    logger.gate.set()
    logger.threads[1].join()
    assert logger.calls == ["prepare", "start", 1, "close"]


def test_construction_imports_no_library_and_writes_nothing(tmp_path):
    script = (
        "import sys, dtrainer.loggers as loggers\n"
        "made = [loggers.TensorBoardLogger(), loggers.MLflowLogger(), loggers.WandbLogger()]\n"
        "print([each.native for each in made], {'tensorboard', 'mlflow', 'wandb'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.strip() == "[None, None, None] set()", done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("extra", BUILT_IN)
def test_a_missing_library_names_its_extra(extra, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(ImportError, match=rf"pip install '\.\[{extra}\]'"):
        BUILT_IN[extra]()


def test_a_wrong_wandb_mode_is_refused():
    with pytest.raises(ValueError, match="mode='ofline'"):
        WandbLogger(mode="ofline")


class SlowToOpen(TensorBoardLogger):
    def __init__(self):
        super().__init__()
        self.gate = threading.Event()

    def _open(self, run):
        self.gate.wait()
        return super()._open(run)


def test_native_waits_for_the_start_and_is_none_outside_a_call(run_dir):
    logger = SlowToOpen()
    assert logger.native is None
    running = open_background(logger, run_dir)
    with ThreadPoolExecutor(1) as pool:
        native = pool.submit(lambda: logger.native)
        threading.Timer(0.05, logger.gate.set).start()
        assert native.result().log_dir == str(run_dir / "tensorboard")
    running.close()
    assert logger.native is None


def test_native_gives_up_once_on_a_start_that_hangs(run_dir, monkeypatch):
    monkeypatch.setattr(library, "START_TIMEOUT_S", 0.01)
    logger = SlowToOpen()
    running = open_background(logger, run_dir)
    with pytest.warns(UserWarning, match="has not started"):
        assert logger.native is None
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert logger.native is None
    logger.gate.set()
    running.close()


def test_native_is_none_after_a_failed_start(run_dir):
    (run_dir / "tensorboard").write_text("a file in the folder's place")
    logger = TensorBoardLogger()
    running = open_background(logger, run_dir)
    assert logger.native is None
    with pytest.warns(UserWarning, match="TensorBoardLogger failed with"):
        running.close()


def crash_and_resume(logger, run_dir):
    """Steps 1 to 3, a resume from step 2 with another rate, and a validation of step 1's checkpoint."""

    def generators():
        return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))

    before = generators()
    rows = [row(1, loss=4.0), row(2, loss=3.0), row(2, "val", loss=8.0, val_acc=0.5), row(3, loss=99.0)]
    send(logger, rows, run_dir, 0, {"model.lr": 0.1, "model.sizes": [2, 3], "trainer.seed": None})
    rows = [row(3, loss=2.0), row(4, loss=math.nan), row(4, "val", val_acc=0.75, **{"top@5": 1.0})]
    send(logger, rows, run_dir, 2, {"model.lr": 0.2, "model.sizes": [2, 3], "trainer.seed": None})
    send(logger, [row(1, "val", val_acc=0.25)], run_dir, None)
    assert generators() == before
    assert list(Path.cwd().iterdir()) == [run_dir]


def tensorboard_events(folder):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    return EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()


def tensorboard_curve(folder, name):
    from tensorboard.util.tensor_util import make_ndarray

    return [(e.step, make_ndarray(e.tensor_proto).item()) for e in tensorboard_events(folder).Tensors(name)]


def test_tensorboard_drops_rows_lost_in_a_crash_and_keeps_evaluation_apart(run_dir):
    from tensorboard.plugins.hparams import metadata

    crash_and_resume(TensorBoardLogger(), run_dir)
    folder = run_dir / "tensorboard"
    *finite, (_, last) = tensorboard_curve(folder, "loss")
    assert finite == [(1, 4.0), (2, 3.0), (3, 2.0)] and math.isnan(last)
    assert tensorboard_curve(folder, "val/loss") == [(2, 8.0)]
    assert tensorboard_curve(folder, "val_acc") == [(2, 0.5), (4, 0.75)]
    assert tensorboard_curve(folder / "evaluation", "val_acc") == [(1, 0.25)]
    configs = tensorboard_curve(folder, "config/text_summary")
    assert [(step, json.loads(text)["model.lr"]) for step, text in configs] == [(0, 0.1), (2, 0.2)]
    content = tensorboard_events(folder).PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    assert metadata.parse_session_start_info_plugin_data(content).hparams["model.lr"].number_value == 0.1


def test_tensorboard_reads_the_files_of_one_second_in_the_order_of_the_launches(run_dir, monkeypatch):
    from tensorboard.summary.writer import event_file_writer

    from dtrainer.loggers import tensorboard

    clock = mock.Mock()
    clock.time = lambda: 1_800_000_000 + clock.sleep.call_count
    monkeypatch.setattr(event_file_writer, "time", clock)
    monkeypatch.setattr(tensorboard, "time", clock)
    monkeypatch.setattr(event_file_writer, "_global_uid", event_file_writer.AtomicCounter(9))
    crash_and_resume(TensorBoardLogger(), run_dir)
    assert tensorboard_curve(run_dir / "tensorboard", "val_acc") == [(2, 0.5), (4, 0.75)]
    assert len(list(run_dir.glob("tensorboard/events*"))) == 2


def test_tensorboard_runs_of_one_name_stay_apart_in_a_shared_folder(run_dir, tmp_path):
    for digit in "12":
        logger = TensorBoardLogger(str(tmp_path / "board"))
        send(logger, [row(1, loss=float(digit))], run_dir, run_id=digit * 32)
    assert tensorboard_curve(tmp_path / "board" / "my run-11111111", "loss") == [(1, 1.0)]
    assert tensorboard_curve(tmp_path / "board" / "my run-22222222", "loss") == [(1, 2.0)]


def mlflow_runs(run_dir, experiment="dtrainer"):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{run_dir}/mlflow/mlflow.db")
    return client, client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def mlflow_curve(client, run, name):
    return sorted((metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, name))


@pytest.mark.slow
def test_mlflow_resumes_one_run_and_honours_a_shared_store(run_dir, tmp_path, monkeypatch):
    logger = MLflowLogger(tags={"team": "vision"})
    crash_and_resume(logger, run_dir)
    running = open_background(logger, run_dir, None)
    logger.native.log_text(logger.run_id, "a cat", "sample.txt")
    running.close("failed")
    running = open_background(logger, run_dir, 4)
    assert logger.native.get_run(logger.run_id).info.status == "RUNNING"
    running.close("interrupted")
    send(logger, [], run_dir, None)

    client, (run,) = mlflow_runs(run_dir)
    assert (run.info.run_name, run.info.status, run.data.tags["team"]) == ("my run", "KILLED", "vision")
    assert run.data.params == {"model.lr": "0.1", "model.sizes": "[2, 3]", "trainer.seed": "null"}
    assert {k: v for k, v in run.data.tags.items() if k.startswith("changed.")} == {"changed.model.lr": "0.2"}
    assert mlflow_curve(client, run, "loss")[:4] == [(1, 4.0), (2, 3.0), (3, 2.0), (3, 99.0)]
    assert math.isnan(run.data.metrics["loss"])
    assert mlflow_curve(client, run, "val_acc") == [(1, 0.25), (2, 0.5), (4, 0.75)]
    assert mlflow_curve(client, run, "val/top_5") == [(4, 1.0)]
    assert [path.read_text() for path in (run_dir / "mlflow").rglob("sample.txt")] == ["a cat"]

    monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri)
    odd_names = dict.fromkeys(["../up", "a//b/", "n" * 300], 1.0)
    for digit in "12":
        send(MLflowLogger("sweep"), [row(1, **odd_names)], tmp_path / digit, run_id=digit * 32)
    _, runs = mlflow_runs(run_dir, "sweep")
    assert sorted((run.info.run_name, len(run.data.metrics)) for run in runs) == [("1", 4), ("2", 4)]
    assert not (tmp_path / "1").exists()


def wandb_records(run_dir):
    """The records of each offline file in turn. A file is a LevelDB log after a header of seven bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    sys.modules["wandb"].teardown()  # Its service may still be writing.
    records = []
    for path in sorted(run_dir.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.parent.name):
        data, position = path.read_bytes(), 7
        while position < len(data):
            _, length, _ = struct.unpack_from("<IHB", data, position)
            records.append(Record.FromString(data[position + 7 : position + 7 + length]))
            position += 7 + length
    return records


def wandb_values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def wandb_curve(records, name):
    rows = [wandb_values(record.history.item) for record in records]
    return [(values["step"], values[name]) for values in rows if name in values]


def wandb_exit_codes(records):
    return [record.exit.exit_code for record in records if record.HasField("exit")]


def test_an_evaluation_repeats_the_exit_code_of_the_training_in_wandb(run_dir, monkeypatch):
    import wandb

    open_background(WandbLogger(), run_dir).close("interrupted")
    summary = wandb_values(item for record in wandb_records(run_dir) for item in record.summary.update)
    # Online, W&B reopens a run with its summary. Offline it starts afresh.
    monkeypatch.setattr(wandb.Run, "resumed", True)
    logger = WandbLogger()
    running = open_background(logger, run_dir, None)
    logger.native.summary.update(summary)
    running.close("finished")
    assert wandb_exit_codes(wandb_records(run_dir)) == [255, 255]


def test_wandb_gets_no_command_line_that_has_a_secret(run_dir, monkeypatch):
    for flag, is_recorded in (("--api_key", False), ("--note", True)):
        monkeypatch.setattr(sys, "argv", ["train.py", flag, value := f"value-of{flag}"])
        open_background(WandbLogger(), run_dir).close()
        files = [path for path in run_dir.rglob("*") if path.is_file()]
        assert any(value.encode() in path.read_bytes() for path in files) == is_recorded


def test_wandb_keeps_one_id_and_every_row(run_dir):
    crash_and_resume(WandbLogger(project="digits"), run_dir)
    records = wandb_records(run_dir)
    runs = {(r.run.run_id, r.run.project, r.run.display_name) for r in records if r.HasField("run")}
    assert runs == {(RUN_ID, "digits", "my run")}
    configs = [wandb_values(record.config.update) for record in records]
    assert [config["model.lr"] for config in configs if "model.lr" in config] == [0.1, 0.2]
    assert wandb_curve(records, "loss")[:4] == [(1, 4.0), (2, 3.0), (3, 99.0), (3, 2.0)]
    assert wandb_curve(records, "val_acc") == [(2, 0.5), (4, 0.75), (1, 0.25)]
    assert {r.metric.step_metric for r in records if r.metric.glob_name == "*"} == {"step"}


def send_media(logger, run_dir):
    """A text and a red pixel, both of step 3."""
    Image.new("RGB", (1, 1), "red").save(png := io.BytesIO(), "png")
    items = [Media("sample", "val", 3, "text", b"<b>*a*"), Media("input", "train", 3, "image", png.getvalue())]
    before = random.getstate()
    send(logger, items, run_dir)
    assert random.getstate() == before


def is_red(file):
    return Image.open(file).convert("RGB").getpixel((0, 0)) == (255, 0, 0)


def test_tensorboard_gets_texts_and_images(run_dir):
    send_media(TensorBoardLogger(), run_dir)
    assert tensorboard_curve(run_dir / "tensorboard", "val/sample/text_summary") == [(3, b"    <b>*a*")]
    (event,) = tensorboard_events(run_dir / "tensorboard").Tensors("input")
    assert event.step == 3 and is_red(io.BytesIO(event.tensor_proto.string_val[2]))


@pytest.mark.slow
def test_mlflow_gets_texts_and_images(run_dir):
    send_media(MLflowLogger(), run_dir)
    assert [path.read_text() for path in run_dir.rglob("val/sample/step-00000003.txt")] == ["<b>*a*"]
    assert [is_red(path) for path in run_dir.rglob("input/step-00000003.png")] == [True]


def test_wandb_gets_texts_and_images(run_dir):
    send_media(WandbLogger(), run_dir)
    records, (files,) = wandb_records(run_dir), run_dir.glob("wandb/offline-run-*/files")
    ((text_step, text),), ((image_step, image),) = (
        wandb_curve(records, f"{name}.path") for name in ("val/sample", "input")
    )
    assert text_step == image_step == 3 and "&lt;b&gt;*a*" in (files / text).read_text() and is_red(files / image)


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


class CrashAt(dt.Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, trainer):
        if trainer.step == self.step:
            raise RuntimeError("the crash")


class WriteNote(dt.Callback):
    def __init__(self, board):
        self.board = board

    def on_fit_start(self, trainer):
        self.board.native.add_scalar("began", 1, trainer.step)


class Statuses(Logger):
    def __init__(self):
        self.seen = []

    def log_status(self, status):
        self.seen.append(status)


def fail(trainer):
    raise RuntimeError("the crash")


def press_ctrl_c(trainer):
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(
    ("hook", "action", "limit", "expected"),
    [
        ("on_step_end", dt.Trainer.stop, {"max_steps": 4}, "finished"),
        ("on_step_end", fail, {"max_steps": 4}, "failed"),
        ("on_fit_end", fail, {"max_steps": 4}, "failed"),
        ("on_step_end", press_ctrl_c, {"max_steps": 4}, "interrupted"),
        ("on_step_end", lambda trainer: None, {"max_time": "0.001 s"}, "interrupted"),
    ],
)
def test_a_logger_learns_how_each_call_ended(run_dir, hook, action, limit, expected):
    logger, callback, batches = Statuses(), dt.Callback(), [torch.ones(1, 2)] * 4
    setattr(callback, hook, action)
    trainer = dt.Trainer(run_dir, **limit, loggers=[logger], callbacks=[callback], progress=False)
    with contextlib.suppress(RuntimeError, KeyboardInterrupt):
        trainer.fit(Line(), batches)
    trainer.validate(Line(), batches)
    assert logger.seen == [expected, "finished"]


def test_a_fit_that_crashes_and_resumes_is_one_run_in_every_library(run_dir):
    def fit(crash_at):
        dt.seed_everything(0)
        loader = DataLoader(torch.randn(16, 2), 4)
        board = TensorBoardLogger()
        trainer = dt.Trainer(
            run_dir,
            max_epochs=2,
            log_every="1 step",
            loggers=[board, MLflowLogger(), WandbLogger()],
            callbacks=[CrashAt(crash_at), WriteNote(board)],
            progress=False,
        )
        trainer.fit(Line(), loader, loader)

    with pytest.raises(RuntimeError, match="the crash"):
        fit(crash_at=7)
    assert [run.info.status for run in mlflow_runs(run_dir)[1]] == ["FAILED"]
    fit(crash_at=None)

    rows = [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
    client, (run,) = mlflow_runs(run_dir)
    records = wandb_records(run_dir)
    for name, steps in {"train_loss": list(range(1, 9)), "val_loss": [4, 8]}.items():
        curve = [(each["step"], each[name]) for each in rows if name in each]
        assert [step for step, _ in curve] == steps
        np.testing.assert_allclose(tensorboard_curve(run_dir / "tensorboard", name), curve, rtol=1e-6)
        assert sorted(set(mlflow_curve(client, run, name))) == curve
        assert sorted(set(wandb_curve(records, name))) == curve
    assert tensorboard_curve(run_dir / "tensorboard", "began") == [(0, 1), (4, 1)]
    assert (run.info.status, run.data.params["trainer.max_epochs"]) == ("FINISHED", "2")
    assert wandb_exit_codes(records) == [1, 0]
    assert len({record.run.run_id for record in records if record.HasField("run")}) == 1


def test_mlflows_retries_leave_the_global_generator_alone(monkeypatch):
    statuses = [503, 503, 200]

    class Busy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(statuses.pop(0))
            self.end_headers()
            self.wfile.write(b'{"experiment": {"name": "a"}}')

    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0.01")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    MLflowLogger().prepare()
    with http.server.HTTPServer(("127.0.0.1", 0), Busy) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        before = random.getstate()
        sys.modules["mlflow"].MlflowClient(f"http://127.0.0.1:{server.server_port}").get_experiment("1")
        server.shutdown()
    assert not statuses and random.getstate() == before
