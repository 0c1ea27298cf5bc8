import re
import shutil
from pathlib import Path

import numpy as np
import torch

PAGE = (Path(__file__).parents[2] / "docs" / "using.md").read_text()
PROGRAMS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def test_the_commands_and_programs_for_a_trained_model_run(
    command, finished_run, shards, photos, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(finished_run / "model", "runs/field/model")
    shutil.copytree(shards, "data/photos")
    Path("photos/field").mkdir(parents=True)
    for name, file in zip(["001.jpg", "002.jpg"], photos.glob("*/*"), strict=False):
        shutil.copy(file, Path("photos/field", name))
    for line in re.findall(r"^    ltc-scale (.*)", PAGE, re.MULTILINE):
        command(*line.replace("studio", "blue").split())
    names = {}
    for program in PROGRAMS[:-1]:
        exec(program, names)
    in_torch = names["ltc_scale"].load_model("runs/field", device="cpu").probabilities("photos/field/001.jpg")
    np.testing.assert_allclose(names["probabilities"], in_torch, atol=1e-4)


def test_the_head_learns_the_target_in_a_loop_of_ones_own():
    torch.manual_seed(0)
    exec(PROGRAMS[-1], names := {})
    assert (names["guesses"] == names["truth"][~names["is_source"]]).float().mean() > 0.8
    assert names["head"].graph.seen.all()
