import io
import struct
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ltc_scale.data.manifest import Manifest
from ltc_scale.data.sharding import splits
from ltc_scale.data.sharding.build import build_shards
from ltc_scale.errors import UserError
from ltc_scale.images import FULL_RANGES
from ltc_scale.images.cleaning import clean_image, image_to_store, open_image
from ltc_scale.images.deep_pixels import Extent, shared_ranges

STORED = Path(__file__).parents[2] / "stored"
RAMP = np.arange(256).reshape(16, 16)


def encoded(values, file_format="PNG"):
    buffer = io.BytesIO()
    Image.fromarray(values).save(buffer, file_format)
    return buffer.getvalue()


def colour_png(values):
    """Pillow writes no 16-bit colour."""
    rows = b"".join(b"\0" + row.tobytes() for row in np.dstack([values] * 3).astype(">u2"))
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def colour_tiff(values, compression=1):
    strip = np.dstack([values] * 3).astype("<u2").tobytes()
    strip = zlib.compress(strip) if compression == 8 else strip
    tags = {256: 16, 257: 16, 258: 16, 259: compression, 262: 2, 273: 8 + 2 + 12 * 8 + 4, 277: 3, 279: len(strip)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + strip


KINDS = {
    "8 bits in 16": lambda grey: encoded(np.uint16(grey)),
    "12 bits in 16": lambda grey: encoded(np.uint16(grey * 16), "TIFF"),
    "16 bits": lambda grey: encoded(np.uint16(grey * 257)),
    "12-bit colour PNG": lambda grey: colour_png(grey * 16),
    "16-bit colour PNG": lambda grey: colour_png(grey * 257),
    "8-bit colour TIFF": colour_tiff,
    "packed colour TIFF": lambda grey: colour_tiff(grey * 4, compression=8),
    "thermal": lambda grey: encoded(np.uint16(29_000 + grey * 8)),
    "signed": lambda grey: encoded(np.int32(grey * 16 - 1024), "TIFF"),
    "floats to 255": lambda grey: encoded(np.float32(grey), "TIFF"),
    "small floats": lambda grey: encoded(np.float32(grey / 25_500), "TIFF"),
    "white strokes": lambda grey: encoded(np.uint8(np.dstack([0 * grey + 255] * 3 + [grey]))),
}


def write(source, files):
    for path, content in files.items():
        (source / path).parent.mkdir(parents=True, exist_ok=True)
        (source / path).write_bytes(content)


@pytest.mark.parametrize("kind", KINDS)
def test_a_domain_keeps_its_contrast_and_a_dark_image_stays_dark(kind, source, shard, out, read_back):
    greys = {"a/bright/1.png": RAMP, "a/dark/2.png": RAMP // 20}
    write(source, {path: KINDS[kind](grey) for path, grey in greys.items()})
    shard()
    ranges = Manifest.load(out).ranges_of("a")
    for path, _, stored in read_back(out)["a", "train"]:
        pixels = np.asarray(open_image(stored))
        expected = greys[path] * (4080 / 5119 if kind == "signed" else 1)
        assert np.abs(pixels[..., 1] - expected).max() <= 1
        assert np.array_equal(open_image(source / path, ranges=ranges), pixels)
        assert np.array_equal(clean_image(Image.open(source / path), ranges), pixels)
        assert image_to_store((source / path).read_bytes(), 320, ranges).content == stored


def test_without_a_domains_range_a_file_gets_the_smallest_usual_depth_that_holds_it():
    assert np.abs(np.asarray(open_image(KINDS["12 bits in 16"](RAMP)))[..., 0] - RAMP).max() <= 1


def test_a_hot_pixel_and_an_odd_file_do_not_darken_the_rest():
    values = np.full((100, 100), 4000, np.uint16)
    values[0, 0] = 65535
    assert open_image(encoded(values)).getpixel((5, 5)) == (249,) * 3
    assert shared_ranges([Extent("integer", 0, 4000)] * 99 + [Extent("integer", 0, 65535)]) == {"integer": (0, 4095)}


@given(st.sampled_from(["integer", "float"]), st.lists(st.integers(-(10**5), 10**5), min_size=1, max_size=5))
def test_a_range_holds_the_values_and_they_fill_an_eighth_of_it(kind, values):
    black, white = shared_ranges([Extent(kind, value, value) for value in values])[kind]
    assert black <= min(values) and max(values) <= white and black < white
    assert len(set(values)) == 1 or 8 * (max(values) - min(values)) >= white - black


@pytest.mark.parametrize("marker", [-9999, np.finfo(np.float32).min])
def test_pixels_marked_as_missing_are_black_and_leave_the_range_alone(marker, source, shard, out, read_back):
    bordered, empty = np.float32(np.where(RAMP < 32, marker, RAMP / 255)), np.full((4, 4), marker, np.float32)
    write(source, {"a/cat/1.tif": encoded(bordered, "TIFF"), "a/cat/2.tif": encoded(empty, "TIFF")})
    shard()
    stored = {path: np.asarray(open_image(image))[..., 0] for path, _, image in read_back(out)["a", "train"]}
    assert np.array_equal(stored["a/cat/1.tif"], RAMP * (RAMP >= 32)) and not stored["a/cat/2.tif"].any()


def test_a_white_shape_with_a_dark_outline_still_lies_on_white():
    layer = np.zeros((16, 16, 4), np.uint8)
    layer[4:12, 4:12, 3] = layer[5:11, 5:11, :3] = 255
    assert open_image(encoded(layer)).getpixel((0, 0)) == (255,) * 3


def test_a_deep_image_that_is_met_late_loses_nothing_and_a_rerun_keeps_the_tars(put, source, shard, out, monkeypatch):
    monkeypatch.setattr(splits, "TAR_IMAGES", 8)
    put(*(f"{domain}/cat/{number}.png" for domain in "ab" for number in range(50)))
    write(source, {"b/cat/deep.png": KINDS["12 bits in 16"](RAMP)})
    assert len(shard()) == 101
    written = {path: path.stat().st_mtime_ns for path in out.glob("*.tar")}
    shard()
    assert written == {path: path.stat().st_mtime_ns for path in out.glob("*.tar")}
    assert Manifest.load(out).pixel_ranges == {"b": {"integer": (0, 4095)}}


def test_stored_shards_of_each_version_give_their_ranges():
    assert Manifest.load(STORED / "shards-v1").ranges_of("photo") == FULL_RANGES
    second = Manifest.load(STORED / "shards-v2")
    assert (second.ranges_of("twelve"), second.ranges_of("strokes")) == ({"integer": (0, 4095)}, {})


@pytest.mark.parametrize(("domain", "was_blank"), [("full", False), ("twelve", True), ("strokes", True)])
def test_version_1_shards_stay_as_they_are_unless_their_images_were_blank(domain, was_blank, tmp_path, read_back):
    with tarfile.open(STORED / "deep-v1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    source, out = tmp_path / domain / "source", tmp_path / domain / "shards"
    before = Manifest.load(out)
    if was_blank:
        with pytest.raises(UserError, match="--overwrite"):
            build_shards(source, out, workers=1)
    build_shards(source, out, workers=1, overwrite=was_blank)
    assert (Manifest.load(out) != before) == was_blank
    assert np.ptp(open_image(read_back(out)[domain, "train"][0][2])) > 250
