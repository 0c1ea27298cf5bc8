"""Images of more than 8 bits a value: which values become black and white.

A 16-bit file often holds 8, 10 or 12 bits of data, and does not say so. Brightness may be the signal, so the images of
a domain share one range.
"""

import sys
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFile

from ltc_scale.images import FULL_RANGES, Kind, PixelRange, PixelRanges

USUAL_BITS = (8, 10, 12, 14, 16)
STRAY_PIXELS = 1e-4
STRAY_IMAGES = 0.01
"""These shares may lie outside a range at either end, so that hot pixels or an odd file do not darken all the rest."""
NARROW = 1 / 8
"""Values that fill less of their bit depth than this, as a thermal camera's do, get just the range that they span."""
NO_DATA = (-999, -9999, -99999, -32767, -32768)
NO_DATA_BEYOND = 1e30
"""Rasters mark missing pixels with one of those values, or with a float near the end of its range."""


class Extent(NamedTuple):
    """Of one image's values."""

    kind: Kind
    low: float
    high: float


def is_deep(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I") or _deep_colour_mode(image) is not None


def deep_values(image: Image.Image) -> np.ndarray:
    """float32, [height, width] or [height, width, 3]. Call this before anything loads the image."""
    mode = _deep_colour_mode(image)
    if mode is None:
        return np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    # Pillow keeps only the high byte of each colour. Told that the byte order is the other one, it keeps the low byte.
    assert isinstance(image, ImageFile.ImageFile) and image.fp
    swapped = mode[:-1] + {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}[mode[-1]]
    again = Image.open(image.fp, formats=[str(image.format)])
    again.tile = [
        tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
        for tile in again.tile
    ]
    low = np.asarray(again)[..., :3]
    return np.asarray(image, dtype=np.float32)[..., :3] * 256 + low


def _deep_colour_mode(image: Image.Image) -> str | None:
    """How a PNG or TIFF that is not yet loaded stores its colours, if in 16 bits each."""
    if image.format not in ("PNG", "TIFF") or not (tiles := getattr(image, "tile", None)):
        return None
    mode = tiles[0].args[0] if isinstance(tiles[0].args, tuple) else tiles[0].args
    return mode if mode[:-1] in ("RGB;16", "RGBA;16", "RGBX;16") else None


def kind_of(image: Image.Image) -> Kind:
    return "float" if image.mode == "F" else "integer"


def extent(kind: Kind, values: np.ndarray) -> Extent:
    values = values.ravel()
    if values.min() <= max(NO_DATA) or values.max() > NO_DATA_BEYOND:
        values = values[~np.isin(values, NO_DATA) & (np.abs(values) <= NO_DATA_BEYOND)]
    if not len(values):
        return Extent(kind, np.inf, -np.inf)
    return Extent(kind, _inner(values, STRAY_PIXELS), -_inner(-values, STRAY_PIXELS))


def _inner(values: np.ndarray, stray_share: float) -> float:
    """The least value, strays aside."""
    strays = int(stray_share * len(values))
    return float(np.partition(values, strays)[strays])


def usual_range(kind: Kind, low: float, high: float) -> PixelRange:
    """From 0 to 1 for floats, and for integers the smallest usual bit depth. Values beyond that widen it."""
    whites = [1.0] if kind == "float" else [2.0**bits - 1 for bits in USUAL_BITS]
    return min(0.0, low), next((white for white in whites if white >= high), high)


def shared_ranges(extents: Collection[Extent]) -> PixelRanges:
    """For all the deep images of a domain."""
    ranges: PixelRanges = {}
    for kind in sorted({each.kind for each in extents}):
        lows, highs = np.array([each[1:] for each in extents if each.kind == kind]).T
        low, high = _inner(lows, STRAY_IMAGES), -_inner(-highs, STRAY_IMAGES)
        black, white = usual_range(kind, low, high)
        ranges[kind] = (low, high) if 0 < high - low < NARROW * (white - black) else (black, white)
    return ranges


def eight_bit(image: Image.Image, values: np.ndarray, pixel_range: PixelRange) -> Image.Image:
    """`values` are the image's own. Its transparency is kept."""
    black, white = pixel_range
    if values.ndim == 3 and pixel_range == FULL_RANGES["integer"]:
        return image  # Pillow's high bytes.
    scaled = Image.fromarray(np.rint((values.clip(black, white) - black) * (255 / (white - black))).astype(np.uint8))
    if image.mode == "RGBA":
        scaled.putalpha(image.getchannel("A"))
    elif "transparency" in image.info:
        opaque = np.atleast_3d(values != image.info["transparency"]).any(axis=2)
        scaled.putalpha(Image.fromarray(opaque))
    return scaled
