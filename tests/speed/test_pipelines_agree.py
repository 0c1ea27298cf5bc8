"""Other decoders and resamplers round differently, but must show the same views as DALI on a CPU."""

from dataclasses import replace

import pytest
import torch

from benchmarks.speed.pillow_loader import pillow_batches
from benchmarks.speed.workloads import domainnet_shards
from ltc_scale.data.orders import plain_order


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """JPEGs and PNGs of many sizes."""
    domainnet_shards(folder := tmp_path_factory.mktemp("standins") / "shards")
    return (f"data.shards={folder}", "data.target=clipart", "data.mirror=true")


def first_batch(job, device, *, augment):
    loader = replace(job.loader, device=torch.device(device))
    order = job.orders.at(0) if augment else plain_order(job.roles.training[0], list(range(5)))
    return next(loader.batches(lambda _: order, [0], job.orders.view_count, augment=augment))


def levels_apart(job, found, expected):
    """The differences [views, values], in 255ths."""
    assert found.labels.tolist() == expected.labels.tolist()
    assert found.images.stride() == expected.images.stride()
    return 255 * job.loader.std[0] * (found.images.cpu() - expected.images).abs().flatten(1)


def test_the_baselines_loader_shows_the_same_views(make_job, photos):
    job = make_job(*photos)
    found = next(pillow_batches(job.orders, job.loader, job.ranks, pinned=True))
    # The median, as Pillow fills the corners that a warp leaves with black, where DALI repeats the border.
    assert levels_apart(job, found, first_batch(job, "cpu", augment=True)).quantile(0.5, dim=1).max() < 3


@pytest.mark.gpu
@pytest.mark.parametrize("augment", [True, False])
def test_the_gpu_shows_the_same_views(make_job, photos, augment):
    job = make_job(*photos)
    found = first_batch(job, job.ranks.device, augment=augment)
    assert found.images.is_cuda and found.labels.is_cuda
    assert levels_apart(job, found, first_batch(job, "cpu", augment=augment)).mean(1).max() < 3
