"""Whole runs on frozen features, and the stages that may follow."""

import csv
import json
import operator
import os
import re
import shutil
import signal
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import ltc_scale
from ltc_scale.config.automatic import resolve
from ltc_scale.config.loading import load_config, preset_names
from ltc_scale.data.features import FeatureCache
from ltc_scale.data.manifest import Manifest
from ltc_scale.data.reader import open_split
from ltc_scale.data.source import ImageSource
from ltc_scale.data.task import open_task
from ltc_scale.method.ltc.frozen import FrozenLtC
from ltc_scale.runs.cards import Result, RunCard
from ltc_scale.runs.folder import RunFolder
from ltc_scale.training import evaluation, feature_pass, finish, stages
from tests.conftest import CLASSES
from tests.faults import injected

IMAGES = 48 + 43 + 38 + 3 * 23


@pytest.fixture
def train(run_command, frozen_settings, shards, tmp_path):
    def run(*settings, name="run", **options):
        paths = [f"data.shards={shards}", f"run.dir={tmp_path / name}", f"data.features={tmp_path / 'cache'}"]
        return run_command("train", *frozen_settings, "data.target=red", *paths, *settings, **options)

    return run


def cached(output):
    return int(re.search(rf"features {IMAGES} images, (\d+) of them", output)[1])


def weights(run):
    return (run / "model/weights.safetensors").read_bytes()


def test_the_run_learns_the_target_and_estimates_its_shares(command, frozen_run):
    result = Result.load(frozen_run)
    assert result.target_accuracy > 60 and (result.finetuned, result.graph_nodes) == (False, 12)
    scored = json.loads(command("evaluate", frozen_run, "--json").out)["classes"].values()
    given = {name: sum(each["predicted"].get(name, 0) for each in scored) / 23 for name in CLASSES}
    assert result.target_shares == pytest.approx(given)


def killed_after_two_files(rank):
    feature_pass.SAVE_EVERY_SECONDS, add, calls = 0, FeatureCache.add, []

    def counted(*arguments):
        add(*arguments)
        calls.append(None)
        if len(calls) == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    FeatureCache.add = counted


def test_a_killed_pass_resumes_and_a_damaged_file_is_made_again(train, frozen_run, tmp_path):
    train(prepare=killed_after_two_files, status=-signal.SIGKILL)
    assert cached(train()) == 48 + 43
    largest = max((tmp_path / "cache").glob("*/*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-2] + b"\0\x7b")
    assert cached(train(name="again")) == IMAGES - 48
    assert weights(tmp_path / "run") == weights(tmp_path / "again") == weights(frozen_run)


def test_the_cache_serves_another_target_and_method_but_no_other_weights(train, frozen_run, frozen_settings, tmp_path):
    shutil.copytree(frozen_run.parent / "cache", tmp_path / "cache")
    assert cached(train("data.target=blue", "method.name=dann")) == IMAGES
    content = Path(frozen_settings[1].partition("=")[2]).read_bytes()
    (other := tmp_path / "other.safetensors").write_bytes(content[:-4] + bytes(4))
    assert cached(train(f"model.pretrained={other}", name="other")) == 0


def test_ranks_share_the_pass_and_hold_one_graph(train, frozen_run, tmp_path):
    train("train.batch_per_domain=64", world=2)
    result = Result.load(tmp_path / "run")
    assert len(result.graph_digests) == 2 and len(set(result.graph_digests)) == 1
    assert result.target_accuracy == Result.load(frozen_run).target_accuracy


def print_what_is_adapted_to(rank):
    adapt = FrozenLtC.adapt

    def patched(method, domains, beat):
        print(f"adapting to {len(domains[-1].labels)} images with labels {set(domains[-1].labels.tolist())}")
        return adapt(method, domains, beat)

    FrozenLtC.adapt = patched


def test_adapting_reads_neither_the_test_split_nor_a_label(train):
    assert "adapting to 38 images with labels {-1}" in train(prepare=print_what_is_adapted_to)


def test_fine_tuning_ends_with_a_graph_of_the_train_split_that_changes_no_weight(
    run_command, tiny, finished_run, shards, tmp_path
):
    run_command("train", *tiny, "method.target_graph=false", f"run.dir={tmp_path}")
    plain, closed = (load_file(run / "model/weights.safetensors") for run in (tmp_path, finished_run))
    assert all(torch.equal(tensor, closed[name]) for name, tensor in plain.items())
    remembered = [list(ltc_scale.load_model(run).remembered) for run in (tmp_path, finished_run)]
    assert remembered == [[], open_split(shards, Manifest.load(shards), "red", "train").digests()]


def overflowing(rank):
    gather = evaluation.features_of_all_ranks
    evaluation.features_of_all_ranks = lambda *given: (found := gather(*given))._replace(values=found.values / 0)


def test_features_that_overflow_leave_the_fine_tuned_head_alone(run_command, tiny, tmp_path):
    run_command("train", *tiny, f"run.dir={tmp_path}", prepare=overflowing)
    model = ltc_scale.load_model(tmp_path)
    assert not model.remembered and model.probabilities(torch.zeros(3, 32, 32)).sum() == pytest.approx(1)


def test_every_interface_gives_the_same_answers(command, predict, frozen_run, shards, photos, tmp_path):
    folder = shutil.copytree(photos, tmp_path / "photos")
    for number, content in enumerate(open_split(shards, Manifest.load(shards), "red", "train").read(slice(9))):
        (folder / f"remembered{number}.png").write_bytes(content)
    rows = predict(frozen_run, folder)
    model, files = ltc_scale.load_model(frozen_run, device="cpu"), [row["path"] for row in rows]
    chances = model.probabilities(files).numpy()
    assert [row["label"] for row in rows] == [model.classes[best] for best in chances.argmax(1)]
    assert [float(row["confidence"]) for row in rows] == pytest.approx(chances.max(1), abs=1e-3)

    command("export", frozen_run, "--out", tmp_path / "model.onnx")
    pixels = np.stack([np.asarray(Image.open(file), np.float32).transpose(2, 0, 1) / 255 for file in files])
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"pixels": pixels})
    np.testing.assert_allclose(exported, chances, atol=1e-3)
    scored = json.loads(command("evaluate", frozen_run, shards, "--json").out)
    assert scored["accuracy"] == pytest.approx(Result.load(frozen_run).target_accuracy)
    assert model.features(files).shape == (len(files), 128)


def test_the_report_shows_the_targets_groups(command, frozen_run, tmp_path):
    command("report", frozen_run, "--out", tmp_path / "report.html")
    groups = (tmp_path / "report.html").read_text().partition('id="groups"')[2]
    assert {"across", "down"} <= set(re.findall(r"<b>(\w+)</b>", groups)) and "<img" in groups
    assert sum(map(int, re.findall(r"% of (\d+) image", groups))) == 23


@pytest.mark.parametrize("gpu", [False, True])
def test_only_a_command_that_says_nothing_of_fine_tuning_begins_frozen(gpu):
    default = resolve(load_config(None), gpu)
    assert (default.train.finetune, default.model.backbone) == (False, "dinov2_base" if gpu else "dinov2_small")
    for setting in ["data.image_size=96", "train.steps=9", "train.learning_rate=1", "model.batch_norm=pooled"]:
        tuned = resolve(load_config(None, [setting]), gpu)
        assert (tuned.train.finetune, tuned.model.backbone) == (True, "resnet50" if gpu else "resnet18")
    assert [name for name in preset_names() if not resolve(load_config(name), gpu).train.finetune] == [
        "domainnet_frozen"
    ]


def test_features_that_fit_end_the_run(train, frozen_run, tmp_path):
    train("train.finetune=auto")
    assert weights(tmp_path / "run") == weights(frozen_run) and not (tmp_path / "run/frozen").exists()
    assert "already finished" in train("train.finetune=auto")


def fine_tuning_follows(margin, stop_at, rank):
    stages.FEWEST_IMAGES_PER_CLASS, finish.SOURCE_MARGIN = 1, margin
    injected.before_each_step(
        lambda job, step: job.config.train.finetune and step == stop_at and os.kill(os.getpid(), signal.SIGINT)
    )


def test_the_frozen_model_serves_until_fine_tuning_has_finished(train, predict, command, photos, tmp_path):
    settings, run = ["train.finetune=auto", "train.batch_per_domain=4"], tmp_path / "run"
    train(*settings, prepare=partial(fine_tuning_follows, 100, 5), status=130)
    assert len(predict(run, photos)) == 23
    train(*settings, prepare=partial(fine_tuning_follows, 100, 0))
    assert Result.load(run).finetuned and Result.load(run).resumed_from > 0 and RunCard.load(run).config.train.finetune
    with (labels := tmp_path / "labels.csv").open("w") as file:
        csv.writer(file).writerows([("path", "label"), ("train0.png", "across")])
    assert "Before adapting: " in command("evaluate", run, "--labels", labels).out

    history = (run / "metrics.jsonl").read_bytes()
    shutil.rmtree(run / "checkpoints")
    (run / "model").rename(tmp_path / "moved")
    assert "holds a finished run" in train(*settings, status=1)
    assert (run / "metrics.jsonl").read_bytes() == history


def test_fine_tuning_that_loses_on_the_sources_is_dropped(train, tmp_path):
    settings = ["train.finetune=auto", "train.batch_per_domain=4"]
    assert "frozen model is kept" in train(*settings, prepare=partial(fine_tuning_follows, -100, 0))
    assert not Result.load(tmp_path / "run").finetuned and ltc_scale.load_model(tmp_path / "run").card.frozen
    assert "already finished" in train(*settings)


def collapsing(rank):
    stages.FEWEST_IMAGES_PER_CLASS, finish.COLLAPSE_MIN_STEPS, finish.has_collapsed = 1, 0, lambda *_: True


def test_fine_tuning_that_collapses_is_dropped(train, command, tmp_path):
    assert "frozen model is kept" in train("train.finetune=auto", "train.batch_per_domain=4", prepare=collapsing)
    command("report", tmp_path / "run", "--out", tmp_path / "report.html")
    assert not Result.load(tmp_path / "run").finetuned and "was dropped" in (tmp_path / "report.html").read_text()


def signalled_in(owner, name, number, rank):
    function = getattr(owner or stages, name)
    setattr(owner or stages, name, lambda *given: (os.kill(os.getpid(), number), function(*given))[1])


def test_the_time_limit_stops_the_pass(train):
    stopping = partial(signalled_in, FeatureCache, "add", signal.SIGUSR1)
    assert "Stopped by SIGUSR1 in the pass" in train(prepare=stopping, status=75)
    assert cached(train()) == 48


def test_a_finished_first_stage_serves_no_other_task(train, tmp_path):
    settings = ["train.finetune=auto", "train.batch_per_domain=4"]
    train(*settings, prepare=partial(signalled_in, None, "_misfit", signal.SIGTERM), status=-signal.SIGTERM)
    for other in [
        ["data.target=blue"],
        ["train.finetune=true", "run.seed=1"],
        ["train.finetune=false", "train.steps=9"],
    ]:
        assert "holds a different run" in train(*settings, *other, status=1)
    assert "features " not in train(*settings) and Result.load(tmp_path / "run").target == "red"


@pytest.mark.parametrize(("agreement", "teaching"), [(0.79, 0), (0.81, 0.5)])
def test_on_a_gpu_only_features_that_fit_teach(frozen_run, shards, tmp_path, agreement, teaching):
    Result.load(frozen_run).model_copy(update={"agreement": agreement}).save(tmp_path)
    ranks = SimpleNamespace(on_gpu=True, together=operator.call, on_first=operator.call)
    given, fits = load_config(None), not stages._misfit(RunFolder(tmp_path), small_images=False)
    tuning = stages._fine_tuning(given, resolve(given, True), open_task(shards, "red", None), ranks, False, fits)
    assert (tuning.model.backbone, tuning.train.teaching) == ("dinov2_base", teaching)


def print_target_labels(rank):
    read = ImageSource.read

    def patched(source, position):
        encoded = read(source, position)
        print(f"at {position}: {(encoded.labels[source.layout.target()] >= 0).sum()} labels\n", end="", flush=True)
        return encoded

    ImageSource.read = patched


def test_the_frozen_stage_teaches_its_share_of_fine_tuning(train):
    settings = ["train.finetune=true", "train.teaching=0.5", "train.batch_per_domain=8", "train.steps=10"]
    found = re.findall(r"at (\d+): (\d+) labels", train(*settings, prepare=print_target_labels))
    labels = {int(position): int(count) for position, count in found}
    assert sum(labels[8 * step] for step in range(5)) in range(20, 30) and not any(labels[8 * n] for n in range(5, 10))
