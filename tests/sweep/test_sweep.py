import csv
import json
import os
import re
import shlex
import shutil
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st

from ltc_scale import cli
from ltc_scale.config.automatic import resolve
from ltc_scale.config.loading import load_config
from ltc_scale.data.manifest import Manifest
from ltc_scale.data.task import open_task
from ltc_scale.runs.cards import Result, RunCard
from ltc_scale.sweep import launching, plan
from ltc_scale.sweep.definition import SWEEPS, read_sweep
from ltc_scale.sweep.latex import latex_table
from ltc_scale.sweep.table import Entry

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "sweeps.md").read_text()


@pytest.fixture
def words(tiny, tmp_path):
    """The command for a sweep of this content."""

    def make(content, *more):
        (tmp_path / "sweep.json").write_text(json.dumps(content))
        settings = [setting for setting in tiny if not setting.startswith("data.target")]
        return ["sweep", f"--config={tmp_path / 'sweep.json'}", f"--out={tmp_path / 'out'}", *settings, *more]

    return make


@pytest.fixture
def trainer(monkeypatch, finished_run):
    """Stands in for training: a run scores 50 + 10 × its seed + its target's length, unless it is in `failing`."""

    class Trainer:
        def __init__(self):
            self.started, self.failing = [], set()

        def start(self, run, environment):
            self.started.append((run, environment))
            config = resolve(load_config(run.config_file), gpu=True)
            task = open_task(config.data.shards, config.data.target, config.data.sources)
            config.data.sources = task.sources
            run.folder.mkdir(exist_ok=True)
            RunCard(data_checksum=task.manifest.checksum(), config=config).save(run.folder)
            for part in ("checkpoints", "model"):
                (run.folder / part).mkdir(exist_ok=True)
            (run.folder / "model" / "model.json").touch()
            run.log.write_text("step 3\nError: the reason\n")
            if run.folder.name in self.failing:
                return subprocess.Popen(["false"])
            accuracy = 50 + 10 * config.run.seed + len(task.target)
            Result.load(finished_run).model_copy(update={"target_accuracy": accuracy}).save(run.folder)
            return subprocess.Popen(["true"])

    stand_in = Trainer()
    monkeypatch.setattr(launching, "_start", stand_in.start)
    monkeypatch.setattr(launching, "POLL_SECONDS", 0.005)
    return stand_in


def table(tmp_path):
    lines = (tmp_path / "out" / "table.md").read_text().split("\n\n")[2].splitlines()
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in [lines[0], *lines[2:]]]


def test_a_stopped_sweep_resumes_and_ends_with_the_result_of_an_unbroken_run(
    words, finished_run, tmp_path, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command, folder = words({"targets": ["red"], "seeds": [0]}), tmp_path / "out" / "default" / "red-seed0"
    sweep = subprocess.Popen([sys.executable, "-m", "ltc_scale", *command], cwd=ROOT, stdout=subprocess.DEVNULL)
    try:
        while sweep.poll() is None and not ((metrics := folder / "metrics.jsonl").exists() and metrics.stat().st_size):
            time.sleep(0.01)
    finally:
        sweep.send_signal(signal.SIGTERM)
        sweep.wait(600)
    assert (folder / "checkpoints").exists() or (folder / "result.json").exists()
    assert cli.main(command) == 0
    assert not (folder / "checkpoints").exists()
    assert table(tmp_path) == [["Setting", "→ red"], ["default", f"{Result.load(finished_run).target_accuracy:.2f}"]]


def test_the_table_has_means_deviations_and_names_that_stay_text(words, trainer, tmp_path):
    rows = [
        {"name": "=a|<b>"},
        {"name": "../alone", "vary": {"data.sources": ["blue"]}},
        {"name": "top", "set": {"method.name": "oracle"}},
    ]
    assert cli.main(words({"targets": ["red", "blue"], "seeds": [0, 1], "rows": rows})) == 0
    assert table(tmp_path) == [
        ["Setting", "→ red", "→ blue", "Avg"],
        [r"=a\|\<b\>", "58.00 ± 7.07", "59.00 ± 7.07", "58.50 ± 7.07"],
        ["../alone, data.sources=blue", "58.00 ± 7.07", "–", "–"],
        ["top (uses target labels)", "58.00 ± 7.07", "59.00 ± 7.07", "58.50 ± 7.07"],
    ]
    first = next(csv.DictReader((tmp_path / "out" / "table.csv").read_text().splitlines()))
    assert (first["setting"], first["red mean"], first["Avg deviation"]) == ("'=a|<b>", "58.0", "7.0711")
    assert all(run.folder.resolve().is_relative_to(tmp_path / "out") for run, _ in trainer.started)


def test_a_failed_run_shows_in_the_table_and_is_alone_in_being_tried_again(words, trainer, tmp_path, capsys):
    command, trainer.failing = words({"seeds": [0, 1]}), {"green-seed1"}
    assert cli.main(command) == 1
    printed = capsys.readouterr()
    assert "Error: the reason" in printed.out and "1 of 6 runs failed" in printed.err
    assert table(tmp_path)[1] == ["default", "59.00 ± 7.07", "55.00 (1 of 2)", "58.00 ± 7.07", "54.00 (1 of 2)"]
    trainer.started, trainer.failing = [], set()
    assert cli.main(command) == 0
    assert [run.folder.name for run, _ in trainer.started] == ["green-seed1"]


def test_changed_settings_never_pass_for_a_finished_run(words, trainer, capsys):
    content = {"targets": ["red"], "seeds": [0]}
    assert cli.main(words(content)) == 0
    assert cli.main(words(content, "train.steps=41", "--table-only")) == 1
    assert "train.steps was 40 and is now 41. Give another --out" in capsys.readouterr().err
    assert cli.main(words(content, "train.log_every=5")) == 0 and len(trainer.started) == 1


def test_rows_win_over_the_command_line_and_that_over_the_file(words, trainer, tmp_path):
    (tmp_path / "base.json").write_text('{"train": {"warmup": 0.3, "average": 0.3}}')
    shared, own = {"train.average": 0.2, "train.steps": 7}, {"train.batch_per_domain": 6}
    content = {"base": "base.json", "set": shared, "rows": [{"set": own}]}
    assert cli.main(words(content, "--targets=red", "--seeds=4", "--vary=method.sigma=0.1,2,auto", "--gpus=3,5")) == 0
    configs = [load_config(run.config_file) for run, _ in trainer.started]
    train = configs[0].train
    assert (train.warmup, train.average, train.steps, train.batch_per_domain) == (0.3, 0.2, 40, 6)
    assert [(config.method.sigma, config.run.seed) for config in configs] == [(0.1, 4), (2, 4), ("auto", 4)]
    assert [environment["CUDA_VISIBLE_DEVICES"] for _, environment in trainer.started[:2]] == ["3", "5"]
    assert ">method.sigma<" in (tmp_path / "out" / "curves.svg").read_text()


@pytest.mark.parametrize(
    ("content", "more", "message"),
    [
        ({"seed": [0]}, [], "Did you mean 'seeds'"),
        ({"rows": [{"vari": {}}]}, [], "Did you mean 'vary'"),
        ({"seeds": 3}, [], "seeds is wrong"),
        ([], [], "A sweep looks like"),
        ({"rows": [{}, {"name": "x", "set": {"method.sigm": 1}}]}, [], "Did you mean 'method.sigma'"),
        ({"targets": ["red", "gren"]}, [], "Did you mean 'green'"),
        ({"rows": [{"name": "a b"}, {"name": "a_b"}]}, [], "would share"),
        ({"rows": [{"vary": {f"k{number}": list(range(99)) for number in range(9)}}]}, [], "over the limit"),
        ({}, ["run.seed=1"], "Use --seeds"),
        ({}, ["--vary=method.graph"], "has no values"),
        ({"rows": [{"name": "LtC-MSDA"}]}, ["method.name=dann"], "change the method of the row 'LtC-MSDA'"),
        ({"rows": [{"name": "Ours"}, {"set": {"method.name": "m3sda"}}]}, ["method.name=dann"], "the row 'Ours'"),
        ({"rows": [{"name": "LtC-MSDA"}]}, ["--vary=method.name=ltc,dann"], "change the method of the row"),
        ({}, ["model.pretrained=nofile.pt"], "there is no file"),
        ({}, ["model.backbone=resnet19"], "there is no backbone"),
        ({"set": {"gradient_accumulation_steps": 2}}, [], "'train.accumulate'"),
        ({}, ["--jobs=0"], "--jobs"),
        ({}, ["--sbatch=--nodes=2"], "Add --slurm"),
        ({"targets": ["red"]}, ["data.sources=red"], "nothing to train"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_written(words, tmp_path, capsys, content, more, message):
    assert cli.main(words(content, *more)) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_folder_of_the_users_or_of_a_running_sweep_is_refused(words, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("ltc_scale.locking.EXIT_SECONDS", 0)
    (out := tmp_path / "out").mkdir()
    (out / "table.csv").write_text("mine")
    assert cli.main(words({})) == 1 and (out / "table.csv").read_text() == "mine"
    (out / "table.csv").unlink()
    assert cli.main(words({}, "--table-only")) == 0
    with FileLock(out / ".lock"):
        assert cli.main(words({})) == 1 and "Another sweep" in capsys.readouterr().err
        assert cli.main(words({}, "--table-only")) == 0


def test_slurm_gets_an_array_of_the_unfinished_runs_and_a_job_for_the_table(words, trainer, tmp_path, monkeypatch):
    (tools := tmp_path / "bin").mkdir()
    (tools / "sbatch").write_text(f"#!/bin/sh\nprintf '%s\\n' \"$@\" >> {tools}/asked; echo '17;site'")
    (tools / "squeue").write_text(f"#!/bin/sh\n[ ! -e {tools}/asked ] || echo 17")
    for tool in tools.iterdir():
        tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tools}:{os.environ['PATH']}")
    monkeypatch.chdir(ROOT)
    assert cli.main(words({"seeds": [0]}, "--targets=green")) == 0
    command = words({"seeds": [0]}, "--slurm", "--jobs=2", "--sbatch=--nodes=2 --account=lab", "data.stage=a b;$(c)")
    assert cli.main(command) == 0
    _, array, after = (part.splitlines() for part in (tools / "asked").read_text().split("--parsable\n"))
    assert {"--array=0-1%2", "--nodes=2", "launch/train.sbatch"} <= set(array)
    assert [load_config(Path(array[-1], f"{number}.json")).data.target for number in range(2)] == ["blue", "red"]
    assert {"--dependency=afterany:17", "--account=lab"} <= set(after) and "--nodes=2" not in after
    later = shlex.split(after[-1].removeprefix("--wrap="))[3:]
    assert later[-1] == "data.stage=a b;$(c)" and cli.main(later) == 0
    assert table(tmp_path)[1] == ["default", "–", "55.00", "–", "–"]
    assert cli.main(command) == 1  # The first array is still queued.


def test_the_shipped_sweeps_have_valid_settings_and_the_sizes_that_the_docs_give(monkeypatch):
    monkeypatch.setattr(plan, "_domains", lambda shards: [])
    monkeypatch.setattr(plan, "_checked", lambda config, folder: resolve(config, gpu=True) and config)
    sizes = {file.stem: len(plan.plan_runs(read_sweep(file.stem), [], Path("out"))) for file in SWEEPS.glob("*.json")}
    assert sizes == {name: int(runs) for name, runs in re.findall(r"\| `(\w+)` \| (\d+) \|", PAGE)}


def test_the_docs_example_and_a_preset_are_sweeps(shards, tmp_path, capsys):
    (tmp_path / "example.json").write_text(re.search(r"```json\n(.*?)```", PAGE, re.DOTALL)[1])
    for config, runs in [(tmp_path / "example.json", 12), ("digits_small", 3), (ROOT / "configs/pacs_r18.json", 3)]:
        options = [f"--config={config}", f"data.shards={shards}", "--targets=red", f"--out={tmp_path / 'out'}"]
        assert cli.main(["sweep", *options, "--dry-run"]) == 0
        assert f"{runs} of {runs} runs" in capsys.readouterr().out and not (tmp_path / "out").exists()


@given(st.lists(st.floats(0, 100), min_size=2, max_size=5))
def test_a_cell_is_the_mean_and_the_sample_deviation(values):
    mean, deviation = map(float, Entry(values, len(values)).text(2).split(" ± "))
    assert (mean, deviation) == pytest.approx((statistics.mean(values), statistics.stdev(values)), abs=0.0051)


def test_a_line_shows_what_the_command_line_changed_in_it(words, trainer, tmp_path):
    rows = [{"name": "With the graph"}, {"name": "Without", "set": {"method.graph": False}}]
    assert cli.main(words({"targets": ["red"], "seeds": [0], "rows": rows}, "method.graph=false")) == 0
    assert [line[0] for line in table(tmp_path)[1:]] == ["With the graph, method.graph=false", "Without"]
    assert [run.folder.parent.name for run, _ in trainer.started] == ["With_the_graph", "Without"]
    assert "train.steps=40" in (tmp_path / "out" / "table.md").read_text()


def test_a_line_is_marked_if_any_of_its_runs_used_the_targets_labels(words, trainer, tmp_path):
    command = words({"targets": ["red"], "seeds": [0, 1]})
    assert cli.main(command) == 0
    folder = trainer.started[0][0].folder
    Result.load(folder).model_copy(update={"uses_target_labels": True}).save(folder)
    assert cli.main(command) == 0
    assert table(tmp_path)[1:] == [["default (uses target labels)", "58.00 ± 7.07"]]


def test_the_table_is_also_latex_with_names_that_stay_text(words, trainer, tmp_path):
    rows = [{"name": r"[λ₁] 5% & \input{x}_$"}]
    assert cli.main(words({"targets": ["red"], "seeds": [0, 1], "rows": rows})) == 0
    lines = (tmp_path / "out" / "table.tex").read_text().splitlines()
    assert r"Setting & $\rightarrow$ red \\" in lines
    assert r"{[}$\lambda$$_1${]} 5\% \& \textbackslash{}input\{x\}\_\$ & 58.00 $\pm$ 7.07 \\" in lines


@given(st.text(r"\{}$&#^_~%[]*a " + "\n"))
def test_no_name_adds_a_cell_a_line_or_a_command_to_the_latex(name):
    line = latex_table("", [["Setting"], [name, "1"]]).splitlines()[-4]
    assert re.fullmatch(r"([a ]|\\[{}$&#_%]|\\text[a-z]+\{\}|\{[\[\]*]\})* & 1 \\\\", line)


def test_finished_runs_lose_their_checkpoints_unless_they_were_to_be_kept(words, trainer, tmp_path):
    trainer.failing = {"red-seed2"}
    assert cli.main(words({"targets": ["red"], "seeds": [0]}, "--keep-checkpoints")) == 0
    assert cli.main(words({"targets": ["red"]})) == 1
    assert sorted(path.parent.name for path in tmp_path.rglob("checkpoints")) == ["red-seed0", "red-seed2"]


def test_a_table_of_the_users_own_is_replaced_only_when_told_to(words, trainer, tmp_path):
    command = words({"targets": ["red"], "seeds": [0]}, "--vary=method.sigma=1,2")
    assert cli.main(command) == 0 and cli.main(command) == 0
    (mine := tmp_path / "out" / "table.tex").write_text("for the thesis")
    assert cli.main(command) == 1 and mine.read_text() == "for the thesis"
    assert cli.main([*command, "--overwrite"]) == 0 and "tabular" in mine.read_text()


def test_targets_with_awkward_names_get_a_folder_each_and_keep_one_that_they_have(words, trainer, shards, tmp_path):
    def sweep(domains, targets):
        manifest = Manifest.load(shards)
        splits = dict(zip(domains, manifest.splits.values(), strict=True))
        manifest.model_copy(update={"domains": domains, "splits": splits}).save(tmp_path / "shards")
        trainer.started = []
        assert cli.main(words({"seeds": [0]}, f"data.shards={tmp_path / 'shards'}", f"--targets={targets}")) == 0
        return [run.folder for run, _ in trainer.started]

    shutil.copytree(shards, tmp_path / "shards")
    domains = ["site 1", "site_1", "Orl\xe9ans, France"]
    first, third = sweep(domains, "site 1,Orle\u0301ans, France")
    assert third.name == "Orl\xe9ans_France-seed0"
    for suffix in ("", ".json"):  # As a sweep of that target alone once named them.
        Path(f"{first}{suffix}").rename(first.with_name(f"site_1-seed0{suffix}"))
    (second,) = sweep(domains, "site 1,site_1")
    assert re.fullmatch("site_1-[0-9a-f]{8}-seed0", second.name)
    assert table(tmp_path)[1] == ["default", "56.00", "56.00", "56.00"]
