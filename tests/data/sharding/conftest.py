import io
import tarfile
import zlib

import numpy as np
import pytest
from PIL import Image

from ltc_scale.data.manifest import UNLABELLED, Manifest
from ltc_scale.data.sharding.build import build_shards


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="session")
def png():
    """A small image whose colour comes from a name."""

    def make(name):
        buffer = io.BytesIO()
        Image.new("RGB", (6, 4), zlib.crc32(ascii(name).encode()) & 0xFFFFFF).save(buffer, "PNG")
        return buffer.getvalue()

    return make


@pytest.fixture
def put(source, png):
    """Writes images under the source folder."""

    def write(*paths):
        for path in paths:
            (source / path).parent.mkdir(parents=True, exist_ok=True)
            (source / path).write_bytes(png(path))

    return write


@pytest.fixture(scope="session")
def read_back():
    """Each split's (path, class, image bytes) in order, after checking that tars, index and manifest agree."""

    def read(folder):
        manifest, found = Manifest.load(folder), {}
        for domain in manifest.domains:
            for name, split in manifest.splits[domain].items():
                tars = [(folder / shard.path).read_bytes() for shard in split.shards]
                members = []
                for content in tars:
                    with tarfile.open(fileobj=io.BytesIO(content)) as tar:
                        members += [tar.extractfile(each).read().decode() for each in tar if each.name.endswith("txt")]
                index = np.load(folder / split.index.path).tolist()
                assert len(index) == split.images
                for path, (shard, offset, size, label, crc32) in zip(members, index, strict=True):
                    image = tars[shard][offset : offset + size]
                    assert zlib.crc32(image) == crc32
                    class_name = None if label == UNLABELLED else manifest.classes[label]
                    found.setdefault((domain, name), []).append((path, class_name, image))
        return found

    return read


@pytest.fixture
def shard(source, out, read_back):
    """Shards the source, and gives each path's (domain, split, class)."""

    def run(given=source, **options):
        build_shards(given, out, **{"workers": 1, **options})
        return {path: (*key, name) for key, samples in read_back(out).items() for path, name, _ in samples}

    return run
