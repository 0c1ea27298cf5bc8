"""A method from outside the package: the documented example, in a folder that is not the checkout."""

import csv
import json
import os
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from PIL import Image

import ltc_scale
from harness.forked_job import ForkedJob
from ltc_scale import cli
from ltc_scale.backbones.build import build_backbone
from ltc_scale.config.automatic import resolve
from ltc_scale.config.loading import load_config
from ltc_scale.distributed.launchers import Place, export_place
from ltc_scale.errors import UserError
from ltc_scale.method import outside
from ltc_scale.runs.folder import RunFolder
from ltc_scale.sweep import launching
from ltc_scale.training.fast_path import rehearsal

PAGE = (Path(__file__).parents[2] / "docs" / "own-method.md").read_text()
(EXAMPLE,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
TRAIN, SWEEP, *USES = (line.split() for line in re.findall(r"^    ltc-scale (.*)", PAGE, re.MULTILINE))
NAME = "consistency:Consistency"
SHORT = ["train.steps=4", "train.evaluations=1"]
OTHERS = """
from pathlib import Path
from pydantic import field_validator
from ltc_scale import CommonSettings, Method

class Typed(Method):
    class Settings(CommonSettings):
        widths: tuple[int, ...]
        table: Path | None = None
        alignment: float = 7

        @field_validator("widths")
        def some(cls, widths):
            if 0 in widths:
                raise ValueError("no layer is empty")
            return widths

class Untyped(Method):
    Settings = dict
"""


def work_in(folder, monkeypatch):
    """As a new process would: with nothing named or imported."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", [*sys.path])
    outside._imported.cache_clear()
    for module in ("consistency", "others"):
        sys.modules.pop(module, None)


@pytest.fixture(scope="module")
def trained(tiny, shards, tmp_path_factory):
    """A user's folder after the page's first command, on two ranks."""
    folder = tmp_path_factory.mktemp("own")
    (folder / "consistency.py").write_text(EXAMPLE)
    with pytest.MonkeyPatch.context() as monkeypatch:
        work_in(folder, monkeypatch)
        with ForkedJob(2, [*TRAIN, *tiny, *SHORT]) as job:
            assert job.wait() == [0, 0], job.output
    shutil.copytree(shards, folder / "data/digits5")
    (folder / "photos").mkdir()
    Image.new("RGB", (32, 32), "red").save(folder / "photos/a.png")
    return folder


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    (tmp_path / "consistency.py").write_text(EXAMPLE)
    (tmp_path / "others.py").write_text(OTHERS)
    work_in(tmp_path, monkeypatch)
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def run(trained, tmp_path):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    return RunFolder(tmp_path / "runs/mine")


def test_it_trains_with_its_own_settings_losses_and_observations(run):
    last = run.history()[-1]
    assert (run.result().method, run.result().ranks) == (NAME, 2)
    assert run.card().config.method.threshold == 0.8
    assert last.losses.keys() == {"source", "consistency"} and 0 <= last.observations["confident"] <= 1
    assert last.views_per_second == pytest.approx(last.images_per_second * 4 / 3)


def test_no_command_imports_what_a_folder_names(run, capsys):
    for words in USES:
        assert cli.main(words[:-2]) == 1
        assert f"name it: --method {NAME}" in capsys.readouterr().err
    for other in (None, "others:Typed"):
        with pytest.raises(UserError, match=f"method='{NAME}'"):
            ltc_scale.load_model(run.path, method=other)
    assert "consistency" not in sys.modules


def test_its_model_serves_every_command_once_it_is_named(run, capsys):
    for words in USES:
        os.environ.pop(outside.NAMED, None)
        assert cli.main([*words, *["--images=4"] * (words[0] == "report")]) == 0
    assert f"{run.result().target_accuracy:.2f}% of 23 test images" in capsys.readouterr().out
    assert all(text in Path("report.html").read_text() for text in (NAME, "Confident", "method.threshold"))
    pixels = torch.rand(3, 3, 32, 32)
    (exported,) = onnxruntime.InferenceSession("mine.onnx").run(None, {"pixels": pixels.numpy()})
    for method in (NAME, sys.modules["consistency"].Consistency):
        del os.environ[outside.NAMED]
        model = ltc_scale.load_model(run.path, device="cpu", method=method)
        np.testing.assert_allclose(exported, model.probabilities(pixels), atol=1e-4)


@pytest.mark.parametrize(
    ("old", "new", "part"),
    [
        ("weight: float", "strength: float", "settings"),
        (
            "    @classmethod",
            "    def build_head(self, _):\n        return F.torch.nn.ReLU()\n    @classmethod",
            "weights",
        ),
    ],
)
def test_code_that_has_changed_since_training_is_named_as_the_cause(run, old, new, part):
    Path("consistency.py").write_text(EXAMPLE.replace(old, new))
    with pytest.raises(UserError, match=f"{part} do not fit the code given for {NAME}"):
        ltc_scale.load_model(run.path, method=NAME)


def test_a_run_is_not_resumed_with_other_settings_of_the_method(run, tiny):
    with ForkedJob(1, [*TRAIN, *tiny, *SHORT, "method.weight=3"]) as job:
        assert job.wait() == [1] and "method.weight was 1.0 and is now 3.0" in job.output


def test_it_trains_on_frozen_features_in_a_folder_named_for_it(tiny, tmp_path):
    safetensors.torch.save_file(build_backbone("digits_small", 32).network.state_dict(), "weights.safetensors")
    frozen = ["train.finetune=false", "model.pretrained=weights.safetensors", "data.features=features"]
    with ForkedJob(1, ["train", *tiny, *SHORT, *frozen, f"method.name={NAME}"]) as job:
        assert job.wait() == [0], job.output
    model = ltc_scale.load_model("runs/stripes/red-consistency_Consistency-seed0", device="cpu", method=NAME)
    assert model.card.frozen and model.probabilities(torch.rand(3, 32, 32)).sum() == pytest.approx(1)


def test_a_rehearsal_finds_it_and_its_settings(tiny):
    export_place(Place(0, 1, 0, 1))
    config = resolve(load_config(None, [*tiny, f"method.name={NAME}", "method.threshold=0"]), gpu=False)
    script = rehearsal.Script(config=config, classes=4, domains=3, world=1, device="cpu", precision="float32")
    assert rehearsal._rehearse(script) == ""


def test_a_sweep_varies_its_settings_and_lists_its_observations(tiny, monkeypatch):
    def start(run, environment):
        with ForkedJob(1, ["train", "--config", run.config_file]) as job:
            assert job.wait() == [0], job.output
        return mock.Mock()

    monkeypatch.setattr(launching, "_start", start)
    settings = [setting for setting in tiny if not setting.startswith("data.target")]
    assert cli.main([*SWEEP, *settings, *SHORT, "method.threshold=0", "--targets=red", "--out=out"]) == 0
    light, heavy = csv.DictReader(Path("out/runs.csv").read_text().splitlines())
    assert (light["setting"], light["observations/confident"]) == ("method.weight=0.5", "1.0")
    assert float(heavy["losses/consistency"]) > 2 * float(light["losses/consistency"]) > 0
    assert cli.main(["sweep", f"--vary=method.name={NAME}", "method.weight=2", *settings, "--dry-run"]) == 0


def test_settings_are_typed_alike_from_a_file_and_a_command_line():
    Path("a.json").write_text(json.dumps({"method": {"name": "others:Typed", "widths": [3, 4], "table": "t.csv"}}))
    typed = load_config(None, ["method.widths=3,4", "method.table=t.csv", "method.name=others:Typed"]).method
    assert load_config("a.json").method == typed and (typed.widths, typed.table) == ((3, 4), Path("t.csv"))


def test_a_preset_gives_it_the_common_settings_and_none_of_the_default_methods():
    method = load_config("digits_small", ["method.name=others:Typed", "method.widths=1"]).method
    assert (method.ramp, method.alignment) == (0.2, 7)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (f"name={NAME} treshold=1", "Did you mean 'method.threshold'?"),
        (f"name={NAME} threshold=2", "It must be less than or equal to 1"),
        ("name=dann threshold=1", "no setting 'method.threshold'"),
        ("name=others:Typed", "method.widths: Field required"),
        ("name=others:Typed widths=1,0", "no layer is empty"),
        ("name=others:Untyped", "Derive them from ltc_scale.CommonSettings"),
        ("name=others:Path", "others.py has no subclass of ltc_scale.Method called Path"),
        ("name=absent.module:Class", "there is no module 'absent'"),
        ("name=broken:Class", "broken.py, line 2: ModuleNotFoundError: No module named 'absent'"),
        ("name=./consistency.py:Consistency", "'oracle' or MODULE:CLASS"),
    ],
)
def test_a_mistake_is_named(overrides, expected):
    Path("broken.py").write_text("\nimport absent\n")
    with pytest.raises(UserError, match=re.escape(expected)):
        load_config(None, [f"method.{override}" for override in overrides.split()])
