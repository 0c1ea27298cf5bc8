"""What a sample of a task's images shows, for the settings that are left to it. Shards are shuffled, so it is fair."""

import io
from statistics import median

import numpy as np
from PIL import Image

from ltc_scale.data.reader import open_split
from ltc_scale.data.task import Task
from ltc_scale.images.cleaning import open_image

SMALL_SIDE = 64
THUMBNAIL, CLASSES, IMAGES_PER_CLASS = 16, 32, 24
MOST_LOST = 0.18
"""Of all images. Digits and letters lose 0.24 to 0.38, and photographs and drawings up to 0.13."""


def has_small_images(task: Task) -> bool:
    """Judged on the target. Enlarging them eightfold would cost time and add nothing."""
    images = open_split(task.folder, task.manifest, task.target, "train").read(slice(64))
    return median(max(Image.open(io.BytesIO(image)).size) for image in images) <= SMALL_SIDE


def survives_mirroring(task: Task) -> bool:
    """Whether mirrored source images keep their class, as photographs do and text does not.

    The judge is each class's mean thumbnail. A pretrained network has been taught to ignore mirroring."""
    plain, mirrored = np.concatenate([_recognised(task, source) for source in task.sources], axis=1)
    lost, gained = (plain & ~mirrored).sum(), (mirrored & ~plain).sum()
    return bool(lost - gained <= max(MOST_LOST * len(plain), 3 * np.sqrt(lost + gained)))


def _recognised(task: Task, source: str) -> np.ndarray:
    """[2, images]: whether each is nearest to the mean of the rest of its class, as it is and mirrored."""
    images = open_split(task.folder, task.manifest, source, "train").labelled().first_of_each_class(IMAGES_PER_CLASS)
    images = images.select(np.isin(images.labels, images.labels[:CLASSES]))
    _, labels = np.unique(images.labels, return_inverse=True)
    pixels = np.stack([_thumbnail(content) for content in images.read(slice(None))])
    views = np.stack([pixels, pixels[:, :, ::-1]]).reshape(2, len(labels), -1)
    sums = np.eye(labels.max() + 1)[labels].T @ views[0]
    cosines = views @ _unit(sums).T
    cosines[:, np.arange(len(labels)), labels] = (views * _unit(sums[labels] - views[0])).sum(2)
    return cosines.argmax(2) == labels


def _thumbnail(content: bytes) -> np.ndarray:
    """Of the distance from the border's shade, so that light on dark is as dark on light."""
    grey = np.asarray(open_image(content, THUMBNAIL).convert("L").resize((THUMBNAIL, THUMBNAIL)), float)
    ink = np.abs(grey - np.median([grey[0], grey[-1], grey[:, 0], grey[:, -1]]))
    return (ink - ink.mean()) / (ink.std() + 1)


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / (np.linalg.norm(rows, axis=-1, keepdims=True) + 1e-9)
