import hashlib
import io
import json
from pathlib import Path

import pytest
from PIL import Image

from ltc_scale.data.manifest import Manifest
from ltc_scale.errors import UserError

STORED = Path(__file__).parents[2] / "stored/shards-v1"


def test_stored_shards_of_version_1_open(read_back):
    manifest, found = Manifest.load(STORED), read_back(STORED)
    assert (manifest.classes, manifest.domains) == (["blue", "red"], ["drawing", "photo", "target"])
    assert {key: {name for _, name, _ in samples} for key, samples in found.items()} == {
        ("drawing", "train"): {"red"},
        ("drawing", "test"): {"blue"},
        ("photo", "train"): {"red", "blue"},
        ("target", "train"): {None},
    }
    assert Image.open(io.BytesIO(found["drawing", "test"][0][2])).getpixel((0, 0)) == (0, 0, 255)


def test_a_newer_format_is_refused_by_name(tmp_path):
    newer = {**json.loads((STORED / Manifest.FILE).read_text()), "format_version": 3}
    (tmp_path / Manifest.FILE).write_text(json.dumps(newer))
    with pytest.raises(UserError, match="shard format version 3"):
        Manifest.load(tmp_path)


def test_the_manifest_gives_each_files_size_and_checksum(put, shard, out):
    put("a/cat/1.png")
    shard()
    split = Manifest.load(out).splits["a"]["train"]
    for file in (split.index, *split.shards):
        content = (out / file.path).read_bytes()
        assert (file.bytes, file.sha256) == (len(content), hashlib.sha256(content).hexdigest())


def test_the_webdataset_library_reads_the_tars(put, shard, out, png):
    import webdataset

    labels = {"a/cat/v1.2 été.png": 0, f"a/dog/{'long' * 40}.png": 1, "b/loose.png": None}
    put(*labels)
    shard()
    tars = sorted(map(str, out.glob("*.tar")))
    samples = list(webdataset.WebDataset(tars, shardshuffle=False).decode("pil"))
    assert {sample["txt"]: sample.get("cls") for sample in samples} == labels
    assert all(sample["png"].tobytes() == Image.open(io.BytesIO(png(sample["txt"]))).tobytes() for sample in samples)
