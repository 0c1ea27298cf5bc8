import json
import re
import shutil
from base64 import b64decode
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from ltc_scale import cli
from ltc_scale.config.schema import Config
from ltc_scale.data.manifest import Manifest
from ltc_scale.data.reader import open_split
from ltc_scale.report.curves import curves
from ltc_scale.report.graph import embedding, heat_map, leanings
from ltc_scale.report.mistakes import mistakes
from ltc_scale.report.summary import Run
from ltc_scale.runs.cards import Result
from ltc_scale.runs.history import Record

HEAT_MAP, EMBEDDING = "Heat map of the adjacency matrix", "t-SNE of features, coloured by domain"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.pictures = set(), "", {}
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        attributes = dict(attributes)
        assert "href" not in attributes
        if "src" in attributes:
            self.pictures[attributes["alt"]] = b64decode(re.fullmatch(r"data:.*;base64,(.*)", attributes["src"])[1])

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def copy(finished_run, tmp_path):
    def make(name):
        return shutil.copytree(finished_run, tmp_path / name, ignore=shutil.ignore_patterns("checkpoints"))

    return make


@pytest.fixture
def report(tmp_path):
    def write(*words):
        assert cli.main(["report", *map(str, words), "--out", str(tmp_path / "report.html")]) == 0
        return Page(tmp_path / "report.html")

    return write


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def texts(svg):
    return {element.text for element in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_page_holds_every_part_and_names_stay_text(copy, report, device):
    run, names = copy("<i>run"), ["<script>alert(1)</script>", '"><h6>', "$x^$ &amp;", "猫 {{ 1 }}"]
    edit(run / "model" / "model.json", lambda card: card.update(classes=names))
    page = report(run, "--device", device)
    assert {HEAT_MAP, EMBEDDING, "Images a second, by step", "Total, by step", "Target red, %, by step"} <= {
        *page.pictures
    }
    assert f"{Result.load(run).target_accuracy:.2f}%" in page.text and "Among 23 target images" in page.text
    assert all(name in page.text for name in [*names, "<i>run"]) and not page.tags & {"script", "h6", "i", "link"}


def test_runs_stand_side_by_side_with_their_differences_even_when_one_is_unfinished(copy, report):
    done, going = copy("a/run"), copy("b/run")
    (going / "result.json").unlink()
    shutil.rmtree(going / "model")
    edit(going / "run.json", lambda card: card["config"]["run"].update(seed=77))
    summary, rest = report(done, going, "--images=5").text.split("All settings")
    assert "a/runb/run" in summary and "run.seed077" in summary and "train.steps" not in summary
    assert "not finished" in summary and "no model yet" in rest and "Among 5 target images" in rest


def test_moved_shards_cost_only_the_images_until_they_are_named(copy, report, shards):
    run = copy("run")
    edit(run / "run.json", lambda card: card["config"]["data"].update(shards=str(run / "gone")))
    page = report(run)
    assert HEAT_MAP in page.pictures and EMBEDDING not in page.pictures and "--shards DIR" in page.text
    assert EMBEDDING in report(run, "--shards", shards).pictures


def test_a_target_without_labels_shows_where_the_model_hesitates(copy, report, make_shards, tmp_path, capsys):
    run, bare = copy("run"), make_shards(tmp_path / "bare", lambda number, name: None)
    assert cli.main(["report", str(run), "--shards", str(bare)]) == 1
    assert "No run was trained on" in capsys.readouterr().err
    edit(run / "run.json", lambda card: card.update(data_checksum=Manifest.load(bare).checksum()))
    edit(run / "result.json", lambda result: result.update(target_accuracy=None))
    page = report(run, "--shards", bare)
    assert "hesitates between" in page.text and EMBEDDING in page.pictures


def test_groups_come_from_all_of_a_partly_labelled_target(copy, report, make_shards, tmp_path):
    run, partly = copy("run"), make_shards(tmp_path / "partly", lambda number, name: name if number < 5 else None)
    edit(run / "run.json", lambda card: card.update(data_checksum=Manifest.load(partly).checksum()))
    report(run, "--shards", partly)
    groups = (tmp_path / "report.html").read_text().partition('id="groups"')[2]
    assert sum(map(int, re.findall(r"% of (\d+) image", groups))) == 23


def test_a_failure_leaves_the_earlier_page(copy, tmp_path, capsys):
    run, out = copy("run"), tmp_path / "report.html"
    out.write_text("earlier")
    (run / "model" / "weights.safetensors").unlink()
    for runs, message in [([tmp_path], "not a run folder"), ([run] * 9, "up to 8"), ([run], "missing")]:
        assert cli.main(["report", *map(str, runs), "--out", str(out), "--overwrite"]) == 1
        assert message in capsys.readouterr().err and out.read_text() == "earlier"


def test_mistakes_are_ranked_with_examples_and_close_calls_stand_in_without_labels(shards):
    images = open_split(shards, Manifest.load(shards), "red", "test")
    labels = torch.tensor(images.labels.copy())
    taken = torch.where(labels == 0, 1, labels)
    taken[(labels == 2).nonzero()[0]] = 3
    chances = torch.where((labels == 0)[:, None], torch.tensor([0.5, 0.4]), torch.tensor([0.9, 0.05]))
    choices = torch.stack([taken, torch.zeros_like(taken)], dim=1)
    found = mistakes(images, list("abcd"), chances, choices).pairs
    assert [(*pair[:3], len(pair.examples)) for pair in found] == [("a", "b", 6, 6), ("c", "d", 1, 1)]
    assert [pair[:3] for pair in mistakes(images.with_only_labels({}), list("abcd"), chances, choices).pairs] == [
        ("a", "b", 6)
    ]


def test_a_class_leans_on_the_source_that_its_edges_lead_to():
    adjacency = torch.eye(9)
    adjacency[6, [0, 3, 4, 7]] = torch.tensor([0.1, 0.2, 0.1, 0.9])
    adjacency[7, 1] = 0.5
    second, first = leanings(adjacency, ["s", "t", "target"], ["first", "second", "alone"])
    assert (second.name, second.source, second.shares) == ("second", "s", {"s": 1, "t": 0})
    assert (first.source, first.shares["t"], first.weight, first.own_class) == pytest.approx(("t", 0.75, 0.4, 0.75))


def test_pictures_stay_small_at_345_classes_and_their_labels_stay_text():
    domains = ["$a^$", "_b", "<c>&", "猫", "e\x01", "f" * 300]
    picture, group = heat_map(torch.eye(345).repeat(6, 6), domains)
    assert group == 7 and len(picture) < 100_000 and set(domains[:4]) <= texts(picture)
    features = dict(zip(domains, np.random.default_rng(0).normal(size=(6, 2, 4)), strict=True))
    assert set(domains[:4]) <= texts(embedding(features, dict.fromkeys(domains, "red")))
    assert embedding({"a": np.zeros((9, 4)), "b": np.zeros((9, 4))}, {}) is None


def test_a_long_history_makes_no_larger_a_picture():
    losses = np.random.default_rng(0).random(20_000)
    history = [
        Record(step=n, progress=0, time=0, learning_rate=0, skipped_steps=0, loss=x) for n, x in enumerate(losses)
    ]
    ((_, picture),) = curves([Run("run", None, "", Config(), history, None)], {"run": "red"})["Losses"]
    assert len(picture) < 20_000
