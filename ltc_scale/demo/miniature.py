"""DomainNet in miniature: 6 domains of 345 three-digit numbers, from scikit-learn's handwritten digits.

As in DomainNet, classes are of uneven size, and differently so in each domain. Test images are put together from
digits that no training image uses.
"""

import io
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from PIL import Image
from scipy import ndimage
from sklearn.datasets import load_digits

from ltc_scale.data.sharding.catalogue import Catalogue
from ltc_scale.data.sharding.files import MemoryFile

CLASSES = 345
SIDE, GLYPH_HEIGHT, GLYPH_WIDTH = 32, 18, 8


def miniature(train_images: int = 8000, test_images: int = 2000, classes: int = CLASSES) -> Catalogue:
    """The counts are for each domain."""
    random, digits = np.random.default_rng(0), load_digits()
    # The outer columns of the 8 × 8 scans are all but blank.
    glyphs = ndimage.zoom(digits.images[:, :, 1:-1] / 16, (1, GLYPH_HEIGHT / 8, GLYPH_WIDTH / 6), order=1)
    is_test = np.arange(len(glyphs)) >= 0.8 * len(glyphs)
    numbers = random.choice(1000, classes, replace=False)
    catalogue = Catalogue()
    for domain, style in STYLES.items():
        shares = random.lognormal(sigma=0.5, size=classes)
        for split, count, usable in [("train", train_images, ~is_test), ("test", test_images, is_test)]:
            drawn = random.choice(numbers, count, p=shares / shares.sum())
            by_digit = [glyphs[usable & (digits.target == digit)] for digit in range(10)]
            strokes = np.stack([_written(number, by_digit, random) for number in drawn])
            pictures = (255 * style(strokes, random).clip(0, 1)).astype(np.uint8)
            for position, (number, picture) in enumerate(zip(drawn, pictures, strict=True)):
                catalogue.add(domain, split, MemoryFile(_png(picture), f"{position}.png"), f"{number:03d}")
    return catalogue


def _written(number: int, by_digit: list[np.ndarray], random: np.random.Generator) -> np.ndarray:
    strokes = np.zeros((SIDE, SIDE))
    for place, digit in enumerate(map(int, f"{number:03d}")):
        top, left = random.integers(5, 10), 3 + place * (GLYPH_WIDTH + 1)
        glyph = by_digit[digit][random.integers(len(by_digit[digit]))]
        strokes[top : top + GLYPH_HEIGHT, left : left + GLYPH_WIDTH] = glyph
    return strokes


def _png(picture: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(picture).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


# Each style turns ink [n, 32, 32], from 0 to 1, into pictures [n, 32, 32, 3].
def ink(strokes: np.ndarray, random: Generator) -> np.ndarray:
    return _paint(strokes, _colours(strokes, random, 0, 0.3), _colours(strokes, random, 0.85, 1))


def chalk(strokes: np.ndarray, random: Generator) -> np.ndarray:
    grainy = strokes * random.uniform(0.6, 1, strokes.shape)
    return _paint(grainy, _colours(strokes, random, 0.8, 1), _colours(strokes, random, 0.05, 0.3))


def neon(strokes: np.ndarray, random: Generator) -> np.ndarray:
    glowing = np.minimum(strokes**2 + 0.7 * ndimage.gaussian_filter(strokes, (0, 2, 2)), 1)
    return _paint(glowing, _colours(strokes, random, 0.3, 1), 0.0)


def stamp(strokes: np.ndarray, random: Generator) -> np.ndarray:
    pressed = (strokes > random.uniform(0.3, 0.55, (len(strokes), 1, 1))).astype(float)
    return _paint(pressed, _colours(strokes, random, 0, 0.7), _colours(strokes, random, 0.75, 0.95))


def notebook(strokes: np.ndarray, random: Generator) -> np.ndarray:
    """Slanted, on ruled paper."""
    rows = np.arange(strokes.shape[1])[:, None] + random.integers(0, 7, (len(strokes), 1, 1))
    ruled = 0.6 * (rows % 7 == 0) * np.ones_like(strokes)
    paper = _paint(ruled, _colours(strokes, random, 0.2, 0.6), _colours(strokes, random, 0.8, 1))
    slanted = ndimage.affine_transform(strokes, [[1, 0, 0], [0, 1, 0], [0, 0.2, 1]], offset=(0, 0, -3.2), order=1)
    return _paint(slanted, _colours(strokes, random, 0, 0.35), paper)


def graffiti(strokes: np.ndarray, random: Generator) -> np.ndarray:
    """On a blotchy wall, and the hardest by far."""
    blotches = ndimage.gaussian_filter(random.normal(size=(*strokes.shape, 3)), (0, 1.5, 1.5, 0))
    wall = _colours(strokes, random, 0.2, 0.8) + 0.85 * blotches
    return _paint(strokes, np.where(wall.mean((1, 2), keepdims=True) > 0.5, wall - 0.45, wall + 0.45), wall)


STYLES: dict[str, Callable[[np.ndarray, Generator], np.ndarray]] = {
    style.__name__: style for style in (ink, chalk, neon, stamp, notebook, graffiti)
}


def _colours(strokes: np.ndarray, random: Generator, low: float, high: float) -> np.ndarray:
    return random.uniform(low, high, (len(strokes), 1, 1, 3))


def _paint(strokes: np.ndarray, colour: np.ndarray, ground: np.ndarray | float) -> np.ndarray:
    return strokes[..., None] * colour + (1 - strokes[..., None]) * ground
