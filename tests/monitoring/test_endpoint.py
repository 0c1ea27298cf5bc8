import json
import math
import socket
import threading
import urllib.error
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ltc_scale.config.schema import MonitoringSettings
from ltc_scale.metrics import RunFacts, prometheus
from ltc_scale.metrics.prometheus import PrometheusSink
from ltc_scale.metrics.prometheus_metrics import Vitals
from ltc_scale.metrics.recorder import Notes, Recorder, Report, Scores
from ltc_scale.runs.checkpoints import Health
from ltc_scale.runs.history import Record
from monitoring.grafana import dashboard

ODD_NAME = 'ré"d\\\n} 1'


@pytest.fixture
def open_sink(tmp_path):
    sinks = []

    def open_one(run="a", **settings):
        facts = RunFacts(
            run_dir=str(tmp_path / run),
            method="ltc",
            domains=["blue", ODD_NAME],
            classes=4,
            graph_nodes=8,
            ranks=2,
            first_step=0,
            last_step=40,
        )
        settings = MonitoringSettings(**{"port": 0, "discovery": tmp_path / "targets"} | settings)
        sinks.append(PrometheusSink(facts, settings, lambda: Vitals(1.5, 300, None)))
        return sinks[-1]

    yield open_one
    for sink in sinks:
        sink.close("failed")


def record(step, **values):
    return Record(step=step, progress=step / 40, time=0, learning_rate=0.1, skipped_steps=0, **values)


def scrape(sink, query=""):
    with urllib.request.urlopen(f"http://{sink.address}/metrics{query}", timeout=60) as answer:
        families = text_string_to_metric_families(answer.read().decode())
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def targets(tmp_path):
    return [json.loads(file.read_text())[0] for file in (tmp_path / "targets").iterdir()]


def test_it_serves_the_last_step_and_the_last_evaluation_on_loopback(open_sink):
    sink = open_sink()
    sink.write(record(10, accuracy={"blue": 90, ODD_NAME: 50}, losses={"source": 2.0}))
    sink.write(record(20, rank_own_seconds=[0.1, 0.3]))
    shown = scrape(sink)
    assert sink.server.server_address[0] == "127.0.0.1"
    assert shown["ltc_step",] == 20
    assert shown["ltc_accuracy_ratio", ODD_NAME, "target"] == 0.5
    assert shown["ltc_rank_own_seconds", "1"] == 0.3
    absent = {"ltc_loss", "ltc_rank_gpu_memory_bytes", "ltc_checkpoint_timestamp_seconds"}
    assert not absent & {name for name, *_ in shown}


def test_a_busy_port_gives_way_to_the_next_which_is_announced(open_sink, tmp_path):
    busy = open_sink("a", discovery=None).server.server_port
    second = open_sink("b", port=busy)
    assert second.server.server_port > busy
    assert [target["targets"] for target in targets(tmp_path)] == [[second.address]]


def test_no_free_port_is_only_a_warning(open_sink, monkeypatch, capsys):
    monkeypatch.setattr(prometheus, "PORTS_TO_TRY", 1)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        sink = open_sink(port=taken.getsockname()[1])
    sink.write(record(1))
    sink.close("finished")
    assert "are busy" in capsys.readouterr().err


def test_an_unwritable_discovery_folder_is_only_a_warning(open_sink, tmp_path, capsys):
    (tmp_path / "targets").write_text("a file")
    sink = open_sink(linger=0)
    assert scrape(sink)["ltc_run_state", "training"] == 1
    sink.close("finished")
    assert "monitoring.discovery" in capsys.readouterr().err


def test_a_failed_job_stays_listed_until_its_successor_ends_well(open_sink, tmp_path):
    open_sink().close("failed")
    (left,) = targets(tmp_path)
    successor = open_sink()
    assert targets(tmp_path) == [{"targets": [successor.address], "labels": left["labels"]}]
    successor.close("stopped")
    assert targets(tmp_path) == []


def test_it_does_not_answer_for_another_run(open_sink):
    sink, other = open_sink("a"), open_sink("b")
    assert scrape(sink, f"?run={sink.run_id}")
    with pytest.raises(urllib.error.HTTPError, match="404"):
        scrape(sink, f"?run={other.run_id}")


@pytest.mark.parametrize("scraped", [False, True])
def test_it_waits_for_a_last_scrape_only_if_it_has_been_scraped(open_sink, scraped):
    sink = open_sink(linger=3600)
    if scraped:
        scrape(sink)
    closing = threading.Thread(target=sink.close, args=["finished"], daemon=True)
    closing.start()
    if scraped:
        closing.join(1)
        assert closing.is_alive()
        assert scrape(sink)["ltc_run_state", "finished"] == 1
    closing.join(120)
    assert not closing.is_alive()


def test_a_scraper_that_died_does_not_keep_the_job(open_sink, tmp_path):
    sink = open_sink(linger=1)
    scrape(sink)
    sink.close("finished")
    assert targets(tmp_path) == []


def test_each_variable_of_the_dashboard_has_its_own_id():
    variables = json.loads(dashboard.OUT.read_text())["templating"]["list"]
    assert {variable["id"]: variable["name"] for variable in variables} == {"datasource": "datasource", "run": "run"}


def test_the_stored_dashboard_is_what_its_script_builds():
    assert dashboard.OUT.read_text() == dashboard.dashboard_json()


def test_a_methods_observations_are_served_under_any_name_unless_they_are_not_finite(open_sink):
    sink = open_sink()
    recorder, observed = Recorder([sink], 1, 1, 40), {"step": 0.5, ODD_NAME: 2, "lost": math.nan}
    recorder.add(Report(3, {"source": 1}, observed | {"pseudo_label_rate": 0.25}, None, [Notes()], 1, False))
    recorder.write(Health(), 0.1, 0.1, None, Scores({}, {}, 0.5, {"margin": 4}, []))
    shown = scrape(sink)
    assert {key[1]: value for key, value in shown.items() if key[0] == "ltc_observation"} == {"step": 0.5, ODD_NAME: 2}
    assert (shown["ltc_step",], shown["ltc_pseudo_label_ratio",], shown["ltc_target_observation", "margin"]) == (
        3,
        0.25,
        4,
    )
