import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

from ltc_scale.cli import COMMANDS
from ltc_scale.data.sharding.build import build_shards
from ltc_scale.demo.miniature import miniature
from ltc_scale.runs.cards import Result

ROOT = Path(__file__).parents[2]


def test_the_wheel_holds_its_data_and_runs_the_demo_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
        wanted = ["presets/paper/pacs.json", "recipes/domainnet.json", "report/page.html"]
        assert {f"ltc_scale/{name}" for name in wanted} <= set(wheel.namelist())

    build_shards(miniature(train_images=600, test_images=20), tmp_path / "runs/demo/shards", workers=1, quiet=True)
    # The working folder comes first on the module path, so this is the wheel's code.
    demo = [sys.executable, "-m", "ltc_scale", "demo", "train.steps=3", "train.evaluations=1", "monitoring.port=null"]
    done = subprocess.run(demo, cwd=tmp_path, env=os.environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "synthetic" in done.stdout
    assert re.search(r"sources only +[\d.]+% of 20 images\n +adapted \(LtC-MSDA\) +[\d.]+%", done.stdout)
    result = Result.load(tmp_path / "runs/demo/ltc")
    assert (result.graph_nodes, result.ranks) == (2070, 2)


def test_help_names_every_command_and_imports_nothing_heavy():
    done = subprocess.run([sys.executable, "-Ximporttime", "-m", "ltc_scale", "--help"], capture_output=True, text=True)
    assert all(command in done.stdout for command in COMMANDS)
    assert not re.search(r"\| +(torch|numpy|deepspeed|matplotlib)$", done.stderr, re.MULTILINE)
