"""Defaults that follow the data: the sources' class shares, mirroring, and what suits a backbone."""

import io
import signal
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from harness.kills import differences
from ltc_scale.backbones.build import build_backbone, refuse_partial_patches
from ltc_scale.config.automatic import resolve
from ltc_scale.config.loading import load_config
from ltc_scale.data.sampler import Sampler
from ltc_scale.data.sharding.build import build_shards
from ltc_scale.data.sharding.catalogue import Catalogue
from ltc_scale.data.sharding.files import MemoryFile
from ltc_scale.data.task import open_task
from ltc_scale.data.traits import survives_mirroring
from ltc_scale.errors import UserError
from ltc_scale.method.ltc.pseudo_labels import PseudoLabeller
from ltc_scale.method.ltc.settings import MethodSettings
from ltc_scale.runs.checkpoints import CheckpointCard
from tests.conftest import CLASSES, stripes
from tests.faults import injected


def shards_of(out, images):
    catalogue = Catalogue()
    for domain, contents in images.items():
        for number, (content, name) in enumerate(contents):
            catalogue.add(domain, "train", MemoryFile(content, f"{number}.png"), name)
    build_shards(catalogue, out, workers=1, quiet=True)
    return out


@given(weights=st.lists(st.floats(0.01, 1), min_size=1, max_size=50), seed=st.integers(0, 9))
def test_a_pass_holds_each_row_by_its_weight(weights, seed):
    weights = np.array(weights)
    rows = Sampler(np.arange(len(weights)) // 7, seed, 0, weights).rows(0, len(weights))
    assert np.bincount(rows, minlength=len(weights)) == pytest.approx(len(weights) * weights / weights.sum(), abs=1)


@pytest.mark.parametrize(
    ("classes", "used", "confidence", "follow", "drawn"),
    [(10, 3, 0.9, True, True), (10, 10, 0.9, True, False), (62, 20, 0.5, True, False), (10, 3, 0.9, False, False)],
)
def test_sources_follow_shares_that_mistakes_do_not_explain(classes, used, confidence, follow, drawn):
    labeller = PseudoLabeller(classes, MethodSettings(follow_shares=follow))
    labeller.running[0], labeller.running[1 : 1 + classes] = confidence, (torch.arange(classes) < used) / used
    shares = labeller.source_shares()
    assert (shares is not None) == drawn
    assert not drawn or shares[-1] / shares[0] == pytest.approx(0.03)


def test_two_classes_are_drawn_more_unevenly_than_they_are_predicted():
    labeller = PseudoLabeller(2, MethodSettings())
    labeller.running[1:3] = torch.tensor([0.8, 0.2])
    assert labeller.source_shares().tolist() == pytest.approx([8 / 9, 1 / 9], abs=0.005)


def test_a_run_that_draws_by_the_targets_shares_resumes_exactly(run_command, tiny, tmp_path):
    generator = np.random.default_rng(0)
    labels = {"blue": [0, 1] * 30, "red": [0] * 57 + [1] * 3}
    images = {name: [(stripes(n, (1, 1, 1), generator), CLASSES[n]) for n in each] for name, each in labels.items()}
    settings = [*tiny, f"data.shards={shards_of(tmp_path / 'shards', images)}", "train.steps=70"]
    run_command("train", *settings, f"run.dir={tmp_path / 'unbroken'}", world=2)
    stop = partial(injected.send_signal, signal.SIGINT, 45, 1)
    run_command("train", *settings, f"run.dir={tmp_path / 'run'}", world=2, prepare=stop, status=130)
    common, rare = CheckpointCard.load(next((tmp_path / "run/checkpoints").iterdir())).source_shares
    run_command("train", *settings, f"run.dir={tmp_path / 'run'}", world=2)
    assert common > rare and not differences(tmp_path / "run", tmp_path / "unbroken")


def bar(side, place):
    """A bright bar at the top, bottom, left or right."""
    pixels, buffer = np.zeros((32, 32), np.uint8), io.BytesIO()
    pixels[4:10, 4 + place % 3 : 28 - place % 3] = 200 + place
    Image.fromarray(np.rot90(pixels, ["top", "left", "bottom", "right"].index(side))).save(buffer, "PNG")
    return buffer.getvalue()


@pytest.mark.parametrize(("classes", "survives"), [(["top", "bottom"], True), (["left", "right"], False)])
def test_images_are_mirrored_only_if_they_keep_their_class(tmp_path, classes, survives):
    images = [(bar(side, place), side) for side in classes for place in range(20)]
    shards = shards_of(tmp_path, {"source": images[1:], "target": images[:1]})
    assert survives_mirroring(open_task(shards, "target", None)) == survives


@pytest.mark.parametrize(
    ("settings", "rate"),
    [
        (["model.backbone=dinov2_small"], 1e-5),
        (["model.backbone=resnet50"], 2e-4),
        (["model.backbone=dinov2_small", "train.learning_rate=3e-5"], 3e-5),
    ],
)
def test_a_presets_rate_belongs_to_its_kind_of_backbone(settings, rate):
    assert resolve(load_config("pacs_r18", settings), gpu=False).train.learning_rate == rate


def test_a_transformer_drops_no_edge():
    refuse_partial_patches(build_backbone("vit_tiny_patch16_224", 48), 48)
    with pytest.raises(UserError, match="48 or 64"):
        refuse_partial_patches(build_backbone("vit_tiny_patch16_224", 56), 56)
