"""Images and labels from the arrays of a .mat file."""

from pathlib import Path
from typing import Any

import numpy as np

from ltc_scale.data.sharding.catalogue import Catalogue
from ltc_scale.data.sharding.files import PixelArray
from ltc_scale.data.sharding.recipe import MatlabRecipe, SplitName, Variable
from ltc_scale.errors import UserError


def add_matlab_split(catalogue: Catalogue, recipe: MatlabRecipe, domain: str, split: SplitName, file: Path) -> None:
    described = recipe.domains[domain][split]
    images = _images(file, _variable(file, described.images), described.image_axis)
    labels = [recipe.label_aliases.get(label, label) for label in _labels(_variable(file, described.labels))]
    if len(labels) != len(images):
        raise _unexpected(file, f"it has {len(images):,} {split} images and {len(labels):,} labels")
    if unknown := set(labels) - set(range(len(recipe.classes))):
        raise _unexpected(file, f"it has the label {min(unknown)}, and there are {len(recipe.classes)} classes")
    # Drawn at random, as a file may be sorted by class. RandomState's stream is the same in every NumPy release.
    for row in np.random.RandomState(0).permutation(len(images))[: described.limit]:
        image = PixelArray(images[row].copy(), f"{file.name}/{split}/{row}")
        catalogue.add(domain, split, image, recipe.classes[int(labels[row])])


def _variable(file: Path, variable: Variable) -> np.ndarray:
    from scipy.io import loadmat

    try:
        value: Any = loadmat(file, variable_names=variable[:1])
    except Exception as error:  # SciPy raises many types on a damaged file.
        raise UserError(f"{file} cannot be read as a .mat file ({error}). Fetch it again.") from None
    try:
        for key in variable:
            value = value[key]
    except (KeyError, IndexError):
        raise _unexpected(file, f"it has no variable {'/'.join(map(str, variable))}") from None
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "uif" or not value.size:
        raise _unexpected(file, f"{variable[0]} is not an array of numbers")
    return value


def _images(file: Path, array: np.ndarray, image_axis: int) -> np.ndarray:
    """As uint8, (images, height, width) or (images, height, width, 3)."""
    sides = [side for axis, side in enumerate(array.shape) if axis != image_axis and side > 1]
    if image_axis >= array.ndim or len(sides) < 2 or sides[2:] not in ([], [3]):
        raise _unexpected(file, f"its images have the shape {array.shape}")
    images = np.moveaxis(array, image_axis, 0).reshape(-1, *sides)
    if images.dtype == np.uint8:
        return images
    return np.rint(images * (255 if images.max() <= 1 else 1)).clip(0, 255).astype(np.uint8)


def _labels(array: np.ndarray) -> list[int]:
    one_hot = array.ndim == 2 and min(array.shape) > 1
    return (array.argmax(axis=1) if one_hot else array.ravel()).tolist()


def _unexpected(file: Path, fault: str) -> UserError:
    return UserError(f"{file} is not what the recipe describes: {fault}. Fetch the usual file, or adapt the recipe.")
