"""No label of the target's reaches training, whatever the shards hold."""

import io

import numpy as np
import pytest
from PIL import Image

from ltc_scale.data import resaved
from ltc_scale.data.roles import assign_roles
from ltc_scale.data.sharding.build import build_shards
from ltc_scale.data.sharding.catalogue import Catalogue
from ltc_scale.data.sharding.files import MemoryFile
from ltc_scale.data.task import open_task
from ltc_scale.errors import UserError
from ltc_scale.runs.cards import Result
from ltc_scale.runs.model import ModelCard
from tests.conftest import stripes

IMAGES = [stripes(number % 2, (1, 1, 1), np.random.default_rng(number)) for number in range(100)]


@pytest.fixture
def task(tmp_path):
    """From numbers of IMAGES by `DOMAIN` or `DOMAIN_test`. Those from 90 are of a class of their own.

    `change` is done to those of the domain `copy`."""

    def make(change=bytes, **parts):
        catalogue = Catalogue()
        for part, numbers in parts.items():
            domain, _, split = part.partition("_")
            for place, number in enumerate(numbers):
                file = MemoryFile((change if domain == "copy" else bytes)(IMAGES[number]), f"{part}/{place}.png")
                catalogue.add(domain, split or "train", file, "ab"[number % 2] if number < 90 else "Alone")
        build_shards(catalogue, tmp_path / "shards", workers=1, quiet=True)
        return open_task(tmp_path / "shards", "target", None)

    return make


def contents(images):
    return set(images.read(slice(None)))


def test_a_few_copies_of_target_images_are_left_out_and_counted(task):
    leaking = task(source=range(43), target=range(40, 42), target_test=range(42, 60))
    roles = assign_roles(leaking, 0)
    assert contents(roles.training[0]) == set(IMAGES[:40]) and not roles.leaks and "3 of the 43" in roles.notes[0]
    begun_earlier = assign_roles(leaking.as_first_released(), 0)
    assert len(begun_earlier.training[0]) == 43 and begun_earlier.leaks and "LEAK" in begun_earlier.notes[0]


def test_a_source_that_is_largely_a_copy_is_refused_with_a_remedy(task):
    with pytest.raises(UserError, match=r"20 of the 30 labelled images of copy .* data.sources=source"):
        assign_roles(task(source=range(20), copy=range(30, 60), target=range(40, 60)), 0)


def saved(image, change=lambda pixels: pixels):
    buffer = io.BytesIO()
    Image.fromarray(change(np.asarray(Image.open(io.BytesIO(image))))).save(buffer, "PNG", compress_level=0)
    return buffer.getvalue()


@pytest.mark.parametrize("most_decoded", [512, 16])
def test_a_source_of_the_targets_pixels_in_other_bytes_is_refused(most_decoded, task, monkeypatch):
    monkeypatch.setattr(resaved, "MOST_DECODED", most_decoded)
    leaking = task(saved, source=range(20), copy=range(20, 90), target=range(20, 80), target_test=range(80, 90))
    with pytest.raises(UserError, match=r"images of copy are those of the target.* data.sources=source"):
        assign_roles(leaking, 0)
    assert assign_roles(leaking.as_first_released(), 0).leaks


@pytest.mark.parametrize("change", [lambda pixels: pixels // np.uint8([1, 2, 1]), lambda pixels: 0 * pixels])
def test_a_source_that_is_paired_with_the_target_by_name_and_shape_is_no_copy(change, task):
    assert not assign_roles(task(lambda image: saved(image, change), copy=range(40), target=range(40)), 0).notes


def test_copies_are_kept_out_of_the_held_out_images_and_an_overlap_of_splits_is_named(task):
    roles = assign_roles(task(source=[*range(20), *range(40)], target=range(50, 60), target_test=range(58, 70)), 0.5)
    assert 0 < len(roles.scoring[0]) < 30 and not contents(roles.scoring[0]) & contents(roles.training[0])
    assert "2 of the 12 test images" in roles.notes[0]


def test_a_class_of_the_target_alone_is_no_output_and_counts_as_wrong(task, run_command, tiny, tmp_path):
    shards = task(source=range(40), target=range(80, 100)).folder
    settings = [f"data.shards={shards}", "data.target=target", f"run.dir={tmp_path / 'run'}", "train.steps=2"]
    assert "10 images of target are of classes that no source has" in run_command("train", *tiny, *settings)
    result = Result.load(tmp_path / "run")
    assert ModelCard.load(tmp_path / "run/model").classes == ["a", "b"]
    assert result.target_images == 20 and result.target_accuracy <= 50
