"""Six ways to draw a number. Each turns ink [n, 32, 32], from 0 to 1, into pictures [n, 32, 32, 3]."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from scipy import ndimage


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
