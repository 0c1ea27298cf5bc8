import pytest
from hypothesis import given
from hypothesis import strategies as st

from ltc_scale.cli.models import PREDICTIONS
from ltc_scale.cli.output import output_file
from ltc_scale.errors import UserError
from ltc_scale.text import csv_line

OWN = b"path,label,confidence\na.jpg,cat,0.9000\n"


@pytest.mark.parametrize(
    "content",
    [
        b"path,label\na.jpg,cat\n",
        b"path,guess,label\na.jpg,cat,dog\n",
        b"path,label,confidence,checked\na.jpg,cat,0.9000,yes\n",
        b"path,label,confidence\na.jpg,cat,0.9000,wrong,1.0000\n",
        b"path,label,confidence\na.jpg,dog,0.9\n",
        OWN.replace(b"\n", b"\r\n"),
        b"\xff\0" * 10**5,
    ],
    ids=["labels", "suggestions", "added column", "added cells", "edited number", "from a spreadsheet", "binary"],
)
def test_predict_replaces_a_users_file_only_when_told_to(content, command, finished_run, photos, tmp_path):
    (out := tmp_path / "labels.csv").write_bytes(content)
    words = ["predict", finished_run, photos / "down", "--workers=1", "--out", out]
    assert "add --overwrite" in command(*words, status=1).err
    assert out.read_bytes() == content
    command(*words, "--overwrite")
    assert PREDICTIONS(out)


def test_a_command_replaces_its_own_output_unless_it_is_read_only(command, finished_run, photos, shards, tmp_path):
    out = tmp_path / "out.csv"
    predict = ["predict", finished_run, photos / "down", "--workers=1", "--out", out]
    evaluate = ["evaluate", finished_run, shards, "--out", out]
    command(*predict, "--top=3")
    command(*predict)
    assert "not this command's output" in command(*evaluate, status=1).err
    command(*evaluate, "--overwrite")
    command(*evaluate)
    out.chmod(0o444)
    assert "is read-only" in command(*evaluate, status=1).err


@pytest.mark.parametrize(("name", "file"), [("export", "model.onnx"), ("report", "index.html")])
def test_export_and_report_keep_another_programs_file(name, file, command, finished_run, tmp_path):
    (tmp_path / file).write_text("<!doctype html><title>mine, with pytorch</title>")
    assert "add --overwrite" in command(name, finished_run, "--out", tmp_path / file, status=1).err


def test_a_file_that_is_saved_during_the_work_is_kept(tmp_path):
    with pytest.raises(UserError, match="--overwrite"), output_file(tmp_path / "a.csv", PREDICTIONS, False) as file:
        file.write(OWN)
        (tmp_path / "a.csv").write_text("mine")
    assert (tmp_path / "a.csv").read_text() == "mine"


@given(st.text(), st.text())
def test_predictions_are_recognised_whatever_their_paths_and_labels(tmp_path_factory, path, label):
    file = tmp_path_factory.getbasetemp() / "any.csv"
    file.write_bytes(OWN + csv_line([path, label, "1.0000"]))
    assert PREDICTIONS(file)
