"""Real shards through the real DALI pipeline."""

import io
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from ltc_scale.data.orders import BalancedOrders, plain_order
from ltc_scale.data.pipeline import Loader
from ltc_scale.data.roles import assign_roles
from ltc_scale.data.sharding.build import build_shards
from ltc_scale.data.task import open_task

LOADER = Loader(32, (0, 0, 0), (1, 1, 1), torch.device("cpu"), threads=1)


def orders_of(shards, target, **changes):
    settings = {"per_domain": 5, "target_views": 2, "target_labels": False, "strong_sources": 0, "side": 32}
    settings |= {"mirror": False, "seed": 0, "smallest_crop": 0.6}
    return BalancedOrders(assign_roles(open_task(shards, target, None), 0.25).training, **settings | changes)


def batches_of(orders, positions):
    return list(LOADER.batches(orders.at, positions, orders.view_count, augment=True))


def test_every_batch_holds_each_domain_equally_with_the_target_last(shards):
    for images, labels in batches_of(orders_of(shards, "green"), range(0, 120, 5)):
        strongest_colour = images[:15].mean((2, 3)).argmax(1)
        assert strongest_colour.tolist() == [2] * 5 + [0] * 5 + [1] * 5
        assert images.shape == (20, 3, 32, 32)
        assert labels.shape == (10,) and labels.min() >= 0


def test_labels_belong_to_their_images(shards):
    for images, labels in batches_of(orders_of(shards, "red", smallest_crop=1), range(0, 50, 5)):
        grey = images[:10].mean(1)
        assert torch.equal(grey.mean(2).std(1) > 0.08, labels == 0), "class 0 is the stripes that run across"


def test_a_strong_view_shows_the_image_of_its_weak_view(shards):
    orders = orders_of(shards, "red")
    ((augmented, _),) = batches_of(orders, [0])
    orders.strong_share[:] = 0
    ((plain, _),) = batches_of(orders, [0])
    assert torch.equal(plain[15:], plain[10:15])
    assert torch.equal(augmented[:15], plain[:15])
    assert (augmented[15:] - plain[15:]).abs().mean() > 0.05


def test_two_ranks_see_the_pixels_of_one_rank_at_twice_the_batch(shards):
    ((joined, _),) = batches_of(orders_of(shards, "red", per_domain=6, strong_sources=0.5, mirror=True), [36])
    halves = batches_of(orders_of(shards, "red", per_domain=3, strong_sources=0.5, mirror=True), [36, 39])
    assert torch.equal(torch.cat([images.unflatten(0, (4, 3)) for images, _ in halves], 1).flatten(0, 1), joined)


def test_scoring_sees_the_stored_pixels(shards):
    images = assign_roles(open_task(shards, "red", None), 0).scoring[-1]
    batches = LOADER.batches(partial(plain_order, images), [np.arange(20), np.arange(20, 23)], 20, augment=False)
    stored = np.stack([Image.open(io.BytesIO(content)) for content in images.read(np.arange(23))])
    seen = torch.cat([pixels for pixels, _ in batches]).permute(0, 2, 3, 1)
    torch.testing.assert_close(seen, torch.tensor(stored / 255, dtype=torch.float32))


@pytest.fixture
def odd_shapes(tmp_path):
    for domain in "ab":
        for number, size in enumerate([(1, 1), (1, 200), (200, 1), (2, 3), (17, 9), (700, 500)] * 2):
            path = tmp_path / "images" / domain / str(number % 2) / f"{number}.{'png' if number < 6 else 'jpg'}"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB" if number % 2 else "L", size, "white").save(path)
    build_shards(tmp_path / "images", tmp_path / "shards", workers=1, quiet=True)
    return tmp_path / "shards"


@pytest.mark.parametrize("smallest_crop", [0.35, 1])
def test_images_of_any_shape_can_be_cropped(odd_shapes, smallest_crop):
    for images, _ in batches_of(orders_of(odd_shapes, "b", smallest_crop=smallest_crop), range(0, 200, 5)):
        assert images[:10].min() > 0.98


def test_held_out_images_are_not_trained_on_and_the_target_shows_no_label(odd_shapes):
    (source, target), (held_out, scored_target) = assign_roles(open_task(odd_shapes, "b", None), 0.25)
    assert (len(source), len(held_out), len(target), len(scored_target)) == (9, 3, 12, 12)
    assert not set(source.index["offset"]) & set(held_out.index["offset"])
    assert set(target.labels) == {-1} and set(scored_target.labels) == {0, 1}
