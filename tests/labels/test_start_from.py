import pytest
from safetensors.torch import load_file

from ltc_scale.data.sharding.build import build_shards
from ltc_scale.runs.cards import Result
from ltc_scale.runs.model import ModelCard

STILL = ["train.steps=2", "train.learning_rate=1e-12", "train.head_rate_factor=1", "monitoring.port=null"]


def test_weights_are_taken_over_and_classes_matched_by_name(run_command, finished_run, photos, tmp_path):
    names = {"across": "new", "down": "DOWN", "rising": "rising"}
    for number, file in enumerate(sorted(photos.glob("*/*"))):
        if file.parent.name in names:
            copy = tmp_path / "images" / "ab"[number % 2] / names[file.parent.name] / file.name
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(file.read_bytes())
    build_shards(tmp_path / "images", tmp_path / "shards", workers=1, quiet=True)
    untouched = {path: path.read_bytes() for path in finished_run.rglob("*") if path.is_file()}
    settings = [f"data.shards={tmp_path / 'shards'}", "data.target=b", f"model.start_from={finished_run}"]
    run_command("train", *settings, *STILL, f"run.dir={tmp_path / 'run'}")

    assert untouched == {path: path.read_bytes() for path in finished_run.rglob("*") if path.is_file()}
    runs = [finished_run / "model", tmp_path / "run/model"]
    (old, new), (old_classes, classes) = (
        [load_file(run / "weights.safetensors") for run in runs],
        [ModelCard.load(run).classes for run in runs],
    )
    assert new["backbone.0.weight"] == pytest.approx(old["backbone.0.weight"], abs=1e-8)
    rows, old_rows = new["head.gcn.second.weight"], old["head.gcn.second.weight"]
    for name in ("DOWN", "rising"):
        assert rows[classes.index(name)] == pytest.approx(old_rows[old_classes.index(name.lower())], abs=1e-8)
    assert (rows[classes.index("new")] - old_rows).abs().amax(1).min() > 1e-3
    assert not Result.load(tmp_path / "run").uses_target_labels


@pytest.mark.parametrize("finetune", ["true", "false"])
def test_a_target_that_was_a_source_is_named_as_a_leak(run_command, finished_run, shards, tmp_path, finetune):
    settings = [f"data.shards={shards}", "data.target=blue", f"model.start_from={finished_run}", *STILL]
    paths = [f"run.dir={tmp_path / 'run'}", f"data.features={tmp_path / 'cache'}"]
    assert "has learnt its labels" in run_command("train", *settings, *paths, f"train.finetune={finetune}")
    assert Result.load(tmp_path / "run").uses_target_labels


def test_learnt_labels_are_remembered_down_a_chain_of_starts(run_command, photos, tmp_path):
    for number, file in enumerate(sorted(photos.glob("*/*"))):
        (copy := tmp_path / "images" / "abc"[number % 3] / file.parent.name / file.name).parent.mkdir(0o777, True, True)
        copy.write_bytes(file.read_bytes())
    build_shards(tmp_path / "images", tmp_path / "shards", workers=1, quiet=True)
    *others, given = sorted((tmp_path / "images/c").glob("*/*"))
    (tmp_path / "labels.csv").write_text(f"path,label\n{given.name},{given.parent.name}\n")

    def train(name, *settings):
        run_command("train", f"data.shards={tmp_path / 'shards'}", *STILL, *settings, f"run.dir={tmp_path / name}")
        return Result.load(tmp_path / name)

    train("first", "data.target=c", "model.backbone=digits_small", f"data.target_labels={tmp_path / 'labels.csv'}")
    second = train("second", "data.target=c", "data.sources=a", f"model.start_from={tmp_path / 'first'}")
    assert (second.target_images, second.uses_target_labels) == (len(others), False)
    assert train("third", "data.target=b", f"model.start_from={tmp_path / 'second'}").uses_target_labels
    assert ModelCard.load(tmp_path / "third/model").labelled == ModelCard.load(tmp_path / "first/model").labelled != []


@pytest.mark.parametrize(
    ("setting", "message"), [("model.backbone=resnet18", "is a digits_small"), ("model.start_from=none", "no model in")]
)
def test_a_start_that_cannot_be_is_refused(run_command, tiny, finished_run, tmp_path, setting, message):
    settings = [*tiny, f"model.start_from={finished_run}", setting, f"run.dir={tmp_path / 'run'}"]
    assert message in run_command("train", *settings, status=1)
