import pytest

from ltc_scale import cli
from ltc_scale.runs.cards import Result
from tests.cluster.services import ROOT
from tests.launching.gate import wait_until

pytestmark = pytest.mark.cluster


def test_a_sweep_runs_as_an_array_and_ends_in_its_table(slurm, tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, value in (slurm.environment | {"TMPDIR": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    settings, out = [word for word in tiny if not word.startswith("data.target")], tmp_path / "100% of it"
    command = ["sweep", *settings, "train.steps=5", "--targets=red", "--seeds=0,1", f"--out={out}", "--slurm"]
    command += ["--sbatch=--nodes=1 --partition=batch", f"--script={ROOT / 'launch' / 'train.sbatch'}"]
    assert cli.main(command) == 0
    assert cli.main(command) == 1 and "still at work" in capsys.readouterr().err
    wait_until(lambda: not slurm.run("squeue", "--noheader"), slurm.logs)

    logs = "".join(log.read_text() for log in out.glob("slurm/*.log"))
    assert "2 of 2 runs are finished" in logs, logs
    results = [Result.load(out / "default" / f"red-seed{seed}") for seed in (0, 1)]
    assert [(result.target, result.seed) for result in results] == [("red", 0), ("red", 1)]
    assert f"{sum(result.target_accuracy for result in results) / 2:.2f} ± " in (out / "table.md").read_text()
    assert cli.main(command) == 0 and "Submitted" not in capsys.readouterr().out
