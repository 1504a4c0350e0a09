"""What rank 0 draws, read from a real pseudo-terminal through a terminal emulator."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import termios
import threading

import pyte
import pytest
import tqdm.std
from torch.utils.data import DataLoader
from toys import At, Flow, Net, Points, Scalar, fit_until, numbers, trainer

import dtrainer as dt


def on_terminal(work, columns=80):
    """Run `work` with stderr on a terminal. Returns the final screen's lines, and all that was sent."""
    reading, writing = pty.openpty()
    fcntl.ioctl(writing, termios.TIOCSWINSZ, struct.pack("4H", 50, columns, 0, 0))
    sent = bytearray()

    def read():
        with contextlib.suppress(OSError):
            while data := os.read(reading, 2**16):
                sent.extend(data)

    reader = threading.Thread(target=read)
    reader.start()
    with open(writing, "w", encoding="utf-8") as terminal, contextlib.redirect_stderr(terminal):
        work()
    reader.join()
    os.close(reading)
    screen = pyte.Screen(columns or 80, 50)
    pyte.ByteStream(screen).feed(bytes(sent))
    return [line.rstrip() for line in screen.display if line.strip()], sent.decode()


@pytest.mark.parametrize(
    ("batches", "limit", "count"),
    [([10], None, 10), ([10, 3], None, 13), ([10], 1.0, 10), ([10], 4, 4), ([10, 4], 0.5, 7)],
)
def test_the_sanity_bar_ends_full(ranks, tmp_path, batches, limit, count):
    def check():
        run = trainer(tmp_path, max_epochs=0, num_sanity_val_steps=999, limit_val_batches=limit, progress=True)
        return on_terminal(lambda: run.fit(Scalar(), val_dataloaders=[numbers(2 * n, 2) for n in batches]))

    (screen, sent), *others = ranks.run(check)
    assert re.fullmatch(rf"Sanity check 100%\|█+\| {count}/{count} \[.*\]", *screen)
    assert set(re.findall(r"\d+/(\d+)", sent)) == {str(count)}
    assert others == [([], "")] * (ranks.size - 1)


@pytest.mark.parametrize("columns", [80, 0])
def test_a_stream_of_unknown_length_shows_no_total(tmp_path, columns):
    run = trainer(tmp_path, max_epochs=0, num_sanity_val_steps=999, progress=True)
    screen, _ = on_terminal(lambda: run.fit(Scalar(), val_dataloaders=Flow(range(7))), columns)
    assert re.fullmatch(r"Sanity check 7 \[[\d:]+\]", *screen)


def test_a_whole_run_fits_80_columns(two_ranks, tmp_path):
    def fit():
        os.chdir(tmp_path)
        loader = DataLoader(Points(40), 4)
        return on_terminal(lambda: trainer("run", max_epochs=2, progress=True).fit(Net(), loader, loader))

    (screen, _), (other, _) = two_ranks.run(fit)
    patterns = [
        r"Devices +2 x CPU with 1 thread, fp64 weights",
        r"Parameters +49 \(49 trainable\)",
        r"Global batch +8 samples \(2 batches of 4\)",
        r"Steps +10",
        r"Run folder +run",
        r"Sanity check 100%.* 2/2 .*",
        r"val +step 5 +epoch 1 +val_loss [\d.]+",
        r"val +step 10 +epoch 2 +val_loss [\d.]+",
        r"Epoch 2/2 100%\|█+\| 10/10 \[[\d:]+<00:00, loss [\d.]+, [\d.k]+ samples/s\]",
        r"10 steps in .* Where the time went:",
    ]
    for pattern, line in zip(patterns, screen, strict=False):
        assert re.fullmatch(pattern, line), screen
    assert len(screen) > len(patterns) and other == []


def test_the_time_left_after_a_resume_counts_only_new_steps(tmp_path, monkeypatch):
    fit_until(80, tmp_path, Scalar(), numbers(200, 1), max_steps=100)
    run = trainer(tmp_path, max_steps=100, progress=True, callbacks=[At(85, dt.Trainer.stop)])
    monkeypatch.setattr(tqdm.std, "time", lambda: float(run.step))  # a second for each step
    screen, _ = on_terminal(lambda: run.fit(Scalar(), numbers(200, 1)))
    assert any("85/100 [00:05<00:15" in line for line in screen), screen


def test_a_file_gets_plain_lines(tmp_path, capfd):
    trainer(tmp_path, max_epochs=1, num_sanity_val_steps=999, progress=True).fit(
        Scalar(), numbers(4, 1), numbers(10, 1)
    )
    out, err = capfd.readouterr()
    assert out == "" and "\r" not in err and "\x1b" not in err
    assert "Sanity check: 10/10\ntrain step 4/4  epoch 1  lr 0.1  train_loss " in err


def test_a_new_run_folder_is_named_with_the_way_to_resume(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    run = dt.Trainer(max_steps=1, progress=False)
    run.fit(Scalar(), numbers(2, 1))
    assert [run.run_dir.resolve()] == list((tmp_path / "runs").iterdir())
    assert f"run_dir={str(run.run_dir)!r}" in capfd.readouterr().err
