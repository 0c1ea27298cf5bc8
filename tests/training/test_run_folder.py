"""A run never takes over, or wipes, what is not its own to remake."""

import shutil
from importlib.metadata import version

import pytest

from ltc_scale.runs.cards import Result, RunCard


def test_a_folder_with_foreign_files_is_refused_and_left_as_it_was(run_command, tiny, photos, tmp_path):
    folder = shutil.copytree(photos, tmp_path / "photos")
    before = sorted(folder.rglob("*"))
    output = run_command("train", *tiny, f"run.dir={folder}", status=1)
    assert "files that are not this run's" in output and "elete" not in output and sorted(folder.rglob("*")) == before


@pytest.mark.parametrize(("gone", "status"), [(["checkpoints"], 0), (["model"], 0), (["checkpoints", "model"], 1)])
def test_a_rerun_keeps_a_finished_runs_metrics(run_command, tiny, finished_run, tmp_path, gone, status):
    run = shutil.copytree(finished_run, tmp_path / "run")
    for name in gone:
        shutil.rmtree(run / name)
    run_command("train", *tiny, f"run.dir={run}", status=status)
    assert (run / "metrics.jsonl").read_bytes() == (finished_run / "metrics.jsonl").read_bytes()
    assert Result.load(run).target_accuracy == Result.load(finished_run).target_accuracy


def test_a_run_records_the_release(finished_run):
    assert RunCard.load(finished_run).begun_with == Result.load(finished_run).version == version("ltc-scale")


def test_inputs_larger_than_the_stored_images_are_named(run_command, tiny, shards, tmp_path):
    copy = shutil.copytree(shards, tmp_path / "shards")
    manifest = copy / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"shorter_side": 320', '"shorter_side": 24'))
    output = run_command("train", *tiny, "train.steps=1", f"data.shards={copy}", f"run.dir={tmp_path / 'run'}")
    assert "--shorter-side 32" in output
