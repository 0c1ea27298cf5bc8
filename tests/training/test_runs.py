"""Whole runs, as a user starts them."""

import json
import shutil

import pytest

from ltc_scale.data.manifest import Manifest
from ltc_scale.inference.evaluation import evaluate
from ltc_scale.runs.history import read_history
from tests.conftest import CLASSES, ROOT

SEVERAL_RUNS = """
import json, multiprocessing, sys
import deepspeed
from ltc_scale.cli import main
for settings in json.loads(sys.argv[1]):  # Forked, so that the imports are paid for once.
    run = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(main(["train", *settings])))
    run.start()
    run.join()
    assert run.exitcode == 0
"""


def result_of(folder):
    return json.loads((folder / "result.json").read_text())


def test_a_run_leaves_its_files(finished_run):
    result = result_of(finished_run)
    assert list(result["source_accuracy"]) == ["blue", "green"]
    assert (result["steps"], result["resumed_from"], result["graph_nodes"]) == (40, 0, 12)
    assert 0.1 < result["neighbour_weight"] < 0.7
    assert 0 < result["target_score"] <= 1
    assert [record.step for record in read_history(finished_run / "metrics.jsonl")] == list(range(1, 41))
    assert sorted(path.name for path in (finished_run / "model").iterdir()) == ["model.json", "weights.safetensors"]


def test_target_labels_never_touch_the_weights(finished_run, make_shards, run_ranks, tiny, tmp_path):
    scrambled = make_shards(tmp_path / "scrambled", lambda number, name: CLASSES[number * number % 7 % 4])
    bare = make_shards(tmp_path / "bare", lambda number, name: None)
    partly = make_shards(tmp_path / "partly", lambda number, name: name if number < 4 else None)
    runs = [[*tiny, f"data.shards={shards}", f"run.dir={shards}-run"] for shards in (scrambled, bare, partly)]
    # Nor does how often the run is scored.
    runs[1].append("train.evaluations=3")
    run_ranks(1, "-c", SEVERAL_RUNS, json.dumps(runs))

    weights = (finished_run / "model/weights.safetensors").read_bytes()
    for name in ("scrambled-run", "bare-run", "partly-run"):
        assert (tmp_path / name / "model/weights.safetensors").read_bytes() == weights
    assert result_of(tmp_path / "scrambled-run")["target_accuracy"] != result_of(finished_run)["target_accuracy"]
    assert result_of(tmp_path / "bare-run")["target_accuracy"] is None
    assert result_of(tmp_path / "partly-run")["target_images"] == 4


def test_every_baseline_and_the_papers_settings_learn_on_the_same_loop(run_ranks, tiny, tmp_path):
    variants = {name: [f"method.name={name}"] for name in ("ltc", "source_only", "dann", "m3sda", "oracle")}
    variants["no_graph"] = ["method.graph=false"]
    variants["one_source"] = ["data.sources=green"]
    variants["paper"] = ["--config", "paper/digits5", "train.learning_rate=0.01"]
    runs = [
        [*settings, *tiny, "train.batch_per_domain=12", "train.steps=80", f"run.dir={tmp_path / name}"]
        for name, settings in variants.items()
    ]
    run_ranks(1, "-c", SEVERAL_RUNS, json.dumps(runs))

    results = {name: result_of(tmp_path / name) for name in variants}
    assert all(min(result["source_accuracy"].values()) > 70 for result in results.values())
    assert results["ltc"]["target_accuracy"] > 90
    assert [name for name, result in results.items() if result["uses_target_labels"]] == ["oracle"]
    assert {name: result["graph_nodes"] for name, result in results.items() if result["graph_nodes"]} == {
        "ltc": 12,
        "one_source": 8,
        "paper": 12,
    }


def test_two_ranks_score_as_evaluate_does_alone(run_ranks, shards, tiny, tmp_path):
    run_ranks(2, "launch/train.py", *tiny, "train.steps=4", f"run.dir={tmp_path}")
    result = result_of(tmp_path)
    for domain, accuracy in [("red", result["target_accuracy"]), *result["source_accuracy"].items()]:
        assert (
            evaluate(tmp_path / "model", shards, Manifest.load(shards), domain, None, "cpu").confusion.accuracy()
            == accuracy
        )
    assert result["target_images"] == 23
    assert len(result["graph_digests"]) == 2 and len(set(result["graph_digests"])) == 1


def test_a_run_killed_in_its_final_evaluation_ends_whole(finished_run, run_ranks, tiny, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run", ignore=shutil.ignore_patterns("model", "result.json"))
    (run / "metrics.jsonl").write_text("".join((run / "metrics.jsonl").read_text().splitlines(keepends=True)[:-1]))
    run_ranks(1, "launch/train.py", *tiny, f"run.dir={run}")
    history = list(read_history(run / "metrics.jsonl"))
    assert [record.step for record in history] == list(range(1, 41))
    assert (result_of(run)["resumed_from"], history[-1].accuracy["red"]) == (40, result_of(run)["target_accuracy"])
    assert (run / "model/model.json").read_bytes() == (finished_run / "model/model.json").read_bytes()


def test_the_papers_preset_keeps_its_loss_curve(run_ranks, tiny, tmp_path):
    run_ranks(1, "launch/train.py", "--config=paper/digits5", *tiny, "train.steps=12", f"run.dir={tmp_path}")
    stored = json.loads((ROOT / "tests/stored/paper-losses.json").read_text())
    found = [record.losses for record in read_history(tmp_path / "metrics.jsonl")]
    assert found == [pytest.approx(losses, rel=5e-3, abs=1e-4) for losses in stored]
