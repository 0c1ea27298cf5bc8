import json
import re
import subprocess
import time
import urllib.request
from functools import partial
from pathlib import Path

import pytest

from harness.forked_job import ForkedJob
from ltc_scale.runs.cards import Result
from ltc_scale.runs.history import read_history
from tests.faults import injected
from tests.launching.gate import wait_until

pytestmark = pytest.mark.cluster

MONITORING = Path(__file__).parents[2] / "monitoring"


def panel_data(prometheus, run):
    """Each panel's series by its title, asked for as Grafana would."""
    data = {}
    for panel in json.loads((MONITORING / "grafana/dashboards/ltc-scale.json").read_text())["panels"]:
        for target in panel.get("targets", []):
            query = target["expr"].replace("$run", str(run)).replace("$__range", "1h")
            span = {"start": time.time() - 600, "end": time.time(), "step": 1}
            answer = prometheus.ask("query_range", query=query, **span) if target["range"] else None
            data[panel["title"]] = answer["result"] if answer else prometheus.query(query)
    return data


def test_every_panel_has_data_from_a_live_run_and_agrees_with_its_result(prometheus, tiny, tmp_path):
    run, go = tmp_path / "run", tmp_path / "go"
    words = ["train", *tiny, f"run.dir={run}", "train.checkpoint_every=10", "monitoring.port=0"]
    faults = [partial(injected.wait_for_file, go, 30), injected.claim_gpu_memory]
    with ForkedJob(2, [*words, f"monitoring.discovery={prometheus.targets}"], partial(injected.several, faults)) as job:
        wait_until(lambda: prometheus.values(f'ltc_step{{run="{run}"}}') == [28], lambda: job.output, 240)
        time.sleep(1)  # One step of a range query.
        live = panel_data(prometheus, run)
        with urllib.request.urlopen(re.search(r"http://\S+", job.output)[0]) as answer:
            page = answer.read()
        go.touch()
        assert job.wait() == [0, 0], job.output

    assert [title for title, series in live.items() if not series] == []
    assert [series["metric"]["state"] for series in live["State"]] == ["training"]
    assert [series["metric"]["rank"] for series in live["Step time by rank"]] == ["0", "1"]
    logged = list(read_history(run / "metrics.jsonl"))[27]
    assert float(live["Images a second"][0]["values"][-1][1]) == logged.images_per_second
    lint = subprocess.run(["promtool", "check", "metrics"], input=page, capture_output=True)
    assert (lint.returncode, lint.stdout, lint.stderr) == (0, b"", b"")
    alerted_on = set(re.findall(r"\bltc_\w+", (MONITORING / "alerts.yml").read_text()))
    assert alerted_on <= set(re.findall(r"^ltc_\w+", page.decode(), re.MULTILINE))

    wait_until(lambda: not prometheus.query(f'up{{run="{run}"}}'), seconds=120)
    final, result = panel_data(prometheus, run), Result.load(run)
    assert [series["metric"]["state"] for series in final["State"]] == ["finished"]
    assert float(final["Target accuracy"][0]["value"][1]) == pytest.approx(result.target_accuracy / 100)
    assert float(final["Mean images a second"][0]["value"][1]) == pytest.approx(result.images_per_second)


def test_a_killed_job_shows_as_lost(prometheus, tiny, tmp_path):
    words = ["train", *tiny, f"run.dir={tmp_path}", "monitoring.port=0", f"monitoring.discovery={prometheus.targets}"]
    with ForkedJob(1, words, partial(injected.hang, 3, 0)) as job:
        wait_until(lambda: prometheus.values(f'ltc_step{{run="{tmp_path}"}}'), lambda: job.output, 240)
    wait_until(lambda: prometheus.values(f'up{{run="{tmp_path}"}}') == [0], seconds=120)
    assert [series["metric"]["state"] for series in panel_data(prometheus, tmp_path)["State"]] == ["lost"]
    for target in prometheus.targets.iterdir():
        target.unlink()


@pytest.mark.parametrize("command", ["check config prometheus.yml", "test rules alerts.test.yml"])
def test_promtool_accepts_the_configuration_and_each_alert_fires_when_it_should(command):
    done = subprocess.run(["promtool", *command.split()], cwd=MONITORING, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
