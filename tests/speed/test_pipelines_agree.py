"""Other decoders and resamplers round differently, but must show the same views as DALI on a CPU."""

import copy
from dataclasses import replace

import pytest
import torch

from harness.pillow_loader import pillow_batches
from harness.standins import domainnet_shards


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """JPEGs and PNGs of many sizes."""
    domainnet_shards(folder := tmp_path_factory.mktemp("standins") / "shards")
    return (f"data.shards={folder}", "data.target=clipart", "data.mirror=true")


def first_batch(job, device, *, augment):
    source = copy.copy(job.source)
    source.loader = replace(source.loader, device=torch.device(device))
    return next(source.training([0])).inputs if augment else next(source.whole(job.roles.training[0].select(slice(5))))


def levels_apart(job, found, expected):
    """The differences [views, values], in 255ths."""
    assert found.stride() == expected.stride()
    return 255 * job.backbone.std[0] * (found.cpu() - expected).abs().flatten(1)


def test_the_baselines_loader_shows_the_same_views(make_job, photos):
    job = make_job(*photos)
    found, labels, _ = next(pillow_batches(job.source, job.ranks, pinned=True))
    assert torch.equal(labels, next(job.source.training([0])).labels)
    # The median, as Pillow fills the corners that a warp leaves with black, where DALI repeats the border.
    assert levels_apart(job, found, first_batch(job, "cpu", augment=True)).quantile(0.5, dim=1).max() < 3


@pytest.mark.gpu
@pytest.mark.parametrize("augment", [True, False])
def test_the_gpu_shows_the_same_views(make_job, photos, augment):
    job = make_job(*photos)
    found = first_batch(job, job.ranks.device, augment=augment)
    assert found.is_cuda
    assert levels_apart(job, found, first_batch(job, "cpu", augment=augment)).mean(1).max() < 3
