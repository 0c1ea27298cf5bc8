"""What a release stored must open in every later one. Never remake a sample: add one for each new format version.

run-v1 is an 8-step run on shards-v1 with a checkpoint at step 6. It began from mostly zero weights, so it packs small.
run-v2 is a frozen run that started from it, with the target's one image labelled.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch

import ltc_scale
from ltc_scale.cli import main
from ltc_scale.config.loading import load_config
from ltc_scale.config.schema import TrainSettings
from ltc_scale.errors import UserError
from ltc_scale.runs.cards import Result, RunCard
from ltc_scale.runs.checkpoints import Checkpoints
from ltc_scale.runs.history import read_history

STORED = Path(__file__).parents[1] / "stored"
PURE_COLOURS = torch.eye(3)[:, :, None, None].expand(3, 3, 32, 32)
CHANCE_OF_BLUE = torch.tensor([0.51613, 0.47894, 0.47511])


@pytest.fixture
def run(tmp_path):
    with tarfile.open(STORED / "run-v1.tar.xz") as archive:
        archive.extractall(tmp_path / "run", filter="data")
    return tmp_path / "run"


def test_the_stored_model_gives_the_answers_that_it_gave(run):
    model = ltc_scale.load_model(run / "model", device="cpu")
    assert model.classes == ["blue", "red"]
    torch.testing.assert_close(model.probabilities(PURE_COLOURS)[:, 0], CHANCE_OF_BLUE, atol=1e-4, rtol=0)


def test_the_stored_frozen_run_gives_the_answers_that_it_gave(tmp_path):
    with tarfile.open(STORED / "run-v2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    model = ltc_scale.load_model(tmp_path, device="cpu")
    unadapted = model.classifier.method.unadapted()(model.features(PURE_COLOURS))[0].softmax(1)
    assert unadapted[:, 0].tolist() == pytest.approx([0.44249, 0.61719, 0.6208], abs=1e-3)
    assert model.probabilities(PURE_COLOURS)[:, 0].tolist() == pytest.approx([0.07041, 0.79874, 0.22223], abs=1e-3)
    assert Result.load(tmp_path).target_labels_used == len(model.card.labelled) == 1
    assert (
        main(["report", str(tmp_path), "--shards", str(STORED / "shards-v1"), "--out", str(tmp_path / "a.html")]) == 0
    )


def test_a_run_of_the_first_release_keeps_its_recipe_where_the_defaults_have_changed(run):
    config = RunCard.load(run).fill_in(load_config(None))
    assert (config.train.finetune, config.model.backbone) == (True, "digits_small")
    assert (config.train.teaching, config.method.follow_shares, config.data.source_images) == (0, False, None)
    assert not config.method.target_graph


def test_the_stored_run_folder_is_read_whole(run, tmp_path):
    assert Result.load(run).steps == 8
    assert [record.step for record in read_history(run / "metrics.jsonl")] == [1, 2, 4, 6, 8]
    assert main(["report", str(run), "--out", str(tmp_path / "report.html")]) == 0


def test_the_stored_checkpoint_resumes_to_the_stored_model(run, run_ranks, tmp_path):
    (tmp_path / "config.json").write_text(RunCard.load(run).config.model_dump_json())
    shutil.rmtree(run / "model")
    paths = [f"data.shards={STORED / 'shards-v1'}", f"run.dir={run}"]
    run_ranks(1, "launch/train.py", "--config", tmp_path / "config.json", *paths)
    assert Result.load(run).resumed_from == 6
    resumed = ltc_scale.load_model(run, device="cpu").probabilities(PURE_COLOURS)[:, 0]
    torch.testing.assert_close(resumed, CHANCE_OF_BLUE, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("kind", "file", "read"),
    [
        ("model", "model/model.json", ltc_scale.load_model),
        ("run", "run.json", RunCard.load),
        ("result", "result.json", Result.load),
        (
            "checkpoint",
            "checkpoints/step-000000006/checkpoint.json",
            lambda run: Checkpoints(run / "checkpoints", TrainSettings()).newest_whole(),
        ),
    ],
)
def test_a_newer_format_is_refused_by_name(run, kind, file, read):
    (run / file).write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match=f"{kind} format version 99"):
        read(run)
