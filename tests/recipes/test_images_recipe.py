import json
import runpy
import shutil
import sys
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image
from toys import At, interrupt

import dtrainer as dt
from dtrainer.errors import Mistake
from dtrainer.recipes.images import Digits, ImageClassifier, ImageFolder, read_image


def trainer_in(folder, **options):
    return dt.Trainer(folder, device="cpu", progress=False, **options)


def rows(folder, phases=("train", "val")):
    found = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    found = [row for row in found if row["phase"] in phases]
    return [{name: value for name, value in row.items() if name != "time" and name[:4] != "sys/"} for row in found]


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def make_folder(root, classes=("cat", "dog"), count=11):
    draw = np.random.default_rng(0)
    for name in classes:
        for index in range(count):
            pixels = draw.integers(0, 256, (9 + index, 20 - index, 3), dtype=np.uint8)
            save(Image.fromarray(pixels), root / name / f"{index}.png")
    return str(root)


def test_held_out_digits_reach_97_percent(tmp_path):
    dt.seed_everything(0)
    model, data, trainer = ImageClassifier(), Digits(num_workers=1), trainer_in(tmp_path, max_epochs=5)
    trainer.fit(model, datamodule=data)
    accuracy = trainer.test(model, datamodule=data)["test_acc"]

    with torch.no_grad():
        hits = torch.cat([model.eval()(x).argmax(1) == y for x, y in data.test_dataloader()])
    assert accuracy == pytest.approx(hits.float().mean().item()) and accuracy >= 0.97
    parts = [{image.tobytes() for image, _ in samples} for samples in data.samples.values()]
    assert sum(map(len, parts)) == len(set().union(*parts)) == 1797


def fit(folder, images, workers, interrupt_at=None):
    dt.seed_everything(0)
    model = ImageClassifier(num_classes=2, width=4)
    trainer = trainer_in(
        folder, max_epochs=2, global_batch_size=8, checkpoint_every="1 step", callbacks=[At(interrupt_at, interrupt)]
    )
    trainer.fit(model, datamodule=ImageFolder(images, size=8, batch_size=4, num_workers=workers))
    return model.state_dict()


def fit_in_two_launches(folder, images):
    with pytest.raises(InterruptedError):
        fit(folder, images, workers=1, interrupt_at=6)
    return fit(folder, images, workers=2)


def test_ranks_workers_and_a_resume_give_the_same_numbers(tmp_path, two_ranks):
    images = make_folder(tmp_path / "images")
    alone = fit(tmp_path / "alone", images, workers=0)
    torch.testing.assert_close(fit_in_two_launches(tmp_path / "alone-resumed", images), alone, rtol=0, atol=0)
    assert rows(tmp_path / "alone-resumed") == rows(tmp_path / "alone")

    pair = two_ranks.run(fit, tmp_path / "pair", images, 0)[0]
    # BatchNorm's statistics, and so the validation rows, come from rank 0's batches alone.
    for name, _ in ImageClassifier(num_classes=2, width=4).named_parameters():
        torch.testing.assert_close(pair[name], alone[name], rtol=0, atol=1e-5)
    assert rows(tmp_path / "pair", ["train"]) == [pytest.approx(row) for row in rows(tmp_path / "alone", ["train"])]
    resumed = two_ranks.run(fit_in_two_launches, tmp_path / "pair-resumed", images)[0]
    torch.testing.assert_close(resumed, pair, rtol=0, atol=0)
    assert rows(tmp_path / "pair-resumed") == rows(tmp_path / "pair")


def test_only_training_images_are_augmented(tmp_path):
    data = ImageFolder(make_folder(tmp_path), num_workers=0)
    data.setup()
    train, val = data.train_dataloader().dataset, data.val_dataloader().dataset
    assert not torch.equal(train[0][0], train[0][0]) and torch.equal(val[0][0], val[0][0])


GREY = Image.new("L", (5, 3), 128)


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.png", GREY, (128, 128, 128)),
        ("palette.gif", GREY.convert("P"), (128, 128, 128)),
        ("print.jpg", GREY.convert("CMYK"), (128, 128, 128)),
        ("deep.png", Image.fromarray(np.full((3, 5), 128 * 257, np.uint16)), (128, 128, 128)),
        ("deep.tif", Image.fromarray(np.full((3, 5), 128 * 257, ">u2")), (128, 128, 128)),
        ("fax.tif", Image.new("1", (5, 3), 1), (255, 255, 255)),
        ("clear.png", Image.new("RGBA", (5, 3), (0, 0, 0, 0)), (255, 255, 255)),
        ("half.png", Image.new("LA", (5, 3), (0, 127)), (128, 128, 128)),
    ],
)
def test_each_mode_reads_as_a_viewer_shows_it(tmp_path, name, image, colour):
    assert read_image(save(image, tmp_path / name)).getpixel((0, 0)) == colour


def test_a_photo_is_turned_upright(tmp_path):
    upright = Image.fromarray(np.repeat(np.array([0, 255], np.uint8), 128).reshape(32, 8))
    exif = Image.Exif()
    exif[0x0112] = 6
    image = read_image(save(upright.rotate(90, expand=True), tmp_path / "photo.jpg", exif=exif))
    assert np.array_equal(np.asarray(image)[..., 0] > 127, np.asarray(upright) > 127)


def test_a_folder_as_people_have_it(tmp_path):
    wanted = {"cat/A.JPG": 0, "cat/trip/b.jpeg": 0, "dog v1.2/ü.PNG": 1}
    for name in [*wanted, "cover.png", ".ipynb_checkpoints/a.png", "__MACOSX/cat/a.png", "cat/.thumbs/a.png"]:
        save(GREY, tmp_path / name)
    for name in ("cat/._A.JPG", ".DS_Store", "cat/Thumbs.db", "cat/notes.txt"):
        (tmp_path / name).write_text("no image")
    data = ImageFolder(str(tmp_path), val_share=0)
    with pytest.warns(UserWarning, match=r"not images in a class's subfolder: cat/notes\.txt, cover\.png\.$"):
        data.setup()
    assert data.classes == ["cat", "dog v1.2"]
    assert {str(path.relative_to(tmp_path)): label for path, label in data.samples["train"]} == wanted


def test_another_folder_takes_the_training_labels_by_name(tmp_path):
    train = make_folder(tmp_path / "train", count=1)
    data = ImageFolder(train, val=make_folder(tmp_path / "val", ["dog"], 1))
    data.setup()
    assert [label for _, label in data.samples["val"]] == [1] and len(data.samples["train"]) == 2
    with pytest.raises(ValueError, match="no class named Dog"):
        ImageFolder(train, test=make_folder(tmp_path / "test", ["Dog"], 1)).setup()


@pytest.mark.parametrize("kept_bytes", [0, 100])
def test_a_broken_image_is_named_from_a_worker(tmp_path, kept_bytes):
    data = ImageFolder(make_folder(tmp_path / "images", count=2), val_share=0, size=8, num_workers=1)
    broken = tmp_path / "images/dog/1.png"
    broken.write_bytes(broken.read_bytes()[:kept_bytes])
    with pytest.raises(ValueError, match=r"Cannot read the image .*dog/1\.png"):
        trainer_in(tmp_path / "run", max_epochs=1).fit(ImageClassifier(2), datamodule=data)


def test_a_wrong_layout_or_number_of_classes_is_explained(tmp_path):
    images = make_folder(tmp_path / "images", "abc", count=1)
    with pytest.raises(ValueError, match="at least 3 classes, and num_classes is 2"):
        trainer_in(tmp_path / "run", max_epochs=1).fit(
            ImageClassifier(2), datamodule=ImageFolder(images, num_workers=0)
        )
    (tmp_path / "images/empty").mkdir()
    for folder, message in (("", "no images under empty"), ("/a", "no subfolders"), ("/z", "not a folder")):
        with pytest.raises(ValueError, match=message):
            ImageFolder(images + folder).setup()


def contents_of_splits(folder, **options):
    data = ImageFolder(str(folder), **options)
    data.setup()
    return {phase: {path.read_bytes() for path, _ in samples} for phase, samples in data.samples.items()}


def test_adding_renaming_and_copying_images_moves_none_between_training_and_validation(tmp_path):
    for number in range(200):
        save(Image.new("L", (8, 8), number), tmp_path / "ab"[number % 2] / f"{number}.png")
    before = contents_of_splits(tmp_path)
    assert 10 <= len(before["val"]) <= 30
    for number in range(200):
        path = tmp_path / "ab"[number % 2] / f"{number}.png"
        shutil.copy(path.rename(path.with_name(f"photo {199 - number}.png")), path.with_name(f"copy {number}.png"))
    for number in range(200, 250):
        save(Image.new("L", (8, 8), number), tmp_path / "a" / f"{number}.png")
    after = contents_of_splits(tmp_path)
    assert before["val"] <= after["val"] and before["train"] <= after["train"]
    assert not after["val"] & after["train"]


def test_every_class_keeps_an_image_to_train_on(tmp_path):
    data = ImageFolder(make_folder(tmp_path, "abcdef", count=2), val_share=0.99)
    data.setup()
    assert [label for _, label in data.samples["train"]] == [label for _, label in data.samples["val"]] == [*range(6)]


def test_validation_images_inside_the_training_folder_are_not_trained_on(tmp_path):
    train = make_folder(tmp_path / "photos", count=3)
    make_folder(tmp_path / "photos/val", count=1)
    (tmp_path / "test/cat").mkdir(parents=True)
    (tmp_path / "test/cat/linked.png").symlink_to(tmp_path / "photos/cat/2.png")
    data = ImageFolder(train, val=f"{train}/cat/../val", test=str(tmp_path / "test"))
    data.setup()
    found = [f"{path.parent.name}/{path.stem}" for path, _ in data.samples["train"]]
    assert data.classes == ["cat", "dog"] and found == ["cat/0", "cat/1", "dog/0", "dog/1", "dog/2"]


@pytest.mark.parametrize(
    "folders",
    [
        ["train/cat", "train/dog", "val/cat", "val/dog"],
        ["Training", "Testing"],
        ["seg_train/cat", "seg_test/cat", "seg_pred"],
        ["train/cat", "train/dog"],
        ["cat", "dog", "val/cat"],
    ],
)
def test_folders_of_splits_are_not_taken_for_classes(tmp_path, folders):
    with pytest.raises(ValueError, match="has folders of splits"):
        ImageFolder(make_folder(tmp_path, folders, count=1)).setup()


@pytest.mark.parametrize("classes", [["bus", "train"], ["invalid", "valid"], ["bus", "car", "test_tube", "train"]])
def test_a_class_may_be_named_like_a_split(tmp_path, classes):
    data = ImageFolder(make_folder(tmp_path, classes, count=1))
    data.setup()
    assert data.classes == classes


def test_an_image_that_cannot_be_read_is_not_skipped(tmp_path):
    images = make_folder(tmp_path, count=1)
    (tmp_path / "cat/phone.HEIC").write_bytes(b"image")
    with pytest.raises(ValueError, match=r"Cannot read .*cat/phone\.HEIC"):
        ImageFolder(images).setup()


def test_both_unicode_forms_of_a_name_are_one_class(tmp_path):
    composed, decomposed = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))
    train = make_folder(tmp_path / "train", [composed, decomposed, "caff"], count=1)
    data = ImageFolder(train, val=make_folder(tmp_path / "val", [decomposed], count=1))
    data.setup()
    assert data.classes == ["caff", composed]
    assert [label for _, label in data.samples["val"]] == [1]


def test_a_new_class_that_would_shift_the_labels_is_refused(tmp_path):
    images = make_folder(tmp_path / "images", count=2)
    options = {"size": 8, "num_workers": 0}
    trainer_in(tmp_path / "run", max_epochs=1).fit(ImageClassifier(width=2), datamodule=ImageFolder(images, **options))
    make_folder(tmp_path / "images", ["ant"], count=2)
    trainer = trainer_in(tmp_path / "run", max_epochs=2)
    message = "trained on the classes cat, dog, and the class folders now differ by ant"
    with pytest.raises(ValueError, match=message):
        trainer.fit(ImageClassifier(width=2), datamodule=ImageFolder(images, **options))
    with pytest.raises(ValueError, match=message):
        trainer.validate(ImageClassifier(width=2), datamodule=ImageFolder(images, **options), checkpoint="last")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([40, 72, 200], [0, 51, 255]),
        ([0, 819, 4095], [0, 51, 255]),
        ([30_000, 30_020, 30_100], [0, 51, 255]),
        ([40 * 257, 72 * 257, 200 * 257], [40, 72, 200]),
    ],
)
def test_a_16_bit_image_keeps_its_contrast(tmp_path, values, expected):
    image = read_image(save(Image.fromarray(np.array([values], np.uint16)), tmp_path / "scan.png"))
    assert np.asarray(image)[0, :, 0].tolist() == expected


def test_a_url_is_refused():
    with pytest.raises(ValueError, match="is a URL"):
        ImageFolder("s3://bucket/photos").setup()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(Mistake, match=r"needs Pillow.*\[images\]"):
        runpy.run_path(sys.modules[Digits.__module__].__file__)
