"""Real shards through the real DALI pipeline."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from ltc_scale.data.augmentation import Augmentation
from ltc_scale.data.pipeline import Loader
from ltc_scale.data.roles import assign_roles
from ltc_scale.data.sharding.build import build_shards
from ltc_scale.data.source import ImageSource
from ltc_scale.data.task import open_task
from ltc_scale.method.batch import Layout

LOADER = Loader(32, (0, 0, 0), (1, 1, 1), torch.device("cpu"), threads=1)


def source_of(shards, target, per_domain=5, strong_sources=0, mirror=False, smallest_crop=0.6):
    domains = assign_roles(open_task(shards, target, None), 0.25).training
    layout = Layout(len(domains), per_domain, ("weak", "strong"))
    return ImageSource(domains, layout, LOADER, Augmentation(mirror, smallest_crop, strong_sources), seed=0)


def batches_of(source, positions):
    return [(images, labels) for images, labels, _ in source.training(positions)]


def test_every_batch_holds_each_domain_equally_with_the_target_last(shards):
    for images, labels in batches_of(source_of(shards, "green"), range(0, 120, 5)):
        strongest_colour = images[:15].mean((2, 3)).argmax(1)
        assert strongest_colour.tolist() == [2] * 5 + [0] * 5 + [1] * 5
        assert images.shape == (20, 3, 32, 32)
        assert labels[:10].min() >= 0 and labels[10:].tolist() == [-1] * 10


def test_labels_belong_to_their_images(shards):
    for images, labels in batches_of(source_of(shards, "red", smallest_crop=1), range(0, 50, 5)):
        grey = images[:10].mean(1)
        assert torch.equal(grey.mean(2).std(1) > 0.08, labels[:10] == 0), "class 0 is the stripes that run across"


def test_a_strong_view_shows_the_image_of_its_weak_view(shards):
    source = source_of(shards, "red")
    ((augmented, _),) = batches_of(source, [0])
    source.strong_chance[:] = 0
    ((plain, _),) = batches_of(source, [0])
    assert torch.equal(plain[15:], plain[10:15])
    assert torch.equal(augmented[:15], plain[:15])
    assert (augmented[15:] - plain[15:]).abs().mean() > 0.05


def test_two_ranks_see_the_pixels_of_one_rank_at_twice_the_batch(shards):
    ((joined, _),) = batches_of(source_of(shards, "red", per_domain=6, strong_sources=0.5, mirror=True), [36])
    halves = batches_of(source_of(shards, "red", per_domain=3, strong_sources=0.5, mirror=True), [36, 39])
    assert torch.equal(torch.cat([images.unflatten(0, (4, 3)) for images, _ in halves], 1).flatten(0, 1), joined)


def test_scoring_sees_the_stored_pixels(shards):
    images = assign_roles(open_task(shards, "red", None), 0).scoring[-1]
    stored = np.stack([Image.open(io.BytesIO(content)) for content in images.read(np.arange(23))])
    seen = torch.cat(list(LOADER.whole(images, 20))).permute(0, 2, 3, 1)
    torch.testing.assert_close(seen, torch.tensor(stored / 255, dtype=torch.float32))


@pytest.fixture
def odd_shapes(tmp_path):
    for domain, white in [("a", "#ffffff"), ("b", "#fefefe")]:
        for number, size in enumerate([(1, 1), (1, 200), (200, 1), (2, 3), (17, 9), (700, 500)] * 2):
            path = tmp_path / "images" / domain / str(number % 2) / f"{number}.{'png' if number < 6 else 'jpg'}"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB" if number % 2 else "L", size, white).save(path)
    build_shards(tmp_path / "images", tmp_path / "shards", workers=1, quiet=True)
    return tmp_path / "shards"


@pytest.mark.parametrize("smallest_crop", [0.35, 1])
def test_images_of_any_shape_can_be_cropped(odd_shapes, smallest_crop):
    for images, _ in batches_of(source_of(odd_shapes, "b", smallest_crop=smallest_crop), range(0, 200, 5)):
        assert images[:10].min() > 0.98


def test_held_out_images_are_not_trained_on_and_the_target_shows_no_label(odd_shapes):
    (source, target), (held_out, scored_target), _ = assign_roles(open_task(odd_shapes, "b", None), 0.25)
    assert (len(source), len(held_out), len(target), len(scored_target)) == (9, 3, 12, 12)
    assert not set(source.index["offset"]) & set(held_out.index["offset"])
    assert set(target.labels) == {-1} and set(scored_target.labels) == {0, 1}
