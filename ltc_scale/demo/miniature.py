"""DomainNet in miniature: 6 domains of 345 three-digit numbers, from scikit-learn's handwritten digits.

As in DomainNet, classes are of uneven size, and differently so in each domain. Test images are put together from
digits that no training image uses.
"""

import io

import numpy as np
from PIL import Image
from scipy import ndimage
from sklearn.datasets import load_digits

from ltc_scale.data.sharding.catalogue import Catalogue
from ltc_scale.data.sharding.files import MemoryFile
from ltc_scale.demo.styles import STYLES

CLASSES = 345
SIDE, GLYPH_HEIGHT, GLYPH_WIDTH = 32, 18, 8


def miniature(train_images: int = 8000, test_images: int = 2000) -> Catalogue:
    """The counts are for each domain."""
    random, digits = np.random.default_rng(0), load_digits()
    # The outer columns of the 8 × 8 scans are all but blank.
    glyphs = ndimage.zoom(digits.images[:, :, 1:-1] / 16, (1, GLYPH_HEIGHT / 8, GLYPH_WIDTH / 6), order=1)
    is_test = np.arange(len(glyphs)) >= 0.8 * len(glyphs)
    numbers = random.choice(1000, CLASSES, replace=False)
    catalogue = Catalogue()
    for domain, style in STYLES.items():
        shares = random.lognormal(sigma=0.5, size=CLASSES)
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
