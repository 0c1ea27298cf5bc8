import numpy as np
import pytest

from harness.standins import KILOBYTES, write_standins
from ltc_scale.data.manifest import Manifest


def test_generated_standins_have_domainnets_shape_and_file_sizes(source, shard, out):
    write_standins(source, 64)
    for domain, kilobytes in KILOBYTES.items():
        files = list((source / domain).glob("*/*.png" if domain == "quickdraw" else "*/*.jpg"))
        assert len(files) == 64
        assert np.mean([file.stat().st_size for file in files]) == pytest.approx(1000 * kilobytes, rel=0.1)
    shard(shorter_side=16)
    assert (Manifest.load(out).domains, len(Manifest.load(out).classes)) == (list(KILOBYTES), 345)


def test_lists_are_cut_evenly_over_classes_and_a_missing_train_list_is_derived(source, shard, tmp_path):
    for domain in KILOBYTES:
        lines = [f"{domain}/{name}/{n}.jpg {label}\n" for label, name in enumerate(["zebra", "ant"]) for n in range(3)]
        (tmp_path / f"{domain}_test.txt").write_text("".join(lines))
    found = shard(write_standins(source, 4, 2, lists=tmp_path), shorter_side=16)
    assert sorted(place[1:] for place in found.values() if place[0] == "real") == [
        ("test", "ant"),
        ("test", "zebra"),
        *[("train", "ant")] * 2,
        *[("train", "zebra")] * 2,
    ]
