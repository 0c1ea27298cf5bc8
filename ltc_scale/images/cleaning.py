"""Cleaning image files. Sharding and prediction both use this, so they see the same pixels."""

import hashlib
import io
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from ltc_scale.errors import UserError
from ltc_scale.images import PixelRange, PixelRanges, deep_pixels
from ltc_scale.images.deep_pixels import Extent

MAX_PIXELS = 120_000_000
MAX_ASPECT = 4
"""A stored image's longer side is at most this many times the cap on its shorter side."""
JPEG_QUALITY = 90
RESAMPLING = Image.Resampling.HAMMING
"""Antialiased, and about as sharp as bicubic when reducing, with half the taps."""
NEARLY_WHITE = 208

# MAX_PIXELS takes the place of this warning.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# Warnings about damaged EXIF name no file, and the image is used all the same.
warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")

Image.init()
# Pillow hands EPS to Ghostscript, which would run it as a program. The others it recognises but cannot decode.
FORMATS = [name for name in Image.ID if name not in {"EPS", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"}]
FORMATS.sort(key=lambda name: name not in ("JPEG", "PNG"))  # They are tried in order.
_JPEG_FORMATS = ("JPEG", "MPO")
_JPEG_SEGMENT = re.compile(rb"\xff[\xc0-\xc2\xc4\xda\xdb\xdd\xe0-\xef\xfe]")
_JPEG_END_OF_SCAN = re.compile(rb"\xff[^\x00\xd0-\xd7]")
# ImageOps.exif_transpose also rewrites the other tags, and fails on a sound photo if one of them is malformed.
_TURNS: dict[int | None, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImageError(UserError):
    """An image that cannot be used. The message is the reason alone: the caller knows which file it gave."""


class Treatment(NamedTuple):
    """What cleaning chose from an image's values."""

    pixel_range: PixelRange | None = None
    """The values that became black and white, if it is deep."""
    on_black: bool = False


class StoredImage(NamedTuple):
    content: bytes
    extension: str
    treatment: Treatment = Treatment()


def open_image(
    source: str | Path | bytes, shorter_side: int | None = None, ranges: PixelRanges | None = None
) -> Image.Image:
    """A file as upright 8-bit RGB. With `shorter_side`, a JPEG may come back reduced, though not below that."""
    with _opened(source) as image:
        if shorter_side:
            image.draft(None, (shorter_side, shorter_side))
        return clean_image(image, ranges)


def clean_image(image: Image.Image, ranges: PixelRanges | None = None) -> Image.Image:
    """An upright, opaque 8-bit RGB copy. `ranges` are its domain's; without, a deep image gets its own bit depth's."""
    with _as_unreadable():
        _refuse_oversized(image)
        clean = _upright_opaque(image, ranges)[0].convert("RGB")
    clean.info = {}  # With its orientation tag, a second cleaning would turn it again.
    return clean


def image_to_store(content: bytes, shorter_side: int, ranges: PixelRanges | None = None) -> StoredImage:
    """A file as a clean JPEG or PNG of capped size. One that is so already keeps its bytes."""
    with _opened(content) as image:
        scale = min(1, shorter_side / min(image.size), MAX_ASPECT * shorter_side / max(image.size))
        if scale == 1 and _is_clean(image, content):
            # Decoding proves the file whole. A JPEG at an eighth of its size still reads every byte.
            image.draft(None, (1, 1))
            image.load()
            return StoredImage(content, "png" if image.format == "PNG" else "jpg")

        full_size = image.size
        image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
        clean, treatment = _upright_opaque(image, ranges)
        lossless = image.format not in _JPEG_FORMATS and (scale == 1 or _is_line_art(clean))
        short, long = (max(1, round(side * scale)) for side in sorted(full_size))
        size = (long, short) if clean.width > clean.height else (short, long)
        return StoredImage(*_encode(clean.resize(size, RESAMPLING, reducing_gap=2), lossless), treatment)


def treatment_of(content: bytes, ranges: PixelRanges | None) -> Treatment:
    """That of `image_to_store`. Only a deep or transparent image is decoded to find it."""
    with _opened(content) as image:
        is_plain = not (deep_pixels.is_deep(image) or image.has_transparency_data)
        return Treatment() if is_plain else _upright_opaque(image, ranges)[1]


def extent_of(content: bytes) -> Extent | None:
    """None unless the image is deep."""
    with _opened(content) as image:
        if not deep_pixels.is_deep(image):
            return None
        return deep_pixels.extent(deep_pixels.kind_of(image), deep_pixels.deep_values(image))


def image_digest(stored: bytes) -> bytes:
    return hashlib.sha256(stored).digest()[:16]


def square(clean: Image.Image, side: int) -> np.ndarray:
    """As the network sees it: whole, squashed as in training's scoring. uint8, [side, side, 3]."""
    return np.asarray(clean.resize((side, side), Image.Resampling.BILINEAR))


def square_of_file(
    path: str | Path, side: int, shorter_side: int, ranges: PixelRanges | None = None
) -> np.ndarray | str:
    """The square, or the reason why the file cannot be read."""
    try:
        return square(open_image(path, shorter_side, ranges), side)
    except UnreadableImageError as error:
        return str(error)


@contextmanager
def _as_unreadable() -> Iterator[None]:
    try:
        yield
    except (UnreadableImageError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise UnreadableImageError("not an image in a format that Pillow reads") from None
    except Image.DecompressionBombError:
        raise UnreadableImageError(f"over the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Pillow's decoders raise almost any type on a damaged file.
        raise UnreadableImageError(getattr(error, "strerror", None) or f"damaged: {error}") from None


@contextmanager
def _opened(source: str | Path | bytes) -> Iterator[Image.Image]:
    with _as_unreadable(), io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
        if not file.read(1):
            raise UnreadableImageError("empty file")
        with Image.open(file, formats=FORMATS) as image:
            _refuse_oversized(image)
            yield image


def _refuse_oversized(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError


def _is_clean(image: Image.Image, content: bytes) -> bool:
    """Whether every decoder gives this file's pixels as they are meant, and it carries little besides them."""
    if image.mode not in ("RGB", "L") or len(content) > 4 * image.width * image.height + 2**16:
        return False
    if image.format == "JPEG":
        plain = _segments_join_up(content)
    elif image.format == "PNG":
        bit_depth = content[24]
        plain = bit_depth == 8 and not {"transparency", "loop"} & image.info.keys() and _checksums_hold(content)
    else:
        return False
    return plain and _orientation(image) == 1


def _segments_join_up(jpeg: bytes) -> bool:
    """Pillow skips stray bytes between a JPEG's segments; DALI refuses the file."""
    position = 2
    while _JPEG_SEGMENT.match(jpeg, position):
        is_scan = jpeg[position + 1] == 0xDA
        position += 2 + int.from_bytes(jpeg[position + 2 : position + 4])
        if is_scan and (marker := _JPEG_END_OF_SCAN.search(jpeg, position)):
            position = marker.start()
    return jpeg[position:] == b"\xff\xd9"


def _checksums_hold(png: bytes) -> bool:
    """Pillow decodes a PNG with a wrong checksum or no end marker; libpng, which DALI uses, refuses it."""
    try:
        Image.open(io.BytesIO(png), formats=["PNG"]).verify()
    except (SyntaxError, OSError):
        return False
    return png.endswith(b"IEND\xaeB`\x82")


def _orientation(image: Image.Image) -> int | None:
    """None if the metadata is damaged, which says nothing against the pixels."""
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:
        return None


def _upright_opaque(image: Image.Image, ranges: PixelRanges | None) -> tuple[Image.Image, Treatment]:
    """As RGB, or as L if it is grey, which is a third of the work to resize and store."""
    values, pixel_range = deep_pixels.deep_values(image) if deep_pixels.is_deep(image) else None, None
    image.load()
    orientation = _orientation(image)
    if values is not None:
        kind = deep_pixels.kind_of(image)
        pixel_range = (ranges or {}).get(kind) or deep_pixels.usual_range(*deep_pixels.extent(kind, values))
        image = deep_pixels.eight_bit(image, values, pixel_range)
    if orientation in _TURNS:
        image = image.transpose(_TURNS[orientation])
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if not image.has_transparency_data:
        return image if image.mode == mode else image.convert(mode), Treatment(pixel_range)
    layer = image.convert("RGBA")
    on_black = _vanishes_on_white(layer)
    ground = Image.new("RGB", image.size, "black" if on_black else "white")
    ground.paste(layer, mask=layer)
    return ground.convert(mode), Treatment(pixel_range, on_black)


def _vanishes_on_white(layer: Image.Image) -> bool:
    """Whether its picture is in its transparency: much of it is clear, and nearly all that shows is white."""
    *colours, opacity = np.reshape(layer.histogram(layer.getchannel("A")), (4, 256))
    shown = opacity.sum()
    is_white = shown and all(20 * colour[:NEARLY_WHITE].sum() < shown for colour in colours)
    return bool(is_white and opacity[NEARLY_WHITE:].sum() < 0.9 * layer.width * layer.height)


def _is_line_art(image: Image.Image) -> bool:
    """Whether a handful of flat colours cover most of the image."""
    side = 64
    colours = image.resize((side, side), Image.Resampling.NEAREST).getcolors(side * side) or []
    return sum(sorted(count for count, _ in colours)[-8:]) > 0.7 * side * side


def _encode(image: Image.Image, lossless: bool) -> tuple[bytes, str]:
    image.info = {}  # Or Pillow would copy the source's profile and comments.
    buffer = io.BytesIO()
    if lossless:
        image.save(buffer, "PNG", compress_level=3)
    else:
        image.save(buffer, "JPEG", quality=JPEG_QUALITY)
    return buffer.getvalue(), "png" if lossless else "jpg"
