import csv
import io
import json
import shutil

import numpy as np
import pytest
import torch

from ltc_scale import cli
from ltc_scale.backbones.build import build_backbone
from ltc_scale.backbones.domain_norm import norm_layers, split_batch_norm
from ltc_scale.data.manifest import Manifest
from ltc_scale.data.reader import open_split
from ltc_scale.method.ltc.head import LtCHead
from ltc_scale.method.ltc.method import LtC
from ltc_scale.method.ltc.settings import MethodSettings
from ltc_scale.runs.model import ModelCard, save_model


@pytest.fixture(scope="session")
def photos(shards, tmp_path_factory):
    """The target's test images as CLASS/NUMBER.png."""
    folder, manifest = tmp_path_factory.mktemp("photos"), Manifest.load(shards)
    images = open_split(shards, manifest, "red", "test")
    for number, content in enumerate(images.read(np.arange(len(images)))):
        path = folder / manifest.classes[images.labels[number]] / f"{number:02}.png"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
    return folder


@pytest.fixture
def renamed(finished_run, tmp_path):
    """A copy of the trained model with other class names."""

    def make(rename):
        folder = shutil.copytree(finished_run / "model", tmp_path / "renamed")
        card = json.loads((folder / "model.json").read_text())
        (folder / "model.json").write_text(json.dumps(card | {"classes": list(map(rename, card["classes"]))}))
        return folder

    return make


@pytest.fixture
def untrained(tmp_path):
    """A model folder with random weights, BatchNorm statistics that differ by domain, and a live graph."""

    def make(backbone="digits_small", classes=("a", "b", "c"), **method):
        torch.manual_seed(0)
        built, settings = build_backbone(backbone, 32), MethodSettings(**method)
        split_batch_norm(built.network, [1, 1, 2])
        head = LtC(built.features, len(classes), 3, settings).head
        with torch.no_grad():
            for layer in norm_layers(built.network):
                layer.means.normal_(0, 0.1), layer.variances.uniform_(0.5, 1.5)
                layer.weight.uniform_(0.5, 1.5), layer.bias.normal_(0, 0.1)
            if isinstance(head, LtCHead):
                nodes = torch.arange(3 * len(classes))
                features = built.network.eval()(torch.rand(len(nodes), 3, 32, 32) * 2 - 1)
                head.learn(features, nodes // len(classes), nodes % len(classes))
        card = ModelCard(
            classes=classes,
            domains=["blue", "green", "red"],
            backbone=backbone,
            image_size=32,
            mean=built.mean,
            std=built.std,
            shorter_side=320,
            norm_shares=[1, 1, 2],
            method=settings,
        )
        save_model(tmp_path / "untrained", card, built.network, head)
        return tmp_path / "untrained"

    return make


@pytest.fixture
def command(capsys):
    """Run `ltc-scale WORDS`, check its status, and return what it printed."""

    def run(*words, status=0):
        found = cli.main(list(map(str, words)))
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed

    return run


@pytest.fixture
def predict(command):
    return lambda *words: list(csv.DictReader(io.StringIO(command("predict", *words, "--workers=1").out)))
