"""The parameters of each view's augmentation, which DALI then applies.

They are drawn here, as a pure function of seed, domain and position, so that an image is augmented alike whatever
the number of ranks and however often the run was resumed.
"""

from typing import NamedTuple

import numpy as np

DRAWS = 32
"""Uniform numbers for each image. Philox gives four for each step of its counter."""
MAX_ROTATION, MAX_SHEAR, MAX_SHIFT, MAX_LOG_ZOOM = np.radians(20), 0.25, 0.1, 0.2
MAX_ERASED_SIDE = 0.4
WARP_CHANCE, ERASE_CHANCE, GREY_CHANCE, INVERT_CHANCE, SOLARISE_CHANCE = 0.5, 0.5, 0.2, 0.2, 0.3
"""In a strong view. With every change made to every view, too many show no class at all."""
LUMA = np.array([0.299, 0.587, 0.114])


class Views(NamedTuple):
    """A row for each view. Positions and lengths are shares of the image's side unless marked."""

    crop_corner: np.ndarray
    crop_shape: np.ndarray
    mirror: np.ndarray
    strong: np.ndarray
    warped: np.ndarray
    warp: np.ndarray
    """[n, 2, 3], from an output pixel to the pixel that it shows."""
    colour: np.ndarray
    """[n, 3, 3]"""
    colour_shift: np.ndarray
    fold: np.ndarray
    """[n, 1, 1, 3]: a colour x becomes |x − fold|. 0 leaves it, 255 inverts it, and between them it is solarised."""
    erase_corner: np.ndarray
    erase_shape: np.ndarray


class Augmentation(NamedTuple):
    mirror: bool
    smallest_crop: float
    strong_share: float
    """Of the views that are mixed."""


def draws(seed: int, domain: int, position: int, count: int) -> np.ndarray:
    bits = np.random.Philox(key=[seed, domain], counter=position * DRAWS // 4)
    return np.random.Generator(bits).random((count, DRAWS))


def augmented_views(uniform: np.ndarray, strong_chance: np.ndarray, side: int, settings: Augmentation) -> Views:
    """Every view is cropped and perhaps mirrored. One that is strong gets the rest too."""
    mirror, smallest_crop, _ = settings
    strong = uniform[:, 0] < strong_chance
    area = smallest_crop + (1 - smallest_crop) * uniform[:, 1:2]
    stretch = np.maximum(area, 3 / 4) ** ((2 * uniform[:, 2:3] - 1) * [1, -1])
    crop_shape = np.minimum(np.sqrt(area * stretch), 1)
    # Rounded down, so that a crop never reaches past the image by a rounding error.
    crop_corner = 0.999 * uniform[:, 3:5] * (1 - crop_shape)
    erase_shape = MAX_ERASED_SIDE * uniform[:, 6:8] * (strong & (uniform[:, 30] < ERASE_CHANCE))[:, None]
    signed = (2 * uniform - 1) * strong[:, None]
    colour, colour_shift = _colour(signed[:, 15:22], grey=strong & (uniform[:, 22] < GREY_CHANCE))
    kind = uniform[:, 23:24]
    solarised = uniform[:, 24:27] * (kind < INVERT_CHANCE + SOLARISE_CHANCE)
    fold = 255 * np.where(kind < INVERT_CHANCE, 1, solarised) * strong[:, None]
    views = Views(
        crop_corner=crop_corner,
        crop_shape=crop_shape,
        mirror=mirror & (uniform[:, 5] < 0.5),
        strong=strong,
        warped=strong & (uniform[:, 29] < WARP_CHANCE),
        warp=_warp(signed[:, 10:15], side),
        colour=colour,
        colour_shift=colour_shift,
        fold=fold[:, None, None],
        erase_corner=uniform[:, 8:10] * (1 - erase_shape),
        erase_shape=erase_shape,
    )
    return Views(*(np.ascontiguousarray(field, np.int32 if field.dtype == bool else np.float32) for field in views))


def _warp(signed: np.ndarray, side: int) -> np.ndarray:
    angle, shear, zoom = MAX_ROTATION * signed[:, 0], MAX_SHEAR * signed[:, 1], np.exp(MAX_LOG_ZOOM * signed[:, 2])
    cos, sin = zoom * np.cos(angle), zoom * np.sin(angle)
    linear = np.stack([cos, shear * cos - sin, sin, shear * sin + cos], axis=1).reshape(-1, 2, 2)
    shift = side * (0.5 - 0.5 * linear.sum(2) + MAX_SHIFT * signed[:, 3:5])
    return np.concatenate([linear, shift[:, :, None]], axis=2)


def _colour(signed: np.ndarray, grey: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Saturation, hue, contrast, brightness and a tint, as one affine map."""
    saturation = np.where(grey, 0, 1 + 0.6 * signed[:, 0])[:, None, None]
    hue = 0.25 * np.pi * signed[:, 1, None, None]
    to_grey = np.tile(LUMA, (3, 1))
    quarter_turn = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / np.sqrt(3)
    chroma = np.cos(hue) * (np.eye(3) - to_grey) + np.sin(hue) * quarter_turn
    contrast = np.exp(0.5 * signed[:, 2] - 0.4 * np.abs(signed[:, 2]))[:, None]
    shift = 128 * (1 - contrast) + 40 * signed[:, 3:4] + 25 * signed[:, 4:7] * ~grey[:, None]
    return contrast[:, :, None] * (to_grey + saturation * chroma), shift
