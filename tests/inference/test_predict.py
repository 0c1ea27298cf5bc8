import csv
import io
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ltc_scale.runs.cards import Result
from ltc_scale.text import csv_line


@pytest.fixture
def spoilt(photos, tmp_path):
    """23 sound images and 2 unreadable ones."""
    folder = shutil.copytree(photos, tmp_path / "spoilt")
    (folder / "empty.jpg").touch()
    (folder / "cut.png").write_bytes(next(photos.glob("*/*")).read_bytes()[:500])
    return folder


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_labels_give_the_accuracy_that_training_reported(predict, finished_run, photos, device):
    rows = predict(finished_run, photos, "--device", device)
    assert list(rows[0]) == ["path", "label", "confidence"]
    assert [row["path"] for row in rows] == sorted(map(str, photos.glob("*/*")))
    accuracy = 100 * sum(Path(row["path"]).parent.name == row["label"] for row in rows) / len(rows)
    assert accuracy == pytest.approx(Result.load(finished_run).target_accuracy, abs=0.01 if device == "cpu" else 5)


def test_top_k_ranks_at_most_all_classes(predict, finished_run, photos):
    (row,) = predict(finished_run, next(photos.glob("*/*")), "--top", 9)
    assert list(row)[-2:] == ["label_4", "confidence_4"]
    confidences = list(map(float, list(row.values())[2::2]))
    assert confidences == sorted(confidences, reverse=True) and sum(confidences) == pytest.approx(1, abs=1e-3)
    assert len(set(list(row.values())[1::2])) == 4


def test_names_stay_text_and_paths_still_lead_to_their_files(predict, renamed, photos, tmp_path, monkeypatch):
    model = renamed(lambda name: f"=1+{name}")
    monkeypatch.chdir(tmp_path)
    names = ["=SUM(A1).png", 'a,"b"\n.png', "été", os.fsdecode(b"caf\xe9.png")]
    for name in names:
        shutil.copy(next(photos.glob("*/*")), name)
    rows = predict(model, *names)
    assert [row["path"] for row in rows] == ["./=SUM(A1).png", *names[1:3], "caf\\udce9.png"]
    assert all(row["label"].startswith("'=1+") for row in rows)


@given(st.lists(st.text("=+-@\t\r\n ,\"'aé1"), min_size=2, max_size=4))
def test_any_text_survives_as_one_cell_that_is_no_formula(cells):
    (read,) = csv.reader(io.StringIO(csv_line(cells).decode(), newline=""))
    for cell, found in zip(cells, read, strict=True):
        assert found in (cell, f"'{cell}") and found.strip()[:1] not in list("=+-@")


def test_too_many_unreadable_files_fail_and_leave_the_earlier_output(command, finished_run, spoilt, tmp_path):
    out = tmp_path / "out" / "labels.csv"
    out.parent.mkdir()
    out.write_text(earlier := "path,label,confidence\nold.jpg,cat,0.5000\n")
    error = command("predict", finished_run, spoilt, "--out", out, status=1).err
    assert "empty.jpg: empty file" in error and "cut.png: damaged" in error and "--max-unreadable 8" in error
    assert out.read_text() == earlier and list(out.parent.iterdir()) == [out]

    assert "2 of 25 files" in command("predict", finished_run, spoilt, "--out", out, "--max-unreadable", 8).err
    assert len(out.read_text().splitlines()) == 1 + 23


def test_no_readable_file_is_an_error_at_any_share(command, finished_run, spoilt):
    error = command("predict", finished_run, spoilt / "empty.jpg", "--max-unreadable=100", status=1).err
    assert "No file could be read" in error


def test_a_forgotten_output_name_costs_no_photo(command, finished_run, spoilt):
    first, *others = spoilt.glob("*/*.png")
    content = first.read_bytes()
    assert "writes no .png file" in command("predict", finished_run, "--out", first, *others, status=1).err
    assert first.read_bytes() == content


def test_an_output_that_is_a_link_stays_one(command, finished_run, photos, tmp_path):
    (tmp_path / "link.csv").symlink_to(tmp_path / "real.csv")
    command("predict", finished_run, photos, "--out", tmp_path / "link.csv")
    assert (tmp_path / "link.csv").is_symlink() and (tmp_path / "real.csv").read_text().startswith("path,")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nowhere"], "no file or folder nowhere"),
        (["--top=0"], "--top"),
        (["--workers=0"], "--workers"),
        (["--max-unreadable=nan"], "--max-unreadable"),
        (["--out", "."], "is a folder"),
    ],
)
def test_bad_arguments_are_refused(command, finished_run, photos, words, message):
    assert message in command("predict", finished_run, photos, *words, status=1).err


def test_a_folder_without_images_is_refused(command, finished_run, tmp_path):
    (tmp_path / ".DS_Store").touch()
    assert "no images in" in command("predict", finished_run, tmp_path, status=1).err
