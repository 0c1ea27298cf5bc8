import io
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from ltc_scale.data.manifest import Manifest
from ltc_scale.data.sharding import recipe_files
from ltc_scale.errors import UserError

DIGITS = np.arange(10)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("recipe", "layout", "domains"),
    [
        ("pacs", "{}/dog/1.jpg", ["art_painting", "cartoon", "photo", "sketch"]),
        ("office31", "{}/images/dog/1.jpg", ["amazon", "dslr", "webcam"]),
    ],
)
def test_domains_are_found_inside_folders_or_a_zip(recipe, layout, domains, packed, put, shard, source, capsys):
    put(*(f"set/kfold/{layout.format(domain)}" for domain in [*domains, "extra"]))
    put(f"set/kfold/{domains[0]}/dog/._1.jpg", f"set/__MACOSX/{domains[0]}/dog/1.jpg")
    if packed:
        shutil.make_archive(source / "download", "zip", source / "set")
        shutil.rmtree(source / "set")
    assert shard(recipe, at_hand=source) == {layout.format(domain): (domain, "train", "dog") for domain in domains}
    assert f"{domains[0]} has 1 images, where the published set has 2," in capsys.readouterr().out


def test_a_missing_domain_is_an_error(put, shard, source):
    put("amazon/dog/1.jpg", "dslr/dog/1.jpg")
    with pytest.raises(UserError, match="amazon, dslr, webcam"):
        shard("office31", at_hand=source)


def drawn(side, channels):
    """Each digit as an image whose top row, alone, has 20 times its value."""
    images = np.zeros((10, side, side, channels), np.uint8)
    images[:, 0] = 20 * DIGITS[:, None, None]
    return images


@pytest.fixture
def digits_five(source):
    one_hot = {"label_train": np.eye(10), "label_test": np.eye(10)}
    column = DIGITS[:, None]
    savemat(source / "mnist_data.mat", {"train_32": drawn(32, 1)[..., 0], "test_32": drawn(32, 1), **one_hot})
    savemat(source / "mnistm_with_label.mat", {"train": drawn(28, 3), "test": drawn(28, 3), **one_hot})
    for split in ("train", "test"):
        svhn = {"X": drawn(32, 3).transpose(1, 2, 3, 0), "y": np.where(column, column, 10)}
        savemat(source / f"svhn_{split}_32x32.mat", svhn)
    images = {"train_data": drawn(32, 3), "test_data": drawn(32, 3)}
    savemat(source / "syn_number.mat", {**images, "train_label": column, "test_label": column.astype(float)})
    usps = np.empty((2, 2), object)
    for row in usps:
        row[0], row[1] = drawn(28, 1).transpose(0, 3, 1, 2) / 255, column
    savemat(source / "usps_28x28.mat", {"dataset": usps})
    return source


def test_digits_five_gives_upright_images_with_their_digits(digits_five, shard, out, read_back):
    assert len(shard("digits5", at_hand=digits_five)) == 100
    assert Manifest.load(out).domains == ["mnist", "mnist_m", "svhn", "syn", "usps"]
    for samples in read_back(out).values():
        assert sorted(name for _, name, _ in samples) == list("0123456789")
        for _, name, content in samples:
            pixels = np.asarray(Image.open(io.BytesIO(content)))
            assert (pixels[0] == 20 * int(name)).all() and not pixels[1:].any()


def test_a_limit_draws_that_many_images(digits_five, shard, out, tmp_path):
    (tmp_path / "few.json").write_text(recipe_files()["digits5"].read_text().replace("25000", "4"))
    shard(tmp_path / "few.json", at_hand=digits_five)
    assert [splits["train"].images for splits in Manifest.load(out).splits.values()] == [4, 4, 4, 4, 10]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"y": DIGITS}, "no variable X"),
        ({"X": "words", "y": DIGITS}, "not an array of numbers"),
        ({"X": np.zeros((10, 784)), "y": DIGITS}, "its images have the shape"),
        ({"X": np.zeros((8, 8, 3, 9)), "y": DIGITS}, "9 test images and 10 labels"),
        ({"X": np.zeros((8, 8, 3, 10)), "y": DIGITS + 2}, "the label 11"),
    ],
)
def test_an_unexpected_mat_file_is_named(variables, message, digits_five, shard):
    savemat(digits_five / "svhn_test_32x32.mat", variables)
    with pytest.raises(UserError, match=rf"svhn_test_32x32\.mat.*{message}"):
        shard("digits5", at_hand=digits_five)


def test_a_damaged_or_missing_mat_file_is_named(digits_five, shard):
    (digits_five / "syn_number.mat").write_bytes(b"<html>")
    with pytest.raises(UserError, match=r"syn_number\.mat cannot be read"):
        shard("digits5", at_hand=digits_five)
    (digits_five / "syn_number.mat").unlink()
    with pytest.raises(UserError, match=r"lacks syn_number\.mat"):
        shard("digits5", at_hand=digits_five)


@pytest.mark.parametrize("spelling", ["Real World", "real_world", "RealWorld"])
@pytest.mark.parametrize("packed", [False, True])
def test_office_home_is_found_however_a_copy_spells_its_domains(spelling, packed, put, shard, source):
    put(*(f"set/{domain}/Bed/1.jpg" for domain in ("Art", "Clipart", "Product", spelling)))
    (source / "set/imagelist.txt").write_text("/home/them/Art/Bed/1.jpg\n")
    if packed:
        shutil.make_archive(source / "download", "zip", source, "set")
        shutil.rmtree(source / "set")
    assert shard("officehome", at_hand=source)[f"{spelling}/Bed/1.jpg"] == ("Real_World", "train", "Bed")


def test_a_recipe_takes_the_splits_of_lists_beside_its_folders_unless_it_began_without(put, shard, source):
    (source / "labels").mkdir()
    for domain in ("art_painting", "cartoon", "photo", "sketch"):
        for split in ("train", "test"):
            put(*(paths := [f"kfold/{domain}/{name}/{split}.jpg" for name in ("dog", "horse")]))
            lines = (f"{path.removeprefix('kfold/')} {number}\n" for number, path in enumerate(paths, 1))
            (source / f"labels/{domain}_{split}_kfold.txt").write_text("".join(lines))
    assert shard("pacs", at_hand=source / "kfold")["sketch/horse/test.jpg"] == ("sketch", "train", "horse")
    assert shard("pacs", at_hand=source)["sketch/horse/test.jpg"] == ("sketch", "train", "horse")
    assert shard("pacs", at_hand=source, overwrite=True)["sketch/horse/test.jpg"] == ("sketch", "test", "horse")
    assert shard("pacs", at_hand=source)["sketch/horse/test.jpg"] == ("sketch", "test", "horse")
