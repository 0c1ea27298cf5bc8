import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ltc_scale.inference.comparison import Comparison
from ltc_scale.inference.groups import leaders
from ltc_scale.runs.cards import Result
from ltc_scale.runs.folder import RunFolder
from tests.conftest import CLASSES


def write_labels(file, numbers, shift=0, split="train"):
    file.write_text("path,label\n" + "".join(f"{split}{n}.png,{CLASSES[(n + shift) % 4]}\n" for n in numbers))
    return file


def test_fine_tuning_learns_the_labels_that_it_is_given(run_command, command, tiny, tmp_path):
    """They are all wrong, so only they can have taught the answers."""
    labels, run = write_labels(tmp_path / "labels.csv", range(36), shift=1), tmp_path / "run"
    settings = [*tiny, f"data.target_labels={labels}", f"run.dir={run}", "train.steps=80", "train.batch_per_domain=8"]
    run_command("train", *settings)
    assert Result.load(run).target_labels_used == 36 and Result.load(run).target_accuracy < 50
    assert RunFolder(run).history()[-1].losses["target_labels"] < RunFolder(run).history()[0].losses["target_labels"]

    assert "trained on with their labels" in command("evaluate", run, "--labels", labels, status=1).err
    printed = command("evaluate", run, "--labels", write_labels(tmp_path / "more.csv", range(38)))
    assert " of 2)" in printed.out and "--against" in printed.out and "36 images were trained on" in printed.err
    command("suggest", run, "--count=9", "--out", tmp_path / "next.csv")
    assert sorted(line[:11] for line in (tmp_path / "next.csv").read_text().split()[1:]) == [
        "train36.png",
        "train37.png",
    ]
    write_labels(labels, range(35))
    assert "target labels' checksum" in run_command("train", *settings, status=1)


@pytest.mark.parametrize(
    ("split", "method", "message"), [("test", "ltc", "test split"), ("train", "source_only", "method.name=adabn")]
)
def test_labels_that_cannot_be_trained_on_are_refused(run_command, tiny, tmp_path, split, method, message):
    labels = write_labels(tmp_path / "labels.csv", range(3), split=split)
    settings = [f"data.target_labels={labels}", f"method.name={method}", f"run.dir={tmp_path / 'run'}"]
    assert message in run_command("train", *tiny, *settings, status=1)


def test_checked_images_give_the_accuracy_that_their_split_does(command, frozen_run, tmp_path):
    labels = write_labels(tmp_path / "labels.csv", range(23), split="test")
    found = json.loads(command("evaluate", frozen_run, "--labels", labels, "--json").out)
    assert found["accuracy"] == pytest.approx(Result.load(frozen_run).target_accuracy)
    assert found["images"] == found["against"]["images"] == 23


def test_the_interval_and_the_test_are_the_textbooks():
    ours = np.arange(20) < 15
    found = Comparison(ours, (np.arange(20) < 7) | (np.arange(20) == 19), "Other").as_json()
    assert found["interval"] == pytest.approx((53.13, 88.81), abs=0.01)
    assert (found["gained"], found["lost"], found["p_value"]) == (8, 1, pytest.approx(2 * 10 / 2**9))
    assert "within chance (p = 1)" in Comparison(ours, ours, "Other").as_text()


@given(clusters=st.integers(2, 9), taken=st.integers(0, 1))
def test_each_group_gets_a_leader_unless_it_has_one(clusters, taken):
    labels = torch.arange(12 * clusters) % clusters
    noise = 0.05 * torch.randn(len(labels), 16, generator=torch.Generator().manual_seed(clusters))
    found = leaders(F.normalize(torch.eye(16)[labels] + noise, dim=1), clusters - taken, taken=torch.arange(taken))
    assert sorted(labels[found].tolist()) == list(range(taken, clusters))


def test_a_label_stays_empty_below_the_confidence(predict, command, finished_run, photos):
    rows = predict(finished_run, photos)
    bar = sorted(float(row["confidence"]) for row in rows)[10]
    expected = [row | {"label": ""} if float(row["confidence"]) < bar else row for row in rows]
    assert predict(finished_run, photos, "--min-confidence", bar) == expected != rows
    assert "from 0 to 1" in command("predict", finished_run, photos, "--min-confidence=80", status=1).err
