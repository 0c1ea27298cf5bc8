import io
import os
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageDraw, ImageOps

from ltc_scale.errors import UserError
from ltc_scale.images.cleaning import MAX_ASPECT, UnreadableImageError, clean_image, image_to_store, open_image
from ltc_scale.images.finding import MAX_FOLDER_DEPTH, find_images

pytestmark = pytest.mark.filterwarnings("ignore:::PIL.TiffImagePlugin", "ignore:::PIL.Image")
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def encoded(image, file_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


def noise(width=24, height=16):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def oriented(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def stored_pixels(content, shorter_side=320):
    return np.asarray(Image.open(io.BytesIO(image_to_store(content, shorter_side).content)).convert("RGB"))


@pytest.fixture(scope="module")
def dali_decode():
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=1, num_threads=1, device_id=None, exec_pipelined=False, exec_async=False)
    def decoding():
        return fn.decoders.image(fn.external_source(name="file"), output_type=types.RGB)

    pipeline = decoding()
    return lambda content: np.array(pipeline.run(file=[np.frombuffer(content, np.uint8)])[0][0])


@pytest.mark.parametrize("file_format", ["JPEG", "PNG"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_clean_file_keeps_its_bytes(file_format, mode):
    content = encoded(noise().convert(mode), file_format, progressive=mode == "L")
    assert image_to_store(content, 16).content == content


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("file_format", ["PNG", "TIFF"])
def test_orientation_is_applied_once(orientation, file_format):
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(encoded(noise(), exif=oriented(orientation)))))
    content = encoded(noise(), file_format, exif=oriented(orientation))
    assert np.array_equal(clean_image(open_image(content)), upright)
    assert np.array_equal(stored_pixels(content), upright)


def test_a_turned_photo_is_capped_upright():
    assert stored_pixels(encoded(noise(120, 80), "JPEG", exif=oriented(6)), 20).shape == (30, 20, 3)


def test_damaged_metadata_does_not_cost_the_photo():
    content = encoded(noise(), exif=b"Exif\0\0not a directory")
    assert np.array_equal(stored_pixels(content), noise())


@pytest.mark.parametrize(
    "content",
    [
        encoded(Image.new("RGBA", (4, 4), (9, 9, 9, 0))),
        encoded(Image.new("LA", (4, 4), (9, 0))),
        encoded(Image.new("RGB", (4, 4), (9, 9, 9)), transparency=(9, 9, 9)),
        encoded(Image.new("P", (4, 4), 0), "GIF", transparency=0),
        encoded(Image.new("I;16", (4, 4), 9), transparency=9),
    ],
    ids=["rgba", "grey alpha", "colour key", "gif", "16-bit key"],
)
def test_transparency_is_laid_on_white(content):
    assert (np.asarray(open_image(content)) == 255).all()
    assert (stored_pixels(content) == 255).all()


@pytest.mark.parametrize(
    ("values", "file_format"), [(np.uint16([[0, 257 * 100, 65535]]), "PNG"), (np.float32([[0, 100 / 255, 1]]), "TIFF")]
)
def test_deep_values_are_scaled_and_not_clipped(values, file_format):
    assert stored_pixels(encoded(Image.fromarray(values), file_format))[0, :, 0].tolist() == [0, 100, 255]


def test_an_animation_gives_its_first_frame():
    red, blue = (Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
    assert stored_pixels(encoded(red, "GIF", save_all=True, append_images=[blue]))[0, 0].tolist() == [255, 0, 0]


def test_reduced_line_art_stays_lossless_and_a_reduced_photo_becomes_jpeg():
    drawing = Image.new("RGB", (100, 100), "white")
    ImageDraw.Draw(drawing).ellipse((10, 10, 90, 90), outline="black")
    assert image_to_store(encoded(drawing), 50).extension == "png"
    assert image_to_store(encoded(noise(100, 100)), 50).extension == "jpg"


def test_reducing_is_antialiased():
    chessboard = Image.fromarray(np.uint8(np.indices((90, 90)).sum(axis=0) % 2 * 255))
    assert np.abs(stored_pixels(encoded(chessboard), 30).astype(int) - 128).max() < 16


@seeded
@given(st.integers(1, 200), st.integers(1, 200), st.integers(1, 60), st.sampled_from(["JPEG", "PNG", "BMP"]))
def test_size_is_capped_and_never_enlarged(width, height, cap, file_format):
    stored = image_to_store(encoded(noise(width, height), file_format), cap)
    size = Image.open(io.BytesIO(stored.content)).size
    assert min(size) <= cap and max(size) <= MAX_ASPECT * cap
    assert size[0] <= width and size[1] <= height
    assert abs(size[0] * height - size[1] * width) <= width + height
    assert image_to_store(stored.content, cap) == stored


@pytest.mark.parametrize(
    ("mode", "file_format"),
    [("CMYK", "JPEG"), ("P", "GIF"), ("P", "PNG"), ("1", "PNG"), ("1", "TIFF"), ("RGB", "WEBP"), ("RGB", "BMP")],
)
def test_dali_sees_in_the_stored_image_what_prediction_sees_in_the_file(mode, file_format, dali_decode):
    content = encoded(Image.new("RGB", (16, 8), (200, 40, 90)).convert(mode), file_format)
    seen = dali_decode(image_to_store(content, 320).content)
    assert np.abs(seen.astype(int) - np.asarray(open_image(content))).max() <= 2


def test_stray_bytes_between_jpeg_segments_do_not_reach_dali(dali_decode):
    content = encoded(noise(), "JPEG").replace(b"\xff\xc0", b"stray\xff\xc0", 1)
    assert dali_decode(image_to_store(content, 320).content).shape == (16, 24, 3)


@settings(seeded, max_examples=300)
@given(st.sampled_from(["JPEG", "PNG", "GIF", "TIFF"]), st.integers(0, 10**6), st.integers(0, 255))
def test_a_changed_byte_gives_a_refusal_or_an_image_that_dali_decodes(dali_decode, file_format, place, value):
    content = bytearray(encoded(noise(), file_format, exif=oriented(1)))
    content[place % len(content)] = value
    try:
        stored = image_to_store(bytes(content), 320)
    except UnreadableImageError as error:
        assert str(error)
    else:
        assert dali_decode(stored.content).shape[1::-1] == Image.open(io.BytesIO(stored.content)).size


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty file"),
        (b"<html>Not found</html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (encoded(noise(64, 64), "JPEG")[:1500], "damaged"),
        (encoded(noise())[:500], "damaged"),
    ],
    ids=["empty", "web page", "postscript", "cut jpeg", "cut png"],
)
def test_an_unreadable_file_is_refused_with_the_reason(content, reason):
    with pytest.raises(UnreadableImageError, match=reason):
        open_image(content)
    with pytest.raises(UnreadableImageError, match=reason):
        image_to_store(content, 320)


@pytest.mark.parametrize("side", [11_000, 100_000])
def test_too_many_pixels_are_refused_by_the_header_alone(side):
    content = encoded(noise())
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    with pytest.raises(UnreadableImageError, match="limit of 120,000,000 pixels"):
        open_image(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])


def test_images_are_found_by_name_or_content_and_junk_is_not(tmp_path):
    images = ["A.JPG", "deep/er/b.png", "no suffix", "scan.dat"]
    for name in [*images, "._A.JPG", ".DS_Store", "Thumbs.db", "__MACOSX/c.png", ".git/d.png"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(encoded(noise()))
    (tmp_path / "notes.txt").write_text("words")
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    (tmp_path / "z gone.jpg").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe.jpg")
    assert list(find_images(tmp_path)) == [tmp_path / name for name in [*images, "z gone.jpg"]]


def test_folders_nested_past_the_limit_are_refused(tmp_path):
    tmp_path.joinpath(*"d" * (MAX_FOLDER_DEPTH + 1)).mkdir(parents=True)
    with pytest.raises(UserError, match="nested more than 32"):
        list(find_images(tmp_path))
