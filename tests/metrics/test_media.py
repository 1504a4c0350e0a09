"""`log_text` and `log_image`. `tests/loggers` follows them into the libraries."""

import base64
import io

import numpy as np
import pytest
import torch
from PIL import Image
from toys import Scalar, contents, fit_until, numbers, rows, trainer

import dtrainer as dt
from dtrainer.launch.report import write_report


class Talks(Scalar):
    def training_step(self, batch, batch_idx):
        if batch_idx in (0, 1):
            self.log_text("seen", f"batch {batch_idx}")
        return self.weight * batch[0].mean()

    def validation_step(self, batch, batch_idx):
        if batch_idx == 1:
            self.log_image("../picture", torch.full((1, 2, 3), self.trainer.step / 255))

    def on_validation_end(self):
        self.log_text("sample", f"<script>é {self.trainer.step}\n")


class Received(dt.Logger):
    def __init__(self):
        self.items = []

    def log_media(self, item):
        self.items.append((item.step, item.phase, item.name, item.kind))


def media(run_dir):
    return {str(path.relative_to(run_dir / "media")): data for path, data in contents(run_dir / "media").items()}


def pixels(data):
    return np.asarray(Image.open(io.BytesIO(data))).tolist()


def test_each_item_arrives_once_from_any_rank_and_survives_a_resume(ranks, tmp_path):
    def fit():
        data, settings = (numbers(9, 1), {"a": numbers(3, 1)}), {"max_epochs": 1, "global_batch_size": 3}
        fit_until(1, tmp_path, Talks(), *data, loggers=[logger := Received()], **settings)
        trainer(tmp_path, loggers=[logger], **settings).fit(Talks(), *data)
        return logger.items

    expected = [(3, "train", "seen", "text"), (3, "val", "../picture/a", "image"), (3, "val", "sample/a", "text")]
    assert ranks.run(fit) == [expected] + [[]] * (ranks.size - 1)
    files = media(tmp_path)
    assert pixels(files.pop("val-..%2Fpicture%2Fa/step-00000003.png")) == [[3] * 3] * 2
    assert files == {
        "train-seen/step-00000003.txt": b"batch 1",
        "val-sample%2Fa/step-00000003.txt": "<script>é 3\n".encode(),
    }
    assert len(rows(tmp_path)) == 2


def test_the_report_shows_the_first_and_the_newest_as_text_and_not_as_html(tmp_path):
    trainer(tmp_path, max_steps=9, validate_every="1 step").fit(Talks(), numbers(9, 1), numbers(2, 1))
    (tmp_path / "media/val-sample/step-00000010.txt").write_text("lost in a crash")
    (tmp_path / "media/.DS_Store").write_text("")
    page = write_report([tmp_path]).read_text()
    assert "&lt;script&gt;é 1\n" in page and "&lt;script&gt;é 9\n" in page and "<script" not in page
    assert page.count("<img") == 6 and "lost in a crash" not in page
    assert base64.b64encode(media(tmp_path)["val-..%2Fpicture/step-00000009.png"]).decode() in page


def logged(run_dir, image, afterwards=lambda: None):
    model = Scalar()
    model.on_validation_end = lambda: (model.log_image("image", image), afterwards())
    trainer(run_dir).test(model, numbers(1, 1))
    return pixels(media(run_dir)["test-image/step-00000000.png"])


RGB = np.arange(3 * 5 * 3, dtype=np.uint8).reshape(3, 5, 3)


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (RGB, RGB),
        (RGB[::-1], RGB[::-1]),
        (RGB.transpose(2, 0, 1), RGB),
        (torch.tensor(RGB / 255).permute(2, 0, 1).requires_grad_(), RGB),
        (Image.fromarray(RGB), RGB),
        (torch.tensor([[-1, torch.nan, 2]], dtype=torch.bfloat16), np.array([[0, 0, 255]])),
        (torch.tensor([[True, False]]), np.array([[255, 0]])),
    ],
)
def test_the_forms_of_an_image(tmp_path, image, expected):
    assert logged(tmp_path, image) == expected.tolist()


def test_a_figure_is_an_image_and_a_batch_is_not(tmp_path):
    from matplotlib.figure import Figure

    figure = Figure((1, 1), dpi=2, facecolor="red")
    assert logged(tmp_path, figure, afterwards=lambda: figure.set_facecolor("blue")) == [[[255, 0, 0, 255]] * 2] * 2
    with pytest.raises(ValueError, match=r"shape \(8, 3, 4, 4\).*side by side"):
        logged(tmp_path, torch.zeros(8, 3, 4, 4))


def test_a_folder_that_cannot_take_them_does_not_end_the_run(tmp_path):
    (tmp_path / "media").write_text("mine")
    with pytest.warns(UserWarning, match="Cannot write texts and images"):
        trainer(tmp_path, max_steps=2).fit(Talks(), numbers(2, 1))
    assert rows(tmp_path)[-1]["step"] == 2 and (tmp_path / "media").read_text() == "mine"


def test_they_go_with_the_rows_that_a_resume_drops(tmp_path):
    def fit(max_steps, validate_every):
        settings = {"checkpoint_every": "2 steps", "keep_checkpoints": 9, "validate_every": validate_every}
        trainer(tmp_path, max_steps=max_steps, **settings).fit(Talks(), numbers(9, 1), numbers(2, 1))

    def steps_in(folder):
        return sorted(path.name.removeprefix("step-0000000") for path in (tmp_path / folder / "val-sample").iterdir())

    for validate_every in ("1 step", "1 step", "4 steps"):
        (tmp_path / "checkpoints/step-00000004.pt").unlink(missing_ok=True)
        fit(4, validate_every)
    assert [row["step"] for row in rows(tmp_path, "val")] == [1, 2, 4]
    assert steps_in("media") == ["1.txt", "2.txt", "4.txt"]
    assert steps_in("media.removed") == ["3.2.txt", "3.txt", "4.2.txt", "4.txt"]


def test_a_second_evaluation_of_a_step_keeps_the_firsts_file(tmp_path):
    assert [logged(tmp_path, np.array([[value]])) for value in (1, 2, 2)] == [[[1]], [[2]], [[2]]]
    assert list(map(pixels, contents(tmp_path / "media.removed").values())) == [[[1]]]
