import json
import shutil

import pytest
import torch

from ltc_scale.backbones.build import build_backbone
from ltc_scale.backbones.domain_norm import norm_layers, split_batch_norm
from ltc_scale.method.ltc.head import LtCHead
from ltc_scale.method.ltc.method import LtC
from ltc_scale.method.ltc.settings import MethodSettings
from ltc_scale.runs.model import ModelCard, save_model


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
