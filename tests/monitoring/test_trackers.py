"""Trackers on files alone: nothing here is sent to any host."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness.forked_job import ForkedJob
from ltc_scale import cli
from ltc_scale.backbones.build import build_backbone
from ltc_scale.metrics import trackers
from ltc_scale.metrics.trackers import Feed, TrackerSink
from ltc_scale.runs.folder import RunFolder
from ltc_scale.runs.history import HistorySink, Record

ODD_NAME = "../site (1)"


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(trackers, "PATIENCE_SECONDS", 600)
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "MLFLOW_"))}
    folders = {f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CACHE", "CONFIG", "DATA")}
    with mock.patch.dict(os.environ, kept | folders | trackers.DEFAULTS | {"WANDB_MODE": "offline"}, clear=True):
        yield


def feed(tracker):
    run = Path("run")
    return Feed(tracker=tracker, run_dir=run, stage="frozen", history=run / "metrics.jsonl", settings={"run.seed": 7})


def job(tracker, steps, ending):
    """A start that takes these steps."""
    Path("run").mkdir(exist_ok=True)
    sinks = [HistorySink(feed(tracker).history, steps.start - 1), TrackerSink(feed(tracker))]
    for step in steps:
        figures = {"losses": {"source": step}, "accuracy": {ODD_NAME: 50}}
        for sink in sinks:
            sink.write(Record(step=step, progress=step / 5, time=step, learning_rate=1, skipped_steps=0, **figures))
    for sink in sinks:
        sink.close(ending)


def killed_and_resumed(tracker):
    job(tracker, range(1, 4), "failed")
    job(tracker, range(3, 6), "finished")


def curve(folder, name):
    return [(event.step, event.value) for event in EventAccumulator(str(folder)).Reload().Scalars(name)]


def test_tensorboard_has_each_step_once_after_a_resume(capsys):
    killed_and_resumed("tensorboard")
    assert capsys.readouterr().err == ""
    assert curve(feed("tensorboard").folder, "losses/source") == [(step, step) for step in range(1, 6)]


def test_mlflow_has_one_run_with_each_step_once_after_a_resume(capsys):
    killed_and_resumed("mlflow")
    assert capsys.readouterr().err == ""
    (run,) = (path.parent for path in Path("mlruns").glob("*/*/metrics"))
    lines = (run / "metrics/losses/source").read_text().splitlines()
    assert [list(map(float, line.split()[1:3])) for line in lines] == [[step, step] for step in range(1, 6)]
    assert (run / "params/run.seed").read_text() == "7"
    assert [path.name for path in (run / "metrics/accuracy").iterdir()] == ["___site__1_"]


def test_wandb_gets_the_whole_curve_under_one_id_after_a_resume(capsys):
    from wandb.proto.wandb_internal_pb2 import Record as Entry

    killed_and_resumed("wandb")
    assert capsys.readouterr().err == ""
    first, second = sorted(feed("wandb").folder.glob("wandb/offline-run-*/*.wandb"))
    assert first.name == second.name
    # After the file's header, each entry has one of 7 bytes: a checksum, a length and a type.
    content, losses = second.read_bytes()[7:], []
    while content:
        end = 7 + int.from_bytes(content[4:6], "little")
        history, content = Entry.FromString(content[7:end]).history, content[end:]
        values = {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in history.item}
        losses += [(history.step.num, values["losses/source"])] if values else []
    assert losses == [(step, step) for step in range(1, 6)]


def test_the_curves_of_a_frozen_stage_on_two_ranks_outlive_its_folder(tiny):
    safetensors.torch.save_file(build_backbone("digits_small", 32).network.state_dict(), "weights.safetensors")
    words = ["train.finetune=auto", "model.pretrained=weights.safetensors", "data.features=features", "train.steps=4"]
    with ForkedJob(2, ["train", *tiny, *words, "run.dir=run", "monitoring.trackers=tensorboard"]) as ranks:
        assert ranks.wait() == [0, 0] and "Warning" not in ranks.output, ranks.output
    run, folder = RunFolder(Path("run")), feed("tensorboard").folder
    assert not run.first_stage.path.exists()
    assert curve(folder, "loss") == [(record.step, pytest.approx(record.loss)) for record in run.history()]
    assert curve(folder, "accuracy/red")[-1] == (4, pytest.approx(run.result().target_accuracy))


@pytest.mark.parametrize(
    ("program", "patience", "expected"),
    [
        ("raise OSError('no server')", 600, "failed: OSError: no server"),
        ("import signal; signal.pause()", 0, "was ended"),
    ],
)
def test_a_tracker_that_fails_or_hangs_is_one_warning(monkeypatch, capsys, program, patience, expected):
    monkeypatch.setattr(trackers, "COMMAND", [sys.executable, "-c", program])
    monkeypatch.setattr(trackers, "PATIENCE_SECONDS", patience)
    job("wandb", range(1, 2000), "finished")
    warnings = capsys.readouterr().err
    assert warnings.count("Warning") == 1 and expected in warnings


def test_a_folder_that_cannot_be_written_is_one_warning(capsys):
    Path("run").mkdir()
    Path("run/trackers").write_text("a file")
    job("mlflow", range(1, 3), "finished")
    assert capsys.readouterr().err.count("Warning: mlflow could not start") == 1


@pytest.mark.parametrize("command", ["train", "sweep"])
def test_a_missing_package_is_said_before_training(command, tiny, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    settings = [setting for setting in tiny if command == "train" or not setting.startswith("data.target")]
    assert cli.main([command, *settings, "monitoring.trackers=tensorboard,wandb"]) == 1
    assert "pip install 'ltc-scale[wandb]'" in capsys.readouterr().err
    assert not Path("runs").exists()
