import os

import pytest

from ltc_scale.data.manifest import Manifest
from ltc_scale.errors import UserError

LAYOUTS = {
    "plain/cat/1.png": ("plain", "train", "cat"),
    "plain/dog/batch 2/2.png": ("plain", "train", "dog"),
    "office/images/cat/3.png": ("office", "train", "cat"),
    "office/images/dog/4.png": ("office", "train", "dog"),
    "split/Train/cat/5.png": ("split", "train", "cat"),
    "split/test/dog/6.png": ("split", "test", "dog"),
    "valid only/train/cat/7.png": ("valid only", "train", "cat"),
    "valid only/val/cat/8.png": ("valid only", "test", "cat"),
    "bare/9.png": ("bare", "train", None),
}


@pytest.mark.parametrize("wrapper", ["", "unpacked/", "unpacked/twice/"])
def test_each_domain_may_have_its_own_layout(wrapper, put, shard):
    expected = {wrapper + path: place for path, place in LAYOUTS.items()}
    put(*expected)
    assert shard() == expected


def test_a_class_named_train_is_not_a_split(put, shard):
    put("a/train/1.png", "a/car/2.png", "b/train/3.png", "b/car/4.png")
    assert shard()["a/train/1.png"] == ("a", "train", "train")


def test_spellings_of_a_class_are_one_class(put, shard, out, capsys):
    put("a/tea cup/1.png", "b/Tea_Cup/2.png", "c/tea cup/3.png", "a/caf\xe9/4.png", "b/cafe\u0301/5.png")
    assert shard()["b/Tea_Cup/2.png"][2] == "tea cup"
    assert Manifest.load(out).classes == ["café", "tea cup"]
    assert "tea cup = Tea_Cup" in capsys.readouterr().out


def test_numbered_classes_are_in_numeric_order(put, shard, out):
    put(*(f"{domain}/{name}/1.png" for domain in "ab" for name in (10, 2, 1)))
    shard()
    assert Manifest.load(out).classes == ["1", "2", "10"]


def test_the_closing_table_gives_counts_and_missing_classes(put, shard, capsys):
    put("a/cat/1.png", "a/cat/2.png", "a/dog/3.png", "b/cat/4.png", "b/5.png", "c/6.png", "stray.png")
    shard()
    printed = capsys.readouterr()
    rows = [" ".join(line.split()[:-1]) for line in printed.out.splitlines()[1:4]]
    assert rows == ["a train 3 3 2 1 to 2", "b train 2 1 1 1 to 1", "c train 1 0 0 -"]
    assert "b train has no image of 1 of the classes: dog." in printed.out
    assert "b train has no label for 1 of its images" in printed.out
    assert "left out: stray.png" in printed.out
    assert "6/6" in printed.err


def test_duplicates_are_kept_and_junk_is_not(put, shard, source):
    put("a/cat/1.png", "b/cat/1.png", "__MACOSX/a/cat/1.png", "a/cat/._1.png", "a/Thumbs.db", "a/.DS_Store")
    (source / "a/cat/copy.png").hardlink_to(source / "a/cat/1.png")
    assert set(shard()) == {"a/cat/1.png", "a/cat/copy.png", "b/cat/1.png"}


def test_names_need_not_be_valid_unicode(put, shard):
    put(os.fsdecode(b"a\xff/cat/1\xe9.png"), "b/cat/2.png")
    assert shard()["a\\udcff/cat/1\\udce9.png"] == ("a\\udcff", "train", "cat")


def test_a_target_in_folders_that_are_not_classes_needs_unlabelled(put, shard):
    put("a/cat/1.png", "b/cat/2.png", "field/monday/3.png")
    with pytest.raises(UserError, match=r"'field' has monday.*--unlabelled"):
        shard()
    with pytest.raises(UserError, match="Did you mean 'field'"):
        shard(unlabelled=["feild"])
    assert shard(unlabelled=["field"])["field/monday/3.png"] == ("field", "train", None)


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ([], "holds no images"),
        (["cat/1.png", "dog/2.png"], "No image has a class.*cat, dog"),
        (["train/cat/1.png", "test/cat/2.png"], "are splits and not domains"),
        (["a/test/cat/1.png", "b/cat/2.png"], "'a' has only test images"),
    ],
)
def test_a_wrong_layout_is_named_and_nothing_is_written(paths, message, put, shard, out):
    put(*paths)
    with pytest.raises(UserError, match=message):
        shard()
    assert not out.exists()
