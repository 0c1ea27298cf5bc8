"""Images as the network sees them: whole, and squashed to a square as in training's scoring."""

from pathlib import Path

import numpy as np
from PIL import Image

from ltc_scale.data.images import UnreadableImageError, open_image


def square(clean: Image.Image, side: int) -> np.ndarray:
    """uint8, [side, side, 3]."""
    return np.asarray(clean.resize((side, side), Image.Resampling.BILINEAR))


def square_of_file(path: str | Path, side: int, shorter_side: int) -> np.ndarray | str:
    """The square, or the reason why the file cannot be read."""
    try:
        return square(open_image(path, shorter_side), side)
    except UnreadableImageError as error:
        return str(error)
