"""`dtrainer predict` replaces only predictions that are as it wrote them."""

import shutil

import pytest

from dtrainer.cli.outputs import check_replaceable, writing_predictions


def predict(path):
    check_replaceable(path)
    with writing_predictions(path, str(path)) as write:
        for dataloader_idx in (0, 0, 1):
            write({"label": "cat"}, dataloader_idx)
    return path


@pytest.mark.parametrize(
    ("old", "new", "is_copy"),
    [("cat", "dog", False), ("}}", '}, "checked": true}', True), ("}}\n", "}}\nmy note\n", True)],
)
def test_edited_predictions_are_refused(tmp_path, old, new, is_copy):
    path = predict(predict(tmp_path / "predictions.jsonl"))
    if is_copy:
        path = shutil.copy(path, tmp_path / "copy.jsonl")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ValueError, match="did not write it as it is"):
        predict(path)


def test_those_of_a_command_that_failed_are_replaced(tmp_path):
    path = predict(tmp_path / "predictions.jsonl")
    with pytest.raises(InterruptedError), writing_predictions(path, str(path)) as write:
        write(1, 0)
        raise InterruptedError
    assert len(predict(path).read_text().splitlines()) == 3
