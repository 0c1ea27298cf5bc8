import csv
import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import confusion_matrix

from ltc_scale.inference.scoring import Confusion
from ltc_scale.runs.cards import Result


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_domain_scores_what_training_reported(command, finished_run, shards, device):
    result = Result.load(finished_run)
    for domain, accuracy in (result.source_accuracy | {"red": result.target_accuracy}).items():
        found = json.loads(
            command("evaluate", finished_run, shards, "--domain", domain, "--json", "--device", device).out
        )
        assert found["accuracy"] == pytest.approx(accuracy, abs=0.01 if device == "cpu" else 5)
        assert found["images"] == 23


def test_a_source_is_scored_with_its_own_statistics(command, finished_run, shards, monkeypatch):
    chosen = []
    monkeypatch.setattr("ltc_scale.inference.classifier.use_domain", lambda _, domain: chosen.append(domain))
    printed = command("evaluate", finished_run, shards, "--domain=green", "--split=train")
    assert chosen == [1] and "43 train images" in printed.out and "held-out" in printed.err


def test_classes_are_matched_by_name_and_unknown_ones_count_as_wrong(command, renamed, shards, tmp_path):
    model = renamed(lambda name: "=other" if name == "across" else name.upper())
    printed = command("evaluate", model, shards, "--out", tmp_path / "matrix.csv")
    rows = {row["class"]: row for row in csv.DictReader((tmp_path / "matrix.csv").read_text().splitlines())}
    assert rows.keys() == {"DOWN", "FALLING", "RISING", "across"} and "wrong: across" in printed.err
    assert (rows["across"]["images"], rows["across"]["accuracy"]) == ("6", "0.0") and "'=other" in rows["across"]


def test_what_cannot_be_scored_is_refused(command, finished_run, renamed, shards, make_shards, tmp_path):
    bare = make_shards(tmp_path / "bare", lambda number, name: None)
    assert "no labels" in command("evaluate", finished_run, bare, status=1).err
    assert "Did you mean 'blue'" in command("evaluate", finished_run, shards, "--domain=blu", status=1).err
    assert "knows none" in command("evaluate", renamed(lambda name: name[::-1]), shards, status=1).err

    tar = next(bare.glob("*blue-test*.tar"))
    tar.write_bytes(bytes(tar.stat().st_size))
    assert tar.name in command("evaluate", finished_run, bare, "--domain=blue", status=1).err


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1))
def test_the_figures_are_those_of_the_dense_matrix(pairs):
    confusion = Confusion(list("vwxyz"), Counter(pairs))
    matrix = confusion_matrix(*zip(*pairs, strict=True), labels=range(5))
    present = matrix.sum(1) > 0
    assert [row[3:] for row in confusion.rows()][1:] == matrix[present].tolist()
    assert confusion.accuracy() == pytest.approx(100 * matrix.trace() / len(pairs))
    recalls = matrix.diagonal()[present] / matrix.sum(1)[present]
    assert confusion.mean_class_accuracy() == pytest.approx(100 * recalls.mean())
    assert [list(map(int, line.split()[-5:])) for line in confusion.as_text().splitlines()[1:]] == matrix.tolist()


def test_many_classes_print_as_a_list_of_mistakes():
    text = Confusion([f"c{number}" for number in range(345)], Counter({(0, 0): 5, (7, 300): 3})).as_text()
    assert "3  c7 taken for c300" in text and max(map(len, text.splitlines())) < 80
